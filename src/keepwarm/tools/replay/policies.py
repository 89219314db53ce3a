"""What calls would have cost under each way of marking them. `bill` prices every one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from copy import copy
from itertools import pairwise
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from keepwarm.cache.bill import Entry, bill
from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.cache.tree import World
from keepwarm.planning.decisions import Accepted, Billed, Option, Question, accepted
from keepwarm.planning.planner import Planner
from keepwarm.planning.search import Limits
from keepwarm.providers.rules import Control, Lifetime, Rules
from keepwarm.settings import Settings
from keepwarm.tools.replay.layouts import Call, TextlessLayout, block_of
from keepwarm.tools.replay.play import Outcome

Policy = Callable[[Call], Marking]


def as_written(call: Call) -> Marking:
    return call.layout.theirs


def as_billed(call: Call) -> Marking:
    return call.sent


class Cache:
    """What one fixed policy leaves in the cache, and pays. Give it the calls in time order."""

    def __init__(self, policy: Policy) -> None:
        self.outcome, self._policy = Outcome(), policy
        self._entries: dict[int, Entry] = {}

    def send(self, call: Call) -> None:
        option = self.option(call)
        self._entries.update(option.entries(call.at))
        if call.upkeep:
            self.outcome.add_ping(option.cost)
        else:
            _add(self.outcome, option)

    def option(self, call: Call) -> Option:
        layout, marking, entries = call.layout, self._policy(call), self._entries
        if call.found:
            lifetime = _lifetime_at(call.read, marking, layout.rules)
            entries[layout.ids[call.read]] = _lasting(call.found, lifetime)
        along = {at: entries[name] for at, name in enumerate(layout.ids) if name in entries}
        return Option.of(layout, marking, along, call.at)


def played(calls: Iterable[Call], policy: Policy) -> Outcome:
    cache = Cache(policy)
    for call in calls:
        cache.send(call)
    return cache.outcome


def with_found_entries(calls: Iterable[Call]) -> Iterator[Call]:
    """Notes the reads of entries that no call in the traffic can have left.

    An earlier session or another program wrote those, and would have under any policy.
    """
    cache = Cache(as_billed)
    for call in calls:
        if (billed := cache.option(call).bill).read < call.read:
            lifetime = _lifetime_at(call.read, call.sent, call.layout.rules)
            call = replace(call, found=Entry(call.at, lifetime.seconds, billed.is_free))
        cache.send(call)
        yield call


def _lifetime_at(index: int, marking: Marking, rules: Rules) -> Lifetime:
    asked = (marker.lifetime for marker in marking.markers if marker.index >= index)
    return next(asked, marking.lifetime or rules.lifetimes[0])


def _lasting(found: Entry, lifetime: Lifetime) -> Entry:
    """Whoever left the entry is taken to have followed the same policy."""
    return replace(found, seconds=max(found.seconds, lifetime.seconds))


def _add(outcome: Outcome, option: Option) -> None:
    outcome.add(option.layout.total, option.bill.usage(option.layout).cache_read, option.cost)


# keepwarm


def planned(calls: Iterable[Call], settings: Settings, lifetime: str, cap: float) -> Outcome:
    """The planner starts with nothing learned, and projects the calls as it does in shadow.

    `lifetime` is the `prompt_cache_ttl` in force, and `cap` what a day's pings may cost in tokens.
    """
    planner, outcome = Planner(), Outcome()
    for call in calls:
        question = _question(call, settings, lifetime)
        at, caller = call.at, call.caller
        if call.found:
            left = call.layout.ids[call.read], _lasting(call.found, question.limits.lifetimes[0])
            planner.learn_accepted(Accepted(at, caller, {w: [left] for w in World}), is_mine=True)
        decision = planner.decide(question)
        own, ours = decision.options[World.OWN], decision.options[World.PROJECTED]
        planner.learn_accepted(accepted(decision, reliability=1, cap=cap), is_mine=True)
        costs = {World.PROJECTED: (own.cost, ours.cost)}
        planner.learn_billed(Billed(at, caller, own.layout.total, costs))
        _add(outcome, ours)
    if settings.keep_alive:  # the pings after the last turn are wasted, and paid for
        planner.advance(inf)
    outcome.units += sum(planner.unrecorded_pings.values())
    outcome.pings = planner.projected_pings
    return outcome


def _question(call: Call, settings: Settings, lifetime: str) -> Question:
    layout, theirs, rules = call.layout, call.layout.theirs, call.layout.rules
    if settings.replace_markers and theirs.markers:
        layout = copy(layout)
        layout.theirs = Marking()
    lifetime = layout.theirs.lifetime.name if layout.theirs.lifetime else lifetime
    limits = Limits(
        lifetimes=rules.lifetimes if lifetime == "auto" else (rules.lifetime(lifetime),),
        may_retime=settings.retime_markers and rules.control is not Control.BREAKPOINTS,
        hinted=tuple(marker.index for marker in theirs.markers if layout is not call.layout),
        ping_for=settings.keep_alive_idle_seconds if settings.keep_alive else 0,
    )
    return Question(
        at=call.at,
        caller=call.caller,
        conversation=call.conversation,
        own=call.layout,
        layout=layout,
        limits=limits,
        is_on=False,
        projects=True,
    )


# Other tools' default placements, as read from their source or manual in December 2026.


def _marks(places: Callable[[Layout], Iterable[int]], lifetime: str | None = None) -> Policy:
    """`places` gives the blocks to mark, the most wanted first."""

    def policy(call: Call) -> Marking:
        rules = call.layout.rules
        wanted = sorted([*dict.fromkeys(places(call.layout))][: rules.max_markers])
        return Marking(tuple(Marker(index, rules.lifetime(lifetime)) for index in wanted))

    return policy


def _section_ends(layout: Layout) -> list[int]:
    return [*layout.tools[-1:], *layout.system[-1:], layout.last]


def _last_messages(layout: Layout, count: int) -> list[int]:
    """A run of blocks in one role counts as one message."""
    blocks, pairs = layout.blocks, pairwise(layout.messages)
    ends = (at for at, following in pairs if blocks[at].role != blocks[following].role)
    return [*ends, layout.last][-count:]


PEERS = {
    "Anthropic automatic": _marks(lambda it: [it.last]),
    "LiteLLM": _marks(lambda it: [*it.system[-1:], it.last]),
    "pydantic-ai, LangChain": _marks(_section_ends),
    "pydantic-ai, LangChain at 1h": _marks(_section_ends, "1h"),
    "Hermes Agent": _marks(lambda it: [*it.system[-1:], *_last_messages(it, 3)]),
    "opencode": _marks(lambda it: [*it.system[:1], *_section_ends(it)]),
    "Bifrost": _marks(lambda it: [0]),
    "leanwire": _marks(lambda it: range(it.last, -1, -20)),
}


# Perfect foresight


def token_prices(rules: Rules, lifetime: Lifetime) -> tuple[float, float]:
    """What one token of a long prefix costs to write for this lifetime, and then to read."""
    tokens = rules.step * max(rules.minimum, 1)
    layout = TextlessLayout([block_of(0, tokens, "user")], rules)
    marking = Marking((Marker(0, lifetime),), lifetime)
    write, read = (bill(layout, held, marking) for held in ({}, {0: Entry(0, lifetime.seconds)}))
    return write.cost(layout) / tokens, read.cost(layout) / tokens


class _Way(NamedTuple):
    """The cheapest way for one token through the times at which it is sent, from `at` on."""

    at: float
    is_found: bool  # others had cached it by this time, so no write is paid for
    cost: float
    cached: tuple[float, ...]  # the cost if it is written at this time, for each lifetime


class Foresight:
    """The least that the traffic could cost, to someone who knew every request to come.

    Each block takes its own cheapest way through the times at which it is sent: plain, written for
    any lifetime, pinged across a gap or left to expire. The limits on markers are ignored.
    """

    def __init__(self, rules: Rules) -> None:
        self._outcome, self._minimum = Outcome(), rules.minimum
        self._offers = [(each.seconds, *token_prices(rules, each)) for each in rules.lifetimes]
        self._blocks: dict[Hashable, tuple[Hashable, int, int]] = {}  # its parent, start and end
        self._times: dict[Hashable, list[tuple[float, bool]]] = defaultdict(list)

    def send(self, call: Call) -> None:
        layout = call.layout
        prefixes = [(name, layout.tokens(index)) for index, name in enumerate(layout.ids)]
        self.add(call.at, prefixes, layout.total)
        if call.found:
            self._times[layout.ids[call.read]].append((call.at, True))

    def add(self, at: float, prefixes: Sequence[tuple[Hashable, int]], total: int) -> None:
        """Each prefix has its name and length. Some may be left out."""
        parent, start = None, 0
        if prefixes and prefixes[-1][1] >= self._minimum:
            for name, end in prefixes:
                if name not in self._blocks or self._blocks[name][1] < start:
                    self._blocks[name] = parent, start, end
                parent, start = name, end
            self._times[parent].append((at, False))
        self._outcome.add(total, 0, total - start)

    @property
    def outcome(self) -> Outcome:
        """A block is sent whenever a longer prefix is, so it takes over the work done on those."""
        units, below = 0.0, defaultdict[Hashable, list[list[_Way]]](list)
        shortest_first = sorted(self._blocks, key=lambda name: self._blocks[name][2])
        for name in reversed(shortest_first):
            ways, *others = sorted(below.pop(name, [[]]), key=len, reverse=True)
            times = [*self._times[name], *(way[:2] for other in others for way in other)]
            latest = max((at for at, _ in times), default=-inf)
            while ways and ways[-1].at <= latest:
                times.append(ways.pop()[:2])
            for at, is_found in sorted(times, key=lambda time: (-time[0], time[1])):
                ways.append(self._earlier(ways[-1] if ways else None, at, is_found))
            parent, start, end = self._blocks[name]
            units += (end - start) * ways[-1].cost if ways else 0
            below[parent].append(ways)
        return replace(self._outcome, units=self._outcome.units + units)

    def _earlier(self, later: _Way | None, at: float, is_found: bool) -> _Way:
        later = later or _Way(at, False, 0, (inf,) * len(self._offers))
        offers = zip(later.cached, self._offers, strict=True)
        if is_found:
            free = (cost - write + read for cost, (_, write, read) in offers)
            return _Way(at, True, min(later.cost, *free), later.cached)
        cached = tuple(
            min(later.cost + write, cost + read * (1 + (later.at - at) // seconds))
            for cost, (seconds, write, read) in offers
        )
        return _Way(at, False, min(later.cost + 1, *cached), cached)
