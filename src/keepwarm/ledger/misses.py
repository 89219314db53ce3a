"""Queries for the ledger's misses, and for other waste, such as writes that were never read."""

from decimal import Decimal
from typing import Any, Literal, Protocol

from msgspec import Struct, json
from msgspec.structs import replace
from sqlalchemy import ColumnElement, case, exists, func, or_, select

from keepwarm.accounting.miss import Cause, Change, Span
from keepwarm.accounting.record import Flag
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.schema import PROBLEM, Trait, calls, reads, to_dollars, writes
from keepwarm.ledger.selection import Selection, hourly, within
from keepwarm.ledger.totals import whole_sum
from keepwarm.misses.problems import Part, SiteLoss
from keepwarm.misses.remedies import remedy_for

Waste = Literal["unread_writes", "shorter_lifetime", "uncacheable"]
# Those that a diff of two requests can show.
TEXT_CAUSES = frozenset(
    [Cause.TOOLS_CHANGED, Cause.TOOLS_REORDERED, Cause.SYSTEM_CHANGED, Cause.HISTORY_CHANGED]
)
_LATEST = 10_000  # calls whose flags are searched, since no index has them


class Loss(Struct, frozen=True, kw_only=True):
    """The misses that are one problem: they share a cause, a place and a kind of change."""

    cause: Cause
    place: str | None
    kind: Change | None
    simulated: bool
    models: tuple[str, ...]
    calls: int
    lost_tokens: int
    lost_usd: Decimal | None  # over the calls that have a price
    unpriced: int
    last_at: float
    last_model: str


class Example(Struct, frozen=True, kw_only=True):
    id: str
    session: str | None
    path: str | None
    offset: int | None
    fix: str
    against: str | None
    gap: float | None
    spans: tuple[Span, ...]


class Finding(Struct, frozen=True, kw_only=True):
    what: Waste
    simulated: bool
    count: int  # of entries for unread writes, else of calls
    tokens: int
    usd: Decimal | None = None  # the premium paid for unread writes; misses may count it too


def ranked_causes(ledger: Ledger, selection: Selection) -> list[Loss]:
    """Dearest first, compaction too. Real and simulated calls are never added together."""
    c = calls.c
    keys = [c[name] for name in PROBLEM]
    sums = [whole_sum(c[name]) for name in ("miss_tokens", "miss_cost_micro", "miss_cost_femto")]
    query = (
        select(*keys, func.max(c.at), func.count(), func.count(c.miss_cost_micro), *sums)
        .where(c.miss_cause.is_not(None), *within(calls, selection))
        .group_by(*keys)
    )
    problems: dict[tuple[Any, ...], list[Any]] = {}
    for cause, place, kind, model, simulated, *figures in ledger.fetch(query):
        problems.setdefault((cause, place, kind, simulated), []).append((model, *figures))
    losses = []
    for (cause, place, kind, simulated), by_model in problems.items():
        models, times, *columns = zip(*by_model, strict=True)
        count, priced, tokens, micro, femto = map(sum, columns)
        last_at, last_model = max(zip(times, models, strict=True))
        losses.append(
            Loss(
                cause=Cause(cause),
                place=place,
                kind=kind and Change(kind),
                simulated=bool(simulated),
                models=tuple(sorted(models)),
                calls=count,
                lost_tokens=tokens,
                lost_usd=to_dollars(micro, femto) if priced else None,
                unpriced=count - priced,
                last_at=last_at,
                last_model=last_model,
            )
        )
    return sorted(losses, key=dearest_first)


class _Priced(Protocol):
    @property
    def lost_usd(self) -> Decimal | None: ...
    @property
    def lost_tokens(self) -> int: ...


def dearest_first(loss: _Priced) -> tuple[Decimal, int]:
    return -(loss.lost_usd or Decimal(0)), -loss.lost_tokens


def count_calls(ledger: Ledger, selection: Selection) -> dict[bool, int]:
    """By whether they were simulated."""
    row, counts = hourly(selection).c, dict[bool, int]()
    for held, count in ledger.fetch(
        select(row.traits, whole_sum(row["size"])).group_by(row.traits)
    ):
        if count and not held & Trait.UPKEEP:
            simulated = bool(held & Trait.SIMULATED)
            counts[simulated] = counts.get(simulated, 0) + count
    return counts


def has_undiagnosed(ledger: Ledger, selection: Selection, simulated: bool) -> bool:
    """Whether any of the latest calls had a usage that cannot show a miss."""
    c = calls.c
    query = select(c.flags).where(c.simulated == simulated, *within(calls, selection))
    flags = query.order_by(c.at.desc()).limit(_LATEST).subquery().c.flags
    blind = (flags.contains(flag.value) for flag in (Flag.SERVER_TOOLS, Flag.CACHE_UNREPORTED))
    return bool(ledger.fetch(select(flags).where(or_(*blind)).limit(1)))


