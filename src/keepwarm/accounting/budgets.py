"""Limits on spend. A call reserves what it may cost before it goes, and settles afterwards.

A reservation has two parts. What the call will likely cost is added to the budget's total at once,
so it counts even if the process is killed. The rest, up to the most that the call can cost, is
held under a key of its own that expires unless it is renewed, so a killed process lets it go.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from keepwarm.accounting.counters import Change, Counters, Spent
from keepwarm.errors import BudgetExceeded
from keepwarm.formats.usage import Usage
from keepwarm.settings import Settings

DAY = 86_400
SESSION_IDLE = 30 * DAY  # a session that spends nothing for this long starts afresh
HOLD_SECONDS = 15  # a hold that is not renewed lasts between one and two of these
PING_CAP = "keep_alive_daily"
_PICO = 10**12


def spent(usage: Usage | None, cost: Decimal | None) -> Spent:
    tokens = usage.total_input + usage.output if usage else 0
    picodollars = math.ceil(Fraction(cost) * _PICO) if cost and cost.is_finite() else 0
    return Spent().at_least(Spent(tokens, picodollars))


class Payer(NamedTuple):
    """Whose budgets a call counts toward."""

    account: str
    tenant: str | None
    session: str
    is_ping: bool = False


class Estimate(NamedTuple):
    likely: Spent
    most: Spent


class Budget(NamedTuple):
    """One limit, as it applies to one payer today."""

    setting: str
    who: str
    tokens: int | None
    usd: Decimal | None
    key: str
    expiry: float
    older_key: str | None = None  # where format 1 of the store has a part of the total

    @property
    def keys(self) -> list[str]:
        return [self.key, self.older_key] if self.older_key else [self.key]


class Reservation(NamedTuple):
    budgets: Sequence[Budget]
    counted: Spent  # added to each budget's total
    holds: Sequence[Change]
    relayed: bool = False


class Spending:
    def __init__(self, settings: Settings, counters: Counters) -> None:
        self._settings = settings
        self._counters = counters
        self._has_budgets = bool(settings.budgets.given())
        # A client in front of a proxy holds what the proxy is about to hold again.
        self.is_proxy = False

    def budgets_for(self, payer: Payer, now: float) -> list[Budget]:
        if not (self._has_budgets or payer.is_ping):
            return []
        return [
            each for each in self._candidates(payer, now) if (each.tokens, each.usd) != (None, None)
        ]

    def reserve(
        self, budgets: Sequence[Budget], estimate: Estimate, now: float, *, relayed: bool = False
    ) -> Reservation:
        """Raises `BudgetExceeded` if what is spent and held leaves none in some budget.

        The call's own size does not matter, so a budget is passed by one call at the most.
        `relayed` says that it goes to a keepwarm proxy, which may count it in the same store.
        """
        slot = int(now // HOLD_SECONDS)
        kinds = (False,) if self.is_proxy and not relayed else (False, True)
        held = {
            budget: [_hold(budget, at, kind) for at in (slot - 1, slot) for kind in kinds]
            for budget in budgets
        }
        keys = [key for budget in budgets for key in (*budget.keys, *held[budget])]
        totals = dict(zip(keys, self._counters.read(keys, now), strict=True))
        _check(held, totals, estimate)

        counted = Spent() if relayed else estimate.likely
        holds = _holds_for(budgets, estimate.most - counted, now, relayed)
        changes = [*(Change(budget.key, counted, budget.expiry) for budget in budgets), *holds]
        reservation = Reservation(budgets, counted, holds, relayed)
        # Another call may have taken the same room since the first look.
        for change, total in zip(changes, self._counters.add(changes, now), strict=True):
            totals[change.key] = total - change.by
        try:
            _check(held, totals, estimate)
        except BudgetExceeded:
            self.settle(reservation, Spent(), now, ())
            raise
        return reservation

    def renew(self, reservation: Reservation, now: float) -> Reservation:
        old = reservation.holds
        new = _holds_for(reservation.budgets, old[0].by, now, reservation.relayed) if old else old
        if new != old:
            given_back = (hold._replace(by=-hold.by) for hold in old if hold.expiry > now)
            self._counters.add([*new, *given_back], now)
        return reservation._replace(holds=new)

    def settle(
        self, reservation: Reservation, cost: Spent, now: float, charged: Collection[Budget]
    ) -> None:
        """Put the real cost in the reservation's place, in the budgets that are `charged`."""
        changes = [hold._replace(by=-hold.by) for hold in reservation.holds]
        for budget in reservation.budgets:
            due = cost if budget in charged else Spent()
            changes.append(Change(budget.key, due - reservation.counted, budget.expiry))
        self._counters.add([change for change in changes if change.expiry > now], now)

    def prepay(self, row: str, budgets: Sequence[Budget], paid: Spent, now: float) -> None:
        """Remember an estimate that these budgets have counted, for `charge` to take back."""
        self._counters.add([Change(_prepaid(row, b), paid, b.expiry) for b in budgets], now)

    def charge(self, bills: Sequence[tuple[str, Budget, Spent]], now: float) -> None:
        """Count the costs of rows that hold no reservation."""
        prepaid = self._counters.read([_prepaid(row, budget) for row, budget, _ in bills], now)
        changes = [
            Change(budget.key, cost - paid, budget.expiry)
            for (_, budget, cost), paid in zip(bills, prepaid, strict=True)
        ]
        self._counters.add([change for change in changes if change.expiry > now], now)

    def _candidates(self, payer: Payer, now: float) -> Iterator[Budget]:
        limits, day = self._settings.budgets, int(now // DAY)
        midnight = (day + 1) * DAY
        yield Budget(
            "budgets.session",
            f"Session {payer.session!r}",
            limits.session_tokens,
            limits.session_usd,
            f"session of {payer.account} {(payer.tenant, payer.session)!a}",
            now + SESSION_IDLE,
            older_key=f"session:{payer.session}",
        )
        if payer.tenant is not None:
            who, key = f"Tenant {payer.tenant!r}", f"tenant:{day}:{payer.tenant}"
            tokens, usd = limits.tenant_tokens, limits.tenant_usd
            yield Budget("budgets.tenant", who, tokens, usd, key, midnight)
        tokens, usd = limits.day_tokens, limits.day_usd
        yield Budget("budgets.day", "Today, keepwarm", tokens, usd, f"day:{day}", midnight)
        if payer.is_ping:
            cap = self._settings.keep_alive_daily_usd
            yield Budget(PING_CAP, "Keep-alive", None, cap, f"pings:{day}", midnight)


def _check(held: dict[Budget, list[str]], totals: dict[str, Spent], own: Estimate) -> None:
    def total(keys: list[str]) -> Spent:
        return sum((totals[key].at_least(Spent()) for key in keys), Spent())

    for budget, holds in held.items():
        used = total(budget.keys) + total(holds)
        # Nobody waits for a ping, so it is sent only if its likely cost fits too.
        needed = own.likely.picodollars if budget.setting == PING_CAP else 1
        room = spent(None, budget.usd).picodollars - used.picodollars
        if budget.tokens is not None and used.tokens >= budget.tokens:
            unit, amount = "tokens", f"{used.tokens:,} of {budget.tokens:,} tokens"
        elif budget.usd is not None and room < needed:
            unit, amount = "usd", f"${Decimal(used.picodollars) / _PICO:f} of ${budget.usd:f}"
        else:
            continue
        raise _no_room(budget, unit, amount, total(holds) != Spent())


def _holds_for(budgets: Sequence[Budget], amount: Spent, now: float, relayed: bool) -> list[Change]:
    slot = int(now // HOLD_SECONDS)
    expiry = (slot + 2) * HOLD_SECONDS
    return [Change(_hold(budget, slot, relayed), amount, expiry) for budget in budgets]


def _hold(budget: Budget, slot: int, relayed: bool) -> str:
    return f"{'relayed' if relayed else 'held'}:{slot}:{budget.key}"


def _prepaid(row: str, budget: Budget) -> str:
    return f"prepaid:{row}:{budget.key}"


def _no_room(budget: Budget, unit: str, amount: str, for_now: bool) -> BudgetExceeded:
    including = ", counting the most that open calls may cost" if for_now else ""
    renewal = "" if budget.setting == "budgets.session" else " The budget renews at 00:00 UTC."
    error = BudgetExceeded(
        f"{budget.who} has used {amount} ({budget.setting}_{unit}){including}, "
        f"so keepwarm did not send the call.{renewal}"
    )
    error.for_now, error.setting = for_now, budget.setting
    return error
