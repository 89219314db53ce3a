"""Lets one call write a cold prefix while those that share it wait."""

from collections.abc import Callable, Iterable
from threading import RLock

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.engine.draft import Draft
from keepwarm.engine.faults import Notices

Wake = Callable[[], object]


class Lead(Struct, eq=False):
    """A call in flight that is writing `entries`."""

    entries: list[int]
    until: float  # after which nobody new waits for it
    to_the_end: bool
    followers: list[Wake] = []


class Leads:
    def __init__(self, seconds: float, notices: Notices) -> None:
        self._seconds = seconds
        self._notices = notices
        self._lock = RLock()
        self._writing: Bounded[int, Lead] = Bounded(16_384)
        self._written: Bounded[int, float] = Bounded(4096)  # when each became readable

    def queue(self, draft: Draft, wake: Wake | None, now: float) -> tuple[bool, Lead | None]:
        """Whether the call now waits for another, and if not, what others may wait for."""
        with self._lock:
            ahead = self._ahead_of(draft, now)
            if ahead is None:
                return False, self._lead(draft, now + self._seconds)
            if wake is not None:
                ahead.followers.append(wake)
            return wake is not None, None

    def _ahead_of(self, draft: Draft, now: float) -> Lead | None:
        """The call that is writing the longest prefix of this one."""
        layout, expected = draft.layout, draft.expected
        if layout is None or expected is None or not expected.writes:
            return None
        leads = map(self._writing.get, reversed(layout.ids[max(expected.read, 0) :]))
        return next((lead for lead in leads if lead and lead.until > now), None)

    def _lead(self, draft: Draft, until: float) -> Lead | None:
        """Claim the entries that this call writes, where they are large enough to wait for."""
        layout, expected = draft.layout, draft.expected
        if layout is None or expected is None:
            return None
        worthwhile = layout.tokens(expected.read) + layout.rules.minimum * (expected.read >= 0)
        entries = [
            layout.ids[mark.index]
            for mark in expected.writes
            if mark.index > expected.read and layout.tokens(mark.index) >= worthwhile
        ]
        # One that was written since this call was planned is no longer cold.
        entries = [each for each in entries if self._written.get(each, -1.0) < draft.at]
        if not entries:
            return None
        lead = Lead(entries, until, draft.rules.readable_at_end)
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
        wake_all(lead.followers, self._notices)


def wake_all(sleepers: Iterable[Wake], notices: Notices) -> None:
    for wake in sleepers:
        try:
            wake()
        except Exception as error:
            notices.fault("A waiting task could not be woken", error)
