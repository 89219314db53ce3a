from msgspec import msgpack
from msgspec.structs import replace
from pytest import approx  # noqa: PT013

from keepwarm.cache import tree
from keepwarm.cache.bill import Entry, bill
from keepwarm.cache.layout import Marking
from keepwarm.cache.tree import World
from keepwarm.planning.balance import Balance
from keepwarm.planning.decisions import (
    Accepted,
    Billed,
    Question,
    StandDown,
    accepted,
    booked,
    checked,
)
from keepwarm.planning.estimator import Cell
from keepwarm.planning.pings import Series
from keepwarm.planning.places import Caller, PrefixKind, Visit, usual_contexts
from keepwarm.planning.planner import Application, Planner, Saved
from keepwarm.planning.search import Limits
from tests.support.layouts import (
    AUTOMATIC,
    BREAKPOINTS,
    FREE,
    LONG,
    SHORT,
    entries,
    lay,
    marking,
)

CALLER, ONE_BLOCK = Caller(1, 2, 4), lay("system:1000")


def ask(planner, layout=ONE_BLOCK, at=0, ping_for=0, **asked):
    limits = Limits(lifetimes=layout.rules.lifetimes, ping_for=ping_for)
    question = Question(
        at=at, caller=CALLER, conversation="c", own=layout, layout=layout, limits=limits, **asked
    )
    decision = planner.decide(question)
    goes = question.is_on and not decision.stood_down
    planner.commit(decision, layout, decision.wanted.marking if goes else layout.theirs)
    return decision


def answer(planner, decision, reads=True):
    """Returns the cost. Unless it `reads`, the provider has lost everything."""
    real, own = decision.real, decision.options[World.OWN]
    paid = bill(real.layout, real.held if reads else {}, real.marking).usage(real.layout)
    reliability = planner.application(CALLER).reliability
    planner.learn_accepted(accepted(decision, reliability, 10**6), is_mine=True)
    lesson = booked(decision, own.usage(own.layout, 0), {World.REAL: paid})
    expected = real.usage(real.layout, 0).cache_read
    planner.learn_billed(checked(lesson, decision, paid, expected, [real.layout]))
    planner.in_flight.discard(decision)
    return real.cost if reads else real.cold_cost


def planner_with(saved=0, worlds=(World.REAL,), **application):
    """Its balance has `saved` so much over prompts of 1,000 tokens."""
    names = CALLER.application, CALLER.cache
    balances = {world: {name: Balance(0, saved, 1000, 1) for name in names} for world in worlds}
    applications = {CALLER.application: Application(**application)}
    return Planner(Saved(applications=applications, balances=balances))


def regular(planner, gap, **asked):
    """Nine calls, of which the last is at 100,000 seconds. No ping is really sent."""
    for left in reversed(range(9)):
        answer(planner, decision := ask(planner, at=100_000 - left * gap, **asked))
    return decision


# Learning the traffic


def test_a_first_request_is_cached_whole_and_the_next_turn_reads_it():
    planner = Planner()
    first = ask(planner, lay("system:1000 user:1000"), at=5)
    assert (first.real.marking, first.risk, first.shared) == (marking(0, 1), 500, -1)
    assert answer(planner, first) == 2500
    second = ask(planner, lay("system:1000 user:1000 assistant:100 user:100"), at=9)
    assert (second.shared, second.shared_at, second.extends, second.is_alone) == (1, 5, True, True)
    assert answer(planner, second) == 200 + 250


def test_prompts_that_never_return_soon_go_unmarked():
    planner = Planner()
    costs = [answer(planner, ask(planner, lay(f"user.q{n}:1000"), at=400 * n)) for n in range(8)]
    assert (costs[0], costs[-4:]) == (1250, [1000] * 4)


