import json
from decimal import Decimal

import pytest

SIZES = ("estimate", "--fixed", 13_900, "--variable", 2000)


@pytest.fixture
def estimate(command):
    return lambda *options: json.loads(command(*SIZES, *options, "--json")[1])


def test_a_thousand_calls_a_day(estimate, command):
    result = estimate("--calls-per-day", 1000, "--price", 3)
    assert Decimal(result["uncached_usd"]) == 1431
    assert round(Decimal(result["cached_usd"])) == 305
    assert [tier["reads_to_break_even"] for tier in result["tiers"]] == [1, 2]
    hourly = (13_900 * (720 * 1.25 + 29_280 * 0.1) + 2000 * 30_000) * 3e-6
    assert float(result["tiers"][0]["usd_changing_hourly"]) == pytest.approx(hourly)
    assert result["next_lever"]["action"] == "Halve the variable part"
    assert "$1,431.00" in command(*SIZES, "--calls-per-day", 1000)[1]


@pytest.mark.parametrize(("calls", "lifetime"), [(1000, "5m"), (72, "1h"), (1, None)])
def test_the_lifetime_follows_the_gap(estimate, calls, lifetime):
    assert estimate("--calls-per-day", calls)["lifetime"] == lifetime


def test_a_small_bill_is_not_worth_work_but_is_worth_a_setting(estimate):
    assert estimate("--calls-per-day", 1)["next_lever"] is None
    assert "keep_alive" in estimate("--calls-per-day", 16)["next_lever"]["action"]


def test_nothing_under_the_minimum_is_cached(command):
    assert "1,024 tokens" in command("estimate", "--fixed", 500, "--calls-per-day", 1000)[1]


def test_an_unpriced_model_is_not_free(command):
    code, _, errors = command(*SIZES, "--calls-per-day", 10, "--model", "house-model")
    assert code == 1
    assert "--price" in errors
