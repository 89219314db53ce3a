"""The ledger's tables, in types that SQLite and PostgreSQL share. Indexes are in migrations/."""

from decimal import Decimal
from enum import IntFlag, auto
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, MetaData, Table, Text

from keepwarm.accounting.budgets import DAY
from keepwarm.accounting.record import Flag
from keepwarm.ledger.rows import MISS_TEXT, MONEY, NOTED, TOKENS, Row, to_json

VERSION = 3
HOUR = 3600

# An amount is whole microdollars, and a remainder in femtodollars (1e-15). One column fine enough
# for a cached token's price would overflow in a large sum.
FEMTO_PER_MICRO = 10**9
MONEY_PARTS = ("micro", "femto")
SUMMED = (*TOKENS, *(f"{name}_{part}" for name in MONEY for part in MONEY_PARTS))
_AMOUNTS = [(name, f"{name}_micro", f"{name}_femto") for name in (*MONEY, "miss_cost")]
SUM_KEYS = ("session", "hour", "day", "model", "tenant", "label", "site", "traits")
_MAX_SECONDS = 6e10
_JSON = (
    *("flags", "markers", "raw_usage", "cache_write_by_ttl", "own_markers", "miss_spans"),
    "step_savings",
)
PROBLEM = ("miss_cause", "miss_place", "miss_kind", "model", "simulated")
_LOST = ("miss_tokens", "miss_cost_micro", "miss_cost_femto")


class Trait(IntFlag):
    """What a report needs to tell rows apart, in one column that is cheap to group by.

    The values are stored, so add new ones at the end.
    """

    SIMULATED = auto()
    UPKEEP = auto()  # a ping or a warming request
    FAILED = auto()
    PARTIAL = auto()
    CLAMPED = auto()
    CACHE_UNREPORTED = auto()
    NO_USAGE = auto()
    NO_COST = auto()
    NO_UNCACHED_COST = auto()
    NO_BASELINE_COST = auto()
    NO_OUTPUT_COST = auto()
    # These say what a row has, so that one from before schema 2 rightly has none of them.
    SHADOW = auto()
    PROJECTED = auto()
    CHECKED = auto()  # the model expected some caching, so the provider's usage tested it
    FLOOR = auto()
    BACKGROUND = auto()
    PENDING = auto()
    UNMETERED = auto()
    IMPORTED = auto()  # the migration gives it to older rows
    STOOD_DOWN_UNREAD = auto()
    STOOD_DOWN_LOSSES = auto()
    STOOD_DOWN_RISK = auto()
    BATCH = auto()  # rows from before schema 3 lack it


_BITS = {name: trait.value for name, trait in Trait.__members__.items()}
# A trait that has the name of a flag is held by the rows with that flag.
_FLAGGED = {flag: _BITS[flag.name] for flag in Flag if flag.name in _BITS}


metadata = MetaData()
# A release refuses a ledger whose version is above its own. So a step that only adds, and leaves
# the ledger fit for the release before, raises the revision instead.
version = Table("keepwarm_version", metadata, Column("version", Integer, nullable=False))
revision = Table("keepwarm_revision", metadata, Column("revision", Integer, nullable=False))
calls = Table(
    "keepwarm_calls",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("day", Integer, nullable=False),  # UTC days since 1970
    Column("hour", Integer, nullable=False),
    Column("traits", Integer, nullable=False),
    *(Column(name, Text) for name in ("kind", "provider", "profile", "dialect", "model")),
    *(Column(name, Text) for name in ("served_model", "served_by", "service_tier", "account")),
    *(Column(name, Text) for name in ("conversation", "session", "tenant", "label")),
    *(Column(name, Text) for name in ("site", "framework")),
    Column("status", Integer),
    *(Column(name, Boolean) for name in ("streamed", "partial", "simulated")),
    Column("seconds", Double),
    *(Column(name, BigInteger) for name in ("estimated_input", "estimated_read", "shared_tokens")),
    *(Column(name, BigInteger) for name in SUMMED),
    *(Column(name, Text) for name in _JSON),
    *(Column(name, Text) for name in MISS_TEXT),
    *(Column(name, BigInteger) for name in ("miss_offset", *_LOST, *NOTED)),
    Column("miss_gap", Double),
)
# The calls, added up by SUM_KEYS, with 0 for NULL. Triggers keep it: see migrations/triggers.py.
# A key can have several rows, so readers always add them up.
sums = Table(
    "keepwarm_sums",
    metadata,
    Column("session", Text, nullable=False),
    *(Column(name, Integer, nullable=False) for name in ("hour", "day")),
    *(Column(name, Text) for name in ("model", "tenant", "label", "site")),
    Column("traits", Integer, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("size", *SUMMED)),
)
# Both are in the order of the entries' names, so that one pass finds the writes with no read.
writes = Table(
    "keepwarm_writes",
    metadata,
    Column("entry", Text, primary_key=True),
    Column("call", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    *(Column(name, Text) for name in ("model", "session", "tenant", "label", "site")),
    Column("simulated", Boolean),
    Column("tokens", BigInteger, nullable=False),
    Column("premium_nano", BigInteger),  # its share of the call's premium, by estimated tokens
    sqlite_with_rowid=False,
)
reads = Table(
    "keepwarm_reads",
    metadata,
    Column("entry", Text, primary_key=True),
    Column("at", Double, nullable=False),  # the latest
    sqlite_with_rowid=False,
)


def to_columns(row: Row) -> dict[str, Any]:
    if not abs(row["at"]) < _MAX_SECONDS:
        raise ValueError("the time has no date")
    columns = row.copy()
    columns.update(day=int(row["at"] // DAY), hour=int(row["at"] // HOUR), traits=_traits(row))
    for name in _JSON:
        if row[name] is not None:
            columns[name] = to_json(row[name])
    del columns["wrote"], columns["reused"], columns["write_premium"]  # see `Touched`
    for name, micro, femto in _AMOUNTS:
        amount = columns.pop(name)
        parts = (None, None) if amount is None else divmod(round(amount * 10**15), FEMTO_PER_MICRO)
        columns[micro], columns[femto] = parts
    return columns


def to_dollars(micro: int, femto: int) -> Decimal:
    """Built from digits, so that the program's decimal precision cannot round it."""
    amount = micro * FEMTO_PER_MICRO + femto
    digits = f"{abs(amount):016}"
    return Decimal(f"{'-' * (amount < 0)}{digits[:-15]}.{digits[-15:].rstrip('0')}")


def _traits(row: Row) -> int:
    """In plain integers, since arithmetic on flags is slow."""
    held = {
        "SIMULATED": row["simulated"],
        "UPKEEP": row["kind"] != "call",
        "FAILED": row["status"] is None or row["status"] >= 400,
        "PARTIAL": row["partial"],
        "NO_USAGE": row["uncached"] is None,
        "NO_COST": row["cost"] is None,
        "NO_UNCACHED_COST": row["uncached_cost"] is None,
        "NO_BASELINE_COST": row["baseline_cost"] is None,
        "NO_OUTPUT_COST": row["output_cost"] is None,
        "PROJECTED": row["projected_cost"] is not None,
        "CHECKED": row["checked_caching"],
    }
    traits = 0
    for flag in row["flags"]:
        traits |= _FLAGGED.get(flag, 0)
    return traits + sum([_BITS[name] for name, holds in held.items() if holds])
