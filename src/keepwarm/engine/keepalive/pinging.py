"""When pings start and stop. The planner has already decided how many would pay."""

import math
from collections.abc import Iterator
from os import urandom
from threading import RLock

from msgspec.structs import replace

from keepwarm.accounting.budgets import PING_CAP
from keepwarm.accounting.record import Record
from keepwarm.engine.budgeting import Budgeting, Hold, bounds_of
from keepwarm.engine.faults import Listeners
from keepwarm.engine.keepalive.payback import book, cost_of
from keepwarm.engine.keepalive.schedule import STUB_TOKENS, Schedule, Schedules, schedule_for
from keepwarm.engine.memory import Memory
from keepwarm.engine.parallel import Wake
from keepwarm.engine.values import Planned
from keepwarm.errors import BudgetExceeded
from keepwarm.planning.balances import Booking
from keepwarm.planning.lesson import Lesson
from keepwarm.settings import Settings

_ACCOUNT_ERRORS = (401, 402, 403, 429)
_ASK_AGAIN = 0.5  # seconds, while open calls hold the room that a ping needs


class KeepAlive:
    """Its lock is never held while prices are looked up, or the memory's is taken."""

    def __init__(self, settings: Settings, memory: Memory, budgeting: Budgeting) -> None:
        notices = memory.notices
        self._idle_seconds = settings.keep_alive_idle_seconds
        self._memory, self._budgeting = memory, budgeting
        self.watchers: Listeners[Wake] = Listeners(notices, "The pings' clock could not be woken")
        self._notices = notices
        self._schedules = Schedules()
        self._lock = RLock()

    def after_fork(self) -> None:
        """The parent goes on sending its own pings."""
        self._schedules, self._lock = Schedules(), RLock()

    def next_at(self) -> float | None:
        with self._lock:
            return self._schedules.next_at()

    def overtake(self, lesson: Lesson) -> None:
        with self._lock:
            self._schedules.overtake(lesson)

    def start(self, planned: Planned, headers: dict[str, str], sender: object) -> Schedule | None:
        """Schedule the pings of a call that was accepted, if the planner wants any."""
        if (schedule := schedule_for(planned, headers, sender, self._idle_seconds)) is None:
            return None
        with self._lock:
            is_earliest = self._schedules.add(schedule)
        if is_earliest:
            self.watchers.tell()
        return schedule

    def stop(self, schedule: Schedule) -> None:
        with self._lock:
            self._schedules.drop(schedule)

    def load_prices(self) -> None:
        """The first look-up is slow, and should not come out of a ping's few seconds of margin."""
        with self._lock:
            schedules = self._schedules.all()[:1]
        try:
            for schedule in schedules:
                self._budgeting.price(schedule.ping.parsed, schedule.usage)
        except Exception as error:
            self._notices.fault("Prices could not be loaded for pings", error)

    def take_due(self, now: float) -> Iterator[tuple[Schedule, Planned, Hold]]:
        """The pings whose time has come, each with its cost reserved."""
        for schedule in self._due(now):
            try:
                if not (self._is_wanted(schedule, now) and (ping := self._reserve(schedule, now))):
                    self.stop(schedule)
                    continue
            except BudgetExceeded as refusal:
                self._refused(schedule, refusal, now)
            except Exception as error:
                self.stop(schedule)
                self._notices.fault("A ping was not sent", error)
            else:
                self._sent(schedule, now)
                yield schedule, *ping

    def _is_wanted(self, schedule: Schedule, now: float) -> bool:
        with self._memory.lock, self._lock:
            credit = self._memory.balances.credit(schedule.toolset, now)
            moved_on = self._memory.has_moved_on(schedule.conversation)
            return not moved_on and self._schedules.affords(schedule, credit)

    def _reserve(self, schedule: Schedule, now: float) -> tuple[Planned, Hold] | None:
        parsed = replace(schedule.ping.parsed, id=urandom(16).hex(), at=now)
        ping, usage, tier = (
            replace(schedule.ping, parsed=parsed),
            schedule.usage,
            schedule.service_tier,
        )
        hold = self._budgeting.hold_for(parsed, lambda: bounds_of(ping, usage, tier))
        if hold is None or self._budgeting.price(parsed, usage, tier) is None:
            self._notices.once(
                f"Model {parsed.model!r} is not kept warm: with no price, pings cannot be capped."
            )
            return None
        hold.take()
        return ping, hold

    def _due(self, now: float) -> list[Schedule]:
        taken = []
        with self._lock:
            for schedule in self._schedules.all():
                if schedule.due > now:
                    continue
                # After a sleep, or a ping that was never answered, another would only write.
                if now >= schedule.used + schedule.seconds or schedule.in_flight:
                    self._schedules.drop(schedule)
                else:
                    schedule.not_before = math.inf
                    taken.append(schedule)
        return taken

    def _sent(self, schedule: Schedule, now: float) -> None:
        with self._lock:
            schedule.expired_at, schedule.used = schedule.used + schedule.seconds, now
            schedule.left, schedule.in_flight, schedule.not_before = schedule.left - 1, True, now
            schedule.is_funded = True
            if not schedule.goes_on:
                self._schedules.drop(schedule)
        if not schedule.ping.parsed.projects:  # else it is booked with the imagined ones
            book(self._memory, now, Booking(schedule.toolset, -schedule.cost))

    def _refused(self, schedule: Schedule, refusal: BudgetExceeded, now: float) -> None:
        if refusal.for_now:
            schedule.not_before = now + _ASK_AGAIN
            return
        self.stop(schedule)
        if refusal.setting == PING_CAP:
            self._notices.once("Pings have reached keep_alive_daily_usd, and resume at 00:00 UTC.")

    def finished(self, schedule: Schedule, record: Record) -> None:
        """Hear how the schedule's real call, or one of its pings, ended."""
        try:
            if record.kind == "ping":
                self._ping_finished(schedule, record)
            elif not schedule.confirm(record, record.usage):
                self.stop(schedule)
        except Exception as error:
            self.stop(schedule)
            self._notices.fault("Pings for a conversation were stopped", error)

    def _ping_finished(self, schedule: Schedule, record: Record) -> None:
        usage, schedule.in_flight = record.usage, False
        record.estimated_input = schedule.total
        renewed = (
            usage is not None
            and usage.cache_read >= schedule.tokens / 2
            and usage.cache_write <= max(usage.cache_read / 10, STUB_TOKENS)
        )
        if not renewed:
            self.stop(schedule)
        if usage is not None:
            saved = schedule.cost - cost_of(usage, schedule.ping.parsed.rules)
            book(self._memory, record.at, Booking(schedule.toolset, saved, renewed))
        if record.status in _ACCOUNT_ERRORS:
            self._notices.once(f"A ping got status {record.status}, so its account's were stopped.")
            with self._lock:
                for other in self._schedules.all():
                    if other.ping.parsed.account == schedule.ping.parsed.account:
                        self._schedules.drop(other)
