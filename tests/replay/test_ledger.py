"""A ledger, replayed with nothing but its rows, against what its calls were billed."""

import gzip
import json
import random
from decimal import Decimal
from pathlib import Path

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from benchmarks import workloads
from benchmarks.made_up import Counted, traffic_from
from keepwarm import Settings
from keepwarm.accounting.record import OwnMarkers
from keepwarm.formats.reply import Usage
from keepwarm.ledger.selection import Selection
from keepwarm.planning.planner import Planner
from keepwarm.tools.recommending import Recommendation, recommend
from keepwarm.tools.replay import play as playing
from keepwarm.tools.replay import sources
from keepwarm.tools.replay.compare import compare
from keepwarm.tools.replay.rows import Row, read_latest
from keepwarm.tools.replay.sources import Trials, from_ledger, from_rows
from tests.ledger.records import NOON, record, store

CLAUDE, GPT = "claude-sonnet-4-6", "gpt-5.6"
OFF, ON = Settings(prompt_cache="off"), Settings()
MARKER = {"cache_control": {"type": "ephemeral"}}


def traffic(name, model=CLAUDE, most=40):
    whole = workloads.traffic(name, model)[0]
    return replace(whole, requests=whole.requests[:most])


def with_fixed_markers(plain):
    def marked(request):
        body = json.loads(request.body) | MARKER
        if isinstance(body.get("system"), str):
            body["system"] = [{"type": "text", "text": body["system"]}]
        for part in filter(None, map(body.get, ("tools", "system"))):
            part[-1] |= MARKER
        return replace(request, body=json.dumps(body).encode())

    return replace(plain, requests=[marked(request) for request in plain])


@pytest.fixture
def billed(monkeypatch):
    """The records of some traffic, pings included."""

    def run(calls, settings):
        records, send = [], playing.send

        def keep(call, simulator):
            reply, made = send(call, simulator)
            records.append(made)
            return reply, made

        with monkeypatch.context() as patch:
            patch.setattr(playing, "send", keep)
            playing.play(calls, settings)
        return records

    return run


@pytest.fixture
def replayed(tmp_path_factory):
    def run(records, settings=ON, model=None):
        store(ledger := tmp_path_factory.mktemp("ledger") / "ledger.db", *records)
        source = from_ledger(ledger, None, model, settings)
        return compare(Trials(source), settings, recommend(ledger, Selection(), settings))

    return run


def assert_near_the_bill(result, *rows):
    for row in result.replayed, *rows:
        assert row.input_usd == pytest.approx(result.billed.input_usd, rel=Decimal("0.02"))
    assert not any("no call here" in note for note in result.notes)  # nothing came for free


@pytest.mark.parametrize("name", ["tau-airline", "documents", "one-shots-20min", "mooncake-chat"])
@pytest.mark.parametrize(
    ("model", "marked", "settings"),
    [(CLAUDE, True, OFF), (CLAUDE, False, OFF), (CLAUDE, False, ON), (GPT, False, OFF)],
    ids=["fixed", "none", "keepwarm", "implicit"],
)
def test_a_replay_under_the_billed_policy_meets_the_bill(
    billed, replayed, name, model, marked, settings
):
    calls = traffic(name, model)
    result = replayed(billed(with_fixed_markers(calls) if marked else calls, settings), settings)
    assert_near_the_bill(result, result.yours)


def test_a_sample_of_a_large_ledger_is_scaled_to_its_whole_bill(billed, replayed, monkeypatch):
    records = billed(traffic("tau-airline"), OFF)
    whole = replayed(records)
    monkeypatch.setattr(sources, "PLAYED_CALLS", 30)
    part = replayed(records)
    assert 15 <= part.played <= 30
    assert part.requests == whole.requests == whole.played == 40
    assert part.billed.input_usd == whole.billed.input_usd
    assert f"with {part.played} calls" in part.notes[0]
    assert not any("latest" in note for note in whole.notes)
    assert_near_the_bill(part)


