"""Works out what each call holds of its budgets while it is open, and what it counts at its end.

`accounting/budgets.py` states the rule.
"""

import threading
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from keepwarm.accounting.budgets import (
    AWAITED,
    HOLD_SECONDS,
    OPEN,
    RELAYED,
    Estimate,
    Payer,
    Spending,
    noted,
    spent,
)
from keepwarm.accounting.counters import Change, Counters, Spent
from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Budgeted, Flag, Record
from keepwarm.bounded import Bounded
from keepwarm.cache.bill import cost_of
from keepwarm.engine.edits import Planned
from keepwarm.engine.faults import Notices
from keepwarm.engine.values import Parsed
from keepwarm.errors import BudgetExceeded
from keepwarm.formats.blocks import Kind
from keepwarm.formats.reply import Usage
from keepwarm.patience import Patience
from keepwarm.providers.profiles import NAMED
from keepwarm.settings import Settings

INPUT_MARGIN = 1.25  # tokens are estimated from bytes
OUTPUT_IF_UNLIMITED = 4096  # tokens held for a request that sets no limit of its own
USUAL_OUTPUT = 1024  # tokens counted for a reply of unknown length, which may hide its thinking
STREAM_BYTES_PER_TOKEN = 25  # most of a stream is the events around the text
BYTES_PER_TOKEN = 4
UNSEEN_INPUT = 100_000  # tokens held for a file, or a stored history, of unknown length
UNKNOWN_PRICES = Decimal("5e-6"), Decimal("25e-6")  # a token in and one out, of no known family
LONGEST_CALL = 3600  # seconds, after which an open call has been forgotten by its caller


class Bounds(NamedTuple):
    """What a call is likely to use, and the most that it can."""

    likely: Usage
    most: Usage
    service_tier: str | None = None  # where it is known beforehand


