"""Adds the label, the projection with its check, the caller's own markers, and a miss's spans.

Older calls have NULL in each new column, which is 0 in the sums. Only imported ones are rewritten,
to gain the trait by which a report knows that their dollars may never have been paid.
"""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Column, Text

from keepwarm.ledger.migrations import triggers, v1_calls

_AMOUNTS = (
    *("projected_cost_micro", "projected_cost_femto", "model_error_micro", "model_error_femto"),
    *("checked_caching_micro", "checked_caching_femto"),
)
SUMMED = (*v1_calls.SUMMED, *_AMOUNTS)
_IMPORTED = 1 << 18


def upgrade(op: Operations) -> None:
    # In the order that a writer locks them.
    for table in "keepwarm_calls", "keepwarm_sums", "keepwarm_writes":
        op.add_column(table, Column("label", Text))
    op.add_column("keepwarm_calls", Column("own_markers", Text))
    op.add_column("keepwarm_calls", Column("miss_spans", Text))
    for name in _AMOUNTS:
        op.add_column("keepwarm_calls", Column(name, BigInteger))
        op.add_column("keepwarm_sums", Column(name, BigInteger, nullable=False, server_default="0"))
    triggers.install(op, ("model", "tenant", "label"), SUMMED)
    op.execute(
        f"UPDATE keepwarm_calls SET traits = traits | {_IMPORTED} WHERE flags LIKE '%\"imported\"%'"
    )