@pytest.mark.parametrize(
    ("turns", "sample"),
    [
        ("abcabc", "abcabc"),
        ("abcabcabc", "bcbcbc"),  # and not two turns of each
        ("aaaaabbbb", "bbbb"),
        ("aaaaaaaab", "aaaaab"),
        ("abcdefgh", "cdefgh"),
        ("aaaa----", "----"),
    ],
)
def test_a_sample_is_the_latest_conversations_whole(tmp_path, turns, sample):
    """Each letter is a call of that conversation, and a dash is a call that has none."""
    names = [name.strip("-") or None for name in turns]
    records = (record(at=NOON + at, conversation=name) for at, name in enumerate(names))
    store(ledger := tmp_path / "ledger.db", *records)
    rows, is_sample = read_latest(ledger, 6)
    assert "".join(row.conversation or "-" for row in rows) == sample
    assert is_sample == (sample != turns)


def test_a_replay_gives_no_warning_about_calls_that_nobody_sends(billed, caplog, monkeypatch):
    monkeypatch.setattr(Planner, "room", lambda *_: 0)
    records = billed(traffic("tau-airline", most=5), ON)
    assert any("stood_down" in flag for each in records for flag in each.flags)
    assert not caplog.records


def test_the_replay_is_not_the_bill_copied(billed, replayed):
    """A provider that never kept an entry billed more than the same markers cost in a replay."""
    records = billed(with_fixed_markers(traffic("one-shots-86s")), OFF)
    for each in records:
        written = {"5m": each.usage.total_input}
        each.usage = Usage(cache_write_by_ttl=written, output=each.usage.output)
    result = replayed(records, OFF)
    assert result.billed.share == pytest.approx(1.25)
    assert result.replayed.share < 0.35
    assert not result.recommendation.settings  # the gap is no saving of keepwarm's


@pytest.mark.parametrize("name", ["tau-airline", "documents", "one-shots-86s"])
def test_what_is_promised_is_what_switching_on_saves(billed, replayed, name):
    calls = with_fixed_markers(traffic(name))
    result = replayed(billed(calls, OFF), OFF)
    assert result.defaults.share == pytest.approx(playing.play(calls, ON).share, abs=0.01)


@pytest.mark.parametrize("settings", [OFF, ON], ids=["off", "on"])
def test_older_rows_promise_nothing_that_markers_had_saved(billed, replayed, settings):
    records = billed(with_fixed_markers(traffic("tau-airline")), settings)
    for each in records:
        each.own_markers = None
    result = replayed(records, OFF)
    assert result.yours.share == pytest.approx(result.billed.share, rel=0.02)
    assert not result.recommendation.settings
    assert "40 of the calls have no record of your own markers" in " ".join(result.notes)


def test_pings_are_replayed_as_they_were_sent(billed, replayed):
    slow = traffic_from(
        Counted(n * 400, 0, CLAUDE, 9000 + n * 300, 8700 + n * 300) for n in range(20)
    )
    settings = Settings(keep_alive=True, prompt_cache_ttl="5m")
    result = replayed(billed(slow, settings), settings)
    assert result.billed.pings == result.replayed.pings > 5
    assert_near_the_bill(result, result.yours)


def test_repaired_prompts_are_replayed_as_they_went(billed, replayed):
    settings = Settings(stabilize=True)
    result = replayed(billed(traffic("clock"), settings), settings)
    assert result.billed.share < 0.6
    assert_near_the_bill(result)


def test_routing_keys_keep_caches_apart(billed, replayed):
    calls = traffic("one-shots-86s", "gpt-5.4", 10)
    keyed = [
        replace(call, body=call.body[:-1] + b',"prompt_cache_key":"customer-%d"}' % n)
        for n, call in enumerate(calls)
    ]
    records = billed(replace(calls, requests=keyed), OFF)
    assert "customer" not in json.dumps(to_builtins(records[0].own_markers))
    result = replayed(records, OFF)
    assert result.billed.share == 1
    assert_near_the_bill(result, result.defaults)


def test_a_part_of_the_ledger_begins_with_what_was_cached_before(billed, replayed):
    result = replayed(billed(with_fixed_markers(traffic("one-shots-86s")), OFF)[35:], OFF)
    assert result.replayed.share == pytest.approx(result.billed.share, rel=0.001)
    assert "1 of the calls read an entry" in " ".join(result.notes)
    foresight = result.rows[-1]
    assert foresight.share == pytest.approx(min(row.share for row in result.rows))


