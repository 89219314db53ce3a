"""Moves the rows that wait in this machine's journal files into the ledger.

Rows leave a file only after the ledger has committed them. A transaction commits only if its rows
are still in their file: otherwise another process has stored them, and `prune` may have deleted
them since.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Context, localcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from keepwarm.accounting.record import Record
from keepwarm.forks import LEDGER_WORK
from keepwarm.ledger.faults import LedgerBusy, WarnOnce
from keepwarm.ledger.journal import Journal, from_line, journal_folder, short_hash, to_line
from keepwarm.ledger.location import Database, lock_for
from keepwarm.ledger.rows import Row, to_row

if TYPE_CHECKING:
    from keepwarm.ledger.database import Ledger

T = TypeVar("T")

BATCH = 1000
MAX_BYTES = 500 * 10**6  # in journals
MAX_IN_MEMORY = 20_000
BUSY_PATIENCE = 5.0  # seconds of trying a locked ledger
_LOCK_WAIT = 0.02  # a fork waits for an open SQLite file, so each try is short


class Backlog:
    def __init__(self, location: Database, folder: Path, warn: WarnOnce) -> None:
        self._location, self._warn = location, warn
        self.journal = Journal(journal_folder(location, folder))
        self._spool = folder.absolute() / f"waiting-{short_hash(str(location))}.db"  # of 0.1.0
        self._in_memory: deque[bytes] = deque()  # what the disk would not take
        self._full = False
        self._ledger: Ledger | None = None

    def add(self, record: Record) -> None:
        try:
            line = to_line(record)
        except Exception as error:
            return self._warn.skipped(error)
        try:
            if self._full:
                raise OSError(f"it holds {MAX_BYTES // 10**6} MB")
            self.journal.append(line)
        except OSError as error:  # a host with no disk to write on can still reach its database
            why = f"Cannot keep rows in {self.journal.folder}: {error.strerror or error}."
            if isinstance(self._location, Path) and "disk" not in self._warn.topics:
                self._warn.topics.add("ledger")  # which is on the same disk: one warning will do
            if len(self._in_memory) < MAX_IN_MEMORY:
                self._in_memory.append(line)
                self._warn("disk", f"{why} They wait in memory until the ledger has them.")
            else:
                self._warn("dropped", f"{why} Too many wait in memory, so calls go unrecorded.")

    @property
    def is_half_full(self) -> bool:
        """Of rows that the disk would not take. It is true only as they pass that mark."""
        return len(self._in_memory) == MAX_IN_MEMORY // 2

    def is_empty(self) -> bool:
        with suppress(OSError):  # `move` meets the same error, and reports it
            if self.journal.unknown_files():
                folder = self.journal.folder
                self._warn("newer", f"Rows in {folder} are left for the keepwarm that wrote them.")
            return not (self._in_memory or self.journal.size() or self._spool.exists())
        return False

    def move(self, progress: Callable[[], None], *, everyones: bool) -> None:
        """Store this process's rows and those that seem left behind, or else all that wait."""
        unreadable: list[OSError] = []
        try:
            while lines := [self._in_memory[n] for n in range(min(len(self._in_memory), BATCH))]:
                self._insert(self._rows(_priced, lines), lambda: True)
                for _ in lines:
                    self._in_memory.popleft()
                progress()
            # Nothing more is sealed while the ledger is away, so that the files stay few.
            for seal in False, True:
                if seal:
                    self.journal.seal(everyones=everyones)
                for files in self.journal.sealed(everyones=everyones):
                    unreadable += self._move_files(files)
                    if not unreadable:
                        progress()
            if self._spool.exists():
                with LEDGER_WORK:
                    from keepwarm.ledger.migrations import spool
                for texts in spool.batches(self._spool, BATCH):
                    self._insert(self._rows(spool.restored, texts), self._spool.exists)
                    progress()
            if unreadable:
                raise unreadable[0]
        finally:
            with suppress(OSError):
                self._full = self.journal.size() >= MAX_BYTES

    def load(self) -> "Ledger":
        """Import all that a move needs. A child forked in the middle of an import would hang."""
        if self._ledger is None:
            with LEDGER_WORK:
                from keepwarm.ledger.database import Ledger

                import_module("keepwarm.accounting.price_table")
                import_module("encodings.idna")  # for a host's name
                self._ledger = Ledger(self._location, _LOCK_WAIT)
        return self._ledger

    def after_fork(self) -> None:
        """What was waiting is the parent's to move."""
        self.journal.after_fork()
        self._in_memory.clear()
        self._ledger = None  # a thread of the parent may have held its engine's lock

    def _move_files(self, files: list[Path]) -> list[OSError]:
        """The errors of files that cannot be read, which must not hold up the others."""
        lines, errors = {}, []
        for path in files:
            try:
                # What follows the last newline is a write that never returned.
                lines[path] = path.read_bytes().split(b"\n")[:-1]
            except FileNotFoundError:
                continue
            except OSError as error:
                errors.append(error)
        rows = {path: self._rows(_priced, filter(None, each)) for path, each in lines.items()}
        while not self._insert(
            [row for each in rows.values() for row in each], lambda: all(map(Path.exists, rows))
        ):
            for path in [path for path in rows if not path.exists()]:
                del rows[path]
        for path in rows:
            path.unlink(missing_ok=True)
        return errors

    def _rows(self, read: Callable[[T], Row], texts: Iterable[T]) -> list[Row]:
        rows = []
        with LEDGER_WORK, localcontext(Context(prec=40)):  # not the program's own precision
            for text in texts:
                try:
                    rows.append(read(text))
                except Exception as error:
                    self._warn.skipped(error)
        return rows

    def _insert(self, rows: list[Row], still_wanted: Callable[[], bool]) -> bool:
        if not rows:
            return True
        ledger, deadline = self.load(), time.monotonic() + BUSY_PATIENCE
        while True:
            try:
                with lock_for(self._location), localcontext(Context(prec=40)):
                    return ledger.insert(rows, self._warn.skipped, still_wanted)
            except LedgerBusy:
                if time.monotonic() > deadline:
                    raise
                time.sleep(2 * _LOCK_WAIT)


def _priced(line: bytes) -> Row:
    return to_row(from_line(line))
