"""What the provider's cache is believed to hold."""

from collections.abc import Sequence

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.planning.layout import Layout, Mark


class Held(Struct, frozen=True, gc=False):
    used_at: float
    seconds: int  # its lifetime, which each use renews

    @property
    def expires_at(self) -> float:
        return self.used_at + self.seconds


class Holdings:
    def __init__(self, capacity: int = 30_000) -> None:
        self._entries: Bounded[int, Held] = Bounded(capacity)

    def along(self, layout: Layout) -> dict[int, Held]:
        """The entries written for prefixes of this request, live or not, by block index."""
        entries = self._entries
        return {index: entries[id] for index, id in enumerate(layout.ids) if id in entries}

    def use(self, prefix: int, seconds: int, now: float) -> None:
        known = self._entries.get(prefix)
        if known is not None and known.expires_at > now:
            now, seconds = max(now, known.used_at), max(seconds, known.seconds)
        self._entries.put(prefix, Held(now, seconds))

    def forget(self, prefix: int) -> None:
        self._entries.pop(prefix, None)


def live(entries: dict[int, Held], now: float) -> dict[int, Held]:
    return {index: held for index, held in entries.items() if held.expires_at > now}


def deepest_read(layout: Layout, held: dict[int, Held], marks: Sequence[Mark], far: bool) -> int:
    """The block up to which `marks` would read, or -1. `far`: the look-back has no limit."""
    for index in reversed(held):
        if any(mark.index >= index if far else layout.reaches(mark.index, index) for mark in marks):
            return index
    return -1
