"""Threads for keepwarm's background work, which run only while there is work to do."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from keepwarm.forks import ProcessLock, in_each_child

T = TypeVar("T")

IDLE_AFTER = 30.0  # seconds with no use, after which a routine rests
CROWD = 16  # with more routines awake than this, each rests after one step with no use

_awake: dict["Routine", threading.Event] = {}  # each with the way to end its thread's wait
_hooked: set[Callable[[], None]] = set()
in_each_child(_awake.clear)
in_each_child(_hooked.clear)


def meanwhile(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a thread of its own. Unlike a pool's, that lets Ctrl-C end the process."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


class Routine:
    """Repeats `step` on a thread that lives only while its owner is in use.

    `step` returns the seconds until work that it still has to do, or None. After a lull with no
    such work, `rest` closes the owner's files and sockets, and the thread ends. The next use starts
    another, as does the first use in a forked child.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        rest: Callable[[], None] = lambda: None,
        *,
        every: float,
        lull: float | None = None,
    ) -> None:
        self._name, self._step, self._rest = name, step, rest
        self._every, self._lull = every, lull
        self._lock = ProcessLock()
        self._used_at, self._stopping = 0.0, False

    @property
    def is_awake(self) -> bool:
        return self in _awake

    def use(self, *, hurry: bool = False) -> bool:
        """See that a step follows: at once, with `hurry`. False if no thread can be had."""
        with self._lock:
            self._used_at, self._stopping = time.monotonic(), False
            if (alarm := _awake.get(self)) is None:
                alarm = _awake[self] = threading.Event()
                if not start_thread(self._name, lambda: self._run(alarm)):
                    del _awake[self]
                    return False
            if hurry:
                alarm.set()
            return True

    def stop(self) -> None:
        """Rest after one more step, without waiting for a lull."""
        with self._lock:
            self._stopping = True
            if alarm := _awake.get(self):
                alarm.set()

    def _run(self, alarm: threading.Event) -> None:
        due = None
        while True:
            alarm.wait(self._every if due is None else due)
            self._stay_out_of_children(alarm)
            alarm.clear()
            began, due = time.monotonic(), self._step()
            self._stay_out_of_children(alarm)
            with self._lock:
                if due is None and began - self._used_at > self._longest_lull():
                    del _awake[self]
                    break
        self._rest()

    def _stay_out_of_children(self, alarm: threading.Event) -> None:
        """gevent's threads come through a fork. One that ended in the child would log an error."""
        if _awake.get(self) is not alarm:
            threading.Event().wait()

    def _longest_lull(self) -> float:
        if self._stopping:
            return 0
        if len(_awake) > CROWD:
            return self._every
        return IDLE_AFTER if self._lull is None else self._lull


def start_thread(name: str, work: Callable[[], None]) -> bool:
    """False if the interpreter is shutting down, or is out of threads."""
    try:
        threading.Thread(target=work, name=f"keepwarm-{name}", daemon=True).start()
    except RuntimeError:
        return False
    return True


def when_this_worker_ends(callback: Callable[[], None]) -> None:
    """A multiprocessing child leaves through `os._exit`, which skips atexit."""
    util = sys.modules.get("multiprocessing.util")
    if callback not in _hooked and util and hasattr(util, "Finalize"):
        _hooked.add(callback)
        util.Finalize(None, callback, exitpriority=0)
