"""The report's answer to "did it help?", on records whose figures are easy to work by hand."""

import json
from decimal import Decimal

import pytest

from keepwarm.formats.reply import Usage
from keepwarm.runtime.folders import data_dir
from tests.ledger.records import NOON, record, store

# At $3 a million, and a tenth of that for reads.
PLAIN = Usage(uncached=100_000)  # $0.30
HALF = Usage(uncached=50_000, cache_read=50_000)  # $0.165
READ = Usage(cache_read=100_000)  # $0.03
WRITTEN = Usage(cache_write_by_ttl={"5m": 100_000})  # $0.375


def shadowed(count, usage=PLAIN, **fields):
    figures = {"baseline": usage, "modelled": usage, "projected": READ, "flags": ("shadow",)}
    return [record(usage=usage, **figures | fields) for _ in range(count)]


def on(count, usage=READ, **fields):
    figures = {"baseline": PLAIN, "modelled": usage, "projected": usage}
    return [record(usage=usage, **figures | fields) for _ in range(count)]


@pytest.fixture
def report(command):
    """The JSON, and the text with its lines joined."""

    def run(records, *args):
        store(data_dir() / "ledger.db", *records)
        text = command("report", *args)[1]
        assert max(map(len, text.splitlines())) <= 80
        return json.loads(command("report", "--json", *args)[1]), " ".join(text.split())

    return run


def amounts(data, names):
    return [float(data[name]) for name in names.split()]


def test_the_headline_leaves_out_what_the_callers_own_markers_saved(report):
    data, text = report(on(40, baseline=HALF))
    assert text.startswith(
        "Paid $1.20, against an estimated $6.60 without keepwarm: a saving of $5.40 (81.8%)."
    )
    for part in data, data["groups"][0]:
        assert amounts(part, "saved baseline_cost projected_cost model_error") == [
            10.8,
            6.6,
            1.2,
            0,
        ]
        assert part["verdict"] == "saves"


def test_a_loss_is_negative(report):
    data, text = report(on(40, WRITTEN))
    assert "a loss of $3.00 (25.0%)" in text
    assert data["verdict"] == "costs more"


def test_shadow_that_tested_no_cache_says_what_its_projection_rests_on(report):
    data, text = report(shadowed(40))
    assert text.startswith(
        "Paid $12.00, the same as without keepwarm. "
        "Switching fully on would save a projected $10.80 (90.0%). That rests on the provider's "
    )
    assert "A rollout would test it." in text
    assert (data["verdict"], data["shadowed"]) == ("untested", 40)


def test_one_models_cache_does_not_vouch_for_anothers(report):
    other = {"model": "gpt-5", "profile": "openai", "projected": HALF}
    data, _ = report(shadowed(40) + shadowed(500, HALF, **other))
    assert (data["verdict"], data["untested_saving"]) == ("untested", "10.8")


def test_the_untested_part_of_a_saving_is_named(report):
    data, text = report(on(40) + shadowed(10, model="claude-haiku-4-5"))
    assert data["verdict"] == "saves"
    assert "Of that saving, $0.9000 rests on the provider's documented rules" in text


def test_the_callers_own_markers_test_the_cache_in_shadow(report):
    data, text = report(shadowed(40, HALF))
    assert data["verdict"] == "saves"
    assert "would save a projected $5.40 (81.8%)." in text


def test_no_margin_is_given_where_no_error_was_seen(report):
    _, text = report(on(40))
    assert "saving is $10.80. So far, keepwarm has predicted the bills exactly." in text
    assert "give or take" not in text


def test_a_rollouts_error_is_widened_to_all_the_traffic(report):
    data, text = report(on(32) + on(4, PLAIN, modelled=READ, projected=READ) + shadowed(324))
    # $1.08 was measured, on a tenth of the caching that is claimed. The other nine tenths
    # add $9.72, and a third of that again for a sample of 36.
    assert amounts(data, "added_by_keepwarm projected_saving model_error") == [8.64, 97.2, 14.04]
    assert "a projected $97.20 (90.0%), give or take $14.04" in text


def test_errors_do_not_cancel_and_one_as_large_as_the_saving_withholds_it(report):
    too_low, too_high = on(20, HALF, modelled=READ), on(20, READ, modelled=HALF)
    for each in too_low + too_high:
        each.baseline = HALF
    data, text = report(too_low + too_high)
    assert amounts(data, "projected_saving model_error") == [2.7, 5.4]
    assert data["verdict"] == "cannot tell yet"
    assert "Cannot tell yet whether it helps: the margin of error, $5.40, is as large as" in text


