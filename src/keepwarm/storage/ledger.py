"""The ledger's database. No connection outlives an operation, so none can cross a fork."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Executable, NullPool, create_engine, inspect, select
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DatabaseError, DBAPIError, OperationalError, StatementError

from keepwarm.errors import KeepwarmError
from keepwarm.storage import entries, schema, sqlite_files
from keepwarm.storage.rows import Row
from keepwarm.storage.writer import LedgerBusy

_INSERT = insert(schema.calls).on_conflict_do_nothing(index_elements=["id"])


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_engine(
            "sqlite://",
            creator=lambda: sqlite_files.connect(path),
            poolclass=NullPool,
            hide_parameters=True,
        )

    @staticmethod
    @lru_cache(maxsize=16)
    def at(path: Path) -> "Ledger":
        """One for each file, to reuse its compiled statements."""
        return Ledger(path)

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
        sqlite_files.create(self._path)
        with self._connect() as connection:
            self._begin_writing(connection)
            if _try_insert(connection, ready) is not None:
                for columns in ready:
                    if fault := _try_insert(connection, [columns]):
                        skip(fault)
            touched.store(connection, insert)
            connection.commit()

    def fetch(self, query: Executable) -> Sequence[Sequence[Any]]:
        """A query's rows. A ledger that does not exist yet has none, and is not created."""
        if not self._path.exists():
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
            with self._engine.connect() as connection:
                yield connection
        except (DBAPIError, sqlite3.Error) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            kind = LedgerBusy if sqlite_files.is_busy(cause) else KeepwarmError
            raise kind(f"Cannot use the ledger {self._path}: {cause}.") from None

    def _begin_writing(self, connection: Connection) -> None:
        # Checked before anything is changed, and again once other processes are locked out.
        if self._version(connection) < schema.VERSION:
            from keepwarm.storage import migrations  # noqa: F401  (slow, so not under the lock)
        sqlite_files.use_wal(connection.connection.driver_connection)  # type: ignore[arg-type]
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        if (version := self._version(connection)) < schema.VERSION:
            from keepwarm.storage.migrations import upgrade

            upgrade(connection, version)

    def _version(self, connection: Connection) -> int:
        if not inspect(connection).has_table(schema.version.name):
            return 0
        version: int = connection.scalar(select(schema.version.c.version)) or 0
        if version > schema.VERSION:
            raise KeepwarmError(
                f"The ledger {self._path} was written by a newer keepwarm (schema {version}; this "
                f"one knows {schema.VERSION}), and is left as it is. Upgrade keepwarm, or set "
                "`ledger` to another file."
            )
        return version


def _try_insert(connection: Connection, rows: list[dict[str, Any]]) -> Exception | None:
    """The error, if a row is at fault. If the database is, it is raised."""
    try:
        # What a failed batch leaves behind is harmless, since inserting twice adds nothing.
        connection.execute(_INSERT, rows)
    except (StatementError, OverflowError, UnicodeError) as error:
        if isinstance(error, OperationalError) or type(error) is DatabaseError:
            raise
        return error
    return None
