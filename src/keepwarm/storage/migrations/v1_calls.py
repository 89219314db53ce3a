"""The first schema. It is spelled out, so that it stays as it is when schema.py moves on."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

_NAMES = (
    *("kind", "provider", "profile", "dialect", "model", "served_model", "served_by"),
    *("service_tier", "account", "conversation", "session", "tenant"),
)
_SUMMED = (
    *("uncached", "cache_read", "cache_write", "output"),
    *("cost_micro", "cost_femto", "uncached_cost_micro", "uncached_cost_femto"),
    *("baseline_cost_micro", "baseline_cost_femto", "output_cost_micro", "output_cost_femto"),
)
_COUNTS = ("estimated_input", "estimated_read", "shared_tokens", *_SUMMED)


def upgrade(op: Operations) -> None:
    op.create_table("keepwarm_version", Column("version", Integer, nullable=False))
    table = op.create_table(
        "keepwarm_calls",
        Column("id", Text, primary_key=True),
        Column("at", Double, nullable=False),
        Column("day", Integer, nullable=False),
        Column("traits", Integer, nullable=False),
        *(Column(name, Text) for name in _NAMES),
        Column("status", Integer),
        Column("streamed", Boolean),
        Column("partial", Boolean),
        Column("simulated", Boolean),
        Column("seconds", Double),
        *(Column(name, BigInteger) for name in _COUNTS),
        *(Column(name, Text) for name in ("flags", "markers", "raw_usage", "cache_write_by_ttl")),
    ).name
    covered = ["traits", "at", *_SUMMED]
    op.create_index("keepwarm_calls_by_day", table, ["day", "model", "tenant", *covered])
    op.create_index("keepwarm_calls_by_session", table, ["session", *covered])
