"""What holding a token in the cache is worth, as a multiple of its plain input price.

A prefix is taken to keep coming back with the same odds and gaps. Each return within the lifetime
is a read and renews the entry, so `reads` of them are expected before it is lost.
"""

from msgspec import Struct

from keepwarm.planning.estimates import share_within
from keepwarm.planning.plan import ping_interval
from keepwarm.planning.survey import Place
from keepwarm.providers.rules import Lifetime

_CERTAIN = 0.999
_PING_OVERHEAD = 20  # tokens' worth of output and of input after the marker


class Prospect(Struct, frozen=True, gc=False):
    """The future of one prefix under one lifetime."""

    hit: float  # the chance that the next request with it finds the entry
    pings: int
    ping_cost: float  # expected until that request, wasted pings included
    cost: float  # of each request, if the prefix is always written

    @property
    def reads(self) -> float:
        return self.hit / (1 - self.hit)

    @property
    def upkeep(self) -> float:
        return self.ping_cost / (1 - self.hit)


def prospect(
    place: Place, lifetime: Lifetime, read: float, ping_for: float, *, wary: bool
) -> Prospect:
    """With the number of pings, within `ping_for` seconds, that makes it cheapest.

    `wary` counts one more failure than was seen. A dearer lifetime can be bought later, when
    more is known, but it cannot be given back.
    """
    odds, curve, seconds = min(place.odds, _CERTAIN), place.curve, lifetime.seconds
    if wary:
        odds *= 1 - 1 / (place.evidence + 2)
    hit = odds * share_within(curve, seconds)
    best = Prospect(hit, 0, 0.0, lifetime.write * (1 - hit) + read * hit)
    if not ping_for:
        return best
    interval, spent = ping_interval(seconds), 0.0
    price = read + _PING_OVERHEAD / max(place.trial.tokens, 1)
    for pings in range(1, int(ping_for // interval) + 1):
        spent += price * (1 - odds * share_within(curve, pings * interval))
        if spent + lifetime.write * (1 - odds) + read * odds >= best.cost:
            break  # even if every return were caught
        hit = odds * share_within(curve, pings * interval + seconds)
        if (cost := lifetime.write * (1 - hit) + read * hit + spent) < best.cost:
            best = Prospect(hit, pings, spent, cost)
    return best
