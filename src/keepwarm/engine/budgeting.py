"""What a call may cost before it goes, and what counts toward the budgets once it has ended."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from threading import Lock

from msgspec.structs import replace

from keepwarm.accounting.budgets import (
    HOLD_SECONDS,
    Budget,
    Estimate,
    Payer,
    Reservation,
    Spending,
    spent,
)
from keepwarm.accounting.counters import Counters, Spent
from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Flag, Record
from keepwarm.bounded import Bounded
from keepwarm.engine.faults import Notices
from keepwarm.engine.values import Parsed, Planned
from keepwarm.errors import BudgetExceeded
from keepwarm.formats.blocks import Kind
from keepwarm.formats.usage import Usage
from keepwarm.settings import Settings

INPUT_MARGIN = 1.25  # tokens are estimated from bytes
OUTPUT_IF_UNLIMITED = 4096  # tokens reserved for a request that sets no limit of its own
USUAL_OUTPUT = 1024  # tokens counted for a reply of unknown length, which may hide its thinking
STREAM_BYTES_PER_TOKEN = 25  # most of a stream is the events around the text
BYTES_PER_TOKEN = 4
UNSEEN_INPUT = 100_000  # tokens reserved for a file, or a stored history, of unknown length
UNKNOWN_PRICES = Decimal("5e-6"), Decimal("25e-6")  # reserved for a token in, and for one out
LONGEST_CALL = 3600  # seconds, after which an open call has been forgotten by its caller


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
        self.open_tabs: set[Tab] = set()
        self.on_reserving: Callable[[Budgeting], None] = lambda _: None
        # Whether a keepwarm proxy writes a call for us: to "ledger", or to a budget by its setting.
        self.proxy_keeps: Callable[[Parsed, str], bool] = lambda call, store: False
        self._renewed_at = 0.0
        self._prices = prices
        limits = settings.budgets
        self._limits_tenants = (limits.tenant_tokens, limits.tenant_usd) != (None, None)
        self._in_dollars = any(limit.endswith("_usd") for limit in limits.given())
        # By endpoint and model: the one that answered, since a deployment's name has no price.
        self._served: Bounded[tuple[str, str], str | None] = Bounded(1024)

    def tab_for(self, planned: Planned, likely: Usage | None = None) -> "Tab | None":
        """None where no budget applies."""
        if self._limits_tenants and planned.parsed.hints.tenant is None:
            self.notices.once(
                "A call has no tenant, so the tenant budget does not apply to it. A hints block "
                "does not reach a thread pool, nor an endpoint from a sync FastAPI dependency. "
                "There, use the client that keepwarm.wrap(client, tenant=...) returns."
            )
        budgets = self._budgets_of(planned.parsed)
        return Tab(self, budgets, planned, likely or _likely(planned)) if budgets else None

    def charge(self, bills: Sequence[tuple[Parsed, Record]]) -> None:
        """Count what was spent with no tab."""
        due = []
        for parsed, record in bills:
            budgets = self.to_charge(parsed, self._budgets_of(parsed))
            if budgets and (record.usage is not None or record.reported_cost is not None):
                usage = record.usage or Usage()
                usd = self.cost(parsed, record, usage)
                due += [(record.id, budget, spent(usage, usd)) for budget in budgets]
        if due:
            self.spending.charge(due, self.clock())

    def to_charge(self, parsed: Parsed, budgets: Sequence[Budget]) -> list[Budget]:
        return [each for each in budgets if not self.proxy_keeps(parsed, each.setting)]

    def _budgets_of(self, parsed: Parsed) -> list[Budget]:
        session = parsed.hints.session or parsed.conversation.id
        payer = Payer(f"{parsed.account:016x}", parsed.hints.tenant, session, parsed.kind == "ping")
        return self.spending.budgets_for(payer, parsed.at)

    def renew(self) -> None:
        """Keep the holds of open calls. Between calls, something has to call this now and then."""
        now = self.clock()
        if abs(now - self._renewed_at) >= HOLD_SECONDS / 4:
            self._renewed_at = now
            for tab in self.open_tabs.copy():
                tab.renew(now)

    def price_at_most(self, parsed: Parsed, usage: Usage) -> Decimal | None:
        """Until its first reply, a deployment's name may stand for any model."""
        price = self.price(parsed, usage)
        if price is None and (parsed.endpoint.origin, parsed.model) not in self._served:
            return usage.total_input * UNKNOWN_PRICES[0] + usage.output * UNKNOWN_PRICES[1]
        return price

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

    def cost(self, parsed: Parsed, record: Record, usage: Usage) -> Decimal | None:
        """Also under a limit in tokens: another process may limit the same total in dollars."""
        if (record.usage or record.served_model) and Flag.MODEL_FALLBACK not in record.flags:
            self._served.put((parsed.endpoint.origin, parsed.model), record.served_model)
        if (usage is record.usage or record.usage is None) and record.cost is not None:
            return record.cost
        if record.cost is not None and (guess := record.price_of(usage)) is not None:
            # The reply was cut short, after it had shown its tier, its region or some fees.
            return max(record.cost, record.cost + guess - (record.price_of(record.usage) or 0))
        # Also for a service tier that has no price: the standard one is nearer than nothing.
        if (cost := self.price(parsed, usage)) is None and self._in_dollars:
            self.notices.once(
                f"Model {record.model!r} has no price, so its calls do not count toward a dollar "
                "budget. Give it a price in the settings, or set a budget in tokens."
            )
        return cost


