import json
from decimal import Decimal

import pytest

from keepwarm.cli.common import parse_since
from keepwarm.formats.reply import Usage
from keepwarm.runtime.folders import data_dir
from tests.ledger.records import HIT, NOON, record, store

WRITE = Usage(cache_write_by_ttl={"5m": 10_000})  # $0.0375, against $0.03


@pytest.fixture
def report(command):
    def run(*records, args=()):
        store(data_dir() / "ledger.db", *records)
        code, out, errors = command("report", "--json", *args)
        assert (code, errors) == (0, "")
        return json.loads(out)

    return run


def picked(data, names):
    return [data[name] for name in names.split()]


def test_savings_are_told_apart_from_what_keepwarm_added(report):
    data = report(record(), record(baseline=HIT))
    assert picked(data, "calls total_input hit_rate") == [2, 37_000, 18_000 / 18_500]
    assert picked(data, "cost input_cost output_cost") == ["0.0168", "0.0138", "0.003"]
    assert picked(data, "uncached_cost uncached_input_cost") == ["0.114", "0.111"]
    assert picked(data, "saved added_by_keepwarm") == ["0.0972", "0.0486"]


def test_a_write_that_is_never_read_is_a_loss(report, command):
    assert report(record(usage=WRITE))["saved"] == "-0.0075"
    assert "-$0.0075" in command("report")[1]


def test_pings_cost_money_but_are_not_calls(report):
    data = report(record(usage=WRITE), record(kind="ping", usage=Usage(cache_read=10_000)))
    assert picked(data, "calls pings hit_rate") == [1, 1, 0]
    assert picked(data, "cost ping_cost saved") == ["0.0405", "0.003", "-0.0105"]


def test_pings_after_a_conversations_last_turn_are_shown_as_wasted(report, command):
    def ping(name, after, kind="ping", **more):
        usage = Usage(cache_read=10_000)
        return record(kind=kind, usage=usage, conversation=name, at=NOON + after, **more)

    fields = "pings ping_cost wasted_pings wasted_ping_cost"
    data = report(
        *(record(conversation="a", at=NOON + after) for after in (0, 400)),
        *(ping("a", after) for after in (290, 690, 980)),
        ping("a", 990, kind="warm"),
        record(conversation="b", session="t"),
        ping("b", 290, session="t"),
        record(conversation="c", simulated=True),
        ping("c", 290, simulated=True),
        args=["--by", "session"],
    )
    assert picked(data, f"calls cost {fields}") == [3, "0.0402", 5, "0.015", 3, "0.009"]
    assert [group["wasted_pings"] for group in data["groups"]] == [2, 1]
    assert data["simulation"]["wasted_pings"] == 1
    assert report(args=["--session", "t"])["wasted_pings"] == 1
    assert picked(report(args=["--since", "2026-12-31T12:15"]), fields) == [2, "0.006", 1, "0.003"]
    assert "3 after a conversation's last turn" in command("report")[1]


def test_what_is_unknown_is_counted_and_is_not_zero(report):
    silent = record(model="no-such-model", usage=Usage(uncached=900), flags=("cache_unreported",))
    assert picked(report(silent), "cost saved hit_rate") == [None, None, None]
    data = report(
        record(usage=None),
        record(usage=None, status=429),
        record(usage=None, status=None),
        record(partial=True, flags=("clamped",)),
        record(model="no-such-model", reported_cost=Decimal(2)),
    )
    assert picked(data, "unpriced uncompared unreported partial clamped") == [1] * 5
    assert picked(data, "failed cost saved hit_rate") == [2, "2.0084", "0.0486", 18_000 / 18_500]


