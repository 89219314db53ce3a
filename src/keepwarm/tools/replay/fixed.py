"""Fixed policies, billed by the simulator's cache model with no JSON and no engine."""

from collections.abc import Callable, Hashable, Iterable
from heapq import heappop, heappush
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.planning.pings import ping_interval
from keepwarm.providers.rules import Control, Lifetime, Rules
from keepwarm.simulator.cache import Cache, Charge, Visit
from keepwarm.tools.replay.play import Outcome
from keepwarm.tools.replay.traffic import Outline

Placement = Callable[[Outline], Iterable[int | None]]


class Policy(Struct, frozen=True):
    """Where a provider caches unasked, `places` is not used."""

    places: Placement  # the positions to mark, the most wanted first; None is skipped
    ttl: str | None = None  # None: the provider's default
    pings: int = 0  # after each request, until its conversation goes on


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
    return [tail(outline), last(outline, "system"), last(outline, "tools")]


class Biller:
    """One policy's bill. Give it the requests in time order."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._cache = Cache()
        self._outcome = Outcome()
        self._due: list[tuple[float, int, int, Outline]] = []  # with the number of pings left
        self._latest: dict[Hashable, int] = {}  # each conversation's last request
        self._serials = count()

    def add(self, at: float, outline: Outline) -> None:
        self._ping_until(at)
        if outline.warm:
            self._warm(at, outline)
        charge = self._charge(at, outline)
        self._outcome.add(charge.total, charge.read, charge.units(_read_price(outline.rules)))
        serial = self._latest[outline.conversation] = next(self._serials)
        if charge.uncached < charge.total:
            self._schedule(at, serial, self._policy.pings, outline)

    def finish(self) -> Outcome:
        self._ping_until(float("inf"))
        return self._outcome

    def _lifetime(self, rules: Rules) -> Lifetime:
        return next((x for x in rules.lifetimes if x.name == self._policy.ttl), rules.lifetimes[0])

    def _charge(self, at: float, outline: Outline) -> Charge:
        rules, positions = outline.rules, outline.positions
        visit, lifetime = Visit(positions, rules, at, 0.0, outline.trailing), self._lifetime(rules)
        if rules.control is Control.NONE or not positions:
            return Charge(visit.total)
        if rules.control is Control.BREAKPOINTS:
            return self._cache.breakpoints(visit, lifetime)
        if rules.control is not Control.MARKERS:
            return self._cache.automatic(visit, lifetime)
        wanted = dict.fromkeys(i for i in self._policy.places(outline) if i is not None)
        marked = [positions[index] for index in wanted][: rules.max_markers]
        for position in marked:
            position.marker = lifetime
        charge = self._cache.markers(visit)
        for position in marked:  # other policies use the same positions
            position.marker = None
        return charge

    def _warm(self, at: float, outline: Outline) -> None:
        end = replace(outline.positions[outline.warm - 1], marker=self._lifetime(outline.rules))
        self._cache.markers(Visit([end], outline.rules, at))

    def _schedule(self, after: float, serial: int, left: int, outline: Outline) -> None:
        if left:
            due = after + ping_interval(self._lifetime(outline.rules).seconds)
            heappush(self._due, (due, serial, left, outline))

    def _ping_until(self, end: float) -> None:
        while self._due and self._due[0][0] < end:
            at, serial, left, outline = heappop(self._due)
            if self._latest[outline.conversation] == serial:
                self._outcome.add_ping(self._charge(at, outline).units(_read_price(outline.rules)))
                self._schedule(at, serial, left - 1, outline)


def _read_price(rules: Rules) -> float:
    return rules.automatic_read or rules.read