class Tab:
    """One call's claim on its budgets. `reserve` and `settle` may wait for prices and a store."""

    def __init__(
        self, budgeting: Budgeting, budgets: list[Budget], planned: Planned, likely: Usage
    ) -> None:
        self.is_admitted = False
        self.service_tier: str | None = None  # where it is known beforehand
        self._budgeting, self._budgets, self._parsed = budgeting, budgets, planned.parsed
        self._likely, self._most = likely, _at_most(planned, likely)
        self._in_dollars = any(budget.usd is not None for budget in budgets)
        self._reservation: Reservation | None = None
        self._lock = Lock()  # between renewing and settling
        self._bill: tuple[Record, Usage] | None = None

    def reserve(self) -> None:
        """Raises nothing but `BudgetExceeded`."""
        if self.is_admitted:
            return
        parsed, budgeting = self._parsed, self._budgeting
        try:
            budgeting.renew()
            self._reservation = budgeting.spending.reserve(
                self._budgets, self._estimate(), budgeting.clock(), relayed=bool(parsed.relayed)
            )
            budgeting.open_tabs.add(self)
            budgeting.on_reserving(budgeting)
        except BudgetExceeded:
            raise
        except Exception as error:
            budgeting.notices.fault("A call was not checked against the budgets", error)
            self._reservation = Reservation(self._budgets, Spent(), ())
        self.is_admitted = True

    def renew(self, now: float) -> None:
        with self._lock:
            if self._reservation is None or now > self._parsed.at + LONGEST_CALL:
                self._budgeting.open_tabs.discard(self)
            else:
                self._reservation = self._budgeting.spending.renew(self._reservation, now)

    def close(self, record: Record, reply_bytes: int) -> None:
        """The call was sent and has ended. An HTTP error is free, and anything else is billed."""
        if record.usage is not None and not record.partial:
            self._bill = record, record.usage
        elif record.status is None or 200 <= record.status < 300:
            self._bill = record, _guess(self._parsed, record, self._likely, reply_bytes)
            record.flags += (Flag.ESTIMATED,)
            self._budgeting.notices.once(
                "A call's usage never came, or came only in part, so the budgets count an estimate."
            )

    def expect_later(self, record: Record) -> None:
        """In place of `close`, for a call whose usage a later request will read."""
        self._bill = record, self._likely

    def waive(self) -> None:
        self._bill = None

    def settle(self, prepays: str | None = None) -> None:
        """`prepays` is the row whose real cost is to replace this one."""
        budgeting, cost = self._budgeting, Spent()
        budgeting.open_tabs.discard(self)
        with self._lock:
            reservation, self._reservation = self._reservation, None
        if reservation is None:
            return
        try:
            if self._bill is not None:
                record, usage = self._bill
                cost = spent(usage, budgeting.cost(self._parsed, record, usage))
            budgets = budgeting.to_charge(self._parsed, self._budgets)
            budgeting.spending.settle(reservation, cost, budgeting.clock(), budgets)
            if prepays is not None:
                budgeting.spending.prepay(prepays, budgets, cost, budgeting.clock())
        except Exception as error:
            budgeting.notices.fault("A call stays in the budgets at its estimate", error)

    def _estimate(self) -> Estimate:
        budgeting, parsed, likely, most = self._budgeting, self._parsed, None, None
        if self._in_dollars:
            likely = budgeting.price(parsed, self._likely, self.service_tier)
            most = budgeting.price_at_most(parsed, self._most)
        at_least = spent(self._likely, likely)
        return Estimate(at_least, spent(self._most, most).at_least(at_least))


def _likely(planned: Planned) -> Usage:
    parsed = planned.parsed
    output = min(_output_limit(parsed), USUAL_OUTPUT)
    if planned.prompt is None:
        return Usage(uncached=len(parsed.body) // BYTES_PER_TOKEN, output=output)
    layout = planned.view.layout
    if planned.expected is not None:
        return planned.expected.usage(layout, layout.total, output)
    stored = (parsed.before and parsed.before.tokens) or 0  # the part that the provider keeps
    return Usage(uncached=layout.total + stored, output=output)


def _guess(parsed: Parsed, record: Record, likely: Usage, reply_bytes: int) -> Usage:
    usage = record.usage or likely
    seen = reply_bytes // (STREAM_BYTES_PER_TOKEN if record.streamed else BYTES_PER_TOKEN)
    if parsed.output_limit is not None:
        seen = min(seen, parsed.output_limit)
    return replace(usage, output=max(usage.output, likely.output, seen))


def _at_most(planned: Planned, likely: Usage) -> Usage:
    """The cache may have lost everything, and then all of the prompt is written."""
    tokens, output = round(likely.total_input * INPUT_MARGIN), _output_limit(planned.parsed)
    if _has_unseen_input(planned):
        tokens += UNSEEN_INPUT
    written = [mark.lifetime for mark in planned.expected.writes] if planned.expected else []
    dearest = max(written, key=lambda lifetime: lifetime.write, default=None)
    if dearest is None or dearest.write <= 1:
        return Usage(uncached=tokens, output=output)
    return Usage(cache_write_by_ttl={dearest.name: tokens}, output=output)


def _has_unseen_input(planned: Planned) -> bool:
    if planned.parsed.stateful and not (planned.parsed.before and planned.parsed.before.tokens):
        return True
    blocks = planned.view.layout.blocks if planned.prompt else []
    has_media = bool(blocks) and blocks[-1].after_media
    return has_media and any(each.kind is Kind.DOCUMENT and each.after_media for each in blocks)


def _output_limit(parsed: Parsed) -> int:
    return OUTPUT_IF_UNLIMITED if parsed.output_limit is None else parsed.output_limit
