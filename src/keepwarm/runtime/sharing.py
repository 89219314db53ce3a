"""Loads what was learned before, and exchanges lessons with other workers.

If the store is a file, the first call after an idle spell reads it. If it is Redis, only a thread
reads it, and that thread never stops. A process's first calls wait briefly for its first read.
"""

import atexit
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from keepwarm.accounting.counters import Counters
from keepwarm.accounting.record import Event
from keepwarm.background import Routine, when_this_worker_ends
from keepwarm.bounded import Bounded
from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.errors import KeepwarmError
from keepwarm.forks import ForkLock, ProcessLock, in_each_child
from keepwarm.patience import Patience, waiting
from keepwarm.runtime.archive import MAX_ACCOUNTS, Archive, batches_in
from keepwarm.runtime.folders import expand_home
from keepwarm.settings import Settings
from keepwarm.sharing.learned import Batch, Snapshot, pack
from keepwarm.sharing.lessons import LessonStore, Newer, StoreBusy, StoreError, StoreUnwritable
from keepwarm.sharing.redis_lessons import RedisLessons

log = logging.getLogger("keepwarm")

EVERY = 0.25  # seconds between exchanges
RETRY_AFTER, RETRY_REDIS_AFTER = 30.0, 1.0
START_WAIT = 0.5  # seconds that a process's first calls may wait for what the fleet knows
SECRETS_EVERY = 10.0
PATIENCE = 2.0  # seconds to wait for another thread's exchange
# A new process replays the log that no snapshot covers, so that part is kept short. Under heavy
# traffic it may grow for a while, or compacting would be all that a worker does.
SHORT_LOG, LONG_LOG = 64 << 10, 2 << 20
REST = 30.0
MOST_UNSENT = 16  # batches kept for a store that can be read but not added to


