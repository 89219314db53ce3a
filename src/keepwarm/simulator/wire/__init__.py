"""The provider's side of each wire format: one file each."""

from collections.abc import Iterator
from typing import Protocol

from keepwarm.providers.rules import DialectName
from keepwarm.simulator.prompt import Json, Prompt, Refusal
from keepwarm.simulator.wire import anthropic, chat, converse, gemini, responses
from keepwarm.simulator.wire.answer import Answer, Request


class Format(Protocol):
    COUNT_FIELD: str

    def read(self, request: Request, prompt: Prompt) -> None: ...
    def whole(self, request: Request, answer: Answer) -> Json: ...
    def events(self, request: Request, answer: Answer) -> Iterator[Json]: ...
    def error(self, refusal: Refusal) -> Json: ...


FORMATS: dict[DialectName, Format] = {
    "anthropic": anthropic,
    "converse": converse,
    "openai-chat": chat,
    "openai-responses": responses,
    "gemini": gemini,
}
