"""Finds where a long text stops being the same as earlier ones, and so where to cut it.

An earlier text is remembered as an outline: keyed hashes of its prefixes, and where it was cut. The
provider finds a cache entry only if all the blocks before it are the same. So a new text repeats
the cuts of earlier texts that begin as it does, and adds its own after them. Offsets count UTF-8
bytes.
"""

import re
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from unicodedata import category

from msgspec import Struct
from xxhash import xxh3_128

from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Lesson
from keepwarm.formats.reader import HEAD_BYTES, Keyed

SHORTEST = HEAD_BYTES  # no cut comes before this
_FINEST = 128  # bytes between two hashed prefixes, at the least
_PRECISION = 64  # and else this part of their length: the most that a rough cut can waste
_LONGEST = 2**28
# What varies is most often the end of a text, so there each line and sentence is hashed.
_TAIL_BYTES, _TAIL_ENDS = 3072, 24
_COMPARED = 8  # earlier texts, with each new one
_NEAR_MINIMUM = 64  # lines and sentences
_LEAST_GAIN = 256  # bytes, for a further cut: two customers can share a line or two by chance
_NAMES = 60_000  # in each of two generations: about 500 texts of 20 KB
_SAVED_OUTLINES = 256  # those of the work in progress; the endings speak for the rest
_ENDINGS = 6  # kept for each place, so that it soon follows a new template

# Latin, Arabic and Indic stops are followed by a space. Chinese and Japanese ones are not.
_SPACED = "|".join((r"[.!?]", "\u061f", "\u06d4", "\u0964"))
_UNSPACED = "|".join("\u3002\uff01\uff1f\uff61")
_END = f"\n|(?:{_SPACED}) |{_UNSPACED}".encode()
_EACH = re.compile(_END)
_LAST = re.compile(b"(?s).*(?:%b)" % _END)
_LEAD = re.compile(rb"\s{0,4}\S{0,6}")
_FARTHEST = 8192  # bytes searched back, so that text with no sentences is not scanned whole
_NEARLY = 200  # bytes
_JOINER = "\u200d"


