"""Keeps time for a runtime's pings, on a daemon thread that lives only while some are planned."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import cast
from weakref import WeakKeyDictionary, ref

from keepwarm.engine.call import Call
from keepwarm.runtime.process import Runtime
from keepwarm.storage.forks import LEDGER_WORK, in_each_child

Sender = Callable[[Call], None]  # sends a ping and finishes it, or withdraws it; it may block

# A wait does not count the time that a machine sleeps, so the clock is read again this often.
_LONGEST_WAIT = 5.0


class _Pinger:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = ref(runtime)
        self.reset()
        runtime.engine.watch_pings(self._wake)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._running = False

    def _wake(self) -> None:
        with self._lock:
            self._changed.set()
            if not self._running and (runtime := self._runtime()):
                _in_background("keepwarm-pinger", self._run, runtime)
                self._running = True

    def _run(self, runtime: Runtime) -> None:
        engine = runtime.engine
        with LEDGER_WORK:  # a child that is forked in the middle of an import would hang
            engine.keep_alive.load_prices()
        while True:
            with self._lock:
                self._changed.clear()
                if (due := engine.next_ping_at()) is None:
                    self._running = False
                    return
            if (wait := due - engine.clock()) > 0:
                self._changed.wait(min(wait, _LONGEST_WAIT))
                continue
            runtime.sync()  # another worker may have served the conversation since
            for ping in engine.due_pings():
                if not _handed_over(ping):
                    ping.withdraw()


def _handed_over(ping: Call) -> bool:
    # A thread each, so that a slow ping makes no other late.
    with suppress(RuntimeError):  # none to be had, or the program is ending
        if ping.sender is not None:
            _in_background("keepwarm-ping", cast(Sender, ping.sender), ping)
            return True
    return False


def _in_background(name: str, work: Callable[..., None], argument: object) -> None:
    threading.Thread(target=work, args=(argument,), name=name, daemon=True).start()


_pingers: WeakKeyDictionary[Runtime, _Pinger] = WeakKeyDictionary()
_lock = threading.Lock()


def keep_time_for(runtime: Runtime) -> None:
    """From now on, give each of this runtime's pings to its `Sender` when it is due."""
    with _lock:
        if runtime not in _pingers:
            _pingers[runtime] = _Pinger(runtime)


def _in_child() -> None:
    global _lock
    _lock = threading.Lock()
    for pinger in _pingers.values():
        pinger.reset()


in_each_child(_in_child)
