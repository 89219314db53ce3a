"""What each provider bills and refuses, seen through whole requests."""

import json
from decimal import Decimal

import pytest

from keepwarm.simulator import Faults, Simulator, VirtualClock, provider

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
POINT = {"cachePoint": {"type": "default"}}
BREAK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
LONG = "word" * 2000  # 2,000 tokens
TOOL = {"name": "look", "description": LONG, "input_schema": {"type": "object"}}
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
MESSAGES, CHAT, RESPONSES = "/v1/messages", "/v1/chat/completions", "/v1/responses"
CONVERSE = "/model/us.anthropic.claude-sonnet-4-6/converse"


@pytest.fixture
def clock():
    return VirtualClock()


@pytest.fixture
def simulator(clock):
    return Simulator(clock, bytes_per_token=4)


@pytest.fixture
def send(simulator):
    def send(path, body, key="dummy"):
        return simulator.respond(path, {"X-Api-Key": key}, json.dumps(body).encode())

    return send


def text(value=LONG, **extra):
    return {"type": "text", "text": value, **extra}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(*parts):
    return {"role": "assistant", "content": list(parts)}


def claude(*messages, **extra):
    messages = list(messages) or [user(text(**MARK))]
    return {"model": "claude-sonnet-4-6", "max_tokens": 9, "messages": messages, **extra}


def gpt(*messages, model="gpt-5.6", **extra):
    return {"model": model, "messages": list(messages) or [user(text())], **extra}


def responses(*items, model="gpt-5.6", **extra):
    return {"model": model, "input": list(items) or LONG, **extra}


def test_the_bill_is_tokens_times_multiples_times_price(simulator, send):
    first = send(MESSAGES, claude(user(text(**MARK), text("ask?")))).bill
    assert (first.uncached, first.cache_write_by_ttl, first.units) == (1, {"5m": 2000}, 2501)
    assert first.input_usd == Decimal("0.007503")
    send(MESSAGES, claude(user(text(**MARK), text("ask?"))))
    total = simulator.total()
    assert (total.calls, total.cache_read, total.input_usd) == (2, 2000, Decimal("0.008106"))
    assert total.share == pytest.approx(2702 / 4002)


def test_the_total_outlives_old_bills(simulator, send, monkeypatch):
    monkeypatch.setattr(provider, "KEPT_BILLS", 2)
    for _ in range(9):
        send(MESSAGES, claude())
    assert len(simulator.bills) < 4
    assert (simulator.total().calls, simulator.total().cache_read) == (9, 16_000)


def test_an_unpriced_model_is_not_free(simulator, send):
    assert send(CHAT, gpt(model="home-made")).bill.input_usd is None
    assert simulator.total().unpriced_calls == 1


def test_a_string_equals_one_text_block(send):
    send(MESSAGES, claude())
    again = claude({"role": "user", "content": LONG}, assistant(text("a")), user(text("b", **MARK)))
    assert send(MESSAGES, again).bill.cache_read == 2000


def test_caches_are_apart_by_credential_and_model(send):
    send(MESSAGES, claude())
    assert send(MESSAGES, claude(), key="other").bill.cache_read == 0
    assert send(MESSAGES, claude(model="claude-sonnet-4-5")).bill.cache_read == 0
    assert send(MESSAGES, claude()).bill.cache_read == 2000


@pytest.mark.parametrize(
    ("change", "layers_kept"),
    [
        ({"max_tokens": 0}, 3),
        ({"tool_choice": {"type": "auto"}}, 3),
        ({"tools": [TOOL | MARK, {"name": "late", "defer_loading": True}]}, 3),
        ({"tool_choice": {"type": "any"}}, 2),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, 2),
        ({"thinking": {"type": "adaptive"}}, 2),
        ({"output_config": {"effort": "low"}}, 2),
        ({"messages": [user(text(**MARK), {"type": "image", "source": {}})]}, 2),
        ({"speed": "fast"}, 1),
        ({"output_config": {"format": SCHEMA}}, 1),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}, TOOL | MARK]}, 1),
        ({"tools": [TOOL | MARK | {"name": "seek"}]}, 0),
    ],
)
def test_invalidation(send, change, layers_kept):
    request = claude(tools=[TOOL | MARK], system=[text(**MARK)])
    send(MESSAGES, request)
    assert send(MESSAGES, request | change).bill.cache_read // 2000 == layers_kept


