"""Requests whose text is at hand, with their times."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

SESSION_GAP, REQUEST_GAP = 60, 15  # seconds, for requests that have no time


class TextRequest(Struct, frozen=True):
    """The URL only names a provider to the engine and the simulator: nothing is sent to it."""

    at: float
    url: str
    body: bytes


class Traffic(Struct, frozen=True):
    requests: Sequence[TextRequest]  # in time order
    bytes_per_token: float | None = None  # None: the model's own rates
    shrink: int = 1  # real tokens for each simulated one

    def __iter__(self) -> Iterator[TextRequest]:
        return iter(self.requests)


class Timetable:
    """Times for requests that have none: sessions start a minute apart, and take 15 s a request."""

    def __init__(self) -> None:
        self._due: dict[str | None, float] = {}

    def next(self, session: str | None) -> float:
        at = self._due.setdefault(session, SESSION_GAP * len(self._due))
        self._due[session] += REQUEST_GAP
        return at
