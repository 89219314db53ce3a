"""Pings, from the pure engine to the simulator, on a virtual clock."""

import base64
import json
import random
from decimal import Decimal

import pytest

from keepwarm import Engine, Settings
from keepwarm.accounting.counters import MemoryCounters
from keepwarm.engine.keepalive import pinging
from keepwarm.planning import search
from keepwarm.simulator import Simulator
from keepwarm.simulator.clock import VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    CONVERSE,
    KEY,
    RESPONSES,
    answer,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    send,
    simulate,
    text,
    user,
)
from tests.support.upkeep import insist, insisting_on

GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash"
TOOL = {"name": "look", "description": text(1500, "tool"), "input_schema": {"type": "object"}}
FIRST = user(text(1500, "question"))


class World:
    def __init__(self, like=None, counters=None, **settings):
        self.clock = like.clock if like else VirtualClock()
        self.simulator = like.simulator if like else Simulator(self.clock)
        settings = Settings(**{"keep_alive": True, **settings})
        self.engine = Engine(settings, self.clock, counters=counters)

    def call(self, request=None, url=ANTHROPIC, headers=KEY):
        return simulate(self.engine, self.simulator, request or claude(FIRST), url, headers)

    def due(self):
        self.clock.set(self.engine.next_ping_at())
        return self.engine.due_pings()

    def idle(self, seconds=86_000):
        end, records = self.clock() + seconds, []
        while (at := self.engine.next_ping_at()) is not None and at <= end:
            records += [send(ping, self.simulator) for ping in self.due()]
        self.clock.set(end)
        return records


@pytest.fixture
def world(monkeypatch):
    insist(monkeypatch)
    return World()


def test_the_planners_own_pings_save_money_on_chats_with_pauses():
    def cost(keep_alive):
        world, rng, total = World(keep_alive=keep_alive, prompt_cache_ttl="5m"), random.Random(1), 0
        for chat in range(6):
            messages = [user(text(3000, f"chat {chat}"))]
            for turn in range(10):
                total += world.call(claude(*messages)).cost
                total += sum(ping.cost for ping in world.idle(rng.uniform(320, 560)))
                messages += [assistant("Done."), user(f"Now step {turn}.")]
        return total + sum(ping.cost for ping in world.idle())

    assert cost(True) < cost(False) * Decimal("0.6")


def test_pings_carry_an_entry_over_a_pause_and_end_when_planned(world):
    began, first = world.clock(), world.call()
    pings = world.idle(1100)
    assert [ping.at - began for ping in pings] == [290, 580, 870]
    for ping in pings:
        assert (ping.kind, ping.conversation) == ("ping", first.conversation)
        assert (ping.usage.cache_read, ping.usage.output) == (first.usage.cache_write, 0)
        assert ping.uncached_cost == 0 < ping.cost
    later = world.call(claude(FIRST, assistant("Yes."), user("More.")))
    assert later.usage.cache_read == first.usage.cache_write
    assert later.estimated_read > 0


def test_nothing_is_sent_unless_asked_for(world):
    plain = World(keep_alive=False)
    plain.call()
    assert plain.engine.next_ping_at() is None


def test_a_ping_is_timed_from_the_start_of_the_call_and_given_out_once(world):
    woken, began = [], world.clock()
    world.engine.watch_pings(lambda: woken.append(world.engine.next_ping_at()))
    call = world.engine.prepare(ANTHROPIC, KEY, json.dumps(claude()).encode(), sender="pool")
    world.clock.advance(100)
    assert world.engine.next_ping_at() is None
    send(call, world.simulator)
    world.call(claude(system=text(2000, "other")))
    assert woken == [began + 290]
    assert world.engine.due_pings() == []
    assert [ping.sender for ping in world.due()] == ["pool"]
    assert world.engine.due_pings() == []


CONVERSING = {
    "system": [{"text": text(3000)}],
    "messages": [user([{"text": text(500, "question")}])],
}
CHEAPEST = {
    "claude": (ANTHROPIC, claude(FIRST, stream=True), {"max_tokens": 0, "stream": None}),
    "forced": (
        ANTHROPIC,
        claude(FIRST, tools=[TOOL], tool_choice={"type": "any"}),
        {"max_tokens": 1, "tool_choice": {"type": "any"}},
    ),
    "chat": (
        CHAT,
        gpt(FIRST, stream=True, store=True, n=3),
        {"max_completion_tokens": 16, "store": False, "n": None, "stream_options": None},
    ),
    "responses": (
        RESPONSES,
        {"model": "gpt-5.6", "input": gpt(FIRST)["messages"], "stream": True},
        {"store": False, "max_output_tokens": 16, "stream": None},
    ),
    "converse": (f"{CONVERSE}-stream", CONVERSING, {"inferenceConfig": {"maxTokens": 1}}),
    "gemini": (
        f"{GEMINI}:streamGenerateContent?alt=sse",
        {
            "systemInstruction": {"parts": [{"text": text(4000)}]},
            "contents": [{"role": "user", "parts": [{"text": text(500, "question")}]}],
        },
        {"generationConfig": {"maxOutputTokens": 1}},
    ),
}


