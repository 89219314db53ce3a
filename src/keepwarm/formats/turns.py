"""A `Conversation`'s tools, tool calls and turns, in no provider's format. They are saved too."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from keepwarm.errors import ConversationError
from keepwarm.formats.document import Json

GAP = "\n\n"
NO_REPLY = "(no reply)"  # providers refuse an empty message in the history


class Tool(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str = ""
    schema: Json | None = None  # None: one of the provider's own tools, whole in `extras`
    strict: bool = False
    origin: str = ""  # the dialect that `extras` are sent to
    extras: Json = {}

    def definition(self) -> str:
        """The tool as a model reads it in text."""
        fields = {"name": self.name, "description": self.description, "parameters": self.schema}
        return as_text(fields)

    def search_text(self) -> str:
        parameters = (self.schema or {}).get("properties") or ()
        return " ".join([self.name, self.description, *parameters])


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: Json


class Head(Struct, frozen=True):
    """What precedes the messages. It is replaced only when there is no cache to lose."""

    system: list[str] = []
    tools: list[Tool] = []
    deferred: list[Tool] = []


class ContextNote(Struct, frozen=True):
    text: str
    folds: bool = False  # a new head says the same, so the note can then go


class ToolUse(Struct, omit_defaults=True):
    """A call as the model made it, and its result once there is one."""

    id: str  # empty where the dialect gave none
    name: str
    arguments: Json | None  # None: not a JSON object
    in_text: bool = False
    meant: ToolCall | None = None  # what the user is asked to run
    result: str | None = None
    attachments: list[Json] = []  # of the result
    error: bool = False
    found: list[Tool] = []  # by a search
    by_reference: bool = False  # the result is the provider's references to `found`


class Input(Struct, omit_defaults=True):
    """All that goes to the model between two replies."""

    results: list[ToolUse] = []
    texts: list[str] = []
    attachments: list[Json] = []  # content blocks in the dialect's own shape
    notes: list[ContextNote] = []
    tools: list[Tool] = []  # added through the provider's own mechanism


class Exchange(Struct):
    input: Input
    reply: list[Json]  # messages in the dialect's own shape, as they came
    thinks: bool = False


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(plain(value)).decode()


def plain(value: Any) -> Any:
    """A copy made of JSON's types, of an SDK's object too. Bytes become base64."""
    try:
        return msgspec.json.decode(_encode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConversationError(f"This cannot be written as JSON: {error}") from error


def sendable(text: str) -> str:
    """Without halves of surrogate pairs, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def _encode(value: Any) -> bytes | str:
    try:
        return msgspec.json.encode(value, enc_hook=_dump)
    except UnicodeError:
        fields = msgspec.to_builtins(value, enc_hook=_dump)
        return sendable(json.dumps(fields, ensure_ascii=False))


def _dump(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds an object of type {type(value).__name__}")
    return value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)


def as_arguments(value: Any) -> Json | None:
    """A call's arguments, which some dialects send as text. None: they are not an object."""
    if isinstance(value, str) and value.strip():
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return None
    elif not value or isinstance(value, str):
        return {}
    return value if isinstance(value, dict) else None
