"""Limits the total time that one call waits for stores, such as Redis and the budgets' file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

SECONDS = 2.0


class Patience:
    def __init__(self, seconds: float | None = None) -> None:
        self.left = SECONDS if seconds is None else seconds

    def __call__(self, step: Callable[[], T]) -> T:
        """Run a step, whose waits come out of this allowance."""
        token = _current.set(self)
        try:
            return step()
        finally:
            _current.reset(token)


_current: ContextVar[Patience | None] = ContextVar("keepwarm_patience", default=None)


@contextmanager
def waiting(at_most: float) -> Iterator[float]:
    """Gives the seconds that the block may wait, and takes those that it does."""
    patience, began = _current.get() or Patience(), time.monotonic()
    allowed = max(0, min(at_most, patience.left))
    try:
        yield allowed
    finally:
        patience.left -= min(allowed, time.monotonic() - began)
