"""Mappings that drop their oldest items, so that no amount of traffic makes memory grow."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    """Holds the `capacity` entries that were put last, and a few more until it next drops some.

    Another thread may miss a key while it is being put again.
    """

    def __init__(self, capacity: int, items: Mapping[K, V] = {}) -> None:
        super().__init__(items)
        self.capacity = capacity

    def put(self, key: K, value: V) -> V:
        self.pop(key, None)
        self[key] = value
        # A dict is slow to find its first key after many deletions, so it drops several at a time.
        if (excess := len(self) - self.capacity) > self.capacity // 256:
            for oldest in list(islice(self, excess)):
                self.pop(oldest, None)
        return value

    def put_all(self, items: Iterable[tuple[K, V]]) -> None:
        for key, value in items:
            self.put(key, value)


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
