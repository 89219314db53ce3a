"""Placement with no evidence: the tail, the last write, the system text and the tools."""

from collections.abc import Iterator

from keepwarm.planning.layout import Mark
from keepwarm.planning.plan import Plan, Situation
from keepwarm.providers.rules import Control


class FixedPlanner:
    def plan(self, situation: Situation) -> Plan:
        layout = situation.layout
        control = layout.rules.control
        lifetime = situation.lifetime or layout.rules.lifetimes[0]
        if control is Control.NONE:
            return Plan()
        if control in (Control.AUTOMATIC, Control.REQUEST_MARKER):
            return Plan(lifetime=lifetime)
        if control is Control.OPTIONAL_MARKERS and not situation.theirs:
            return Plan()
        taken = {mark.index for mark in situation.theirs}
        places = [
            index
            for index in dict.fromkeys(_places(situation))
            if index is not None and index not in taken and layout.long_enough(index)
        ]
        places = sorted(places[: situation.slots])
        if control is Control.BREAKPOINTS:
            return Plan(marks=tuple(Mark(index, lifetime) for index in places), lifetime=lifetime)
        return Plan(marks=tuple(Mark(index, situation.legal(index, lifetime)) for index in places))


def _places(situation: Situation) -> Iterator[int | None]:
    """Most valuable first, for when the caller has left few slots."""
    layout = situation.layout
    tail = layout.markable_before(len(layout.blocks))
    if tail is not None and layout.rules.control is not Control.BREAKPOINTS:
        yield tail
        # After a restart nothing is known to be held, but the last turn's end is a good guess.
        last_write = max([*situation.held, layout.previous_turn or 0])
        marked = [tail, *(mark.index for mark in situation.theirs)]
        if last_write in layout.messages and not any(layout.reaches(m, last_write) for m in marked):
            yield layout.markable_before(min(last_write, tail) + 1)
    stable = layout.system.stop if situation.stable is None else situation.stable + 1
    yield layout.markable_before(stable, layout.system.start)
    yield layout.markable_before(layout.tools.stop)
