"""When pings start and stop. The planner has already decided how many would pay."""

import math
from collections.abc import Iterator
from os import urandom
from typing import TYPE_CHECKING

from msgspec.structs import astuple, replace

from keepwarm.accounting.budgets import PING_CAP
from keepwarm.accounting.record import Flag, Record
from keepwarm.cache.bill import cost_of
from keepwarm.engine.budgeting import Budgeting, Hold, bounds_of
from keepwarm.engine.faults import Listeners
from keepwarm.engine.keepalive.requests import ping_for
from keepwarm.engine.memory import Memory
from keepwarm.engine.parallel import Wake
from keepwarm.engine.values import Parsed, Planned
from keepwarm.errors import BudgetExceeded
from keepwarm.formats.usage import Usage
from keepwarm.planning.decisions import Decision
from keepwarm.planning.lessons import Accepted
from keepwarm.planning.pings import Schedule, Series

if TYPE_CHECKING:
    from keepwarm.engine.services import Services

MAX_BYTES = 64 * 2**20  # of the requests that are kept
_ACCOUNT_ERRORS = (401, 402, 403, 429)
_ASK_AGAIN = 0.5  # seconds, while open calls hold the room that a ping needs
_MILLION = Usage(uncached=10**6)


class Warm(Series, kw_only=True):
    """A series that is really sent."""

    ping: Planned
    usage: Usage  # of a ping that finds its entry
    transport: object  # whatever helps the shell to send it
    expires_at: float  # the entry, unless the next ping arrives
    deadline: float = math.inf  # likewise for the ping that was last given out
    service_tier: str | None = None
    in_flight: bool = False


