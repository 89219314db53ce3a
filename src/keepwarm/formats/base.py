"""`Dialect`, the base class of every wire format, and the helpers that several formats share.

No code above this package knows a vendor's field names.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, cast
from urllib.parse import quote, unquote

from msgspec import Struct, json

from keepwarm.errors import KeepwarmError
from keepwarm.formats.blocks import Block, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.document import Document, Json, Path, closed, objects, opened
from keepwarm.formats.reply import Counts, Reply, dig, stated_cost, tier_named
from keepwarm.providers.rules import Control, DialectName, Endpoint, Rules

FEW_TOKENS = 16  # the lowest output limit that OpenAI's reasoning models take
VOLATILE_SUFFIX = '\n\n<agent-context kind="volatile"'  # how a Conversation begins one
# Tools that the caller runs. Any other type, one unknown today included, may run on the server.
_CLIENT_TOOL = re.compile(
    r"function|custom|local_shell|apply_patch|(bash|text_editor|computer|memory)_\d+"
)
MARKERS = ("cache_control", "prompt_cache_breakpoint")
# Not arguments or schemas, where a field with a marker's name would be the user's own data.
HOLDERS = ("content", "source", "output", "function", "tool_references")
_WAYS_TO_MARKERS = frozenset(MARKERS + HOLDERS)
_TEXT = Kind.TEXT  # an enum is slow to give up a member

if TYPE_CHECKING:
    from keepwarm.formats.writer import Writer

MARKED = (Control.MARKERS, Control.OPTIONAL_MARKERS, Control.BREAKPOINTS)
REQUEST_MARKER_PATH = ("cache_control",)
_SESSION_FIELDS = ("session_id", "litellm_session_id", "prompt_cache_key")
_TOKENS = (
    ("fallback_credit_token",),
    ("fallback_credit_token", "token"),
    ("resumption", "token"),
    ("additionalModelRequestFields", "fallback_credit_token"),
    ("additionalModelRequestFields", "fallback_credit_token", "token"),
    ("additionalModelRequestFields", "resumption", "token"),
    ("continuationToken",),
    ("continuation_token",),
)


class Cheapest(Struct, frozen=True):
    """A request that touches the cache as another does, and generates next to nothing."""

    document: Document
    output: int  # the most tokens that it can generate


def limited(document: Document, path: Path, least: int, thinking: Any = None) -> Cheapest:
    # A thinking budget is part of the cache's identity, and the limit has to exceed it.
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    output = budget + 1 if isinstance(budget, int) else least
    return Cheapest(document.set(path, output), output)


class _Tool(Struct):
    type: Any = None


_read_tool = json.Decoder(_Tool).decode


def tool_types(document: Document, *path: str) -> list[Any]:
    return [_read_tool(tool).type for tool in document.items(*path)[0]]


def any_server_tool(types: Iterable[Any]) -> bool:
    return not all(_CLIENT_TOOL.fullmatch(str(each or "custom")) for each in types)


def tools_in_history(document: Document, key: str, *signs: bytes) -> Iterator[Json]:
    """Tools can also be defined in mid-conversation. Only a history that has one is decoded."""
    history = bytes(closed(document.node(key)))
    if not any(sign in history for sign in signs):
        return
    for item in objects(json.decode(history)):
        yield from objects(item.get("tools"))
        added = objects([block.get("tool") for block in objects(item.get("content"))])
        yield from objects([tool.get("definition") for tool in added])


def blocks_in(request: Json) -> list[Json]:
    """Those of a decoded request's messages."""
    return [
        block for turn in objects(request.get("messages")) for block in objects(turn.get("content"))
    ]


def marked_text(text: str) -> list[Json]:
    return [{"type": "text", "text": text, "cache_control": cache_control(None)}]


def cache_control(ttl: str | None) -> dict[str, str]:
    return {"type": "ephemeral", "ttl": ttl} if ttl else {"type": "ephemeral"}


def lifetime_of(marker: Any) -> str | None:
    """The lifetime that a marker names: "" for the default, None if it is no marker."""
    return str(marker.get("ttl") or "") if isinstance(marker, dict) else None


