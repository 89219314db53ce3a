"""Totals over the ledger. SQL sums the rows that have the same traits, and Python does the rest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import BigInteger, ColumnElement, Executable, cast, func, literal_column, select

from keepwarm.accounting.budgets import DAY
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.rows import MONEY
from keepwarm.ledger.schema import FEMTO_PER_MICRO, HOUR, SUMMED, Trait, calls, to_dollars
from keepwarm.ledger.selection import Selection as Selection
from keepwarm.ledger.selection import hourly, within
from keepwarm.ledger.verdict import Evidence, Verdict, judge

By = Literal["hour", "day", "model", "tenant", "session", "label", "site"]
_STEPS = {"hour": (HOUR, "%Y-%m-%dT%H:00Z"), "day": (DAY, "%Y-%m-%d")}
# For one model and combination of traits: the traits, the number of rows, SUMMED with 0 for NULL,
# and the model.
_Part = Sequence[Any]
_MODEL = 2 + len(SUMMED)
_COST, _UNCACHED_COST, _BASELINE_COST, _OUTPUT_COST, _PROJECTED_COST, _ERROR, _CHECKED_CACHING = (
    2 + SUMMED.index(f"{name}_micro") for name in MONEY
)
# Plain integers, since arithmetic on flags is slow and a report can have 100,000 groups.
_SIMULATED, _UPKEEP, _FAILED = Trait.SIMULATED.value, Trait.UPKEEP.value, Trait.FAILED.value
_NO_USAGE, _NO_COST = Trait.NO_USAGE.value, Trait.NO_COST.value
_NO_UNCACHED, _NO_BASELINE = Trait.NO_UNCACHED_COST.value, Trait.NO_BASELINE_COST.value
_NO_OUTPUT, _CACHE_UNREPORTED = Trait.NO_OUTPUT_COST.value, Trait.CACHE_UNREPORTED.value
_PARTIAL, _CLAMPED = Trait.PARTIAL.value, Trait.CLAMPED.value
_SHADOW, _PROJECTED, _CHECKED = Trait.SHADOW.value, Trait.PROJECTED.value, Trait.CHECKED.value
_UNMETERED, _PENDING = Trait.UNMETERED.value, Trait.PENDING.value
_WASTED = 1 << len(Trait)  # never stored: it marks a part that repeats some of the pings
_FEW = 500  # sessions that one query can name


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
    baseline_cost: Decimal | None  # without keepwarm: `cost` and `added_by_keepwarm` together
    # These cover the rows that have a projection, and are None when none has.
    projected_cost: Decimal | None = None  # with keepwarm fully on
    projected_saving: Decimal | None = None  # of fully on, against off
    untested_saving: Decimal | None = None  # its part on models whose cache no call has tested
    model_error: Decimal | None = None
    verdict: Verdict | None = None
    checked_calls: int = 0
    priced_calls: int
    shadowed: int
    unprojected: int  # of `priced_calls`
    pings: int  # keep-alive and warming requests: not calls, but their tokens and cost count
    ping_cost: Decimal | None
    wasted_pings: int  # those of `pings` that came after their conversation's last turn
    wasted_ping_cost: Decimal | None
    unpriced: int
    uncompared: int  # the provider stated the cost, but the cost with no caching is unknown
    unreported: int
    unmetered: int = 0  # calls to an endpoint whose usage keepwarm cannot read
    pending: int = 0  # background calls whose usage no request has read
    cache_unreported: int
    partial: int
    clamped: int
    floor: int = 0  # a fee or a higher rate has no price, so `cost` has only a part
    failed: int
    imported: int = 0  # from an agent's log, so a subscription may have covered them
    stood_down_unread: int = 0  # calls that went as they came, for each reason in `StandDown`
    stood_down_losses: int = 0
    stood_down_risk: int = 0


class Summary(Struct, frozen=True, kw_only=True):
    """Real calls, with any simulated ones apart; or simulated calls, if there are no others."""

    totals: Totals
    groups: list[tuple[str | None, Totals]]  # days in order; anything else, dearest first
    group_count: int  # before any limit
    parts: list[_Part]  # that `totals` adds up
    simulation: "Summary | None" = None


def summarize(
    ledgers: Iterable[Database], selection: Selection, *, by: By, limit: int | None = None
) -> Summary:
    """`limit` keeps the latest days or the dearest groups. The totals always cover all.

    Hours and days are named "2026-12-31T09:00Z" and "2026-12-31". Empty ones are left out.
    """
    opened = [Ledger.at(ledger) for ledger in ledgers]
    ranked: dict[bool, list[str]] = {}
    if by == "session" and selection.session is None and limit and limit <= _FEW:
        ranked = ranked_names(opened, selection, by)
    # Of very many sessions, only those that are shown are read in full.
    named = [name for names in ranked.values() for name in names[:limit]]
    some = sum(map(len, ranked.values())) > len(named)
    few = replace(selection, among=(by, tuple(named))) if some else selection
    groups = _parts(opened, few, by)
    wholes = _parts(opened, selection, None) if some else groups
    summary = None
    for simulated in sorted(wholes, reverse=True) or [False]:
        shown = _shown(groups.get(simulated, {}), by, limit)
        count = len(ranked.get(simulated, ()) if some else groups.get(simulated, ()))
        whole = _merged(wholes.get(simulated, {}).values())
        summary = Summary(
            totals=_totals(whole),
            groups=[(name, _totals(parts)) for name, parts in shown],
            group_count=count,
            parts=whole,
            simulation=summary,
        )
    assert summary is not None
    return summary


def totals_having(
    ledger: Ledger, selection: Selection, held: int, lacked: int, summary: Summary | None
) -> Totals:
    """Of the rows with all of some traits and none of others. A `summary` of them saves a query."""
    mask = int(held | lacked)
    parts = summary.parts if summary else ledger.fetch(_sums(selection, None))
    return _totals([part for part in parts if part[0] & mask == held])


def totals_of_nothing() -> Totals:
    return _totals([])


def whole_sum(column: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.coalesce(func.sum(column), 0), BigInteger)  # PostgreSQL sums into decimals


def ranked_names(ledgers: list[Ledger], selection: Selection, by: By) -> dict[bool, list[str]]:
    """Dearest first, by whether they were simulated. Calls with no name have the empty one."""
    row = hourly(selection).c
    kind = row.traits.bitwise_and(_SIMULATED).label("kind")
    query = select(row[by], kind, whole_sum(row.cost_micro)).group_by(row[by], "kind")
    costs: dict[bool, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for ledger in ledgers:
        for name, simulated, micro in ledger.fetch(query):
            costs[bool(simulated)][name or ""] -= micro
    return {kind: sorted(sorted(cost), key=cost.__getitem__) for kind, cost in costs.items()}


def _parts(
    ledgers: list[Ledger], selection: Selection, by: By | None
) -> dict[bool, dict[Any, list[_Part]]]:
    """By whether they were simulated, then by group."""
    found: dict[bool, dict[Any, list[_Part]]] = defaultdict(lambda: defaultdict(list))
    for ledger in ledgers:
        rows: list[Sequence[Any]] = list(ledger.fetch(_sums(selection, by)))
        if any(row[0] & _UPKEEP for row in rows):
            for traits, size, micro, femto, *name in ledger.fetch(_wasted(selection, by)):
                part = [traits | _WASTED, size, *(0 for _ in SUMMED), None, *name]
                part[_COST : _COST + 2] = micro, femto
                rows.append(part)
        for row in rows:
            found[bool(row[0] & _SIMULATED)][by and row[-1]].append(row[: _MODEL + 1])
    return found


def _sums(selection: Selection, by: By | None) -> Executable:
    row = hourly(selection).c
    name = [row[by]] if by else []
    figures = (whole_sum(row[each]) for each in ("size", *SUMMED))
    query = select(row.traits, *figures, row.model, *name)
    return query.group_by(*name, row.traits, row.model).having(func.sum(row["size"]) != 0)


def _wasted(selection: Selection, by: By | None) -> Executable:
    row = calls.c
    name = [row[by]] if by else []
    cost = whole_sum(row.cost_micro), whole_sum(row.cost_femto)
    query = select(row.traits, func.count(), *cost, *name)
    return query.where(*within(calls, selection), *_after_last_turn()).group_by(*name, row.traits)


def _shown(
    groups: dict[Any, list[_Part]], by: By, limit: int | None
) -> list[tuple[str | None, list[_Part]]]:
    if by not in _STEPS:
        return sorted(groups.items(), key=_dearest_first)[:limit]
    seconds, form = _STEPS[by]
    return [
        (f"{datetime(1970, 1, 1) + timedelta(seconds=step * seconds):{form}}", groups[step])
        for step in sorted(groups)[-limit if limit else 0 :]
    ]


def _merged(groups: Iterable[list[_Part]]) -> list[_Part]:
    alike = defaultdict(list)
    for parts in groups:
        for part in parts:
            alike[part[0], part[_MODEL]].append(part[1:_MODEL])
    return [
        (traits, *map(sum, zip(*rest, strict=True)), model)
        for (traits, model), rest in alike.items()
    ]


def _dearest_first(group: tuple[str | None, list[_Part]]) -> tuple[int, str]:
    return -sum(part[_COST] for part in group[1] if not part[0] & _WASTED), group[0] or ""


def _femto(parts: Iterable[_Part], at: int) -> int:
    amount = 0
    for part in parts:
        amount += part[at] * FEMTO_PER_MICRO + part[at + 1]
    return amount


def _projection(parts: Sequence[_Part]) -> dict[str, Any]:
    """The fields of `Totals` that come from the rows with both a baseline and a projection."""
    if not parts:
        return {}
    by_model = defaultdict(list)
    for part in parts:
        by_model[part[_MODEL]].append(part)
    found = judge([_evidence(each) for each in by_model.values()])
    return {
        "projected_cost": to_dollars(0, _femto(parts, _PROJECTED_COST)),
        "projected_saving": to_dollars(0, found.saving),
        "untested_saving": to_dollars(0, found.untested_saving),
        "model_error": to_dollars(0, found.error),
        "verdict": found.verdict,
        "checked_calls": found.checked_calls,
    }


def _evidence(parts: Sequence[_Part]) -> Evidence:
    uncached, baseline, projected = (
        _femto(parts, at) for at in (_UNCACHED_COST, _BASELINE_COST, _PROJECTED_COST)
    )
    return Evidence(
        calls=sum(part[1] for part in parts if not part[0] & _UPKEEP),
        saving=baseline - projected,
        claimed_caching=max(abs(uncached - baseline), abs(uncached - projected)),
        checked_calls=sum(part[1] for part in parts if part[0] & _CHECKED),
        checked_caching=_femto(parts, _CHECKED_CACHING),
        error=_femto(parts, _ERROR),
    )


def _totals(parts: Sequence[_Part]) -> Totals:
    wasted = [part for part in parts if part[0] & _WASTED]
    parts = [part for part in parts if not part[0] & _WASTED]

    def having(traits: int = 0, but: int = 0) -> list[_Part]:
        return [part for part in parts if part[0] & (traits | but) == traits]

    def count(traits: int = 0, but: int = 0) -> int:
        rows = 0
        for part in parts:  # quicker than `sum` where there are two or three
            if part[0] & (traits | but) == traits:
                rows += part[1]
        return rows

    def dollars(among: list[_Part], at: int, less: int | None = None) -> Decimal | None:
        if not among:
            return None
        return to_dollars(0, _femto(among, at) - (_femto(among, less) if less else 0))

    def tokens(among: Sequence[_Part]) -> list[int]:
        return [sum(part[at] for part in among) for at in range(2, 6)]

    uncached, read, written, output = tokens(parts)
    rated = tokens(having(but=_UPKEEP | _CACHE_UNREPORTED))[:3]
    compared, split = having(but=_NO_COST | _NO_UNCACHED), having(but=_NO_COST | _NO_OUTPUT)
    priced, estimated = having(but=_NO_COST), having(but=_NO_COST | _NO_BASELINE)
    # A call whose baseline is unknown counts as one that keepwarm did not change.
    baseline = _femto(estimated, _BASELINE_COST) + _femto(having(_NO_BASELINE), _COST)
    return Totals(
        calls=count(but=_UPKEEP),
        simulated=bool(having(_SIMULATED)),
        uncached=uncached,
        cache_read=read,
        cache_write=written,
        output=output,
        total_input=uncached + read + written,
        hit_rate=rated[1] / sum(rated) if any(rated) else None,
        cost=dollars(priced, _COST),
        input_cost=dollars(split, _COST, less=_OUTPUT_COST),
        output_cost=dollars(split, _OUTPUT_COST),
        uncached_cost=dollars(compared, _UNCACHED_COST),
        uncached_input_cost=dollars(
            having(but=_UPKEEP | _NO_UNCACHED | _NO_OUTPUT), _UNCACHED_COST, less=_OUTPUT_COST
        ),
        saved=dollars(compared, _UNCACHED_COST, less=_COST),
        added_by_keepwarm=dollars(estimated, _BASELINE_COST, less=_COST),
        baseline_cost=to_dollars(0, baseline) if estimated else None,
        **_projection(having(_PROJECTED, but=_NO_BASELINE)),
        priced_calls=count(but=_UPKEEP | _NO_COST),
        shadowed=count(_SHADOW, but=_UPKEEP),
        unprojected=count(but=_UPKEEP | _NO_COST) - count(_PROJECTED, but=_UPKEEP | _NO_BASELINE),
        pings=count(_UPKEEP),
        ping_cost=dollars(having(_UPKEEP, but=_NO_COST), _COST),
        wasted_pings=sum(part[1] for part in wasted),
        wasted_ping_cost=dollars([part for part in wasted if not part[0] & _NO_COST], _COST),
        unpriced=count(_NO_COST, but=_NO_USAGE),
        uncompared=count(_NO_UNCACHED, but=_NO_COST),
        unreported=count(_NO_USAGE | _NO_COST, but=_FAILED | _UNMETERED | _PENDING),
        unmetered=count(_UNMETERED, but=_FAILED),
        pending=count(_PENDING),
        cache_unreported=count(_CACHE_UNREPORTED),
        partial=count(_PARTIAL),
        clamped=count(_CLAMPED),
        floor=count(Trait.FLOOR.value),
        failed=count(_FAILED),
        imported=count(Trait.IMPORTED.value),
        stood_down_unread=count(Trait.STOOD_DOWN_UNREAD.value),
        stood_down_losses=count(Trait.STOOD_DOWN_LOSSES.value),
        stood_down_risk=count(Trait.STOOD_DOWN_RISK.value),
    )


def _after_last_turn() -> list[ColumnElement[bool]]:
    """The pings that no later call of their conversation made use of.

    A conversation that is only pausing counts too, until its next call arrives.
    """
    row, turn = calls.c, calls.alias("turn").c
    # The kinds are spelled out: a partial index cannot serve a parameter.
    last = select(func.max(turn.at)).where(
        turn.kind == literal_column("'call'"), turn.conversation == row.conversation
    )
    return [row.kind == literal_column("'ping'"), row.at > last.scalar_subquery()]
