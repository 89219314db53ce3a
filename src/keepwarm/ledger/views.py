"""Calls one by one, for an export or a session's timeline, and the sessions a problem struck."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, and_, func, or_, select

from keepwarm.accounting.miss import Cause
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.rows import MONEY
from keepwarm.ledger.schema import MONEY_PARTS, Trait, calls, sums, to_dollars
from keepwarm.ledger.selection import Selection, hourly, within
from keepwarm.ledger.totals import whole_sum

_AMOUNTS = (*MONEY, "miss_cost")
_PAGE = 5000


class Call(Struct, frozen=True, kw_only=True):
    """One ledger row. Tokens are None when unreported, and dollars when unpriced."""

    id: str
    at: float
    kind: str  # "call", or else upkeep, such as "ping"
    provider: str | None
    model: str | None
    session: str | None
    tenant: str | None
    conversation: str | None
    simulated: bool
    status: int | None
    partial: bool
    seconds: float | None
    uncached: int | None
    cache_read: int | None
    cache_write: int | None
    output: int | None
    cost: Decimal | None
    output_cost: Decimal | None
    uncached_cost: Decimal | None
    baseline_cost: Decimal | None  # an estimate of the cost without keepwarm
    miss_cause: str | None
    miss_path: str | None
    miss_tokens: int | None
    miss_cost: Decimal | None  # the dollars that the miss lost
    miss_fix: str | None
    label: str | None
    shadow: bool
    projected_cost: Decimal | None  # with keepwarm fully on
    model_error: Decimal | None
    checked_caching: Decimal | None
    own_markers: str | None  # as JSON

    @property
    def missed(self) -> bool:
        return self.miss_cause not in (None, Cause.COMPACTION)

    floor: bool  # a fee or a higher rate has no price, so `cost` has only a part
    flags: str  # as JSON
    site: str | None
    framework: str | None


_PLAIN = [name for name in Call.__struct_fields__ if name not in (*_AMOUNTS, "shadow", "floor")]
_PARTS = [f"{name}_{part}" for name in _AMOUNTS for part in MONEY_PARTS]
CALLS = select(*(calls.c[name] for name in (*_PLAIN, *_PARTS, "traits")))


def count_rows(ledger: Database, selection: Selection) -> int:
    query = select(whole_sum(hourly(selection).c["size"]))
    return sum(row[0] for row in Ledger.at(ledger).fetch(query))


def each_call(ledger: Database, selection: Selection) -> Iterator[Call]:
    """Earliest first. Read page by page, so that a slow reader holds no transaction open."""
    at, name = calls.c.at, calls.c.id
    wanted = within(calls, selection)
    while rows := Ledger.at(ledger).fetch(CALLS.where(*wanted).order_by(at, name).limit(_PAGE)):
        yield from map(to_call, rows)
        last = to_call(rows[-1])
        wanted = within(calls, replace(selection, since=last.at))
        wanted.append(or_(at > last.at, name > last.id))


def version(ledgers: Iterable[Database]) -> str:
    """Text that changes whenever rows are added, recounted or deleted."""
    counts = select(whole_sum(sums.c["size"]), whole_sum(sums.c.output))
    query = counts.add_columns(select(func.max(calls.c.at)).scalar_subquery())
    rows = (row for ledger in ledgers for row in Ledger.at(ledger).fetch(query))
    return "-".join(str(figure) for row in rows for figure in row)


def to_call(row: Sequence[Any]) -> Call:
    fields, parts = dict(zip(_PLAIN, row, strict=False)), row[len(_PLAIN) : -1]
    if row[-1] & Trait.CACHE_UNREPORTED:  # stored as 0, for the sums
        fields["cache_read"], fields["cache_write"] = None, fields["cache_write"] or None
    for name, micro, femto in zip(_AMOUNTS, parts[::2], parts[1::2], strict=True):
        fields[name] = None if micro is None else to_dollars(micro, femto)
    return Call(**fields, shadow=bool(row[-1] & Trait.SHADOW), floor=bool(row[-1] & Trait.FLOOR))


class ProblemKey(NamedTuple):
    """What the misses of one `Loss` share."""

    cause: str
    place: str | None
    kind: str | None


class SessionLoss(Struct, frozen=True):
    session: str | None
    calls: int
    lost_tokens: int
    lost_usd: Decimal | None  # over the calls that have a price
    last_at: float


class Timeline:
    """The selected requests of a session, numbered from 1."""

    def __init__(
        self, ledger: Ledger, selection: Selection, *, simulated: bool, misses_only: bool
    ) -> None:
        self._fetch = ledger.fetch
        self._wanted = [*within(calls, selection), calls.c.simulated == simulated]
        if misses_only:
            self._wanted.append(calls.c.miss_cause != Cause.COMPACTION.value)

    def count(self) -> int:
        return self._count()

    def number_of(self, call: Call) -> int:
        return self._count(calls.c.at <= call.at, or_(calls.c.at < call.at, calls.c.id <= call.id))

    def call(self, name: str) -> Call | None:
        rows = self._fetch(CALLS.where(*self._wanted, calls.c.id == name))
        return to_call(rows[0]) if rows else None

    def dearest_miss(self, problem: ProblemKey) -> Call | None:
        c = calls.c
        order = func.coalesce(c.miss_cost_micro, 0).desc(), c.miss_tokens.desc(), c.at, c.id
        rows = self._fetch(CALLS.where(*self._wanted, _of(problem)).order_by(*order).limit(1))
        return to_call(rows[0]) if rows else None

    def stretch(self, first: int, size: int) -> list[tuple[Call, float | None]]:
        """Each request, with the seconds since the session's call before it, selected or not.

        A ping does not end a pause: it is there to bridge it.
        """
        c, earlier = calls.c, calls.alias().c
        previous = (
            select(earlier.at)
            .where(earlier.session == c.session, earlier.simulated == c.simulated)
            .where(earlier.kind == "call", earlier.at <= c.at)
            .where(or_(earlier.at < c.at, earlier.id < c.id))
            .order_by(earlier.at.desc())
            .limit(1)
        )
        names = select(c.id).where(*self._wanted).order_by(c.at, c.id).offset(first - 1).limit(size)
        query = CALLS.add_columns(previous.scalar_subquery()).where(c.id.in_(names.correlate(None)))
        found = [(to_call(row[:-1]), row[-1]) for row in self._fetch(query.order_by(c.at, c.id))]
        return [
            (call, None if at is None or call.kind != "call" else call.at - at)
            for call, at in found
        ]

    def _count(self, *more: ColumnElement[bool]) -> int:
        return sum(row[0] for row in self._fetch(select(func.count()).where(*self._wanted, *more)))


def sessions_struck(
    ledger: Ledger, selection: Selection, problem: ProblemKey, *, simulated: bool
) -> list[SessionLoss]:
    """Dearest first."""
    c = calls.c
    sums = [whole_sum(c[name]) for name in ("miss_tokens", "miss_cost_micro", "miss_cost_femto")]
    query = (
        select(c.session, func.count(), func.count(c.miss_cost_micro), *sums, func.max(c.at))
        .where(_of(problem), c.simulated == simulated, *within(calls, selection))
        .group_by(c.session)
    )
    found = [
        SessionLoss(session, count, tokens, to_dollars(micro, femto) if priced else None, last)
        for session, count, priced, tokens, micro, femto, last in ledger.fetch(query)
    ]
    return sorted(found, key=lambda x: (-(x.lost_usd or 0), -x.lost_tokens, x.session or ""))


def _of(problem: ProblemKey) -> ColumnElement[bool]:
    return and_(*(calls.c[f"miss_{name}"] == value for name, value in problem._asdict().items()))
