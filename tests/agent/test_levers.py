"""The targets of `benchmarks/levers.py`, on the simulator."""

from dataclasses import replace
from functools import cache

import pytest

from benchmarks import levers
from benchmarks import levers_script as sizes

play = cache(levers.play)
BASELINE, CACHING = levers.ROWS["uncached baseline"], levers.ROWS["caching"]


def test_the_prompt_has_the_stated_sizes():
    script = sizes.load()
    assert len(script.steps) == 100
    assert (sizes.tokens(script.instructions), sizes.tokens(script.context)) == (4200, 800)
    assert sum(map(sizes.tokens, script.tools)) == pytest.approx(6800, rel=0.02)
    assert sum(map(sizes.tokens, script.memory)) == pytest.approx(2100, rel=0.02)


def test_the_baseline_is_uncached():
    baseline = play(BASELINE)
    assert (baseline.units, baseline.read, baseline.searches) == (baseline.tokens, 0, 0)


@pytest.mark.parametrize("mechanism", levers.MECHANISMS)
def test_all_together_meet_the_targets(mechanism):
    together, baseline = play(replace(levers.ALL, mechanism=mechanism)), play(BASELINE)
    assert together.share_of(baseline) <= 0.11
    assert together.share_of(baseline) < play(CACHING).share_of(baseline)
    assert together.on_offer >= 0.9


def test_summaries_are_paid_for_with_their_output():
    together, baseline = play(levers.ALL), play(BASELINE)
    extra = together.share_of(baseline) * baseline.units - together.units
    assert extra >= together.summaries * 500 * 5 > 0


def test_a_tool_that_is_not_on_offer_costs_a_search():
    result = play(levers.Levers(tools_per_turn=0))
    used = {step.tool for step in sizes.load().steps if step.tool}
    assert 0 < result.searches <= len(used)
    assert result.output > play(BASELINE).output


def test_a_deferred_tool_is_billed_once_it_is_loaded():
    deferred = play(replace(levers.ALL, mechanism="deferred additions"))
    written_out = play(replace(levers.ALL, mechanism="fixed tools"))
    assert deferred.tokens == pytest.approx(written_out.tokens, rel=0.1)


def test_the_naive_version_costs_more_than_caching_alone_and_misses_every_target():
    assert len(levers.shortfalls(play(levers.NAIVE), play(CACHING), play(BASELINE))) == 3