def test_a_slow_regular_job_gets_an_hour_or_pings_and_keeps_them_after_a_restart():
    planner = Planner()
    assert regular(planner, gap=1000).real.cost == 100
    saved = msgpack.decode(msgpack.encode(planner.save()), type=Saved)
    decision = ask(Planner(saved), at=101_000)
    assert (decision.real.marking, decision.real.cost) == (marking(long=[0]), 100)
    assert msgpack.encode(Planner(saved).save()) == msgpack.encode(saved)
    assert regular(Planner(), gap=5000, ping_for=7000).real.pings.count == 1


def test_a_lifetime_that_the_provider_ignored_is_not_asked_for_during_an_hour():
    regular(planner := Planner(), gap=1000)
    planner.learn_billed(
        Billed(100_000, CALLER, shortened=[(ONE_BLOCK.ids[0], Entry(100_000, 300))])
    )
    assert planner.held(ONE_BLOCK, World.REAL, 100_300) == {}
    assert ask(planner, at=103_599).real.marking == Marking()
    assert ask(planner, at=103_600).real.marking == marking(long=[0])


def test_lengths_and_the_applications_rate_come_from_bills():
    planner, layout = Planner(), lay("system:1000 user:1000")
    assert planner.measure(layout, CALLER).total == 2000
    planner.learn_accepted(
        Accepted(0, CALLER, {}, "c", [Visit(layout.ids[0], False)]), is_mine=True
    )
    assert planner.measure(layout, CALLER).counts == {}
    for scale in 2, 0, 3:
        planner.learn_billed(Billed(0, CALLER, counts=[(layout.ids[0], 1500), (7, 1)], scale=scale))
    assert planner.measure(layout, CALLER).total == 1500 + 2200
    assert planner.measure(layout, CALLER, is_whole=False).total == 4400


def test_a_free_cache_that_lasts_longer_makes_shorter_free_lifetimes_pointless():
    half_hour, day = replace(FREE, seconds=1800), replace(FREE, seconds=86_400)
    layout = lay("user:9", replace(AUTOMATIC, lifetimes=(FREE, half_hour, LONG, day)))
    planner, found = Planner(), []
    for lasts in 100, 1800, 5000, 0:
        planner.learn_billed(
            Billed(0, CALLER, lasts=lasts, shortened=[(1, Entry(0, 1))] * (not lasts))
        )
        found.append([each.seconds for each in planner.measure(layout, CALLER).rules.lifetimes])
    assert found[:2] == [[300, 1800, 3600, 86_400], [1800, 3600, 86_400]]
    assert found[2] == found[3] == [5000, 3600, 86_400]


def test_reads_that_did_not_come_lower_the_reliability_for_a_while():
    planner, found = Planner(), []
    for read in 0.25, None:
        planner.learn_billed(Billed(0, CALLER, read=read))
        found.append(planner.application(CALLER).reliability)
    assert found == approx([3.25 / 4, 3.245 / 3.98])


def test_visits_are_counted_and_a_fork_stays_one():
    planner, found = Planner(), []
    for visit in Visit(1, False, is_fork=True), Visit(1, False, is_end=True), Visit(1, True):
        planner.learn_accepted(Accepted(0, CALLER, {}, "c", [visit]), is_mine=True)
        node = planner.tree.nodes[1]
        found.append((node.visits, node.is_end, node.is_fork))
    assert found == [(1, False, True), (2, True, True), (1, False, True)]


def test_an_evicted_prefix_stops_waiting(monkeypatch):
    monkeypatch.setattr(tree, "CAPACITY", 0)
    planner = Planner()
    planner.learn_accepted(Accepted(0, CALLER, {}, "c", [Visit(1, False, (9,))]), is_mine=True)
    assert (planner.save().nodes, planner.save().rows) == ({}, {9: [Cell()]})


