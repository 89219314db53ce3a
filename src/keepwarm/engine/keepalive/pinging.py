"""Schedules the pings that are really sent, and stops them. The planner has chosen how many."""

import math
from collections.abc import Iterator
from os import urandom

from msgspec.structs import astuple, replace

from keepwarm.accounting.budgets import PING_CAP
from keepwarm.accounting.record import Flag, Record
from keepwarm.cache.bill import cost_of
from keepwarm.engine.budgeting import Budgeting, Hold, bounds_of
from keepwarm.engine.edits import Planned
from keepwarm.engine.faults import Listeners
from keepwarm.engine.keepalive.requests import ping_for
from keepwarm.engine.memory import Memory
from keepwarm.engine.parallel import Wake
from keepwarm.errors import BudgetExceeded
from keepwarm.formats.reply import Usage
from keepwarm.planning.decisions import Accepted
from keepwarm.planning.pings import Schedule, Series
from keepwarm.providers.rules import Rules

MAX_BYTES = 64 * 2**20  # of the requests that are kept
_ACCOUNT_ERRORS = (401, 402, 403, 429)
_ASK_AGAIN = 0.5  # seconds, while open calls hold the room that a ping needs


class RealSeries(Series, kw_only=True):
    """A series of pings that are really sent, and not only imagined."""

    ping: Planned
    usage: Usage  # of a ping that finds its entry
    sender: object  # given to `prepare`
    expires_at: float  # when the entry is lost, unless the next ping arrives
    deadline: float = math.inf  # by which the ping that was last given out has to be sent
    service_tier: str | None = None
    is_unanswered: bool = False  # that ping is still in flight


