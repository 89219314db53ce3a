"""`replace_markers`: the caller's markers are taken out, and the model reads the same prompt."""

import json

import pytest

from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    CONVERSE,
    KEY,
    RESPONSES,
    answer,
    assert_same_meaning,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    send,
    text,
    user,
)
from tests.support.upkeep import insist

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
BREAK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
POINT = {"cachePoint": {"type": "default"}}
NO_CACHE = KEY | {"x-keepwarm-cache": "0"}
OPENROUTER = "https://openrouter.ai/api/v1/chat/completions"
QWEN = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions"
KIMI = "https://api.moonshot.ai/anthropic/v1/messages"
RULES = text(3000)


def block(words, mark, kind="text"):
    return {"type": kind, "text": words, **mark}


def on_blocks(words, on):
    mark = MARK if on else {}
    tools = [{"name": "find", "input_schema": {}, **mark}]
    tools.append({"name": "later", "input_schema": {}, "defer_loading": True})
    return claude(user([block(words, mark)]), system=[block(RULES, mark)], tools=tools)


def nested(words, on):
    call = {"type": "tool_use", "id": "t", "name": "find", "input": {}}
    content = [block(words, MARK if on else {}), block("End", {})]
    result = {"type": "tool_result", "tool_use_id": "t", "content": content}
    return claude(user(words[:30]), assistant([call]), user([result]))


def top_level(words, on):
    return claude(user(words), **MARK if on else {})


def converse(words, on):
    point = [POINT] * on
    tool = {"toolSpec": {"name": "find", "inputSchema": {"json": {}}}}
    return {
        "toolConfig": {"tools": [tool, *point]},
        "system": [{"text": RULES}, *point],
        "messages": [user([{"text": words}, *point, {"text": "Well?"}, *point])],
    }


def responses(words, on):
    mark = BREAK if on else {}
    rules = {"role": "developer", "content": [block(RULES, mark, "input_text")]}
    options = {"prompt_cache_options": {"mode": "explicit"}} if on else {}
    return {
        "model": "gpt-5.6",
        "input": [rules, user([block(words, mark, "input_text")])],
    } | options


def chat_of(model, mark):
    def request(words, on):
        each = mark if on else {}
        return gpt(user([block(words, each)]), model=model, system=[block(RULES, each)])

    return request


def on_message(words, on):
    return gpt(
        user(words) | (MARK if on else {}), model="anthropic/claude-sonnet-4.6", system=RULES
    )


FORMS = {
    "blocks": (ANTHROPIC, on_blocks),
    "nested": (ANTHROPIC, nested),
    "top level": (ANTHROPIC, top_level),
    "converse": (CONVERSE, converse),
    "responses": (RESPONSES, responses),
    "chat": (CHAT, chat_of("gpt-5.6", BREAK)),
    "openrouter": (OPENROUTER, chat_of("anthropic/claude-sonnet-4.6", MARK)),
    "openrouter, on the message": (OPENROUTER, on_message),
    "qwen": (QWEN, chat_of("qwen3-max", MARK)),
}
every_form = pytest.mark.parametrize(("url", "form"), FORMS.values(), ids=FORMS)


class World:
    def __init__(self, **settings):
        self.clock = VirtualClock()
        self.engine = Engine(Settings(**{"replace_markers": True} | settings), self.clock)
        self.provider = Simulator(self.clock)

    def call(self, request, url=ANTHROPIC, headers=KEY, after=30):
        self.clock.advance(after)
        self.last = prepare(self.engine, request, url, headers)
        return send(self.last, self.provider)

    def one_shots(self, url, form, on=True):
        return [self.call(form(text(2000, f"item {n}"), on), url) for n in range(25)]


@every_form
def test_one_shot_calls_end_up_as_if_they_had_no_markers(url, form):
    marked, bare = World(), World()
    last, wanted = marked.one_shots(url, form)[-1], bare.one_shots(url, form, on=False)[-1]
    assert json.loads(marked.last.body) == json.loads(bare.last.body)
    assert last.usage == wanted.usage
    assert not last.usage.cache_write
    assert last.own_markers.marks
    assert_same_meaning(json.loads(marked.last.body), form(text(2000, "item 24"), False))