@pytest.mark.parametrize("keep", ["messages", "system"])
@pytest.mark.parametrize("case", CHEAPEST)
def test_each_dialect_replays_its_prefix_cheaply(monkeypatch, case, keep):
    insist(monkeypatch, keep=keep)
    world, (url, request, fields) = World(), CHEAPEST[case]
    first = world.call(request, url)
    (ping,) = world.due()
    assert {name: json.loads(ping.body).get(name) for name in fields} == fields
    assert (b"question" in ping.body) == (keep == "messages")
    record = send(ping, world.simulator)
    assert not record.streamed
    assert record.usage.hit_rate > 0.85
    assert len(world.idle(600)) == (2 if first.dialect != "openai-responses" else 0)
    assert world.call(request, url).usage.cache_read >= record.usage.cache_read


def test_a_ping_for_the_tools_sends_nothing_after_them(monkeypatch):
    insist(monkeypatch, keep="tools")
    world = World()
    world.call(claude(FIRST, tools=[TOOL]))
    (ping,) = world.due()
    assert list(markers(ping.body)) == ["tools[0]"]
    assert b"rules" not in ping.body
    assert send(ping, world.simulator).usage.cache_write == 0


def test_messages_that_turn_citations_on_are_kept(monkeypatch):
    insist(monkeypatch, keep="system")
    world = World()
    source = {"type": "text", "media_type": "text/plain", "data": "Facts."}
    world.call(
        claude(user([{"type": "document", "source": source, "citations": {"enabled": True}}]))
    )
    (ping,) = world.due()
    assert b"Facts." in ping.body
    assert list(markers(ping.body)) == ["system[0]"]


JWT = "eyJh." + base64.urlsafe_b64encode(b'{"a":{"chatgpt_account_id":"1"}}').decode() + ".x"
NEVER = {
    "claude login": (ANTHROPIC, claude(), {"authorization": "Bearer sk-ant-oat01-dummy"}),
    "oauth beta": (ANTHROPIC, claude(), {**KEY, "anthropic-beta": "oauth-2025-04-20"}),
    "chatgpt login": (CHAT, gpt(), {"authorization": f"Bearer {JWT}"}),
    "signed": (ANTHROPIC, claude(), {"authorization": "AWS4-HMAC-SHA256 Credential=AKID/x"}),
    "server tool": (ANTHROPIC, claude(tools=[{"type": "web_search_20250305", "name": "s"}]), KEY),
    "mcp": (ANTHROPIC, claude(mcp_servers=[{"type": "url", "name": "m"}]), KEY),
    "search": (CHAT, gpt(web_search_options={}), KEY),
    "budgeted": (ANTHROPIC, claude(thinking={"type": "enabled", "budget_tokens": 9000}), KEY),
    "stored": (RESPONSES, {"model": "gpt-5.6", "input": text(3000), "conversation": "c"}, KEY),
}


@pytest.mark.parametrize("case", NEVER)
def test_what_is_never_pinged(world, case, caplog):
    url, request, headers = NEVER[case]
    prepare(world.engine, request, url, headers).start(200, {})
    assert world.engine.next_ping_at() is None
    assert not caplog.records


def with_tool_in(place, tool):
    if place == "converse":
        request = {"system": [{"text": text(2000)}], "messages": [user([{"text": "Hi"}])]}
        return request | {"additionalModelRequestFields": {"tools": [tool]}}, CONVERSE
    if place == "tool_addition":
        block = {"type": place, "tool": {"type": "tool_definition", "definition": tool}}
        return claude(FIRST, {"role": "system", "content": [block]}), ANTHROPIC
    return {"model": "gpt-5.6", "input": [{"type": place, "tools": [tool]}, FIRST]}, RESPONSES


@pytest.mark.parametrize(("kind", "pinged"), [("web_search", False), ("custom", True)])
@pytest.mark.parametrize(
    "place", ["converse", "tool_addition", "additional_tools", "tool_search_output"]
)
def test_a_server_tool_is_found_outside_the_list_of_tools(world, place, kind, pinged):
    prepare(world.engine, *with_tool_in(place, {"type": kind, "name": "look"})).start(200, {})
    assert (world.engine.next_ping_at() is not None) == pinged


