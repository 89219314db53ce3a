from random import Random

import pytest
from msgspec.structs import replace
from pytest import approx  # noqa: PT013

from keepwarm.cache.bill import bill
from keepwarm.cache.layout import Marker, Marking
from keepwarm.planning import search
from keepwarm.planning.estimator import AGES, Odds
from keepwarm.planning.search import Limits, Pings, Prospect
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

BOTH, PINGED = Limits(lifetimes=(SHORT, LONG)), Limits(lifetimes=(SHORT,), ping_for=580)
CHAT = "tool:1000 system:1000 user:1000 assistant:1000 user:1000"


def odds(rates):
    """`rates` are by the upper edge of an age."""
    return Odds([rates.get(edge, 0) for edge in AGES])


# The odds of the next return, and of each one after that.
NEVER = odds({}), odds({})
BUSY = odds({3: 1}), odds({3: 1})
HOURLY = odds({3600: 0.9}), odds({3600: 0.9})
PAUSING = odds({600: 0.9}), odds({600: 0.9})
PAUSES_ONCE = odds({600: 0.9}), odds({})


def once(chance):
    return odds({300: chance}), odds({})


def prospects(layout, limits, returns):
    return {at: Prospect(*each, layout, limits, 1) for at, each in enumerate(returns) if each}


def cheapest(layout, *returns, held=None, limits=BOTH):
    return search.cheapest(layout, held or {}, limits, prospects(layout, limits, returns))[0]


def test_an_entry_is_worth_what_later_requests_would_pay_without_it():
    first, later = odds({300: 0.5, 3600: 0.5}), odds({300: 0.5, 3600: 0.6})
    prospect = Prospect(first, later, lay(CHAT), BOTH, 1)
    # A miss is best met by writing for an hour: 2, and then four reads at 0.1.
    assert prospect.saved(3600, 0.1) == approx(0.75 * (2.4 - 0.5))
    assert prospect.saved(300, 0.1) == approx(0.5 * (2.4 - (0.1 + 0.3 * 2.4) / 0.5))
    doubted = Prospect(first, later, lay(CHAT), BOTH, 0.5)
    assert (doubted.chance, doubted.saved(300, 0.1)) == approx((0.75, 0.25 * (4.8125 - 3.6625)))


def test_no_prefix_is_counted_on_for_ever():
    assert Prospect(*BUSY, lay(CHAT), BOTH, 1).saved(300, 0.1) == approx(0.98 * 1.15)


def test_a_miss_may_be_met_with_the_free_cache():
    half = odds({300: 0.5})
    prospect = Prospect(half, half, lay(CHAT, OPTIONAL), Limits(lifetimes=(SHORT,)), 1)
    assert prospect.saved(300, 0.1) == approx(0.5 * (1.2 - 0.2))


def test_pings_extend_the_horizon():
    assert search.horizon_of(lay(CHAT), PINGED) == 3600 + 580


def test_a_write_must_be_likelier_to_be_read_than_its_premium_over_its_saving():
    layout = lay("user:1000")  # 0.25 / 0.9 is 0.278
    assert cheapest(layout, once(0.27)) == Marking()
    assert cheapest(layout, once(0.29)) == marking(0)


def test_writing_stops_where_the_odds_drop():
    assert cheapest(lay(CHAT), BUSY, BUSY, BUSY, NEVER, NEVER) == marking(0, 1, 2)
    assert cheapest(lay(CHAT), *[HOURLY] * 2, *[NEVER] * 3) == marking(long=[0, 1])


def test_a_slow_head_is_written_for_longer_than_a_busy_tail():
    slow = (odds({3: 0.5, 3600: 0.9}),) * 2
    found = cheapest(lay("system:9000 user:1000 user:9"), slow, once(0.5), NEVER)
    assert found == marking(1, long=[0])
    assert cheapest(lay("user:1000 user:9"), HOURLY, HOURLY) == marking(long=[0, 1])


def test_a_live_entry_is_read_though_it_will_never_be_again():
    assert cheapest(lay("user:1000 user:9 user:900"), *[NEVER] * 3, held=entries(0)) == marking(0)


