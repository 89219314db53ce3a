"""Budget counters in memory, which one thread keeps in step with a store that others share.

A trade is one round trip that sends this process's changes and fetches the totals. A call makes its
changes in memory, and waits for the next trade. One trade serves every waiting call, so none queues
behind another. If the store is slow or down, a call goes by the totals in memory, and its changes
are sent later.
"""

import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from hashlib import blake2b
from importlib import import_module
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, field

from keepwarm.accounting.counters import Change, Spent
from keepwarm.background import Routine
from keepwarm.bounded import Bounded
from keepwarm.forks import ProcessLock, in_each_child
from keepwarm.patience import waiting
from keepwarm.sharing.lessons import StoreError
from keepwarm.sharing.migrations import older_keys

log = logging.getLogger("keepwarm")

MAX_KEYS = 100_000
EVERY = 1.0  # seconds between trades that no call asked for
AT_ONCE = 1000  # totals of a backlog in one trade


class Total(Struct, gc=False):
    expiry: float
    own: Spent = Spent()  # this process's changes
    told: Spent = Spent()  # `own`, when the store last took it
    others: Spent = Spent()
    floor: Spent | None = None  # `others` when the store lost its data, which must open no budget
    # Not the process's name: if it forgets a total and begins again, that is another share.
    owner: bytes = field(default_factory=lambda: os.urandom(8))


class Stored(NamedTuple):
    spent: Spent = Spent()
    expiry: float = 0


class Traded(NamedTuple):
    totals: Mapping[str, Stored]
    taken: bool = True  # whether they include what was sent


