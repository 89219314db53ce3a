"""What differs between two requests: blocks by hash, and characters where text is at hand."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, Literal

from msgspec import Struct

from keepwarm.accounting.miss import Change, Span
from keepwarm.cache.fingerprints import BlockPrint, BlockPrints, Sent, share_kept, shared_share
from keepwarm.cache.layout import Layout
from keepwarm.formats import DIALECTS
from keepwarm.formats.blocks import Block, Section, format_path
from keepwarm.misses.causes import Sign
from keepwarm.misses.diffs import TextDiff, differing, diffs_in, first_difference

Shape = Literal["edited", "moved", "removed", "inserted"]

_SIGNS = (Sign.TOOLS_DIFFER, Sign.SYSTEM_DIFFERS, Sign.HISTORY_DIFFERS)  # by section
_NEARLY_ALL = 0.9  # known by hashes alone, one changed character makes a whole piece look new


class Difference(Struct, frozen=True):
    sign: Sign
    path: str
    index: int  # of the first block that cannot be read because of it
    section: Section | None = None  # a route, a model or a setting is in none
    kind: Change | None = None
    offset: int | None = None
    shape: Shape = "edited"  # what became of the block that was there
    diff: TextDiff | None = None

    @property
    def span(self) -> Span:
        length = self.diff.length if self.diff and self.offset is not None else None
        return Span(self.path, self.offset, length, self.kind)


class Comparison:
    def __init__(self, before: Sent, now: Sent, layout: Layout, prints: BlockPrints) -> None:
        """`layout` is that of `now`."""
        self._before, self._now, self._layout, self._prints = before, now, layout, prints
        self._dialect = DIALECTS[now.fingerprint.dialect]

    def every(self, *, history: bool) -> Iterator[Difference]:
        """In the order that the model reads. `history`: the messages should be the same too."""
        old, new = self._before.fingerprint, self._now.fingerprint
        if old.went_elsewhere(new):
            yield Difference(Sign.ROUTE, "key or endpoint", 0)
        if old.model != new.model:
            yield Difference(Sign.MODEL, "model", 0)
        for section in Section if old.dialect == new.dialect else ():
            for run in self._layout.request.runs:
                for name in run.separators if run.section is section else ():
                    if old.settings.get(name) != new.settings.get(name):
                        yield Difference(Sign.SETTING_DIFFERS, name, run.start)
            if history or section is not Section.MESSAGES:
                yield from self.within(section)

    def _is_unchanged(self, section: Section) -> bool:
        before = self._before.fingerprint
        if section is Section.MESSAGES:
            return not before.messages or before.is_extended_by(self._layout)
        return before.sections[section] == self._now.fingerprint.sections[section]

    def within(self, section: Section) -> Iterator[Difference]:
        if self._is_unchanged(section):
            return
        span = self._now.spans[section]
        if (blocks := self._old_blocks(section)) is None:
            yield Difference(_SIGNS[section], self._path(section, -1), span.start, section)
            return
        old = [block.digest for block in blocks]
        new = whole = [block.digest for block in self._now.section(section)]
        same = next((now.start for _, now in differing(old, new)), len(old))
        again = new[: len(old)] if section is Section.MESSAGES else new
        if same < len(old) and sorted(old) == sorted(again):
            sign = Sign.TOOLS_REORDERED if section is Section.TOOLS else _SIGNS[section]
            path = self._path(section, span[same])
            yield Difference(sign, path, span[same], section, Change.REORDERING, None, "moved")
            return
        if section is Section.MESSAGES and (turn := self._layout.previous_turn) is not None:
            new = new[: max(turn - span.start, same) + 1]  # the rest is new content
        for was, now in differing(old, new):
            if section is Section.MESSAGES and not was and now.stop == len(new):
                return
            # Whether the new block stood further on before, and the old one stands further on now.
            is_gone = now.start == len(new) or new[now.start] in old[was.start :]
            is_later = was.start == len(old) or old[was.start] in whole[now.start :]
            yield from self._stretch(section, was, span[now.start :], len(now), is_gone, is_later)

    def _stretch(
        self, section: Section, was: range, rest: range, count: int, is_gone: bool, is_later: bool
    ) -> Iterator[Difference]:
        """The old blocks `was` have given way to the first `count` of the blocks `rest`."""
        index = rest.start
        sign, path = _SIGNS[section], self._path(section, index)
        if was and rest and self._ends_a_message(section, was.start, index):
            path = self._path(section, index - 1)  # the message that has lost its last block
            yield Difference(sign, path, index, section, Change.TRIMMING, None, "removed")
        elif is_gone and is_later:
            yield Difference(sign, path, index, section, Change.REORDERING, None, "moved")
        elif len(was) == count:
            for place, index in zip(was, rest, strict=False):
                yield from self._diffs(section, place, index, each=True)
        elif is_gone:
            yield Difference(sign, path, index, section, Change.TRIMMING, None, "removed")
        elif is_later:
            yield Difference(sign, path, index, section, Change.OTHER, 0, "inserted")
        else:
            yield from self._diffs(section, was.start, index, each=False)

    def _diffs(
        self, section: Section, place: int, index: int, *, each: bool
    ) -> Iterator[Difference]:
        """Of the old section's block at `place`. Unless `each`, all its diffs count as one."""
        sign, path = _SIGNS[section], self._path(section, index)
        if (old := self._old_content(section, place)) is None:
            yield Difference(sign, path, index, section, self._kind_by_hash(section, place, index))
            return
        new = self._now.content(index)
        for diff in diffs_in(old, new) if each else [first_difference(old, new)]:
            yield Difference(sign, path, index, section, diff.kind, diff.offset, diff=diff)

    def new_tokens(self, last: int) -> int:
        """Those up to block `last` that the conversation's earlier request did not have."""
        layout, tokens = self._layout, 0.0
        is_comparable = self._before.fingerprint.dialect == self._now.fingerprint.dialect
        for section in Section if is_comparable else ():
            if self._is_unchanged(section) or (blocks := self._old_blocks(section)) is None:
                continue
            old, span = [block.digest for block in blocks], self._now.spans[section]
            new, known = [layout.blocks[at].digest for at in span if at <= last], set(old)
            for was, now in differing(old, new):
                for at, place in zip_longest(now, was[: len(now)]):
                    if new[at] not in known:
                        kept = 0 if place is None else self._kept(section, place, span[at])
                        size = layout.tokens(span[at]) - layout.tokens(span[at] - 1)
                        tokens += (1 - kept) * size
        return round(tokens)

    def _kept(self, section: Section, place: int, index: int) -> float:
        """The share of block `index` that was in the old block which it replaces."""
        if self._kind_by_hash(section, place, index) is Change.REORDERING:
            return 1.0
        new = self._now.content(index)
        if (old := self._old_content(section, place)) is not None:
            return share_kept(str(old), str(new))
        share = self._share(place, new) if section is Section.SYSTEM else 0.0
        return 1.0 if share > _NEARLY_ALL else share

    def repeated_opening(self) -> int:
        """The tokens of tools and system text that the earlier request had too, in any place."""
        layout, now = self._layout, self._now
        tools, system = (self._old_blocks(each) or () for each in (Section.TOOLS, Section.SYSTEM))
        digests = {block.digest for block in (*tools, *system)}
        schemas = {block.unordered for block in self._old_prints(Section.TOOLS)}
        tokens = 0.0
        for index in range(layout.messages.start):
            share: float = layout.blocks[index].digest in digests
            if not share and index in layout.tools:
                share = self._prints.of_tool(now, index).unordered in schemas
            elif not share and (place := index - layout.system.start) < len(system):
                share = self._share(place, now.content(index))
            tokens += share * (layout.tokens(index) - layout.tokens(index - 1))
        return round(tokens)

    def _share(self, place: int, new: Any) -> float:
        old, prints = self._old_content(Section.SYSTEM, place), self._old_prints(Section.SYSTEM)
        if not isinstance(new, str):
            return 0.0
        by_text = shared_share(old, new) if isinstance(old, str) else 0.0
        return max(by_text, self._prints.share(prints[place], new) if prints else 0.0)

    def _kind_by_hash(self, section: Section, place: int, index: int) -> Change | None:
        if section is Section.TOOLS and (prints := self._old_prints(section)):
            is_same = prints[place].unordered == self._prints.of_tool(self._now, index).unordered
            return Change.REORDERING if is_same else None
        old, new = self._before.section(section), self._now.section(section)
        at = index - self._now.spans[section].start
        return Change.TRIMMING if old and _size(new, at) < _size(old, place) / 2 else None

    def _ends_a_message(self, section: Section, place: int, index: int) -> bool:
        """Whether the old block at `place` was the end of the message that precedes `index`."""
        old, new = self._before.section(section), self._layout.blocks
        is_inside = section is Section.MESSAGES and index > self._layout.messages.start
        return is_inside and new[index - 1].item == old[place].item < new[index].item

    def _old_prints(self, section: Section) -> tuple[BlockPrint, ...]:
        return self._prints.sections.get(self._before.fingerprint.sections[section], ())

    def _old_blocks(self, section: Section) -> Sequence[Block | BlockPrint] | None:
        """None if only the section's name is known."""
        if self._before.blocks:
            return self._before.section(section)
        if section is Section.MESSAGES:
            return None
        name = self._before.fingerprint.sections[section]
        return self._prints.sections.get(name) if name else ()

    def _old_content(self, section: Section, place: int) -> Any:
        digest = (self._old_blocks(section) or ())[place].digest
        index = self._before.spans[section].start + place
        return self._prints.texts.get(digest) or self._before.content(index)

    def _path(self, section: Section, index: int) -> str:
        """Of a block, or of the section if it has no such block."""
        request = self._layout.request
        if index in self._now.spans[section]:
            return format_path(self._dialect.path(request, index))
        runs = self._dialect.runs(request.document, self._layout.rules)
        paths = [format_path(run.path) for run in runs if run.section is section]
        return paths[-1] if paths else section.name.lower()


def _size(run: list[Block], at: int) -> int:
    return run[at].size - (run[at - 1].size if at else 0)
