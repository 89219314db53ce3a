"""Adds the call site, and the framework that the call went through. Older calls have neither."""

from alembic.operations import Operations
from sqlalchemy import Column, Text

from keepwarm.ledger.migrations import triggers, v2_projection


def upgrade(op: Operations) -> None:
    # In the order that a writer locks them.
    for table in "keepwarm_calls", "keepwarm_sums", "keepwarm_writes":
        op.add_column(table, Column("site", Text))
    op.add_column("keepwarm_calls", Column("framework", Text))
    triggers.install(op, ("model", "tenant", "label", "site"), v2_projection.SUMMED)
