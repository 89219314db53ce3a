"""Queries for single calls, as in an export or a session's timeline."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, and_, func, or_, select, true

from keepwarm.accounting.miss import Cause
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.rows import MONEY
from keepwarm.ledger.schema import HOUR, MONEY_PARTS, Trait, calls, sums, to_dollars
from keepwarm.ledger.selection import Selection, hourly, within
from keepwarm.ledger.totals import whole_sum
from keepwarm.ledger.verdict import ENOUGH_CALLS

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
    floor: bool  # a fee or a higher rate has no price, so `cost` has only a part
    flags: str  # as JSON
    site: str | None
    framework: str | None

    @property
    def missed(self) -> bool:
        return self.miss_cause not in (None, Cause.COMPACTION)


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


def version(ledger: Database) -> str:
    """Text that changes whenever rows are added, recounted or deleted."""
    counts = select(whole_sum(sums.c["size"]), whole_sum(sums.c.output))
    query = counts.add_columns(select(func.max(calls.c.at)).scalar_subquery())
    return "-".join(str(figure) for row in Ledger.at(ledger).fetch(query) for figure in row)


def switched_on_at(ledger: Ledger, selection: Selection, *, simulated: bool) -> float | None:
    """The time of the first call after the last one in shadow, if keepwarm is still on.

    It takes enough such calls to tell that from a rollout, whose latest may be on by chance.
    """
    kind = int(Trait.SHADOW | Trait.SIMULATED | Trait.UPKEEP)
    shadow = int(Trait.SHADOW | (Trait.SIMULATED if simulated else 0))
    row, c = hourly(selection).c, calls.c
    hours = select(row.hour).where(row.traits.bitwise_and(kind) == shadow).group_by(row.hour)
    if not (shadowed := ledger.fetch(hours.having(func.sum(row["size"]) > 0))):
        return None
    start = max(hour for (hour,) in shadowed) * HOUR  # the sums are far quicker to search
    wanted = [*within(calls, selection), c.simulated == simulated, c.kind == "call"]
    last = select(func.max(c.at)).where(*wanted, c.traits.bitwise_and(kind) == shadow)
    last = last.where(c.at.between(start, start + HOUR)).correlate(None)
    later = select(c.at, c.traits).where(*wanted, c.at > last.scalar_subquery())
    latest = ledger.fetch(later.order_by(c.at.desc()).limit(ENOUGH_CALLS))
    # With `prompt_cache = "off"` no call has a projection.
    if len(latest) < ENOUGH_CALLS or not any(traits & Trait.PROJECTED for _, traits in latest):
        return None
    return float(ledger.fetch(later.order_by(c.at).limit(1))[0][0])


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


class Request(NamedTuple):
    number: int  # among the selected requests of its session, from 1
    call: Call
    pause: float | None  # the seconds since the session's call before it, selected or not


class Timeline:
    """The selected requests of a session. With `misses_only`, the rest are not listed."""

    def __init__(
        self, ledger: Ledger, selection: Selection, *, simulated: bool, misses_only: bool
    ) -> None:
        self._fetch = ledger.fetch
        self._wanted = [*within(calls, selection), calls.c.simulated == simulated]
        self._listed = calls.c.miss_cause != Cause.COMPACTION.value if misses_only else true()

    def count(self) -> int:
        return self._count(self._listed)

    def number_of(self, call: Call) -> int:
        return self._count(_up_to(call))

    def row_of(self, call: Call) -> int:
        """Its place in the list, from 1."""
        return self._count(_up_to(call), self._listed)

    def problem_of(self, call: Call) -> ProblemKey | None:
        key = select(*(calls.c[f"miss_{name}"] for name in ProblemKey._fields))
        rows = self._fetch(key.where(calls.c.id == call.id, calls.c.miss_cause.is_not(None)))
        return ProblemKey(*rows[0]) if rows else None

    def call(self, name: str) -> Call | None:
        rows = self._fetch(CALLS.where(*self._wanted, calls.c.id == name))
        return to_call(rows[0]) if rows else None

    def dearest_miss(self, problem: ProblemKey) -> Call | None:
        c = calls.c
        order = func.coalesce(c.miss_cost_micro, 0).desc(), c.miss_tokens.desc(), c.at, c.id
        alike = (c[f"miss_{name}"] == value for name, value in problem._asdict().items())
        rows = self._fetch(CALLS.where(*self._wanted, *alike).order_by(*order).limit(1))
        return to_call(rows[0]) if rows else None

    def stretch(self, first: int, size: int) -> list[Request]:
        """A ping does not end a pause: it is there to bridge it."""
        c, earlier = calls.c, calls.alias().c
        previous = (
            select(earlier.at)
            .where(earlier.session == c.session, earlier.simulated == c.simulated)
            .where(earlier.kind == "call", earlier.at <= c.at)
            .where(or_(earlier.at < c.at, earlier.id < c.id))
            .order_by(earlier.at.desc())
            .limit(1)
        )
        number = func.row_number().over(order_by=(c.at, c.id)).label("number")
        every = select(c.id, number, self._listed.label("listed")).where(*self._wanted).subquery()
        listed = select(every).where(every.c.listed).order_by(every.c.number)
        shown = listed.offset(first - 1).limit(size).subquery()
        query = CALLS.add_columns(shown.c.number, previous.scalar_subquery())
        rows = self._fetch(query.where(c.id == shown.c.id).order_by(shown.c.number))
        found = [(n, to_call(row), at) for *row, n, at in rows]
        return [
            Request(n, call, None if at is None or call.kind != "call" else call.at - at)
            for n, call, at in found
        ]

    def _count(self, *more: ColumnElement[bool]) -> int:
        return sum(row[0] for row in self._fetch(select(func.count()).where(*self._wanted, *more)))


def _up_to(call: Call) -> ColumnElement[bool]:
    return and_(calls.c.at <= call.at, or_(calls.c.at < call.at, calls.c.id <= call.id))
