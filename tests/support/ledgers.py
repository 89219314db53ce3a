"""New SQLite ledgers in one step. Hundreds of tests need one, and the migrations take 60 ms."""

from functools import cache

from sqlalchemy import create_engine

from keepwarm.ledger.migrations import upgrade


def upgrade_quickly(connection, current):
    """A stand-in for `migrations.upgrade`, which gives a new ledger a copy of that one's result."""
    if current or connection.dialect.name != "sqlite":
        upgrade(connection, current)
    else:
        for statement in _migrated():
            connection.exec_driver_sql(statement)


@cache
def _migrated():
    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        upgrade(connection, 0)
        _begin, *statements, _commit = connection.connection.driver_connection.iterdump()
    engine.dispose()
    return statements