class Budgeting:
    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float],
        prices: PriceBook,
        counters: Counters,
        notices: Notices,
    ) -> None:
        self.spending = Spending(settings, counters)
        self.clock, self.notices = clock, notices
        self.open_holds: set[Hold] = set()
        self.on_holding: Callable[[Budgeting], None] = lambda _: None
        # Whether a keepwarm proxy writes a call for us: to "ledger", or to a budget by its setting.
        self.proxy_keeps: Callable[[Parsed, str], bool] = lambda call, store: False
        self._renewed_at = 0.0
        self._prices = prices
        limits = settings.budgets
        self._limits_tenants = (limits.tenant_tokens, limits.tenant_usd) != (None, None)
        self._in_dollars = any(limit.endswith("_usd") for limit in limits.given())
        # By endpoint and model: the one that answered, since a deployment's name has no price.
        self._served: Bounded[tuple[str, str], str | None] = Bounded(1024)

    def hold_for(self, parsed: Parsed, bounds: Callable[[], Bounds]) -> "Hold | None":
        """A hold that is yet to be taken. None where no budget applies."""
        if self._limits_tenants and parsed.hints.tenant is None:
            self.notices.once(
                "A call has no tenant, so the tenant budget does not apply to it. A hints block "
                "does not reach a thread pool, nor an endpoint from a sync FastAPI dependency. "
                "There, use the client that keepwarm.wrap(client, tenant=...) returns."
            )
        applies = self.spending.budgets_for(_payer(parsed), parsed.at)
        return Hold(self, parsed, bounds()) if applies else None

    def payer_at_end(self, parsed: Parsed) -> Payer:
        """Only a reply may show that the call went through a keepwarm proxy."""
        budgets = self.spending.budgets_for(payer := _payer(parsed), parsed.at)
        kept = (each.setting for each in budgets if self.proxy_keeps(parsed, each.setting))
        return payer._replace(exempt=tuple(kept))

    def assess(self, parsed: Parsed, record: Record, estimate: Usage | None = None) -> None:
        """Write on the record what it counts, if a budget applies. It never raises."""
        if not self.spending.budgets_for(_payer(parsed), parsed.at):
            return
        usage, usd = estimate or record.usage, record.reported_cost
        try:
            if usage is not None:
                usd = self._cost(parsed, record, usage)
        except Exception as error:
            self.notices.fault("A call does not count toward a dollar budget", error)
        cost = spent(usage, usd)
        record.budgeted = Budgeted(self.clock(), cost.tokens, cost.picodollars)
        if estimate is not None:
            record.flags += (Flag.ESTIMATED,)

    def bill(self, parsed: Parsed, record: Record | None) -> list[Change]:
        """The changes that count what `assess` wrote, so that budgets and ledger cannot differ."""
        if record is None or (budgeted := record.budgeted) is None:
            return []
        cost = Spent(budgeted.tokens, budgeted.picodollars)
        return self.spending.bill(self.payer_at_end(parsed), cost, budgeted.at)

    def count(self, bills: Sequence[tuple[Parsed, Record]]) -> None:
        """For records that were assessed, and have no hold in this process."""
        changes = [change for bill in bills for change in self.bill(*bill)]
        self.spending.swap((), changes, self.clock())

    def release(self, parsed: Parsed, name: str, *, keep_estimate: bool = False) -> None:
        """End the hold that `Hold.leave` left under this name."""
        try:
            if self.spending.budgets_for(payer := self.payer_at_end(parsed), parsed.at):
                self.spending.release(name, payer, self.clock(), keep_estimate)
        except Exception as error:
            self.notices.fault("A hold stays on the budgets until it lapses", error)

    def renew(self) -> None:
        """Keep the holds of open calls. Between calls, something has to call this now and then."""
        now = self.clock()
        if abs(now - self._renewed_at) >= HOLD_SECONDS / 4:
            self._renewed_at = now
            for hold in self.open_holds.copy():
                Patience(0)(partial(hold.renew, now))  # nobody needs the store's answer

    def estimate(self, parsed: Parsed, bounds: Bounds) -> Estimate:
        likely = self.price(parsed, bounds.likely, bounds.service_tier)
        most = self.price(parsed, bounds.most, bounds.service_tier)
        if most is None:
            most = self.price(parsed, bounds.most) or self._assumed_cost(parsed, bounds.most)
        at_least = spent(bounds.likely, likely)
        return Estimate(at_least, spent(bounds.most, most).at_least(at_least))

    def price(
        self, parsed: Parsed, usage: Usage, service_tier: str | None = None
    ) -> Decimal | None:
        return self._prices.cost(
            usage,
            profile=parsed.endpoint.profile,
            model=parsed.model,
            served_model=self._served.get((parsed.endpoint.origin, parsed.model)),
            service_tier=service_tier,
            at=parsed.at,
        )

    def token_price(self, parsed: Parsed) -> float:
        """Dollars for a token of plain input, or 0 if the model has no price."""
        return float(self.price(parsed, Usage(uncached=1000)) or 0) / 1000

    def _cost(self, parsed: Parsed, record: Record, usage: Usage) -> Decimal | None:
        """Also under a limit in tokens: another process may limit the same total in dollars."""
        if (record.usage or record.served_model) and Flag.MODEL_FALLBACK not in record.flags:
            self._served.put((parsed.endpoint.origin, parsed.model), record.served_model)
        if (usage is record.usage or record.usage is None) and record.cost is not None:
            return record.cost
        if record.cost is not None and (guess := record.price_of(usage)) is not None:
            # The reply was cut short, after it had shown its tier, its region or some fees.
            return max(record.cost, record.cost + guess - (record.price_of(record.usage) or 0))
        # Also for a service tier that has no price: the standard one is nearer than nothing.
        if (cost := self.price(parsed, usage)) is not None:
            return cost
        if (cost := self._assumed_cost(parsed, usage)) and self._in_dollars:
            record.flags += (Flag.PRICE_ASSUMED,)
            self.notices.once(
                f"Model {record.model!r} has no price, so dollar budgets count its calls at a high "
                "one: its family's dearest, if that is known. Give it a price in the settings."
            )
        return cost

    def _assumed_cost(self, parsed: Parsed, usage: Usage) -> Decimal:
        """For a model with no price, which must not escape a budget unless it runs locally."""
        if NAMED[parsed.endpoint.profile].is_local:
            return Decimal(0)
        served = self._served.get((parsed.endpoint.origin, parsed.model))
        known = (self._prices.dearest(name, parsed.at) for name in (served, parsed.model) if name)
        price_in, price_out = next(filter(None, known), UNKNOWN_PRICES)
        plain_tokens = round(cost_of(usage, parsed.rules, is_free=False))
        return plain_tokens * price_in + usage.output * price_out