class Exchange:
    """One serves any number of engines. None of its public methods raises."""

    def __init__(self, archive: Archive, clock: Callable[[], float]) -> None:
        self.archive, self._link = archive, archive.link
        self.learner = Engine(None, clock, secret=archive.key)  # it serves no call
        self.members: WeakSet[Engine] = WeakSet()  # those that do, with the same memory
        self._lock = ForkLock(before=self._let_go)
        lull = math.inf if self._link else None
        self._routine = Routine("learning", self._step, self._rest, every=EVERY, lull=lull)
        self._arrived = threading.Event()
        self._shipped: Snapshot | None = None
        self._begun = self._closed = self._warned = self._shipped_checked = False
        self._inherited = False  # the engine holds lessons of the log, as a forked child's does
        self._retry_at = self._rested_at = self._gap_at = self._secrets_at = 0.0
        self._all_accounts: Bounded[str, None] = Bounded(MAX_ACCOUNTS)
        self._start_afresh()
        with _listing:
            _exchanges.add(self)

    def _start_afresh(self) -> None:
        self._cursor: str | None = None
        self._unsent: deque[Batch] = deque(maxlen=MOST_UNSENT)
        self._own: set[bytes] = set()  # batches that the engine knows, and will meet in the log
        self._accounts: deque[str] = deque(maxlen=256)
        self._backlog, self._wait_until, self._heard_at = 0, 0.0, -math.inf
        self._unsaved = False  # Redis came back empty, and lacks what this process knows

    @property
    def _away(self) -> bool:
        """Redis failed last time. The thread is trying it, and nobody else need wait for it."""
        return self._warned and self._link is not None

    def before_call(self) -> None:
        if self._routine.is_awake:
            self._keep_awake()
        else:  # the first call, or the first after a lull
            with waiting(PATIENCE / 2) as seconds:  # the rest is kept for the call's budgets
                self._attempt(self._arrive, seconds)
        if (left := self._wait_until - time.monotonic()) > 0:
            with waiting(left) as seconds:
                self._arrived.wait(seconds)

    def has_heard_all_since(self, at: float) -> bool:
        is_recent = time.monotonic() - self._heard_at < PATIENCE
        return self._link is None or (is_recent and at >= self._gap_at)

    def sync(self, timeout: float = PATIENCE) -> None:
        """Hand over this engine's lessons and take the others', on this thread."""
        if not self._away:
            self._attempt(self._trade, timeout)

    def flush(self, timeout: float = PATIENCE) -> None:
        """Sync, and leave a short log for the next process: this one may not run again."""
        if self._begun and not self._away:
            self.sync(timeout)
            if self._backlog > SHORT_LOG:
                self._attempt(self._compact, timeout)

    def close(self) -> None:
        """Flush and end the thread. A call that finishes later hands its lesson over at once."""
        if self._closed:
            return  # else the exit would call on a store that this process has done with
        self._closed = True
        if self._away:  # the last chance to hand anything over
            self._retry_at = 0.0
            self._attempt(self._trade)
        self.flush()
        self._routine.stop()
        self._attempt(self._let_go)

    def after_call(self, event: Event) -> None:
        if event.type != "token_usage":
            return
        record = event.record
        if record.usage is not None:
            self._accounts.append(record.account)
            self._check_shipped(record.account)
        if self._closed:
            self.flush()
        self._keep_awake()

    def _keep_awake(self, *, hurry: bool = False) -> bool:
        if self._closed or self.archive.store is None:
            return False
        when_this_worker_ends(_close_all)
        return self._routine.use(hurry=hurry)

    def _step(self) -> None:
        if not self._closed:
            self._attempt(self._trade)
            self._arrived.set()
            self._tidy(rested=time.monotonic() >= self._rested_at)

    def _rest(self) -> None:
        if not self._closed:
            self._tidy(rested=True)
        self._attempt(self._let_go)

    def _tidy(self, rested: bool) -> None:
        refills = self._unsaved and self._cursor and not self._away
        if refills or self._backlog > (SHORT_LOG if rested else LONG_LOG):
            self._attempt(self._compact)

    def _check_shipped(self, account: str) -> None:
        if self._shipped and not self._shipped_checked and account not in self._shipped.accounts:
            self._shipped_checked = True
            log.warning(
                "The learned file %s knows nothing of this call's account: it was saved from "
                "calls with another API key, scope or base URL. Set the same `scope` where it is "
                "saved and where it is used.",
                self.archive.settings.learned_file,
            )

    def _attempt(self, work: Callable[[], None], timeout: float = PATIENCE) -> None:
        lock = self._lock.lock
        if not lock.acquire(timeout=timeout):
            return
        try:
            work()
        except StoreBusy:
            pass
        except Exception as error:
            self._retry_at = time.monotonic() + (RETRY_REDIS_AFTER if self._link else RETRY_AFTER)
            self._report(error)
        finally:
            if not self._routine.is_awake:  # so no thread would close the store later
                with suppress(Exception):
                    self._let_go()
            lock.release()

    def _report(self, error: Exception) -> None:
        self._heard_at = -math.inf
        if self._warned:
            return
        self._warned = True
        # A host that keeps no ledger file may well be read-only, and has nothing to mend.
        diskless = self.archive.settings.ledger in ("stdout", "off")
        log.log(
            logging.INFO if diskless and isinstance(error, StoreUnwritable) else logging.WARNING,
            "Cannot share state: %s. Meanwhile this process learns by itself%s.",
            error if isinstance(error, StoreError) else type(error).__name__,
            ", and sends no pings" if self._link and self.learner.memory.pinging else "",
        )

    # What follows runs under the lock.

    def _begin(self) -> None:
        self._begun = True
        settings = self.archive.settings
        # The default ledger is in the same folder, and gives that warning itself.
        if self.archive.store is None and settings.shared_state != "off" and settings.ledger:
            self._report(StoreUnwritable("no secret can be kept in the data folder"))
        if name := settings.learned_file:
            try:
                if (path := expand_home(name)) is None:
                    raise KeepwarmError(f"The learned file {name} is in no known home folder.")
                self._shipped = self.archive.load(path, self.learner)
                self._note_accounts(self._shipped.accounts)
            except KeepwarmError as error:
                log.warning("%s Calls go on without it.", error)

    def _usable_store(self) -> LessonStore | None:
        if not self._begun:
            self._begin()
        return self.archive.store if time.monotonic() >= self._retry_at else None

    def _arrive(self) -> None:
        if self._routine.is_awake:
            return
        try:
            store = self._usable_store()
            if self._link is not None:
                self._arrived, self._wait_until = threading.Event(), time.monotonic() + START_WAIT
            elif store is not None:
                self._receive(store)
        finally:
            if not self._keep_awake(hurry=self._link is not None):
                self._arrived.set()

    def _trade(self) -> None:
        if (store := self._usable_store()) is None:
            return
        # Reading comes first: nothing is added to a store that cannot be understood.
        self._receive(store)
        self._give(store)
        if self._link is not None:
            if time.monotonic() >= self._secrets_at:
                warned = self._link.warn_of_other_secrets()
                self._secrets_at = math.inf if warned else time.monotonic() + SECRETS_EVERY
            if self._away:
                log.warning("%s is back, and this process shares its state again.", self._link.name)
            self._warned, self._heard_at = False, time.monotonic()

    def _give(self, store: LessonStore) -> None:
        self._send(store)  # any left by a failure or a restart
        self._collect()
        self._send(store)

    def _collect(self) -> None:
        # A call's account is known when it ends, which may be well after its lesson has left.
        accounts = [self._accounts.pop() for _ in range(len(self._accounts))]
        lessons = self.learner.take_lessons()
        if lessons or accounts:
            self._unsent.append(Batch(os.urandom(8), list(dict.fromkeys(accounts)), lessons))
            self._own.add(self._unsent[-1].name)

    def _send(self, store: LessonStore) -> None:
        while self._unsent:
            self._backlog = store.append(pack(self._unsent[0]))
            self._unsent.popleft()

    def _receive(self, store: LessonStore) -> None:
        news = store.read(self._cursor)
        if self._inherited and not news.cursor:
            return  # with no log yet, what the parent knew is the best there is
        batches = list(batches_in(news))
        if news.snapshot is not None or (self._cursor and (news.restart or not news.cursor)):
            # Some of the log will never be read: it was folded away, or the store was emptied.
            self._gap_at = self.learner.clock()
            self._unsaved = news.snapshot is None and self._link is not None
        if news.restart:
            self._restart(news.snapshot)
        self._cursor = news.cursor
        for batch in batches:
            self._note_accounts(batch.accounts)
            if batch.name in self._own:
                self._own.remove(batch.name)
            else:
                self.learner.learn(batch.lessons)
        # One that was sent and has not come back was lost with the store's data.
        self._own &= {batch.name for batch in self._unsent}

    def _note_accounts(self, accounts: list[str]) -> None:
        for account in accounts:
            self._all_accounts.put(account, None)

    def _restart(self, stored: bytes | None) -> None:
        """Set the engine back to where the log begins. Its own lessons then return through it."""
        if stored is None and not self._inherited:
            return  # the log is new to this engine, and adds to what it knows
        if stored is None:
            self._set_back((self._shipped or self.archive.blank).state)
        else:
            self._note_accounts(self.archive.restart(self._set_back, stored).accounts)
        self._inherited = False

    def _set_back(self, state: bytes) -> None:
        # In one step, or a call that came between would be forgotten and yet taken as known.
        with self.learner.memory.lock:
            self._collect()
            self.learner.restore(state)
        self._own.clear()

    def _compact(self) -> None:
        self._backlog, self._unsaved = 0, False
        self._rested_at = time.monotonic() + REST
        if (store := self._usable_store()) is None:
            return
        self._receive(store)
        # Only now does the engine hold just the log up to the cursor, and its untold lessons.
        if self._cursor and not self._own:
            try:
                self.archive.replace_snapshot(self.learner, list(self._all_accounts), self._cursor)
            except Newer:
                # Start over, and so add nothing more to a log that this worker cannot keep short.
                self._cursor, self._inherited = None, True
                raise

    def _let_go(self) -> None:
        if self.archive.store is not None:
            self.archive.store.close()

    def after_fork(self) -> None:
        """The parent hands over its own lessons. The child rereads the store, to meet each once."""
        for engine in self.learner, *self.members:
            engine.after_fork()
        self.learner.take_lessons()
        self._inherited = self._begun
        self._start_afresh()
        if isinstance(store := self.archive.store, RedisLessons):
            store.after_fork()


