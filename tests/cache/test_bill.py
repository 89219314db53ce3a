from random import Random

import pytest
from msgspec.structs import replace

from keepwarm.cache.bill import Bill, Entry, bill, cost_of
from keepwarm.cache.layout import Marker, Marking
from keepwarm.cache.tree import Tree, World, keep, live
from keepwarm.formats.reply import Usage
from keepwarm.providers.rules import Control
from keepwarm.simulator.cache import Cache, Position, Visit
from tests.support.layouts import (
    AUTOMATIC,
    BREAKPOINTS,
    FREE,
    LONG,
    MARKERS,
    NO_CACHE,
    OPTIONAL,
    REQUEST_MARKER,
    SHORT,
    entries,
    lay,
    marking,
)

CHAT = "system:1100 user:200 user:300 assistant:400 user:100"  # 1100, 1300, 1600, 2000, 2100


def test_each_stretch_is_billed_at_the_lifetime_of_the_marker_that_ends_it():
    layout = lay(CHAT, apart=10)
    billed = bill(layout, entries(long=[0]), marking(2, 3, long=[1]))
    assert billed.usage(layout, 5) == Usage(
        uncached=110, cache_read=1100, cache_write_by_ttl={"1h": 200, "5m": 700}, output=5
    )
    assert billed.cost(layout) == 110 + 110 + 400 + 875
    assert list(billed.kept.items()) == [(0, 3600), (1, 3600), (2, 300), (3, 300)]


def test_a_long_marker_on_a_short_entry_is_a_read_and_extends_nothing():
    billed = bill(lay(CHAT), entries(2), marking(long=[2, 4]))
    assert billed == Bill(2, (Marker(4, LONG),), {2: 300, 4: 300})
    assert bill(lay(CHAT), entries(0), marking(long=[4])).kept == {0: 300, 4: 300}


def test_markers_inside_what_is_read_are_free():
    billed = bill(lay(CHAT), entries(4, long=[0, 2]), marking(0, 1, 4))
    assert billed == Bill(4, (), {0: 3600, 1: 300, 4: 300})


def test_nothing_is_cached_without_a_marker_a_cache_or_the_minimum():
    assert bill(lay(CHAT), entries(4), Marking()) == Bill()
    assert bill(lay(CHAT, NO_CACHE), entries(4), marking(4)) == Bill()
    assert bill(lay("user:400"), entries(0), marking(0)) == Bill()
    assert Bill().usage(lay(CHAT)) == Usage(uncached=2100)


def test_only_the_last_markers_are_written():
    assert list(bill(lay(CHAT), {}, marking(0, 1, 2, 3, 4)).kept) == [1, 2, 3, 4]


def test_a_marker_looks_back_a_short_way_and_never_forward():
    layout = lay(CHAT, replace(MARKERS, lookback=2))
    assert [bill(layout, entries(1), marking(at)).read for at in range(4)] == [-1, 1, 1, -1]


def test_a_breakpoint_is_added_at_the_end_and_finds_the_ends_of_messages():
    layout = lay(CHAT, BREAKPOINTS)
    assert [bill(layout, entries(at), Marking()).read for at in range(5)] == [0, -1, 2, 3, 4]
    assert bill(layout, {}, marking(0)).writes == (Marker(0, SHORT), Marker(4, SHORT))
    assert bill(layout, {}, marking(0, long=[4])).writes == (Marker(0, SHORT), Marker(4, LONG))
    assert bill(layout, entries(2), marking(3, explicit=True)) == Bill(
        -1, (Marker(3, SHORT),), {3: 300}
    )


def test_an_automatic_cache_reads_in_steps_and_writes_for_free():
    layout = lay(CHAT, AUTOMATIC)
    billed = bill(layout, entries(2, is_free=True), Marking())
    assert billed == Bill(2, (), dict.fromkeys(range(5), 300), is_free=True)
    assert billed.cost(layout) == 1500 * 0.5 + 600


def test_an_automatic_cache_charges_for_a_longer_lifetime_beyond_what_it_reads():
    layout = lay(CHAT, replace(AUTOMATIC, lifetimes=(FREE, LONG)))
    billed = bill(layout, entries(3, is_free=True), Marking(lifetime=LONG))
    assert billed.cost(layout) == 2000 * 0.5 + 100 * 2


def test_a_free_entry_takes_the_lifetime_that_its_cache_is_now_known_to_have():
    layout = lay("user:1000 user:9", replace(AUTOMATIC, lifetimes=(replace(FREE, seconds=900),)))
    assert bill(layout, entries(0, is_free=True), Marking()).kept == {0: 900, 1: 900}


def test_of_an_automatic_cache_only_the_ends_of_sections_and_the_last_blocks_are_followed():
    layout = lay("tool:1000 tool.b:50 system:9 system:9" + " user:9" * 14, AUTOMATIC)
    assert list(bill(layout, {}, Marking()).kept) == [1, 3, *range(6, 18)]