def test_a_refused_or_uncached_call_gets_no_pings(world):
    answer(prepare(world.engine, claude()), status=500)
    usage = {"input_tokens": 2000, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    answer(prepare(world.engine, claude()), {"type": "message", "usage": usage})
    assert world.engine.next_ping_at() is None


def test_a_ping_that_writes_is_the_last(world):
    world.call()
    world.simulator = Simulator(world.clock)
    (ping,) = world.idle()
    assert ping.usage.cache_write > 0


@pytest.mark.parametrize(("status", "left"), [(401, 1), (429, 1), (500, 2)])
def test_an_error_stops_the_stream_or_the_account(world, status, left):
    for topic, key in (("a", "one"), ("b", "one"), ("c", "two")):
        world.call(claude(system=text(2000, topic)), headers={"x-api-key": key})
        world.clock.advance(1)
    answer(*world.due(), status=status)
    assert len({ping.conversation for ping in world.idle()}) == left


def test_an_expired_entry_is_left_alone(world):
    world.call()
    world.clock.advance(300)
    assert (world.engine.due_pings(), world.engine.next_ping_at()) == ([], None)


def test_the_idle_limit(world):
    world = World(keep_alive_idle_seconds=600)
    world.call()
    assert len(world.idle()) == 2


def test_the_daily_cap_holds_across_engines_and_renews(monkeypatch):
    insist(monkeypatch, pings=20)
    counters, cap = MemoryCounters(), Decimal("0.005")
    one = World(counters=counters, keep_alive_daily_usd=cap)
    two = World(one, counters, keep_alive_daily_usd=cap)
    one.call()
    pings = one.idle(7000)
    spent = sum(ping.cost for ping in pings)
    assert spent <= cap < spent + pings[0].cost
    two.call()
    assert two.idle() == []
    two.call()
    assert len(two.idle()) == len(pings)


def test_a_withdrawn_ping_costs_nothing_and_leaves_no_record(world):
    world, events = World(keep_alive_daily_usd=Decimal("0.0015")), []
    world.call()
    world.engine.subscribe(events.append)
    world.due()[0].withdraw()
    assert (events, world.engine.next_ping_at()) == ([], None)
    world.call()
    assert len(world.idle()) == 1


def test_an_unpriced_model_or_a_spent_budget_gets_no_pings(world):
    world.call(claude(model="claude-unheard-of-9"))
    assert world.due() == []
    world = World(budgets={"day_tokens": 100})
    world.call()
    assert world.due() == []


@pytest.mark.parametrize("learned_first", [False, True])
def test_the_stream_follows_the_conversation_to_another_engine(world, learned_first):
    other = World(world)
    slow = prepare(world.engine, claude(FIRST))
    other.call()
    world.engine.learn(other.engine.take_lessons())
    if not learned_first:
        send(slow, world.simulator)
    world.clock.advance(20)
    other.call(claude(FIRST, assistant("Yes."), user("More.")))
    world.engine.learn(other.engine.take_lessons())
    if learned_first:
        send(slow, world.simulator)
    assert world.engine.next_ping_at() is None
    assert len(other.idle()) == 3


def test_a_pings_row_has_its_own_estimates(monkeypatch):
    insist(monkeypatch, keep="system")
    world = World()
    world.call()
    ping = world.idle()[0]
    assert ping.estimated_input == pytest.approx(ping.usage.total_input, rel=0.25)
    assert ping.markers == ("system 5m",)


def test_pings_that_the_balance_cannot_bear_at_once_wait_for_each_others_bills(monkeypatch):
    monkeypatch.setattr(search, "cheapest", insisting_on(1))
    world = World()
    chats = {world.call(claude(user(text(500, f"chat {n}")))).conversation for n in range(40)}
    first = world.due()
    assert 0 < len(first) < len(chats)
    pings = [send(ping, world.simulator) for ping in first] + world.idle()
    assert {ping.conversation for ping in pings if not ping.usage.cache_write} == chats


def test_no_ping_while_the_next_turn_is_in_flight(world):
    world.call()
    world.clock.advance(200)
    turn = prepare(world.engine, claude(FIRST, assistant("Yes."), user("More.")))
    assert world.due() == []
    turn.finish()


def test_kept_bodies_are_bounded(world, monkeypatch):
    monkeypatch.setattr(pinging, "MAX_BYTES", 20_000)
    calls = [world.call(claude(system=text(2000, f"app {n}"))) for n in range(5)]
    assert {ping.conversation for ping in world.idle()} == {c.conversation for c in calls[-2:]}


def test_a_forked_child_drops_its_parents_pings(world):
    world.call()
    world.engine.after_fork()
    assert world.engine.next_ping_at() is None
