import json
from decimal import Decimal

import pytest

from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.filler import prose
from tests.ledger.records import store

MODEL = "claude-sonnet-4-6"


def body(n):
    question = {"role": "user", "content": prose(2000, n)}
    return {
        "model": MODEL,
        "max_tokens": 9,
        "system": prose(40_000, "rules"),
        "messages": [question],
    }


@pytest.fixture
def replay(command, tmp_path):
    def run(rows, *options):
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return command("replay", tmp_path / "log.jsonl", *options)

    return run


def shares(output):
    return {row["policy"]: row["share"] for row in json.loads(output)["rows"]}


def test_slow_traffic_on_a_short_lifetime_ends_in_other_settings(replay, monkeypatch):
    monkeypatch.setenv("KEEPWARM_PROMPT_CACHE_TTL", "5m")
    code, output, _ = replay(({"at": n * 1200, "request": body(n)} for n in range(30)), "--all")
    assert code == 0
    assert output.startswith("Simulated")
    assert "keepwarm: 5m (yours)" in output
    assert "keepwarm config set prompt_cache_ttl auto" in output


def test_the_ledger_replays_like_the_requests_that_made_it(replay, command, tmp_path, monkeypatch):
    clock = VirtualClock()
    engine, simulator, records = Engine(clock=clock), Simulator(clock), []
    for n in range(20):
        call = engine.prepare("http://127.0.0.1/v1/messages", {}, json.dumps(body(n)).encode())
        reply = simulator.respond(call.url, call.headers, call.body)
        call.start(reply.status, reply.headers)
        call.feed(reply.body)
        records.append(call.finish())
        clock.advance(1200)
    store(tmp_path / "ledger.db", *records)
    monkeypatch.setenv("KEEPWARM_LEDGER", str(tmp_path / "ledger.db"))
    counted = shares(command("replay", "--json")[1])
    text = shares(replay(({"at": n * 1200, "request": body(n)} for n in range(20)), "--json")[1])
    assert text["LiteLLM"] == pytest.approx(1.25, abs=0.001)
    for policy in "LiteLLM", "keepwarm: 1h", "Perfect foresight":
        assert counted[policy] == pytest.approx(text[policy], rel=0.03)


def test_deferred_trims_are_measured_against_the_programs_own_requests(replay, monkeypatch):
    monkeypatch.setenv("KEEPWARM_DEFER_TRIMS", "true")
    said = [{"role": ("user", "assistant")[n % 2], "content": prose(3000, n)} for n in range(19)]
    chats = (body(0) | {"messages": said[:end][-7:]} for end in range(1, 20, 2))
    result = json.loads(replay(chats, "--json")[1])
    start, yours = result["start"], result["yours"]
    assert yours["share"] < result["defaults"]["share"]
    paid = float(yours["input_usd"]) / float(start["input_usd"])
    assert yours["share"] / start["share"] == pytest.approx(paid, abs=0.001)


def test_a_timing_trace_is_priced_from_its_counts(replay):
    calls = [{"at": n * 10, "input_tokens": 10_000, "shared_tokens": 9984 * n} for n in (0, 1)]
    rows = json.loads(replay([{"requests": calls}], "--model", MODEL, "--json")[1])["rows"]
    usd = {row["policy"]: Decimal(row["input_usd"]) for row in rows}
    assert (usd["No caching"], usd["LiteLLM"]) == (Decimal("0.06"), Decimal("0.0405"))


def test_a_refused_request_is_left_out_and_named(replay):
    code, output, _ = replay([body(0), body(1) | {"messages": []}], "--json")
    result = json.loads(output)
    assert (code, result["requests"]) == (0, 1)
    assert "line 2" in " ".join(result["notes"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "user", "content": "hi"}]}, "line 1: names no model"),
        ({"requests": [{"at": 0}]}, "line 1: is not a timing trace"),
        ({"model": MODEL, "messages": [3]}, "line 1: the simulator refuses it"),
    ],
)
def test_bad_input_gets_one_message(replay, row, message):
    code, output, errors = replay([row])
    assert (code, output) == (1, "")
    assert message in errors


def test_an_empty_ledger_says_what_to_do(command):
    code, _, errors = command("replay")
    assert code == 1
    assert "no calls to replay" in errors


def test_no_saving_is_promised_that_the_callers_markers_have_made(command, tmp_path, monkeypatch):
    clock, records = VirtualClock(), []
    engine, simulator = Engine(Settings(prompt_cache="off"), clock=clock), Simulator(clock)
    system = [{"type": "text", "text": "A rule. " * 4000, "cache_control": {"type": "ephemeral"}}]
    for n in range(20):
        request = json.dumps(body(n) | {"system": system}).encode()
        call = engine.prepare("http://127.0.0.1/v1/messages", {}, request)
        reply = simulator.respond(call.url, call.headers, call.body)
        call.start(reply.status, reply.headers)
        call.feed(reply.body)
        records.append(call.finish())
        clock.advance(20)
    store(tmp_path / "ledger.db", *records)
    monkeypatch.setenv("KEEPWARM_LEDGER", str(tmp_path / "ledger.db"))
    monkeypatch.setenv("KEEPWARM_PROMPT_CACHE", "off")
    result = json.loads(command("replay", "--json")[1])
    assert result["billed"]["share"] == pytest.approx(simulator.total().share)
    assert result["yours"]["share"] == pytest.approx(simulator.total().share, rel=0.001)
    assert result["recommendation"]["settings"] == {}
    assert "change nothing" in command("replay")[1]


def test_other_policies_are_shown_only_when_asked_for(replay):
    rows = [{"at": n * 20, "request": body(n)} for n in range(10)]
    output = replay(rows)[1]
    assert "As sent" in output
    assert "keepwarm: defaults" in output
    assert "LiteLLM" not in output
    assert "LiteLLM" in replay(rows, "--all")[1]


def test_a_model_with_no_price_leaves_the_others_priced(replay):
    result = json.loads(replay([body(0), body(1) | {"model": "claude-homemade"}], "--json")[1])
    assert result["start"] == json.loads(replay([body(0)], "--json")[1])["start"]
    assert "Calls with no price are left out: 1 on claude-homemade." in result["notes"]


@pytest.mark.parametrize("name", ["replay", "explain", "check", "stabilize"])
def test_offline_tools_answer_alike_in_shadow_and_rollout(command, tmp_path, monkeypatch, name):
    def timed(n):
        return body(n) | {"system": f"Time: 10:{n // 3:02}:00\n" + prose(40_000, "rules")}

    rows = (json.dumps({"at": n * 20, "request": timed(n)}) for n in range(12))
    (tmp_path / "log.jsonl").write_text("\n".join(rows))

    def answer():
        return command(name, tmp_path / "log.jsonl")

    on = answer()
    assert on[1]
    for variable, value in ("KEEPWARM_PROMPT_CACHE", "shadow"), ("KEEPWARM_ROLLOUT", "0.1"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert answer() == on
