"""Each conversation's latest request as keyed hashes, which outlast a restart and reach other
workers. They show which block changed, though not the character or the kind of text."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from keepwarm.accounting.miss import Cause, Change
from keepwarm.bounded import Bounded
from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import Lesson
from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Section
from keepwarm.formats.reader import Keyed
from keepwarm.misses.changes import unordered
from keepwarm.misses.comparing import CAUSES, Divergence, path_in
from keepwarm.misses.edits import differing

_MAX_CONVERSATIONS, _MAX_NAMES, _MAX_SECTIONS, _MAX_TOOLS = 5000, 4096, 512, 4096
_MOST_BLOCKS = 256  # of a section; a longer one is known only by its name
_MOST_TEXTS = 8  # system blocks that are hashed in pieces
_PIECES, _SHORTEST_PIECE, _PIECE_BYTES = 32, 64, 4  # to a text; characters; of each one's hash
_OPENING = (Section.TOOLS, Section.SYSTEM)


class BlockPrint(Struct, frozen=True, array_like=True, gc=False):
    """A tool or a block of system text, in keyed hashes."""

    digest: int
    unordered: int = 0  # of a tool, whatever the order inside it
    length: int = 0  # of a text, in characters
    pieces: bytes = b""  # and a short hash of each part of it


class Fingerprint(Struct, frozen=True, array_like=True):
    """A request in keyed hashes and counts, for the next one to be compared with."""

    record: str  # its id
    conversation: str
    at: float
    ended: float
    dialect: str
    model: int
    served_model: int
    key: int  # that routed it
    reply: int  # names the provider's id for it
    settings: dict[str, int]
    sections: tuple[int, int]  # names for its tools and its system text, or 0
    messages: int  # in blocks
    tail: int  # names them all; 0 if the provider holds some
    sketch: list[int]  # see `Lineage.resembling`
    size: int  # in bytes
    history: int  # those of them that are in messages
    tokens: int  # as reported, or 0
    cached: int  # those of them that it left in the cache
    is_exact: bool  # the provider reported that too
    seconds: int  # the lifetime of its last entry


Sections = dict[int, tuple[BlockPrint, ...]]


class Fingerprinted(Lesson, frozen=True):
    fingerprint: Fingerprint
    names: list[int] = []  # under which a first turn finds it
    sections: Sections = {}  # those of its sections that are new


class SavedFingerprints(Struct):
    latest: dict[str, Fingerprint]
    by_name: dict[int, str]
    sections: Sections


class Fingerprints:
    def __init__(self, keyed: Keyed, saved: SavedFingerprints | None = None) -> None:
        self.keyed = keyed
        self.latest: Bounded[str, Fingerprint] = Bounded(_MAX_CONVERSATIONS)
        self._by_name: Bounded[int, str] = Bounded(_MAX_NAMES)
        self.sections: Bounded[int, tuple[BlockPrint, ...]] = Bounded(_MAX_SECTIONS)
        self._tools: Bounded[int, BlockPrint] = Bounded(_MAX_TOOLS)  # to decode each only once
        if saved is not None:
            self.latest.update(saved.latest)
            self._by_name.update(saved.by_name)
            self.sections.update(saved.sections)

    def save(self) -> SavedFingerprints:
        return SavedFingerprints(dict(self.latest), dict(self._by_name), dict(self.sections))

    def keep(self, found: Fingerprint, names: list[int], sections: Sections) -> None:
        """`names` are for `named`. Workers hear of requests in any order."""
        for name in found.sections:
            if (blocks := sections.get(name) or self.sections.get(name)) is not None:
                self.sections.put(name, blocks)
        known = self.latest.get(found.conversation)
        if known is None or known.at <= found.at:
            self.latest.put(found.conversation, found)
            for name in names:
                self._by_name.put(name, found.conversation)

    def named(self, names: Iterable[int]) -> Fingerprint | None:
        """The last request under the first of these names that has one."""
        found = (self.latest.get(self._by_name.get(name, "")) for name in names)
        return next(filter(None, found), None)

    def new_sections(self, layout: Layout, dialect: Dialect, names: Iterable[int]) -> Sections:
        """Most requests have the tools and system text of an earlier one, and so have none."""
        found = {}
        for span, name in zip((layout.tools, layout.system), names, strict=True):
            if name not in self.sections and 0 < len(span) <= _MOST_BLOCKS:
                of = self.of_tool if span is layout.tools else self._of_text
                found[name] = tuple(of(layout, dialect, index) for index in span)
        return found

    def of_tool(self, layout: Layout, dialect: Dialect, index: int) -> BlockPrint:
        digest = layout.blocks[index].digest
        if (known := self._tools.get(digest)) is None:
            value = dialect.part(layout.request, index).value
            known = self._tools.put(digest, BlockPrint(digest, self.keyed(unordered(value))))
        return known

    def _of_text(self, layout: Layout, dialect: Dialect, index: int) -> BlockPrint:
        digest, is_early = layout.blocks[index].digest, index - layout.system.start < _MOST_TEXTS
        text = dialect.part(layout.request, index).value if is_early else None
        if not isinstance(text, str):
            return BlockPrint(digest)
        return BlockPrint(digest, 0, len(text), b"".join(self._pieces(text, len(text), 0)))

    def share(self, old: BlockPrint, new: Any) -> float:
        """How much of the text `new` was in `old` too, in its place from either end."""
        if not (isinstance(new, str) and new and old.pieces):
            return 0.0
        known = [
            old.pieces[at : at + _PIECE_BYTES] for at in range(0, len(old.pieces), _PIECE_BYTES)
        ]
        ends = (self._pieces(new, old.length, shift) for shift in {0, len(new) - old.length})
        same = sum(piece in found for piece, *found in zip(known, *ends, strict=True))
        return min(1.0, same / len(known) * old.length / len(new))

    def _pieces(self, text: str, length: int, shift: int) -> Iterator[bytes]:
        step = max(_SHORTEST_PIECE, -(-length // _PIECES))
        for start in range(0, length, step):
            piece = text[max(0, start + shift) : max(0, min(start + step, length) + shift)]
            name = self.keyed.of_bytes(piece.encode(errors="surrogatepass"))
            yield name.to_bytes(8)[-_PIECE_BYTES:]


def section_names(layout: Layout) -> tuple[int, int]:
    """Of the tools and of the system text. A run's last chain stands for all of it."""
    names, runs = [0, 0], layout.request.runs
    for run, following in zip(runs, [*runs[1:], None], strict=False):
        if run.section in _OPENING:
            last = layout.blocks[following.start - 1 if following else -1]
            names[run.section] = (3 * names[run.section] + last.chain) % 2**63
    return names[0], names[1]