@pytest.mark.parametrize(
    ("records", "verdict", "words"),
    [
        (lambda: shadowed(29), "cannot tell yet", "takes 30 calls, and there are 29"),
        (lambda: on(29) + shadowed(99), "cannot tell yet", "only 29 calls tested"),
        (lambda: on(30) + shadowed(99), "saves", "would save a projected"),
        (lambda: shadowed(30, READ), "no difference", "projected to change nothing"),
    ],
)
def test_it_takes_thirty_calls(report, records, verdict, words):
    data, text = report(records())
    assert data["verdict"] == verdict
    assert words in text
    assert ("? Cannot tell yet" in text) == (verdict == "cannot tell yet")


def test_rows_with_no_projection_are_counted_and_add_nothing_to_it(report):
    data, text = report([record(usage=PLAIN) for _ in range(5)])
    assert [data[name] for name in ("projected_cost", "model_error", "verdict")] == [None] * 3
    assert "5 with no projection" in text
    data, _ = report(shadowed(40))
    assert amounts(data, "baseline_cost projected_saving unprojected") == [13.5, 10.8, 5]


def test_a_projection_of_some_calls_is_not_given_as_the_cost_of_all(report):
    _, text = report([record(usage=PLAIN) for _ in range(100)] + shadowed(10))
    assert "takes 30 calls with a projection, and there are 10" in text
    _, text = report(shadowed(30))
    assert "a projected $10.80 (90.0%) on the 40 calls with a projection." in text
    assert "Fully on $1.20 the projected cost on the 40 calls with a projection" in text


@pytest.mark.parametrize("option", ["--until", "--compare"])
def test_the_latest_time_that_python_can_write_is_a_time(report, option):
    data, text = report(on(1), option, "9999-12-31T23:59:59.999999")
    assert data["calls"] == 1
    assert "9999-12-31 23:59 UTC" in text


def test_a_call_with_no_baseline_is_not_shown_as_a_loss(report):
    stated = record(model="no-such-model", reported_cost=Decimal(100))
    data, text = report([*on(1), stated])
    assert amounts(data, "cost baseline_cost added_by_keepwarm") == [100.03, 100.3, 0.27]
    assert "a saving of $0.2700" in text


def test_two_periods_are_compared_in_total_and_per_call(report):
    records = shadowed(10, at=NOON - 60) + on(40, at=NOON) + on(7, at=NOON + 60)
    records += [record(usage=None, status=529), *on(3, simulated=True)]
    data, text = report(records, "--compare", "2026-12-31T12:00", "--until", "2026-12-31T12:01")
    before, after = (data["comparison"][name] for name in ("before", "after"))
    assert (data["calls"], before["calls"], after["calls"]) == (51, 10, 41)
    assert amounts(after["per_call"], "cost baseline_cost added_by_keepwarm") == [0.03, 0.3, 0.27]
    assert "Paid $3.00 $1.20 per call $0.3000 $0.0300" in text
    empty = report([], "--compare", "2020-01-01")[0]["comparison"]["before"]
    assert (empty["calls"], empty["per_call"]["cost"]) == (0, None)


def test_labels_group_and_filter_and_stay_text(report, command):
    odd = "=[red]x' OR 1=1 --\x1b[2J"
    data, text = report(on(1, label=odd) + on(2, label="search") + on(3), "--by", "label")
    groups = [(group["label"], group["calls"]) for group in data["groups"]]
    assert groups == [(None, 3), ("search", 2), (odd, 1)]
    assert r"=[red]x' OR 1=1 --\x1b[2J" in text
    assert report([], "--label", odd)[0]["calls"] == 1
    assert f",'{odd}," in command("report", "--csv", "--label", odd)[1]


@pytest.mark.parametrize(
    "args",
    [
        "--until soon",
        "--compare soon",
        "--since 1d --until 2d",
        "--since 1d --compare 2d",
        "--until 2d --compare 1d",
        "--csv --compare 1d",
    ],
)
def test_a_bad_period_gets_one_message(command, args):
    code, out, errors = command("report", *args.split())
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert args.split()[-2] in errors
