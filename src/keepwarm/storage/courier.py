"""Gets rows to PostgreSQL by way of the local disk, on a thread that nothing depends on.

That thread holds no lock while it uses the network. So a server that hangs holds up no call, no
fork and no row on its way to the disk.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from decimal import Context, localcontext
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from keepwarm.errors import KeepwarmError
from keepwarm.storage.forks import LEDGER_WORK
from keepwarm.storage.location import Location, PostgresUrl
from keepwarm.storage.writer import (
    BATCH,
    FLUSH_TIMEOUT,
    MAX_WAITING_IN_TROUBLE,
    LedgerBusy,
    LedgerWriter,
)

if TYPE_CHECKING:
    from keepwarm.storage.ledger import Ledger
    from keepwarm.storage.rows import Row
    from keepwarm.storage.spool import Spool

log = logging.getLogger("keepwarm")

PATIENCE = 5.0  # seconds that a flush waits for the database to take a batch
PATIENCE_WHEN_DOWN = 0.5
RETRY_AFTER = 2.0
LOOK_AGAIN = 10.0  # for rows that another process left


def writer_for(location: Location, folder: Path) -> LedgerWriter | None:
    if isinstance(location, PostgresUrl):
        return Courier(location, folder)
    return None if location == "off" else LedgerWriter(location)


class Courier(LedgerWriter):
    def __init__(self, url: PostgresUrl, folder: Path) -> None:
        self._url, self._folder = url, folder
        super().__init__(url)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._unspooled: deque[Row] = deque()  # what the disk would not take
        self._changed = threading.Condition()
        self._sending = self._fresh_rows = self._down = False
        self._asked = self._answered = self._delivered = 0  # flushes, by their numbers
        self._progress_at = 0.0

    @property
    def _spool(self) -> "Spool":
        with LEDGER_WORK:
            from keepwarm.storage.spool import Spool

        return Spool(self._url, self._folder)

    def flush(self, timeout: float = FLUSH_TIMEOUT) -> bool:
        """True if the database has everything that was waiting on this machine."""
        deadline = time.monotonic() + timeout
        if not self._drain(timeout):
            return False
        with suppress(KeepwarmError):  # the sender meets the same error, and reports it
            if not (self._unspooled or self._spool.count()):
                return True
            self._ledger()  # loading the driver is not the database's delay
        with self._changed:
            mine = self._asked = self._asked + 1
            self._changed.notify_all()
            began, patience = time.monotonic(), PATIENCE_WHEN_DOWN if self._down else PATIENCE
            while self._answered < mine and self._start_sender():
                left = min(max(began, self._progress_at) + patience, deadline) - time.monotonic()
                if left <= 0:
                    self._down = True
                    self._report(f"The ledger {self._url} is slow to answer.")
                    break
                self._changed.wait(left)
            return self._delivered >= mine

    def close(self) -> None:
        super().close()
        with self._changed:
            self._changed.notify_all()

    def resume(self) -> None:
        with self._changed:
            self._fresh_rows = True
            self._start_sender()
            self._changed.notify_all()

    def _write_at_once(self) -> None:
        if self._down:
            self._drain(PATIENCE)
        else:
            self.flush(PATIENCE)

    def _wake_thread(self) -> bool:
        if not self._sending:  # now, since no thread can be started once the program is exiting
            with self._changed:
                self._start_sender()
        return super()._wake_thread()

    def _write(self, rows: Sequence["Row"]) -> None:
        try:
            self._spool.add(rows, self._skip)
        except KeepwarmError as error:
            # A host with no disk to write on can still reach its database.
            if len(self._unspooled) >= MAX_WAITING_IN_TROUBLE:
                raise
            self._unspooled.extend(rows)
            if not isinstance(error, LedgerBusy):
                self._warn("disk", f"{error} They wait in memory until the database has them.")
        self.resume()

    def _start_sender(self) -> bool:
        if not self._sending:
            with suppress(RuntimeError):  # the interpreter is shutting down, or is out of threads
                threading.Thread(target=self._send, name="keepwarm-postgres", daemon=True).start()
                self._sending = True
        return self._sending

    def _send(self) -> None:
        failed, first = False, True
        while True:
            with self._changed:

                def due(failed: bool = failed) -> bool:
                    return self._asked > self._answered or (self._fresh_rows and not failed)

                pause = RETRY_AFTER if failed else LOOK_AGAIN
                self._changed.wait_for(lambda: due() or self._closed, pause)
                if self._closed and not due():
                    self._sending = False
                    return
                asked, self._fresh_rows = self._asked, False
                everyones = first or asked > self._answered
            failed, first = not self._try_delivery(everyones=everyones), False
            with self._changed:
                self._answered, self._down = asked, failed
                if not failed:
                    self._delivered = asked
                self._changed.notify_all()

    def _try_delivery(self, *, everyones: bool) -> bool:
        try:
            with localcontext(Context(prec=40)):
                while rows := self._first_unspooled():
                    self._insert(rows)
                    for _ in rows:
                        self._unspooled.popleft()
                for rows in self._spool.batches(self._skip, everyones=everyones):
                    self._insert(rows)
        except Exception as error:
            known = isinstance(error, KeepwarmError)
            self._report(error if known else f"Cannot write {self._url} ({type(error).__name__}).")
            return False
        return True

    def _first_unspooled(self) -> list["Row"]:
        with LEDGER_WORK:  # under which rows are added
            return list(islice(self._unspooled, BATCH))

    def _insert(self, rows: Sequence["Row"]) -> None:
        try:
            self._ledger().insert(rows, self._skip)
        except LedgerBusy:  # the loser of a deadlock
            self._ledger().insert(rows, self._skip)
        self._progress_at = time.monotonic()
        if "database" in self._warned:
            self._warned.discard("database")
            log.info("The ledger %s is taking rows again.", self._url)

    def _ledger(self) -> "Ledger":
        with LEDGER_WORK:  # a child that is forked in the middle of an import would hang
            from keepwarm.storage.ledger import Ledger

            import_module("keepwarm.storage.migrations")
            import_module("encodings.idna")  # for the host's name
            return Ledger.at(self._url)

    def _report(self, why: object) -> None:
        self._warn("database", f"{why} Calls go on, and their rows wait on this machine.")


def deliver_waiting(location: Location, folder: Path) -> None:
    """Before a command reads the ledger: send all that earlier processes left on this machine."""
    if not isinstance(location, PostgresUrl):
        return
    from keepwarm.storage.ledger import Ledger
    from keepwarm.storage.spool import Spool

    def skip(error: Exception) -> None:
        log.warning("A call could not be stored in the ledger (%s).", type(error).__name__)

    try:
        for rows in Spool(location, folder).batches(skip, everyones=True):
            Ledger.at(location).insert(rows, skip)
    except KeepwarmError as error:  # a role that may only read can still have its report
        log.warning("Some calls are still waiting on this machine. %s", error)
