"""Estimates how likely a prefix is to be sent again, and how soon.

Each prefix that is worth a marker begins a wait, which ends when a later request has that prefix. A
life table counts the returns and the time spent waiting, by the wait's age, so a prefix that may
yet return does not count as a failure. Returns are seen whether or not anything was cached, so
learning costs nothing.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from heapq import heappop, heappush
from itertools import accumulate, pairwise, zip_longest
from operator import mul

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Node
from keepwarm.lazy import lazy

# Each age's upper edge in seconds, and the chance that a wait which reaches that age ends in it,
# before any evidence. The edges lie at the common lifetimes, or just within reach of their pings.
# Most programs come back within minutes or not at all, so a first request is cached whole, for the
# shortest lifetime.
AGES = {3: 0.14, 10: 0.22, 30: 0.26, 100: 0.26, 300: 0.18, 600: 0.03, 1200: 0.02, 1800: 0.01}
AGES |= {3600: 0.02, 7000: 0.005, 10_500: 0.005, 43_200: 0.01}
EARLY = 300  # seconds; up to here, silence at one age foretells silence at the next
PARENT_WEIGHT = 2.0  # in waits: how much a broader context's rate counts in a narrower one's
COUNTS_KEPT = 0.998  # of a context's past at each wait, so that it remembers about 500
MAX_CONTEXTS = 20_000

_EDGES = list(AGES)
_WIDTHS = [end - start for start, end in pairwise([0, *AGES])]

Contexts = tuple[int, ...]  # names for the kinds of prefix that one belongs to, the broadest first


class Odds:
    """The chance of a return, by time."""

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates  # by age

    @lazy
    def _away(self) -> list[float]:
        return list(accumulate([1 - rate for rate in self.rates], mul, initial=1.0))

    def within(self, seconds: float) -> float:
        age, spent = _age_at(seconds)
        return 1 - self._away[age] * (1 - self.rates[age] * spent)


class Cell(Struct, array_like=True, gc=False):
    """One context's counts at one age."""

    returns: float = 0
    waited: float = 0  # in whole waits through this age, up to `since`
    waiting: int = 0
    since: float = 0


class LifeTable:
    """Rows and nodes are copied before their waits change, for the reason that `Tree` gives."""

    def __init__(self, nodes: dict[int, Node], rows: Mapping[int, list[Cell]] = {}) -> None:
        self._nodes = nodes
        self.rows = Bounded(MAX_CONTEXTS, rows)  # by context, then by age
        # The prefixes whose waits reach a new age, by the time at which they do.
        self._due: defaultdict[float, list[int]] = defaultdict(list)
        self._times: list[float] = []  # a heap of those times
        for prefix, node in nodes.items():
            if node.contexts:
                self._schedule(prefix, _due(node))

    def odds(self, contexts: Contexts, now: float, known: dict[Contexts, Odds]) -> Odds:
        """Each context refines the one before. `known` shares the work within one request."""
        if (odds := known.get(contexts)) is None:
            odds = self.odds(contexts[:-1], now, known) if contexts else _PRIOR
            if contexts and (row := self.rows.get(contexts[-1])):
                odds = Odds(_refined(odds.rates, row, now))
            known[contexts] = odds
        return odds

    def visit(self, prefix: int, node: Node, at: float, contexts: Contexts) -> None:
        """End the node's wait with a return, and begin one in `contexts`."""
        self._count(node, at, -1, returns=1)
        if at >= node.at:  # else this is late news from another worker
            node.at, node.age = at, 0
        node.contexts = contexts
        self._begin(prefix, node, at)

    def forget(self, node: Node, now: float) -> None:
        """What it has waited so far still counts."""
        self._count(node, now, -1)

    def advance(self, now: float) -> None:
        """Move each wait on to the age that it has reached."""
        while self._times and self._times[0] < now:
            for prefix in self._due.pop(due := heappop(self._times)):
                node = self._nodes.get(prefix)
                if node is not None and node.contexts and _due(node) == due:
                    self._count(node, due, -1)
                    node = self._nodes[prefix] = replace(node, age=node.age + 1)
                    if node.age == len(AGES):
                        node.age, node.contexts = 0, ()
                    self._begin(prefix, node, due)

    def _begin(self, prefix: int, node: Node, at: float) -> None:
        if node.contexts:
            self._count(node, at, +1)
            self._schedule(prefix, _due(node))

    def _schedule(self, prefix: int, due: float) -> None:
        if due not in self._due:
            heappush(self._times, due)
        self._due[due].append(prefix)

    def _count(self, node: Node, at: float, change: int, returns: int = 0) -> None:
        if not node.contexts:
            return
        rows, age, kept = self.rows, node.age, COUNTS_KEPT if change < 0 else 1
        # A wait that ends in a return counts in full, as in an actuary's table.
        unspent = returns and min(max(_due(node) - at, 0) / _WIDTHS[age], 1)
        for context in node.contexts:
            row = rows.put(context, [*rows.get(context, ())])
            while len(row) <= age:
                row.append(Cell())
            cell = row[age]
            waited = cell.waited + cell.waiting * (at - cell.since) / _WIDTHS[age]
            waiting = max(0, cell.waiting + change)
            row[age] = Cell(cell.returns * kept + returns, waited * kept + unspent, waiting, at)


_PRIOR = Odds(list(AGES.values()))


@lru_cache(maxsize=1024)
def _age_at(seconds: float) -> tuple[int, float]:
    """The age, and the share of it that has passed."""
    age = min(bisect_left(_EDGES, seconds), len(_EDGES) - 1)
    return age, 1 - max(0, _EDGES[age] - seconds) / _WIDTHS[age]


def _due(node: Node) -> float:
    return node.at + _EDGES[node.age]


def _refined(parent: list[float], row: list[Cell], now: float) -> list[float]:
    rates, seen, expected = [], 1.0, 1.0
    for rate, cell, width, edge in zip_longest(parent, row, _WIDTHS, _EDGES):
        assumed = rate * seen / expected if seen < expected and edge <= EARLY else rate
        if cell is not None:
            waited = cell.waited + cell.waiting * (now - cell.since) / width
            waited = waited if waited > cell.returns else cell.returns  # clocks differ a little
            seen, expected = seen + cell.returns, expected + waited * rate
            assumed = (cell.returns + PARENT_WEIGHT * assumed) / (waited + PARENT_WEIGHT)
        rates.append(assumed)
    return rates
