"""Each step is spelled out, so that it stays as it is when schema.py moves on."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Connection, Double, Integer, Text, text
from sqlalchemy.schema import CreateTable, MetaData, Table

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
_IMPORTED = 1 << 18


def v1_calls(db: Connection) -> None:
    _create(db, "version", Column("version", Integer, nullable=False))
    _create(
        db,
        "calls",
        Column("id", Text, primary_key=True),
        Column("at", Double, nullable=False),
        *(Column(name, Integer, nullable=False) for name in ("day", "hour", "traits")),
        *(Column(name, Text) for name in _NAMES),
        Column("status", Integer),
        *(Column(name, Boolean) for name in ("streamed", "partial", "simulated")),
        Column("seconds", Double),
        *(Column(name, BigInteger) for name in _COUNTS),
        *(Column(name, Text) for name in ("flags", "markers", "raw_usage", "cache_write_by_ttl")),
        *(Column(name, Text) for name in _MISS),
        *(Column(name, BigInteger) for name in ("miss_offset", *_LOST, *_NOTED)),
        Column("miss_gap", Double),
    )
    problem = ["miss_cause", "miss_place", "miss_kind", "model", "simulated"]
    ping = ["hour", "day", "model", "tenant", "traits", "cost_micro", "cost_femto"]
    _index(db, "calls", "time", ["at"])
    _index(db, "calls", "session", ["session", "at"])
    _index(db, "calls", "turn", ["conversation", "at"], "kind = 'call'")
    _index(db, "calls", "ping", ["at", "conversation", *ping], "kind = 'ping'")
    _index(db, "calls", "miss", [*problem, "at", "tenant", *_LOST], "miss_cause IS NOT NULL")
    for name in _NOTED:
        _index(
            db, "calls", name, ["at", "model", "simulated", "tenant", name], f"{name} IS NOT NULL"
        )
    _create(
        db,
        "sums",
        Column("session", Text, nullable=False),
        *(Column(name, Integer, nullable=False) for name in ("hour", "day")),
        *(Column(name, Text) for name in ("model", "tenant")),
        Column("traits", Integer, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in ("size", *_SUMMED)),
    )
    _index(db, "sums", "session", ["session", "hour", "traits"])
    _create(
        db,
        "writes",
        *(Column(name, Text, primary_key=True) for name in ("entry", "call")),
        *(Column(name, Double, nullable=False) for name in ("at", "expires_at")),
        *(Column(name, Text) for name in ("model", "session", "tenant")),
        Column("simulated", Boolean),
        Column("tokens", BigInteger, nullable=False),
        Column("premium_nano", BigInteger),
        rowid=False,
    )
    entry = Column("entry", Text, primary_key=True)
    _create(db, "reads", entry, Column("at", Double, nullable=False), rowid=False)


def v2_projection(db: Connection) -> None:
    """Adds the label, the projection with its check, the caller's own markers, and a miss's spans.

    Older calls have NULL in each new column, which is 0 in the sums. Only imported ones are
    rewritten, to gain the trait that tells a report that their dollars may never have been paid.
    """
    for table in "calls", "sums", "writes":  # in the order that a writer locks them
        _add(db, table, "label TEXT")
    _add(db, "calls", "own_markers TEXT", "miss_spans TEXT")
    for amount in "projected_cost", "model_error", "checked_caching":
        for name in f"{amount}_micro", f"{amount}_femto":
            _add(db, "calls", f"{name} BIGINT")
            _add(db, "sums", f"{name} BIGINT DEFAULT '0' NOT NULL")
    imported = """flags LIKE '%"imported"%'"""
    db.execute(text(f"UPDATE keepwarm_calls SET traits = traits | {_IMPORTED} WHERE {imported}"))


def v3_sites(db: Connection) -> None:
    """Adds the call site, its framework, and what each step of the ladder would have saved.

    Older calls have none of them, and nor do those that release 0.2.0 goes on writing.
    """
    for table in "calls", "sums", "writes":  # in the order that a writer locks them
        _add(db, table, "site TEXT")
    _add(db, "calls", "framework TEXT", "step_savings TEXT")
    _index(db, "calls", "step", ["at"], "step_savings IS NOT NULL")
    _create(db, "revision", Column("revision", Integer, nullable=False))
    db.exec_driver_sql("INSERT INTO keepwarm_revision VALUES (3)")


def _create(db: Connection, table: str, *columns: Column[Any], rowid: bool = True) -> None:
    new = Table(f"keepwarm_{table}", MetaData(), *columns, sqlite_with_rowid=rowid)
    db.execute(CreateTable(new))


def _add(db: Connection, table: str, *columns: str) -> None:
    for column in columns:
        db.exec_driver_sql(f"ALTER TABLE keepwarm_{table} ADD COLUMN {column}")


def _index(db: Connection, table: str, by: str, columns: Sequence[str], only: str = "") -> None:
    index = f"keepwarm_{table}_by_{by} ON keepwarm_{table} ({', '.join(columns)})"
    db.exec_driver_sql(f"CREATE INDEX {index} WHERE {only}" if only else f"CREATE INDEX {index}")
