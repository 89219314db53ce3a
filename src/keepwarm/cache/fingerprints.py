"""What is kept of an earlier request, so that a later one can be compared with it.

A fingerprint is keyed hashes and counts, so it can be saved and shared. The process that served the
request also holds its blocks and its text, for as long as there is room. The measures of how alike
two texts are stand at the end.
"""

from collections.abc import Iterator
from itertools import zip_longest
from operator import attrgetter
from typing import Any
from zlib import crc32

from msgspec import Struct

from keepwarm.bounded import Bounded, Weighed
from keepwarm.cache.layout import Layout
from keepwarm.formats import DIALECTS
from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Block, Request, Section
from keepwarm.formats.reader import Keyed

ALIKE = 0.5  # texts or histories that share this much are two versions of one
_SKETCHED = 4  # blocks from each end of the messages
_MAX_SECTIONS, _MAX_TOOLS, _MAX_SYSTEM_TEXT = 512, 4096, 2 * 2**20  # the last in characters
_MOST_BLOCKS = 256  # of a section; a longer one is known only by its name
_MOST_TEXTS = 8  # system blocks that are hashed in pieces
_PIECES, _SHORTEST_PIECE, _PIECE_BYTES = 32, 64, 4  # to a text; characters; of each one's hash


class Fingerprint(Struct, frozen=True, array_like=True):
    """A request as its caller wrote it, before any edit of keepwarm's."""

    dialect: str
    model: int
    settings: dict[str, int]  # a hash of each field that separates caches
    sections: tuple[int, int]  # names for its tools and its system text, or 0
    messages: int  # in blocks
    tail: int  # a hash of all the messages; 0 if the provider holds some
    sketch: list[int]  # hashes of the first and last few blocks of the messages
    size: int  # in bytes
    history: int  # the bytes that are in messages
    # How it was sent.
    record: str = ""  # its id
    at: float = 0
    repaired: tuple[int, int] = (0, 0)  # `sections`, after the edits of `stabilize`
    key: int = 0  # a hash of its routing key
    seconds: int = 0  # the lifetime of its last entry
    account: int = 0  # its key and endpoint; 0 if not known
    options: dict[str, int] = {}  # see `Reader.options`; empty if not known
    # What its reply said.
    served_model: int = 0
    reply: int = 0  # names the provider's id for it
    tokens: int = 0  # that could be cached
    cached: int = 0  # those of them that it left in the cache
    left_out: dict[str, int] = {}  # see `Reply.left_out`
    harmless: tuple[str, ...] = ()  # options that have changed on the way here, and lost nothing

    def opens_as(self, other: "Fingerprint") -> bool:
        """Whether the two are the same in all but their messages."""
        opening = attrgetter("dialect", "model", "settings", "sections", "repaired")
        return bool(opening(self) == opening(other))

    def went_elsewhere(self, later: "Fingerprint") -> bool:
        return self.account not in (0, later.account)

    def is_extended_by(self, layout: Layout) -> bool:
        messages, count = layout.messages, self.messages
        return 0 < count <= len(messages) and layout.blocks[messages[count - 1]].chain == self.tail


class Sent(Struct, eq=False):
    """A fingerprint, with as much of its request as this process holds. It is never saved."""

    fingerprint: Fingerprint
    blocks: list[Block] = []
    spans: tuple[range, ...] = (range(0),) * len(Section)  # of those blocks, by section
    request: Request | None = None
    reply: str | None = None  # the provider's id for it
    stand_in: "Sent | None" = None  # if another worker served it: the last one like it seen here

    @classmethod
    def of(
        cls, layout: Layout, dialect: Dialect, model: int, owner: int = 0, *, is_whole: bool = True
    ) -> "Sent":
        """`is_whole` is false where the provider holds the start of the prompt."""
        blocks, messages = layout.blocks, layout.messages if is_whole else range(0)
        sketched = sorted({*messages[:_SKETCHED], *messages[-_SKETCHED:]})
        fingerprint = Fingerprint(
            dialect=dialect.name,
            model=model,
            settings=layout.request.settings,
            sections=(sections := section_names(layout)),
            messages=len(layout.messages),
            tail=blocks[-1].chain if messages else 0,
            sketch=[blocks[at].digest ^ owner for at in sketched],
            size=bytes_in(layout, 0, layout.last),
            history=bytes_in(layout, layout.messages.start, layout.last),
            repaired=sections,
        )
        spans = layout.tools, layout.system, layout.messages
        return cls(fingerprint, blocks, spans, layout.request)

    def section(self, section: Section) -> list[Block]:
        return self.blocks[self.spans[section].start : self.spans[section].stop]

    def content(self, index: int) -> Any:
        """A block's content, or None if the text is not at hand."""
        if (request := self.request) is None:
            return None
        dialect, system = DIALECTS[self.fingerprint.dialect], self.spans[Section.SYSTEM]
        if index not in system:
            return dialect.part(request, index).value
        if not request.system:  # one message may hold it all, and is decoded only once
            request.system = [part.value for part in dialect.parts_in(request, system)]
        return request.system[index - system.start]


def section_names(layout: Layout) -> tuple[int, int]:
    """A hash of the tools, and one of the system text."""
    names, runs = [0, 0], layout.request.runs
    for run, following in zip(runs, [*runs[1:], None], strict=False):
        if run.section is not Section.MESSAGES:
            last = layout.blocks[following.start - 1 if following else -1]
            names[run.section] = (3 * names[run.section] + last.chain) % 2**63
    return names[0], names[1]


