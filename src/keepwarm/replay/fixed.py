"""Fixed policies, billed by the simulator's cache model with no JSON and no engine."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from heapq import heappop, heappush
from itertools import count

from msgspec import Struct

from keepwarm.providers.rules import Control, Lifetime, Rules
from keepwarm.replay.play import Outcome
from keepwarm.replay.traffic import Outline
from keepwarm.simulator.cache import Cache, Charge, Position, Visit

PING_MARGIN = 10  # seconds before expiry

Placement = Callable[[Outline], Iterable[int | None]]


class Policy(Struct, frozen=True):
    places: Placement  # the positions to mark, the most wanted first; None is skipped
    ttl: str | None = None  # None: the provider's default
    pings: int = 0  # after each request, unless another one extends it first


def last(outline: Outline, role: str) -> int | None:
    """The end of the tools, or of the opening system text."""
    found = None
    for index, other in enumerate(outline.roles):
        if other == role:
            found = index
        elif other != "tools":
            break
    return found


def tail(outline: Outline) -> int:
    return len(outline.positions) - 1


def tools_system_tail(outline: Outline) -> list[int | None]:
    """On OpenAI this is implicit caching, which takes no markers."""
    if outline.rules.control is not Control.MARKERS:
        return []
    return [tail(outline), last(outline, "system"), last(outline, "tools")]


class Biller:
    """One policy's bill. Give it the requests in time order."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._cache = Cache()
        self._outcome = Outcome()
        self._due: list[tuple[float, int, int, Outline, Lifetime]] = []
        self._warm: dict[Hashable, int] = {}  # the serial of the last request to end at a prefix
        self._serials = count()

    def add(self, at: float, outline: Outline) -> None:
        self._ping_until(at)
        rules, positions, policy = outline.rules, outline.positions, self._policy
        lifetime = next((x for x in rules.lifetimes if x.name == policy.ttl), rules.lifetimes[0])
        wanted = dict.fromkeys(i for i in policy.places(outline) if i is not None)
        marks = list(wanted)[: rules.max_markers] if positions else []
        for index in marks:
            positions[index].marker = lifetime
        charge = self._charge(Visit(positions, rules, at, 0.0, outline.trailing), lifetime)
        for index in marks:
            positions[index].marker = None
        self._outcome.add(charge.total, charge.read, charge.units(_read_price(rules)))
        if policy.pings and positions and positions[-1].tokens >= rules.minimum:
            for position in reversed(positions):  # the conversation has moved on from there
                if self._warm.pop(position.prefix, None) is not None:
                    break
            serial = self._warm[positions[-1].prefix] = next(self._serials)
            due = at + lifetime.seconds - PING_MARGIN
            heappush(self._due, (due, serial, policy.pings, outline, lifetime))

    def finish(self) -> Outcome:
        self._ping_until(float("inf"))
        return self._outcome

    def _charge(self, visit: Visit, lifetime: Lifetime) -> Charge:
        control = visit.rules.control
        if control is Control.NONE:
            return Charge(visit.total)
        if control is Control.BREAKPOINTS:
            return self._cache.breakpoints(visit, lifetime)
        if control is Control.MARKERS:
            return self._cache.markers(visit)
        return self._cache.automatic(visit, lifetime)

    def _ping_until(self, end: float) -> None:
        while self._due and self._due[0][0] < end:
            at, serial, left, outline, lifetime = heappop(self._due)
            end_of = outline.positions[-1]
            if self._warm.get(end_of.prefix) != serial:
                continue
            positions: Sequence[Position] = [
                Position(end_of.prefix, end_of.tokens, lifetime, ends_turn=True)
            ]
            charge = self._charge(Visit(positions, outline.rules, at), lifetime)
            self._outcome.add_ping(charge.units(_read_price(outline.rules)))
            if left > 1:
                due = at + lifetime.seconds - PING_MARGIN
                heappush(self._due, (due, serial, left - 1, outline, lifetime))


def _read_price(rules: Rules) -> float:
    return rules.automatic_read or rules.read