@pytest.mark.parametrize(
    ("path", "read"), [(MESSAGES, 2000), ("/model/us.anthropic.claude-sonnet-4-6/invoke", 0)]
)
def test_tool_runs_are_one_position_only_on_the_claude_api(send, path, read):
    calls = [{"type": "tool_use", "id": f"t{n}", "name": "look", "input": {}} for n in range(15)]
    results = [{"type": "tool_result", "tool_use_id": f"t{n}", "content": "ok"} for n in range(15)]
    results[-1] |= MARK
    send(path, claude())
    assert (
        send(path, claude(user(text()), assistant(*calls), user(*results))).bill.cache_read == read
    )


def test_a_top_level_marker_marks_the_last_block(send):
    assert send(MESSAGES, claude(user(text(), text()), **HOUR)).bill.cache_write_by_ttl == {
        "1h": 4000
    }


def test_claude_behind_chat_caches_only_with_markers(send):
    model = "anthropic/claude-sonnet-4.6"
    assert send(CHAT, gpt(model=model)).bill.cache_write == 0
    assert send(CHAT, gpt(user(text(**MARK)), model=model)).bill.cache_write == 2000
    usage = json.loads(send(CHAT, gpt(user(text(**MARK)), model=model)).body)["usage"]
    assert usage["prompt_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] == 2000


@pytest.mark.parametrize("prefix", ["", "/openrouter", "/openai-compatible"])
def test_no_gateway_caches_claude_unasked(send, prefix):
    for _ in range(2):
        bill = send(prefix + RESPONSES, responses(model="claude-sonnet-4-6")).bill
        assert (bill.units, bill.input_usd) == (2000, Decimal("0.006"))


def test_gpt_5_6_misses_a_shared_prefix_unless_it_has_a_breakpoint(send):
    for tail in ("one?", "two?"):
        assert send(CHAT, gpt(user(text(), text(tail)))).bill.cache_write == 2001
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    send(CHAT, gpt(user(text(**BREAK), text("red?")), **explicit))
    bill = send(CHAT, gpt(user(text(**BREAK), text("tan?")), **explicit)).bill
    assert (bill.uncached, bill.cache_read, bill.cache_write) == (1, 2000, 0)


def test_a_prewarm_for_twelve_hours(send, clock):
    reply = send(RESPONSES, responses(prompt_cache_options={"ttl": "12h", "prewarm": True}))
    assert (reply.bill.units, json.loads(reply.body)["output"]) == (5000, [])
    clock.advance(11 * 3600)
    assert send(RESPONSES, responses(prompt_cache_key="apart")).bill.cache_read == 0
    assert send(RESPONSES, responses()).bill.cache_read == 2000


@pytest.mark.parametrize(("model", "read"), [("gpt-5.6", 4000), ("gpt-6.2-sol", 2000)])
def test_instructions_are_not_cached_from_gpt_6_2(send, model, read):
    send(RESPONSES, responses(model=model, instructions=LONG))
    assert send(RESPONSES, responses(model=model, instructions=LONG)).bill.cache_read == read


@pytest.mark.parametrize("model", ["gpt-4.1", "deepseek-chat"])
def test_an_automatic_cache_matches_inside_a_block(send, model):
    assert send(CHAT, gpt(user(text(LONG + "one")), model=model)).bill.units == 2001
    assert send(CHAT, gpt(user(text(LONG + "two")), model=model)).bill.cache_read == 1920


def test_deepseek_ignores_markers(send):
    request = claude(user(*[text(**MARK)] * 5), model="deepseek-chat")
    assert send("https://api.deepseek.com/anthropic/v1/messages", request).bill.units == 10_000


SYSTEM = {"role": "system", "content": "Be brief."}
THINKING = {"type": "thinking", "thinking": "hm", "signature": "foreign"}
CSV = {"document": {"format": "csv", "name": "a", "source": {"bytes": ""}}}
SAID = {"text": LONG}
REFUSED = [
    (MESSAGES, claude(user(*[text(**MARK)] * 5)), "maximum of 4"),
    (MESSAGES, claude(user(*[text(**MARK)] * 4, text()), **MARK), "maximum of 4"),
    (MESSAGES, claude(user(text(**MARK), text(**HOUR))), "must not come after"),
    (MESSAGES, claude(user(text(cache_control={"type": "ephemeral", "ttl": "2h"}))), "ttl"),
    (MESSAGES, claude(user(text()), assistant(THINKING | MARK)), "thinking block"),
    (MESSAGES, claude(user(text("", **MARK))), "empty text"),
    (MESSAGES, claude(tools=[TOOL | MARK | {"defer_loading": True}]), "defer_loading"),
    (MESSAGES, claude(**HOUR), "differs"),
    ("/model/anthropic.claude-sonnet-4-6/invoke", claude(**MARK), "not permitted"),
    (MESSAGES, claude(max_tokens=0, stream=True), "stream"),
    (MESSAGES, claude(max_tokens=0, thinking={"type": "enabled"}), "thinking"),
    (MESSAGES, claude(max_tokens=0, tool_choice={"type": "any"}), "tool_choice"),
    (MESSAGES, claude(max_tokens=0, output_config={"format": {"type": "json_schema"}}), "format"),
    (MESSAGES, claude(user(text()), SYSTEM), "does not take"),
    (MESSAGES, claude(SYSTEM, user(text()), model="claude-opus-5"), "must follow"),
    (MESSAGES, claude(user(text()), SYSTEM, user(text()), model="claude-opus-5"), "must follow"),
    (MESSAGES, claude("not a message"), "Malformed"),
    (CONVERSE, {"messages": [user(SAID, CSV, POINT)]}, "non-PDF"),
    (CONVERSE, {"messages": [user(*[SAID, POINT] * 5)]}, "maximum of 4"),
    (CONVERSE, {"messages": [user(SAID), assistant({"reasoningContent": {}}, POINT)]}, "thinking"),
    (CONVERSE, {"messages": [user({"toolResult": {"content": [POINT]}})]}, "not permitted"),
    (
        "/model/us.amazon.nova-pro-v1%3A0/converse",
        {"toolConfig": {"tools": [{"toolSpec": {}}, POINT]}, "messages": [user(SAID)]},
        "not permitted",
    ),
    ("/model/meta.llama3-8b-instruct-v1/converse", {"messages": [user(SAID, POINT)]}, "support"),
    (CHAT, gpt(user(text(**BREAK)), model="gpt-4.1"), "not supported"),
    (CHAT, gpt(model="gpt-5.5", prompt_cache_options={"mode": "explicit"}), "not supported"),
    (CHAT, gpt(prompt_cache_options={"ttl": "12h"}), "ttl"),
    (CHAT, gpt(prompt_cache_key="k" * 65), "too long"),
    (CHAT, gpt(stream_options={"include_usage": True}), "only allowed"),
    (CHAT, gpt(max_tokens=0), "max_tokens"),
    (CHAT, gpt(tools=[{"type": "function", "function": {"name": "a"}} | BREAK]), "Unknown"),
    (RESPONSES, responses(assistant(text(type="output_text", **BREAK))), "Unknown"),
    (RESPONSES, responses(assistant(text(type="input_text", **BREAK))), "output_text"),
    ("/v1/models/gemini-2.5-flash:generateContent", {}, "Malformed"),
]


@pytest.mark.parametrize(("path", "body", "reason"), REFUSED, ids=[row[2] for row in REFUSED])
def test_refusals_name_the_cause_and_cost_nothing(simulator, send, path, body, reason):
    reply = send(path, body)
    error = json.loads(reply.body)
    assert (reply.status, reply.headers["x-keepwarm-simulated"]) == (400, "1")
    assert reason in (error if path.startswith("/model/") else error["error"])["message"]
    assert simulator.bills == []


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"a":' + b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_refused(simulator, body):
    assert simulator.respond(MESSAGES, {}, body).status == 400


def test_thinking_is_bound_to_its_prefix(simulator, send):
    settings = {"model": "claude-sonnet-5-5", "thinking": {"type": "adaptive"}, "system": "Rules."}
    history = [user(text())]
    for _ in range(3):
        reply = json.loads(send(MESSAGES, claude(*history, **settings)).body)
        history += [assistant(*reply["content"]), user(text("Go on."))]

    def status(dropped=(), **change):
        kept = [assistant(*m["content"][1:]) if n in dropped else m for n, m in enumerate(history)]
        return send(MESSAGES, claude(*kept, **settings | change)).status

    assert status() == status(system=[text("Rules.", **MARK)]) == 200
    assert status({1}) == status({5}) == status({1, 3, 5}, system="New.") == 200
    assert status({3}) == status(system="New.") == status(tools=[TOOL]) == 400
    assert status(system="New.", model="claude-sonnet-4-6") == 200
    escape = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    beta = ["thinking-binding-controls-2026-08-01"]
    assert status(system="New.", thinking=escape, anthropic_beta=beta) == 200


@pytest.mark.parametrize(
    ("change", "layers_kept"),
    [
        ({}, 3),
        ({"outputConfig": {"effort": "low"}}, 2),
        ({"outputConfig": {"textFormat": SCHEMA}}, 1),
        ({"additionalModelRequestFields": {"output_config": {"format": SCHEMA}}}, 1),
    ],
)
def test_invalidation_on_converse(send, change, layers_kept):
    request = {
        "toolConfig": {"tools": [{"toolSpec": TOOL}, POINT]},
        "system": [{"text": LONG}, POINT],
        "messages": [user({"text": LONG}, POINT)],
    }
    send(CONVERSE, request)
    assert send(CONVERSE, request | change).bill.cache_read // 2000 == layers_kept


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("change", "reads"),
    [
        ({"parallel_tool_calls": True, "service_tier": "auto"}, True),
        ({"response_format": {"type": "text"}, "text": {"format": {"type": "text"}}}, True),
        ({"response_format": SCHEMA, "text": {"format": SCHEMA}}, False),
        ({"parallel_tool_calls": False}, False),
        ({"service_tier": "flex"}, False),
        ({"prompt_cache_key": "customer"}, False),
    ],
)
def test_what_separates_openai_s_caches(send, path, change, reads):
    request = (gpt if path == CHAT else responses)({"role": "developer", "content": LONG})
    send(path, request)
    assert bool(send(path, request | change).bill.cache_read) == reads


