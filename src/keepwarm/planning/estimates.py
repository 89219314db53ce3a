"""Running estimates of whether a prefix comes back, and of how soon. Both forget."""

from bisect import bisect_left
from itertools import accumulate

from msgspec import Struct

_SLOW, _FAST = 0.9998, 0.9  # what is kept of the past with each observation
_SURPRISE = 0.6  # recent outcomes this far from the long run mean that the traffic has changed
_AFTER_CHANGE = 3.0  # the weight that the long run is then left with
_TELLING = 2.5  # observations, before an application stops following its kin

# Upper edges in seconds, with the lifetimes among them, and the share of gaps assumed at first.
_BUCKETS = (
    *((2, 0.08), (5, 0.12), (15, 0.22), (40, 0.2), (100, 0.13), (200, 0.07), (300, 0.03)),
    *((420, 0.012), (590, 0.01), (880, 0.009), (1170, 0.006), (1460, 0.004), (1800, 0.004)),
    *((2400, 0.005), (3600, 0.005), (5400, 0.007), (7200, 0.005), (10_800, 0.006)),
    *((21_600, 0.01), (43_200, 0.012), (604_800, 0.055)),
)
_EDGES = tuple(edge for edge, _ in _BUCKETS)
_SHORT = _EDGES.index(300)

Curve = list[float]  # the share of gaps up to each edge
PRIOR_CURVE: Curve = list(accumulate(share for _, share in _BUCKETS))


class Estimate(Struct, array_like=True, gc=False):
    size: float = 0.0  # of the usual prefix
    sizes: int = 0

    def _weight(self, tokens: int) -> float:
        """A long prefix counts for more, because more is at stake on it."""
        self.sizes = min(self.sizes + 1, 1000)
        self.size += (tokens - self.size) / self.sizes
        return min(max(tokens / (self.size or 1), 0.1), 8.0)


class Odds(Estimate):
    returns: float = 0.0
    chances: float = 0.0
    recent_returns: float = 0.0
    recent_chances: float = 0.0

    def add(self, returned: float, chance: float, tokens: int) -> None:
        """`chance` is how much of a prefix's opportunity to return has passed since last told."""
        weight = self._weight(tokens)
        slow, fast = _SLOW**chance, _FAST**chance
        self.chances = self.chances * slow + chance * weight
        self.returns = min(self.returns * slow + returned * weight, self.chances)
        self.recent_chances = self.recent_chances * fast + chance
        self.recent_returns = min(self.recent_returns * fast + returned, self.recent_chances)
        if self.chances > 4 * _AFTER_CHANGE and self.recent_chances > _AFTER_CHANGE:
            recent = self.recent_returns / self.recent_chances
            if _has_changed(self.returns / self.chances, recent):
                self.returns, self.chances = recent * _AFTER_CHANGE, _AFTER_CHANGE

    def share(self, prior: float, weight: float = 1.0) -> float:
        return (self.returns + prior * weight) / (self.chances + weight)

    def without(self, part: "Odds") -> "Odds":
        chances = max(0.0, self.chances - part.chances)
        return Odds(returns=min(max(0.0, self.returns - part.returns), chances), chances=chances)

    def belies(self, odds: float) -> bool:
        if self.recent_chances < _TELLING:
            return False
        return abs(self.recent_returns / self.recent_chances - odds) > _SURPRISE


class Gaps(Estimate):
    counts: list[float] = []
    recently_short: float = PRIOR_CURVE[_SHORT]

    def add(self, seconds: float, tokens: int) -> None:
        bucket = min(bisect_left(_EDGES, seconds), len(_EDGES) - 1)
        self.recently_short += (1 - _FAST) * ((bucket <= _SHORT) - self.recently_short)
        counts, keep = self.counts or [0.0] * len(_EDGES), _SLOW
        if (total := sum(counts)) > 4 * _AFTER_CHANGE:
            changed = _has_changed(sum(counts[: _SHORT + 1]) / total, self.recently_short)
            keep = _AFTER_CHANGE / total if changed else keep
        self.counts = [count * keep for count in counts]
        self.counts[bucket] += self._weight(tokens)

    def curve(self, prior: Curve, weight: float = 1.5) -> Curve:
        total = sum(self.counts) + weight
        pairs = zip(accumulate(self.counts), prior, strict=True)
        return [(count + share * weight) / total for count, share in pairs]

    def belies(self, curve: Curve) -> bool:
        total, short = sum(self.counts), sum(self.counts[: _SHORT + 1])
        return self.sizes >= _TELLING and abs(short / total - curve[_SHORT]) > _SURPRISE


def _has_changed(usual: float, recent: float) -> bool:
    """By a long way, or because a common outcome has all but stopped."""
    stopped = recent < usual / 20 or 1 - recent < (1 - usual) / 20
    return abs(recent - usual) > (_SURPRISE / 2 if stopped else _SURPRISE)


def share_within(curve: Curve, seconds: float) -> float:
    at = bisect_left(_EDGES, seconds)
    if at == len(_EDGES):
        return 1.0
    edge, below = (_EDGES[at - 1], curve[at - 1]) if at else (0, 0.0)
    return below + (curve[at] - below) * (seconds - edge) / (_EDGES[at] - edge)
