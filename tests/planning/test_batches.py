from math import inf

from msgspec.structs import replace
from pytest import approx  # noqa: PT013

from keepwarm.cache.layout import Marking
from keepwarm.planning.batches import Member, plan_batch
from tests.support.layouts import LONG, MARKERS, SHORT, lay, marking


def planned(heads, rates=None, room=inf, rules=MARKERS, **options):
    """Each request has one of the `heads`, and then a question of its own."""
    layouts = (lay(f"{head} user.q{n}:100", rules, **options) for n, head in enumerate(heads))
    members = dict(enumerate(map(Member.of, layouts)))
    return plan_batch(members, rules, rates or {SHORT: 1}, room)


def added(plan):
    return {number: Marking(tuple(reversed(markers))) for number, markers in plan.markers.items()}


def test_what_requests_share_is_marked_where_they_part():
    plan = planned(["system:1000 user:1000"] * 3 + ["system.other:5000"], {SHORT: 0.5})
    assert added(plan) == dict.fromkeys(range(3), marking(1))
    assert (plan.risk, plan.tokens, plan.readable) == (1500, 6000, 4000)
    assert plan.saving == approx(4000 * 0.5 * 1.15 - 1500)


def test_nothing_is_marked_that_would_not_pay():
    pair = ["system:1000"] * 2  # two premiums of 0.25 against one saving of 1.15: 0.435
    assert not planned(pair, {SHORT: 0.43}).markers
    assert planned(pair, {SHORT: 0.44}).markers
    assert not planned(["system:100"] * 9).markers
    assert not planned(pair, unmarkable=[0]).markers


def test_a_small_group_is_left_out_beside_one_that_pays():
    plan = planned(["system.few:1000"] * 2 + ["system:1000"] * 9, {SHORT: 0.43})
    assert list(plan.markers) == list(range(2, 11))


def test_the_lifetime_that_saves_most_is_taken():
    assert planned(["system:1000"] * 9, {SHORT: 1, LONG: 1}).lifetime == SHORT
    plan = planned(["system:1000"] * 9, {SHORT: 0.3, LONG: 1})
    assert (plan.lifetime, added(plan)[0], plan.risk) == (LONG, marking(long=[0]), 9000)


def test_groups_within_a_group_get_markers_of_their_own_while_slots_last():
    heads = ["system:1000 user.a:3000"] * 2 + ["system:1000 user.b:500"] * 2
    plan = planned(heads)
    assert (added(plan), plan.readable) == (dict.fromkeys(range(4), marking(0, 1)), 6500)
    one_slot = replace(MARKERS, max_markers=1)
    assert added(planned(heads, rules=one_slot)) == dict.fromkeys(range(4), marking(1))
    heads = ["system:3000 user.a:500"] * 2 + ["system:3000 user.b:500"] * 2
    assert added(planned(heads, rules=one_slot)) == dict.fromkeys(range(4), marking(0))


def test_a_fork_that_adds_next_to_nothing_is_not_weighed():
    heads = ["system:1000 user.a:9"] * 2 + ["system:1000 user.b:11"] * 2
    assert [len(planned(heads).markers[number]) for number in range(4)] == [1, 1, 2, 2]


def test_the_room_goes_to_the_largest_group_first():
    heads = ["system.few:1000"] * 2 + ["system:1000"] * 4
    assert list(planned(heads, room=750).markers) == [2, 3, 4]
    assert list(planned(heads, room=749).markers) == [2, 3]
    assert not planned(heads, room=250).markers


def test_a_marker_ahead_of_the_callers_risks_nothing():
    heads = ["system:1000"] * 3
    plan = planned(heads, {LONG: 1}, room=0, theirs=marking(1))
    assert (added(plan), plan.risk) == (dict.fromkeys(range(3), marking(0)), 0)
    assert added(planned(heads, theirs=marking(long=[1])))[0] == marking(long=[0])


def test_the_callers_markers_keep_their_places_and_slots():
    heads = ["system:1000 user:1000"] * 3
    assert not planned(heads, theirs=marking(1)).markers
    assert planned(heads, theirs=marking(0)).risk == 750
    assert not planned(heads, theirs=marking(0, 2), rules=replace(MARKERS, max_markers=2)).markers
