"""The ledger's database. No connection outlives an operation, so none can cross a fork."""

import json
import logging
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    Connection,
    Executable,
    NullPool,
    Table,
    bindparam,
    create_engine,
    inspect,
    select,
    update,
)
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DBAPIError, StatementError

from keepwarm import sqlite_files
from keepwarm.accounting.budgets import DAY
from keepwarm.accounting.record import Record
from keepwarm.errors import KeepwarmError
from keepwarm.forks import in_each_child
from keepwarm.ledger import migrations, schema
from keepwarm.ledger.faults import LedgerBusy, LedgerDamaged
from keepwarm.ledger.location import Database
from keepwarm.ledger.rows import Row
from keepwarm.ledger.schema import Trait, calls, reads, writes

if TYPE_CHECKING:
    from keepwarm.ledger.postgres import Postgres

log = logging.getLogger("keepwarm")

_HINTED = ("session", "tenant", "label", "site")
_BEGINNING = ("at", "model", "account", "conversation", *_HINTED, "framework")
_FIRST_HALF = (*_BEGINNING, "day", "hour", "markers")
_IS_PENDING = calls.c.traits.bitwise_and(int(Trait.PENDING)) != 0

_LIFETIME = re.compile(r"([0-9]{1,4})([smh])")
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_SHARED = ("at", "model", *_HINTED, "simulated")  # by a call and its writes


class _Sqlite:
    insert = staticmethod(insert)
    errors = sqlite3.Error

    def __init__(self, path: Path, patience: float | None) -> None:
        self._path, self._patience = path, patience
        self._beginning = False  # a first write is unfinished, which can leave the file empty
        self.engine = create_engine(
            "sqlite://",
            creator=lambda: sqlite_files.connect(path, patience),
            poolclass=NullPool,
            hide_parameters=True,
        )

    def exists(self) -> bool:
        return self._path.exists()

    def inserting(self, store: Callable[[], bool]) -> bool:
        """Run `store` on a file that exists, and on a new one if that turns out to be damaged."""
        used_before = sqlite_files.lock_of(self._path).exists()
        with self._turn():
            self._create(used_before=used_before)
            try:
                return store()
            except LedgerDamaged as error:
                aside = sqlite_files.set_aside(self._path)
                log.warning("%s It is kept as %s, and a new ledger is begun.", error, aside)
            self._create(used_before=True)
            return store()

    def _create(self, *, used_before: bool) -> None:
        """SQLite takes a file that was cut to nothing for a new one, and would report no damage."""
        found = self.exists()
        sqlite_files.create(self._path)
        empty = self._path.stat().st_size == 0
        if found and empty and used_before and not self._beginning:
            lost = "so any rows that it held are lost. A new ledger is begun."
            log.warning("The ledger %s is an empty file, %s", self._path, lost)
        self._beginning = empty

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with sqlite_files.turn(self._path, self._patience):
                yield
        except (sqlite3.Error, OSError) as error:
            raise self.kind_of(error)(f"Cannot use the ledger {self._path}: {error}.") from None

    def begin_writing(self, connection: Connection, *, migrating: bool) -> None:
        """A writer locks the whole file, which is enough for a migration too."""
        driver: Any = connection.connection.driver_connection
        sqlite_files.use_wal(driver, self._patience)
        self._beginning = False  # that wrote the file's header
        driver.execute("PRAGMA synchronous = FULL")  # the journal's copy is deleted next
        if not migrating:  # or the triggers have each row's undo pages written to a file
            driver.execute("PRAGMA temp_store = MEMORY")
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def blames_row(self, error: BaseException | None) -> bool:
        return type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError)

    def kind_of(self, error: BaseException | None) -> type[KeepwarmError]:
        if sqlite_files.is_damaged(error):
            return LedgerDamaged
        return LedgerBusy if sqlite_files.is_busy(error) else KeepwarmError