def test_new_text_may_last_as_long_as_the_entry_that_it_rests_on_and_no_longer():
    layout, slow = lay("user:1000 user:1000"), (odds({3: 0.5, 3600: 0.9}),) * 2
    assert cheapest(layout, slow, slow, held=entries(long=[0])) == marking(long=[0, 1])
    assert cheapest(layout, slow, slow, held=entries(0)) == marking(0)


def test_of_plans_that_cost_the_same_the_simplest_wins():
    assert (
        cheapest(
            lay("user:1000", REQUEST_MARKER),
            NEVER,
            limits=Limits(lifetimes=(FREE, replace(FREE, seconds=900))),
        ).lifetime
        == FREE
    )


def test_a_prompt_that_the_caller_will_send_again_is_cached_whole():
    layout, limits = lay("user:1000 assistant:9000"), replace(BOTH, is_whole=True)
    assert cheapest(layout, NEVER, NEVER, limits=limits) == marking(0, 1)
    assert cheapest(layout, HOURLY, NEVER, limits=limits) == marking(1, long=[0])


def test_a_tail_that_takes_no_marker_is_cached_up_to_the_block_before():
    assert cheapest(lay("user:1000 user:9", unmarkable=[1]), BUSY, BUSY) == marking(0)


def test_spare_slots_go_where_most_tokens_are_likeliest_to_be_shared():
    layout = lay("system:1000" + " user:100" * 7)
    returns = [once(chance) for chance in (0.9, 0.9, 0.8, 0.78, 0.6, 0.55, 0.4, 0.4)]
    assert cheapest(layout, *returns) == marking(1, 3, 5, 7)


def test_with_no_evidence_spare_slots_go_to_sections_hints_and_the_last_part_but_one():
    layout, even = lay("system:1000 system:9" + " user:9" * 5), [once(0.5)] * 7
    assert cheapest(layout, *even) == marking(1, 5, 6)
    assert cheapest(layout, *even, limits=replace(BOTH, hinted=(3,))) == marking(1, 3, 5, 6)
    layout.rules = replace(MARKERS, max_markers=2)
    assert cheapest(layout, *even) == marking(1, 6)
    assert cheapest(lay(CHAT), *even[:5]) == marking(0, 1, 4)


def test_the_providers_own_breakpoint_is_turned_off_where_it_would_be_wasted():
    layout = lay("system:1000 user:1000", BREAKPOINTS)
    assert cheapest(layout, BUSY, NEVER) == marking(0, explicit=True)
    assert cheapest(layout, NEVER, NEVER) == Marking(explicit=True)
    assert cheapest(layout, BUSY, BUSY) == marking(0)
    assert cheapest(layout, HOURLY, HOURLY) == marking(long=[0], lifetime=LONG)
    assert cheapest(layout, NEVER, NEVER, limits=replace(BOTH, explicit=False)) == marking(0)


def test_the_free_cache_is_given_up_only_for_many_reads():
    layout, limits = lay("user:1000", OPTIONAL), Limits(lifetimes=(SHORT,))
    assert cheapest(layout, once(0.9), limits=limits) == Marking()
    assert cheapest(layout, BUSY, limits=limits) == marking(0)


def test_a_cache_without_markers_is_only_asked_for_a_lifetime():
    layout, limits = lay("user:1000", REQUEST_MARKER), Limits(lifetimes=(FREE, LONG))
    assert cheapest(layout, BUSY, limits=limits) == Marking(lifetime=FREE)
    assert cheapest(layout, HOURLY, limits=limits) == Marking(lifetime=LONG)
    theirs = Marking(lifetime=LONG)
    assert search.fixed(lay(CHAT, AUTOMATIC, theirs), {}, limits) == theirs
    assert search.fixed(lay(CHAT, NO_CACHE), {}, limits) == Marking()


# Legal markings


