"""Sums over the ledger. SQL adds up each group's rows by their traits; the rest is done here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import BigInteger, ColumnElement, Executable, cast, func, select

from keepwarm.accounting.budgets import DAY
from keepwarm.storage.ledger import Ledger
from keepwarm.storage.pings import after_last_turn
from keepwarm.storage.rows import storable
from keepwarm.storage.schema import SUMMED, Trait, calls, to_dollars

By = Literal["hour", "day", "model", "tenant", "session"]
HOUR = 3600
_STEPS = {"hour": (HOUR, "%Y-%m-%dT%H:00Z"), "day": (DAY, "%Y-%m-%d")}
# For one combination of traits: the traits, the number of rows, then SUMMED, with 0 for NULL.
_Part = Sequence[int]
_COST, _UNCACHED_COST, _BASELINE_COST, _OUTPUT_COST = (
    2 + SUMMED.index(f"{name}_micro")
    for name in ("cost", "uncached_cost", "baseline_cost", "output_cost")
)
# Plain integers, since arithmetic on flags is slow and a report can have 100,000 groups.
_SIMULATED, _UPKEEP, _FAILED = Trait.SIMULATED.value, Trait.UPKEEP.value, Trait.FAILED.value
_NO_USAGE, _NO_COST = Trait.NO_USAGE.value, Trait.NO_COST.value
_NO_UNCACHED, _NO_BASELINE = Trait.NO_UNCACHED_COST.value, Trait.NO_BASELINE_COST.value
_NO_OUTPUT, _CACHE_UNREPORTED = Trait.NO_OUTPUT_COST.value, Trait.CACHE_UNREPORTED.value
_PARTIAL, _CLAMPED = Trait.PARTIAL.value, Trait.CLAMPED.value
_WASTED = 1 << len(Trait)  # never stored: it marks a part that repeats some of the pings


class Selection(Struct, frozen=True, kw_only=True):
    since: float | None = None
    until: float | None = None  # up to this moment, but without it
    session: str | None = None
    model: str | None = None
    tenant: str | None = None


class Totals(Struct, frozen=True, kw_only=True):
    """Each amount of dollars covers the rows that have it, and is None when none has."""

    calls: int
    simulated: bool
    uncached: int
    cache_read: int
    cache_write: int
    output: int
    total_input: int
    hit_rate: float | None  # over the calls whose provider reported its cache
    cost: Decimal | None
    input_cost: Decimal | None
    output_cost: Decimal | None
    uncached_cost: Decimal | None
    uncached_input_cost: Decimal | None
    saved: Decimal | None  # by caching, whoever asked for it
    added_by_keepwarm: Decimal | None  # an estimate, and a part of `saved`
    pings: int  # keep-alive and warming requests: not calls, but their tokens and cost count
    ping_cost: Decimal | None
    wasted_pings: int  # those of `pings` that came after their conversation's last turn
    wasted_ping_cost: Decimal | None
    unpriced: int
    uncompared: int  # the provider stated the cost, but the cost with no caching is unknown
    unreported: int
    cache_unreported: int
    partial: int
    clamped: int
    failed: int


class Summary(Struct, frozen=True, kw_only=True):
    """Real calls, with any simulated ones apart; or simulated calls, if there are no others."""

    totals: Totals
    groups: list[tuple[str | None, Totals]]  # days in order; anything else, dearest first
    group_count: int  # before any limit
    simulation: "Summary | None" = None


def summarize(
    ledgers: Iterable[Path], selection: Selection, *, by: By, limit: int | None = None
) -> Summary:
    """`limit` keeps the latest days or the dearest groups. The totals always cover all."""
    real: dict[Any, list[_Part]] = defaultdict(list)
    simulated: dict[Any, list[_Part]] = defaultdict(list)
    for path in ledgers:
        ledger = Ledger.at(path)
        rows: list[Sequence[Any]] = list(ledger.fetch(_query(selection, by)))
        if any(row[1] & _UPKEEP for row in rows):  # no index serves this, so ask only if need be
            wasted = ledger.fetch(_query(selection, by, after_last_turn()))
            rows += ((name, traits | _WASTED, *sums) for name, traits, *sums in wasted)
        for row in rows:
            (simulated if row[1] & _SIMULATED else real)[row[0]].append(row[1:])
    apart = _summary(simulated, by, limit, None) if real and simulated else None
    return _summary(real or simulated, by, limit, apart)


def _query(selection: Selection, by: By, *only: ColumnElement[bool]) -> Executable:
    names = {name: getattr(selection, name) for name in ("session", "model", "tenant")}
    wanted = [calls.c[name] == storable(text) for name, text in names.items() if text is not None]
    wanted += only
    if selection.since is not None:
        wanted.append(calls.c.at >= selection.since)
        if by != "session":  # the index by session has no day
            wanted.append(calls.c.day >= int(selection.since // DAY))
    if selection.until is not None:
        wanted.append(calls.c.at < selection.until)
    # First group as an index is ordered, which needs no sort, and leaves few rows to group again.
    indexed = ("session",) if by == "session" else ("day", "model", "tenant")
    keys = [calls.c[name] for name in (*indexed, "traits")]
    if by == "hour":
        keys.append(func.floor(calls.c.at / HOUR).label("hour"))
    sums = [func.coalesce(func.sum(calls.c[name]), 0).label(name) for name in SUMMED]
    fine = select(*keys, func.count().label("size"), *sums).where(*wanted).group_by(*keys)
    if by == "session":
        return fine
    parts = fine.subquery().c
    totals = [cast(func.sum(parts[name]), BigInteger) for name in ("size", *SUMMED)]
    return select(parts[by], parts.traits, *totals).group_by(parts[by], parts.traits)


def _summary(
    groups: dict[Any, list[_Part]], by: By, limit: int | None, simulation: Summary | None
) -> Summary:
    if by in _STEPS:
        seconds, form = _STEPS[by]
        shown = [
            (f"{datetime(1970, 1, 1) + timedelta(seconds=step * seconds):{form}}", groups[step])
            for step in sorted(groups)[-limit if limit else 0 :]
        ]
    else:
        shown = sorted(groups.items(), key=_dearest_first)[:limit]
    alike = defaultdict(list)
    for parts in groups.values():
        for part in parts:
            alike[part[0]].append(part[1:])
    whole = [(traits, *map(sum, zip(*rest, strict=True))) for traits, rest in alike.items()]
    return Summary(
        totals=_totals(whole),
        groups=[(name, _totals(parts)) for name, parts in shown],
        group_count=len(groups),
        simulation=simulation,
    )


def _dearest_first(group: tuple[str | None, list[_Part]]) -> tuple[int, str]:
    return -sum(part[_COST] for part in group[1] if not part[0] & _WASTED), group[0] or ""


def _totals(parts: Sequence[_Part]) -> Totals:
    wasted = [part for part in parts if part[0] & _WASTED]
    parts = [part for part in parts if not part[0] & _WASTED]

    def having(traits: int = 0, but: int = 0) -> list[_Part]:
        return [part for part in parts if part[0] & (traits | but) == traits]

    def count(traits: int = 0, but: int = 0) -> int:
        return sum(part[1] for part in having(traits, but))

    def dollars(among: list[_Part], at: int, less: int | None = None) -> Decimal | None:
        if not among:
            return None
        micro = femto = 0
        for part in among:
            micro += part[at] - (part[less] if less else 0)
            femto += part[at + 1] - (part[less + 1] if less else 0)
        return to_dollars(micro, femto)

    def tokens(among: Sequence[_Part]) -> list[int]:
        return [sum(part[at] for part in among) for at in range(2, 6)]

    uncached, read, written, output = tokens(parts)
    rated = tokens(having(but=_UPKEEP | _CACHE_UNREPORTED))[:3]
    compared, split = having(but=_NO_COST | _NO_UNCACHED), having(but=_NO_COST | _NO_OUTPUT)
    return Totals(
        calls=count(but=_UPKEEP),
        simulated=bool(having(_SIMULATED)),
        uncached=uncached,
        cache_read=read,
        cache_write=written,
        output=output,
        total_input=uncached + read + written,
        hit_rate=rated[1] / sum(rated) if any(rated) else None,
        cost=dollars(having(but=_NO_COST), _COST),
        input_cost=dollars(split, _COST, less=_OUTPUT_COST),
        output_cost=dollars(split, _OUTPUT_COST),
        uncached_cost=dollars(compared, _UNCACHED_COST),
        uncached_input_cost=dollars(
            having(but=_UPKEEP | _NO_UNCACHED | _NO_OUTPUT), _UNCACHED_COST, less=_OUTPUT_COST
        ),
        saved=dollars(compared, _UNCACHED_COST, less=_COST),
        added_by_keepwarm=dollars(having(but=_NO_COST | _NO_BASELINE), _BASELINE_COST, less=_COST),
        pings=count(_UPKEEP),
        ping_cost=dollars(having(_UPKEEP, but=_NO_COST), _COST),
        wasted_pings=sum(part[1] for part in wasted),
        wasted_ping_cost=dollars([part for part in wasted if not part[0] & _NO_COST], _COST),
        unpriced=count(_NO_COST, but=_NO_USAGE),
        uncompared=count(_NO_UNCACHED, but=_NO_COST),
        unreported=count(_NO_USAGE, but=_FAILED),
        cache_unreported=count(_CACHE_UNREPORTED),
        partial=count(_PARTIAL),
        clamped=count(_CLAMPED),
        failed=count(_FAILED),
    )