class KeepAlive:
    """It takes the memory's lock, but never holds it while prices are looked up."""

    def __init__(self, memory: Memory, budgeting: Budgeting) -> None:
        self._memory, self._budgeting, self._notices = memory, budgeting, memory.notices
        self.watchers: Listeners[Wake] = Listeners(self._notices, "The pings' clock was not woken")
        self.after_fork()

    def after_fork(self) -> None:
        """The parent goes on sending its own pings."""
        self._schedule, self._bytes = Schedule[Warm](), 0

    def next_at(self) -> float | None:
        with self._memory.lock:
            first = self._schedule.first()
            return None if first is None or first.due == math.inf else first.due

    def overtake(self, lesson: Accepted) -> None:
        self._schedule.overtake(lesson.at, lesson.conversation, lesson.prefixes)

    def start(self, planned: Planned, headers: dict[str, str], transport: object) -> Warm | None:
        """Schedule the pings of a call that was accepted, if the planner wants any."""
        decision = planned.decision
        if decision is None or (series := decision.real.series(decision.question)) is None:
            return None
        if (found := ping_for(planned, decision, headers)) is None:
            return None
        expiry = series.began + series.seconds
        warm = Warm(
            *astuple(series), ping=found[0], usage=found[1], transport=transport, expires_at=expiry
        )
        with self._memory.lock:
            self._schedule.add(warm)
            self._make_room(len(planned.parsed.body))
            is_first = self._schedule.first() is warm
        if is_first:
            self.watchers.tell()
        return warm

    def _make_room(self, added: int) -> None:
        """The longest idle are the least likely to be wanted again."""
        self._bytes += added
        if self._bytes > MAX_BYTES:
            self._bytes = sum(len(each.ping.parsed.body) for each in self._schedule)
            for each in self._schedule:
                if self._bytes > MAX_BYTES:
                    self._bytes -= len(each.ping.parsed.body)
                    self._schedule.drop(each)

    def stop(self, warm: Warm) -> None:
        with self._memory.lock:
            self._schedule.drop(warm)

    def load_prices(self) -> None:
        """The first look-up is slow, and should not come out of a ping's few seconds of margin."""
        with self._memory.lock:
            first = self._schedule.first()
        try:
            if first is not None:
                self._budgeting.price(first.ping.parsed, first.usage)
        except Exception as error:
            self._notices.fault("Prices could not be loaded for pings", error)

    def take_due(self, now: float) -> Iterator[tuple[Warm, Planned, Hold]]:
        """The pings whose time has come, each with its cost held against the budgets."""
        while (taken := self._next_due(now)) is not None:
            warm, ping = taken
            try:
                hold = self._hold(warm, ping)
            except BudgetExceeded as refusal:
                self._refused(warm, refusal, now)
                continue
            except Exception as error:
                hold = None
                self._notices.fault("A ping was not sent", error)
            with self._memory.lock:
                if hold is None:
                    self._schedule.drop(warm)
                    continue
                warm.deadline, warm.expires_at = warm.expires_at, now + warm.seconds
                warm.in_flight = True
                self._schedule.sent(warm, now)
            yield warm, ping, hold

    def _next_due(self, now: float) -> tuple[Warm, Planned] | None:
        memory = self._memory
        with memory.lock:
            while (warm := self._schedule.first()) is not None and warm.due <= now:
                planned = warm.ping.decision
                assert planned is not None
                # After a sleep, or a ping that was never answered, another would only write.
                is_lost = now >= warm.expires_at or warm.in_flight
                risk = planned.real.cold_cost
                can_bear = risk <= memory.planner.room(warm.sender, 0, now)
                if is_lost or not can_bear or memory.has_moved_on(warm.conversation):
                    self._schedule.drop(warm)
                    continue
                self._schedule.put_off(warm, math.inf)
                question = replace(planned.question, at=now)
                decision = Decision(question, [], planned.options, planned.wanted, risk=risk)
                memory.planner.in_flight.add(decision)
                parsed = replace(warm.ping.parsed, id=urandom(16).hex(), at=now)
                return warm, replace(warm.ping, parsed=parsed, decision=decision)
        return None

    def _hold(self, warm: Warm, ping: Planned) -> Hold | None:
        parsed, usage, tier = ping.parsed, warm.usage, warm.service_tier
        hold = self._budgeting.hold_for(parsed, lambda: bounds_of(ping, usage, tier))
        if hold is None or self._budgeting.price(parsed, usage, tier) is None:
            self._notices.once(
                f"Model {parsed.model!r} is not kept warm: with no price, pings cannot be capped."
            )
            return None
        hold.take()
        return hold

    def _refused(self, warm: Warm, refusal: BudgetExceeded, now: float) -> None:
        with self._memory.lock:
            if refusal.for_now:
                self._schedule.put_off(warm, now + _ASK_AGAIN)
                return
            self._schedule.drop(warm)
        if refusal.setting == PING_CAP:
            self._notices.once("Pings have reached keep_alive_daily_usd, and resume at 00:00 UTC.")

    def finished(self, warm: Warm, record: Record) -> None:
        """Hear how the real call, or one of its pings, ended."""
        usage, rules = record.usage, warm.ping.parsed.rules
        if record.kind == "ping":
            warm.in_flight, record.estimated_input = False, warm.usage.total_input
            was_read = usage is not None and usage.cache_read >= warm.usage.cache_read / 2
            goes_on = (
                was_read
                and usage is not None
                and cost_of(usage, rules) < 2 * cost_of(warm.usage, rules)
            )
        elif goes_on := usage is None:  # a reply that was cut short was still cached
            pass
        elif usage is not None:
            warm.service_tier = record.service_tier
            scale = usage.total_input / max(record.estimated_input, 1)
            warm.usage = replace(warm.usage, cache_read=round(warm.usage.cache_read * scale))
            # Where writes are free, nobody reports them, and the first ping is the test.
            goes_on = rules.lifetimes[0].write == 1 or bool(usage.cache_read or usage.cache_write)
            goes_on &= not {Flag.CACHE_UNREPORTED, Flag.SERVER_TOOLS} & {*record.flags}
        if not goes_on:
            self.stop(warm)
        if record.kind == "ping" and record.status in _ACCOUNT_ERRORS:
            self._notices.once(f"A ping got status {record.status}, so its account's were stopped.")
            with self._memory.lock:
                for other in self._schedule:
                    if other.ping.parsed.account == warm.ping.parsed.account:
                        self._schedule.drop(other)


def token_price(services: "Services", parsed: Parsed) -> float:
    """Dollars for a token of plain input, or 0 if the model has no price."""
    return float(services.budgeting.price(parsed, Usage(uncached=1000)) or 0) / 1000


def daily_cap(services: "Services", parsed: Parsed) -> float:
    """`keep_alive_daily_usd`, in tokens of plain input."""
    price = token_price(services, parsed)
    return float(services.settings.keep_alive_daily_usd) / price if price else 0
