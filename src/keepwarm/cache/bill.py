"""What a provider's cache reads, writes and charges for one request.

No other part of the engine has these rules. The simulator has its own model, to check this one.
"""

from msgspec import Struct

from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.formats.reply import Usage
from keepwarm.providers.rules import Control, Rules

# An automatic cache keeps every prefix. The model follows those that end with so many last blocks.
_AUTOMATIC_ENDS = 12


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A prefix that the provider has cached."""

    used_at: float
    seconds: int  # its lifetime, which each use begins again
    is_free: bool = False  # an automatic cache wrote it at no charge


class Bill(Struct, frozen=True):
    read: int = -1  # the block that ends what is read
    writes: tuple[Marker, ...] = ()  # each pays for the blocks since the last write or the read
    kept: dict[int, int] = {}  # by block, in order: the lifetime of each entry written or renewed
    is_free: bool = False  # the automatic cache serves it

    def usage(self, layout: Layout, output: int = 0) -> Usage:
        covered = read = layout.tokens(self.read)
        if self.is_free:
            covered = read = read - read % layout.rules.step
        written: dict[str, int] = {}
        for marker in self.writes:
            if (more := layout.tokens(marker.index) - covered) > 0:
                written[marker.lifetime.name] = written.get(marker.lifetime.name, 0) + more
                covered += more
        uncached = layout.total - covered
        return Usage(uncached=uncached, cache_read=read, cache_write_by_ttl=written, output=output)

    def cost(self, layout: Layout) -> float:
        return cost_of(self.usage(layout), layout.rules, self.is_free)


def bill(layout: Layout, entries: dict[int, Entry], marking: Marking) -> Bill:
    """`entries` are the live ones along the request, by block and in order."""
    rules, last, markers = layout.rules, layout.last, marking.markers
    control, lifetime = rules.control, marking.lifetime or rules.lifetimes[0]
    is_automatic = control is Control.AUTOMATIC or (
        control is Control.OPTIONAL_MARKERS and not markers
    )
    is_implicit = control is Control.BREAKPOINTS and not marking.explicit
    is_free = is_automatic and (control is Control.OPTIONAL_MARKERS or lifetime.write == 1)
    if control is Control.NONE:
        return Bill()
    if is_automatic:
        ends = {layout.tools.stop - 1, layout.system.stop - 1, *layout.messages[-_AUTOMATIC_ENDS:]}
        markers = tuple(Marker(index, lifetime) for index in sorted(ends))
    elif is_implicit and not (markers and markers[-1].index == last):
        markers = (*markers, Marker(last, lifetime))
    elif control is Control.REQUEST_MARKER:
        markers = (Marker(last, lifetime),) if marking.lifetime else ()

    def is_found(index: int) -> bool:
        if control is Control.OPTIONAL_MARKERS and entries[index].is_free != is_free:
            return False  # the two caches are apart
        if is_automatic or control is Control.REQUEST_MARKER:
            return True
        if is_implicit and (index == last or _ends_message(layout, index)):
            return True
        return any(reaches(layout, marker.index, index) for marker in markers)

    read = next(filter(layout.is_cacheable, filter(is_found, reversed(entries))), -1)
    # A read extends nothing, and an entry is not counted on to outlast the one that it rests on.
    longest = entries[read].seconds if read >= 0 and not is_free else rules.lifetimes[-1].seconds
    kept, writes = {read: entries[read].seconds} if read >= 0 else {}, []
    for marker in markers if is_automatic else markers[-rules.max_markers :]:
        if layout.is_cacheable(index := marker.index):
            held = entries.get(index) if index <= read and not is_free else None
            kept[index] = held.seconds if held else min(marker.lifetime.seconds, longest)
            writes += [marker] if index > read and not is_free else []
    return Bill(read, tuple(writes), dict(sorted(kept.items())), is_free)


def reaches(layout: Layout, marker: int, entry: int) -> bool:
    """Whether the provider, looking back from a marker, finds an entry."""
    rules, distance = layout.rules, marker - entry
    if rules.control is Control.BREAKPOINTS or distance <= 0:
        return distance == 0
    if rules.merges_tool_runs and entry in layout.messages:
        distance = layout.blocks[marker].position - layout.blocks[entry].position
    return distance < rules.lookback


def cost_of(usage: Usage, rules: Rules, is_free: bool = False) -> float:
    """The input's cost, in tokens at the plain price. Every cost in the planner has this unit."""
    cost = usage.uncached + usage.cache_read * read_price(rules, is_free)
    for name, tokens in usage.cache_write_by_ttl.items():
        cost += tokens * rules.lifetime(name).write
    return cost


def read_price(rules: Rules, is_free: bool) -> float:
    return rules.automatic_read if is_free and rules.automatic_read else rules.read


def _ends_message(layout: Layout, index: int) -> bool:
    following, block = layout.blocks[index + 1], layout.blocks[index]
    return following.item != block.item or index + 1 == layout.messages.start
