"""What is particular to a ledger on PostgreSQL."""

import time
from collections.abc import Callable, Generator
from typing import Any

from sqlalchemy import Connection, NullPool, create_engine, func, select
from sqlalchemy.dialects.postgresql import insert

from keepwarm.errors import ConfigError, KeepwarmError, install_command
from keepwarm.ledger.faults import LedgerBusy
from keepwarm.ledger.location import PostgresUrl

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise KeepwarmError(
        f"A ledger on PostgreSQL needs its driver: {install_command('postgres')}"
    ) from None

SILENCE = 120.0  # seconds for one statement, after which the server counts as hung
_SCHEMA_LOCK = int.from_bytes(b"keepwarm")
_DEFAULTS = {
    "connect_timeout": "5",
    "application_name": "keepwarm",
    "client_encoding": "utf8",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}
# Local to the transaction, so that they pass through a pooler and stay out of others' sessions.
# A replica that is frozen in the middle of a batch must not hold its locks for ever.
_WRITING = (
    "SELECT set_config('lock_timeout', '10s', true), "
    "set_config('idle_in_transaction_session_timeout', '30s', true)"
)


class _Impatient(psycopg.Connection[Any]):
    """The server's own timeouts are of no use when it is the server that has stopped."""

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until(time.monotonic() + SILENCE, gen), *args, **kwargs)

    def _until(self, deadline: float, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < deadline:
                wanted = steps.send(ready)
        except StopIteration as done:
            return done.value
        self.pgconn.finish()
        raise psycopg.OperationalError(f"no answer in {SILENCE:g} seconds")


class Postgres:
    insert = staticmethod(insert)
    errors = psycopg.Error

    def __init__(self, url: PostgresUrl) -> None:
        try:
            options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url.reveal())
        except (psycopg.Error, UnicodeError):  # its message would quote the URL
            raise ConfigError(f"The URL of the ledger {url} has an invalid option.") from None
        self.engine = create_engine(
            "postgresql+psycopg://",
            # Nothing is prepared, since a pooler may give each transaction another session.
            creator=lambda: _Impatient.connect(prepare_threshold=None, **options),
            poolclass=NullPool,
            hide_parameters=True,
            use_native_hstore=False,
            isolation_level="READ COMMITTED",  # a replica must see the schema that it waited for
        )

    def exists(self) -> bool:
        return True

    def inserting(self, store: Callable[[], bool]) -> bool:
        """The database is its administrator's to make and to repair."""
        return store()

    def begin_writing(self, connection: Connection, *, migrating: bool) -> None:
        connection.exec_driver_sql(_WRITING)
        if migrating:
            connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    def blames_row(self, error: BaseException | None) -> bool:
        # Bad data, a broken constraint, or a value too long to index.
        state = getattr(error, "sqlstate", None) or ""
        return isinstance(error, psycopg.DataError) or state.startswith(("23", "54"))

    def kind_of(self, error: BaseException | None) -> type[KeepwarmError]:
        busy = psycopg.errors.DeadlockDetected, psycopg.errors.LockNotAvailable
        return LedgerBusy if isinstance(error, busy) else KeepwarmError