def bytes_through(layout: Layout, index: int) -> int:
    """The size of the prefix that ends with this block."""
    ends = [run.start - 1 for run in layout.request.runs[1:] if run.start <= index]
    return sum(layout.blocks[at].size for at in (*ends, index)) if index >= 0 else 0


def extends(layout: Layout, earlier: Fingerprint) -> bool:
    """Whether it has all the messages of that request."""
    messages, count = layout.messages, earlier.messages
    return 0 < count <= len(messages) and layout.blocks[messages[count - 1]].chain == earlier.tail


class HashComparison:
    """As `comparing.Comparison`, where only the fingerprint of the earlier request is at hand."""

    def __init__(
        self, known: Fingerprints, before: Fingerprint, layout: Layout, dialect: Dialect, model: str
    ) -> None:
        self._known, self._before, self._layout = known, before, layout
        self._dialect, self._model = dialect, model

    def every(self, *, history: bool) -> Iterator[Divergence]:
        """In the order that the model reads. `history`: the messages should be the same too."""
        layout, before, keyed = self._layout, self._before, self._known.keyed
        if before.model != keyed(self._model):
            yield Divergence(Cause.MODEL_CHANGED, "model", 0)
        if before.dialect != self._dialect.name:
            return
        names = section_names(layout)
        for section in Section:
            for run in layout.request.runs:
                for name in run.separators if run.section is section else ():
                    if before.settings.get(name) != layout.request.settings.get(name):
                        yield Divergence(Cause.SETTINGS_CHANGED, name, run.start)
            if section in _OPENING and names[section] != before.sections[section]:
                yield from self._within(section)
        if history and not extends(layout, before):
            path = path_in(layout, self._dialect, Section.MESSAGES)
            yield Divergence(Cause.HISTORY_CHANGED, path, layout.messages.start)

    def repeated_opening(self) -> int:
        """The tokens of tools and system text that the earlier request had too, in any place."""
        layout, known = self._layout, self._known
        tools, system = (known.sections.get(name, ()) for name in self._before.sections)
        digests, schemas = {b.digest for b in (*tools, *system)}, {b.unordered for b in tools}
        tokens = 0.0
        for index in range(layout.messages.start):
            share: float = layout.blocks[index].digest in digests
            if not share and index in layout.tools:
                share = known.of_tool(layout, self._dialect, index).unordered in schemas
            elif not share and (place := index - layout.system.start) < len(system):
                share = known.share(system[place], self._dialect.part(layout.request, index).value)
            tokens += share * (layout.tokens(index) - layout.tokens(index - 1))
        return round(tokens)

    def _within(self, section: Section) -> Iterator[Divergence]:
        layout, dialect, cause = self._layout, self._dialect, CAUSES[section]
        span, name = layout.request.span(section), self._before.sections[section]
        if (blocks := self._known.sections.get(name) if name else ()) is None:
            yield Divergence(cause, path_in(layout, dialect, section), span.start)
            return
        old, new = [b.digest for b in blocks], [layout.blocks[at].digest for at in span]
        is_reordered = sorted(old) == sorted(new)
        for was, now in differing(old, new):
            index = span.start + now.start
            path = path_in(layout, dialect, section, index if index in span else None)
            if is_reordered:
                cause = Cause.TOOLS_REORDERED if section is Section.TOOLS else cause
                yield Divergence(cause, path, index, None, Change.REORDERING)
                return
            if len(was) != len(now):
                yield Divergence(cause, path, index, None, None if now else Change.TRIMMING)
                continue
            for block, index in zip(blocks[was.start : was.stop], span[now.start :], strict=False):
                same = section is Section.TOOLS and (
                    self._known.of_tool(layout, dialect, index).unordered == block.unordered
                )
                path = path_in(layout, dialect, section, index)
                yield Divergence(cause, path, index, None, Change.REORDERING if same else None)