def take_markers(value: Any) -> tuple[str, ...]:
    """Remove the markers from a block and from the blocks in it, and list their lifetimes."""
    if type(value) is list:
        return tuple(chain.from_iterable(map(take_markers, value)))
    found: tuple[str, ...] = ()
    if type(value) is dict and not _WAYS_TO_MARKERS.isdisjoint(value):
        for key in HOLDERS:
            if key in value and type(value[key]) is not str:
                found += take_markers(value[key])
        for key in MARKERS:
            if key in value and (ttl := lifetime_of(value.pop(key))) is not None:
                found += (ttl,)
    return found


def tie_to_call(part: Part, call: Any, caller: Any = None) -> Part:
    """Note the tool call that `part` belongs to, and who made it if the part says so."""
    part.call = None if call is None else str(call)
    part.by_code = isinstance(caller, dict) and caller.get("type") != "direct"
    return part


def text_part(text: Any, index: int | None, role: str, markers: tuple[str, ...] = ()) -> Part:
    # Providers refuse a marker on blank text.
    markable = isinstance(text, str) and bool(text) and not text.isspace()
    markable = markable and not text.startswith(VOLATILE_SUFFIX)
    return Part(_TEXT, text, index, role, markable, markers)


class NotePlace(StrEnum):
    """Where a note goes."""

    SYSTEM = "a system message at the end"
    USER = "a user message at the end"
    BLOCK = "a block at the end of the last message"
    TEXT = "the end of the last message's text"


