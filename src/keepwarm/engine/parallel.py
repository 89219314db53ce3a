"""Lets one call write a cold prefix while those that share it wait. Not safe across threads."""

from collections.abc import Callable

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.engine.draft import Draft

Wake = Callable[[], object]

# Alibaba's entries can be read only once the reply that wrote them is complete.
_READABLE_AT_END = ("qwen",)


class Lead(Struct, eq=False):
    """A call in flight that is writing `entries`."""

    entries: list[int]
    until: float  # after which nobody new waits for it
    to_the_end: bool
    followers: list[Wake] = []


class Leads:
    def __init__(self) -> None:
        self._writing: Bounded[int, Lead] = Bounded(16_384)
        self._written: Bounded[int, float] = Bounded(4096)  # when each became readable

    def ahead_of(self, draft: Draft, now: float) -> Lead | None:
        """The call that is writing the longest prefix of this one."""
        layout, expected = draft.layout, draft.expected
        if layout is None or expected is None or not expected.writes:
            return None
        leads = map(self._writing.get, reversed(layout.ids[max(expected.read, 0) :]))
        return next((lead for lead in leads if lead and lead.until > now), None)

    def lead(self, draft: Draft, until: float) -> Lead | None:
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
        lead = Lead(entries, until, draft.endpoint.profile in _READABLE_AT_END)
        for entry in entries:
            self._writing.put(entry, lead)
        return lead

    def release(self, lead: Lead, written_at: float | None) -> list[Wake]:
        for entry in lead.entries:
            if self._writing.get(entry) is lead:
                del self._writing[entry]
            if written_at is not None:
                self._written.put(entry, written_at)
        return lead.followers
