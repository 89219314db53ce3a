"""Where two versions of a block differ, and what kind of text changed at each place."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Change
from keepwarm.cache.fingerprints import shared_ends, unordered
from keepwarm.misses.stamps import value_at, value_in

MOST_SPANS = 16  # of one miss
_CONTEXT = 80  # characters either side of a change, by which its kind is told
_SAME_VALUE = 12  # changes of one kind that are this near are one, as a date and its time are
_MOST_IN_A_LINE = 8  # changes; with more, it was written anew
_SENTENCE_END = re.compile(r"[.!?;|] |\n")
_WORD = re.compile(r"\S+\s*|\s+")


class TextDiff(Struct, frozen=True):
    """It holds the user's text, so it stays in memory."""

    kind: Change
    text: str = ""  # the new version of the string that changed
    offset: int | None = None  # in `text`; None if no one place differs
    length: int = 0
    old: str = ""  # what stood there

    def around(self, before: int, after: int) -> tuple[str, str, str]:
        """So many characters before the change, and from it on as they were and as they are."""
        at = self.offset or 0
        rest = self.text[at + self.length : at + self.length + after]
        lead = self.text[max(0, at - before) : at]
        return lead, (self.old + rest)[:after], self.text[at : at + after]

    def is_within(self, line: str) -> bool:
        at = self.offset
        return at is not None and line in self.text[max(0, at - len(line)) : at + len(line)]

    def sentence(self) -> tuple[str, str, str]:
        """As `around`, but the whole change and the rest of its sentence."""
        at = self.offset or 0
        stop = at + self.length
        lead = _SENTENCE_END.split(self.text[max(0, at - _CONTEXT) : at])[-1]
        rest = _SENTENCE_END.split(self.text[stop : stop + _CONTEXT])[0]
        return lead, self.old + rest, self.text[at:stop] + rest


def diffs_in(old: Any, new: Any) -> Iterator[TextDiff]:
    """Of two strings, or of the strings inside two decoded blocks."""
    before, after = list(_strings_in(old)), list(_strings_in(new))
    if len(before) != len(after) or before == after or _is_reordered(old, new):
        yield first_difference(old, new)
        return
    for one, other in zip(before, after, strict=True):
        yield from _in_text(one, other) if one != other else ()


def first_difference(old: Any, new: Any) -> TextDiff:
    """All that changed in the first string that differs, as one diff."""
    if _is_reordered(old, new):
        return TextDiff(Change.REORDERING)
    pairs = zip(_strings_in(old), _strings_in(new), strict=False)
    diffs = (_diff(one, other, 0, len(other)) for one, other in pairs if one != other)
    return next(diffs, TextDiff(Change.OTHER))


def _is_reordered(old: Any, new: Any) -> bool:
    return not isinstance(new, str) and unordered(old) == unordered(new)


def _strings_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += (value[key] for key in sorted(value, reverse=True))
        elif isinstance(value, list):
            pending += reversed(value)
        else:
            yield str(value)


def differing(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[range, range]]:
    """What was replaced, and by what. It takes linear time, where a least diff does not."""
    in_old, in_new, i, j = set(old), set(new), 0, 0
    while i < len(old) or j < len(new):
        while i < len(old) and j < len(new) and old[i] == new[j]:
            i, j = i + 1, j + 1
        was, now = i, j
        while (i < len(old) or j < len(new)) and old[i : i + 1] != new[j : j + 1]:
            gone = i < len(old) and old[i] not in in_new
            come = j < len(new) and new[j] not in in_old
            left = (len(old) - i) - (len(new) - j)
            if left == 0 and old[i + 1 : i + 2] == new[j + 1 : j + 2]:
                gone = come = True
            elif not (gone or come):
                gone, come = left >= 0, left <= 0
            i, j = i + gone, j + come
        if (i, j) != (was, now):
            yield range(was, i), range(now, j)