@every_form
def test_the_fallback_is_the_callers_own_request(url, form):
    engine, request = Engine(Settings(replace_markers=True)), form("Hello", True)
    (call := prepare(engine, request, url)).start(400, {})
    assert call.fallback().body == json.dumps(request).encode()
    answer(call.fallback())
    assert markers(request).items() <= markers(prepare(engine, request, url).body).items()


@every_form
def test_cache_false_sends_none(url, form):
    world = World()
    record = world.call(form(text(2000, "once"), True), url, NO_CACHE)
    assert not markers(world.last.body)
    assert not record.usage.cache_write


@every_form
def test_shadow_sends_theirs_and_projects_against_them(url, form):
    shadow, on = World(prompt_cache="shadow"), World()
    projected, real = shadow.one_shots(url, form)[-1], on.one_shots(url, form)[-1]
    assert json.loads(shadow.last.body) == form(text(2000, "item 24"), True)
    assert projected.baseline == projected.usage
    for modelled, billed in (projected.projected, real.usage), (real.baseline, projected.usage):
        assert modelled.cache_write == pytest.approx(billed.cache_write, abs=100)
        assert modelled.cache_read == pytest.approx(billed.cache_read, abs=150)


@pytest.mark.parametrize(("url", "form"), [FORMS["responses"], FORMS["chat"]])
def test_cache_false_pays_for_no_write_where_the_provider_writes_unasked(url, form):
    world = World(replace_markers=False)
    record = world.call(form(text(2000, "once"), False), url, NO_CACHE)
    assert (record.usage.cache_write, record.usage.cache_read) == (0, 0)
    assert record.baseline.cache_write
    (call := prepare(world.engine, form("Hi", False), url, NO_CACHE)).start(400, {})
    answer(call.fallback())
    assert b"explicit" not in prepare(world.engine, form("Hi", False), url, NO_CACHE).body


def test_a_marker_on_the_request_is_replaced_where_no_other_is_obeyed():
    world, request = World(), claude(model="kimi-k3", **HOUR)
    world.call(request, KIMI)  # at first it takes nothing away
    later = world.call(request | {"messages": [user("Later")]}, KIMI, after=400)
    assert later.usage.cache_write_by_ttl.keys() == {"5m"}
    assert not world.call(
        request | {"system": text(2000, "once")}, KIMI, NO_CACHE
    ).usage.cache_write


def test_data_that_looks_like_a_marker_stays_and_so_do_its_bytes():
    call = {"type": "tool_use", "id": "t", "name": "f", "input": {"content": MARK, "n": 1.5}}
    tool = {"name": "f", "input_schema": {"properties": MARK}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "é"}
    request = claude(
        user("Go"), assistant([call | MARK]), user([result | MARK]), tools=[tool | MARK]
    )
    body = json.dumps(request).replace("1.5", "1.50e0").encode()
    sent = Engine(Settings(replace_markers=True)).prepare(ANTHROPIC, NO_CACHE, body).body
    assert json.loads(sent) == claude(user("Go"), assistant([call]), user([result]), tools=[tool])
    assert b"1.50e0" in sent
    assert b"\\u00e9" in sent


def test_a_cache_point_that_opens_a_message_is_found():
    turns = [user([{"text": "a"}]), assistant([POINT, {"text": "b"}]), user([{"text": "c"}])]
    call = prepare(World().engine, {"messages": turns}, CONVERSE, NO_CACHE)
    assert json.loads(call.body)["messages"][1] == assistant([{"text": "b"}])


def test_a_long_history_with_moving_markers_is_read_on_every_turn():
    world, history, before = World(), [], 0
    for turn in range(12):
        history.append(user([block(text(1500, f"turn {turn}"), {})]))
        turns = [*history[:-4], *(m | {"content": [m["content"][0] | MARK]} for m in history[-4:])]
        usage = world.call(claude(*turns)).usage
        assert usage.cache_read == before
        assert_same_meaning(json.loads(world.last.body), claude(*history))
        before = usage.cache_read + usage.cache_write
        history.append(assistant([block("Yes", {})]))


