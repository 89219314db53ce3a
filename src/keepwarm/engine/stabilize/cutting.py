"""Chooses the cuts of a text that has not been cut before.

A cache entry is found only if all the blocks before it are the same. So a text takes over the cuts
of the earlier texts that it opens like, and adds its own behind them.
"""

from collections.abc import Callable
from itertools import islice

from msgspec import Struct

from keepwarm.engine.stabilize import boundaries
from keepwarm.engine.stabilize.outlines import Prefixes, step_at
from keepwarm.engine.stabilize.partings import Ending, Outline, Partings

_COMPARED = 8  # earlier texts
_NEAR_MINIMUM = 64  # lines and sentences
_LEAST_GAIN = 256  # bytes, for a further cut: two customers can share a line or two by chance


class Choice(Struct, frozen=True):
    cuts: list[int]  # in characters
    outline: Outline  # still without its entries
    ending: Ending | None  # what it shows of an earlier text


def choose_cuts(
    partings: Partings,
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
    grid = text.grid(partings.latest)
    alike = [
        (other, text.shared_with(other, step))
        for other, step in islice(partings.alike(grid), _COMPARED)
    ]
    closest, shared = alike[0] if alike else (None, 0)
    cuts = _live_cuts(data, alike, is_live)
    wanted = [cut for cut in closest.cuts if cut <= shared] if closest else []
    ending = None
    if shared < size:
        parting = boundaries.best_end(data, shared, minimum.stop)
        wanted.append(parting)
        if place is not None:
            likely = partings.likely_end(place, size, leads)
            wanted.append(boundaries.best_end(data, likely, minimum.stop))
        if closest is not None and closest.place and parting >= closest.shared + _LEAST_GAIN:
            ending = Ending(closest.place, closest.size - parting, closest.leads.get(parting, 0))
    for cut in wanted:
        last = cuts[-1] if cuts else 0
        gain = 1 if last in minimum else max(_LEAST_GAIN, step_at(last))
        if cut >= max(last + gain, minimum.start):
            cuts.append(cut)
    made = boundaries.in_characters(data, cuts)
    near = boundaries.ends_between(data, minimum.start, minimum.stop)[:_NEAR_MINIMUM]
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
            if end <= shared and is_live(entry) and _can_end(data, end):
                best = ends[:count]
    return best


def _can_end(data: bytes, end: int) -> bool:
    return end == len(data) or boundaries.last_end(data, end) == end
