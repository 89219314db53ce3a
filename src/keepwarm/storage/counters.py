"""Budget counters that the processes of one machine share."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from keepwarm.accounting.budgets import DAY, MemoryCounters, Spent
from keepwarm.storage import sqlite_files
from keepwarm.storage.forks import ForkLock

log = logging.getLogger("keepwarm")

_VERSION = 1
_RETRY_AFTER = 30.0
_PRUNE_EVERY = 3600.0
_CEILING = 2**62 - 1  # two of these still fit in SQLite's integer

_CREATE = (
    "CREATE TABLE IF NOT EXISTS counters (key BLOB PRIMARY KEY, tokens INTEGER NOT NULL,"
    " picodollars INTEGER NOT NULL, expiry REAL NOT NULL) WITHOUT ROWID",
    "CREATE INDEX IF NOT EXISTS counters_expiry ON counters (expiry)",
    f"PRAGMA user_version = {_VERSION}",
)
_READ = "SELECT tokens, picodollars, expiry FROM counters WHERE key = ? AND expiry > ?"
_ADD = f"""
    INSERT INTO counters VALUES (:key, :tokens, :picodollars, :expiry)
    ON CONFLICT (key) DO UPDATE SET
        tokens = min(tokens * (expiry > :now) + :tokens, {_CEILING}),
        picodollars = min(picodollars * (expiry > :now) + :picodollars, {_CEILING}),
        expiry = max(expiry, :expiry)
"""


class SharedCounters:
    """Answers from memory, which catches up with the file at each read.

    So when the file fails, budgets go on from the last totals seen, within this process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._memory = MemoryCounters()
        self._connection: sqlite3.Connection | None = None
        self._lock = ForkLock(before=self.close)
        self._retry_at = self._prune_at = 0.0
        self._warned = False

    def read(self, keys: Sequence[str], now: float) -> list[Spent]:
        with self._lock:
            with self._surviving():
                if database := self._database():
                    for key in keys:
                        for *spent, expiry in database.execute(_READ, (_stored(key), now)):
                            self._memory.raise_to(key, Spent(*spent), expiry, now)
            return self._memory.read(keys, now)

    def add(self, expiries: Mapping[str, float], spent: Spent, now: float) -> None:
        amounts = {
            "tokens": min(spent.tokens, _CEILING),
            "picodollars": min(spent.picodollars, _CEILING),
            "now": now,
        }
        rows = [{"key": _stored(key), "expiry": at, **amounts} for key, at in expiries.items()]
        with self._lock, self._surviving():
            self._memory.add(expiries, spent, now)
            if database := self._database():
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    database.executemany(_ADD, rows)
                    if now >= self._prune_at:
                        self._prune_at = now + _PRUNE_EVERY
                        # A day's grace, for calls that began before a key expired.
                        database.execute("DELETE FROM counters WHERE expiry < ?", (now - DAY,))

    def close(self) -> None:
        """The next use opens the file again."""
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _database(self) -> sqlite3.Connection | None:
        if self._connection is None and time.monotonic() >= self._retry_at:
            sqlite_files.create(self._path)
            database = self._connection = sqlite_files.connect(self._path)
            [(version,)] = database.execute("PRAGMA user_version").fetchall()
            if version > _VERSION:
                raise sqlite3.DatabaseError("a newer keepwarm wrote it")
            sqlite_files.use_wal(database)
            if version < _VERSION:
                with database:
                    for statement in ("BEGIN IMMEDIATE", *_CREATE):
                        database.execute(statement)
        return self._connection

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.close()
            self._retry_at = time.monotonic() + _RETRY_AFTER
            if not self._warned:
                self._warned = True
                log.warning(
                    "Cannot share budgets through %s (%s). Meanwhile each process counts its own.",
                    self._path,
                    error,
                )


def _stored(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