def test_fixed_markers_end_the_request_the_system_text_and_the_tools():
    assert search.fixed(lay(CHAT), {}, BOTH) == marking(0, 1, 4)
    assert search.fixed(lay(CHAT, unmarkable=[1, 4]), {}, BOTH) == marking(0, 3)
    assert search.fixed(lay(CHAT, unmarkable=range(5)), {}, BOTH) == Marking()
    assert search.fixed(lay("system:100 user:1000"), {}, BOTH) == marking(1)
    assert search.fixed(lay(CHAT), {}, replace(BOTH, hinted=(2, 3))) == marking(1, 2, 3, 4)


def test_the_callers_markers_stay_and_take_their_slots():
    assert search.fixed(lay(CHAT, theirs=marking(2, 3)), {}, BOTH) == marking(1, 2, 3, 4)
    assert search.fixed(lay(CHAT, theirs=marking(long=[1])), {}, BOTH) == marking(4, long=[0, 1])
    crowded = lay(CHAT + " user:9", theirs=marking(0, 1, 2, 3, 4))
    assert search.fixed(crowded, {}, replace(BOTH, hinted=(5,))) == crowded.theirs


def test_the_callers_lifetimes_change_only_where_the_user_allows():
    layout = lay(CHAT, theirs=marking(1))
    assert search.arrange(layout, {}, BOTH, 4, LONG, 2, [0]) == marking(1, 2, 4, long=[0])
    retimed = search.arrange(layout, {}, replace(BOTH, may_retime=True), 4, LONG, 2, [0])
    assert retimed == marking(4, long=[0, 1, 2])


def test_the_callers_breakpoints_inherit_no_other_lifetime():
    layout = lay(CHAT, BREAKPOINTS, marking(1))
    assert search.arrange(layout, entries(4), BOTH, 4, LONG, 4, []) == marking(1, 4)
    assert search.fixed(layout, {}, replace(BOTH, hinted=(2, 3))) == marking(1, 2, 3)
    assert search.arrange(layout, entries(4), BOTH, 4, LONG, 0, []) == marking(1, long=[0])
    off = Marking(explicit=True)
    assert search.fixed(lay(CHAT, BREAKPOINTS, off), {}, BOTH) == off
    layout = lay(CHAT, BREAKPOINTS, marking(2, explicit=True))
    assert search.fixed(layout, {}, BOTH) == marking(0, 1, 2, 4, explicit=True)


def test_a_long_entry_is_asked_for_again_with_its_lifetime():
    held = entries(2, long=[1, 4])
    assert search.arrange(lay(CHAT), held, BOTH, 3, SHORT, -1, [0]) == marking(3, long=[0, 1])
    assert search.arrange(lay(CHAT), held, BOTH, 1, SHORT, -1, []) == marking(long=[1])
    assert search.arrange(lay(CHAT), held, BOTH, 3, LONG, 0, []) == marking(3, long=[0])
    assert search.arrange(lay(CHAT), entries(1), PINGED, 2, SHORT, -1, []) == marking(2)


def test_an_entry_beyond_the_look_back_gets_a_marker_of_its_own():
    def arranged(prompt, held, end):
        layout = lay(prompt, replace(MARKERS, lookback=2))
        return search.arrange(layout, held, BOTH, end, SHORT, -1, [])

    chat = "system:1000 user:9 user:9 assistant:9 user:9 user:9"
    assert arranged(chat, entries(1, 5), 4) == marking(1, 4)
    assert arranged(chat, entries(3), 4) == marking(4)
    assert arranged(chat, entries(1, 5), 5) == marking(5)
    assert arranged("user:1000 user:9 user:9", entries(0), 2) == marking(0, 2)
    # Another machine may have written where the last turn ended.
    assert arranged(chat, entries(0), 5) == marking(2, 5)
    assert arranged(chat, {}, 1) == marking(1)
    assert arranged("user:1000 assistant:9 user:9", {}, 2) == marking(0, 2)