class Hold:
    """One call's share of its budgets. `take`, `settle` and `leave` may wait for their store."""

    def __init__(self, budgeting: Budgeting, parsed: Parsed, bounds: Bounds) -> None:
        self.bounds = bounds
        self.taken_at: float | None = None
        self._budgeting, self._parsed, self._payer = budgeting, parsed, _payer(parsed)
        self._term = RELAYED if parsed.relayed else OPEN
        self._estimate = Estimate(Spent(), Spent())
        self._changes: list[Change] = []  # those that are in the store
        self._lapses_at = 0.0
        self._lock = threading.Lock()  # between renewing and settling; gevent replaces the class

    def take(self) -> None:
        """Raises nothing but `BudgetExceeded`."""
        if self.taken_at is not None:
            return
        budgeting = self._budgeting
        try:
            budgeting.renew()
            self._estimate, now = budgeting.estimate(self._parsed, self.bounds), budgeting.clock()
            self._changes = budgeting.spending.admit(self._payer, self._estimate, now, self._term)
            self._lapses_at = self._term.end(now)
            budgeting.open_holds.add(self)
            budgeting.on_holding(budgeting)
        except BudgetExceeded:
            raise
        except Exception as error:
            budgeting.notices.fault("A call was not checked against the budgets", error)
        self.taken_at = budgeting.clock()

    def renew(self, now: float) -> None:
        spending = self._budgeting.spending
        with self._lock:
            if now > self._parsed.at + LONGEST_CALL:
                self._budgeting.open_holds.discard(self)
            elif self._changes and self._lapses_at != self._term.end(now):
                renewed = spending.hold(self._payer, self._estimate, now, self._term)
                spending.swap(self._changes, renewed, now)
                self._changes, self._lapses_at = renewed, self._term.end(now)

    def guess(self, record: Record, reply_bytes: int) -> Usage:
        """For a call that was billed, and whose usage never came whole."""
        self._budgeting.notices.once(
            "A call's usage never came, or came only in part, so the budgets count an estimate."
        )
        likely = self.bounds.likely
        usage = record.usage or likely
        seen = reply_bytes // (STREAM_BYTES_PER_TOKEN if record.streamed else BYTES_PER_TOKEN)
        if self._parsed.output_limit is not None:
            seen = min(seen, self._parsed.output_limit)
        return replace(usage, output=max(usage.output, likely.output, seen))

    def settle(self, record: Record | None) -> None:
        """Give way to what the record counts, which is nothing if it was not assessed."""
        self._replace_with(self._budgeting.bill(self._parsed, record))

    def leave(self, name: str, pending: Record | None) -> None:
        """The work goes on at the provider, so the hold stays until some process releases it."""
        budgeted = pending.budgeted if pending else None
        likely = Spent(budgeted.tokens, budgeted.picodollars) if budgeted else Spent()
        estimate = Estimate(likely, self._estimate.most.at_least(likely))
        at = budgeted.at if budgeted else self._budgeting.clock()
        payer = self._budgeting.payer_at_end(self._parsed)
        hold = self._budgeting.spending.hold(payer, estimate, at, AWAITED)
        self._replace_with(noted(name, hold))

    def _replace_with(self, changes: list[Change]) -> None:
        budgeting = self._budgeting
        budgeting.open_holds.discard(self)
        with self._lock:
            old, self._changes = self._changes, []
        try:
            budgeting.spending.swap(old, changes, budgeting.clock())
        except Exception as error:
            budgeting.notices.fault("A call stays in the budgets at its estimate", error)


def _payer(parsed: Parsed) -> Payer:
    session = parsed.hints.session or parsed.conversation.id
    return Payer(f"{parsed.account:016x}", parsed.hints.tenant, session, parsed.kind == "ping")


def bounds_by_size(parsed: Parsed, output_limit: int | None) -> Bounds:
    """For a request whose prompt is not read."""
    stated = parsed.headers.get("content-length", "")  # the proxy does not read every body
    tokens = max(len(parsed.body), int(stated) if stated.isdecimal() else 0) // BYTES_PER_TOKEN
    output = OUTPUT_IF_UNLIMITED if output_limit is None else output_limit
    likely = Usage(uncached=tokens, output=min(output, USUAL_OUTPUT))
    return Bounds(likely, Usage(uncached=round(tokens * INPUT_MARGIN), output=output))


def bounds_of(planned: Planned, likely: Usage | None = None, tier: str | None = None) -> Bounds:
    """All that budgets know of the planner. `likely` is for a caller that knows better."""
    parsed, real = planned.parsed, planned.decision and planned.decision.real
    by_size = bounds_by_size(parsed, parsed.output_limit)
    if likely is None and planned.prompt is not None:
        layout, output = planned.layout, by_size.likely.output
        stored = _stored_tokens(parsed)
        plain = Usage(uncached=layout.total + stored, output=output)
        likely = real.bill.usage(layout, output) if real and not parsed.stateful else plain
    likely = likely or by_size.likely

    # At worst the cache has lost everything, and all of the prompt is written.
    tokens, output = round(likely.total_input * INPUT_MARGIN), by_size.most.output
    if _has_unseen_input(planned):
        tokens += UNSEEN_INPUT
    written = [each.lifetime for each in (*real.marking.markers, *real.bill.writes)] if real else []
    if real and real.bill.kept and not real.bill.is_free:
        written.append(real.marking.lifetime or parsed.rules.lifetimes[0])
    dearest = max(written, key=lambda lifetime: lifetime.write, default=None)
    if dearest is None or dearest.write <= 1:
        return Bounds(likely, Usage(uncached=tokens, output=output), tier)
    return Bounds(likely, Usage(cache_write_by_ttl={dearest.name: tokens}, output=output), tier)


def _stored_tokens(parsed: Parsed) -> int:
    """The part of its prompt that the provider keeps."""
    return parsed.before.fingerprint.tokens if parsed.stateful and parsed.before else 0


def _has_unseen_input(planned: Planned) -> bool:
    if planned.parsed.stateful and not _stored_tokens(planned.parsed):
        return True
    blocks = planned.layout.blocks if planned.prompt else []
    has_media = bool(blocks) and blocks[-1].opaque > 0
    return has_media and any(each.kind is Kind.DOCUMENT and each.opaque for each in blocks)
