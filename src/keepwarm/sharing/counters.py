"""Budget counters that the processes of one machine share, in a SQLite file."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from keepwarm import sqlite_files
from keepwarm.accounting.budgets import DAY
from keepwarm.accounting.counters import Change, Spent
from keepwarm.forks import ForkLock
from keepwarm.sharing import migrations
from keepwarm.sharing.lessons import StoreError
from keepwarm.sharing.secret import machine_secret
from keepwarm.sharing.trading import Stored, Total, Traded, TradingCounters

log = logging.getLogger("keepwarm")

FILE = "budgets.db"
LOCK_WAIT = 1.0  # seconds; less than a call's patience, so that it can still read its totals
_PRUNE_EVERY, _PRUNE_PAUSE = 60.0, 0.05  # seconds between rounds, and between one round's slices
_SLICE = 200  # expired totals that are deleted at a time

_READ = "SELECT tokens, picodollars, expiry FROM totals WHERE name = ? AND expiry > ?"
# Only release 0.2.0 reads `version`. It takes a total whose version has not risen for a stale one.
_WRITE = """
    INSERT INTO totals VALUES (?1, 1, ?2, ?3, ?4) ON CONFLICT (name) DO UPDATE
    SET version = version + 1, tokens = ?2, picodollars = ?3, expiry = ?4
"""
_PRUNE = "DELETE FROM totals WHERE name IN (SELECT name FROM totals WHERE expiry < ? LIMIT ?)"

Recount = Callable[[float], Iterable[Change]]  # the totals at a time, from other records


class _Damaged(Exception):
    pass


class SharedCounters(TradingCounters):
    def __init__(self, folder: Path, recount: Recount = lambda _: ()) -> None:
        secret = machine_secret(folder)
        super().__init__(blake2b(secret or b"", digest_size=32).digest())
        self._recount = recount
        self._path, self._has_secret = folder / FILE, secret is not None
        self._connection: sqlite3.Connection | None = None
        self._file_lock = ForkLock(before=self._let_go)
        self._inode: int | None = None
        self._stuck = False
        self._prune_at = 0.0

    def upgrade(self) -> None:
        """Format 1 held tenants' and sessions' names. This leaves none in any of its files."""
        if self._path.exists():
            with suppress(StoreError, _Damaged), self._using_the_file():
                self._database()
            self._let_go()

    def _exchange(self, sending: Mapping[str, Total], wanted: set[str], now: float) -> Traded:
        if not (sending or wanted or self._away):
            return Traded({})
        if not self._has_secret:
            raise StoreError(f"no secret can be kept in {self._path.parent}")
        try:
            return self._transact(sending, wanted, now)
        except _Damaged:
            self._restore(now)
            return self._transact(sending, wanted, now)

    def _transact(self, sending: Mapping[str, Total], wanted: set[str], now: float) -> Traded:
        with self._using_the_file(), self._database() as database:
            if not (taken := bool(sending) and self._lock_for_writing(database)):
                database.execute("BEGIN")
            totals = dict.fromkeys((*wanted, *sending), Stored())
            for name in totals:
                for *spent, expiry in database.execute(_READ, (name, now)):
                    totals[name] = Stored(Spent(*spent), expiry)
            if taken:
                for name, share in sending.items():
                    spent = totals[name].spent + (share.own - share.told)
                    totals[name] = Stored(spent, max(totals[name].expiry, share.expiry))
                _write(database, {name: totals[name] for name in sending})
        return Traded(totals, taken)

    def _lock_for_writing(self, database: sqlite3.Connection) -> bool:
        """A lock that was not let go in time is not waited for again, until it has been."""
        database.execute(f"PRAGMA busy_timeout = {0 if self._stuck else LOCK_WAIT * 1000:.0f}")
        try:
            database.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if not sqlite_files.is_busy(error):
                raise
            if not self._stuck:
                log.warning("%s is locked. This process's spending waits in memory.", self._path)
        self._stuck = not database.in_transaction
        return database.in_transaction

    def _tidy(self) -> float | None:
        """Expired totals go a slice at a time, so that no process waits long for the file."""
        if self._connection is None or time.monotonic() < self._prune_at:
            return None
        deleted = 0
        with suppress(StoreError, _Damaged), self._using_the_file(), self._database() as database:
            if self._lock_for_writing(database):
                # With a day's grace, for a process whose clock is behind.
                deleted = database.execute(_PRUNE, (self._now - DAY, _SLICE)).rowcount
        self._prune_at = time.monotonic() + (_PRUNE_PAUSE if deleted == _SLICE else _PRUNE_EVERY)
        return _PRUNE_PAUSE if deleted == _SLICE else None

    def _restore(self, now: float) -> None:
        """Replace the file. Each total is the higher of the recount and what this process knows."""
        totals = {self.name(key): Stored(by, expiry) for key, by, expiry in self._recount(now)}
        with self._lock:
            for name, total in self._totals.items():
                spent, expiry = totals.get(name, Stored())
                if total.expiry > now:  # what is unsent may have its row, and is added next
                    spent = (spent - (total.own - total.told)).at_least(total.told + total.others)
                    totals[name] = Stored(spent, max(expiry, total.expiry))
        with self._using_the_file(), sqlite_files.turn(self._path):
            if self._inode_now() == self._inode:  # else another process has replaced it
                aside = sqlite_files.set_aside(self._path)
                log.warning("%s was damaged, and is kept as %s.", self._path, aside.name)
                self._open(totals)

    def _database(self) -> sqlite3.Connection:
        if self._connection is not None and self._inode_now() == self._inode:
            return self._connection
        self._let_go()
        with sqlite_files.turn(self._path):
            return self._open(None)

    def _open(self, restored: Mapping[str, Stored] | None) -> sqlite3.Connection:
        is_new = not self._path.exists()
        sqlite_files.create(self._path)
        self._inode = self._inode_now()
        database = self._connection = sqlite_files.connect(self._path, LOCK_WAIT)
        if not (sqlite_files.version(database, migrations.VERSION) or is_new):
            raise _Damaged  # SQLite takes a file that was cut to nothing for a new one
        sqlite_files.use_wal(database)
        migrations.upgrade(database, self.name)
        if restored:
            with database:
                database.execute("BEGIN IMMEDIATE")
                _write(database, restored)
        migrations.take_in_copy(database, self._path, is_reset=is_new and restored is None)
        return database

    def _inode_now(self) -> int | None:
        return self._path.stat().st_ino if self._path.exists() else None

    def _let_go(self) -> None:
        with self._file_lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    @contextmanager
    def _using_the_file(self) -> Iterator[None]:
        with self._file_lock:
            try:
                yield
            except (sqlite3.Error, OSError, _Damaged) as error:
                self._let_go()
                if isinstance(error, _Damaged) or sqlite_files.is_damaged(error):
                    raise _Damaged from None
                raise StoreError(f"{self._path}: {error}") from None


def _write(database: sqlite3.Connection, totals: Mapping[str, Stored]) -> None:
    rows = ((name, by.tokens, by.picodollars, expiry) for name, (by, expiry) in totals.items())
    database.executemany(_WRITE, rows)
