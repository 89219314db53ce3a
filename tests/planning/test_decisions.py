import pytest
from msgspec.structs import replace
from pytest import approx  # noqa: PT013

from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Marking
from keepwarm.cache.tree import World
from keepwarm.formats.reply import Usage
from keepwarm.planning.decisions import (
    Accepted,
    Billed,
    Decision,
    Option,
    Question,
    accepted,
    believed,
    booked,
    checked,
    forgone,
    is_alike,
    recounted,
    risk_of,
)
from keepwarm.planning.places import Caller, Visit
from keepwarm.planning.search import Limits, Pings
from tests.support.layouts import AUTOMATIC, OPTIONAL, SHORT, entries, lay, marking

CALLER, PROMPT = Caller(1, 2, 4), "system:1000 user:1000 user:1000"
CHAT = lay(PROMPT)


def option(asked=None, held=None, layout=CHAT, at=10, pings=None):
    return Option.of(layout, asked or Marking(), held or {}, at, pings)


def decided(real, others=None, at=10, **asked):
    layout, limits = real.layout, Limits(lifetimes=(SHORT,))
    question = Question(
        at=at, caller=CALLER, conversation="c", own=layout, layout=layout, limits=limits, **asked
    )
    options = {World.OWN: option(layout=layout), World.REAL: real} | (others or {})
    return Decision(question, [Visit(8, False)], options, real)


def usage(uncached=0, read=0, write=0):
    return Usage(
        uncached=uncached, cache_read=read, cache_write_by_ttl={"5m": write} if write else {}
    )


def test_an_option_reads_only_live_entries_and_knows_its_cost_without_them():
    found = option(marking(1), entries(1, long=[0]), at=300)
    assert (found.cost, found.cold_cost) == (100 + 1250 + 1000, 2500 + 1000)
    assert found.entries(7) == [(CHAT.ids[0], Entry(7, 3600)), (CHAT.ids[1], Entry(7, 300))]
    assert found.usage(CHAT.counted({}, 2), 5) == replace(usage(2000, 2000, 2000), output=5)


def test_the_risk_is_that_ours_finds_nothing_where_theirs_finds_all():
    plain, warm = option(), option(marking(2), entries(2))
    assert risk_of(option(marking(long=[1])), plain) == 2000
    assert risk_of(warm, plain) == 750
    assert risk_of(option(marking(1), entries(1)), warm) == 3500 - 300
    assert risk_of(option(marking(0, 2), entries(2)), warm) == 0
    assert risk_of(plain, option(marking(2))) == 0
    assert not is_alike(option(marking(long=[2]), entries(2)), warm)
    assert not is_alike(option(marking(2)), warm)


def test_what_the_caller_would_have_cached_and_ours_does_not_is_forgone():
    own = option(marking(2, long=[1]), entries(long=[0]))
    assert forgone(option(), own) == [(3600, 1150), (300, 1150)]
    assert forgone(option(marking(2)), own) == [(3600, 1150)]
    assert forgone(option(marking(long=[1])), own) == [(300, 1150)]
    assert forgone(option(marking(long=[2])), own) == []
    cut = lay("system:1000 user:500 user:500 user:900")  # the same tail, less 100 tokens
    assert forgone(option(marking(long=[2]), layout=cut), own) == [(300, approx(900 * 1.15))]


def test_a_bill_shows_the_lengths_of_what_was_read_written_and_sent():
    real = option(marking(0, 1, 2), entries(0, 1), lay(PROMPT + " user:1000", apart=10))
    billed = usage(2010, 2100, 3900)
    assert recounted(real, billed).counts == {0: 2100, 2: 6000, 3: 8000}
    assert real.layout.beside(real.layout, billed.total_input).counts == {3: 8000}
    assert recounted(real, usage(8010)).counts == {3: 8000}
    assert recounted(option(), usage(1, 2, 3)).counts == {2: 6}
    assert recounted(option(layout=lay("")), usage(50)).apart == 50


def test_tokens_after_a_written_end_are_in_no_block():
    counted = recounted(option(marking(2)), usage(7, 0, 3300))
    assert (counted.counts, counted.apart) == ({2: 3300}, 7)


def test_a_free_read_is_rounded_and_so_shows_no_length():
    real = option(held=entries(0, is_free=True), layout=lay(PROMPT, AUTOMATIC))
    assert recounted(real, usage(2000, 1000)).counts == {2: 3000}


def test_a_wild_count_is_believed_only_of_an_image():
    def is_believed(prompt, tokens):
        return bool(believed(lay(prompt).counted({0: tokens}, 1)))

    verdicts = [is_believed("user:1000", tokens) for tokens in (249, 250, 4000, 4001)]
    assert verdicts == [False, True, True, False]
    assert [is_believed("image", tokens) for tokens in (90_000, 2**32)] == [True, False]


