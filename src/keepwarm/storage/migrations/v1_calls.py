"""The first schema. It is spelled out, so that it stays as it is when schema.py moves on."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text, text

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
_MISS = ("miss_cause", "miss_place", "miss_path", "miss_kind", "miss_fix", "miss_against")
_LOST = ("miss_tokens", "miss_cost_micro", "miss_cost_femto")
_NOTED = ("uncacheable_tokens", "shortened_tokens")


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
        *(Column(name, Text) for name in _MISS),
        *(Column(name, BigInteger) for name in ("miss_offset", *_LOST, *_NOTED)),
        Column("miss_gap", Double),
    ).name
    covered = ["traits", "at", *_SUMMED]
    op.create_index("keepwarm_calls_by_day", table, ["day", "model", "tenant", *covered])
    op.create_index("keepwarm_calls_by_session", table, ["session", *covered])
    filters = ["model", "simulated", "at", "tenant"]
    for name, column, columns in (
        ("miss", "miss_cause", ["miss_cause", "miss_place", "miss_kind", *filters, *_LOST]),
        *((name, name, [*filters, name]) for name in _NOTED),
    ):
        where = text(f"{column} IS NOT NULL")
        op.create_index(
            f"keepwarm_calls_by_{name}", table, columns, sqlite_where=where, postgresql_where=where
        )
    op.create_table(
        "keepwarm_writes",
        Column("entry", Text, primary_key=True),
        Column("call", Text, primary_key=True),
        Column("at", Double, nullable=False),
        Column("expires_at", Double, nullable=False),
        *(Column(name, Text) for name in ("model", "session", "tenant")),
        Column("simulated", Boolean),
        Column("tokens", BigInteger, nullable=False),
        Column("premium_nano", BigInteger),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "keepwarm_reads",
        Column("entry", Text, primary_key=True),
        Column("at", Double, nullable=False),
        sqlite_with_rowid=False,
    )
