"""Running totals of what was spent, by key. Budgets are kept in these."""

from collections.abc import Sequence
from threading import RLock
from typing import NamedTuple, Protocol

from msgspec import Struct

from keepwarm.bounded import Bounded

_CEILING = 2**62 - 1  # two of these still fit in the 64 bits that every store has


class Spent(Struct, frozen=True):
    """Whole numbers, so that any store can add them exactly. Negative for a refund."""

    tokens: int = 0
    picodollars: int = 0

    def __add__(self, other: "Spent") -> "Spent":
        sums = self.tokens + other.tokens, self.picodollars + other.picodollars
        return Spent(*(max(-_CEILING, min(each, _CEILING)) for each in sums))

    def __neg__(self) -> "Spent":
        return Spent(-self.tokens, -self.picodollars)

    def __sub__(self, other: "Spent") -> "Spent":
        return self + -other

    def at_least(self, other: "Spent") -> "Spent":
        return Spent(max(self.tokens, other.tokens), max(self.picodollars, other.picodollars))


class Change(NamedTuple):
    key: str
    by: Spent
    expiry: float  # the key is kept at least until then


class Counters(Protocol):
    """Any thread may call these. They wait no longer than the call's patience, and never raise."""

    def read(self, keys: Sequence[str], now: float) -> list[Spent]:
        """Each key's total, which is zero once it has expired."""

    def add(self, changes: Sequence[Change], now: float) -> list[Spent]:
        """Make the changes as one step, and give each key's total just after it."""

    def name(self, key: str) -> str:
        """What the store calls a key. Two processes get the same name only from one store."""


class MemoryCounters:
    """Counters for one process. Past `limit` keys, the one used longest ago is forgotten."""

    def __init__(self, limit: int = 100_000) -> None:
        self._totals: Bounded[str, tuple[Spent, float]] = Bounded(limit)
        self._lock = RLock()

    def read(self, keys: Sequence[str], now: float) -> list[Spent]:
        with self._lock:
            return [self._get(key, now) for key in keys]

    def add(self, changes: Sequence[Change], now: float) -> list[Spent]:
        with self._lock:
            for key, by, expiry in changes:
                self._totals.put(key, (self._get(key, now) + by, expiry))
            return [self._get(change.key, now) for change in changes]

    def name(self, key: str) -> str:
        return ""  # no other process has this store

    def live(self, now: float) -> list[Change]:
        """The changes that would give an empty store these totals."""
        return [Change(key, *total) for key, total in self._totals.items() if total[1] > now]

    def after_fork(self) -> None:
        self._lock = RLock()

    def _get(self, key: str, now: float) -> Spent:
        total = self._totals.get(key)
        if total is None or total[1] <= now:
            return Spent()
        # A refused session adds nothing, and must not be forgotten for that.
        return self._totals.put(key, total)[0]
