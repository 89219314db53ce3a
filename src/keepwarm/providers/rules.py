"""`Rules`, the facts about one model's cache on one endpoint, and `Endpoint` itself."""

import re
from enum import StrEnum

from msgspec import Struct

_OPENAI_REGION = re.compile(r"https://([a-z]{2})\.api\.openai\.com(?:[:/]|$)")

DialectName = str  # a key of `formats.DIALECTS`


class Control(StrEnum):
    """How a request steers the cache."""

    NONE = "none"  # the model has no cache
    AUTOMATIC = "automatic"  # the provider decides alone; no marker is taken
    MARKERS = "markers"  # cache_control or cachePoint; nothing is cached without one
    OPTIONAL_MARKERS = "optional-markers"  # a marker trades a free cache for paid writes
    BREAKPOINTS = "breakpoints"  # prompt_cache_breakpoint, beside an implicit one at the tail
    REQUEST_MARKER = "request-marker"  # only a top-level cache_control is obeyed


class Routing(StrEnum):
    """What steers calls with one prefix to the machine that holds it."""

    NONE = "none"
    PREFIX_KEY = "prefix-key"  # prompt_cache_key, from the stable prefix
    SESSION_KEY = "session-key"  # prompt_cache_key, from the conversation
    SESSION_HEADER = "session-header"  # `Rules.session_header`, from the conversation


class Lifetime(Struct, frozen=True):
    name: str  # as on the wire: "5m"
    seconds: int
    write: float  # a multiple of the plain input price


class TokenRates(Struct, frozen=True):
    """What the token estimator knows of a tokenizer."""

    prose: float = 4.0  # bytes a token
    tools: float = 4.0  # bytes a token, of tool definitions as compact JSON
    tool_overhead: int = 0  # tokens added to a request that has tools
    framing: int = 0  # tokens added to every request


class Rules(Struct, frozen=True, kw_only=True):
    """Everything that decisions may rest on, for one endpoint, dialect and model."""

    control: Control = Control.AUTOMATIC
    minimum: int = 1024  # tokens in the shortest prefix that is cached
    read: float = 0.1  # a multiple of the plain input price
    automatic_read: float | None = None  # with optional markers: `read` when none is sent
    # Shortest first. The first is what the provider gives unasked; only those after it can be
    # asked for by name. Never empty: an automatic cache lists its usual lifetime.
    lifetimes: tuple[Lifetime, ...] = (Lifetime("5m", 300, 1.0),)
    # A request can choose it in place of the first. It changes how long the provider keeps data,
    # so it joins them only if the user's settings name it.
    retention: Lifetime | None = None
    step: int = 1  # an automatic cache reports reads in multiples of this
    max_markers: int = 4
    lookback: int = 20  # positions searched from a marker, its own included
    merges_tool_runs: bool = False  # a run of tool calls, or of results, is one position
    readable_at_end: bool = False  # an entry can be read only once its reply is complete
    marks_tools: bool = True
    marks_messages: bool = False  # on Chat, a message of plain text takes the marker itself
    caches_instructions: bool = True  # false where Responses puts `instructions` after `input`
    tool_choice_precedes_system: bool = False  # so changing it loses the system text too
    key_separates: bool = False  # calls with different `prompt_cache_key`s share no entries
    routing: Routing = Routing.NONE
    session_header: str | None = None
    other_session_headers: tuple[str, ...] = ()  # in lower case: ours must not outrank these
    input_count_varies: bool = False  # it may hold the cached tokens or not, whatever the format
    asks_stream_usage: bool = False  # Chat needs, and is known to accept, `include_usage`
    rejections: tuple[int, ...] = (400, 422)  # the statuses with which an edit may be refused
    diagnoses: bool = False  # it can be asked why a request missed
    context: int = 32_000  # tokens that a call is sure to have room for, at the usual price
    native_tools: bool = True
    vision: bool = True  # has no effect; a settings file may still name it
    binds_thinking: bool = False  # thinking is rejected if the prefix before it changed
    drops_thinking: bool = False  # earlier thinking is left out once a person speaks again
    system_messages: bool = False  # a system message may be appended in mid-conversation
    deferred_tools: bool = False
    appended_tools: bool = False  # Responses takes an `additional_tools` item
    tokens: TokenRates = TokenRates()

    def lifetime(self, name: str | None) -> Lifetime:
        """What a request gets by asking for `name`, or else what the provider gives unasked."""
        for each in (*self.lifetimes, self.retention):
            if each and each.name == name:
                return each
        return self.lifetimes[0]


class Endpoint(Struct, frozen=True, kw_only=True):
    """Where a call goes."""

    name: str  # a key of the user's `[providers]`, a built-in profile's name, or else the host
    profile: str  # a built-in profile's canonical name
    origin: str  # scheme, host, port and any path that tells two accounts' caches apart
    edits: bool  # false: the body stays byte-identical, and is only metered
    rollout: float = 1.0  # with `edits`: the share of conversations that are edited, not shadowed
    ttl: str = "auto"  # the `prompt_cache_ttl` in force
    scope: str | None = None  # the `scope` in force
    entry: str | None = None  # the key of the user's `[providers]` whose settings apply
    guessed: bool = False  # nobody declared this host: its profile follows from the path

    @property
    def region(self) -> str | None:
        """That of one of OpenAI's data residency addresses."""
        found = _OPENAI_REGION.match(self.origin)
        return found[1] if found else None
