"""The daily dollar cap on pings, kept in counters that workers can share."""

import math
from decimal import Decimal

from keepwarm.accounting.budgets import DAY, Counters, Spent

_PICO = 10**12


class Allowance:
    def __init__(self, daily_usd: Decimal, counters: Counters) -> None:
        self._cap = daily_usd * _PICO
        self._counters = counters

    def reserve(self, usd: Decimal, now: float) -> bool:
        """Count `usd` as spent, if the day has room for it."""
        if self._spent(now) + usd * _PICO > self._cap:
            return False
        self.adjust(usd, now)
        # Another worker may have taken the same room since the first look.
        if self._spent(now) > self._cap:
            self.adjust(-usd, now)
            return False
        return True

    def adjust(self, usd: Decimal, at: float) -> None:
        if usd:
            tomorrow = (at // DAY + 1) * DAY
            self._counters.add({_key(at): tomorrow}, Spent(0, math.ceil(usd * _PICO)), at)

    def _spent(self, now: float) -> int:
        return self._counters.read([_key(now)], now)[0].picodollars


def _key(at: float) -> str:
    return f"pings:{int(at // DAY)}"
