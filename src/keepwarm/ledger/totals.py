"""Totals over the ledger. SQL sums the rows that have the same traits, and Python does the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from concurrent.futures import Future
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import BigInteger, ColumnElement, Select, cast, func, literal_column, null, select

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
_COST = 2 + SUMMED.index("cost_micro")
_PLACES = [(name, 2 + SUMMED.index(f"{name}_micro")) for name in MONEY]
_JUDGED = itemgetter(
    "uncached_cost", "baseline_cost", "projected_cost", "checked_caching", "model_error"
)
# Plain integers, since arithmetic on flags is slow and a report can have 100,000 groups.
_SIMULATED, _UPKEEP = Trait.SIMULATED.value, Trait.UPKEEP.value
_WASTED = 1 << len(Trait)  # never stored: it marks a part that repeats some of the pings
_FEW = 500  # sessions that one query can name

# Each figure of `Totals` covers the rows that have all of some traits, and none of some others.
_COUNTS: dict[str, tuple[int, int]] = {
    "calls": (0, Trait.UPKEEP),
    "simulated": (Trait.SIMULATED, 0),
    "priced_calls": (0, Trait.UPKEEP | Trait.NO_COST),
    "shadowed": (Trait.SHADOW, Trait.UPKEEP),
    "pings": (Trait.UPKEEP, 0),
    "wasted_pings": (_WASTED, 0),
    "unpriced": (Trait.NO_COST, Trait.NO_USAGE),
    "uncompared": (Trait.NO_UNCACHED_COST, Trait.NO_COST),
    "unreported": (Trait.NO_USAGE | Trait.NO_COST, Trait.FAILED | Trait.UNMETERED | Trait.PENDING),
    "unmetered": (Trait.UNMETERED, Trait.FAILED),
    **{
        name: (Trait[name.upper()], 0)
        for name in (
            *("pending", "cache_unreported", "partial", "clamped", "floor", "failed", "imported"),
            *("stood_down_unread", "stood_down_losses", "stood_down_risk"),
        )
    },
}


class _Dollars(NamedTuple):
    """A figure of `Totals` that is one amount of some rows, less another."""

    amount: str
    less: str = ""
    held: int = 0  # the traits that those rows have
    lacked: int = 0


_UNSPLIT = Trait.NO_COST | Trait.NO_OUTPUT_COST
_UNCOMPARED = Trait.NO_COST | Trait.NO_UNCACHED_COST
_DOLLARS = {
    "cost": _Dollars("cost", lacked=Trait.NO_COST),
    "input_cost": _Dollars("cost", "output_cost", lacked=_UNSPLIT),
    "output_cost": _Dollars("output_cost", lacked=_UNSPLIT),
    "uncached_cost": _Dollars("uncached_cost", lacked=_UNCOMPARED),
    "uncached_input_cost": _Dollars(
        "uncached_cost",
        "output_cost",
        lacked=Trait.UPKEEP | Trait.NO_UNCACHED_COST | Trait.NO_OUTPUT_COST,
    ),
    "saved": _Dollars("uncached_cost", "cost", lacked=_UNCOMPARED),
    "added_by_keepwarm": _Dollars(
        "baseline_cost", "cost", lacked=Trait.NO_COST | Trait.NO_BASELINE_COST
    ),
    "projected_cost": _Dollars(
        "projected_cost", held=Trait.PROJECTED, lacked=Trait.NO_BASELINE_COST
    ),
    "ping_cost": _Dollars("cost", held=Trait.UPKEEP, lacked=Trait.NO_COST),
    "wasted_ping_cost": _Dollars("cost", held=_WASTED, lacked=Trait.NO_COST),
}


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
    baseline_cost: Decimal | None = None  # without keepwarm: `cost` plus `added_by_keepwarm`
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

    @property
    def kinds(self) -> "dict[bool, Summary]":
        """Its real and its simulated part, by whether simulated. An empty one is left out."""
        both = self, self.simulation
        return {part.totals.simulated: part for part in both if part and part.group_count}


def summarize(
    ledgers: Iterable[Database], selection: Selection, *, by: By, limit: int | None = None
) -> Summary:
    """`limit` keeps the latest days or the dearest groups. The totals always cover all.

    Hours and days are named "2026-12-31T09:00Z" and "2026-12-31". Empty ones are left out.
    """
    opened = [Ledger.at(ledger) for ledger in ledgers]
    names: Mapping[bool, Sized]
    if by == "session" and selection.session is None and limit and limit <= _FEW:
        # There can be very many sessions, so only those that are shown are read in full.
        wholes = _parts(opened, selection, None)
        names = ranked = ranked_names(opened, selection, by)
        dearest = tuple(name for each in ranked.values() for name in each[:limit])
        groups = _parts(opened, replace(selection, among=(by, dearest)), by)
    else:
        names = wholes = groups = _parts(opened, selection, by)
    summary = None
    for simulated in sorted(wholes, reverse=True) or [False]:
        shown = _shown(groups.get(simulated, {}), by, limit)
        whole = _merged(wholes.get(simulated, {}).values())
        summary = Summary(
            totals=_totals(whole),
            groups=[(name, _totals(parts)) for name, parts in shown],
            group_count=len(names.get(simulated, ())),
            parts=whole,
            simulation=summary,
        )
    assert summary is not None
    return summary


def totals_having(
    ledger: Ledger, selection: Selection, held: int, lacked: int, summary: Future[Summary] | None
) -> Totals:
    """Of the rows with all of some traits and none of others. A `summary` of them saves a query."""
    mask = int(held | lacked)
    parts = summary.result().parts if summary else ledger.fetch(_sums(selection, None))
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
    # Sorting makes SQLite do all its work before the first row. It does that without Python's
    # lock, so another thread can run meanwhile.
    query = _sums(selection, by).union_all(_wasted(selection, by)).order_by(literal_column("2"))
    found: dict[bool, dict[Any, list[_Part]]] = defaultdict(lambda: defaultdict(list))
    for ledger in ledgers:
        for row in ledger.fetch(query):
            found[bool(row[0] & _SIMULATED)][by and row[-1]].append(row[: _MODEL + 1])
    return found


def _sums(selection: Selection, by: By | None) -> "Select[*tuple[Any, ...]]":
    row = hourly(selection).c
    name = [row[by]] if by else []
    figures = (whole_sum(row[each]) for each in ("size", *SUMMED))
    query = select(row.traits, *figures, row.model, *name)
    return query.group_by(*name, row.traits, row.model).having(func.sum(row["size"]) != 0)


def _wasted(selection: Selection, by: By | None) -> "Select[*tuple[Any, ...]]":
    """The pings that no later call of their conversation made use of, as parts with only a cost.

    A conversation that is only pausing counts too, until its next call arrives.
    """
    row, turn = calls.c, calls.alias("turn").c
    # The kinds are spelled out: a partial index cannot serve a parameter.
    is_turn, is_ping = turn.kind == literal_column("'call'"), row.kind == literal_column("'ping'")
    last_turn = select(func.max(turn.at)).where(is_turn, turn.conversation == row.conversation)
    name = [row[by]] if by else []
    figures = (whole_sum(row[n]) if n.startswith("cost_") else literal_column("0") for n in SUMMED)
    query = select(row.traits.bitwise_or(_WASTED), func.count(), *figures, null(), *name)
    query = query.where(*within(calls, selection), is_ping, row.at > last_turn.scalar_subquery())
    # Traits lead, or SQLite would walk every call in the order of the index of sessions.
    return query.group_by(row.traits, *name)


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


class _Covering(Struct, frozen=True):
    """The figures that cover the rows of one combination of traits."""

    counts: list[str]
    amounts: dict[str, _Dollars]
    is_rated: bool  # the hit rate does
    is_checked: bool


@cache
def _covering(traits: int) -> _Covering:
    def covers(held: int, lacked: int) -> bool:
        return traits & (int(held) | int(lacked) | _WASTED) == held

    return _Covering(
        [name for name, rows in _COUNTS.items() if covers(*rows)],
        {name: each for name, each in _DOLLARS.items() if covers(each.held, each.lacked)},
        is_rated=covers(0, Trait.UPKEEP | Trait.CACHE_UNREPORTED),
        is_checked=covers(Trait.CHECKED, 0),
    )


def _totals(parts: Sequence[_Part]) -> Totals:
    fields: dict[str, Any] = dict.fromkeys(_COUNTS, 0) | dict.fromkeys(_DOLLARS)
    amounts, projected = defaultdict[str, int](int), defaultdict(list)
    uncached = read = written = output = rated = hits = 0
    for part in parts:
        covering, size = _covering(part[0]), part[1]
        uncached, read = uncached + part[2], read + part[3]
        written, output = written + part[4], output + part[5]
        if covering.is_rated:
            rated, hits = rated + part[2] + part[3] + part[4], hits + part[3]
        for name in covering.counts:
            fields[name] += size
        femto = {name: part[at] * FEMTO_PER_MICRO + part[at + 1] for name, at in _PLACES}
        for name, each in covering.amounts.items():
            amounts[name] += femto[each.amount] - femto.get(each.less, 0)
        if "projected_cost" in covering.amounts:
            calls = 0 if part[0] & _UPKEEP else size
            projected[part[_MODEL]].append((calls, size * covering.is_checked, *_JUDGED(femto)))
    # A call whose baseline is unknown counts as one that keepwarm did not change.
    if "added_by_keepwarm" in amounts:
        amounts["baseline_cost"] = amounts["cost"] + amounts["added_by_keepwarm"]
    models = [_evidence(*map(sum, zip(*each, strict=True))) for each in projected.values()]
    if models:
        found = judge(models)
        fields["verdict"], fields["checked_calls"] = found.verdict, found.checked_calls
        amounts["projected_saving"], amounts["model_error"] = found.saving, found.error
        amounts["untested_saving"] = found.untested_saving
    for name, femtodollars in amounts.items():
        fields[name] = to_dollars(0, femtodollars)
    fields["simulated"] = bool(fields["simulated"])
    return Totals(
        **fields,
        uncached=uncached,
        cache_read=read,
        cache_write=written,
        output=output,
        total_input=uncached + read + written,
        hit_rate=hits / rated if rated else None,
        unprojected=fields["priced_calls"] - sum(model.calls for model in models),
    )


def _evidence(calls: int, checked_calls: int, *amounts: int) -> Evidence:
    uncached, baseline, projected, checked, error = amounts
    claimed = max(abs(uncached - baseline), abs(uncached - projected))
    return Evidence(calls, baseline - projected, claimed, checked_calls, checked, error)
