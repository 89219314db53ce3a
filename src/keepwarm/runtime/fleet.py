"""Sharing lessons through Redis. Only a background thread waits for it, so no call does."""

import logging
import math
import threading
import time
from collections.abc import Callable

from keepwarm.engine.call import Call
from keepwarm.forks import ProcessLock
from keepwarm.runtime.archive import Archive
from keepwarm.runtime.joined import SharingEngine
from keepwarm.runtime.sharing import PATIENCE, Exchange
from keepwarm.sharing.lessons import StoreError
from keepwarm.sharing.redis_lessons import RedisLessons

log = logging.getLogger("keepwarm")

START_WAIT = 0.5  # seconds that a process's first calls may wait for what the fleet knows
RETRY_AFTER = 1.0
_SECRETS_EVERY = 10.0


class FleetEngine(SharingEngine):
    exchange: "FleetExchange"

    def due_pings(self) -> list[Call]:
        """Only those for which this replica knows that no other has taken the conversation over."""
        pings = []
        for ping in super().due_pings():
            if ping.schedule is not None and self.exchange.has_heard_all_since(ping.schedule.began):
                pings.append(ping)
            else:
                ping.withdraw()
        return pings


class FleetExchange(Exchange):
    """Its thread runs from the first call on, so that a call after a lull has nothing to fetch."""

    _LULL = math.inf

    def __init__(self, archive: Archive, clock: Callable[[], float]) -> None:
        assert archive.link is not None
        self._link = archive.link
        self._starting = ProcessLock()
        self._arrived = threading.Event()
        self._away = False
        self._gap_at = self._secrets_at = 0.0
        super().__init__(archive, clock)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._wait_until, self._heard_at = 0.0, -math.inf
        self._unsaved = False
        assert isinstance(self.archive.store, RedisLessons)
        self.archive.store.after_fork()

    def before_call(self) -> None:
        with self._starting:
            if self._routine.is_awake:
                self._keep_awake()
            else:
                self._start()
        if (left := self._wait_until - time.monotonic()) > 0:
            self._arrived.wait(left)

    def sync(self, timeout: float = PATIENCE) -> None:
        if not self._away:  # else the thread is trying, and nobody need wait for it
            super().sync(timeout)

    def flush(self, timeout: float = PATIENCE) -> None:
        if not self._away:
            super().flush(timeout)

    def close(self) -> None:
        if self._away and not self._closed:  # the last chance to hand anything over
            self._retry_at = 0.0
            super().sync()
        super().close()

    def has_heard_all_since(self, at: float) -> bool:
        return time.monotonic() - self._heard_at < PATIENCE and at >= self._gap_at

    def _start(self) -> None:
        if not self._begun:
            self._attempt(self._begin)
        self._arrived = threading.Event()
        if self._keep_awake(hurry=True):
            self._wait_until = time.monotonic() + START_WAIT

    def _step(self) -> None:
        if not self._closed:
            self._attempt(self._trade)
            self._arrived.set()
            self._tidy(rested=time.monotonic() >= self._rested_at)

    def _pause(self) -> float:
        return RETRY_AFTER

    def _report(self, error: Exception) -> None:
        self._heard_at = -math.inf
        if not self._away:
            self._away = True
            log.warning(
                "Cannot share state: %s. Meanwhile this process learns and counts by itself%s.",
                error if isinstance(error, StoreError) else type(error).__name__,
                ", and sends no pings" if self.learner.memory.pinging else "",
            )

    # What follows runs under the lock.

    def _trade(self) -> None:
        if (store := self._usable_store()) is None:
            return
        self._receive(store)
        self._give(store)
        self._check_secrets()
        if self._away:
            log.warning("%s is back, and this process shares its state again.", self._link.name)
        self._away, self._heard_at = False, time.monotonic()

    def _tidy(self, rested: bool) -> None:
        if self._unsaved and self._cursor and not self._away:
            self._unsaved = False
            self._attempt(self._compact)
        super()._tidy(rested)

    def _missed(self, emptied: bool) -> None:
        self._gap_at = self.learner.clock()
        self._unsaved = emptied  # a replica that starts later must find what this one knows

    def _check_secrets(self) -> None:
        if time.monotonic() < self._secrets_at:
            return
        others = self._link.has_other_secrets()
        self._secrets_at = math.inf if others else time.monotonic() + _SECRETS_EVERY
        if others:
            log.warning(
                "Another keepwarm uses %s with a different secret, so the two share no lessons "
                "or budgets. Give every replica the same KEEPWARM_SECRET, or give each fleet a "
                "database number of its own.",
                self._link.name,
            )
