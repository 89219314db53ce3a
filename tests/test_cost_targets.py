"""The cost benchmark's own check, on one small program."""

import json

import pytest

from benchmarks import costs, workloads
from keepwarm import Settings
from keepwarm.tools.replay.play import play

TITLE = f"{costs.CLAUDE}, programs, cold"


def failures(baseline, name="strands", **settings):
    benchmark = costs.Benchmark({f"{TITLE}: {costs.MEAN}": baseline} if baseline else {})
    benchmark.table("programs, cold", costs.CLAUDE, [name], Settings(**settings))
    return "\n".join(benchmark.failures)


def test_a_mean_may_not_rise_or_be_missing_from_the_baseline(monkeypatch):
    monkeypatch.setitem(costs.MEAN_LIMITS, TITLE, 2)
    assert failures(baseline=1) == ""
    assert "its limit 0.9180" in failures(baseline=0.9)
    assert "not in the baseline" in failures(baseline=None)


def test_the_limits_hold_whatever_the_baseline_is():
    found = failures(baseline=9, prompt_cache="off")
    assert "strands is 1.0000" in found
    assert "its limit 0.8300" in found


def test_no_caching_is_the_limit_where_fixed_markers_cost_more(monkeypatch):
    monkeypatch.setattr(costs, "PROGRAM_LIMIT", 0.99)
    found = failures(baseline=9, name="llamaindex", prompt_cache="off")
    assert "llamaindex is 1.0000, and its limit 0.9900" in found


def test_check_exits_with_the_failures(monkeypatch):
    monkeypatch.setattr(costs, "run", lambda benchmark, *_: benchmark.failures.append("too dear"))
    with pytest.raises(SystemExit, match="too dear"):
        costs.main(["--check"])


@pytest.mark.parametrize("name", ["dspy", "llamaindex", "mini-swe-agent", "strands"])
def test_a_capture_keeps_its_size_in_translation(name):
    claude, gpt = (play(workloads.traffic(name, m)[0], None) for m in (costs.CLAUDE, costs.GPT))
    assert gpt.tokens == pytest.approx(claude.tokens, rel=0.01)


def test_a_capture_is_sent_as_captured_on_each_day():
    rows = workloads.captured("mini-swe-agent")
    sent = workloads.daily(workloads.traffic("mini-swe-agent", costs.CLAUDE)[0], 2)
    assert [(each.at, each.url, json.loads(each.body)) for each in sent] == [
        (row["at"] + start, row["url"], row["request"]) for start in (0, 86_400) for row in rows
    ]