class Dialect(ABC):
    """One wire format. With a name and the abstract methods alone, its calls are metered.

    Such a format is never edited, pinged, probed or spoken by a `Conversation`. Edits that a
    format has no field for return the document itself.
    """

    name: ClassVar[DialectName]
    separators: ClassVar[tuple[Separator, ...]] = ()
    takes_edits: ClassVar[bool] = False
    text_type: ClassVar[str | None] = "text"  # the `type` of a text block
    tools_path: ClassVar[tuple[str, ...]] = ("tools",)
    groups_tools: ClassVar[bool] = False  # one item of that list declares many functions
    system_fields: ClassVar[tuple[str, ...]] = ("system",)  # its spellings
    turns_field: ClassVar[str] = "messages"
    content_field: ClassVar[str] = "content"  # of a turn
    limit_fields: ClassVar[tuple[str, ...]] = ()  # the spellings of the limit on output tokens
    choices_fields: ClassVar[tuple[str, ...]] = ()  # and of how many replies are wanted
    key_field: ClassVar[str | None] = None  # holds the key that routes a call to its cache
    # Whether a reply's token for a retry can matter although the model takes no markers.
    offers_tokens: ClassVar[bool] = False
    # Claude's `thinking` option, in the formats that are known to pass all of it on.
    thinking_path: ClassVar[tuple[str, ...] | None] = None
    stored_path: ClassVar[re.Pattern[str] | None] = None  # of a stored reply; its group is the id
    url_path: ClassVar[str | None] = None  # for requests of our own; "{}" stands for the model
    streamed_paths: ClassVar[dict[str, str]] = {}  # how a streamed path ends, and its whole twin
    usage_option: ClassVar[Json] = {}  # without it a stream may lack usage, but some hosts refuse
    writer_name: ClassVar[str | None] = None  # a class in the `conversation.py` of its folder
    probes_markers: ClassVar[bool] = False  # `probe` can put a marker on the system text
    error_names: ClassVar[dict[int, str]] = {  # by status
        400: "invalid_request_error",
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        500: "api_error",
    }

    # Reading a request

    @abstractmethod
    def serves(self, path: str) -> bool: ...

    def stored_in(self, path: str) -> str | None:
        """The id of the stored reply that this path reads, resumes or cancels."""
        found = self.stored_path.search(path) if self.stored_path else None
        return unquote(found[1]) if found else None

    def runs_in_background(self, document: Document) -> bool:
        """Whether the work goes on after the reply, which then may lack the usage."""
        return self.stored_path is not None and document.get("background") is True

    def editable(self, path: str) -> bool:
        """False for a path that is metered, but has no use for cache metadata."""
        return self.takes_edits

    def recognises(self, request: Json) -> bool:
        """Whether a body that came with no URL has a field that is this format's own."""
        return False

    def model_in(self, path: str) -> str | None:
        """The model, where the path names it."""
        return None

    def runs(self, document: Document, rules: Rules) -> list[Run]:
        """The lists that make up the prompt, in the order that the model reads them."""
        spelled = (name for name in self.system_fields if name in document)
        system = next(spelled, self.system_fields[-1])
        paths = self.tools_path, (system,), (self.turns_field,)
        return [
            Run(section, path, *document.items(*path))
            for section, path in zip(Section, paths, strict=True)
        ]

    @abstractmethod
    def parts(self, run: Run, item: Any) -> Iterable[Part]:
        """The parts of one decoded item, which this may take apart."""

    def accepts(self, block: Block, rules: Rules) -> bool:
        """Whether a marker may go on `block`."""
        return block.markable and (block.kind is not Kind.TOOL or rules.marks_tools)

    def request_marker(self, document: Document) -> str | None:
        """The lifetime of a marker that the caller set on the whole request."""
        return lifetime_of(document.get("cache_control"))

    def request_lifetime(self, document: Document) -> str | None:
        """The lifetime that the caller chose for all of a request's entries."""
        return None

    def is_explicit(self, document: Document) -> bool | None:
        """Whether the caller has turned the provider's own breakpoint off. None: it did not say."""
        return None

    def has_session(self, document: Document) -> bool:
        """Whether the caller already tells a gateway which calls belong together."""
        named = any(field in document for field in _SESSION_FIELDS)
        return named or document.get("metadata", "session_id") is not None

    def cache_key(self, document: Document) -> str | None:
        """The caller's own routing key."""
        key = document.get(self.key_field) if self.key_field else None
        return None if key is None else str(key)

    def output_limit(self, document: Document) -> int | None:
        """The most tokens that the reply can have, where the request says."""

        def first(fields: tuple[str, ...]) -> int | None:
            values = (document.get(*field.split(".")) for field in fields)
            return next((value for value in values if type(value) is int and value >= 0), None)

        limit = first(self.limit_fields)
        return None if limit is None else limit * (first(self.choices_fields) or 1)

    def only_warms(self, document: Document) -> bool:
        """Whether it asks for no reply, and so is sent only to write the cache."""
        return self.output_limit(document) == 0

    def continues(self, document: Document) -> str | None:
        """The id of the stored prompt that this request adds to, if it does not hold it all."""
        return None

    def stores_reply(self, document: Document) -> bool:
        """Whether a later request may continue from the id of this one's reply."""
        return self.in_thread(document)

    def forbids_storing(self, document: Document) -> bool:
        """Whether the caller has told the provider not to keep the request."""
        return document.get("store") is False

    def in_thread(self, document: Document) -> bool:
        """Whether the provider keeps the tools and system text, and their markers, for later."""
        return False

    def may_run_code(self, document: Document) -> bool:
        """Whether there is any sign that the model's own code could call the caller's tools."""
        return False

    def may_think(self, document: Document) -> bool:
        """Whether the reply can hold thinking. Unless it is turned off, it may be on."""
        return bool(document.get(*self.thinking_path or ("thinking",), "type") != "disabled")

    def first_thinking(self, request: Request) -> int | None:
        """The number of the first message that holds thinking."""
        return next((block.item for block in request.blocks if block.kind is Kind.THINKING), None)

    def signature_of(self, thinking: Part) -> str:
        return str(dig(thinking.value, "signature"))

    def has_server_tools(self, document: Document) -> bool:
        """Whether any of its tools might be run by the provider."""
        return any_server_tool(tool_types(document, *self.tools_path))

    def redeems(self, document: Document) -> str | None:
        """The token, from an earlier reply, that holds only for that reply's prompt."""
        # Gateways pass Claude's fields on in other formats too.
        for path in _TOKENS:
            if path[0] in document and isinstance(token := document.get(*path), str) and token:
                return token
        return None

    def uncached_bytes(self, document: Document, rules: Rules) -> int:
        """The size of the prompt's parts that are in no run, as the provider never caches them."""
        return 0

    def content_path(self, run: Run, block: Block) -> Path | None:
        """Where the list or string that holds `block` is; None if its item is the block."""
        return (*run.item_path(block), "content") if run.section is Section.MESSAGES else None

    def path(self, request: Request, index: int) -> Path:
        run, block = request.run_of(index), request.blocks[index]
        content = self.content_path(run, block)
        if content is None or (block.index is None and block.kind is not Kind.TEXT):
            return run.item_path(block)
        return content if block.index is None else (*content, block.index)

    def part(self, request: Request, index: int) -> Part:
        """A block's content, decoded afresh."""
        return next(self.parts_in(request, range(index, index + 1)))

    def parts_in(self, request: Request, span: range) -> Iterator[Part]:
        """The same for a row of blocks. An item is decoded once, however many it holds."""
        index = span.start
        while index < span.stop:
            run, block = request.run_of(index), request.blocks[index]
            first = index
            while first > run.start and request.blocks[first - 1].item == block.item:
                first -= 1
            found = self.parts(run, json.decode(run.items[block.item]))
            parts = [part for part in found if part.kind is not None]
            yield from parts[index - first : span.stop - first]
            index = first + len(parts)

    # Writing a plan back

    def mark(
        self, document: Document, request: Request, index: int, ttl: str | None, rules: Rules
    ) -> Document:
        """Put a marker on a block. Callers go from the last block to the first."""
        document, holder, place = self._listed(document, request, index)
        return document.set((*holder, place, "cache_control"), cache_control(ttl))

    def marker_path(self, request: Request, index: int) -> Path:
        """Where a block's own marker is, if it has one."""
        return (*self.path(request, index), "cache_control")

    def retime(self, document: Document, marker: Path, ttl: str) -> Document:
        return document.set((*marker, "ttl"), ttl)

    def can_split(self, request: Request, index: int, rules: Rules) -> bool:
        """Whether a block is plain text, whose pieces could take markers."""
        block = request.blocks[index]
        is_plain = block.kind is Kind.TEXT and block.role in ("system", "user", "assistant")
        return is_plain and self.accepts(block, rules)

    def split(
        self, document: Document, request: Request, index: int, pieces: list[str]
    ) -> Document:
        """Make text blocks of one. Its other fields, a marker too, stay with the last.

        Callers go from the last block to the first.
        """
        document, holder, place = self._listed(document, request, index)
        document = document.set((*holder, place, "text"), pieces[-1])
        return document.splice(holder, place, place, list(map(self.text_block, pieces[:-1])))

    def add_text(self, request: Request, index: int, text: str) -> Document:
        """Put a text block at the end of the list that holds block `index`."""
        document, holder, _ = self._listed(request.document, request, index)
        return document.edit(
            holder, lambda blocks: [*opened(blocks), closed(self.text_block(text))]
        )

    def mark_request(self, document: Document, ttl: str | None) -> Document:
        return document.set(REQUEST_MARKER_PATH, cache_control(ttl))

    def unmark_request(self, document: Document, rules: Rules) -> Document:
        """Without what the caller said of a marker at the end of the whole request."""
        is_marked = self.request_marker(document) is not None
        return document.without(*REQUEST_MARKER_PATH) if is_marked else document

    def set_options(self, document: Document, *, ttl: str | None, explicit: bool) -> Document:
        return document

    def set_key(self, document: Document, key: str) -> Document:
        if self.key_field is None or self.cache_key(document) is not None:
            return document
        return document.set((self.key_field,), key)

    def ask_usage(self, document: Document) -> Document:
        """Ask a stream for usage that it would otherwise lack."""
        return document

    def ask_diagnosis(self, document: Document, previous: str | None) -> Document:
        """Have the provider compare this request with the one that got reply `previous`."""
        return document

    def text_block(self, text: Any) -> dict[str, Any]:
        return {"type": self.text_type, "text": text} if self.text_type else {"text": text}

    def _listed(
        self, document: Document, request: Request, index: int
    ) -> tuple[Document, Path, int]:
        """The list that holds a block and its place there, after making a list of a string."""
        run, block = request.run_of(index), request.blocks[index]
        holder = self.content_path(run, block)
        place = block.index
        if holder is None:
            holder, place = run.path, None if run.bare else block.item
        if place is None:
            document = document.edit(holder, lambda text: [self.text_block(text)])
        return document, holder, place or 0

    # Adding a note, for `stabilize`

    def note_place(self, request: Request, endpoint: Endpoint, rules: Rules) -> NotePlace | None:
        """Where a note can follow a last turn that is not the model's. None: nowhere."""
        return None

    def note_message(self, document: Document, role: str, note: str) -> Json:
        return {"role": role, self.content_field: [self.text_block(note)]}

    def with_listed_turns(self, document: Document) -> Document:
        """With its turns as a list, where the format also takes one bare string."""
        return document

    # Requests of our own: pings, warming, probes and conversations

    def cheapest(self, document: Document, profile: str, rules: Rules) -> Cheapest | None:
        """Unstored, and with the least output. None if the output cannot be limited."""
        return None

    def probe(self, system: str, turns: list[Json], marked: bool) -> Json | None:
        """A request of plain text, perhaps with a marker on `system`. None: it is not probed."""
        return None

    def writer(self) -> "type[Writer] | None":
        """What speaks for a `Conversation`. It is imported here, as most programs never ask."""
        if self.writer_name is None:
            return None
        module = import_module(f"{type(self).__module__}.conversation")
        return cast("type[Writer]", getattr(module, self.writer_name))

    def message(self, role: str, text: str) -> Json:
        """A turn in its plainest form. Formats whose blocks have a type take a string."""
        return {"role": role, self.content_field: text if self.text_type else [{"text": text}]}

    def body_from(self, arguments: Json) -> Json:
        """The body that an SDK sends for these arguments."""
        return {name: value for name, value in arguments.items() if name != "modelId"}

    def with_model(self, body: Json, model: str) -> Json:
        return body if "{}" in (self.url_path or "") else body | {"model": model}

    def with_limit(self, body: Json, model: str, tokens: int) -> Json:
        holder, _, field = self.limit_fields[0].rpartition(".")
        return body | ({holder: {field: tokens}} if holder else {field: tokens})

    def streamed(self, url: str, body: Json) -> tuple[str, Json]:
        for streamed, whole in self.streamed_paths.items():
            if url.endswith(whole):
                return url.removesuffix(whole) + streamed, body
        return url, body | {"stream": True}

    def unstreamed(self, url: str) -> str:
        path, _, query = url.partition("?")
        for streamed, whole in self.streamed_paths.items():
            if path.endswith(streamed):
                path = path.removesuffix(streamed) + whole
        query = "&".join(pair for pair in query.split("&") if pair != "alt=sse")
        return f"{path}?{query}" if query else path

    def path_for(self, model: str) -> str:
        if self.url_path is None:
            raise KeepwarmError(f"keepwarm meters {self.name} calls, but cannot send one.")
        return self.url_path.format(quote(model, safe=""))

    def key_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    def usual_provider(self, model: str) -> str | None:
        """Who serves this model in this format, where that is beyond doubt."""
        return None

    def refusal(self, status: int, code: str, message: str) -> tuple[dict[str, str], Json]:
        """The headers and body of an error of keepwarm's own, as the caller's SDK reads it."""
        kind = self._error_name(status)
        return {}, {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def _error_name(self, status: int) -> str:
        return self.error_names.get(status) or self.error_names[500 if status >= 500 else 400]

    # Reading a reply

    tier_header: ClassVar[str] = "x-amzn-bedrock-service-tier"  # where a body may not name it

    @abstractmethod
    def observe(self, reply: Reply, event: dict[str, Any]) -> None:
        """Take note of one stream event, or of a whole unstreamed body."""

    @abstractmethod
    def counts(self, usage: dict[str, Any], headers: Mapping[str, str]) -> Counts | None: ...

    def bill(
        self, reply: Reply, headers: Mapping[str, str], request: Document | None = None
    ) -> Counts | None:
        """`counts`, with all else in the reply or its request that changes what is charged."""
        counts = self.counts(reply.usage, headers)
        if counts is None:
            return None
        counts.server_tools |= reply.server_tools
        counts.fees = {str(fee): n for fee, n in (reply.fees | counts.fees).items() if n}
        counts.service_tier = reply.service_tier or tier_named(headers.get(self.tier_header, ""))
        counts.cost = stated_cost(reply, headers)
        return counts

    def is_opening(self, event: dict[str, Any]) -> bool:
        """Whether a stream may send `event` before the model has done any work."""
        return False

    def is_last_before_usage(self, event: dict[str, Any]) -> bool:
        """Whether `event` tells the caller that the reply is over, though usage may follow."""
        return False

    def is_usage_only(self, event: dict[str, Any]) -> bool:
        """Whether `event` exists only because `ask_usage` asked."""
        return False
