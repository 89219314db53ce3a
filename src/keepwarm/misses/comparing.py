"""What differs between a request and the one that it follows."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from keepwarm.accounting.miss import Cause, Change, Span
from keepwarm.cache.layout import Layout
from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Block, Section, format_path
from keepwarm.misses.changes import first_difference, shared_share
from keepwarm.misses.edits import Edit, differing, edits_in
from keepwarm.misses.recent import RecentRequests, SentRequest

Shape = Literal["edited", "moved", "removed", "inserted"]

CAUSES = {
    Section.TOOLS: Cause.TOOLS_CHANGED,
    Section.SYSTEM: Cause.SYSTEM_CHANGED,
    Section.MESSAGES: Cause.HISTORY_CHANGED,
}
# By whether the new block came later in the old request, and the old one comes later in the new.
_SHAPES: dict[tuple[bool, bool], Shape] = {
    (False, False): "edited",
    (True, False): "removed",
    (False, True): "inserted",
    (True, True): "moved",
}


class Divergence(Struct, frozen=True):
    cause: Cause
    path: str
    index: int  # of the first block that cannot be read because of it
    offset: int | None = None
    kind: Change | None = None
    shape: Shape = "edited"  # what became of the block that was there
    edit: Edit | None = None

    @property
    def is_of_text(self) -> bool:
        """A model or a setting has none."""
        return self.cause not in (Cause.MODEL_CHANGED, Cause.SETTINGS_CHANGED)

    @property
    def span(self) -> Span:
        length = self.edit.length if self.edit and self.offset is not None else None
        return Span(self.path, self.offset, length, self.kind)


class Comparison:
    def __init__(
        self,
        recent: RecentRequests,
        before: SentRequest,
        layout: Layout,
        dialect: Dialect,
        model: str,
    ) -> None:
        self._recent, self._before, self._layout = recent, before, layout
        self._dialect, self._model = dialect, model
        self._firsts: dict[Section, Divergence | None] = {}

    def first(self, *, history: bool) -> Divergence | None:
        """In the order that the model reads. `history`: the messages should be the same too."""
        return next(self._in_order(self._first_within, history), None)

    def every(self, *, history: bool) -> Iterator[Divergence]:
        """As `first`, but each stretch that changed."""
        return self._in_order(self._all_within, history)

    def _in_order(
        self, within: Callable[[Section], Iterator[Divergence]], history: bool
    ) -> Iterator[Divergence]:
        layout, before = self._layout, self._before
        if before.model != self._model:
            yield Divergence(Cause.MODEL_CHANGED, "model", 0)
        for section in Section if before.dialect is self._dialect else ():
            for run in layout.request.runs:
                for name in run.separators if run.section is section else ():
                    if before.settings.get(name) != layout.request.settings.get(name):
                        yield Divergence(Cause.SETTINGS_CHANGED, name, run.start)
            if history or section is not Section.MESSAGES:
                yield from within(section)

    def _first_within(self, section: Section) -> Iterator[Divergence]:
        return filter(None, [self._within(section)])

    def _all_within(self, section: Section) -> Iterator[Divergence]:
        if (first := self._within(section)) is None:
            return
        before, span = self._before, self._layout.request.span(section)
        earlier = before.sections[section]
        old = _digests(before.blocks[earlier.start : earlier.stop])
        new = _digests(self._layout.blocks[span.start : span.stop])
        if first.kind is Change.REORDERING and first.shape == "moved":
            yield first
            return
        if section is Section.MESSAGES and (turn := self._layout.previous_turn) is not None:
            new = new[: max(turn + 1 - span.start, first.index + 1 - span.start)]
        for was, now in differing(old, new):
            if not was and now.stop == len(new) and section is Section.MESSAGES:
                return  # new content
            if was and len(was) == len(now):
                for i, j in zip(was, now, strict=True):
                    yield from self._edits(section, earlier[i], span[j])
            elif (index := span.start + now.start) == first.index:
                yield first
            else:
                path = self._path(index if index in span else None, section)
                kind = Change.OTHER if now else Change.TRIMMING
                yield Divergence(CAUSES[section], path, index, None, kind)

    def _edits(self, section: Section, was: int, index: int) -> Iterator[Divergence]:
        cause, path = CAUSES[section], self._path(index, section)
        if (content := self._recent.content(self._before, was)) is None:
            yield Divergence(cause, path, index)
            return
        for edit in edits_in(content, self._dialect.part(self._layout.request, index).value):
            yield Divergence(cause, path, index, edit.offset, edit.kind, edit=edit)

    def first_block(self) -> Divergence | None:
        """Whatever the model and the settings."""
        return next(filter(None, map(self._within, Section)), None)

    def repeated_opening(self) -> int:
        """The tokens of tools and system text that the earlier request had too, in any place."""
        layout, before = self._layout, self._before
        known = {block.digest for block in before.blocks[: before.sections[2].start]}
        earlier = self._recent.system_contents(before)
        present = list(self._dialect.parts_in(layout.request, layout.system))
        tokens = 0.0
        for index in range(layout.messages.start):
            share: float = layout.blocks[index].digest in known
            place = index - layout.system.start
            if not share and 0 <= place < len(earlier):
                old, new = earlier[place], present[place].value
                share = isinstance(old, str) and isinstance(new, str) and shared_share(old, new)
            tokens += share * (layout.tokens(index) - layout.tokens(index - 1))
        return round(tokens)

    def _within(self, section: Section) -> Divergence | None:
        if section not in self._firsts:
            self._firsts[section] = self._find_first(section)
        return self._firsts[section]

    def _find_first(self, section: Section) -> Divergence | None:
        layout, before = self._layout, self._before
        was, now = before.sections[section], layout.request.span(section)
        old, new = before.blocks[was.start : was.stop], layout.blocks[now.start : now.stop]
        if section is Section.MESSAGES:
            new = new[: len(old)]
        if [block.chain for block in old[-1:]] == [block.chain for block in new[-1:]]:
            return None
        pairs = zip_longest((b.digest for b in old), (b.digest for b in new))
        at = next((at for at, (one, other) in enumerate(pairs) if one != other), None)
        if at is None:
            return None
        index, cause = now.start + at, CAUSES[section]
        path = self._path(index if at < len(now) else None, section)
        dropped = at >= len(new) or new[at].digest in _digests(old[at:])
        put_in = at >= len(old) or old[at].digest in _digests(layout.blocks[index : now.stop])
        shape = _SHAPES[dropped, put_in]
        if dropped and put_in and sorted(_digests(old[at:])) == sorted(_digests(new[at:])):
            cause = Cause.TOOLS_REORDERED if section is Section.TOOLS else cause
            return Divergence(cause, path, index, None, Change.REORDERING, shape)
        if 0 < at < min(len(old), len(new)) and new[at - 1].item == old[at].item < new[at].item:
            path = self._path(index - 1, section)  # the message that has lost its last block
            return Divergence(cause, path, index, None, Change.TRIMMING, shape)
        if dropped:
            kind = Change.REORDERING if put_in else Change.TRIMMING
            return Divergence(cause, path, index, None, kind, shape)
        if put_in:
            return Divergence(cause, path, index, 0, Change.OTHER, shape)
        if (content := self._recent.content(before, was.start + at)) is None:
            shrank = _size(new, at) < _size(old, at) / 2
            return Divergence(cause, path, index, None, Change.TRIMMING if shrank else None)
        difference = first_difference(content, self._dialect.part(layout.request, index).value)
        return Divergence(cause, path, index, difference.offset, difference.kind)

    def _path(self, index: int | None, section: Section) -> str:
        return path_in(self._layout, self._dialect, section, index)


def path_in(layout: Layout, dialect: Dialect, section: Section, index: int | None = None) -> str:
    """Of a block, or else of its section."""
    if index is not None:
        return format_path(dialect.path(layout.request, index))
    runs = [
        run for run in dialect.runs(layout.request.document, layout.rules) if run.section is section
    ]
    return format_path(runs[-1].path) if runs else section.name.lower()


def _digests(blocks: list[Block]) -> list[int]:
    return [block.digest for block in blocks]


def _size(run: list[Block], at: int) -> int:
    return run[at].size - (run[at - 1].size if at else 0)
