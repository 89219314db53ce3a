"""The lesson store of one machine: a SQLite file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from keepwarm.sharing.lessons import News, StoreBusy, StoreError, StoreUnwritable

if TYPE_CHECKING:
    from sqlite3 import Connection

VERSION = 1
LOCK_WAIT = 1.0  # seconds; a process's first call reads the file, within its deadline
# Bytes of log that outlast their snapshot, so that a worker a little behind need not start again.
OVERLAP = 1 << 20

# A place in the log is the count of bytes ever appended up to there. The epoch tells this file
# from an earlier one of the same name.
_CREATE = (
    "CREATE TABLE log (place INTEGER PRIMARY KEY, batch BLOB NOT NULL)",
    "CREATE TABLE snapshot (data BLOB NOT NULL)",
    "CREATE TABLE head (epoch TEXT, trimmed INTEGER, covered INTEGER, last INTEGER)",
    "INSERT INTO head VALUES (hex(randomblob(8)), 0, 0, 0)",
    f"PRAGMA user_version = {VERSION}",
)
_HEAD = "SELECT epoch, trimmed, covered, last FROM head"


class LessonFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: Connection | None = None
        self._opened: int | None = None

    def append(self, batch: bytes) -> int:
        with self._transaction(writing=True) as database:
            [(_, _, covered, last)] = database.execute(_HEAD)
            place: int = last + len(batch)
            database.execute("INSERT INTO log VALUES (?, ?)", (place, batch))
            database.execute("UPDATE head SET last = ?", (place,))
            return place - int(covered)

    def read(self, cursor: str | None) -> News:
        if self._inode() is None:
            return News("", restart=cursor is None)
        with self._transaction(writing=False) as database:
            [(epoch, trimmed, covered, last)] = database.execute(_HEAD)
            # The empty cursor was given before there was a file.
            place = _place(cursor, epoch) if cursor != "" else 0
            restart, snapshot = False, None
            if place is None or not trimmed <= place <= last:
                restart, place = True, covered
                [snapshot] = database.execute("SELECT data FROM snapshot").fetchone() or [None]
            rows = database.execute("SELECT batch FROM log WHERE place > ? ORDER BY place", [place])
            return News(f"{epoch}:{last}", [batch for (batch,) in rows], restart, snapshot)

    def compact(self, snapshot: bytes, cursor: str, *, erase: bool = False) -> None:
        with self._transaction(writing=True) as database:
            [(epoch, _, covered, _)] = database.execute(_HEAD)
            place = _place(cursor, epoch)
            if place is not None and place > covered:
                trimmed = place if erase else max(place - OVERLAP, 0)
                database.execute("DELETE FROM snapshot")
                database.execute("DELETE FROM log WHERE place <= ?", (trimmed,))
                database.execute("INSERT INTO snapshot VALUES (?)", (snapshot,))
                database.execute("UPDATE head SET trimmed = ?, covered = ?", (trimmed, place))
        if erase:
            with self._transaction(writing=False) as database:
                database.commit()  # neither of these can run inside a transaction
                database.execute("VACUUM")
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def discard(self) -> None:
        self.close()
        if self._inode() == self._opened:  # else another process has replaced it already
            for suffix in ("-wal", "-shm", ""):
                with suppress(OSError):
                    os.unlink(f"{self.path}{suffix}")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None

    @contextmanager
    def _transaction(self, *, writing: bool) -> Iterator["Connection"]:
        import sqlite3  # not before there is a file to read or a lesson to write

        from keepwarm.sqlite_files import is_busy, is_damaged, version

        try:
            with self._database() as database:
                database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                version(database, VERSION)  # a newer keepwarm may have taken the file over
                yield database
        except (sqlite3.Error, OSError) as error:
            self.close()
            if is_busy(error):
                raise StoreBusy(f"{self.path} is locked") from None
            if is_damaged(error):
                self.discard()
                raise StoreError(f"{self.path} was damaged, and is begun again") from None
            kind = StoreUnwritable if self._inode() is None else StoreError
            raise kind(f"{self.path}: {getattr(error, 'strerror', error)}") from None

    def _database(self) -> "Connection":
        from keepwarm import sqlite_files

        if self._inode() != self._opened:
            self.close()
        if self._connection is None:
            sqlite_files.create(self.path)
            self._opened = self._inode()
            database = self._connection = sqlite_files.connect(self.path, LOCK_WAIT)
            version = sqlite_files.version(database, VERSION)
            sqlite_files.use_wal(database, LOCK_WAIT)
            if not version:
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    for statement in () if sqlite_files.version(database, VERSION) else _CREATE:
                        database.execute(statement)
        return self._connection


def _place(cursor: str | None, epoch: str) -> int | None:
    its_epoch, _, place = (cursor or "").partition(":")
    return int(place) if its_epoch == epoch else None