class TradingCounters(ABC):
    _DRIVER = "sqlite3"

    def __init__(self, key: bytes, lull: float | None = None) -> None:
        self._key = key
        self._now = 0.0  # by the engine's clock, at its last call
        self._totals: Bounded[str, Total] = Bounded(MAX_KEYS)
        self._lock = ProcessLock()  # for memory; never held while the store is waited for
        self._trading = ProcessLock()
        self._routine = Routine("budgets", self._step, self._rest, every=EVERY, lull=lull)
        self._start_afresh()
        in_each_child(self._start_afresh)

    @abstractmethod
    def _exchange(
        self, sending: Mapping[str, Total], wanted: set[str], now: float
    ) -> Traded | None:
        """Send these shares, and read the wanted totals. None asks for another try at once."""

    @abstractmethod
    def _let_go(self) -> None:
        """Close the connection. The next exchange opens another."""

    def _tidy(self) -> float | None:
        """Upkeep between trades. It returns the seconds until there is more to do, or None."""
        return None

    def _start_afresh(self) -> None:
        """What was spent before a fork is the parent's to send."""
        self._away = self._closed = False
        self._unsent: Bounded[str, Total] = Bounded(MAX_KEYS)
        # The totals that calls wait for, and where they will hear the others' share of each.
        self._wanted: set[str] = set()
        self._answer: Future[dict[str, Spent]] = Future()
        for name, total in list(self._totals.items()):
            self._totals[name] = Total(total.expiry, others=total.own + total.others)

    def name(self, key: str) -> str:
        """A key holds a session's or a tenant's name, which no store is told."""
        text = key.encode(errors="surrogatepass")
        return blake2b(text, key=self._key, person=b"counter", digest_size=12).hexdigest()

    def read(self, keys: Sequence[str], now: float) -> list[Spent]:
        return self._ask(keys, (), now)

    def add(self, changes: Sequence[Change], now: float) -> list[Spent]:
        return self._ask([change.key for change in changes], changes, now)

    def close(self) -> None:
        """Send what is waiting, if the store will take it. The next use opens it again."""
        self._closed = True
        if self._unsent:
            self.trade()
        self._routine.stop()
        if not self._away:  # else the thread may be waiting for it, and lets go afterwards
            self._rest()

    def trade(self) -> None:
        """Send this process's changes, and answer the calls that wait. It never raises."""
        with self._trading:
            try:
                while self._trade_some():
                    pass
                self._away = False
            except Exception as error:
                if not self._away:
                    why = error if isinstance(error, StoreError) else type(error).__name__
                    log.warning("Cannot share budgets: %s. This process counts by itself.", why)
                self._away = True
                self._next_batch()[1].set_result({})

    def _ask(self, keys: Sequence[str], changes: Sequence[Change], now: float) -> list[Spent]:
        import_module(self._DRIVER)  # here, or the time that it takes would count as the store's
        parts = [[self.name(each) for each in (key, *older_keys(key))] for key in keys]
        with self._lock:
            self._now, self._closed = now, False
            for (name, *_), (_key, by, expiry) in zip(parts, changes, strict=False):
                self._unsent.put(name, self._kept_until(name, expiry)).own += by
            # As they are now, so that the calls which come after this one do not count against it.
            own = {name: self._known(name).own for names in parts for name in names}
            answer, asks = self._answer, not self._away  # no call waits for a store that is away
            self._wanted.update(own if asks else ())
        if not self._routine.use(hurry=asks) and asks:
            self.trade()  # there is no thread to be had, as when the program is ending
        heard = {}
        with suppress(TimeoutError), waiting(math.inf if asks else 0) as seconds:
            heard = answer.result(seconds)
        with self._lock:
            others = self._others(own) | heard
        return [sum((own[name] + others[name] for name in names), Spent()) for names in parts]

    def _step(self) -> float | None:
        if self._closed and not self._wanted:
            return None
        self.trade()
        if self._away:
            return None
        with self._trading:
            return EVERY if self._unsent else self._tidy()

    def _rest(self) -> None:
        with self._trading:
            self._let_go()

    def _next_batch(self) -> "tuple[set[str], Future[dict[str, Spent]]]":
        with self._lock:
            batch = self._wanted, self._answer
            self._wanted, self._answer = set(), Future()
            return batch

    def _trade_some(self) -> bool:
        """Whether there is more to send at once."""
        wanted, answer = self._next_batch()
        try:
            traded = None
            while traded is None:
                with self._lock:
                    names = (*islice(self._unsent, AT_ONCE), *wanted)
                    sending = {n: copy(self._unsent[n]) for n in names if n in self._unsent}
                    has_more = len(sending) < len(self._unsent)
                traded = self._exchange(sending, wanted, self._now)
            with self._lock:
                for name, sent in sending.items() if traded.taken else ():
                    if (total := self._unsent.get(name)) and total.owner == sent.owner:
                        total.told = sent.own
                        if (total.own, total.expiry) == (sent.own, sent.expiry):
                            del self._unsent[name]
                for name, stored in traded.totals.items():
                    # After a lost answer, the stored share is unknown until it is sent again.
                    if name in sending or name in wanted or name not in self._unsent:
                        self._take(name, stored)
            return has_more and traded.taken
        finally:
            with self._lock:
                answer.set_result(self._others(wanted))

    # What follows runs under `_lock`.

    def _others(self, names: Iterable[str]) -> dict[str, Spent]:
        return {name: self._known(name).others for name in names}

    def _take(self, name: str, stored: Stored) -> None:
        if stored.expiry > self._now or name in self._totals:
            total = self._kept_until(name, stored.expiry)
            others = (stored.spent if stored.expiry > self._now else Spent()) - total.told
            total.others = others if total.floor is None else others.at_least(total.floor)

    def _known(self, name: str) -> Total:
        total = self._totals.get(name)
        return self._totals.put(name, total) if total and total.expiry > self._now else _NOTHING

    def _kept_until(self, name: str, expiry: float) -> Total:
        if (total := self._known(name)) is _NOTHING:
            total = self._totals.put(name, Total(expiry))
        total.expiry = max(total.expiry, expiry)
        return total


_NOTHING = Total(0)
