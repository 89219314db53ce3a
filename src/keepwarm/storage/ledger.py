"""The ledger's database. No connection outlives an operation, so none can cross a fork."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Executable, NullPool, create_engine, inspect, select
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DBAPIError, StatementError

from keepwarm.errors import KeepwarmError
from keepwarm.storage import entries, schema, sqlite_files
from keepwarm.storage.forks import in_each_child
from keepwarm.storage.location import Database
from keepwarm.storage.rows import Row
from keepwarm.storage.writer import LedgerBusy

if TYPE_CHECKING:
    from keepwarm.storage.postgres import Postgres


class _Sqlite:
    insert = staticmethod(insert)
    errors = sqlite3.Error

    def __init__(self, path: Path) -> None:
        self._path = path
        self.engine = create_engine(
            "sqlite://",
            creator=lambda: sqlite_files.connect(path),
            poolclass=NullPool,
            hide_parameters=True,
        )

    def exists(self) -> bool:
        return self._path.exists()

    def create(self) -> None:
        sqlite_files.create(self._path)

    def begin_writing(self, connection: Connection) -> None:
        sqlite_files.use_wal(connection.connection.driver_connection)  # type: ignore[arg-type]
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def lock_schema(self, connection: Connection) -> None:
        """A writer has the whole file already."""

    def blames_row(self, error: BaseException | None) -> bool:
        return type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError)

    def kind_of(self, error: BaseException | None) -> type[KeepwarmError]:
        return LedgerBusy if sqlite_files.is_busy(error) else KeepwarmError


class Ledger:
    def __init__(self, location: Database) -> None:
        self.location = location
        self._database: _Sqlite | Postgres
        if isinstance(location, Path):
            self._database = _Sqlite(location)
        else:
            from keepwarm.storage import postgres

            self._database = postgres.Postgres(location)

    @staticmethod
    @lru_cache(maxsize=16)
    def at(location: Database) -> "Ledger":
        """One for each database, to reuse its compiled statements."""
        return Ledger(location)

    def insert(self, rows: Sequence[Row], skip: Callable[[Exception], None]) -> None:
        """Store rows whose ids are new. `skip` hears of each that cannot be stored."""
        ready, touched = [], entries.Touched()
        for row in rows:
            try:
                ready.append(schema.to_columns(row))
                touched.add(row)
            except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
                skip(error)
        if not ready:
            return
        ready.sort(key=lambda columns: columns["id"])  # so that two writers lock in one order
        self._database.create()
        with self._connect() as connection:
            self._begin_writing(connection)
            if self._try_insert(connection, ready) is not None:
                for columns in ready:
                    if fault := self._try_insert(connection, [columns]):
                        skip(fault)
            touched.store(connection, self._database.insert)
            connection.commit()

    def fetch(self, query: Executable) -> Sequence[Sequence[Any]]:
        """A query's rows. A ledger that does not exist yet has none, and is not created."""
        if not self._database.exists():
            return []
        with self._connect() as connection:
            version = self._version(connection)
            if version == 0:
                return []
            if version < schema.VERSION:
                self._begin_writing(connection)
                connection.commit()
            return connection.execute(query).all()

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
        if outdated := self._version(connection) < schema.VERSION:
            from keepwarm.storage import migrations  # slow, so not under the lock
        self._database.begin_writing(connection)
        if outdated:
            self._database.lock_schema(connection)
        if (version := self._version(connection)) < schema.VERSION:
            from keepwarm.storage import migrations

            migrations.upgrade(connection, version)

    def _try_insert(self, connection: Connection, rows: list[dict[str, Any]]) -> Exception | None:
        """The error, if a row is at fault. If the database is, it is raised."""
        new = self._database.insert(schema.calls).on_conflict_do_nothing(index_elements=["id"])
        connection.exec_driver_sql("SAVEPOINT attempt")
        fault = None
        try:
            connection.execute(new, rows)
        except (StatementError, OverflowError, UnicodeError) as error:
            if isinstance(error, DBAPIError) and not self._database.blames_row(error.orig):
                raise
            connection.exec_driver_sql("ROLLBACK TO SAVEPOINT attempt")
            fault = error
        connection.exec_driver_sql("RELEASE SAVEPOINT attempt")
        return fault

    def _version(self, connection: Connection) -> int:
        if not inspect(connection).has_table(schema.version.name):
            return 0
        version: int = connection.scalar(select(schema.version.c.version)) or 0
        if version > schema.VERSION:
            raise KeepwarmError(
                f"The ledger {self.location} was written by a newer keepwarm (schema {version}; "
                f"this one knows {schema.VERSION}), and is left as it is. Upgrade keepwarm, or "
                "set `ledger` to another database."
            )
        return version


in_each_child(Ledger.at.cache_clear)  # a thread of the parent may have held an engine's lock
