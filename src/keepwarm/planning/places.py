"""Finds a request's places, the blocks where a marker might pay, and gives each its contexts.

A context is a group of similar prefixes whose returns the estimator counts together. A new prefix
is grouped by its position in the request, so it has odds the first time that it is seen. A prefix
that was sent before is grouped by its number of visits, and in the end is a context of its own.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import product, starmap
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import Node, Tree
from keepwarm.formats.reader import Keyed
from keepwarm.planning.estimator import Contexts

FIRST_NEW = 3  # blocks: new text often opens with a document that later requests share
LAST_NEW = 12  # and ends with a few blocks that the next turn replaces
FORKS = 4  # the deepest ones are weighed
# Of a request's new prefixes, so many are remembered from each end. Later requests mostly share
# only its start, or nearly all of it.
REMEMBERED = 48
OWN_RECORD = 3  # visits, from which a prefix is a context of its own
OFTEN = 8  # visits, from which all prefixes count as equally popular


class Caller(Struct, frozen=True, array_like=True, gc=False):
    """Who sent a request. The last two names are the same for all of an account's models."""

    cache: int
    tools: int  # in any order
    opening: int  # those, and the first words of the system text less any with digits

    @classmethod
    def of(cls, layout: Layout, account: int, keyed: Keyed) -> "Caller":
        blocks, system = layout.blocks, layout.system
        tools = keyed(account, sum(block.gist for block in blocks[: layout.tools.stop]))
        return cls.named(layout.cache, tools, keyed(blocks[system.start].gist if system else None))

    @classmethod
    def named(cls, cache: int, tools: int, words: int) -> "Caller":
        """From two hashes. Learned state holds these bits of them."""
        return cls(cache, tools >> 32, tools >> 32 << 21 | (words >> 10) % 2**21)

    @property
    def application(self) -> int:
        return self.opening ^ self.cache


class Visit(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """A request's passage through one prefix."""

    prefix: int
    is_afresh: bool  # its earlier visits were too long ago to count
    contexts: Contexts = ()
    is_end: bool = False
    is_fork: bool = False


def survey(
    layout: Layout,
    tree: Tree,
    caller: Caller,
    now: float,
    horizon: float,
    hinted: Iterable[int],
) -> tuple[dict[int, Visit], dict[int, Contexts]]:
    """The request's visits, and the contexts that each place will have should it come back.

    Both are by block and in order. A visit that is more than `horizon` seconds old is forgotten,
    so that today's run looks like yesterday's.
    """
    branch, last, head = tree.branch(layout), layout.last, layout.messages.start - 1

    def known(index: int) -> Node | None:
        node = tree.nodes.get(layout.ids[index])
        return node if node and node.visits and now - node.at <= horizon else None

    shared = next(filter(known, reversed(branch)), -1)
    extends, new = shared >= 0 and branch[shared].is_end, range(shared + 1, last + 1)
    forks = [index for index, node in branch.items() if node.is_fork][-FORKS:]
    ends = (layout.tools.stop - 1, head, shared, last)
    found = {*hinted, *forks, *ends, *new[:FIRST_NEW], *new[-LAST_NEW:]}
    found.update(marker.index for marker in layout.theirs.markers)
    found.update(at for end in ends if (at := layout.markable_before(end + 1)) is not None)
    places = [
        at
        for at in sorted(found)
        if layout.is_cacheable(at) and (at in ends or layout.markable(at))
    ]

    def position(index: int) -> int:
        return index - head if index <= head else min(last - index, LAST_NEW + 1)

    def if_new(index: int) -> Contexts:
        after = 0 if extends else min(index - shared, FIRST_NEW + 1)
        named = contexts_of(
            caller, PrefixKind(False, index <= head, extends), (position(index), after)
        )
        # Two programs may open alike. Then the text that this follows tells them apart.
        is_after_head = 0 <= shared <= head and branch[shared].visits >= OWN_RECORD
        return (*named, named[-1] ^ layout.ids[shared]) if is_after_head else named

    def if_known(index: int, visits: int, was_end: bool, inside: int = -1) -> Contexts:
        often = min(visits, OWN_RECORD + 1) if visits < OFTEN else OFTEN
        named = contexts_of(caller, PrefixKind(True, index <= head, was_end), (often, inside))
        return (*named, layout.ids[index]) if visits >= OWN_RECORD else named

    contexts, later = {}, {}
    for at in places:
        if (node := known(at)) is None:
            contexts[at], later[at] = if_new(at), if_known(at, 1, at == last)
            continue
        inside = position(at) if head < at < shared else -1
        contexts[at] = later[at] = if_known(at, node.visits, node.is_end, inside)
        if node.visits < OWN_RECORD:
            later[at] = if_known(at, node.visits + 1, at == last)
    waiting = (index for index, node in branch.items() if node.contexts)
    visits = {
        at: Visit(
            layout.ids[at],
            is_afresh=layout.ids[at] in tree.nodes and not known(at),
            contexts=contexts.get(at, ()),
            is_end=at == last,
            is_fork=at == shared < last and not extends,
        )
        for at in sorted({shared, *places, *waiting, *new[:REMEMBERED], *new[-REMEMBERED:]} - {-1})
    }
    return visits, later


class PrefixKind(NamedTuple):
    """All that the broadest context knows of a prefix."""

    is_known: bool
    in_head: bool  # it ends in the tools or the system text
    at_end: bool  # an earlier request ended with it or, if it is new, where the new text begins


PREFIX_KINDS = list(starmap(PrefixKind, product((False, True), repeat=3)))


@lru_cache(maxsize=4096)  # which also lets many nodes share one tuple
def contexts_of(caller: Caller, kind: PrefixKind, detail: tuple[int, int]) -> Contexts:
    """Applications with the same tools share all but the last."""
    broad, narrow = _name(*kind), _name(*kind, *detail)
    return caller.tools ^ broad, caller.tools ^ narrow, caller.opening ^ narrow


def usual_contexts(caller: Caller, kind: PrefixKind) -> Contexts:
    """For evidence that a release stored, which says no more of a prefix than its kind."""
    often, after = (*range(1, OWN_RECORD + 2), OFTEN), range(FIRST_NEW + 2)
    details = product(often, [-1]) if kind.is_known else product([0], after)
    return tuple(
        dict.fromkeys(name for each in details for name in contexts_of(caller, kind, each))
    )


def _name(*features: int) -> int:
    """Learned state holds these names, so they must not depend on a name in the code."""
    return xxh3_64_intdigest(repr([*map(int, features)]).encode()) >> 1
