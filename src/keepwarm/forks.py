"""Locks that still work after a fork, and after gevent has patched `threading`.

A lock that a child inherits may be held by a thread that the child does not have. A lock made
before gevent's patch either blocks all greenlets or excludes none. So each lock here is made when
it is first taken, and made again after a fork or a patch.
"""

import logging  # noqa: F401  (its fork hook must be older than ours, to take its lock after ours)
import os
import threading
from collections.abc import Callable
from weakref import WeakMethod, WeakSet

_PATIENCE = 20.0  # seconds; a holder that is stuck must not stop the program from forking


class ProcessLock:
    """Reentrant, and free in a forked child."""

    def __init__(self) -> None:
        self._made: dict[object, threading.RLock] = {}

    @property
    def lock(self) -> "threading.RLock":
        era = _generation, threading.Lock  # gevent replaces the second
        return self._made.get(era) or self._made.setdefault(era, threading.RLock())

    # As properties, so that a `with` block releases the very lock that it took.
    @property
    def __enter__(self) -> Callable[[], object]:
        return self.lock.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self.lock.__exit__


class ForkLock(ProcessLock):
    """A lock that `fork` waits for. `before` is a method that runs under it at each fork.

    A child that was forked in the middle of an import would hang, and one that was forked with a
    SQLite file open would corrupt it.
    """

    def __init__(self, before: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.before = before and WeakMethod(before)
        with _registering:
            _locks.add(self)


_generation = 0  # the forks that led to this process
_locks: WeakSet[ForkLock] = WeakSet()
_registering = ProcessLock()
_held: "dict[int, list[threading.RLock]]" = {}  # by the thread that is forking


def _before() -> None:
    held = _held[threading.get_ident()] = []
    with _registering:
        # One order for all threads, and no call is held up while the slow lock is waited for.
        locks = sorted(_locks, key=lambda each: (each is not LEDGER_WORK, id(each)))
    for each in locks:
        if each.lock.acquire(timeout=_PATIENCE):
            held.append(each.lock)
            if each.before and (before := each.before()):
                before()


def _in_parent() -> None:
    for lock in _held.pop(threading.get_ident(), ()):
        lock.release()


def _in_child() -> None:
    global _generation
    _generation += 1
    _held.clear()


def in_each_child(callback: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)

# Held for all work on a ledger, with the imports and pricing that it needs.
LEDGER_WORK = ForkLock()
