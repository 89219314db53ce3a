"""Limits on spending, kept in counters that processes share.

Every kind of call follows one rule. Until its usage is known, it holds the most that it can cost.
Then the hold is replaced by what was billed, which counts on that day. A call on which the provider
did no work is free, and one whose usage will never be known counts an estimate.

A hold has two parts. The likely cost is added to the budget's total, so it counts even if the
process dies during the call. The rest is kept under a key that expires.
"""

import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from keepwarm.accounting.counters import Change, Counters, Spent
from keepwarm.errors import BudgetExceeded
from keepwarm.formats.reply import Usage
from keepwarm.settings import Settings

DAY = 86_400
SESSION_IDLE = 30 * DAY  # a session that spends nothing for this long starts afresh
HOLD_SECONDS = 15
PING_CAP = "keep_alive_daily"
_PICO = 10**12


def spent(usage: Usage | None, cost: Decimal | None) -> Spent:
    tokens = usage.total_input + usage.output if usage else 0
    picodollars = math.ceil(Fraction(cost) * _PICO) if cost and cost.is_finite() else 0
    return Spent().at_least(Spent(tokens, picodollars))


class Term(NamedTuple):
    """Holds are added up by the period in which they are made, and last through the next one."""

    name: str
    seconds: int

    def key(self, budget: "Budget", at: float) -> str:
        return f"{self.name}:{int(at // self.seconds)}:{budget.key}"

    def end(self, at: float) -> float:
        return (at // self.seconds + 2) * self.seconds


OPEN = Term("held", HOLD_SECONDS)  # for a call in progress, whose process renews the hold
AWAITED = Term("awaited", DAY // 2)  # for work that goes on at the provider after its reply
RELAYED = Term("relayed", HOLD_SECONDS)


class Payer(NamedTuple):
    """Whose budgets a call counts toward."""

    account: str
    tenant: str | None
    session: str
    is_ping: bool = False
    exempt: tuple[str, ...] = ()  # the settings of those that a keepwarm proxy counts it in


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
        limited = (b for b in self._candidates(payer, now) if (b.tokens, b.usd) != (None, None))
        return [budget for budget in limited if budget.setting not in payer.exempt]

    def bill(self, payer: Payer, cost: Spent, at: float) -> list[Change]:
        """The changes that count a cost which became known at that time."""
        return [Change(budget.key, cost, budget.expiry) for budget in self.budgets_for(payer, at)]

    def hold(self, payer: Payer, estimate: Estimate, now: float, term: Term) -> list[Change]:
        """The changes that make a hold. One that lasts past midnight takes tomorrow's room too."""
        likely = Spent() if term is RELAYED else estimate.likely
        changes = self.bill(payer, likely, now)
        today = {change.key for change in changes}
        budgets = (*self.budgets_for(payer, now), *self.budgets_for(payer, now + term.seconds))
        for budget in {each.key: each for each in budgets}.values():
            rest = estimate.most - likely if budget.key in today else estimate.most
            changes.append(Change(term.key(budget, now), rest, term.end(now)))
        return changes

    def admit(self, payer: Payer, estimate: Estimate, now: float, term: Term) -> list[Change]:
        """Make a hold, or raise `BudgetExceeded` if what is spent and held fills some budget.

        The call's own size does not matter, so a budget is passed by one call at the most.
        """
        terms = (OPEN, AWAITED) if self.is_proxy and term is OPEN else (OPEN, AWAITED, RELAYED)
        held = {
            budget: [each.key(budget, at) for each in terms for at in (now - each.seconds, now)]
            for budget in self.budgets_for(payer, now)
        }
        keys = [key for budget, holds in held.items() for key in (budget.key, *holds)]
        totals = dict(zip(keys, self._counters.read(keys, now), strict=True))
        _check(held, totals, estimate)

        # Another call may have taken the same room since the first look.
        hold = self.hold(payer, estimate, now, term)
        for change, total in zip(hold, self._counters.add(hold, now), strict=True):
            totals[change.key] = total - change.by
        try:
            _check(held, totals, estimate)
        except BudgetExceeded:
            self.swap(hold, (), now)
            raise
        return hold

    def swap(self, old: Iterable[Change], new: Iterable[Change], now: float) -> None:
        """Undo some changes and make others, in one step."""
        changes = [*map(_undone, old), *new]
        if live := [each for each in changes if each.expiry > now and each.by != Spent()]:
            self._counters.add(live, now)

    def release(self, name: str, payer: Payer, now: float, keep_estimate: bool) -> None:
        """Undo an `AWAITED` hold that any process made with `noted`, unless one has already."""
        nothing = Estimate(Spent(), Spent())
        times = now - AWAITED.seconds, now
        places = {each.key: each for at in times for each in self.hold(payer, nothing, at, AWAITED)}
        wanted = [
            each
            for key, each in places.items()
            if key.startswith(AWAITED.name) or not keep_estimate
        ]
        amounts = self._counters.read([_note(name, each).key for each in wanted], now)
        found = [
            change._replace(by=amount)
            for change, amount in zip(wanted, amounts, strict=True)
            if amount.at_least(Spent()) != Spent()
        ]
        if found:
            # Of two processes that do this at once, only one brings a note to zero.
            left = self._counters.add([_undone(_note(name, each)) for each in found], now)
            ours = [each for each, rest in zip(found, left, strict=True) if rest == Spent()]
            self.swap(ours, (), now)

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
        used = total([budget.key]) + total(holds)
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


def noted(name: str, hold: list[Change]) -> list[Change]:
    """A hold, with a copy under the name of the work, from which `release` learns its size."""
    return [*hold, *(_note(name, change) for change in hold)]


def _note(name: str, change: Change) -> Change:
    return change._replace(key=f"{name} has {change.key}")


def _undone(change: Change) -> Change:
    return change._replace(by=-change.by)


def _no_room(budget: Budget, unit: str, amount: str, for_now: bool) -> BudgetExceeded:
    including = ", counting the most that open calls may cost" if for_now else ""
    renewal = "" if budget.setting == "budgets.session" else " The budget renews at 00:00 UTC."
    error = BudgetExceeded(
        f"{budget.who} has used {amount} ({budget.setting}_{unit}){including}, "
        f"so keepwarm did not send the call.{renewal}"
    )
    error.for_now, error.setting = for_now, budget.setting
    return error
