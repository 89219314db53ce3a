"""Mappings that drop their oldest items, so that no amount of traffic makes memory grow."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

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

    def saved(self) -> dict[K, V]:
        """A copy in the same order. Other threads may go on using the table while it is made."""
        items = {}
        for key in list(self):
            try:
                items[key] = self[key]
            except KeyError:
                continue
        return items


class Weighed(Generic[K, V]):
    """The same for values of very different sizes. `capacity` limits the sum of their weights."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        return self._items[key][0] if key in self._items else None

    def items(self) -> list[tuple[K, V]]:
        return [(key, value) for key, (value, _) in self._items.items()]

    def pop(self, key: K) -> None:
        self._room += self._items.pop(key, (None, 0))[1]

    def put(self, key: K, value: V, weight: int = 1) -> list[V]:
        """Returns the values that were dropped to make room. The newest always stays."""
        self._room += self._items.pop(key, (None, 0))[1] - weight
        self._items[key], dropped = (value, weight), []
        while self._room < 0 and len(self._items) > 1:
            _, (oldest, freed) = self._items.popitem(last=False)
            self._room += freed
            dropped.append(oldest)
        return dropped
