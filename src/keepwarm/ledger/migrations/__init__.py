"""Steps from an empty database to today's schema. A released step never changes."""

from sqlalchemy import Connection

from keepwarm.ledger.migrations import steps, triggers
from keepwarm.ledger.schema import version

STEPS = (steps.v1_calls, steps.v2_projection, steps.v3_sites)
_LAST_BREAKING_STEP = 2  # the later ones only add, and each records itself as the revision


def upgrade(connection: Connection, current: int) -> None:
    """Run inside a transaction that keeps other writers out."""
    for step in STEPS[current:]:
        step(connection)
    triggers.install(connection)
    connection.execute(version.delete())
    connection.execute(version.insert().values(version=min(len(STEPS), _LAST_BREAKING_STEP)))
