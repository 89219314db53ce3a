"""Chooses markers for a batch. All its requests are at hand, so what they share is known.

The prefixes at which requests part from each other form a tree. Markers are chosen for the whole
tree, because an entry is of use only where several requests mark the same place. The provider does
not promise that they will read it, so the rate at which they do is learned from results.
"""

from array import array
from collections import Counter
from functools import cache
from itertools import pairwise

from msgspec import Struct

from keepwarm.cache.layout import Layout, Marker
from keepwarm.planning.search import legal_beside
from keepwarm.providers.rules import Lifetime, Rules

# A fork is weighed if it adds this share of the prompt for each fork above it, so few ever are.
FORK_GROWTH = 0.01


class Member(Struct, frozen=True, gc=False):
    """One request, reduced to the places where a marker would be obeyed."""

    places: "array[int]"  # three numbers for each: its prefix, its tokens and its block
    theirs: tuple[Marker, ...]
    covered: int  # the tokens that those markers pay to write anyway
    tokens: int

    @classmethod
    def of(cls, layout: Layout) -> "Member":
        places, theirs = array("q"), layout.theirs.markers
        for at, prefix in enumerate(layout.ids):
            if layout.markable(at) and layout.is_cacheable(at):
                places.extend((prefix, layout.tokens(at), at))
        return cls(places, theirs, layout.tokens(theirs[-1].index if theirs else -1), layout.total)


class BatchPlan(Struct):
    lifetime: Lifetime
    markers: dict[int, list[Marker]] = {}  # to add, by request and the last first
    risk: float = 0  # what they cost if nothing is read
    tokens: int = 0  # that they cover
    readable: int = 0  # those of them that an earlier request has written
    saving: float = 0  # that is expected


class _Fork(Struct, eq=False):
    """A shared prefix, after which some of its requests go another way, or end."""

    prefix: int = 0
    tokens: int = 0
    requests: int = 0
    children: dict[int, "_Fork"] = {}


_Path = list[tuple[_Fork, int]]  # a request's forks, each with its block


def plan_batch(
    members: dict[int, Member], rules: Rules, hit_rates: dict[Lifetime, float], room: float
) -> BatchPlan:
    """Choose the lifetime that saves most, and mark requests until their risk fills `room`."""
    root, counts = _Fork(), Counter(name for each in members.values() for name in each.places[::3])
    paths = {number: _add(root, member, counts) for number, member in members.items()}
    # Requests that share a prefix are taken together, and the largest groups first.
    order = sorted(paths, key=lambda n: [(-fork.requests, fork.prefix) for fork, _ in paths[n]])

    def plan_for(lifetime: Lifetime) -> BatchPlan:
        plan, written = BatchPlan(lifetime), set[_Fork]()
        premium, gain = lifetime.write - 1, hit_rates[lifetime] * (lifetime.write - rules.read)
        chosen = _choose(root, premium, gain, rules.max_markers)
        for number in order:
            member, path = members[number], paths[number]
            taken = {marker.index for marker in member.theirs}
            ours = [(fork, at) for fork, at in reversed(path) if fork in chosen and at not in taken]
            del ours[max(0, rules.max_markers - len(member.theirs)) :]
            tokens = ours[0][0].tokens if ours else 0
            risk = max(0, tokens - member.covered) * premium
            if not ours or risk > max(0, room - plan.risk):
                continue
            for fork, at in ours:
                # Ahead of a marker of the caller's, a longer lifetime would cost extra.
                wanted = lifetime if fork.tokens > member.covered else rules.lifetimes[0]
                marker = Marker(at, legal_beside(member.theirs, at, wanted))
                plan.markers.setdefault(number, []).append(marker)
            plan.risk, plan.tokens = plan.risk + risk, plan.tokens + tokens
            plan.readable += next((fork.tokens for fork, _ in ours if fork in written), 0)
            written.update(fork for fork, _ in ours)
        plan.saving = plan.readable * gain - plan.risk
        return plan if plan.saving > 0 else BatchPlan(lifetime)

    return max(map(plan_for, hit_rates), key=lambda plan: plan.saving)


def _add(root: _Fork, member: Member, counts: Counter[int]) -> _Path:
    path: _Path = []
    numbers, fork = iter(member.places), root
    places = [*zip(numbers, numbers, numbers, strict=True), (0, 0, 0)]
    for (prefix, tokens, at), (following, _, _) in pairwise(places):
        is_fork = counts[prefix] > max(1, counts[following])
        if is_fork and tokens >= fork.tokens * (1 + FORK_GROWTH * len(path)):
            fork = fork.children.setdefault(prefix, _Fork(prefix, tokens, counts[prefix]))
            path.append((fork, at))
    return path


def _choose(root: _Fork, premium: float, gain: float, slots: int) -> set[_Fork]:
    """The forks that save most, with no more than `slots` on any request's way.

    For each token, every request pays the `premium`, and all but the first can expect the `gain`.
    """

    @cache
    def best(fork: _Fork, covered: int, slots: int) -> tuple[float, tuple[_Fork, ...]]:
        """From here down, after a marker at `covered` tokens."""

        def below(covered: int, slots: int) -> tuple[float, tuple[_Fork, ...]]:
            found = [best(child, covered, slots) for child in fork.children.values() if slots]
            return sum(saved for saved, _ in found), tuple(f for _, forks in found for f in forks)

        passed, (saved, forks) = below(covered, slots), below(fork.tokens, slots - 1)
        saved += (fork.tokens - covered) * ((fork.requests - 1) * gain - fork.requests * premium)
        return (saved, (fork, *forks)) if saved > passed[0] else passed

    return set(best(root, 0, slots)[1])
