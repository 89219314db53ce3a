"""What a dashboard asks of the ledger, beside the report's totals and the ranked misses."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import func, select

from keepwarm.storage.ledger import Ledger
from keepwarm.storage.rows import storable
from keepwarm.storage.schema import calls, to_dollars
from keepwarm.storage.totals import Selection, Summary, summarize

_AMOUNTS = ("cost", "uncached_cost", "miss_cost")


class Call(Struct, frozen=True, kw_only=True):
    """One ledger row. Tokens are None when unreported, and dollars when unpriced."""

    id: str
    at: float
    kind: str  # "call", or else upkeep, such as "ping"
    model: str | None
    conversation: str | None
    simulated: bool
    status: int | None
    seconds: float | None
    uncached: int | None
    cache_read: int | None
    cache_write: int | None
    output: int | None
    cost: Decimal | None
    uncached_cost: Decimal | None
    miss_cause: str | None
    miss_path: str | None
    miss_tokens: int | None
    miss_cost: Decimal | None  # the dollars that the miss lost
    miss_fix: str | None


_PLAIN = [name for name in Call.__struct_fields__ if name not in _AMOUNTS]


def over_time(
    ledgers: Iterable[Path], selection: Selection, step: Literal["hour", "day"]
) -> Summary:
    """Groups are in order, named "2026-12-31T09:00Z" or "2026-12-31". Empty ones are left out."""
    return summarize(ledgers, selection, by=step)


def session_calls(ledgers: Iterable[Path], session: str, limit: int) -> list[Call]:
    """The session's latest rows, earliest first."""
    amounts = [calls.c[f"{name}_{part}"] for name in _AMOUNTS for part in ("micro", "femto")]
    query = (
        select(*(calls.c[name] for name in _PLAIN), *amounts)
        .where(calls.c.session == storable(session))
        .order_by(calls.c.at.desc(), calls.c.id.desc())
        .limit(limit)
    )
    found = [_call(row) for ledger in ledgers for row in Ledger.at(ledger).fetch(query)]
    return sorted(found, key=lambda call: (call.at, call.id))[-limit:]


def version(ledgers: Iterable[Path]) -> str:
    """Text that changes whenever rows are added."""
    query = select(func.count()).select_from(calls)
    return ".".join(str(row[0]) for ledger in ledgers for row in Ledger.at(ledger).fetch(query))


def _call(row: Sequence[Any]) -> Call:
    fields, parts = dict(zip(_PLAIN, row, strict=False)), row[len(_PLAIN) :]
    for name, micro, femto in zip(_AMOUNTS, parts[::2], parts[1::2], strict=True):
        fields[name] = None if micro is None else to_dollars(micro, femto)
    return Call(**fields)
