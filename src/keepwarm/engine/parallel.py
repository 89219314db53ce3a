"""Lets one call write a cold prefix while those that share it wait."""

from collections.abc import Callable
from threading import RLock

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.engine.faults import Listeners, Notices
from keepwarm.engine.values import Planned
from keepwarm.planning.decisions import StandDown

Wake = Callable[[], object]


class Lead(Struct, eq=False):
    """A call in flight that is writing `entries`."""

    entries: list[int]
    until: float  # after which nobody new waits for it
    to_the_end: bool
    followers: Listeners[Wake]


class Leads:
    def __init__(self, seconds: float, notices: Notices) -> None:
        self._seconds = seconds
        self._notices = notices
        self._lock = RLock()
        self._writing: Bounded[int, Lead] = Bounded(16_384)
        self._written: Bounded[int, float] = Bounded(4096)  # when each became readable

    def queue(self, planned: Planned, wake: Wake | None, now: float) -> tuple[bool, Lead | None]:
        """Whether the call now waits for another, and if not, what others may wait for."""
        with self._lock:
            ahead = self._ahead_of(planned, now)
            if ahead is None:
                return False, self._lead(planned, now + self._seconds)
            if wake is not None:
                ahead.followers.add(wake)
            return wake is not None, None

    def _ahead_of(self, planned: Planned, now: float) -> Lead | None:
        """The call that is writing the longest prefix of this one."""
        if (decision := planned.decision) is None or not decision.wanted.bill.kept:
            return None
        wanted = decision.wanted
        names = wanted.layout.ids[max(wanted.bill.read, 0) :]
        if decision.stood_down is StandDown.RISK:  # the next bill will make room
            names = [decision.question.sender.application, *names]
        leads = map(self._writing.get, reversed(names))
        return next((lead for lead in leads if lead and lead.until > now), None)

    def _lead(self, planned: Planned, until: float) -> Lead | None:
        """Claim the entries that this call writes, where they are large enough to wait for."""
        if (decision := planned.decision) is None:
            return None
        layout, billed, began = planned.layout, decision.real.bill, planned.parsed.at
        worthwhile = layout.tokens(billed.read) + layout.rules.minimum * (billed.read >= 0)
        new = (at for at in billed.kept if at > billed.read and layout.tokens(at) >= worthwhile)
        # One that was written since this call was planned is no longer cold.
        entries = [layout.ids[at] for at in new if self._written.get(layout.ids[at], -1.0) < began]
        to_the_end = layout.rules.readable_at_end
        if not entries and decision.risk:
            entries, to_the_end = [decision.question.sender.application], True
        if not entries:
            return None
        followers: Listeners[Wake] = Listeners(self._notices, "A waiting task could not be woken")
        lead = Lead(entries, until, to_the_end, followers)
        for entry in entries:
            self._writing.put(entry, lead)
        return lead

    def release(self, lead: Lead, written_at: float | None) -> None:
        with self._lock:
            for entry in lead.entries:
                if self._writing.get(entry) is lead:
                    del self._writing[entry]
                if written_at is not None:
                    self._written.put(entry, written_at)
        lead.followers.tell()
