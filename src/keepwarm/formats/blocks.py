"""The neutral form of a request: one sequence of blocks, in the order that the model reads."""

from bisect import bisect_right
from collections.abc import Callable
from enum import IntEnum, StrEnum
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct, json

from keepwarm.formats.document import Document, History, Path
from keepwarm.providers.rules import Rules

IMAGES = "images"  # as a setting: whether the run has any

# No dimensions or pages are read: an image, file or sound counts as 1,000 tokens at the most.
_MEDIA_BYTES = 4000
_MEDIA_TYPES = frozenset(
    [
        "image",
        "image_url",
        "input_image",
        "input_file",
        "input_audio",
        "file",
        "video_url",
        "document_url",
        "base64",
        "url",
    ]
)
_MEDIA_KEYS = frozenset(
    [
        "bytes",
        "image",
        "video",
        "audio",
        "inlineData",
        "inline_data",
        "fileData",
        "file_data",
        "s3Location",
    ]
)
# The model reads more than these show: content that is encrypted, summarised or kept by the
# provider. Only a bill can tell how much, so each counts as about one token of media.
_HIDDEN_BYTES = 4
_HIDDEN_TYPES = frozenset(["item_reference", "web_search_call", "file_search_call"])
_UNREAD_KEYS = frozenset(
    [
        "type",
        "id",
        "tool_use_id",
        "toolUseId",
        "call_id",
        "status",
        "signature",
        "encrypted_content",
        "thoughtSignature",
        "thought_signature",
    ]
)


class Section(IntEnum):
    TOOLS = 0
    SYSTEM = 1
    MESSAGES = 2


class Separator(Struct, frozen=True):
    """A field outside the prompt whose change loses the cache, from `section` on.

    It enters a prefix's hash only in requests that have it, so a new row changes no other hash.
    """

    field: str  # a path with dots, or `IMAGES`
    section: Section
    defaults: tuple[object, ...] = ()  # values that mean the same as leaving it out
    only: Callable[[Rules], bool] | None = None  # elsewhere it takes effect at `slot`, if any
    # Stored hashes have a place for it in this section, even where it is absent. Rows that have
    # a slot must keep it, and their order. A new row needs none.
    slot: Section | None = None


class Kind(StrEnum):
    TOOL = "tool"
    TEXT = "text"
    IMAGE = "image"
    DOCUMENT = "document"
    TOOL_CALL = "tool_call"
    TOOL_RESULT = "tool_result"
    THINKING = "thinking"
    OTHER = "other"


_START = attrgetter("start")
_THINKING = Kind.THINKING  # an enum is slow to give up a member
_WEIGHED_AS_JSON = frozenset((Kind.TOOL, Kind.TOOL_CALL))


class Part(Struct, gc=False):
    """What a dialect finds in one item of a list. It lives only while that item is read."""

    kind: Kind | None  # None: nothing that the prefix holds, such as a cache point
    value: Any = None  # its content, less cache metadata; for plain text, the string
    index: int | None = None  # its place in the item's content; None if that is no list
    role: str = ""  # "system", "user", "assistant" or "tool"
    markable: bool = False
    markers: tuple[str, ...] = ()  # lifetimes of the caller's markers here; "" for the default
    frame: Any = None  # whatever else of the item the model reads with this part
    name: str = ""  # a tool's
    call: str | None = None  # the id of the tool call that it makes or answers
    by_code: bool = False  # it says that the model's code made that call, and not the model


class Block(Struct, frozen=True, gc=False):
    """A part, reduced to hashes and counts. Requests with a common prefix share these."""

    kind: Kind
    role: str
    item: int
    index: int | None
    markable: bool
    digest: int  # of this block alone
    head: int  # of its opening bytes
    gist: int  # of a tool's name, or of a text's opening words less any with digits
    chain: int  # of its run up to and including this block
    size: int  # bytes of its run up to and including this block
    position: int  # in its run, counting consecutive tool calls, or results, as one
    opaque: int  # how many of those are images, files or encrypted, so that `size` is a guess


class Run(Struct):
    """One list of the request, or a stretch of one."""

    section: Section
    path: tuple[str, ...]
    items: list[Raw] | History
    bare: bool = False  # written as its one item, with no list around it
    stretch: range | None = None  # the items that belong to it, if not all do
    # The reader fills in the rest.
    separators: tuple[str, ...] = ()  # fields whose change loses the cache from here on
    settings: tuple[str, ...] = ()  # fields that enter the prefix's hash here
    start: int = 0  # of its first block in the request

    def item_path(self, block: Block) -> Path:
        return self.path if self.bare else (*self.path, block.item)


class Request(Struct):
    document: Document
    runs: list[Run]  # those with blocks
    blocks: list[Block]
    markers: list[tuple[int, str]]  # the caller's: block index and lifetime, in order
    settings: dict[str, int]  # a hash of each separator that it has
    system: list[Any] = []  # each system block's content, once someone has asked
    marked: list[Path] = []  # the items that hold those markers, in order
    forbids_storing: bool = False  # the caller has told the provider not to keep it

    def run_of(self, index: int) -> Run:
        return self.runs[bisect_right(self.runs, index, key=_START) - 1]

    def span(self, section: Section) -> range:
        """The indexes of a section's blocks."""
        start = stop = len(self.blocks)
        for run in reversed(self.runs):
            start = run.start if run.section >= section else start
            stop = run.start if run.section > section else stop
        return range(start, stop)


def weigh(part: Part) -> tuple[int, int]:
    """The bytes that stand for a part in token estimates: of its text, and of its media.

    The second is a guess, and is 0 only if the first tells the whole size.
    """
    if part.kind in _WEIGHED_AS_JSON:
        return len(json.encode(part.value)), 0
    size, media = 0, _HIDDEN_BYTES * (part.kind is _THINKING)
    if type(part.value) is str and part.value.isascii():  # as most parts are
        return len(part.value), media
    values = [part.value]
    for value in values:  # it grows by what each one holds
        if type(value) is str:
            size += len(value) if value.isascii() else len(value.encode())
        elif type(value) is list:
            values += value
        elif type(value) is not dict:
            size += 0 if value is None else 4
        elif (name := str(value.get("type"))) in _MEDIA_TYPES or not _MEDIA_KEYS.isdisjoint(value):
            media += _weigh_media(json.encode(value))
        else:
            if name in _HIDDEN_TYPES or value.get("encrypted_content"):
                media += _HIDDEN_BYTES
            for key in value:
                if key not in _UNREAD_KEYS:
                    values.append(value[key])
    return size, media


def _weigh_media(encoded: bytes) -> int:
    inline = any(sign in encoded[:300] for sign in (b"base64", b'"bytes"', b'"data"'))
    return min(len(encoded), _MEDIA_BYTES) if inline else _MEDIA_BYTES


def format_path(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
