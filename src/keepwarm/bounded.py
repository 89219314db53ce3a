"""A mapping that forgets, so that no amount of traffic makes memory grow."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(OrderedDict[K, V]):
    """Past `capacity`, `put` drops the entry that was put longest ago."""

    def __init__(self, capacity: int, items: Mapping[K, V] = {}) -> None:
        super().__init__(items)
        self.capacity = capacity

    def put(self, key: K, value: V) -> V:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self.capacity:
            self.popitem(last=False)
        return value

    def put_all(self, items: Iterable[tuple[K, V]]) -> None:
        for key, value in items:
            self.put(key, value)
