"""Keeps the promise that keepwarm is never much dearer than leaving it out.

A balance is what the caller's own requests would have cost, less what the provider really billed.
keepwarm changes a request only if the balance could bear the worst outcome of the change. So a
wrong estimate, or a wrong model of the provider, can lose only a little.
"""

from collections.abc import Mapping

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.planning.places import Caller

# What may be lost: so many prompts of the usual length, and this share of the caller's own cost.
# The promise is ten prompts and 2%, which leaves room for lengths that were estimated too low.
STAKE = 9
ALLOWANCE = 0.015
CREDIT_HALF_LIFE = 7 * 86_400  # seconds: old savings say little about today's provider
LENGTHS_KEPT = 0.99  # the usual length is a mean over about a hundred prompts
_MINUTE = 60


class Balance(Struct, array_like=True):
    at: float = 0
    saved: float = 0  # with the allowance
    tokens: float = 0
    calls: float = 0
    # Entries that the caller would have written, and keepwarm did not, may yet be missed. This is
    # what that would cost, by the minute in which they would have expired.
    forgone: dict[int, float] = {}
    # A conversation whose history is not the caller's has a rewrite to come, which the caller's
    # would not. By conversation: until when that is so, and what it will cost.
    debts: dict[str, tuple[float, float]] = {}

    def credit(self, now: float) -> float:
        at_risk = sum(cost for minute, cost in self.forgone.items() if minute * _MINUTE > now)
        owed = sum(cost for until, cost in self.debts.values() if until > now)
        return self.faded(now) - at_risk - owed

    def faded(self, now: float) -> float:
        """Savings fade, and debts do not."""
        kept: float = 0.5 ** (max(0.0, now - self.at) / CREDIT_HALF_LIFE)
        return min(self.saved, self.saved * kept)

    def stake(self, tokens: int) -> float:
        """`tokens` is the length of the prompt in hand, if there is one."""
        return STAKE * (self.tokens + tokens) / max(self.calls + bool(tokens), 1)


class Balances:
    """One for each application, and one for its whole cache, which lends the stakes.

    Otherwise a program whose every prompt looked like a new application would get a stake for each.
    """

    def __init__(self, capacity: int, saved: Mapping[int, Balance]) -> None:
        self.by_name = Bounded(capacity, saved)

    def room(
        self, caller: Caller, tokens: int, now: float, risks: list[tuple[Caller, float]]
    ) -> float:
        """An application may spend what it has saved, and as much of a stake as can be lent."""
        mine, shared = self._of(caller)
        saved = mine.credit(now) - sum(risk for other, risk in risks if other == caller)
        lent = shared.credit(now) - sum(n for other, n in risks if other.cache == caller.cache)
        return max(saved, min(saved + mine.stake(tokens), lent + shared.stake(tokens)))

    def stake(self, caller: Caller, tokens: int) -> float:
        return self._of(caller)[0].stake(tokens)

    def has_lost(self, caller: Caller) -> bool:
        return any(each.saved < -each.stake(0) / 2 for each in self._of(caller))

    def book(self, caller: Caller, at: float, own: float, paid: float, tokens: int) -> None:
        for balance in self._kept(caller):
            balance.saved = balance.faded(at) + own * (1 + ALLOWANCE) - paid
            balance.at = max(balance.at, at)
            if tokens:
                balance.tokens = balance.tokens * LENGTHS_KEPT + tokens
                balance.calls = balance.calls * LENGTHS_KEPT + 1

    def forgo(self, caller: Caller, at: float, losses: list[tuple[int, float]]) -> None:
        for balance in self._kept(caller):
            forgone = {when: n for when, n in balance.forgone.items() if when * _MINUTE > at}
            for seconds, cost in losses:
                minute = int((at + seconds) // _MINUTE) + 1
                forgone[minute] = forgone.get(minute, 0) + cost
            balance.forgone = forgone

    def owe(self, caller: Caller, conversation: str, at: float, seconds: int, cost: float) -> None:
        """In place of whatever the conversation owed before."""
        for balance in self._of(caller):
            debts = balance.debts | {conversation: (at + seconds, cost)}
            balance.debts = {name: debt for name, debt in debts.items() if debt[0] > at}

    def owes(self, caller: Caller) -> bool:
        balance = self.by_name.get(caller.cache)
        return bool(balance and balance.debts)

    def _of(self, caller: Caller) -> list[Balance]:
        return [self.by_name.get(name) or Balance() for name in (caller.application, caller.cache)]

    def _kept(self, caller: Caller) -> list[Balance]:
        """Only a lesson may store a balance, or workers would come to hold different ones."""
        names = caller.application, caller.cache
        return list(map(self.by_name.put, names, self._of(caller)))
