from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from keepwarm.providers.rules import Lifetime, Rules
from keepwarm.simulator.cache import SMALLEST_SWEEP, Cache, Charge, Position, Visit

SHORT, LONG = Lifetime("5m", 300, 1.25), Lifetime("1h", 3600, 2.0)
RULES = Rules(minimum=1000, lifetimes=(SHORT, LONG))


def visit(blocks, marks, now=0.0, rules=RULES, name="", turns=(), **extra):
    """Blocks of 1,000 tokens, numbered from 1."""
    positions = [
        Position((name, n), n * 1000, marks.get(n), ends_turn=n in turns)
        for n in range(1, blocks + 1)
    ]
    return Visit(positions, rules, now, **extra)


def test_writes_to_the_last_marker_and_then_reads():
    cache = Cache()
    assert cache.markers(visit(3, {2: SHORT})) == Charge(1000, 0, {SHORT: 2000})
    charge = cache.markers(visit(5, {4: SHORT}))
    assert charge == Charge(1000, 2000, {SHORT: 2000})
    assert charge.units(0.1) == 1000 + 200 + 2500


def test_entries_exist_only_at_markers():
    cache = Cache()
    cache.markers(visit(3, {3: SHORT}))
    assert cache.markers(visit(2, {2: SHORT})).read == 0


def test_nothing_is_cached_under_the_minimum():
    cache, rules = Cache(), replace(RULES, minimum=1001)
    for _ in range(2):
        assert cache.markers(visit(1, {1: SHORT}, rules=rules)) == Charge(1000)


def test_look_back_is_twenty_positions_with_the_marker():
    for marker, read in ((20, 1000), (21, 0)):
        cache = Cache()
        cache.markers(visit(1, {1: SHORT}))
        assert cache.markers(visit(marker, {marker: SHORT})).read == read


def test_a_read_renews_and_silence_expires():
    cache = Cache()
    cache.markers(visit(1, {1: SHORT}))
    assert cache.markers(visit(2, {2: SHORT}, now=299)).read == 1000
    assert cache.markers(visit(1, {1: SHORT}, now=598)).read == 1000
    assert cache.markers(visit(1, {1: SHORT}, now=899)).read == 0


def test_an_entry_is_readable_once_its_reply_begins_and_ages_from_the_request():
    cache = Cache()
    cache.markers(visit(1, {1: SHORT}, latency=2))
    cache.markers(visit(1, {1: SHORT}, latency=2, name="other"))
    assert cache.markers(visit(1, {1: SHORT}, now=1, latency=2)).write == 1000
    assert cache.markers(visit(1, {1: SHORT}, now=2, latency=2)).read == 1000
    assert cache.markers(visit(1, {1: SHORT}, now=301, name="other")).read == 0


def test_mixed_lifetimes_split_the_write():
    assert Cache().markers(visit(5, {2: LONG, 5: SHORT})) == Charge(0, 0, {LONG: 2000, SHORT: 3000})


def test_a_short_marker_reads_a_long_entry():
    cache = Cache()
    cache.markers(visit(2, {2: LONG}))
    assert cache.markers(visit(2, {2: SHORT}, now=3000)) == Charge(0, 2000)


@pytest.fixture(params=["markers", "breakpoints"])
def charge(request):
    cache = Cache()
    return (
        cache.markers if request.param == "markers" else partial(cache.breakpoints, implicit=None)
    )


def test_a_long_marker_reads_a_short_entry_and_renews_it_for_the_short_lifetime(charge):
    charge(visit(2, {2: SHORT}))
    for now in (299, 598):
        assert charge(visit(2, {2: LONG}, now=now)) == Charge(0, 2000)
    assert charge(visit(2, {2: LONG}, now=899)) == Charge(0, 0, {LONG: 2000})
    assert charge(visit(2, {2: LONG}, now=4000)) == Charge(0, 2000)


@pytest.mark.parametrize(("base", "read"), [(SHORT, 0), (LONG, 4000)])
def test_an_entry_lasts_no_longer_than_the_one_it_was_written_on(charge, base, read):
    charge(visit(2, {2: base}))
    marks = {1: LONG, 2: LONG, 4: LONG, 5: SHORT}
    assert charge(visit(5, marks)) == Charge(0, 2000, {LONG: 2000, SHORT: 1000})
    assert charge(visit(5, marks, now=400)).read == read


def test_a_long_entry_under_a_short_hit_keeps_its_lifetime(charge):
    for now in (0, 200):
        charge(visit(2, {1: LONG, 2: SHORT}, now=now))
    assert charge(visit(2, {1: LONG, 2: SHORT}, now=3700)).read == 1000


def test_a_marker_before_the_read_point_is_free():
    cache = Cache()
    cache.markers(visit(5, {5: SHORT}))
    assert cache.markers(visit(5, {2: SHORT, 5: SHORT})) == Charge(0, 5000)
    assert cache.markers(visit(2, {2: SHORT})) == Charge(0, 2000)


def test_implicit_mode_writes_the_last_turn_and_three_breakpoints():
    cache = Cache()
    marks = dict.fromkeys((1, 2, 3, 4), SHORT)
    assert cache.breakpoints(visit(6, marks, turns={5}), SHORT) == Charge(1000, 0, {SHORT: 5000})
    assert cache.breakpoints(visit(2, {2: SHORT}), None).read == 2000
    assert cache.breakpoints(visit(1, {1: SHORT}), None).read == 0
    assert cache.breakpoints(visit(40, {}, turns={5, 40}), SHORT).read == 5000
    assert cache.breakpoints(visit(40, {}, turns={5, 40}), None) == Charge(40000)


def test_automatic_reads_are_floored_to_the_step():
    cache, rules = Cache(), Rules(minimum=1024, step=128)
    free = rules.lifetimes[0]
    assert cache.automatic(visit(3, {}, rules=rules), free) == Charge(3000)
    assert cache.automatic(visit(2, {}, rules=rules), free) == Charge(80, 1920)


def test_expired_entries_are_dropped():
    cache = Cache()
    for second in range(3 * SMALLEST_SWEEP):
        cache.markers(visit(1, {1: SHORT}, now=second, name=second))
    assert 300 <= len(cache) <= SMALLEST_SWEEP


@given(
    st.lists(
        st.tuples(st.sets(st.integers(1, 30), max_size=4), st.integers(0, 30), st.integers(0, 900))
    )
)
def test_everything_up_to_the_last_marker_is_read_or_written_once(calls):
    cache, now = Cache(), 0
    for places, long_until, gap in calls:
        now += gap
        marks = {n: LONG if n <= long_until else SHORT for n in places}
        charge = cache.markers(visit(30, marks, now=now))
        assert charge.read >= 0
        assert all(tokens > 0 for tokens in charge.written.values())
        assert charge.read + charge.write == 1000 * max(places, default=0)
        assert charge.total == 30_000
        assert cache.markers(visit(30, marks, now=now)).write == 0
