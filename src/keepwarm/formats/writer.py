"""Base classes with which a format writes a `Conversation`'s requests and reads its replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from keepwarm.formats.document import Json
from keepwarm.formats.framing import DONE, Frame, Framer, framer_for
from keepwarm.formats.reply import dig
from keepwarm.formats.turns import GAP, Exchange, Head, Input, Tool, ToolUse
from keepwarm.providers.rules import DialectName, Rules

_OUT_OF_TOKENS = ("max_tokens", "length", "max_output_tokens", "MAX_TOKENS")
_LABELS = ("role", "id", "type", "name", "format", "channel")  # repeated, not continued

SCHEMA_FIELDS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "parametersJsonSchema",
    "parameters_json_schema",
)


def error_in(value: Any) -> str | None:
    """The provider's own words, from an error's body or event."""
    if isinstance(value, list) and value:
        value = value[0]
    paths = ("error.message", "response.error.message", "error", "message", "Message")
    found = (dig(value, *path.split(".")) for path in paths)
    return next((words for words in found if words and isinstance(words, str)), None)


class Assembly:
    """Puts a streamed reply together as the provider would have sent it whole.

    Give it a reply's bytes, split anywhere. Bytes of another shape set `error`.
    """

    def __init__(self) -> None:
        self.text = ""  # what the model has said aloud so far
        self.stop: str | None = None  # why it ended, as the provider puts it; None until it has
        self.error: str | None = None
        self._whole: Json = {}
        self._items: list[Json] = []  # of its content, where those come one by one
        self._framer: Framer | None = None
        self._opening = b""

    @property
    def out_of_tokens(self) -> bool:
        return self.stop in _OUT_OF_TOKENS

    def feed(self, data: bytes) -> str:
        """Returns the text that these bytes add."""
        if self._framer is None:
            data = self._opening = self._opening + data
            self._framer = framer_for(data)
        return "" if self._framer is None else self._read(self._framer.feed(data))

    def close(self) -> str:
        return "" if self._framer is None else self._read(self._framer.close())

    def reply(self) -> Json:
        return self._whole

    def text_reply(self) -> Json:
        """A reply of the text alone: half a tool call or unsigned thinking would be refused."""
        raise NotImplementedError

    def _take(self, event: Json) -> None:
        raise NotImplementedError

    def _read(self, frames: Iterable[Frame]) -> str:
        shown = len(self.text)
        try:
            for _, event in frames:
                if event is DONE:  # some hosts give no other sign of the end
                    self.stop = self.stop or "stop"
                elif isinstance(event, dict) and not self.error:
                    self.error = error_in(event)
                    self._take(event)
        except (AttributeError, LookupError, TypeError, ValueError):
            self.error = self.error or "Its reply is not in the format of this API."
        return self.text[shown:]


def extend(into: Json, piece: Json) -> None:
    """Add a stream's next piece to what has come of it."""
    for name, value in piece.items():
        old = into.get(name)
        if isinstance(old, dict) and isinstance(value, dict):
            extend(old, value)
        elif old and name in _LABELS:
            continue
        elif old and isinstance(value, str | list):
            into[name] = old + value
        elif value is not None:
            into[name] = value


class Answer(Struct):
    messages: list[Json]
    text: str
    calls: list[ToolUse]
    thinks: bool
    whole: bool  # neither cut short nor refused
    paused: bool = False  # the provider waits to be asked to carry on


class Earlier(Struct):
    """One message of a history that a program gives."""

    message: Json  # as it can be sent
    role: Literal["system", "user", "assistant"]  # a tool's result counts as the user's
    texts: list[str] = []
    only_text: bool = False
    calls: list[ToolUse] = []
    answers: list[str] = []  # the calls that it holds results of: by id, or else by name
    thinks: bool = False

    @property
    def text(self) -> str:
        return GAP.join(self.texts)

    @classmethod
    def replying(cls, answer: Answer) -> "Earlier":
        (message,) = answer.messages
        return cls(message, "assistant", [answer.text], calls=answer.calls, thinks=answer.thinks)

    @classmethod
    def asking(cls, message: Json, blocks: list[Json], answers: Sequence[str] = ()) -> "Earlier":
        """Any message but the model's. In every dialect, a block has its text in `text`."""
        texts = texts_in(blocks)
        role = message.get("role")
        if role not in ("system", "developer", "user", "tool", "function"):
            raise TypeError(f"unknown role {role!r}")
        is_plain = role == "user" and len(message) == 2 and len(blocks) == len(texts) == 1
        is_system = role in ("system", "developer")
        only_text = is_plain and bool(texts[0].strip())
        return cls(message, "system" if is_system else "user", texts, only_text, [], [*answers])