def _in_text(old: str, new: str) -> Iterator[TextDiff]:
    was_there, is_there, at = _unlike_part(old, new, "\n")
    before, after = was_there.splitlines(keepends=True), is_there.splitlines(keepends=True)
    if len(old) == len(new) and sorted(was_there.splitlines()) == sorted(is_there.splitlines()):
        yield replace(_diff(was_there, new, at, at + len(is_there)), kind=Change.REORDERING)
        return
    starts = list(accumulate(map(len, after), initial=at))
    for was, now in differing(before, after):
        if len(was) == len(now):
            for i, j in zip(was, now, strict=True):
                yield from _in_line(before[i], after[j], new, starts[j])
        else:
            gone = "".join(before[was.start : was.stop])
            yield _diff(gone, new, starts[now.start], starts[now.stop])


def _unlike_part(old: str, new: str, cut: str) -> tuple[str, str, int]:
    """Both less their equal ends, in whole lines or words; and where that part begins."""
    same, end = shared_ends(old, new)
    same = new.rfind(cut, 0, same) + 1
    end = len(new) - (new.find(cut, len(new) - end) + 1 or len(new))
    return old[same : len(old) - end], new[same : len(new) - end], same


def _in_line(old: str, line: str, text: str, at: int) -> Iterator[TextDiff]:
    old, line, same = _unlike_part(old, line, " ")
    before, after, at = _WORD.findall(old), _WORD.findall(line), at + same
    changes = list(islice(differing(before, after), _MOST_IN_A_LINE + 1))
    if len(changes) > _MOST_IN_A_LINE:
        yield _diff(old, text, at, at + len(line))
        return
    starts, last = list(accumulate(map(len, after), initial=at)), None
    for was, now in changes:
        diff = _diff(
            "".join(before[was.start : was.stop]), text, starts[now.start], starts[now.stop]
        )
        if last is not None and not (joined := _joined(last, diff)):
            yield last
        last = diff if last is None else joined or diff
    if last is not None:
        yield last


def _joined(first: TextDiff, second: TextDiff) -> TextDiff | None:
    assert first.offset is not None
    assert second.offset is not None
    between = first.text[first.offset + first.length : second.offset]
    is_prose = {first.kind, second.kind} <= {Change.OTHER, Change.TRIMMING}
    near = _CONTEXT if is_prose else _SAME_VALUE * (first.kind is second.kind)
    if len(between) >= near:
        return None
    length = first.length + len(between) + second.length
    kind = Change.OTHER if is_prose else first.kind
    return TextDiff(kind, first.text, first.offset, length, first.old + between + second.old)


def _diff(old: str, text: str, start: int, stop: int) -> TextDiff:
    """`text[start:stop]` stands where `old` did."""
    new = text[start:stop]
    lead, trail = text[max(0, start - _CONTEXT) : start], text[stop : stop + _CONTEXT]
    kind = _kind(lead + old + trail, lead + new + trail)
    same, end = shared_ends(old, new)
    return TextDiff(kind, text, start + same, len(new) - same - end, old[same : len(old) - end])


def _kind(old: str, new: str) -> Change:
    if len(old) == len(new) and sorted(old.splitlines()) == sorted(new.splitlines()):
        return Change.REORDERING
    offset, tail = shared_ends(old, new)
    removed, added = len(old) - offset - tail, len(new) - offset - tail
    if removed > _CONTEXT and added < removed / 2:
        return Change.TRIMMING
    start = max(0, offset - _CONTEXT)
    before, after = old[start : offset + _CONTEXT], new[start : offset + _CONTEXT]
    if kind := value_at(offset - start, before, after):
        return kind
    if not added:  # a stamp that only the newest message carries is no trimming
        return value_in(old[offset : offset + removed]) or Change.TRIMMING
    if not removed and added <= _CONTEXT:  # a whole line was put in
        return value_in(after[offset - start :]) or Change.OTHER
    return Change.OTHER
