from pytest import approx  # noqa: PT013

from keepwarm.planning.balance import Balance, Balances
from keepwarm.planning.places import Caller

ONE, NEIGHBOUR, STRANGER = Caller(1, 0, 16), Caller(1, 0, 32), Caller(2, 0, 16)
WEEK = 7 * 86_400


def test_a_new_application_may_stake_nine_prompts_less_what_is_in_flight():
    balances = Balances(9, {})
    assert balances.room(ONE, 1000, 0, []) == 9000
    assert balances.room(ONE, 1000, 0, [(ONE, 100), (NEIGHBOUR, 20), (STRANGER, 3)]) == 8880
    assert balances.room(ONE, 0, 0, []) == 0


def test_savings_and_a_small_share_of_the_spend_add_to_the_room():
    balances = Balances(9, {})
    balances.book(ONE, 0, own=1000, paid=400, tokens=1000)
    balances.book(ONE, 0, own=0, paid=10, tokens=0)  # a ping, which is no prompt
    assert balances.room(ONE, 0, 0, []) == 605 + 9 * 1000
    assert balances.room(ONE, 3000, 0, []) == 605 + 9 * 2000


def test_the_usual_length_leans_to_recent_prompts():
    balances = Balances(9, {})
    for tokens in 100, 1095:
        balances.book(ONE, 0, 0, 0, tokens)
    assert balances.room(ONE, 0, 0, []) == approx(9 * (99 + 1095) / 1.99)


def test_savings_fade_and_debts_do_not():
    assert [Balance(WEEK, 800).credit(weeks * WEEK) for weeks in (0, 1, 3)] == [800, 800, 200]
    assert Balance(0, -800).credit(WEEK) == Balance(WEEK, -800).credit(0) == -800


def test_a_late_bill_does_not_turn_the_clock_back():
    balances = Balances(9, {})
    for at in WEEK, 2 * WEEK, 0:
        balances.book(ONE, at, 0, -400, 0)
    assert balances.room(ONE, 0, 2 * WEEK, []) == 200 + 400 + 400


def test_applications_share_one_stake_but_each_keeps_what_it_has_saved():
    balances = Balances(9, {})
    balances.book(ONE, 0, 0, 8000, 1000)
    assert balances.room(NEIGHBOUR, 1000, 0, []) == 1000
    assert balances.room(STRANGER, 1000, 0, []) == 9000
    balances.book(NEIGHBOUR, 0, 0, -5000, 1000)
    assert balances.room(ONE, 1000, 0, [(ONE, 10), (NEIGHBOUR, 1)]) == approx(990)
    balances.book(ONE, 0, 0, 50_000, 1000)
    assert balances.room(NEIGHBOUR, 1000, 0, [(NEIGHBOUR, 10), (ONE, 1)]) == 4990


def test_losing_over_half_the_stake_counts_as_having_lost():
    balances = Balances(9, {})
    balances.book(ONE, 0, 0, 4500, 1000)
    assert not balances.has_lost(ONE)
    balances.book(ONE, 0, 0, 1, 0)
    assert [balances.has_lost(each) for each in (ONE, NEIGHBOUR, STRANGER)] == [True, True, False]


def test_a_forgone_entry_is_at_risk_until_it_would_have_expired():
    balances = Balances(9, {})
    balances.forgo(ONE, 10, [(300, 100), (3600, 20)])
    balances.forgo(ONE, 20, [(300, 3)])
    assert [balances.room(ONE, 0, now, []) for now in (359, 360, 3660)] == [-123, -20, 0]
    balances.forgo(ONE, 360, [])
    assert balances.by_name[ONE.application].forgone == {61: 20}


def test_asking_for_room_changes_nothing():
    """Other workers never hear of the question, and must keep the same balances."""
    balances = Balances(9, {})
    balances.room(ONE, 1000, 0, [])
    balances.has_lost(ONE)
    assert not balances.by_name
