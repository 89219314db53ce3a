"""Steps from an empty database to today's schema. A released step never changes.

Each is handed Alembic's operations. The global `alembic.op` is left alone, since the program
that keepwarm runs in may be using it.
"""

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection

from keepwarm.ledger.migrations import v1_calls, v2_projection, v3_sites
from keepwarm.ledger.schema import version

STEPS = (v1_calls.upgrade, v2_projection.upgrade, v3_sites.upgrade)
_LAST_BREAKING_STEP = 2  # the later ones only add, and each records itself as the revision


def upgrade(connection: Connection, current: int) -> None:
    """Run inside a transaction that keeps other writers out."""
    operations = Operations(MigrationContext.configure(connection))
    for step in STEPS[current:]:
        step(operations)
    connection.execute(version.delete())
    connection.execute(version.insert().values(version=min(len(STEPS), _LAST_BREAKING_STEP)))