def rows_of(loss: Loss) -> list[ColumnElement[bool]]:
    """With every column that leads the index of misses."""
    c, kind = calls.c, loss.kind and loss.kind.value
    same = [c.miss_cause == loss.cause.value, c.miss_place == loss.place, c.miss_kind == kind]
    return [*same, c.model.in_(loss.models), c.simulated == loss.simulated]


def parts_of(ledger: Ledger, selection: Selection, loss: Loss) -> list[Part]:
    c = calls.c
    money = ("miss_tokens", "miss_cost_micro", "miss_cost_femto")
    rows = (
        select(
            c.model,
            c.miss_fix,
            case((c.traits.op("&")(int(Trait.IMPORTED)) != 0, c.account)).label("agent"),
            *(c[name] for name in ("at", *money)),
        )
        .where(*rows_of(loss), *within(calls, selection))
        .subquery()
        .c
    )
    keys, sums = list(rows)[:3], (whole_sum(rows[name]) for name in money)
    counts = func.count(), func.count(rows.miss_cost_micro)
    query = select(*keys, func.max(rows.at), *counts, *sums)
    return [
        Part(
            model=model,
            fix=fix or "",
            calls=count,
            lost_tokens=tokens,
            lost_usd=to_dollars(micro, femto) if priced else None,
            unpriced=count - priced,
            agent=agent,
            last_at=at,
        )
        for model, fix, agent, at, count, priced, tokens, micro, femto in ledger.fetch(
            query.group_by(*keys)
        )
    ]


def sites_of(ledger: Ledger, selection: Selection, loss: Loss) -> list[SiteLoss]:
    """Dearest first. Calls with no site are left out."""
    c = calls.c
    sums = [whole_sum(c[name]) for name in ("miss_tokens", "miss_cost_micro", "miss_cost_femto")]
    query = (
        select(c.site, c.framework, func.count(), func.count(c.miss_cost_micro), *sums)
        .where(*rows_of(loss), *within(calls, selection), c.site.is_not(None))
        .group_by(c.site, c.framework)
    )
    found = (
        SiteLoss(
            site=site,
            framework=framework,
            calls=count,
            lost_tokens=tokens,
            lost_usd=to_dollars(micro, femto) if priced else None,
            remedy=remedy_for(framework, loss.cause, loss.kind),
        )
        for site, framework, count, priced, tokens, micro, femto in ledger.fetch(query)
    )
    return sorted(found, key=dearest_first)


def latest(
    ledger: Ledger, selection: Selection, most: int, *only: ColumnElement[bool]
) -> Selection:
    """The selection, cut to about its `most` latest rows."""
    times = select(calls.c.at).where(*only, *within(calls, selection)).order_by(calls.c.at.desc())
    rows = ledger.fetch(times.offset(most - 1).limit(1))
    return replace(selection, since=rows[0][0]) if rows else selection


def latest_example(ledger: Ledger, selection: Selection, loss: Loss) -> Example | None:
    c, kind = calls.c, loss.kind and loss.kind.value
    values = (loss.cause.value, loss.place, kind, loss.last_model, loss.simulated)
    same = [c[name] == value for name, value in zip(PROBLEM, values, strict=True)]
    names = Example.__struct_fields__
    columns = [c[name if name in c else f"miss_{name}"] for name in names]
    query = select(*columns).where(*same, c.at == loss.last_at, *within(calls, selection))
    rows = ledger.fetch(query.limit(1))
    if not rows:
        return None
    fields = dict(zip(names, rows[0], strict=True))
    fields["spans"] = json.decode(fields["spans"] or "[]", type=tuple[Span, ...])
    return Example(**fields)


def other_findings(ledger: Ledger, selection: Selection, now: float) -> list[Finding]:
    """A write is unread once its lifetime has passed with no call reading it since."""
    w = writes.c
    read = exists().where(reads.c.entry == w.entry, reads.c.at >= w.at)
    unread = (
        select(w.simulated, func.count(), whole_sum(w.tokens), func.sum(w.premium_nano))
        .where(w.expires_at < now, *within(writes, selection), ~read)
        .group_by(w.simulated)
    )
    found = [
        Finding(
            what="unread_writes",
            simulated=bool(simulated),
            count=count,
            tokens=tokens,
            usd=None if nano is None else to_dollars(0, int(nano) * 10**6),
        )
        for simulated, count, tokens, nano in ledger.fetch(unread)
    ]
    noted: dict[Waste, Any] = {
        "shorter_lifetime": calls.c.shortened_tokens,
        "uncacheable": calls.c.uncacheable_tokens,
    }
    for what, column in noted.items():
        query = select(calls.c.simulated, func.count(), whole_sum(column)).group_by(
            calls.c.simulated
        )
        rows = ledger.fetch(query.where(column.is_not(None), *within(calls, selection)))
        found += (Finding(what=what, simulated=bool(s), count=n, tokens=t) for s, n, t in rows)
    return found
