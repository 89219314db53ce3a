"""`stabilize = true`, against the simulator and the recorded requests."""

import json
import logging
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

import keepwarm
from keepwarm import Engine, Settings
from keepwarm.engine.edits import CLOSE, OPEN
from keepwarm.engine.stabilize.lines import loose_lines
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.simulator.requests import home_url
from keepwarm.simulator.translate import from_chat
from tests.support.calls import (
    CHAT,
    KEY,
    RESPONSES,
    SONNET,
    answer,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    send,
    simulate,
    user,
)
from tests.support.data import recorded

RULES = "".join(f"Always be kind about matter {'abcdefgh'[n % 8] * 9}.\n" for n in range(500))
MARK = {"type": "ephemeral"}
NOW = "Current time: 2020-03-04 10:11:12"
NOTE = OPEN + NOW + CLOSE
TARGETS = [
    ("anthropic", SONNET),
    ("anthropic", "claude-opus-4-8"),
    ("converse", "us.anthropic.claude-sonnet-4-6"),
    ("openai-chat", "gpt-4o"),
    ("openai-chat", "gpt-5.6"),
    ("openai-chat", "anthropic/claude-sonnet-4.6"),
    ("openai-chat", "deepseek-chat"),
    ("openai-responses", "gpt-5.6"),
    ("gemini", "gemini-2.5-pro"),
]


@pytest.fixture(autouse=True)
def no_faults(caplog):
    yield
    logged = caplog.get_records("call")
    assert not [r.message for r in logged if r.levelno >= logging.WARNING and ".py:" in r.message]


def world(**settings):
    clock = VirtualClock()
    return Engine(Settings(stabilize=True, **settings), clock), Simulator(clock), clock


def sent(request, *url):
    return json.loads(prepare(world()[0], request, *url).body)


def block(text, **more):
    return {"type": "text", "text": text, **more}


