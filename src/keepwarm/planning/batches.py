"""Markers for a batch. All of its requests are in sight, so what they share is known, not guessed.

The prefixes at which requests part from each other form a tree. Markers are chosen for the tree and
not for each request, as an entry is of use only where several requests put it in the same place.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

from msgspec import Struct

from keepwarm.cache.layout import Layout, Marker
from keepwarm.planning.search import legal_beside
from keepwarm.providers.rules import Lifetime

BATCH_SECONDS = 3600  # most batches end within this, so an entry that lasts as long sees them out
BATCH_HITS = 0.9
BATCH_HITS_IF_SHORT = 0.6
BATCH_FORKS_WEIGHED = 8
BATCH_FORK_GROWTH = 1.1


class Terms(Struct, frozen=True):
    """What one cache offers."""

    lifetimes: tuple[Lifetime, ...]  # those that may be asked for
    read: float
    max_markers: int


class Member(Struct, frozen=True, gc=False):
    """One request, reduced to the places where a marker would be obeyed."""

    terms: Terms
    places: "array[int]"  # three numbers for each: its prefix, its tokens and its block
    theirs: tuple[Marker, ...]

    @classmethod
    def of(cls, layout: Layout, theirs: Sequence[Marker], terms: Terms) -> "Member":
        places = array("q")
        for at, prefix in enumerate(layout.ids):
            if layout.markable(at) and layout.is_cacheable(at):
                places.extend((prefix, layout.tokens(at), at))
        return cls(terms, places, tuple(theirs))

    @property
    def slots(self) -> int:
        return max(0, self.terms.max_markers - len(self.theirs))

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        numbers = iter(self.places)
        return zip(numbers, numbers, numbers, strict=True)


class _Fork(Struct, eq=False):
    """A shared prefix, after which some of its requests go another way, or end."""

    tokens: int
    lifetime: Lifetime
    saving: float  # for all of its requests together, on each token that its marker adds
    slots: int = 0  # the most that any of them has free
    children: list["_Fork"] = []
    is_marked: bool = False


def plan_batch(members: Sequence[Member | None]) -> list[list[Marker]]:
    """For each request the markers to add, in order. None stands for one to leave alone."""
    tree = _Tree(members)
    paths = [tree.add(each) if each else [] for each in members]
    for root in tree.roots:
        _choose(root)
    taken = [_take(each, path) if each else [] for each, path in zip(members, paths, strict=True)]
    # Where the caller's markers leave room in one request alone, nobody would read its entry.
    users = Counter(fork for path in taken for fork, _ in path)
    return [
        [
            Marker(at, legal_beside(each.theirs, at, fork.lifetime))
            for fork, at in path
            if users[fork] > 1 and not _has_marker(each, at)
        ]
        if each
        else []
        for each, path in zip(members, taken, strict=True)
    ]


_Path = list[tuple[_Fork, int]]  # a request's forks, each with its block


class _Tree:
    def __init__(self, members: Sequence[Member | None]) -> None:
        self.roots: list[_Fork] = []
        self._forks: dict[int, _Fork] = {}
        self._sharers: Counter[int] = Counter()
        passed: set[int] = set()
        for member in filter(None, members):
            self._sharers.update(member.places[::3])
        for member in filter(None, members):
            for prefix, following in pairwise(member.places[::3]):
                if self._sharers[following] == self._sharers[prefix] > 1:
                    passed.add(prefix)
        for prefix in passed:  # all of its requests share a longer one
            del self._sharers[prefix]

    def add(self, member: Member) -> _Path:
        path: _Path = []
        for prefix, tokens, at in member:
            if (count := self._sharers[prefix]) < 2:
                continue
            last = path[-1][0] if path else None
            is_deep = len(path) >= BATCH_FORKS_WEIGHED
            if last and is_deep and tokens < last.tokens * BATCH_FORK_GROWTH:
                continue
            if (fork := self._forks.get(prefix)) is None:
                saving, lifetime = _best_lifetime(member.terms, count)
                if saving <= 0:
                    break
                fork = self._forks[prefix] = _Fork(tokens, lifetime, saving)
                (last.children if last else self.roots).append(fork)
            fork.slots = max(fork.slots, member.slots + _has_marker(member, at))
            path.append((fork, at))
        return path


def _best_lifetime(terms: Terms, count: int) -> tuple[float, Lifetime]:
    """The first request writes. Each other one reads if it is lucky, and else writes again."""

    def saving(lifetime: Lifetime) -> float:
        is_long = lifetime.seconds >= BATCH_SECONDS
        hits = (count - 1) * (BATCH_HITS if is_long else BATCH_HITS_IF_SHORT)
        return count - hits * terms.read - (count - hits) * lifetime.write

    best = max(terms.lifetimes, key=saving)
    return saving(best), best


def _choose(root: _Fork) -> None:
    """Marker the forks that save most, with no more on any request's way than it has slots."""

    @cache
    def best(fork: _Fork, covered: int, slots: int) -> tuple[float, bool]:
        """The saving from here down, after a marker at `covered` tokens, and whether to mark."""
        if slots == 0:
            return 0.0, False
        marked = (fork.tokens - covered) * fork.saving
        marked += sum(best(child, fork.tokens, slots - 1)[0] for child in fork.children)
        passed = sum(best(child, covered, slots)[0] for child in fork.children)
        return max((marked, True), (passed, False))

    waiting = [(root, 0, root.slots)]
    for fork, covered, slots in waiting:
        _, fork.is_marked = best(fork, covered, slots)
        after = (fork.tokens, slots - 1) if fork.is_marked else (covered, slots)
        waiting += [(child, *after) for child in fork.children]
    best.cache_clear()


def _take(member: Member, path: _Path) -> _Path:
    """The forks at which this request will have a marker, its own or ours."""
    taken = [(fork, at) for fork, at in path if fork.is_marked or _has_marker(member, at)]
    while len(ours := [step for step in taken if not _has_marker(member, step[1])]) > member.slots:
        taken.remove(min(ours, key=lambda step: _loss_without(taken, step)))
    return taken


def _loss_without(path: _Path, step: tuple[_Fork, int]) -> float:
    fork, place = step[0], path.index(step)
    covered = path[place - 1][0].tokens if place else 0
    otherwise = path[place + 1][0].saving if place + 1 < len(path) else 0
    return (fork.tokens - covered) * (fork.saving - otherwise)


def _has_marker(member: Member, at: int) -> bool:
    return any(mark.index == at for mark in member.theirs)