@pytest.mark.parametrize(
    ("flag", "why"),
    [
        ("stood_down_unread", "has not read back"),
        ("stood_down_losses", "cost more than they saved"),
        ("stood_down_risk", "yet to prove themselves"),
    ],
)
def test_it_says_when_keepwarm_has_stood_down_and_why(report, command, flag, why):
    data = report(record(), record(flags=(flag,)), record(flags=(flag,)))
    counts = {name: n for name, n in data["groups"][0].items() if "stood_down" in name and n}
    assert counts == {flag: data[flag]} == {flag: 2}
    said = " ".join(command("report")[1].split())
    assert "2 left to your own caching: keepwarm stood down" in said
    assert why in said


def test_simulated_money_stays_apart(report, command):
    assert picked(report(record(simulated=True)), "calls simulated simulation") == [1, True, None]
    data = report(record(usage=WRITE))
    assert picked(data, "calls simulated cost") == [1, False, "0.0375"]
    assert picked(data["simulation"], "calls simulated cost") == [1, True, "0.0084"]
    assert "1 simulated call" in command("report")[1]


@pytest.mark.parametrize(
    ("args", "calls", "names"),
    [
        ("--by day", 3, ["2026-12-30", "2026-12-31"]),
        ("--by day --limit 1", 3, ["2026-12-31"]),
        ("--by tenant", 3, [None, "acme"]),
        ("--by session --limit 1", 3, ["dear"]),
        ("--by model --tenant acme", 1, ["claude-haiku-4-5"]),
        ("--by session --model claude-haiku-4-5", 1, ["s"]),
        ("--by session --since 2026-12-31T12:00", 2, ["dear", "s"]),
        ("--by day --since 2026-12-31T12:01", 0, []),
        ("--by day --session dear", 1, ["2026-12-31"]),
    ],
)
def test_groups_and_filters(report, args, calls, names):
    data = report(
        record(at=NOON - 86_400, tenant="acme", model="claude-haiku-4-5"),
        record(session="dear", usage=WRITE),
        record(),
        args=args.split(),
    )
    assert (data["calls"], [group[data["by"]] for group in data["groups"]]) == (calls, names)


@pytest.mark.parametrize(
    ("text", "hours"),
    [("7d", 168), (" 1.5H", 1.5), ("30m", 0.5), ("2026-12-31", 12), ("2026-12-31 12:00+02:00", 2)],
)
def test_since(text, hours):
    assert parse_since(text, NOON) == NOON - hours * 3600


@pytest.mark.parametrize("text", ["7", "1M", "01/02/2026", "", "9999-12-31T23:59-23:00"])
def test_an_ambiguous_time_is_refused(command, text):
    code, out, errors = command("report", "--since", text)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert "12h" in errors


def test_names_stay_text_and_figures_stay_whole_in_80_columns(report, command):
    names = ["[red]x[/b] :smile:", "\x1b[2J\u202e", "long" * 60]
    report(*(record(session=name, reported_cost=Decimal(123_456)) for name in names))
    _, out, _ = command("report", "--by", "session")
    assert names[0] in out
    assert r"\x1b[2J\u202e" in out
    assert out.count("$123,456.00") == 3
    assert all(len(line) <= 80 and line.isprintable() for line in out.splitlines())


def test_an_empty_ledger_says_how_to_start_and_creates_nothing(command):
    assert "keepwarm.wrap(" in command("report")[1]
    assert json.loads(command("report", "--json")[1])["calls"] == 0
    assert not data_dir().exists()


def test_a_broken_ledger_gets_one_message(command):
    data_dir().mkdir()
    (data_dir() / "ledger.db").write_text("not a database" * 100)
    code, _, errors = command("report")
    assert (code, errors.count("\n")) == (1, 1)
    assert "ledger.db" in errors


def test_a_fee_with_no_price_makes_the_total_a_floor(report, command):
    assert picked(report(record(fees={"web_search": 1})), "cost floor") == ["0.0184", 0]
    assert "at least" not in command("report")[1]
    assert picked(report(record(fees={"container": 1})), "cost floor") == ["0.0268", 1]
    shown = command("report")[1]
    assert "Paid at least" in shown
    assert "1 priced at a floor" in shown
