"""Limits on spend: what counts toward one, and when a call is refused."""

import logging
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from threading import RLock
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from keepwarm.errors import BudgetExceeded
from keepwarm.settings import Budgets

if TYPE_CHECKING:
    from keepwarm.accounting.record import Record

log = logging.getLogger("keepwarm")

DAY = 86_400
SESSION_IDLE = 30 * DAY  # a session that spends nothing for this long starts afresh
_PICO = 10**12


class Spent(Struct, frozen=True):
    """Whole numbers, so that any store can add them atomically."""

    tokens: int = 0
    picodollars: int = 0


class Counters(Protocol):
    """Running totals by key. Both methods are called from any thread, and never raise."""

    def read(self, keys: Sequence[str], now: float) -> list[Spent]:
        """Each key's total, which is zero once it has expired."""

    def add(self, expiries: Mapping[str, float], spent: Spent, now: float) -> None:
        """Add `spent` to each key, and keep that key until its expiry."""


class MemoryCounters:
    """Counters for one process. Past `limit` keys, the one used longest ago is forgotten."""

    def __init__(self, limit: int = 100_000) -> None:
        self._limit = limit
        self._entries: OrderedDict[str, tuple[Spent, float]] = OrderedDict()
        self._lock = RLock()

    def read(self, keys: Sequence[str], now: float) -> list[Spent]:
        with self._lock:
            return [self._get(key, now) for key in keys]

    def add(self, expiries: Mapping[str, float], spent: Spent, now: float) -> None:
        with self._lock:
            for key, expiry in expiries.items():
                old = self._get(key, now)
                total = Spent(old.tokens + spent.tokens, old.picodollars + spent.picodollars)
                self._put(key, total, expiry)

    def raise_to(self, key: str, spent: Spent, expiry: float, now: float) -> None:
        """Catch up with a total that is kept elsewhere."""
        with self._lock:
            old = self._get(key, now)
            total = Spent(max(old.tokens, spent.tokens), max(old.picodollars, spent.picodollars))
            self._put(key, total, expiry)

    def after_fork(self) -> None:
        self._lock = RLock()

    def _get(self, key: str, now: float) -> Spent:
        entry = self._entries.get(key)
        if entry is None or entry[1] <= now:
            return Spent()
        # A refused session adds nothing, and must not be forgotten for that.
        self._entries.move_to_end(key)
        return entry[0]

    def _put(self, key: str, spent: Spent, expiry: float) -> None:
        self._entries[key] = spent, expiry
        self._entries.move_to_end(key)
        if len(self._entries) > self._limit:
            self._entries.popitem(last=False)


class _Limit(Struct, frozen=True):
    scope: str
    tokens: int | None
    usd: Decimal | None


class Spending:
    """Counts finished calls, and refuses a new one once a budget is spent."""

    def __init__(self, budgets: Budgets, counters: Counters | None = None) -> None:
        limits = (
            _Limit("session", budgets.session_tokens, budgets.session_usd),
            _Limit("tenant", budgets.tenant_tokens, budgets.tenant_usd),
            _Limit("day", budgets.day_tokens, budgets.day_usd),
        )
        self._limits = [each for each in limits if (each.tokens, each.usd) != (None, None)]
        self._counters = MemoryCounters() if counters is None else counters
        self._warned = False

    def check(self, *, session: str, tenant: str | None, now: float) -> None:
        if not self._limits:
            return
        applying = list(self._applying(session, tenant, now))
        totals = self._counters.read([key for _, key, _ in applying], now)
        for (limit, _, _), spent in zip(applying, totals, strict=True):
            usd = Decimal(spent.picodollars) / _PICO
            if limit.tokens is not None and spent.tokens >= limit.tokens:
                unit, used = "tokens", f"{spent.tokens:,} of {limit.tokens:,} tokens"
            elif limit.usd is not None and usd >= limit.usd:
                unit, used = "usd", f"${usd:f} of ${limit.usd:f}"
            else:
                continue
            who = {"session": f"Session {session!r}", "tenant": f"Tenant {tenant!r}"}
            renewal = "" if limit.scope == "session" else " The budget renews at 00:00 UTC."
            raise BudgetExceeded(
                f"{who.get(limit.scope, 'Today, keepwarm')} has used {used} "
                f"(budgets.{limit.scope}_{unit}), so keepwarm did not send the call.{renewal}"
            )

    def add(self, record: "Record") -> None:
        if not self._limits or (record.usage is None and record.reported_cost is None):
            return
        applying = list(self._applying(record.session, record.tenant, record.at))
        if not applying:
            return
        tokens = record.usage.total_input + record.usage.output if record.usage else 0
        in_dollars = any(limit.usd is not None for limit, _, _ in applying)
        spent = Spent(max(tokens, 0), self._picodollars(record) if in_dollars else 0)
        self._counters.add({key: expiry for _, key, expiry in applying}, spent, record.at)

    def after_fork(self) -> None:
        if isinstance(self._counters, MemoryCounters):
            self._counters.after_fork()

    def _applying(
        self, session: str, tenant: str | None, now: float
    ) -> Iterator[tuple[_Limit, str, float]]:
        day = int(now // DAY)
        for limit in self._limits:
            if limit.scope == "day":
                yield limit, f"day:{day}", (day + 1) * DAY
            elif limit.scope == "tenant" and tenant is not None:
                yield limit, f"tenant:{day}:{tenant}", (day + 1) * DAY
            elif limit.scope == "session" and session:
                yield limit, f"session:{session}", now + SESSION_IDLE

    def _picodollars(self, record: "Record") -> int:
        if record.cost is not None and record.cost.is_finite():
            return max(math.ceil(record.cost * _PICO), 0)
        if not self._warned:
            self._warned = True
            log.warning(
                "Model %r has no price, so its calls do not count toward a dollar budget. "
                "Give it a price in the settings, or set a budget in tokens.",
                record.model,
            )
        return 0
