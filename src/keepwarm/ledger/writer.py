"""Journals each record at once, and moves it to the ledger on a thread that no call waits for."""

import atexit
import logging
import math
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary

from keepwarm.accounting.record import Flag, Record
from keepwarm.background import Routine, when_this_worker_ends
from keepwarm.errors import KeepwarmError
from keepwarm.forks import ProcessLock, in_each_child
from keepwarm.ledger.faults import WarnOnce
from keepwarm.ledger.location import Database

log = logging.getLogger("keepwarm")

# All in seconds.
GATHER = 0.2  # between looks for new rows, which then share a transaction
LOOK_AGAIN = 2.0  # after a failure, and for rows that another process left
FLUSH_TIMEOUT = 30.0
PATIENCE = 5.0  # that a flush waits for the ledger to take a batch
PATIENCE_WHEN_STALLED = 0.5
CLOSING_PATIENCE = 3.0
CLOSING_LIMIT = 10.0  # however long the backlog


class LedgerWriter:
    def __init__(self, location: Database, folder: Path = Path()) -> None:
        """`folder` is where rows wait for a ledger on a server."""
        from keepwarm.ledger.backlog import Backlog

        self._location = location
        self._warn = WarnOnce()
        self._backlog = Backlog(location, folder, self._warn)
        self._routine = Routine("ledger", self._step, self._backlog.journal.close, every=GATHER)
        self._moving = ProcessLock()
        self._flushes: deque[Future[bool]] = deque()  # each waits to hear if all was stored
        self._closed = self._fresh_rows = self._failed = self._stalled = False
        self._progress_at = self._look_at = 0.0
        _writers.add(self)

    def put(self, record: Record) -> None:
        self._backlog.add(record)
        if _exiting:
            self.close()
            return
        # Waking the thread would cost a call as much as its write, so the thread looks by itself.
        self._fresh_rows = True
        self.resume()
        if self._backlog.is_half_full and Flag.BATCH in record.flags:
            self.flush()  # a batch's results can be read faster than the ledger takes them

    def resume(self) -> None:
        """Move rows until the next lull, also those that other processes leave."""
        self._closed = False
        when_this_worker_ends(_at_exit)
        self._routine.use()

    def flush(self, timeout: float = FLUSH_TIMEOUT) -> bool:
        """True once the ledger has all that waited on this machine.

        `timeout` bounds each wait for the ledger, and not the moving of a long backlog.
        """
        return self._move_all(min(timeout, PATIENCE), math.inf)

    def close(self) -> None:
        """Hand over what waits, if that is quick, and end the thread. `put` starts it again."""
        self._move_all(CLOSING_PATIENCE, CLOSING_LIMIT)
        self._backlog.journal.close()
        self._closed = True
        self._routine.stop()

    def _move_all(self, patience: float, limit: float) -> bool:
        if self._backlog.is_empty():
            return True
        with suppress(Exception):  # the thread meets the same error, and reports it
            self._backlog.load()  # which is not the ledger's delay
        stored: Future[bool] = Future()
        self._flushes.append(stored)
        if not self._routine.use(hurry=True):
            self._step()
        began = time.monotonic()
        while not stored.done():
            wait = min(patience, PATIENCE_WHEN_STALLED) if self._stalled else patience
            left = min(max(began, self._progress_at) + wait, began + limit) - time.monotonic()
            if left <= 0:
                self._stalled = True
                self._report(f"The ledger {self._location} is locked or slow to answer.")
                return False
            with suppress(TimeoutError):
                stored.result(left)
        return stored.result()

    def _step(self) -> float | None:
        with self._moving:
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            is_time_to_look = time.monotonic() >= self._look_at and not self._closed
            if flushes or is_time_to_look or (self._fresh_rows and not self._failed):
                self._fresh_rows = False
                self._failed = not self._try_move(everyones=bool(flushes))
                self._look_at = time.monotonic() + LOOK_AGAIN
            for stored in flushes:
                stored.set_result(not self._failed)
            return LOOK_AGAIN if self._failed and not self._closed else None

    def _try_move(self, *, everyones: bool) -> bool:
        try:
            self._backlog.move(self._note_progress, everyones=everyones)
        except Exception as error:
            why = error if isinstance(error, OSError) else type(error).__name__
            known = isinstance(error, KeepwarmError)
            self._report(error if known else f"Cannot write the ledger {self._location} ({why}).")
            return False
        return True

    def _note_progress(self) -> None:
        self._progress_at, self._stalled = time.monotonic(), False
        if "ledger" in self._warn.topics:
            self._warn.topics.discard("ledger")
            log.info("The ledger %s is taking rows again.", self._location)

    def _report(self, why: object) -> None:
        self._warn("ledger", f"{why} Calls go on, and their rows wait on this machine.")


_writers: WeakSet[LedgerWriter] = WeakSet()
_shared: WeakValueDictionary[tuple[Database, Path], LedgerWriter] = WeakValueDictionary()
_sharing = ProcessLock()
_exiting = False


def writer_for(location: Database, folder: Path) -> LedgerWriter:
    """This process's one writer for that ledger."""
    from keepwarm.ledger.journal import journal_folder

    key = location, journal_folder(location, folder)
    with _sharing:
        if (writer := _shared.get(key)) is None:
            writer = _shared[key] = LedgerWriter(location, folder)
        return writer


def flush_all(timeout: float = FLUSH_TIMEOUT) -> bool:
    results = [writer.flush(timeout) for writer in list(_writers)]
    return all(results)


def _at_exit() -> None:
    """No row depends on this, unless the disk ends with the process, as a container's can."""
    global _exiting
    _exiting = True  # later exit hooks and threads can still finish calls
    for writer in list(_writers):
        writer.close()


def _in_child() -> None:
    global _exiting
    _exiting = False
    for writer in _writers:
        writer._backlog.after_fork()
        writer._flushes.clear()


atexit.register(_at_exit)
in_each_child(_in_child)