@pytest.mark.parametrize(
    ("url", "request_"),
    [
        (ANTHROPIC, on_blocks("Hi", True) | {"max_tokens": 0}),
        (ANTHROPIC, on_blocks("Hi", True) | {"thread": {"type": "create"}}),
        (RESPONSES, responses("Hi", True) | {"previous_response_id": "one"}),
        (RESPONSES, responses("Hi", False) | {"prompt_cache_options": {"mode": "explicit"}}),
        (OPENROUTER, chat_of("google/gemini-3-pro", MARK)("Hi", True)),
    ],
    ids=["warming", "thread", "stored", "caching off", "no markers of ours"],
)
def test_they_stay_where_keepwarm_could_not_do_their_job(url, request_):
    assert json.loads(prepare(World().engine, request_, url).body) == request_


@pytest.mark.parametrize("moved", [False, True])
def test_a_retry_repeats_the_replacement_on_a_worker_without_the_setting(moved):
    world, other = World(), Engine()
    world.one_shots(ANTHROPIC, top_level if moved else on_blocks)
    request = claude(user([block("Go", MARK)]))
    world.call(request)
    other.learn(world.engine.take_lessons())
    asked = [user([block("Go", {})])] if moved else request["messages"]
    token = {"resumption": {"type": "enabled", "token": "token"}}
    retry = request | token | {"messages": [*asked, assistant([block("So far", MARK)])]}
    first, call = json.loads(world.last.body), prepare(other, retry)
    so_far = assistant([block("So far", {})])
    assert json.loads(call.body) == first | token | {"messages": [*first["messages"], so_far]}
    call.start(400, {})
    assert json.loads(call.fallback().body) == retry


def test_a_ping_renews_our_entry_and_writes_none_of_theirs(monkeypatch):
    insist(monkeypatch, keep="system")
    world = World(keep_alive=True)
    world.call(on_blocks(text(2000, "item"), True))
    world.clock.set(world.engine.next_ping_at())
    [ping] = world.engine.due_pings()
    usage = send(ping, world.provider).usage
    assert usage.cache_read > 2500
    assert not usage.cache_write


def test_signed_thinking_is_accepted_when_the_setting_comes_and_goes():
    clock = VirtualClock()
    provider, history = Simulator(clock), []
    for turn in range(6):
        engine = Engine(Settings(replace_markers=turn % 3 > 0, stabilize=True), clock)
        asked = text(300, f"turn {turn}")
        request = claude(
            *history,
            user([block(asked, MARK)]),
            system=[block(RULES, MARK)],
            model="claude-sonnet-5-5",
            thinking={"type": "adaptive"},
        )
        call = prepare(engine, request)
        reply = provider.respond(call.url, call.headers, call.body)
        assert reply.status == 200, reply.body
        content = json.loads(reply.body)["content"]
        assert content[0]["type"] == "thinking"
        history += user([block(asked, {})]), assistant(content)


def test_short_chats_give_up_no_more_free_entries_than_the_balance_can_bear():
    world, given_up = World(), 0
    for turn in range(3):
        for chat in range(100):
            turns = user(text(3000, chat)), *[assistant("Yes"), user("Go on")] * turn
            usage = world.call({"model": "qwen3-max", "messages": turns}, QWEN, after=1).usage
            given_up += bool(turn and not usage.cache_read)
    assert given_up <= 10


@pytest.mark.parametrize(("gap", "lifetime"), [(1200, "1h"), (10, "5m")])
def test_the_traffic_decides_the_lifetime(gap, lifetime):
    world, history, written = World(), [], []
    for turn in range(40):
        asked = text(500, f"turn {turn}")
        request = claude(*history, user([block(asked, HOUR)]))
        written.append(world.call(request, after=gap).usage.cache_write_by_ttl)
        history += user(asked), assistant("Yes")
    assert list(written[-1]) == [lifetime]
