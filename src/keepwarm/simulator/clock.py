"""A clock that moves only when told to."""

from datetime import UTC, datetime

START = datetime(2026, 12, 31, tzinfo=UTC).timestamp()


class VirtualClock:
    """Stands in for `time.time`, so that an hour's wait takes no time."""

    def __init__(self, start: float = START) -> None:
        self._now = start

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds

    def set(self, timestamp: float) -> None:
        self._now = timestamp
