"""Keeps time for a process's pings, on one daemon thread that lives only while some are planned."""

from collections.abc import Callable
from functools import partial
from typing import cast
from weakref import WeakSet, ref

from keepwarm.background import Routine, start_thread
from keepwarm.engine.call import Call
from keepwarm.forks import LEDGER_WORK, ProcessLock, in_each_child
from keepwarm.runtime.process import Runtime

Sender = Callable[[Call], None]  # sends a ping and finishes it, or withdraws it; it may block

# A wait does not count the time that a machine sleeps, so the clock is read again this often.
_LONGEST_WAIT = 5.0


class _Pinger:
    def __init__(self) -> None:
        self.watched: WeakSet[Runtime] = WeakSet()
        self.lock = ProcessLock()
        self._routine = Routine("pinger", self._step, every=0, lull=0)
        self.reset()

    def reset(self) -> None:
        self._planned: set[Runtime] = set()
        self._new: set[Runtime] = set()

    def wake(self, watched: "ref[Runtime]") -> None:
        if (runtime := watched()) is None:
            return
        with self.lock:
            if runtime not in self._planned:
                self._planned.add(runtime)
                self._new.add(runtime)
        self._routine.use(hurry=True)

    def _step(self) -> float | None:
        self._load_prices()
        with self.lock:
            waits = self._waits()
        _send_due([runtime for runtime, wait in waits.items() if wait <= 0])
        return max(0, min(_LONGEST_WAIT, *waits.values())) if waits else None

    def _load_prices(self) -> None:
        with self.lock:
            new, self._new = self._new, set()
        for runtime in new:
            with LEDGER_WORK:  # a child that is forked in the middle of an import would hang
                runtime.engine.services.keep_alive.load_prices()

    def _waits(self) -> dict[Runtime, float]:
        """Seconds until each runtime's next ping. One that has none is let go."""
        waits = {}
        for runtime in self._planned:
            if (due := runtime.engine.next_ping_at()) is not None:
                waits[runtime] = due - runtime.engine.clock()
        self._planned = set(waits)
        self._new &= self._planned
        return waits


def _send_due(runtimes: list[Runtime]) -> None:
    for exchange in {runtime.engine.exchange for runtime in runtimes}:
        exchange.sync()  # another worker may have served the conversation since
    for runtime in runtimes:
        for ping in runtime.engine.due_pings():
            send = cast(Sender | None, ping.sender)
            # A thread each, so that a slow ping makes no other late.
            if send is None or not start_thread("ping", partial(send, ping)):
                ping.withdraw()


_pinger = _Pinger()


def keep_time_for(runtime: Runtime) -> None:
    """From now on, give each of this runtime's pings to its `Sender` when it is due."""
    with _pinger.lock:
        if runtime not in _pinger.watched:
            _pinger.watched.add(runtime)
            runtime.engine.watch_pings(partial(_pinger.wake, ref(runtime)))


in_each_child(_pinger.reset)