def test_a_threads_turn_marks_its_end_and_if_it_is_long_its_start():
    held = [Marker(-1, SHORT)]
    assert search.thread_turn(lay("user:9 " * 10), [], LONG) == marking(long=[9])
    assert search.thread_turn(lay("user:9 " * 11, unmarkable=[0]), held, LONG) == marking(1, 10)
    assert search.thread_turn(lay("user:9 " * 11), held * 3, SHORT) == marking(10)
    assert search.thread_turn(lay("user:9 " * 11), held * 5, SHORT) == Marking()
    assert search.thread_turn(lay("user:9", theirs=marking(0)), held, LONG) == marking(0)
    assert search.thread_turn(lay("system:9 user:9", unmarkable=[1]), [], SHORT) == Marking()


@pytest.mark.parametrize("rules", [MARKERS, BREAKPOINTS], ids=lambda rules: rules.control)
def test_every_plan_is_one_that_the_provider_accepts(rules):
    random = Random(1)
    for _ in range(40):
        refused, theirs, held, hinted = (random.sample(range(7), 2) for _ in range(4))
        theirs = sorted({*theirs} - {*refused})[: random.randint(0, 2)]
        cut = random.randint(0, 2)
        theirs = marking(*theirs[cut:], long=theirs[:cut])
        layout = lay(CHAT + " user:9 user:9", rules, theirs, unmarkable=refused)
        returns = random.choices([NEVER, BUSY, HOURLY, once(0.5)], k=7)
        held, limits = entries(held[0], long=held[1:]), replace(BOTH, hinted=tuple(hinted))
        learned = cheapest(layout, *returns, held=held, limits=limits)
        for plan in learned, search.fixed(layout, held, limits):
            places, seconds = zip(*((m.index, m.lifetime.seconds) for m in plan.markers), (7, 0))  # noqa: B905
            assert {*theirs.markers} <= {*plan.markers}
            assert len(plan.markers) <= 4
            assert list(places) == sorted({*places} - {*refused})
            assert list(seconds) == sorted(seconds, reverse=True)


# Pings. Two cover a pause of up to ten minutes. If nine in ten prefixes return in its second half,
# 1.16 of them go on average.


def pings(prompt, *returns, limits=PINGED):
    layout = lay(prompt)
    billed = bill(layout, {}, marking(*range(len(returns))))
    return search.best_pings(layout, billed, limits, prospects(layout, limits, returns))


def test_pings_gain_the_reads_that_they_save_less_their_cost():
    # Nine later pauses have 10.44 pings, and the entry saves 8.1 for each token.
    gain = -1020 * 1.16 - 20 * 10.44 + 10_000 * (8.1 - 1.044)
    assert pings("system:10000 user:100", PAUSING) == (Pings(0, 2, 1020), approx(gain))
    gain = -1120 * 1.16 - 120 * 10.44 + 10_000 * (8.1 - 1.044)  # it must send the later messages
    assert pings("user:10000 user:100", PAUSING) == (Pings(0, 2, 1120), approx(gain))


def test_no_ping_is_bought_past_the_limit_or_in_vain():
    assert pings("system:10000", PAUSING, limits=replace(PINGED, ping_for=579)) == (None, 0)
    assert pings("system:10000", BUSY) == pings("system:10000", NEVER) == (None, 0)


def test_a_busy_system_prompt_adds_to_the_cost_of_a_ping_and_not_to_its_gain():
    assert pings("system:10000 user:1000", BUSY, PAUSING) == (None, 0)
    gain = -1120 * 1.16 - 20 * 10.44 - 1000 * 1.044 + 10_000 * (8.1 - 1.044)
    assert pings("system:1000 user:10000", BUSY, PAUSING) == (Pings(1, 2, 1120), approx(gain))


def test_a_head_that_outlives_its_conversation_pays_for_its_own_later_pings():
    gain = -2020 * 1.16 - 20 * 1.8 + 10_000 * (8.1 - 1.044) + 10_000 * (0.81 - 0.18)
    found = pings("system:10000 user:10000", PAUSING, PAUSES_ONCE)
    assert found == (Pings(1, 2, 2020), approx(gain))


def test_pings_make_a_write_worth_while():
    layout = lay("system:10000")
    found = search.cheapest(layout, {}, PINGED, prospects(layout, PINGED, [PAUSING]))
    assert found == (marking(0), Pings(0, 2, 1020))