def test_optional_markers_trade_the_free_cache_for_another():
    layout, free, paid = lay(CHAT, OPTIONAL), entries(4, is_free=True), entries(4)
    assert bill(layout, free, Marking()).cost(layout) == 2100 * 0.2
    assert bill(layout, free, marking(4)).cost(layout) == 2100 * 1.25
    assert bill(layout, paid, marking(4)).cost(layout) == 2100 * 0.1
    assert bill(layout, paid, Marking()).cost(layout) == 2100


def test_a_write_of_an_unknown_lifetime_has_the_usual_price():
    assert cost_of(Usage(cache_write_by_ttl={"2d": 100}), MARKERS) == 125


# The simulator has a model of its own, and the two must agree


def _short_and_long(random, places):
    chosen = sorted(random.sample(places, random.randint(0, min(3, len(places)))))
    cut = random.randint(0, len(chosen))
    return marking(*chosen[cut:], long=chosen[:cut])


def _breakpoints(random, places):
    explicit, asked = random.random() < 0.4, random.choice([None, LONG])
    markers = _short_and_long(random, places[:-1]).markers
    return Marking(tuple(Marker(each.index, asked or SHORT) for each in markers), asked, explicit)


# `bill` keeps one entry for each prefix, so a run stays with one cache and, if that is an
# automatic one, with one lifetime. It merges runs of tool calls only among the messages.
KINDS = {
    "markers": (replace(MARKERS, lookback=3), _short_and_long),
    "merged tool runs": (replace(MARKERS, lookback=3, merges_tool_runs=True), _short_and_long),
    "breakpoints": (BREAKPOINTS, _breakpoints),
    "automatic": (AUTOMATIC, lambda *_: Marking()),
    "automatic, paid": (
        replace(AUTOMATIC, step=1, lifetimes=(FREE, LONG)),
        lambda *_: Marking(lifetime=LONG),
    ),
    "optional, unmarked": (OPTIONAL, lambda *_: Marking()),
    "optional, marked": (OPTIONAL, lambda random, places: marking(random.choice(places))),
    "request marker": (
        REQUEST_MARKER,
        lambda random, _: Marking(lifetime=random.choice([None, FREE, LONG])),
    ),
}


def _prompts(random, has_head):
    """Each one goes on from some part of a recent one."""
    recent = [["tool:300", "system:500"] if has_head else []]
    while True:
        words = random.choice(recent[-3:])
        words = words[: random.choice([9, 9, random.randint(2, 9)])]
        for _ in range(random.randint(not words, 4)):
            kind = random.choice(["user", "assistant", "call", "call", "result", "result"])
            words = [*words, f"{kind}:{random.choice([110, 420])}"]
        recent.append(words)
        yield " ".join(words)


def _simulated(cache, layout, asked, now):
    rules, blocks, marks = layout.rules, layout.blocks, {m.index: m.lifetime for m in asked.markers}
    positions = [
        Position(
            layout.ids[at],
            layout.tokens(at),
            marks.get(at),
            continues=rules.merges_tool_runs
            and at > 0
            and block.kind is blocks[at - 1].kind in ("tool_call", "tool_result"),
            ends_turn=at == layout.last or block.role != blocks[at + 1].role,
        )
        for at, block in enumerate(blocks)
    ]
    visit, read = Visit(positions, rules, now, trailing=layout.apart), rules.read
    if rules.control is Control.BREAKPOINTS:
        charge = cache.breakpoints(visit, None if asked.explicit else asked.lifetime or SHORT)
    elif rules.control is Control.REQUEST_MARKER:
        positions[-1].marker = asked.lifetime
        charge = cache.markers(visit) if asked.lifetime else cache.read_only(visit)
    elif rules.control is Control.MARKERS or marks:
        charge = cache.markers(visit)
    else:
        charge, read = cache.automatic(visit, asked.lifetime or FREE), rules.automatic_read or read
    written = {lifetime.name: tokens for lifetime, tokens in charge.written.items()}
    usage = Usage(uncached=charge.uncached, cache_read=charge.read, cache_write_by_ttl=written)
    return usage, charge.units(read)


@pytest.mark.parametrize("kind", KINDS)
def test_bill_agrees_with_the_simulator_on_random_traffic(kind):
    (rules, draw), random, now, reads = KINDS[kind], Random(kind), 0, 0
    prompts, cache, tree = _prompts(random, not rules.merges_tool_runs), Cache(), Tree()
    for _ in range(100):
        now += random.choice([1, 1, 1, 20, 100, 299, 300, 1500, 3600])
        layout = lay(next(prompts), rules, apart=3)
        layout = layout.counted({layout.last: layout.tokens(layout.last)}, 1)  # leaves no doubt
        asked = draw(random, range(len(layout.blocks)))
        billed = bill(layout, live(tree.branch(layout).entries[World.REAL], now), asked)
        usage, cost = _simulated(cache, layout, asked, now)
        assert (billed.usage(layout), billed.cost(layout)) == (usage, pytest.approx(cost))
        for at, seconds in billed.kept.items():
            keep(
                tree.touch(layout.ids[at], 0, now), World.REAL, Entry(now, seconds, billed.is_free)
            )
        reads += bool(usage.cache_read)
    assert 10 < reads < 90
