"""All of a `Conversation`'s state, and the versioned JSON document that it is saved as."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from keepwarm.errors import ConversationError
from keepwarm.formats.document import Json
from keepwarm.formats.turns import Exchange, Head, Input, Tool, ToolUse
from keepwarm.providers.rules import DialectName

FORMAT = "keepwarm-conversation"
VERSION = 1


class Options(Struct, frozen=True, kw_only=True):
    model: str
    dialect: DialectName
    profile: str | None
    volatile: Literal["turn", "system"]
    memory_budget: Annotated[int, Meta(ge=0)] | None
    tools_per_turn: Annotated[int, Meta(ge=0)]
    compact_at: Annotated[int, Meta(gt=0)] | None
    cold_after: Annotated[float, Meta(gt=0)] | None
    native_tools: bool
    timezone: str | None  # a name from the tz database; None for any other kind of zone
    timestamps: bool = True


class Told(Struct):
    """What the model knows, from the head and the notes since."""

    texts: dict[str, dict[str, str]] = {}  # by kind of note, then name
    tools: dict[str, Tool] = {}
    recalled: list[str] = []


class Said(Struct, frozen=True, omit_defaults=True):
    stamp: str  # empty for none
    text: str
    attachments: list[Json] = []


class Draft(Struct):
    """The newest turn as `request` rendered it. It joins the history with its reply."""

    input: Input
    told: Told
    said: int  # how many of the waiting messages it holds
    suffix: str
    at: float
    stale: bool = False


class State(Struct):
    options: Options
    head: Head = Head()
    told: Told = field(default_factory=Told)
    history: list[Exchange] = []
    draft: Draft | None = None
    head_is_open: bool = False  # the history was given, and no reply has followed it yet
    # Waiting for the next request.
    summary: str = ""
    interrupted: bool = False  # a turn is unfinished: paused, or its results were summarised
    calls: list[ToolUse] = []
    said: list[Said] = []
    # Standing facts, which outlive a compaction.
    opening: list[str] = []  # system text that came with a given history
    memories: list[str] = []
    skills: dict[str, str] = {}
    tools: dict[str, Tool] = {}
    used: list[str] = []  # tools on demand that the model called, the latest last
    # From the replies.
    last_text: str = ""
    last_at: float = 0.0
    lifetime: int = 0  # seconds, the longest that a reply has reported
    total_input: int = 0
    fixed_input: int = 0  # the part of it that a summary would not shrink
    suffix: str = ""  # the volatile end of the system prompt, as last sent
    compactions: int = 0


class _Saved(msgspec.Struct):
    format: str
    version: int
    state: msgspec.Raw = msgspec.Raw(b"null")


def encode(state: State) -> str:
    saved = _Saved(FORMAT, VERSION, msgspec.Raw(msgspec.json.encode(state)))
    return msgspec.json.encode(saved).decode()


def decode(data: str | bytes, source: str) -> State:
    try:
        text = data if isinstance(data, str) else data.decode()
        saved = msgspec.json.decode(text.removeprefix("\ufeff"), type=_Saved)
        if (saved.format, saved.version) == (FORMAT, VERSION):
            return msgspec.json.decode(saved.state, type=State)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        message = f"{source} is damaged, or is not a saved conversation: {error}"
        raise ConversationError(message) from error
    if saved.format == FORMAT and saved.version > VERSION:
        raise ConversationError(
            f"{source} was saved by a newer keepwarm (format {saved.version}; this one reads "
            f"{VERSION}). Upgrade keepwarm to load it."
        )
    raise ConversationError(f"{source} is not a saved conversation.")