def bytes_in(layout: Layout, first: int, last: int) -> int:
    """The size of the blocks from `first` to `last`. Block `first` must begin a run."""
    ends = [run.start - 1 for run in layout.request.runs if first < run.start <= last]
    return sum(layout.blocks[at].size for at in (*ends, last)) if first <= last else 0


class BlockPrint(Struct, frozen=True, array_like=True, gc=False):
    """A tool or a block of system text, in keyed hashes."""

    digest: int
    unordered: int = 0  # of a tool, whatever the order inside it
    length: int = 0  # of a text, in characters
    pieces: bytes = b""  # and a short hash of each part of it


Sections = dict[int, tuple[BlockPrint, ...]]  # by name


class BlockPrints:
    """Tools and system text are kept apart from fingerprints, since many requests share them."""

    def __init__(self, keyed: Keyed, saved: Sections) -> None:
        self.sections = Bounded(_MAX_SECTIONS, saved)
        self.texts: Weighed[int, str] = Weighed(_MAX_SYSTEM_TEXT)  # by digest; never saved
        self._keyed = keyed
        self._tools: Bounded[int, BlockPrint] = Bounded(_MAX_TOOLS)  # to decode each only once

    def study(self, sent: Sent) -> Sections:
        """Keep its system text, and return those of its two sections that are new."""
        tools, system, _ = sent.spans
        texts = [self._keep_text(sent, index) for index in system[:_MOST_BLOCKS]]
        found: Sections = {}
        for name, span in zip(sent.fingerprint.sections, (tools, system), strict=True):
            if name in self.sections or not 0 < len(span) <= _MOST_BLOCKS:
                continue
            if span is tools:
                found[name] = tuple(self.of_tool(sent, index) for index in tools)
            else:
                blocks = zip_longest(sent.section(Section.SYSTEM), texts[:_MOST_TEXTS])
                found[name] = tuple(self._of_text(block, text or "") for block, text in blocks)
        return found

    def of_tool(self, sent: Sent, index: int) -> BlockPrint:
        digest = sent.blocks[index].digest
        if (known := self._tools.get(digest)) is None:
            known = BlockPrint(digest, self._keyed(unordered(sent.content(index))))
        return self._tools.put(digest, known)

    def share(self, old: BlockPrint, new: str) -> float:
        """How much of the text `new` was in `old` too, in its place from either end."""
        if not (new and old.pieces):
            return 0.0
        starts = range(0, len(old.pieces), _PIECE_BYTES)
        known = [old.pieces[at : at + _PIECE_BYTES] for at in starts]
        ends = (self._pieces(new, old.length, shift) for shift in {0, len(new) - old.length})
        same = sum(piece in found for piece, *found in zip(known, *ends, strict=True))
        return min(1.0, same / len(known) * old.length / len(new))

    def _keep_text(self, sent: Sent, index: int) -> str:
        digest = sent.blocks[index].digest
        if not isinstance(text := self.texts.get(digest) or sent.content(index), str):
            return ""
        self.texts.put(digest, text, len(text) + 100)
        return text

    def _of_text(self, block: Block, text: str) -> BlockPrint:
        return BlockPrint(block.digest, 0, len(text), b"".join(self._pieces(text, len(text), 0)))

    def _pieces(self, text: str, length: int, shift: int) -> Iterator[bytes]:
        step = max(_SHORTEST_PIECE, -(-length // _PIECES))
        for start in range(0, length, step):
            piece = text[max(0, start + shift) : max(0, min(start + step, length) + shift)]
            name = self._keyed.of_bytes(piece.encode(errors="surrogatepass"))
            yield name.to_bytes(8)[-_PIECE_BYTES:]


def unordered(value: Any) -> list[tuple[int, str]]:
    """Equal for values that differ only in the order of their keys, or of lists such as `enum`."""
    found, pending = [], [(0, value)]
    for place, each in pending:  # it grows by what each one holds
        if isinstance(each, dict):
            found.append((place, "{}"))
            pending += ((crc32(ascii(key).encode(), place), each[key]) for key in each)
        elif isinstance(each, list):
            found.append((place, "[]"))
            pending += ((place, inner) for inner in each)
        else:
            found.append((place, str(each)))
    return sorted(found)


def shared_length(one: str, other: str) -> int:
    """The length of the prefix that two texts have in common."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def shared_ends(one: str, other: str) -> tuple[int, int]:
    """The lengths of their common prefix, and of the common suffix that follows it."""
    start = shared_length(one, other)
    return start, shared_length(one[start:][::-1], other[start:][::-1])


def shared_share(old: str, new: str) -> float:
    """How much of `new` was in `old` too: at its two ends, or else nearly all its lines."""
    ends, known = sum(shared_ends(old, new)), set(old.splitlines())
    lines = sum(len(line) + 1 for line in new.splitlines() if line in known)
    # Two fillings of a template often have some lines in common by chance.
    shared = max(ends, lines) if lines > 0.9 * len(new) else ends
    return min(1.0, shared / max(len(new), 1))


def share_kept(old: str, new: str) -> float:
    """How much of `new` was in `old` too, where it is known to be another version of it."""
    was, now = (text.replace(". ", ".\n").splitlines(keepends=True) for text in (old, new))
    sentences = sum(map(len, filter(set(was).__contains__, now)))
    return max(sum(shared_ends(old, new)), sentences) / max(len(new), 1)


def are_alike(one: str, other: str) -> bool:
    """Whether they are two versions of one text."""
    return shared_share(*sorted((one, other), key=len)) >= ALIKE