def test_an_application_that_goes_back_to_earlier_prompts_is_not_alone():
    planner, found = Planner(), []
    for at, (prefix, is_afresh) in enumerate([(1, 0), (2, 0), (1, 0), (1, 0), (3, 0), (2, 1)]):
        visits = [Visit(9, False), Visit(prefix, bool(is_afresh), is_end=True)]
        planner.learn_accepted(Accepted(at, CALLER, {}, "c", visits), is_mine=True)
        found.append(planner.application(CALLER).resumes)
    assert found == approx([0, 0, 0.2, 0.2, 0.16, 0.128])
    assert not ask(planner, at=9).is_alone


def test_a_request_whose_start_is_unseen_visits_the_stored_prefixes_and_reads_nothing():
    planner = Planner()
    answer(planner, ask(planner))
    decision = ask(planner, given=marking(0), unseen=(7, 8))
    assert decision.visits == [Visit(7, False), Visit(8, False)]
    assert (decision.real.held, decision.shared) == ({}, -1)


def test_stored_evidence_passes_to_a_new_name_unless_that_has_its_own():
    new = Caller(1, 8, 16)
    was, now = (usual_contexts(each, PrefixKind(True, True, True)) for each in (CALLER, new))
    planner = Planner(Saved(rows={was[0]: [Cell(1)], was[1]: [Cell(2)], now[1]: [Cell(3)]}))
    planner.rename(CALLER, new)
    assert planner.save().rows == {now[0]: [Cell(1)], was[1]: [Cell(2)], now[1]: [Cell(3)]}


# The leader


def test_scores_and_the_usual_length_are_running_figures():
    planner = Planner()
    for tokens in 1000, 2000:
        lesson = Accepted(0, CALLER, {}, "c", [Visit(1, False)], tokens, {World.OWN: tokens})
        planner.learn_accepted(lesson, is_mine=True)
    planner.learn_accepted(Accepted(0, CALLER, {}), is_mine=True)  # a ping
    application = planner.application(CALLER)
    assert (application.length, application.scores) == (1200, {World.OWN: 2990})


def test_a_rival_leads_only_when_it_is_over_six_prompts_cheaper():
    def leader(fixed):
        return Application({World.LEARNED: 900, World.FIXED: fixed, World.OWN: 800}, 100).leader

    assert (leader(300), leader(299)) == (World.LEARNED, World.FIXED)
    assert Application().leader is World.LEARNED


def test_the_leaders_markers_are_sent_unless_the_user_has_made_a_bet():
    planner, layout = Planner(), lay("user:1000")
    for number in range(5):
        answer(planner, ask(planner, lay(f"user.q{number}:1000"), at=400 * number))
    planner.application(CALLER).scores[World.FIXED] = -9000
    assert ask(planner, layout, at=2000).real.marking == marking(0)
    assert ask(planner, layout, at=2000, is_bet=True).real.marking == Marking()


def test_the_leader_plans_for_the_real_cache_and_its_rival_for_its_own():
    planner, kept = Planner(), [(ONE_BLOCK.ids[0], entries(long=[0])[0])]
    planner.learn_accepted(Accepted(0, CALLER, {World.REAL: kept}), is_mine=True)
    decision = ask(planner)
    assert (decision.real.marking, decision.real.cost) == (marking(long=[0]), 100)
    assert decision.options[World.FIXED].marking == marking(0)


def test_keepwarm_stands_down_while_the_callers_own_requests_lead():
    scores = {World.LEARNED: 9000, World.OWN: 0}
    assert ask(planner_with(scores=scores)).stood_down is StandDown.LOSSES
    assert ask(planner_with(scores=scores), lay("user:9")).stood_down is None
    assert ask(planner_with(scores=scores), given=marking(0)).stood_down is None
    assert ask(planner_with(scores=scores, reads_expected=3)).stood_down is StandDown.LOSSES
    assert ask(planner_with(scores=scores, reads_expected=3.1)).stood_down is StandDown.UNREAD


# The balance