def _step_at(offset: int) -> int:
    return max(_FINEST, offset // _PRECISION)


def _grid() -> list[int]:
    offsets = [SHORTEST]
    while offsets[-1] < _LONGEST:
        offsets.append(offsets[-1] + _step_at(offsets[-1]))
    return offsets


# The same for all texts, so that two can be compared. Learned state depends on these offsets.
_GRID = _grid()


class Outline(Struct, frozen=True, array_like=True):
    """A long text as `split` remembers it. Names are keyed hashes, and offsets count bytes."""

    size: int
    grid: list[int]  # the names of its prefixes, at offsets that are the same for every text
    exact: dict[int, int]  # and by offset: at its cuts, its last lines and sentences, and its end
    leads: dict[int, int]  # by offset, a name for how it goes on after each of those lines
    shared: int  # how much of it had been sent before
    place: int  # names its position in a program's requests; 0 if it has none
    cuts: list[int]
    entries: list[int] = []  # the prefix that each of its pieces ends


class Ending(Struct, frozen=True, array_like=True, gc=False):
    """A text came back, all but its end."""

    place: int
    length: int  # of that end
    lead: int  # how that began, or 0 if unknown


class Outlined(Lesson, frozen=True):
    """What `split` saw and did. It counts once the provider has accepted the request."""

    cuts: list[tuple[int, list[int]]]  # by the prefix that ends with the uncut text
    texts: list[Outline] = []
    endings: list[Ending] = []


class SavedOutlines(Struct, array_like=True):
    outlines: list[Outline] = []
    cuts: dict[int, list[int]] = {}
    endings: dict[int, list[Ending]] = {}


class Outlines:
    def __init__(self, saved: SavedOutlines | None = None) -> None:
        # By the prefix that ends with a text. Once cut, it is always cut so, or it would miss.
        self.cuts: Bounded[int, array[int]] = Bounded(10_000)
        self._endings: Bounded[int, list[Ending]] = Bounded(2048)  # by place
        # The latest text with each prefix. Two generations forget the oldest at no cost.
        self._young: dict[int, Outline] = {}
        self._old: dict[int, Outline] = {}
        self._added = 0
        self._latest: Bounded[int, Outline] = Bounded(_SAVED_OUTLINES)
        if saved is not None:
            self._keep(saved.outlines, saved.cuts.items())
            self._endings.update(saved.endings)

    def save(self) -> SavedOutlines:
        cuts = {name: cuts.tolist() for name, cuts in self.cuts.items()}
        return SavedOutlines(list(self._latest.values()), cuts, dict(self._endings.items()))

    def learn(self, lesson: Outlined) -> None:
        self._keep(lesson.texts, lesson.cuts)
        for ending in lesson.endings:
            earlier = self._endings.get(ending.place, [])
            self._endings.put(ending.place, [*earlier[1 - _ENDINGS :], ending])

    def _keep(self, outlines: list[Outline], cuts: Iterable[tuple[int, list[int]]]) -> None:
        for name, offsets in cuts:
            self.cuts.put(name, array("I", offsets))
        for outline in outlines:
            if self._added > _NAMES:
                self._old, self._young, self._added = self._young, {}, 0
            self._added += len(outline.grid) + len(outline.exact)
            self._young.update(dict.fromkeys(outline.grid, outline))
            self._latest.put(outline.exact[outline.size], outline)

    def alike(self, grid: list[int]) -> list[tuple[Outline, int]]:
        """The texts that open like this one, closest first, each with the last step in common."""
        found: dict[int, tuple[Outline, int]] = {}
        for step, name in reversed(list(enumerate(grid))):
            if other := self._young.get(name) or self._old.get(name):
                found.setdefault(id(other), (other, step))
        return list(found.values())[:_COMPARED]

    def likely_end(self, place: int, size: int, leads: dict[int, int]) -> int:
        """Where a new text at `place` will stop being shared, or 0 if there is no telling."""
        endings = self._endings.get(place, [])
        for lead, count in Counter(ending.lead for ending in endings).most_common(1):
            if 2 * count > len(endings) and lead in leads.values():
                return next(end for end, name in leads.items() if name == lead)
        # A cut that is too early wastes a few tokens, and one that is too late wastes all.
        lengths = [ending.length for ending in endings]
        if len(lengths) < 2:
            return 0
        return max(0, size - max(lengths) - (max(lengths) - min(lengths)) // 2)


class Prefixes:
    """Names the prefixes of one text. Equal names mean that all before the text is equal too."""

    def __init__(self, data: bytes, context: int, keyed: Keyed) -> None:
        self.data, self._context, self._keyed = data, context, keyed

    def names(self, offsets: Iterable[int]) -> list[int]:
        """`offsets` must rise."""
        state, view, names = xxh3_128(self._context.to_bytes(8)), memoryview(self.data), []
        for start, stop in pairwise([0, *offsets]):
            state.update(view[start:stop])
            names.append(self._keyed.of_bytes(state.digest()))
        return names

    def shared_with(self, other: Outline, step: int) -> int:
        """The bytes known to be shared with a text that has this one's prefix at `_GRID[step]`."""
        stop = min(_GRID[step + 1] - 1, len(self.data))
        offsets = sorted(at for at in other.exact if _GRID[step] < at <= stop)
        named = zip(offsets, self.names(offsets), strict=True)
        return max((at for at, name in named if other.exact[at] == name), default=_GRID[step])

    def leads(self) -> dict[int, int]:
        """A name for how it goes on, as with "Question:", after each of its last sentences."""
        data, counts, leads = self.data, Counter[bytes](), {}
        ends = _ends_between(data, len(data) - _TAIL_BYTES, len(data))
        for end in reversed(ends[-_TAIL_ENDS:]):
            lead = found[0] if (found := _LEAD.match(data, end)) else b""
            counts[lead] += 1  # the items of a list all begin alike
            leads[end] = self._keyed.of_bytes(b"%d %b" % (counts[lead], lead))
        return leads


class Choice(Struct, frozen=True):
    cuts: list[int]  # in characters
    outline: Outline  # still without its entries
    ending: Ending | None  # what it shows of an earlier text


def choose_cuts(
    outlines: Outlines,
    text: Prefixes,
    place: int | None,
    minimum: range,
    is_live: Callable[[int], bool],
) -> Choice:
    """With no `place`, no cut is made on first sight.

    Somewhere in the bytes `minimum`, the prompt becomes long enough to cache. A rough cut there
    could fall short and save nothing, so each line counts.
    """
    data, size, leads = text.data, len(text.data), text.leads()
    grid = text.names(_GRID[: bisect_right(_GRID, size)])
    alike = [(other, text.shared_with(other, step)) for other, step in outlines.alike(grid)]
    closest, shared = alike[0] if alike else (None, 0)
    cuts = _live_cuts(data, alike, is_live)
    wanted = [cut for cut in closest.cuts if cut <= shared] if closest else []
    ending = None
    if shared < size:
        shared_end = _best_end(data, shared, minimum.stop)
        wanted.append(shared_end)
        if place is not None:
            likely = outlines.likely_end(place, size, leads)
            wanted.append(_best_end(data, likely, minimum.stop))
        if closest is not None and closest.place and shared_end >= closest.shared + _LEAST_GAIN:
            lead = closest.leads.get(shared_end, 0)
            ending = Ending(closest.place, closest.size - shared_end, lead)
    for cut in wanted:
        last = cuts[-1] if cuts else 0
        gain = 1 if last in minimum else max(_LEAST_GAIN, _step_at(last))
        if cut >= max(last + gain, minimum.start):
            cuts.append(cut)
    made = _in_characters(data, cuts)
    near = _ends_between(data, minimum.start, minimum.stop)[:_NEAR_MINIMUM]
    offsets = sorted({*made, *near, *leads, size})
    exact = dict(zip(offsets, text.names(offsets), strict=True))
    outline = Outline(size, grid, exact, leads, shared, place or 0, list(made))
    return Choice(list(made.values()), outline, ending)


def _live_cuts(
    data: bytes, alike: list[tuple[Outline, int]], is_live: Callable[[int], bool]
) -> list[int]:
    """The cuts that lead to the longest entry which this text could read."""
    best: list[int] = []
    for other, shared in alike:
        ends = [*other.cuts, other.size]
        for count, entry in zip(range(len(ends), 0, -1), reversed(other.entries), strict=False):
            end = ends[count - 1]
            if best and end <= best[-1]:
                break
            if end <= shared and is_live(entry) and end in (len(data), _last_end(data, end)):
                best = ends[:count]
    return best


# A text may be cut after a line or a sentence


def _ends_between(data: bytes, start: int, stop: int) -> list[int]:
    return [found.end() for found in _EACH.finditer(data, max(start, 0), stop)]


def _last_end(data: bytes, stop: int) -> int:
    """The last at or before `stop`, or 0 if there is none near it."""
    found = _LAST.match(data, max(stop - _FARTHEST, 0), max(stop, 0))
    return found.end() if found else 0


def _best_end(data: bytes, stop: int, floor: int) -> int:
    """As `_last_end`, but a line's end if that is nearly as good and not before `floor`.

    A provider's separator disturbs less there, and a stop may only follow "Dr" or "1".
    """
    return data.rfind(b"\n", max(stop - _NEARLY, floor), stop) + 1 or _last_end(data, stop)


def _in_characters(data: bytes, cuts: list[int]) -> dict[int, int]:
    """Each cut as an offset in the decoded text, less those that may not be made.

    Providers refuse a blank block, and an accent or a joiner belongs with what it follows.
    """
    last = len(data.decode().rstrip()) if cuts else 0
    kept: dict[int, int] = {}
    start = characters = 0
    for cut in cuts:
        piece, following = data[start:cut].decode(), data[cut : cut + 4].decode(errors="ignore")[:1]
        if piece.isspace() or characters + len(piece) >= last:
            continue
        if following != _JOINER and not category(following).startswith("M"):
            start, characters = cut, characters + len(piece)
            kept[cut] = characters
    return kept
