"""Sends each ping when it is due, from one daemon thread that runs only while some are planned."""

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

_lock = ProcessLock()
_watched: WeakSet[Runtime] = WeakSet()
_planned: dict[Runtime, bool] = {}  # those with pings to send, and whether their prices are loaded
in_each_child(_planned.clear)


def keep_time_for(runtime: Runtime) -> None:
    """From now on, give each of this runtime's pings to its `Sender` when it is due."""
    with _lock:
        if runtime.settings.keep_alive and runtime not in _watched:
            _watched.add(runtime)
            runtime.engine.watch_pings(partial(_wake, ref(runtime)))


def _wake(watched: "ref[Runtime]") -> None:
    if (runtime := watched()) is not None:
        with _lock:
            _planned.setdefault(runtime, False)
        _routine.use(hurry=True)


def _step() -> float | None:
    waits = {}
    for runtime, has_prices in _planned.copy().items():
        if not has_prices:
            with LEDGER_WORK:  # a child that is forked in the middle of an import would hang
                runtime.engine.services.keep_alive.load_prices()
        with _lock:
            if (due := runtime.engine.next_ping_at()) is None:
                _planned.pop(runtime, None)
            else:
                _planned[runtime], waits[runtime] = True, due - runtime.engine.clock()
    _send_due([runtime for runtime, wait in waits.items() if wait <= 0])
    return max(0, min(_LONGEST_WAIT, *waits.values())) if waits else None


def _send_due(runtimes: list[Runtime]) -> None:
    for exchange in {runtime.engine.exchange for runtime in runtimes}:
        exchange.sync()  # another worker may have served the conversation since
    for runtime in runtimes:
        for ping in runtime.engine.due_pings():
            send = cast(Sender | None, ping.sender)
            # A thread each, so that a slow ping makes no other late.
            if send is None or not start_thread("ping", partial(send, ping)):
                ping.withdraw()


_routine = Routine("pinger", _step, every=0, lull=0)