def test_a_write_needs_room_for_itself_and_for_two_more():
    assert ask(planner_with(-8250)).stood_down is None
    assert ask(planner_with(-8251)).stood_down is StandDown.LOSSES
    assert (
        ask(planner_with(-8251, reads_expected=9), given=marking(0)).stood_down is StandDown.UNREAD
    )


def test_the_balance_has_no_say_in_a_bet_or_in_a_change_that_risks_nothing():
    bet = ask(planner := planner_with(-99_000), is_bet=True)
    assert (bet.stood_down, bet.risk, len(planner.in_flight)) == (None, 0, 0)
    layout = lay("system:1000 user:9", theirs=marking(1))
    assert ask(planner, layout).real.marking == marking(0, 1)
    assert ask(planner, given=Marking()).stood_down is None


def test_giving_up_on_a_cache_that_never_reads_is_reported():
    planner = planner_with(reads_expected=40)
    assert ask(planner).stood_down is StandDown.UNREAD
    assert ask(planner, lay("system:1000", theirs=marking(0))).stood_down is None


def test_an_entry_that_the_caller_would_have_written_needs_room_too():
    layout, off = lay("user:1000", BREAKPOINTS), Marking(explicit=True)
    assert ask(planner_with(-7851, began=1), layout, 301, given=off).stood_down
    answer(planner := planner_with(-7850, began=1), ask(planner, layout, 301, given=off))
    assert planner.room(CALLER, 1000, 301) == approx(1150 + 1250 * 1.015 - 1000 - 1150)


def test_in_its_first_minutes_an_application_takes_an_entry_away_only_out_of_savings():
    layout, off = lay("user:1000", BREAKPOINTS), Marking(explicit=True)
    assert ask(planner_with(1149), layout, 0, given=off).stood_down
    answer(planner := planner_with(), ask(planner, at=50))
    answer(planner, ask(planner, at=60))
    assert ask(planner, layout, 349, given=off).stood_down
    assert not ask(planner, layout, 350, given=off).stood_down
    assert not ask(planner_with(1150), layout, 0, given=off).stood_down


def test_calls_in_flight_hold_their_risk_until_they_are_billed():
    planner = Planner()
    burst = [ask(planner, lay(f"user.q{n}:1000")) for n in range(36)]
    assert [each.stood_down for each in burst] == [None] * 34 + [StandDown.RISK] * 2
    assert planner.room(CALLER, 1000, 0) == 9000 - 34 * 250
    assert planner.room(CALLER, 1000, 0, World.PROJECTED) == 9000


def test_calls_in_flight_hold_what_they_forgo_as_well():
    planner, off = planner_with(began=1), Marking(explicit=True)
    burst = [ask(planner, lay(f"user.q{n}:1000", BREAKPOINTS), 301, given=off) for n in range(9)]
    assert [each.stood_down for each in burst] == [None] * 7 + [StandDown.RISK] * 2


def test_without_room_for_an_hour_five_minutes_are_tried():
    def asked(room):
        planner = planner_with(room - 9000)
        planner.learn_accepted(Accepted(0, CALLER, {World.REAL: kept}), is_mine=True)
        decision = ask(planner)
        return decision.stood_down, decision.real.marking

    kept = [(ONE_BLOCK.ids[0], Entry(0, 3600))]
    assert asked(1000) == (None, marking(long=[0]))
    assert asked(999) == (None, marking(0))
    assert asked(249) == (StandDown.LOSSES, Marking())


def test_a_provider_that_never_reads_costs_little_and_caching_resumes_when_it_does():
    planner = Planner()
    paid = sum(answer(planner, ask(planner, at=n), reads=False) for n in range(60))
    assert 60_000 < paid <= 1.02 * 60_000 + 10_000
    assert [answer(planner, ask(planner, at=100 + n)) for n in range(100)][-1] == 100


# Shadow