class Ledger:
    def __init__(self, location: Database, patience: float | None = None) -> None:
        """`patience` is the seconds to wait for a SQLite file's lock."""
        self.location = location
        self._insertion = lru_cache(32)(self._compile_insertion)
        self._database: _Sqlite | Postgres
        if isinstance(location, Path):
            self._database = _Sqlite(location, patience)
        else:
            from keepwarm.ledger import postgres

            self._database = postgres.Postgres(location)

    @staticmethod
    @lru_cache(maxsize=16)
    def at(location: Database) -> "Ledger":
        """One for each database, to reuse its compiled statements."""
        return Ledger(location)

    def insert(
        self,
        rows: Sequence[Row],
        skip: Callable[[Exception], None],
        still_wanted: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Store rows whose ids are new. `skip` hears of each that cannot be stored.

        `still_wanted` is asked just before the commit. If not, nothing is stored: False.
        """
        ready, touched = [], Touched()
        for row in rows:
            try:
                ready.append(schema.to_columns(row))
                touched.add(row)
            except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
                skip(error)
        if not ready:
            return True
        ready.sort(key=lambda columns: columns["id"])  # so that two writers lock in one order

        def store() -> bool:
            with self._connect() as connection:
                self._begin_writing(connection)
                if self._try_insert(connection, ready) is not None:
                    for columns in ready:
                        if fault := self._try_insert(connection, [columns]):
                            skip(fault)
                _join_halves(connection, ready)
                _add_step_savings(connection, ready)
                touched.store(connection, self._database.insert)
                if wanted := still_wanted():
                    connection.commit()
                return wanted

        return self._database.inserting(store)

    def fetch(self, *queries: Executable) -> Sequence[Sequence[Any]]:
        """The queries' rows. A ledger that does not exist yet has none, and is not created."""
        if not self._database.exists():
            return []
        with self._connect() as connection:
            version = self._version(connection)
            if version == 0:
                return []
            if version < schema.VERSION:
                self._begin_writing(connection)
                connection.commit()
            return [row for query in queries for row in connection.execute(query).all()]

    def beginning_of(self, row_id: str) -> Record | None:
        """What was known of a background call as it began."""
        query = select(calls.c.flags, *calls.c[_BEGINNING]).where(calls.c.id == row_id)
        for flags, *rest in self.fetch(query):
            known = dict(zip(_BEGINNING, rest, strict=True))
            return Record(id=row_id, flags=tuple(json.loads(flags)), **known)
        return None

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        try:
            with self._database.engine.connect() as connection:
                yield connection
        except (DBAPIError, self._database.errors) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            why = str(cause).partition("\n")[0].rstrip(".")  # later lines can quote a row
            kind = self._database.kind_of(cause)
            raise kind(f"Cannot use the ledger {self.location}: {why}.") from None

    def _begin_writing(self, connection: Connection) -> None:
        # Checked before anything is changed, and again once other processes are locked out.
        outdated = self._version(connection) < schema.VERSION
        self._database.begin_writing(connection, migrating=outdated)
        if (version := self._version(connection)) < schema.VERSION:
            migrations.upgrade(connection, version)

    def _compile_insertion(self, columns: tuple[str, ...]) -> Any:
        """For the driver itself, since SQLAlchemy takes as long over a row as SQLite does."""
        new = self._database.insert(calls).on_conflict_do_nothing(index_elements=["id"])
        return new.compile(self._database.engine, column_keys=list(columns))

    def _try_insert(self, connection: Connection, rows: list[dict[str, Any]]) -> Exception | None:
        """The error, if a row is at fault. If the database is, it is raised."""
        # Python's sqlite3 is slow to bind None, so a column that no row fills is left out.
        held = {name: list(map(itemgetter(name), rows)) for name in rows[0]}
        insertion = self._insertion(tuple(n for n in held if held[n].count(None) < len(rows)))
        names = insertion.positiontup  # None where the driver takes values by name
        values: list[Any] = list(zip(*map(held.get, names), strict=True)) if names else rows
        connection.exec_driver_sql("SAVEPOINT attempt")
        fault = None
        try:
            connection.exec_driver_sql(insertion.string, values)
        except (StatementError, OverflowError, UnicodeError) as error:
            if isinstance(error, DBAPIError) and not self._database.blames_row(error.orig):
                raise
            connection.exec_driver_sql("ROLLBACK TO SAVEPOINT attempt")
            fault = error
        connection.exec_driver_sql("RELEASE SAVEPOINT attempt")
        return fault

    def _version(self, connection: Connection) -> int:
        """The number of migrations that the ledger has had."""
        if not inspect(connection).has_table(schema.version.name):
            return 0
        version: int = connection.scalar(select(schema.version.c.version)) or 0
        if version > schema.VERSION:
            raise KeepwarmError(
                f"The ledger {self.location} was written by a newer keepwarm (schema {version}; "
                f"this one knows {schema.VERSION}), and is left as it is. Upgrade keepwarm, or "
                "set `ledger` to another database."
            )
        if inspect(connection).has_table(schema.revision.name):
            return max(version, connection.scalar(select(schema.revision.c.revision)) or 0)
        return version


in_each_child(Ledger.at.cache_clear)  # a thread of the parent may have held an engine's lock


def _join_halves(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    """A background call's row comes in two halves, from any two processes and in either order.

    After an insert, this gives each row that was refused as a repeat to the half that lacks it.
    """
    background = Trait.BACKGROUND.value
    for row in rows:
        if row["traits"] & background:
            is_first = bool(row["traits"] & Trait.PENDING)
            half = {name: row[name] for name in row if (name in _FIRST_HALF) == is_first}
            other = ~_IS_PENDING if is_first else _IS_PENDING
            connection.execute(update(calls).where(calls.c.id == row["id"], other).values(half))


def _add_step_savings(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    """They come after their call's row, in a copy of it that is refused as a repeat."""
    late = [{"call": row["id"], "saved": row["step_savings"]} for row in rows]
    if late := [each for each in late if each["saved"] is not None]:
        change = update(calls).where(calls.c.id == bindparam("call"))
        connection.execute(change.values(step_savings=bindparam("saved")), late)


def longest_lifetime(names: Iterable[str]) -> float:
    """In seconds. One that is not understood counts as a day, so no write is written off early."""
    found = (_LIFETIME.fullmatch(name) for name in names)
    return max((int(each[1]) * _SECONDS[each[2]] if each else DAY for each in found), default=DAY)


class Touched:
    """The cache entries that a batch of calls wrote and read, kept to find unread writes."""

    def __init__(self) -> None:
        self.writes: list[dict[str, Any]] = []
        self.reads: dict[str, float] = {}

    def add(self, row: Row) -> None:
        at: float = row["at"]
        for entry in row["reused"]:
            self.reads[entry] = max(at, self.reads.get(entry, at))
        if not (row["wrote"] and row["cache_write"]):
            return
        shared = {name: row[name] for name in _SHARED}
        shared["call"] = row["id"]
        shared["expires_at"] = at + longest_lifetime(row["cache_write_by_ttl"])
        premium = row["write_premium"]
        for entry, tokens in row["wrote"].items():
            nano = None if premium is None else round(premium * 10**9 * tokens / row["cache_write"])
            self.writes.append(shared | {"entry": entry, "tokens": tokens, "premium_nano": nano})

    def store(self, connection: Connection, insert: Callable[[Table], Any]) -> None:
        """`insert` is the database's own. Batches may come twice, and in any order."""
        if self.writes:
            connection.execute(insert(writes).on_conflict_do_nothing(), self.writes)
        if self.reads:
            new = insert(reads)
            latest = new.on_conflict_do_update(
                index_elements=["entry"],
                set_={"at": new.excluded.at},
                where=reads.c.at < new.excluded.at,
            )
            # In one order, so that two writers cannot each hold a row that the other wants.
            rows = [{"entry": entry, "at": at} for entry, at in sorted(self.reads.items())]
            connection.execute(latest, rows)
