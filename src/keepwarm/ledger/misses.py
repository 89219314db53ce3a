"""Queries for the ledger's misses, and for other waste, such as writes that were never read."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple, Protocol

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


class Lost(NamedTuple):
    """What some misses lost together."""

    shared: dict[str, Any]  # the values that they have in common, by column
    last_at: float
    calls: int
    priced: int
    lost_tokens: int
    micro: int
    femto: int

    @property
    def lost_usd(self) -> Decimal | None:
        return to_dollars(self.micro, self.femto) if self.priced else None

    def figures(self) -> dict[str, Any]:
        return {"calls": self.calls, "lost_tokens": self.lost_tokens, "lost_usd": self.lost_usd}


def lost_by(ledger: Ledger, keys: Sequence[Any], selection: Selection, *only: Any) -> list[Lost]:
    c = calls.c
    sums = map(whole_sum, (c.miss_tokens, c.miss_cost_micro, c.miss_cost_femto))
    query = select(*keys, func.max(c.at), func.count(), func.count(c.miss_cost_micro), *sums)
    rows = ledger.fetch(query.where(*only, *within(calls, selection)).group_by(*keys))
    names = [key.name for key in keys]
    return [Lost(dict(zip(names, row, strict=False)), *row[len(keys) :]) for row in rows]


def ranked_causes(ledger: Ledger, selection: Selection) -> list[Loss]:
    """Dearest first, compaction too. Real and simulated calls are never added together."""
    problems: dict[tuple[Any, ...], dict[str, Lost]] = defaultdict(dict)
    for lost in lost_by(ledger, list(calls.c[PROBLEM]), selection, calls.c.miss_cause.is_not(None)):
        cause, place, kind, model, simulated = lost.shared.values()
        problems[cause, place, kind, simulated][model] = lost
    losses = []
    for (cause, place, kind, simulated), by_model in problems.items():
        _, times, *figures = zip(*by_model.values(), strict=True)
        last_at, last_model = max(zip(times, by_model, strict=True))
        lost = Lost({}, last_at, *map(sum, figures))
        losses.append(
            Loss(
                cause=Cause(cause),
                place=place,
                kind=kind and Change(kind),
                simulated=bool(simulated),
                models=tuple(sorted(by_model)),
                **lost.figures(),
                unpriced=lost.calls - lost.priced,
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


def has_calls(ledger: Ledger, selection: Selection, *, simulated: bool) -> bool:
    """Quicker than counting them, since it stops at the first."""
    row = hourly(selection).c
    kind = row.traits.bitwise_and(int(Trait.SIMULATED | Trait.UPKEEP))
    query = select(row.traits).where(kind == int(Trait.SIMULATED if simulated else 0))
    return bool(ledger.fetch(query.limit(1)))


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
    agent = case((c.traits.bitwise_and(int(Trait.IMPORTED)) != 0, c.account)).label("agent")
    return [
        Part(
            model=lost.shared["model"],
            fix=lost.shared["miss_fix"] or "",
            agent=lost.shared["agent"],
            **lost.figures(),
            unpriced=lost.calls - lost.priced,
            last_at=lost.last_at,
        )
        for lost in lost_by(ledger, [c.model, c.miss_fix, agent], selection, *rows_of(loss))
    ]


def sites_of(ledger: Ledger, selection: Selection, loss: Loss) -> list[SiteLoss]:
    """Dearest first. Calls with no site are left out."""
    c, found = calls.c, []
    only = *rows_of(loss), c.site.is_not(None)
    for lost in lost_by(ledger, [c.site, c.framework], selection, *only):
        remedy = remedy_for(lost.shared["framework"], loss.cause, loss.kind)
        found.append(SiteLoss(**lost.shared, remedy=remedy, **lost.figures()))
    return sorted(found, key=dearest_first)


def sessions_of(ledger: Ledger, selection: Selection, loss: Loss) -> list[Lost]:
    """Dearest first."""
    found = lost_by(ledger, [calls.c.session], selection, *rows_of(loss))
    return sorted(found, key=lambda lost: (*dearest_first(lost), lost.shared["session"] or ""))


def latest(
    ledger: Ledger, selection: Selection, most: int, *only: ColumnElement[bool]
) -> Selection:
    """The selection, cut to about its `most` latest rows."""
    times = select(calls.c.at).where(*only, *within(calls, selection)).order_by(calls.c.at.desc())
    rows = ledger.fetch(times.offset(most - 1).limit(1))
    return replace(selection, since=rows[0][0]) if rows else selection


def latest_example(ledger: Ledger, selection: Selection, loss: Loss) -> Example | None:
    c, names = calls.c, Example.__struct_fields__
    last = *rows_of(replace(loss, models=(loss.last_model,))), c.at == loss.last_at
    columns = [c[name if name in c else f"miss_{name}"] for name in names]
    query = select(*columns).where(*last, *within(calls, selection))
    rows = ledger.fetch(query.limit(1))
    if not rows:
        return None
    fields = dict(zip(names, rows[0], strict=True))
    fields["spans"] = json.decode(fields["spans"] or "[]", type=tuple[Span, ...])
    return Example(**fields)


def other_findings(ledger: Ledger, selection: Selection, now: float) -> list[Finding]:
    """A write is unread once its lifetime has passed with no call reading it since."""
    c, w = calls.c, writes.c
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
        "shorter_lifetime": c.shortened_tokens,
        "uncacheable": c.uncacheable_tokens,
    }
    for what, column in noted.items():
        query = select(c.simulated, func.count(), whole_sum(column)).group_by(c.simulated)
        rows = ledger.fetch(query.where(column.is_not(None), *within(calls, selection)))
        found += (Finding(what=what, simulated=bool(s), count=n, tokens=t) for s, n, t in rows)
    return found
