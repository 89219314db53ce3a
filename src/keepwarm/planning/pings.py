"""The schedule of pings: when each is due, and which later calls cancel it.

It serves both the pings that are sent, and those that are only imagined in order to price them.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

from msgspec import Struct

from keepwarm.planning.places import Caller

# A ping is sent ahead of expiry by this share of the lifetime, to allow for a slow network.
LEAD_SHARE = 1 / 30
LEAST_LEAD, MOST_LEAD = 10, 60  # seconds
MAX_SERIES = 4096


def ping_interval(seconds: int) -> float:
    """How long after an entry's last use it is pinged."""
    return seconds - min(max(seconds * LEAD_SHARE, LEAST_LEAD), MOST_LEAD, seconds / 2)


class Series(Struct, array_like=True, eq=False):
    """The pings that follow one call."""

    caller: Caller
    conversation: str
    prefixes: list[int]  # the entries that each ping renews. It is sent for the last
    seconds: int  # that entry's lifetime
    began: float  # when the call did
    due: float
    left: int
    cost: float  # of each
    is_alone: bool  # its application has one conversation at a time, so the next one ends it
    share_of_cap: float = 0  # that each takes of a day's
    is_mine: bool = False  # this worker served the call

    @property
    def names(self) -> tuple[int | str, ...]:
        """A later call that has any of these ends it."""
        own = self.prefixes[-1], self.conversation
        return (*own, self.caller.application) if self.is_alone else own


S = TypeVar("S", bound=Series)


class Schedule(Generic[S]):
    """No two of its series share a name."""

    def __init__(self) -> None:
        self._by_entry: dict[int, S] = {}  # the oldest first
        self._by_name: dict[int | str, S] = {}
        self._due: list[tuple[float, int]] = []
        # Replies begin out of order, so a call can be overtaken before its series exists.
        self._recent: deque[tuple[float, set[int | str]]] = deque(maxlen=256)

    def __iter__(self) -> Iterator[S]:
        return iter([*self._by_entry.values()])

    def __contains__(self, series: S) -> bool:
        return self._by_entry.get(series.prefixes[-1]) is series

    def add(self, series: S) -> None:
        names = series.names
        if any(at > series.began and not later.isdisjoint(names) for at, later in self._recent):
            return
        for name in names:
            self.drop(self._by_name.get(name))
        self._by_entry[series.prefixes[-1]] = series
        self._by_name.update(dict.fromkeys(names, series))
        if len(self._by_entry) > MAX_SERIES:
            self.drop(next(iter(self._by_entry.values())))
        self.put_off(series, series.due)

    def put_off(self, series: S, due: float) -> None:
        series.due = due
        heappush(self._due, (due, series.prefixes[-1]))
        if len(self._due) > 2 * MAX_SERIES:
            self._due = [(each.due, entry) for entry, each in self._by_entry.items()]
            heapify(self._due)

    def sent(self, series: S, at: float) -> None:
        series.left -= 1
        if series.left > 0:
            self.put_off(series, at + ping_interval(series.seconds))
        else:
            self.drop(series)

    def drop(self, series: S | None) -> None:
        if series is not None and series in self:
            del self._by_entry[series.prefixes[-1]]
            for name in series.names:
                del self._by_name[name]

    def overtake(self, at: float, names: set[int | str]) -> None:
        self._recent.append((at, names))
        for name in names & self._by_name.keys():
            if (series := self._by_name.get(name)) is not None and series.began < at:
                self.drop(series)

    def first(self) -> S | None:
        """The series whose next ping is the earliest."""
        while self._due:
            due, entry = self._due[0]
            if (series := self._by_entry.get(entry)) is not None and series.due == due:
                return series
            heappop(self._due)
        return None