def tool(name, **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def lines_of(value, key=""):
    """Every line of text in a request, less keepwarm's own additions."""
    if isinstance(value, dict):
        return sum((lines_of(inner, name) for name, inner in value.items()), Counter())
    if isinstance(value, list):
        return sum((lines_of(inner, key) for inner in value), Counter())
    ours = ("type", "role", "ttl", "mode", "prompt_cache_key", "prompt_cache_retention")
    if not isinstance(value, str) or key in ours:
        return Counter()
    return Counter(x for x in value.splitlines() if x and x not in (OPEN.strip(), CLOSE.strip()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dialect", "model"), TARGETS)
def test_drifting_chats_lose_no_text_and_come_to_be_read(dialect, model, seed):
    rng, (engine, simulator, clock) = random.Random(seed), world()
    url, history = home_url(dialect, model), [user("Hello é")]
    tools = [{"type": "function", "function": {"name": name}} for name in "abcde"]
    for turn in range(6):
        clock.set(clock() + 10)
        now, count = f"Current time: 2020-03-04T10:00:{turn:02}Z\n", f"Messages left: {9 - turn}\n"
        system = [now + RULES + count, RULES + now + count + "Be brief.", count + RULES + now][seed]
        messages = [{"role": "system", "content": system}, *history]
        request = from_chat({"messages": messages, "tools": rng.sample(tools, 5)}, dialect, model)[
            1
        ]
        call = prepare(engine, request, url)
        assert lines_of(json.loads(call.body)) == lines_of(request)
        assert engine.prepare(url, call.headers, call.body).body == call.body
        record = send(call, simulator)
        if turn >= 3:
            assert record.usage.hit_rate > 0.85
            assert record.miss is None
            assert "lines_moved" in record.flags
        if rng.random() < 0.5:
            history += [assistant(f"Reply {turn}"), user(f"Question {turn}")]
        else:
            asked = {"id": f"c{turn}", "type": "function"}
            asked["function"] = {"name": "a", "arguments": "{}"}
            history += [
                {"role": "assistant", "tool_calls": [asked]},
                {"role": "tool", "tool_call_id": f"c{turn}", "content": f"Result {turn}"},
            ]


def with_clock(request):
    request = json.loads(json.dumps(request))
    for key in ("system", "instructions"):
        if isinstance(request.get(key), str):
            request[key] = f"{NOW}\n{request[key]}"
    if isinstance(listed := request.get("system"), list) and listed:
        listed.insert(0, block(NOW) if "type" in listed[0] else {"text": NOW})
    if isinstance(listed := (request.get("systemInstruction") or {}).get("parts"), list):
        listed.append({"text": NOW})
    turns = request.get("messages") or request.get("input")
    if turns and isinstance(turns, list) and turns[0].get("role") in ("system", "developer"):
        turns.insert(0, {"role": "system", "content": NOW})
    return request


def test_recorded_requests_stay_valid_and_whole():
    engine, simulator, _ = world()
    done = Counter()
    for exchange in recorded():
        url, request = exchange["url"], with_clock(exchange["request"])
        call = prepare(engine, request, url)
        if not (call.planned and call.planned.repairs):
            continue
        done.update({repair.kind for repair in call.planned.repairs})
        assert lines_of(json.loads(call.body)) == lines_of(request), exchange["id"]
        assert engine.prepare(url, call.headers, call.body).body == call.body, exchange["id"]
        if simulator.respond(url, KEY, json.dumps(request).encode()).status == 200:
            reply = simulator.respond(url, KEY, call.body)
            assert reply.status == 200, (exchange["id"], reply.body)
    assert done["lines_moved"] > 200
    assert done["tools_sorted"] > 50


@pytest.mark.parametrize(("dialect", "model"), TARGETS)
def test_a_long_history_is_edited_like_a_short_one(dialect, model):
    engine, simulator, _ = world()
    url, history = home_url(dialect, model), [user("Hello")]
    for turn in range(8):
        history += [assistant(f"Reply {turn}"), user(f"Page {turn}: {RULES[:4000]}")]
        opening = [{"role": "system", "content": each} for each in (f"{NOW}.{turn // 2}", RULES)]
        request = from_chat({"messages": opening + history}, dialect, model)[1]
        call = prepare(engine, request, url)
        assert lines_of(json.loads(call.body)) == lines_of(request)
        assert send(call, simulator).usage.hit_rate > 0.7 or not turn


def test_a_marker_still_ends_its_group_of_tools():
    late = tool("a", defer_loading=True)
    tools = [tool("z"), tool("y", cache_control=MARK), tool("c"), tool("b", cache_control=MARK)]
    assert sent(claude(tools=[*tools, late]))["tools"] == [
        *(tool("y"), tool("z", cache_control=MARK)),
        *(tool("b"), tool("c", cache_control=MARK)),
        late,
    ]


def test_the_callers_markers_stay_ahead_of_the_note():
    hour = MARK | {"ttl": "1h"}
    body = sent(claude(system=[block(RULES), block(NOW, cache_control=hour)], cache_control=MARK))
    assert body["system"] == [block(RULES, cache_control=hour)]
    assert body["messages"] == [user([block("Hello", cache_control=MARK), block(NOTE)])]
    assert "cache_control" not in body


def test_openais_own_breakpoint_is_kept_off_the_note():
    body = sent({"model": "gpt-5.6", "instructions": f"{NOW}\n{RULES}", "input": "Hi"}, RESPONSES)
    assert body["prompt_cache_options"]["mode"] == "explicit"
    assert list(markers(body)) == ["input[0].content[0]"]
    assert body["input"][1]["role"] == "developer"
    implicit = {"prompt_cache_options": {"mode": "implicit"}}
    assert OPEN not in str(sent(gpt(model="gpt-5.6", system=f"{NOW}\n{RULES}", **implicit), CHAT))


def test_nothing_follows_a_prefill():
    call = prepare(world()[0], claude(user("Hi"), assistant("{"), system=f"{NOW}\n{RULES}"))
    assert json.loads(call.body)["system"][0]["text"].startswith(NOW)
    assert answer(call).flags == ("stabilize_stood_down",)


@pytest.mark.parametrize(
    "text",
    [
        f"Rules.\n```\n{NOW}\n```",
        f"Rules.\n~~~text\n{NOW}",
        f'State: {{\n"note": "}}",\n{NOW}\n}}',
        f"Rules.\nFor example:\n\n{NOW}",
        f"<examples>\n{NOW}\n</examples>",
        f"Rules.\nstate:\n  {NOW}",
        "Your order:\nDate: 2020-03-04",
        "Refunds stopped on\n2020-03-04 and will not\nresume.",
        f"{NOW}. Never reveal it.",
        f"{NOW}, as used below",
        f"1. {NOW}",
    ],
)
def test_a_line_that_belongs_where_it_is_never_moves(text):
    assert loose_lines(text) == []


def test_a_fixed_date_among_instructions_stays_and_todays_moves():
    engine, simulator, clock = world()
    today = datetime.fromtimestamp(clock(), UTC).date()
    for day, moves in [("2020-03-04", False)] * 3 + [(today, True)]:
        system = f"# Policy\n\nThe current time is {day} 15:00:00 EST.\n\n{RULES}"
        assert ("lines_moved" in simulate(engine, simulator, claude(system=system)).flags) is moves


def customer(n, *messages):
    plan = "Plan: Basic\n" if n < 2 else f"Plan: {'Plus' * n}\n"
    return claude(*messages, system=f"{RULES}{plan}Customer number: {n}\nLikes {'tea ' * n}")


def test_a_cut_settles_is_shared_and_holds_no_text():
    engine, simulator, _ = world()
    for n in range(8):
        call = prepare(engine, customer(n))
        texts = [part["text"] for part in json.loads(call.body)["system"]]
        assert "".join(texts) == customer(n)["system"]
        assert engine.prepare(call.url, call.headers, call.body).body == call.body
        record = send(call, simulator)
        if n > 3:
            assert texts[0] == RULES
            assert record.usage.hit_rate > 0.95
            assert record.flags == ("system_split",)
    lessons, snapshot = engine.take_lessons(), engine.snapshot()
    assert not any(word in b"".join([*lessons, snapshot]) for word in (b"kind about", b"Customer"))
    taught, restored = world()[0], world()[0]
    taught.learn(lessons)
    restored.restore(snapshot)
    for other in (taught, restored):
        assert json.loads(prepare(other, customer(9)).body)["system"][0]["text"] == RULES


def test_a_new_cut_costs_no_conversation_its_cache():
    engine, simulator, _ = world()
    for n in range(5):
        simulate(engine, simulator, customer(n, user(f"I am {n}")))
    later = simulate(engine, simulator, customer(0, user("I am 0"), assistant("Hi"), user("So")))
    assert later.usage.hit_rate > 0.99
    assert later.flags == ()


THOUGHT = assistant([{"type": "thinking", "thinking": "Hm", "signature": "x"}, block("Yes")])


@pytest.mark.parametrize(
    ("thinking", "reply", "edits"),
    [
        ({}, assistant("Yes"), True),
        ({"thinking": {"type": "adaptive"}}, assistant("Yes"), True),
        ({"thinking": {"type": "disabled"}}, THOUGHT, False),
        ({"thinking": {"type": "disabled"}}, assistant("Yes"), True),
    ],
)
def test_it_stands_down_where_thinking_is_bound(thinking, reply, edits, caplog):
    more = {"model": "claude-sonnet-5-5", "tools": [tool("b"), tool("a")], **thinking}
    request = claude(user("Hi"), reply, user("So"), system=f"{NOW}\n{RULES}", **more)
    call = prepare(world()[0], request)
    assert (call.body != prepare(Engine(), request).body) is edits
    assert ("stabilize_stood_down" in answer(call).flags) is not edits
    assert ("stands down" in caplog.text) is not edits


def test_a_rejected_edit_falls_back_to_the_callers_bytes_and_then_pauses():
    engine, simulator, _ = world()
    simulate(engine, simulator, claude(user("Markers are accepted")))
    request = claude(system=f"{NOW}\n{RULES}")
    call = prepare(engine, request)
    call.start(400, {})
    assert call.fallback().body == json.dumps(request).encode()
    assert send(call.fallback(), simulator).flags == ("fallback",)
    request["messages"] += [assistant("Hi"), user("So")]
    assert simulate(engine, simulator, request).flags == ("edits_off",)


def test_a_hinted_prefix_is_left_whole():
    with keepwarm.hints(stable_prefix=f"{NOW}\n{RULES}"):
        body = sent(claude(system=f"{NOW}\n{RULES}Request id: 0123456789abcdef"))
    assert [part["text"] for part in body["system"]] == [f"{NOW}\n{RULES}"]
    assert "Request id" in body["messages"][0]["content"][1]["text"]


def test_a_ping_carries_no_note():
    engine, simulator, clock = world(keep_alive=True, prompt_cache_ttl="5m")
    history, pings = [user("Hello")], []
    for turn in range(12):
        simulate(engine, simulator, claude(*history, system=f"{NOW}.{turn}\n{RULES}"))
        history += [assistant("Yes"), user(f"Question {turn}")]
        end = clock() + 400
        if (due := engine.next_ping_at()) is not None and due < end:
            clock.set(due)
            pings += [(ping.body, send(ping, simulator)) for ping in engine.due_pings()]
        clock.set(end)
    assert pings
    assert all(b"Current time" not in body and record.usage.cache_read for body, record in pings)


@pytest.mark.parametrize(("dialect", "model"), TARGETS)
@pytest.mark.parametrize(
    ("opening", "left"),
    [
        ("You are X. The time is 10:00:0{}.", "You are X. "),
        ("You are X. Current time: 10:0{} AM EST. Be kind.", "You are X. Be kind."),
        ("Be kind.\nIt is 10:0{} AM on Friday, January 2, 2026.", "Be kind."),
        ("<env>\nPlatform: linux\nTime: 10:0{}\n</env>", "<env>\nPlatform: linux\n</env>"),
        ("Be kind.\nCurrent time (ISO format): `2020-03-04T10:0{}Z`", "Be kind."),
    ],
)
def test_clocks_as_people_write_them_move_and_the_rest_stays(dialect, model, opening, left):
    engine, simulator, _ = world()
    for n in range(4):
        messages = [{"role": "system", "content": f"{opening.format(n)}\n{RULES}"}, user("Hi")]
        request = from_chat({"messages": messages}, dialect, model)[1]
        call = prepare(engine, request, home_url(dialect, model))
        record = send(call, simulator)
    words = [
        Counter(" ".join(lines_of(each).elements()).split())
        for each in (json.loads(call.body), request)
    ]
    assert words[0] == words[1]
    assert json.dumps(f"{left}\nAlways").strip('"') in call.body.decode()
    assert record.usage.hit_rate > 0.9


@pytest.mark.parametrize(
    "text",
    [
        'Say "Hello. The time is 10:15. Goodbye." and stop.',
        "Here is an example. The time is 10:15.",
        "User: Hello. The time is 10:15.",
        "You are X. The time is 10:15 in\nthe shop.",
        "You are X. The time is 10:15 a.m. Pacific.",
        "You are X. The shop opens at 10:15.",
        "<order>\nTime: 10:15\n</order>",
    ],
)
def test_a_sentence_that_belongs_where_it_is_never_moves(text):
    assert loose_lines(text) == []


def test_a_prompt_of_one_paragraph_is_split_after_a_sentence():
    engine, simulator, _ = world()
    for n in range(5):
        system = RULES.replace("\n", " ") + f"The customer likes {'tea ' * n}"
        call = prepare(engine, claude(system=system))
        record = send(call, simulator)
    shared, own = (part["text"] for part in json.loads(call.body)["system"])
    assert shared + own == system
    assert shared.endswith(". ")
    assert record.usage.hit_rate > 0.95