class KeepAlive:
    """It takes the memory's lock, but never holds it while prices are looked up."""

    def __init__(self, memory: Memory, budgeting: Budgeting) -> None:
        self._memory, self._budgeting, self._notices = memory, budgeting, memory.notices
        self.watchers: Listeners[Wake] = Listeners(self._notices, "The pings' clock was not woken")
        self.after_fork()

    def after_fork(self) -> None:
        """The parent goes on sending its own pings."""
        self._schedule, self._bytes = Schedule[RealSeries](), 0

    def next_at(self) -> float | None:
        with self._memory.lock:
            first = self._schedule.first()
            return None if first is None or first.due == math.inf else first.due

    def overtake(self, lesson: Accepted) -> None:
        self._schedule.overtake(lesson.at, lesson.names)

    def start(self, planned: Planned, headers: dict[str, str], sender: object) -> RealSeries | None:
        """Schedule the pings of a call that was accepted, if the planner wants any."""
        decision = planned.decision
        if decision is None or (wanted := decision.series(decision.real)) is None:
            return None
        if (found := ping_for(planned, decision, headers)) is None:
            return None
        (ping, usage), expiry = found, wanted.began + wanted.seconds
        series = RealSeries(
            *astuple(wanted), ping=ping, usage=usage, sender=sender, expires_at=expiry
        )
        with self._memory.lock:
            self._schedule.add(series)
            self._make_room(len(planned.parsed.body))
            is_first = self._schedule.first() is series
        if is_first:
            self.watchers.tell()
        return series

    def _make_room(self, added: int) -> None:
        """The longest idle are the least likely to be wanted again."""
        self._bytes += added
        if self._bytes > MAX_BYTES:
            self._bytes = sum(len(each.ping.parsed.body) for each in self._schedule)
            for each in self._schedule:
                if self._bytes > MAX_BYTES:
                    self._bytes -= len(each.ping.parsed.body)
                    self._schedule.drop(each)

    def stop(self, series: RealSeries) -> None:
        with self._memory.lock:
            self._schedule.drop(series)

    def load_prices(self) -> None:
        """The first look-up is slow, and should not come out of a ping's few seconds of margin."""
        with self._memory.lock:
            first = self._schedule.first()
        try:
            if first is not None:
                self._budgeting.price(first.ping.parsed, first.usage)
        except Exception as error:
            self._notices.fault("Prices could not be loaded for pings", error)

    def take_due(self, now: float) -> Iterator[tuple[RealSeries, Planned, Hold]]:
        """The pings whose time has come, each with its cost held against the budgets."""
        while (taken := self._next_due(now)) is not None:
            series, ping = taken
            try:
                hold = self._hold(series, ping)
            except BudgetExceeded as refusal:
                self._refused(series, refusal, now)
                continue
            except Exception as error:
                hold = None
                self._notices.fault("A ping was not sent", error)
            with self._memory.lock:
                if hold is None:
                    self._schedule.drop(series)
                    continue
                series.deadline, series.expires_at = series.expires_at, now + series.seconds
                series.is_unanswered = True
                self._schedule.sent(series, now)
            yield series, ping, hold

    def _next_due(self, now: float) -> tuple[RealSeries, Planned] | None:
        memory, planner = self._memory, self._memory.planner
        with memory.lock:
            while (series := self._schedule.first()) is not None and series.due <= now:
                decision = series.ping.decision
                assert decision is not None
                risk = decision.real.cold_cost
                # After a sleep, or a ping that was never answered, another would only write.
                is_lost = now >= series.expires_at or series.is_unanswered
                if is_lost or memory.has_moved_on(series.conversation):
                    self._schedule.drop(series)
                elif risk <= planner.room(series.caller, 0, now):
                    self._schedule.put_off(series, math.inf)
                    question = replace(decision.question, at=now)
                    planner.in_flight.add(staked := replace(decision, question=question, risk=risk))
                    parsed = replace(series.ping.parsed, id=urandom(16).hex(), at=now)
                    return series, replace(series.ping, parsed=parsed, decision=staked)
                elif planner.in_flight:  # their bills may make room
                    self._schedule.put_off(series, now + _ASK_AGAIN)
                else:
                    self._schedule.drop(series)
        return None

    def _hold(self, series: RealSeries, ping: Planned) -> Hold | None:
        parsed, usage, tier = ping.parsed, series.usage, series.service_tier
        hold = self._budgeting.hold_for(parsed, lambda: bounds_of(ping, usage, tier))
        if hold is None or self._budgeting.price(parsed, usage, tier) is None:
            self._notices.once(
                f"Model {parsed.model!r} is not kept warm: with no price, pings cannot be capped."
            )
            return None
        hold.take()
        return hold

    def _refused(self, series: RealSeries, refusal: BudgetExceeded, now: float) -> None:
        with self._memory.lock:
            if refusal.for_now:
                self._schedule.put_off(series, now + _ASK_AGAIN)
                return
            self._schedule.drop(series)
        if refusal.setting == PING_CAP:
            self._notices.once("Pings have reached keep_alive_daily_usd, and resume at 00:00 UTC.")

    def finished(self, series: RealSeries, record: Record) -> None:
        """Hear how the real call, or one of its pings, ended."""
        usage, rules = record.usage, series.ping.parsed.rules
        if record.kind == "ping":
            series.is_unanswered = False
            if usage is None or not _went_as_planned(usage, series.usage, rules):
                self.stop(series)
        elif usage is not None:  # a reply that was cut short was still cached
            series.service_tier = record.service_tier
            scale = usage.total_input / max(record.estimated_input, 1)
            series.usage = replace(series.usage, cache_read=round(series.usage.cache_read * scale))
            # Where writes are free, nobody reports them, and the first ping is the test.
            is_cached = rules.lifetimes[0].write == 1 or usage.cache_read or usage.cache_write
            if not is_cached or {Flag.CACHE_UNREPORTED, Flag.SERVER_TOOLS} & {*record.flags}:
                self.stop(series)
        if record.kind == "ping" and record.status in _ACCOUNT_ERRORS:
            self._notices.once(f"A ping got status {record.status}, so its account's were stopped.")
            with self._memory.lock:
                for other in self._schedule:
                    if other.ping.parsed.account == series.ping.parsed.account:
                        self._schedule.drop(other)


def _went_as_planned(usage: Usage, planned: Usage, rules: Rules) -> bool:
    is_read = usage.cache_read >= planned.cache_read / 2
    return is_read and cost_of(usage, rules) < 2 * cost_of(planned, rules)
