"""Rows on their way to PostgreSQL, in a SQLite file that the processes of a machine share.

A row leaves only after the database has committed it. It may therefore be sent twice, and its id
makes the second time count for nothing.
"""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from decimal import Decimal
from hashlib import blake2b
from pathlib import Path

from keepwarm.errors import KeepwarmError
from keepwarm.storage import sqlite_files
from keepwarm.storage.forks import LEDGER_WORK
from keepwarm.storage.location import PostgresUrl
from keepwarm.storage.rows import MONEY, Row, to_json
from keepwarm.storage.writer import BATCH, LedgerBusy

MAX_BYTES = 500 * 10**6
_PAGE = 16_384  # rows are over a kilobyte, and would leave much of a smaller page empty
_LEFT_AFTER = 5.0  # seconds for which a row is its own process's to send
_AMOUNTS = (*MONEY, "miss_cost", "write_premium")
# A number is never used again, so a slow sender cannot remove a row that it has not sent.
_TABLE = """CREATE TABLE IF NOT EXISTS waiting (number INTEGER PRIMARY KEY AUTOINCREMENT,
    process INTEGER, queued REAL, id TEXT, at REAL, tenant TEXT, row TEXT)"""
_CHOSEN = "(:before IS NULL OR at < :before) AND (:tenant IS NULL OR tenant = :tenant)"

Skip = Callable[[Exception], None]


class Spool:
    def __init__(self, url: PostgresUrl, folder: Path) -> None:
        # Named without the password, so that rows outlast a wrong or a changed one.
        name = blake2b(str(url).encode(errors="backslashreplace"), digest_size=8).hexdigest()
        self.path = folder.absolute() / f"waiting-{name}.db"

    def add(self, rows: Sequence[Row], skip: Skip) -> None:
        ready, own = [], (os.getpid(), time.time())
        for row in rows:
            try:
                ready.append((*own, row["id"], row["at"], row["tenant"], to_json(row)))
            except (TypeError, ValueError, RecursionError) as error:
                skip(error)
        with self._open(create=True) as file, file:
            file.execute("BEGIN IMMEDIATE")
            file.executemany("INSERT INTO waiting VALUES (NULL, ?, ?, ?, ?, ?, ?)", ready)

    def batches(self, skip: Skip, *, everyones: bool) -> Iterator[list[Row]]:
        """What is waiting now, oldest first. A batch is removed when the next is asked for."""
        if not os.path.exists(self.path):
            return
        with self._open() as file:
            [(last,)] = file.execute("SELECT max(number) FROM waiting")
        while last is not None:
            with self._open() as file:
                found = file.execute(
                    "SELECT number, row FROM waiting WHERE number <= ? "
                    "AND (? OR process = ? OR abs(? - queued) > ?) ORDER BY number LIMIT ?",
                    (last, everyones, os.getpid(), time.time(), _LEFT_AFTER, BATCH),
                ).fetchall()
            if not found:
                return
            rows = []
            for _, text in found:
                try:
                    rows.append(_restored(text))
                except (ArithmeticError, KeyError, TypeError, ValueError) as error:
                    skip(error)
            yield rows
            self._remove(found)

    def count(self, before: float | None = None, tenant: str | None = None) -> int:
        if not os.path.exists(self.path):
            return 0
        with self._open() as file:
            chosen = {"before": before, "tenant": tenant}
            [(count,)] = file.execute(f"SELECT count(*) FROM waiting WHERE {_CHOSEN}", chosen)
        return int(count)

    def discard(self, before: float | None, tenant: str | None) -> Iterator[list[str]]:
        """The ids of rows to delete. A batch is deleted when the next is asked for."""
        chosen = {"before": before, "tenant": tenant, "after": 0}
        query = f"SELECT number, id FROM waiting WHERE number > :after AND {_CHOSEN}"
        while os.path.exists(self.path):
            with self._open() as file:
                found = file.execute(f"{query} ORDER BY number LIMIT {BATCH}", chosen).fetchall()
            if not found:
                return
            yield [name for _, name in found]
            self._remove(found)
            chosen["after"] = found[-1][0]

    def _remove(self, found: Sequence[tuple[int, str]]) -> None:
        with self._open() as file, file:
            file.execute("BEGIN IMMEDIATE")
            file.executemany("DELETE FROM waiting WHERE number = ?", [row[:1] for row in found])

    @contextmanager
    def _open(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with LEDGER_WORK:
                if create:
                    sqlite_files.create(self.path)
                with closing(sqlite_files.connect(self.path)) as file:
                    if file.execute("PRAGMA page_count").fetchall() == [(0,)]:
                        file.execute(f"PRAGMA page_size = {_PAGE}")
                        file.execute("PRAGMA auto_vacuum = FULL")  # an outage's space comes back
                    sqlite_files.use_wal(file)
                    file.execute("PRAGMA secure_delete = ON")
                    file.execute(f"PRAGMA max_page_count = {MAX_BYTES // _PAGE}")
                    file.execute(_TABLE)
                    yield file
        except (sqlite3.Error, OSError) as error:
            kind = LedgerBusy if sqlite_files.is_busy(error) else KeepwarmError
            raise kind(f"Cannot keep rows in {self.path}: {error}.") from None


def _restored(text: str) -> Row:
    row: Row = json.loads(text)
    return row | {name: Decimal(row[name]) for name in _AMOUNTS if row[name] is not None}