def test_in_shadow_the_plan_is_kept_in_a_world_of_its_own():
    planner = Planner()
    answer(planner, ask(planner, is_on=False, projects=True))
    decision = ask(planner, is_on=False, projects=True)
    assert (decision.options[World.PROJECTED].cost, decision.real.cost) == (100, 1000)
    assert (decision.stood_down, decision.risk) == (None, 0)


def test_the_projection_and_the_real_request_each_answer_to_their_own_balance():
    decision = ask(planner_with(-9000, [World.PROJECTED]), projects=True)
    assert (decision.options[World.PROJECTED].marking, decision.stood_down) == (Marking(), None)
    decision = ask(planner_with(-9000), projects=True)
    assert decision.options[World.PROJECTED].marking == marking(0)
    assert decision.stood_down is StandDown.LOSSES
    assert ask(planner_with(-9000), projects=True, is_on=False).stood_down is None


def test_a_projected_call_that_would_have_been_held_reads_the_one_ahead():
    planner = Planner()
    first, second = (ask(planner, is_on=False, projects=True) for _ in range(2))
    answer(planner, first)
    planner.project_again(second)
    assert second.options[World.PROJECTED].cost == 100


def test_only_a_request_that_goes_as_planned_gets_its_pings():
    regular(planner := Planner(), gap=5000, ping_for=7000)
    decision = ask(planner, at=105_000, ping_for=7000, is_on=False, projects=True)
    assert (bool(decision.wanted.pings), decision.real.pings) == (True, None)
    decision = ask(planner, at=105_000, ping_for=7000)
    planner.commit(decision, ONE_BLOCK, marking(0))
    assert (decision.wanted.marking, decision.real.pings) == (marking(long=[0]), None)


def imagine(planner, world, at=0, share=0.0, is_mine=True):
    """Three pings that cost 100 each."""
    prefix = ONE_BLOCK.ids[0]
    series = Series(CALLER, "c", [7, prefix], SHORT.seconds, at, at + 290, 3, 100, False, share)
    kept = {each: [(prefix, Entry(at, 300))] for each in (world, World.REAL)}
    kept[World.OWN] = [(7, Entry(at, 300))]
    lesson = Accepted(at, CALLER, kept, "c", pings={world: series})
    planner.learn_accepted(lesson, is_mine=is_mine)
    return planner


def test_imagined_pings_renew_their_own_world_and_add_to_its_score():
    planner = imagine(planner_with(), World.LEARNED)
    assert planner.held(ONE_BLOCK, World.LEARNED, 580) == {0: Entry(290, 300)}
    assert planner.held(ONE_BLOCK, World.REAL, 580) == {}
    planner.advance(9999)
    assert planner.application(CALLER).scores == {World.LEARNED: 300}


def test_the_next_turn_ends_imagined_pings():
    planner = imagine(planner_with(), World.LEARNED)
    planner.learn_accepted(Accepted(300, CALLER, {}, "c"), is_mine=True)
    planner.advance(9999)
    assert planner.application(CALLER).scores == {World.LEARNED: 100}


def test_every_worker_books_projected_pings_and_only_their_own_records_them():
    for is_mine in True, False:
        planner = imagine(planner_with(0, [World.PROJECTED]), World.PROJECTED, is_mine=is_mine)
        planner.advance(9999)
        assert planner.room(CALLER, 0, 9999, World.PROJECTED) == 8700
        assert planner.projected_pings == 3 * is_mine
        assert planner.unrecorded_pings == ({CALLER.cache: 300} if is_mine else {})


def test_projected_pings_stop_at_the_balance_and_at_each_days_cap():
    planner = imagine(planner_with(-8800, [World.PROJECTED]), World.PROJECTED)
    planner.advance(9999)
    assert planner.projected_pings == 2
    planner, counts = planner_with(0, [World.PROJECTED]), []
    for at in 0, 80_000, 86_400:
        imagine(planner, World.PROJECTED, at, share=0.5).advance(at + 1000)
        counts.append(planner.projected_pings)
    assert counts == [2, 2, 4]