def test_a_ledger_can_be_played_on_a_model_with_other_markers(billed, replayed):
    records = billed(with_fixed_markers(traffic("tau-airline")), OFF)
    for model in GPT, "gpt-5.4", "gemini-2.5-pro":
        result = replayed(records, model=model)
        assert (result.billed, result.models, result.requests) == (None, [model], 40)
        assert result.defaults.share < 0.7


def test_unpriced_calls_are_left_out_and_named(replayed):
    plain = {"usage": Usage(uncached=10_000)}
    result = replayed([record(**plain), record(at=NOON + 1, model="homemade", **plain)])
    assert result.billed.input_usd == result.replayed.input_usd == Decimal("0.03")
    assert "Calls with no price are left out: 1 on homemade." in result.notes


@pytest.mark.parametrize(
    "values",
    [
        {"prompt_cache": "shadow"},
        {"rollout": 0.1},
        {"providers": {"anthropic": {"prompt_cache": "shadow"}}},
    ],
)
def test_shadow_and_rollout_are_replayed_as_fully_on(billed, replayed, values):
    calls, settings = traffic("one-shots-86s", most=15), Settings(**values)
    records = billed(calls, settings)
    result = replayed(records, settings)
    assert result.rows == replayed(records, ON).rows
    assert_near_the_bill(result)
    assert result.yours.share == pytest.approx(playing.play(calls, ON).share, rel=0.02)
    assert result.recommendation.saves_usd > result.billed.input_usd / 2


def test_a_row_stays_small_however_long_the_prompt(billed):
    blocks = [{"type": "text", "text": f"Passage {n}. " * 9} for n in range(500)]
    body = {"model": CLAUDE, "max_tokens": 9, "system": blocks}
    body["messages"] = [{"role": "user", "content": blocks}]
    calls = traffic("documents", most=1)
    calls = replace(calls, requests=[replace(calls.requests[0], body=json.dumps(body).encode())])
    (made,) = billed(calls, ON)
    assert len(json.dumps(to_builtins(made.own_markers))) < 1200


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_rows_that_a_release_stored_are_replayed_near_their_bill(tmp_path, release):
    stored = Path(__file__).parents[1] / "released" / release / "home" / "ledger.db.gz"
    (ledger := tmp_path / "ledger.db").write_bytes(gzip.decompress(stored.read_bytes()))
    result = compare(Trials(from_ledger(ledger, None, None, ON)), ON, Recommendation())
    assert result.replayed.input_usd == pytest.approx(result.billed.input_usd, rel=Decimal("0.02"))
    assert result.rows[-1].share <= result.defaults.share  # perfect foresight


@pytest.mark.parametrize("model", [CLAUDE, GPT, "gpt-5.4", "gemini-2.5-pro"])
def test_rows_that_contradict_each_other_still_replay(model):
    rng = random.Random(0)

    def row(at):
        tokens = rng.choice([1, 300, 2000, 2001, 50_000])
        read, shared = rng.choice([0, tokens // 2, tokens]), rng.randrange(60_000)
        lengths = sorted(rng.choices([0, tokens // 3, tokens // 2, tokens], k=4))
        roles = rng.choices(["tools", "system", "user"], k=5)
        names = rng.sample(range(30), 5)
        prefixes = tuple(zip(names, [*lengths, tokens], roles, range(5), strict=True))
        stored = OwnMarkers(marks=((rng.choice(lengths), "1h"),), prefixes=prefixes)
        return Row(
            *(at * 100, rng.choice("ab"), model, tokens, max(shared, read)),
            kind=rng.choice(["call", "call", "ping"]),
            read=read,
            written={"5m": tokens - read} if tokens > read and rng.random() < 0.5 else {},
            markers=rng.choice([stored, None]),
        )

    for _ in range(8):
        source = from_rows([row(at) for at in range(12)], rng.choice([None, CLAUDE]), ON)
        result = compare(Trials(source), ON, Recommendation())
        assert all(0 < each.share <= 2.1 for each in result.rows)