class SharingEngine(Engine):
    """An engine that has settings of its own, and learns together with others in its process.

    It touches no learned state on disk, and starts no thread, before its first call.
    """

    def __init__(self, settings: Settings, exchange: Exchange, counters: Counters | None) -> None:
        self.exchange, learner = exchange, exchange.learner
        super().__init__(settings, learner.clock, counters=counters, memory=learner.memory)
        self.subscribe(exchange.after_call)
        with self.memory.lock:
            exchange.members.add(self)

    if not TYPE_CHECKING:

        def prepare(self, *args: Any, **options: Any) -> Any:
            return self._patiently(partial(super().prepare, *args, **options))

        def prepare_warming(self, *args: Any, **options: Any) -> Any:
            return self._patiently(partial(super().prepare_warming, *args, **options))

    def due_pings(self) -> list[Call]:
        """Only those for which it is known that no other worker has taken the conversation over."""
        pings = []
        for ping in super().due_pings():
            if ping.series is not None and self.exchange.has_heard_all_since(ping.series.began):
                pings.append(ping)
            else:
                ping.withdraw()
        return pings

    def _patiently(self, prepare: Callable[[], Call]) -> Call:
        """Every wait of the call for a store, now and when it ends, comes out of one allowance."""
        patience = Patience()
        patience(self.exchange.before_call)
        call = patience(prepare)
        if not call.counts_many:
            call.run_errand = patience
        return call


_exchanges: WeakSet[Exchange] = WeakSet()
_listing = ProcessLock()


def flush_exchanges(timeout: float) -> None:
    for exchange in _all_exchanges():
        exchange.flush(timeout)


def _all_exchanges() -> list[Exchange]:
    with _listing:
        return list(_exchanges)


def _in_child() -> None:
    for exchange in _all_exchanges():
        exchange.after_fork()


def _close_all() -> None:
    for exchange in _all_exchanges():
        exchange.close()


atexit.register(_close_all)
in_each_child(_in_child)
