"""What `split` has learned: recent texts, the cuts they got, and where sharing tends to end.

All of it comes from lessons, which hold keyed hashes and offsets, so that workers cut alike.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Lesson

_NAMES = 60_000  # in each of two generations: about 500 texts of 20 KB
_SAVED_OUTLINES = 256  # those of the work in progress; the endings speak for the rest
_ENDINGS = 6  # kept for each place, so that it soon follows a new template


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


class Studied(Lesson, frozen=True):
    """What `split` saw and did. It counts once the provider has accepted the request."""

    cuts: list[tuple[int, list[int]]]  # by the prefix that ends with the uncut text
    texts: list[Outline] = []
    endings: list[Ending] = []


class SavedPartings(Struct, array_like=True):
    outlines: list[Outline] = []
    cuts: dict[int, list[int]] = {}
    endings: dict[int, list[Ending]] = {}


class Partings:
    def __init__(self, saved: SavedPartings | None = None) -> None:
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

    def save(self) -> SavedPartings:
        cuts = {name: cuts.tolist() for name, cuts in self.cuts.items()}
        return SavedPartings(list(self._latest.values()), cuts, dict(self._endings.items()))

    def learn(self, lesson: Studied) -> None:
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

    def latest(self, name: int) -> Outline | None:
        """The last text that had this prefix."""
        return self._young.get(name) or self._old.get(name)

    def alike(self, grid: list[int]) -> Iterator[tuple[Outline, int]]:
        """The texts that open like this one, closest first, each with the last step in common."""
        found, count = None, len(grid)
        while count := self._run_start(grid, count, found):
            if (found := self.latest(grid[count - 1])) is None:
                return
            yield found, count - 1

    def _run_start(self, grid: list[int], stop: int, text: Outline | None) -> int:
        """A text is the latest for one unbroken run of another's prefixes."""
        return bisect_left(grid, True, 0, stop, key=lambda name: self.latest(name) is text)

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
