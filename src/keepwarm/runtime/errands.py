"""Keeps a call's waiting off the event loop, and renews the budget holds of open calls.

An errand is a step that may block on the budgets' store. An async call runs each on a thread.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any

from keepwarm.accounting.budgets import HOLD_SECONDS
from keepwarm.background import Routine
from keepwarm.engine.budgeting import Budgeting
from keepwarm.engine.call import Call
from keepwarm.forks import ForkLock, in_each_child
from keepwarm.patience import Patience

MOST_THREADS = 256  # each is made only when all the others are waiting for a store


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "keepwarm-errands")


in_each_child(_threads.cache_clear)


class Errands:
    """One call's steps, in order and off its loop. Each runs even if its task is cancelled."""

    def __init__(self) -> None:
        self._patience: Patience | None = None
        self._last: Future[None] | None = None
        self._unheard: Future[None] | None = None

    def take(self, call: Call) -> None:
        """Run that call's steps from now on, with what is left of its patience."""
        if isinstance(call.run_errand, Patience):
            self._patience = call.run_errand
        call.run_errand = self.start

    def start(self, step: Callable[[], None]) -> None:
        earlier, patience, asked_at = self._last, self._patience or Patience(), time.monotonic()

        def run() -> None:
            patience.left -= time.monotonic() - asked_at  # it has waited for a thread
            wait([earlier] if earlier else [])  # which has a thread, as they are given out in order
            patience(step)

        try:
            self._last = self._unheard = _threads().submit(run)
        except RuntimeError:  # the program is ending
            run()

    async def done(self) -> None:
        """Wait for the steps so far, and raise what the last one raised."""
        last, self._unheard = self._unheard, None
        if last is not None:
            await asyncio.shield(asyncio.wrap_future(last))


def finish_errands() -> None:
    """Wait for the steps that any call has started. Later ones get new threads."""
    threads = _threads()
    _threads.cache_clear()
    threads.shutdown()


class Alarm:
    """Ends the wait of a call that is held, from any thread. `loop` is None for a sync client."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._rung: Any = threading.Event() if loop is None else asyncio.Event()

    def ring(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._rung.set) if self._loop else self._rung.set()

    async def wait(self, seconds: float) -> bool:
        """Whether it rang in time."""
        if self._loop is None:
            self._rung.wait(seconds)
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._rung.wait(), seconds)
        in_time: bool = self._rung.is_set()
        self._rung.clear()
        return in_time


def keep_renewing(budgeting: Budgeting) -> None:
    """Have one thread renew the holds of open calls, for as long as there are any."""
    with _renewing_lock:
        _renewing.add(budgeting)
    _renewer.use()


def _renew() -> float | None:
    for budgeting in _renewing.copy():
        budgeting.renew()
    with _renewing_lock:
        _renewing.intersection_update([each for each in _renewing if each.open_holds])
    return HOLD_SECONDS / 3 if _renewing else None


_renewing: set[Budgeting] = set()
_renewing_lock = ForkLock()
_renewer = Routine("holds", _renew, every=HOLD_SECONDS / 3, lull=0)
in_each_child(_renewing.clear)