class Writer(ABC):
    name: DialectName
    assembly: type[Assembly]
    reads_any_tool = False  # its tools have no field of their own, so the others are asked first

    def __init__(self, model: str, rules: Rules) -> None:
        self.model, self.rules = model, rules

    @property
    def adds_tools(self) -> bool:
        """Whether the provider takes a new tool in mid-conversation."""
        return False

    @property
    def defers_tools(self) -> bool:
        return False

    @staticmethod
    def read_tool(given: Json) -> Tool | None:
        """The tool, if it is written in this dialect's shape."""
        return None

    @abstractmethod
    def request(self, head: Head, messages: list[Json]) -> Json:
        """Keyword arguments for the SDK's call."""

    @abstractmethod
    def messages(self, turn: Input, head: Head, *, first: bool) -> Iterator[Json]: ...

    @abstractmethod
    def read(self, reply: Json) -> Answer: ...

    @abstractmethod
    def read_request(self, request: Mapping[str, Any]) -> tuple[list[str], list[Json], Any]:
        """The system texts, tools and messages in an SDK's keyword arguments."""

    @abstractmethod
    def read_earlier(self, message: Any) -> Earlier: ...

    def metered(self, reply: Json) -> Json:
        """The reply as it was on the wire, as far as its usage goes."""
        return reply

    def render(self, head: Head, history: Sequence[Exchange]) -> Json:
        messages: list[Json] = []
        for exchange in history:
            messages += self.messages(exchange.input, head, first=not messages)
            messages += exchange.reply
        return self.request(head, messages)

    def spell(self, tool: Tool, schema_field: str) -> Json:
        """The fields that all dialects give a tool, and those that were given for this one."""
        if tool.schema is None:
            return tool.extras
        fields = {"name": tool.name, "description": tool.description, schema_field: tool.schema}
        extras = tool.extras if tool.origin == self.name else {}
        return present(fields | {"strict": tool.strict}) | extras


def tool_from(fields: Json, schema: Json | None, origin: str) -> Tool:
    read = ("type", "name", "description", "strict", "cache_control", "defer_loading")
    extras = {
        key: value for key, value in fields.items() if key not in read and key not in SCHEMA_FIELDS
    }
    schema = schema or {"type": "object", "properties": {}}
    description, strict = fields.get("description") or "", bool(fields.get("strict"))
    return Tool(fields["name"], description, schema, strict, origin, extras)


def present(fields: Json) -> Json:
    """Without empty fields, which some providers refuse."""
    return {key: value for key, value in fields.items() if value}


def cleaned(fields: Json, *added_by_sdk: str) -> Json:
    return {k: v for k, v in fields.items() if v is not None and k not in added_by_sdk}


def as_blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise TypeError("content must be text or a list of blocks")
    return content


def texts_in(content: Any) -> list[str]:
    return [block["text"] for block in as_blocks(content or []) if block.get("text") is not None]


def texts_with_notes(turn: Input) -> list[str]:
    return [*(note.text for note in turn.notes), *turn.texts]


def results_as_text(turn: Input) -> Iterator[tuple[ToolUse, str]]:
    """Each result as one text. Where no message follows, the last one carries the notes.

    Some servers refuse a message in the middle of tool use, and others drop the thinking before it.
    """
    for call in turn.results:
        texts = [f"Error: {call.result}" if call.error else str(call.result)]
        if call is turn.results[-1] and not turn.texts:
            texts += (note.text for note in turn.notes)
        yield call, GAP.join(texts)


def is_deferred(tool: Json) -> bool:
    return bool(tool.get("defer_loading"))
