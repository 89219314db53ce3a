"""Takes records from the request's path, and writes them behind it."""

import atexit
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from decimal import Context, localcontext
from functools import cache
from typing import TYPE_CHECKING, Literal
from weakref import WeakSet

from keepwarm.errors import KeepwarmError
from keepwarm.storage.forks import LEDGER_WORK, in_each_child
from keepwarm.storage.location import Database

if TYPE_CHECKING:
    from keepwarm.accounting.record import Record
    from keepwarm.storage.rows import Row

log = logging.getLogger("keepwarm")

GATHER = 0.2  # seconds that a record waits for others to share its transaction
RETRY_AFTER = 5.0
FLUSH_TIMEOUT = 30.0
BATCH = 1000
MAX_WAITING = 100_000
MAX_WAITING_IN_TROUBLE = 10_000  # a host that can never write must not pay much memory for it


class LedgerBusy(KeepwarmError):
    """Another process holds the ledger's lock, so the same work may succeed soon."""


class LedgerWriter:
    def __init__(self, location: Database | Literal["stdout"]) -> None:
        self._location = location
        self._warned: set[str] = set()
        self._closed = False
        self._start_afresh()
        _writers.add(self)

    def _start_afresh(self) -> None:
        """Also run in a forked child, where what was waiting is the parent's to write."""
        self._waiting: deque[Record] = deque()
        self._wake = threading.Event()
        self._unstarted = threading.Lock()
        self._in_trouble = False

    def put(self, record: "Record") -> None:
        if len(self._waiting) >= (MAX_WAITING_IN_TROUBLE if self._in_trouble else MAX_WAITING):
            if not self._in_trouble:
                self._warn("behind", "The ledger cannot keep up, so some calls go unrecorded.")
            return
        self._waiting.append(record)
        worker = _worker()
        if worker is not None:
            _flush_when_this_worker_ends()
        behind = not (self._closed or _exiting) and self._wake_thread()
        if (not behind or _may_be_killed_unwarned(worker)) and not self._in_trouble:
            self._write_at_once()

    def _write_at_once(self) -> None:
        self.flush(timeout=RETRY_AFTER)

    def resume(self) -> None:
        """Start on what earlier processes left waiting. Only a ledger on a server has any."""

    def flush(self, timeout: float = FLUSH_TIMEOUT) -> bool:
        """Write what was put before now, on this thread. True if all of that was written.

        `timeout` bounds each wait for a lock, and not the writing of a long backlog.
        """
        return self._drain(timeout)

    def _drain(self, timeout: float) -> bool:
        due = len(self._waiting) + BATCH  # a batch that is on its way may fail, and come back
        deadline = time.monotonic() + timeout
        while LEDGER_WORK.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            try:
                written = self._write_batch()
                due -= written
                if due <= 0 or written < BATCH:
                    return True
                deadline = time.monotonic() + timeout
            except Exception as error:
                if not isinstance(error, LedgerBusy) or time.monotonic() > deadline:
                    self._in_trouble = True
                    known = isinstance(error, KeepwarmError)
                    why = error if known else f"Cannot write the ledger {self._location}: {error}."
                    self._warn("trouble", f"{why} Calls go on, but may not be recorded.")
                    return False
            finally:
                LEDGER_WORK.lock.release()
            time.sleep(0.001)  # a fork that is waiting for the lock gets its turn
        return False

    def close(self) -> None:
        """Flush and end the thread. A call that finishes later is written at once."""
        self._closed = True
        self._wake.set()
        self.flush()

    def _wake_thread(self) -> bool:
        if self._unstarted.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="keepwarm-ledger", daemon=True).start()
            except RuntimeError:  # the interpreter is shutting down, or is out of threads
                self._unstarted.release()
                return False
        if not self._wake.is_set():
            self._wake.set()
        return True

    def _run(self) -> None:
        while self._wake.wait() and not self._closed:
            time.sleep(GATHER)
            self._wake.clear()
            if self._closed or _exiting:
                return
            if not self._drain(FLUSH_TIMEOUT):
                time.sleep(RETRY_AFTER)
                self._wake.set()

    def _write_batch(self) -> int:
        batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), BATCH))]
        if not batch:
            return 0
        try:
            with localcontext(Context(prec=40)):  # not the precision that the program may have set
                self._store(batch)
        except BaseException:
            self._waiting.extendleft(reversed(batch))
            raise
        self._in_trouble = False
        return len(batch)

    def _store(self, batch: Sequence["Record"]) -> None:
        self._write(self._rows(batch))

    def _rows(self, batch: Sequence["Record"]) -> list["Row"]:
        from keepwarm.storage.rows import to_row

        rows = []
        for record in batch:
            try:
                rows.append(to_row(record))
            except Exception as error:
                self._skip(error)
        return rows

    def _write(self, rows: Sequence["Row"]) -> None:
        if self._location == "stdout":
            from keepwarm.storage.rows import print_rows

            print_rows(rows, self._skip)
        else:
            from keepwarm.storage.ledger import Ledger

            Ledger.at(self._location).insert(rows, self._skip)

    def _skip(self, error: Exception) -> None:
        self._warn("row", f"A call could not be stored in the ledger ({type(error).__name__}).")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


_writers: WeakSet[LedgerWriter] = WeakSet()
_exiting = False


def flush_all(timeout: float = FLUSH_TIMEOUT) -> bool:
    results = [writer.flush(timeout) for writer in list(_writers)]
    return all(results)


def _at_exit() -> None:
    global _exiting
    _exiting = True  # later exit hooks and threads can still finish calls
    flush_all()


def _in_child() -> None:
    global _exiting
    _exiting = False
    _flush_when_this_worker_ends.cache_clear()
    for writer in _writers:
        writer._start_afresh()


def _worker() -> object:
    """This process, if multiprocessing started it. Asking imports nothing."""
    module = sys.modules.get("multiprocessing")
    if module and hasattr(module, "parent_process") and module.parent_process():
        return module.current_process()
    return None


@cache
def _flush_when_this_worker_ends() -> None:
    """A multiprocessing child leaves through `os._exit`, which skips atexit."""
    from multiprocessing.util import Finalize, is_exiting

    Finalize(None, _at_exit, exitpriority=0)
    if is_exiting():
        _at_exit()


def _may_be_killed_unwarned(worker: object) -> bool:
    """Leaving `with Pool()` kills the workers as soon as their results are in."""
    if not getattr(worker, "daemon", False):
        return False
    import signal

    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


atexit.register(_at_exit)
in_each_child(_in_child)
