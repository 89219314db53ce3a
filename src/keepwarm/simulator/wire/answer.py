"""The values that the simulator's wire formats share: a request, an answer and an HTTP reply."""

import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.json import encode

from keepwarm.providers.rules import Rules
from keepwarm.simulator.billing import Bill
from keepwarm.simulator.prompt import Json
from keepwarm.simulator.route import Route

THOUGHT = "This is simulated thinking."


class ToolCall(Struct, frozen=True):
    """A tool call for a scripted reply to make."""

    name: str
    arguments: Json = {}

    @property
    def arguments_json(self) -> str:
        return encode(self.arguments).decode()


class Request(Struct, frozen=True):
    route: Route
    profile: str
    model: str
    headers: dict[str, str]
    body: Json

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream")) if self.route.streams is None else self.route.streams


class Answer(Struct, frozen=True, kw_only=True):
    serial: int
    text: str
    calls: list[ToolCall]
    signature: str  # empty: no thinking
    bill: Bill
    rules: Rules

    def id(self, prefix: str) -> str:
        return f"{prefix}sim{self.serial:08}"

    def calls_with_ids(self, prefix: str) -> Iterator[tuple[str, ToolCall]]:
        return ((f"{self.id(prefix)}n{index}", call) for index, call in enumerate(self.calls))

    def written(self, ttl: str) -> int:
        return self.bill.cache_write_by_ttl.get(ttl, 0)


def words(text: str) -> list[str]:
    """The pieces in which text is streamed."""
    return re.findall(r"\S+\s*|\s+", text)


class Reply(Struct, frozen=True):
    """What the simulator answers with."""

    status: int
    headers: dict[str, str]
    chunks: list[bytes]
    bill: Bill | None = None  # None for a refusal or a token count

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks)


def reply_of(
    content_type: str, chunks: list[bytes], status: int = 200, bill: Bill | None = None
) -> Reply:
    return Reply(status, {"content-type": content_type, "x-keepwarm-simulated": "1"}, chunks, bill)


def json_reply(value: Json, status: int = 200, bill: Bill | None = None) -> Reply:
    return reply_of("application/json", [encode(value)], status, bill)