def test_a_tool_result_is_the_same_as_a_string_or_one_text_block(send):
    for content, output in (LONG, LONG), ([text()], [text(type="input_text")]):
        result = {"type": "tool_result", "tool_use_id": "t", "content": content, **MARK}
        replies = [
            send(MESSAGES, claude(user(result))),
            send(CHAT, gpt({"role": "tool", "tool_call_id": "t", "content": content})),
            send(RESPONSES, responses({"type": "function_call_output", "output": output})),
        ]
    assert [reply.bill.cache_read for reply in replies] == [2000] * 3


@pytest.mark.parametrize(("path", "body"), [(MESSAGES, claude()), (CHAT, gpt(model="gpt-4o"))])
@pytest.mark.parametrize(
    ("faults", "fewest", "most"),
    [
        (Faults(evictions=1), 40, 40),
        (Faults(evictions=0.5), 10, 30),
        (Faults(lifetime=0.01), 40, 40),
        (Faults(lifetime=0.5), 0, 0),
        (Faults(caches=3), 2, 15),
    ],
)
def test_faults_cause_misses_until_switched_off(
    simulator, clock, send, path, body, faults, fewest, most
):
    def misses(calls):
        for _ in range(calls):
            clock.advance(20)
            send(path, body)
        return sum(not bill.cache_read for bill in simulator.bills[-calls:])

    assert misses(2) == 1
    simulator.faults = faults
    assert fewest <= misses(40) <= most
    simulator.faults = None
    assert misses(40) == 0


def test_the_seed_fixes_the_faults():
    def bills(seed):
        simulator = Simulator(VirtualClock(), seed=seed)
        simulator.faults = Faults(evictions=0.3, caches=2)
        return [
            simulator.respond(MESSAGES, {}, json.dumps(claude()).encode()).bill for _ in range(30)
        ]

    assert bills(1) == bills(1) != bills(2)
