"""`hold_parallel`: while one call writes a prefix to the cache, others that share it wait."""

from collections.abc import Callable
from threading import RLock

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.engine.faults import Listeners, Notices
from keepwarm.planning.decisions import Decision, StandDown

Wake = Callable[[], object]


class Gate(Struct, eq=False):
    """Where other calls wait for one that is in flight."""

    names: list[int]  # the entries that it writes; or its application, whose balance awaits a bill
    until: float  # after which nobody new waits here
    opens_at_end: bool  # of the reply, and not at its start
    waiting: Listeners[Wake]


class Gates:
    def __init__(self, seconds: float, notices: Notices) -> None:
        self._seconds = seconds
        self._notices = notices
        self._lock = RLock()
        self._closed: Bounded[int, Gate] = Bounded(16_384)  # by each of their names
        self._written: Bounded[int, float] = Bounded(4096)  # when each entry became readable

    def enter(self, decision: Decision, wake: Wake | None, now: float) -> list[Gate] | None:
        """None if the call has to wait for `wake`. Else the gates that it closes behind it."""
        with self._lock:
            gates = map(self._closed.get, _awaited(decision))
            if ahead := next((gate for gate in gates if gate and gate.until > now), None):
                if wake is None:
                    return []
                ahead.waiting.add(wake)
                return None
            at_end, closed = decision.real.layout.rules.readable_at_end, []
            if entries := self._cold_entries(decision):
                closed.append(self._close(entries, now, at_end))
            if decision.risk:
                closed.append(self._close([decision.question.caller.application], now, True))
            return closed

    def _cold_entries(self, decision: Decision) -> list[int]:
        """Those that the call writes, where they are large enough to wait for."""
        real, layout, began = decision.real, decision.real.layout, decision.question.at
        new = filter(real.is_worth_a_wait, real.bill.kept)
        # One that was written since this call was planned is no longer cold.
        return [layout.ids[at] for at in new if self._written.get(layout.ids[at], -1.0) < began]

    def _close(self, names: list[int], now: float, opens_at_end: bool) -> Gate:
        waiting: Listeners[Wake] = Listeners(self._notices, "A waiting task could not be woken")
        gate = Gate(names, now + self._seconds, opens_at_end, waiting)
        for name in names:
            self._closed.put(name, gate)
        return gate

    def open(self, gate: Gate, written_at: float | None) -> None:
        with self._lock:
            for name in gate.names:
                if self._closed.get(name) is gate:
                    del self._closed[name]
                if written_at is not None:
                    self._written.put(name, written_at)
        gate.waiting.tell()


def _awaited(decision: Decision) -> list[int]:
    """The names of the gates that are worth waiting at: the call's longest prefix first."""
    wanted = decision.wanted
    names = wanted.layout.ids[max(wanted.bill.read, 0) :][::-1] if wanted.bill.kept else []
    if decision.stood_down is StandDown.RISK and wanted.cost < decision.real.cost:
        names.append(decision.question.caller.application)  # its next bill will make room
    return names
