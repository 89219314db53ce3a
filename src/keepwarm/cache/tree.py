"""The prefixes that have been sent, and the cache entry that each has in every `World`.

A prefix's name is a hash of all its blocks. So a request finds its known prefixes by looking up
their names, and nodes need no links to each other.
"""

from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from itertools import compress, count, islice
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Layout
from keepwarm.lazy import lazy

CAPACITY = 40_000  # nodes
_QUIET = CAPACITY // 100  # an application with no more nodes than this is quiet
_MOST_SPARED = 16  # for one eviction, as a flood of tiny applications all look quiet
_DEEPEST = 32  # known prefixes, which span the last few turns


class Lesson(Struct, frozen=True, tag=True, omit_defaults=True):
    """All that is learned passes through lessons, so an engine learns alike from any worker.

    A lesson holds keyed hashes, times and counts, and no text. Each learner has its own kinds.
    """

    at: float


class World(IntEnum):
    """One way of sending all the traffic. Each leaves its own entries in the cache."""

    REAL = 0  # as it was really sent
    OWN = 1  # as the caller wrote it
    FIXED = 2  # with fixed markers
    LEARNED = 3  # with the markers that the estimates favour
    PROJECTED = 4  # in shadow or a rollout: as it would be sent with keepwarm fully on


_WORLDS = tuple(World)


class Node(Struct, array_like=True, gc=False):
    application: int  # that sent it first
    at: float  # of its last visit
    visits: int = 0
    is_end: bool = False  # that request ended with it
    is_fork: bool = False  # requests have parted after it
    tokens: int = 0  # the provider's own count, once a bill has shown it
    contexts: tuple[int, ...] = ()  # in which its wait for the next visit is counted
    age: int = 0  # how far that wait has come: see `LifeTable`
    entries: dict[World, Entry] | None = None
    shadowed_at: float = 0  # when it last went in a request that was planned in another form
    until: float = inf  # when it was last used or, if that is later, when its last entry expires


class Branch(dict[int, Node]):
    """The known prefixes of one request, by block and in order."""

    @lazy
    def entries(self) -> Mapping[World, dict[int, Entry]]:
        """Each world's, by block, whether they are live or have expired."""
        found: dict[World, dict[int, Entry]] = {world: {} for world in _WORLDS}
        for index, node in self.items():
            for world, entry in (node.entries or {}).items():
                found[world][index] = entry
        return found


class Tree:
    """A visit changes a copy of its node, so that one which is being saved is not counted twice."""

    def __init__(self, nodes: Mapping[int, Node] = {}) -> None:
        self.nodes = dict(nodes)  # by name, the longest unused first
        self._sizes = Counter(node.application for node in self.nodes.values())
        self._latest: tuple[list[int], Branch] | None = None  # one call asks several times

    def branch(self, layout: Layout) -> Branch:
        """The request's known prefixes, less those that its conversation has left behind.

        Those have been neither used nor cached during its last few turns, so no bill depends on
        them. A long conversation has thousands.
        """
        if self._latest is None or self._latest[0] is not layout.ids:
            nodes, ids = self.nodes, layout.ids
            known = list(compress(count(), map(nodes.__contains__, ids)))
            since = min([nodes[ids[at]].at for at in known[-_DEEPEST:]], default=0)
            recent = Branch({at: node for at in known if (node := nodes[ids[at]]).until >= since})
            self._latest = layout.ids, recent
        return self._latest[1]

    def holds(self, prefix: int, world: World, now: float) -> bool:
        node = self.nodes.get(prefix)
        entry = node.entries.get(world) if node and node.entries else None
        return entry is not None and bool(live({0: entry}, now))

    def renew(self, prefix: int, world: World, at: float) -> None:
        """Begin the lifetime of the prefix's entry again, if it has one."""
        if (node := self.nodes.get(prefix)) and node.entries and world in node.entries:
            keep(node, world, replace(node.entries[world], used_at=at))
            self._latest = None

    def touch(self, prefix: int, application: int, at: float) -> Node:
        """The prefix's node, to be changed. It is now the last to be evicted."""
        if (node := self.nodes.pop(prefix, None)) is None:
            node = Node(application, at, until=at)
            self._sizes[application] += 1
        self.nodes[prefix] = node = replace(node, until=max(at, node.until))
        self._latest = None
        return node

    def evict(self) -> list[Node]:
        """Drop the longest unused past the capacity, but spare a quiet application's waits."""
        evicted, spared = list[Node](), 0
        excess = len(self.nodes) - CAPACITY
        wanted = excess + CAPACITY // 256 if excess > 0 else 0  # a dict is slow to find its first
        while left := wanted - len(evicted):
            for prefix in list(islice(self.nodes, left)):
                node, self._latest = self.nodes.pop(prefix), None
                is_quiet = self._sizes[node.application] <= _QUIET
                if node.contexts and is_quiet and spared < _MOST_SPARED:
                    self.nodes[prefix], spared = node, spared + 1
                    continue
                self._sizes[node.application] -= 1
                if not self._sizes[node.application]:
                    del self._sizes[node.application]
                evicted.append(node)
                spared = 0
        return evicted


def live(entries: Mapping[int, Entry], now: float) -> dict[int, Entry]:
    return {index: entry for index, entry in entries.items() if now - entry.used_at < entry.seconds}


def keep(node: Node, world: World, entry: Entry) -> None:
    """Workers hear of requests in any order, and the latest use counts."""
    node.entries = node.entries or {}
    if world not in node.entries or node.entries[world].used_at <= entry.used_at:
        node.entries[world] = entry
        node.until = max(node.until, entry.used_at + entry.seconds)
