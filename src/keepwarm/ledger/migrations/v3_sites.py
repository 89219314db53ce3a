"""Adds the call site, its framework, and what each step of the ladder would have saved.

Older calls have none of them, and nor do those that release 0.2.0 goes on writing.
"""

from alembic.operations import Operations
from sqlalchemy import Column, Integer, Text, text

from keepwarm.ledger.migrations import triggers, v2_projection


def upgrade(op: Operations) -> None:
    # In the order that a writer locks them.
    for table in "keepwarm_calls", "keepwarm_sums", "keepwarm_writes":
        op.add_column(table, Column("site", Text))
    op.add_column("keepwarm_calls", Column("framework", Text))
    triggers.install(op, ("model", "tenant", "label", "site"), v2_projection.SUMMED)
    op.add_column("keepwarm_calls", Column("step_savings", Text))
    only = text("step_savings IS NOT NULL")
    op.create_index(
        "keepwarm_calls_by_step", "keepwarm_calls", ["at"], sqlite_where=only, postgresql_where=only
    )
    revision = op.create_table("keepwarm_revision", Column("revision", Integer, nullable=False))
    op.bulk_insert(revision, [{"revision": 3}])
