"""A text reduced to keyed hashes of its prefixes, from which a later text finds what they share."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable

from xxhash import xxh3_128

from keepwarm.engine.stabilize import boundaries
from keepwarm.engine.stabilize.partings import Outline
from keepwarm.formats.reader import HEAD_BYTES, Keyed

SHORTEST = HEAD_BYTES  # no cut comes before this
_FINEST = 128  # bytes between two hashed prefixes, at the least
_PRECISION = 64  # and else this part of their length: the most that a rough cut can waste
_LONGEST = 2**28
# What varies is most often the end of a text, so there each line and sentence is hashed.
_TAIL_BYTES, _TAIL_ENDS = 3072, 24


def step_at(offset: int) -> int:
    return max(_FINEST, offset // _PRECISION)


def _grid() -> list[int]:
    offsets = [SHORTEST]
    while offsets[-1] < _LONGEST:
        offsets.append(offsets[-1] + step_at(offsets[-1]))
    return offsets


# The same for all texts, so that two can be compared. Learned state depends on these offsets.
GRID = _grid()


class Prefixes:
    """Names the prefixes of one text. Equal names mean that all before the text is equal too."""

    def __init__(self, data: bytes, context: int, keyed: Keyed) -> None:
        self.data, self._context, self._keyed = data, context, keyed

    def grid(self, known: Callable[[int], Outline | None]) -> list[int]:
        """Its names at `GRID`. Those that an earlier text has are found by halving, and copied."""
        offsets = GRID[: bisect_right(GRID, len(self.data))]
        count = bisect_left(offsets, True, key=lambda at: known(*self.names([at])) is None)
        earlier = known(*self.names([offsets[count - 1]])) if count else None
        copied = earlier.grid[:count] if earlier else []
        return copied + self.names(offsets[len(copied) :])

    def names(self, offsets: Iterable[int]) -> list[int]:
        """`offsets` must rise."""
        state, view, start, names = (
            xxh3_128(self._context.to_bytes(8)),
            memoryview(self.data),
            0,
            [],
        )
        update, digest, of_bytes = state.update, state.digest, self._keyed.of_bytes
        for offset in offsets:
            update(view[start:offset])
            names.append(of_bytes(digest()))
            start = offset
        return names

    def shared_with(self, other: Outline, step: int) -> int:
        """The bytes known to be shared with a text that has this one's prefix at `GRID[step]`."""
        stop = min(GRID[step + 1] - 1, len(self.data))
        offsets = sorted(at for at in other.exact if GRID[step] < at <= stop)
        named = zip(offsets, self.names(offsets), strict=True)
        return max((at for at, name in named if other.exact[at] == name), default=GRID[step])

    def leads(self) -> dict[int, int]:
        """A name for how it goes on after each of its last lines and sentences, last first."""
        data, counts, leads = self.data, Counter[bytes](), {}
        ends = boundaries.ends_between(data, len(data) - _TAIL_BYTES, len(data))
        for end in reversed(ends[-_TAIL_ENDS:]):
            lead = boundaries.lead(data, end)
            counts[lead] += 1  # the items of a list all begin alike
            leads[end] = self._keyed.of_bytes(b"%d %b" % (counts[lead], lead))
        return leads