def test_pings_renew_the_entries_up_to_their_own():
    pinged = option(marking(1, 2, long=[0]), pings=Pings(1, 3, 220))
    decision = decided(pinged)
    series = decision.series(pinged)
    assert (series.prefixes, series.seconds, series.due) == (CHAT.ids[:2], 300, 300)
    assert (series.began, series.left, series.cost) == (10, 3, 220)
    for decision.is_alone, decision.extends in (True, False), (False, True), (True, True):
        assert decision.series(pinged).is_alone == (decision.is_alone == decision.extends)
    assert decision.series(option(marking(0), pings=Pings(1, 3, 220))) is None


def test_an_accepted_request_scores_the_rivals_with_doubt_about_their_reads():
    learned = option(marking(2), entries(2), pings=Pings(2, 1, 320))
    others = {World.OWN: option(marking(0)), World.LEARNED: learned, World.PROJECTED: option()}
    lesson = accepted(decided(learned, others), reliability=0.8, cap=3200)
    assert lesson.costs == {World.OWN: 3250, World.LEARNED: approx(0.8 * 300 + 0.2 * 3750)}
    assert lesson.forgone == {World.PROJECTED: [(300, 1150)]}
    assert {world: each.share_of_cap for world, each in lesson.pings.items()} == {
        World.LEARNED: 0.1
    }
    assert lesson.entries[World.OWN] == [(CHAT.ids[0], Entry(10, 300))]
    assert (lesson.tokens, lesson.names) == (3000, {"c", CALLER.application, 8})
    assert accepted(decided(learned, others, is_bet=True), 1, 0).forgone == {}
    assert accepted(decided(learned), 1, 0).costs == {}


def test_a_request_whose_start_is_unseen_teaches_only_its_visits():
    decision = decided(option(marking(2)), unseen=(8,))
    assert accepted(decision, 1, 0) == Accepted(10, CALLER, {}, "c", decision.visits)


def test_each_bill_is_booked_at_the_prices_of_its_own_cache():
    real, paid = option(marking(2), layout=lay(PROMPT, OPTIONAL)), usage(0, 3000)
    lesson = booked(decided(real), usage(0, 3000), {World.REAL: paid})
    assert lesson == Billed(10, CALLER, 3000, {World.REAL: (600, 300)})
    assert booked(decided(real), paid, {World.REAL: paid}).costs == {World.REAL: (300, 300)}
    assert booked(decided(real, is_bet=True), paid, {World.REAL: paid}).costs == {}


def check(decision, billed):
    counted = [recounted(decision.real, billed)]
    expected = decision.real.usage(counted[0], 0).cache_read
    return checked(Billed(decision.question.at, CALLER), decision, billed, expected, counted)


def test_a_bill_tells_how_much_of_an_expected_read_came():
    layout = CHAT.counted({1: 2000}, 1)
    decision = decided(option(marking(1), entries(1), layout))
    reads = [check(decision, usage(3000 - read, read)).read for read in (0, 500, 2500)]
    assert reads == [0, 0.25, 1]
    assert check(decided(option()), usage(3000)).read is None


@pytest.mark.parametrize(
    ("prompt", "tokens", "scale"),
    [("user:200", 300, 1.5), ("user:200", 250, 0), ("user:200", 900, 0), ("image user:9", 900, 0)],
)
def test_only_a_believable_count_of_enough_plain_text_gives_a_rate(prompt, tokens, scale):
    assert check(decided(option(layout=lay(prompt))), usage(tokens)).scale == scale


@pytest.mark.parametrize(
    ("age", "read", "lasts"),
    [(400, 750, 800), (400, 500, 0), (300, 750, 0), (200, 0, 100), (200, 500, 0), (150, 0, 0)],
)
def test_a_free_entry_that_is_read_late_or_lost_early_shows_its_lifetime(age, read, lasts):
    real = option(held={0: Entry(50, 300, True)}, layout=lay(PROMPT, AUTOMATIC), at=50 + age)
    decision = replace(decided(real, at=50 + age), shared=0)
    assert check(decision, usage(3000 - read, read)).lasts == lasts


def test_no_lifetime_is_learned_from_a_paid_entry_or_from_one_of_unknown_age():
    def lasts(shared, extends, asked=None, is_free=True):
        real = option(asked, entries(shared, is_free=is_free), lay(PROMPT, OPTIONAL), at=400)
        decision = replace(decided(real, at=400), shared=shared, extends=extends)
        return check(decision, usage(1000, 2000)).lasts

    assert (lasts(1, extends=True), lasts(1, extends=False)) == (800, 0)
    assert lasts(1, True, asked=marking(1)) == lasts(1, True, is_free=False) == 0
