"""The planner on traffic that is unlike the benchmark's, billed by the simulator."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import msgpack

from keepwarm import Engine, KeepwarmError, Settings
from keepwarm.engine import memory
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    CONVERSE,
    RESPONSES,
    answer,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    send,
    text,
    user,
)

MARK = {"type": "ephemeral"}
TAIL = "messages[0].content[0]"


class World:
    def __init__(self, **settings):
        self.clock = VirtualClock()
        self.simulator = Simulator(self.clock, bytes_per_token=4)
        self.settings = Settings(**settings)
        self.engine = Engine(self.settings, self.clock)

    def call(self, request, after=10, url=ANTHROPIC):
        self.clock.advance(after)
        call = prepare(self.engine, request, url)
        self.markers, self.body = markers(call.body), json.loads(call.body)
        return send(call, self.simulator).usage

    def chat(self, name, turns, after=10, **more):
        messages, usages = [], []
        for turn in range(turns):
            messages.append(user(text(300, f"{name} asks {turn}")))
            usages.append(self.call(claude(*messages, **more), after))
            messages.append(assistant(text(100, f"reply {turn}")))
        return usages

    def one_shots(self, count, after=10, name="question", **more):
        for number in range(count):
            usage = self.call(claude(user(text(500, f"{name} {number}")), **more), after)
        return usage


def blocks(*texts):
    return [{"type": "text", "text": each} for each in texts]


def test_text_that_is_never_sent_again_is_left_unmarked():
    world = World()
    usage = world.one_shots(12)
    assert world.markers == {"system[0]": None}
    assert (usage.cache_write, usage.cache_read) == (0, 2000)


def test_a_new_document_is_marked_on_first_sight():
    world = World()
    for document in range(4):
        for question in range(4):
            content = blocks(text(3000, f"report {document}"), text(200, f"ask {question}"))
            usage = world.call(claude(user(content), system="Answer briefly."))
            if (document, question) == (3, 0):
                assert list(world.markers) == [TAIL]
            if document == 3 and question:
                assert usage.cache_read >= 3000


def test_each_layer_is_marked_where_requests_part():
    world, rng = World(), random.Random(1)
    for number in range(60):
        layers = text(1500), text(1500, f"project {rng.randrange(3)}"), text(400, f"now {number}")
        usage = world.call(claude(user("Go"), system=blocks(*layers)))
    assert list(world.markers) == ["system[0]", "system[1]"]
    assert (usage.cache_write, usage.cache_read) == (0, 3000)


def test_it_recovers_when_one_shots_become_chats_and_back():
    world = World()
    world.one_shots(300)
    world.chat("first", 6)
    assert world.chat("second", 6)[-1].uncached == 0
    for number in range(40):
        world.chat(f"chat {number}", 2)
    assert world.one_shots(40, name="late").cache_write == 0


def test_applications_behind_one_key_keep_their_own_statistics():
    world = World()
    world.one_shots(50, system=text(2000, "classify"))
    world.one_shots(12, after=86_400, system=text(2000, "nightly"))
    for name in "123":  # at first it borrows from the other two
        world.chat(name, 2, system=text(2000, "converse"))
    first, second = world.chat("b", 2, system=text(2000, "converse"))
    assert first.uncached == 0
    assert second.cache_read == first.total_input


def test_a_sub_agent_with_the_same_tools_soon_goes_its_own_way():
    world, tools = World(), [{"name": "run", "description": text(1500), "input_schema": {}}]
    world.one_shots(200, tools=tools, system=text(500, "summarise"))
    for number in range(4):
        usages = world.chat(f"chat {number}", 4, tools=tools, system=text(500, "converse"))
    assert [usage.uncached for usage in usages] == [0, 0, 0, 0]


def test_many_chats_waiting_for_their_second_turn_are_not_taken_for_one_shots():
    world = World()
    for number in range(50):
        assert world.call(claude(user(text(300, f"chat {number}"))), after=0.02).uncached == 0


@pytest.mark.parametrize(("gap", "lifetime"), [(60, None), (1500, "1h")])
def test_the_lifetime_follows_the_gaps(gap, lifetime):
    world = World()
    assert world.one_shots(25, gap).cache_read == 2000
    assert world.markers == {"system[0]": lifetime}


def test_nothing_is_written_for_calls_a_day_apart():
    world = World()
    assert world.one_shots(10, 86_400).cache_write == 0


def test_lifetimes_are_mixed_where_that_pays():
    world = World()
    for number in range(25):
        world.clock.advance(1800)
        first, *_ = world.chat(f"chat {number}", 3)
    assert first.cache_read == 2000
    assert world.markers["system[0]"] == "1h"
    assert world.markers["messages[4].content[0]"] is None


def test_the_cache_hint_overrules_what_was_learned():
    world = World()
    world.one_shots(12)
    call = prepare(world.engine, claude(user(text(500))), headers={"x-keepwarm-cache": "1"})
    assert TAIL in markers(call.body)


@pytest.mark.parametrize(("retime", "read"), [(False, 0), (True, 2000)])
def test_a_callers_marker_is_retimed_only_on_request(retime, read):
    world, system = World(retime_markers=retime), [blocks(text(2000))[0] | {"cache_control": MARK}]
    assert world.one_shots(15, 1500, system=system).cache_read == read


def test_a_cache_point_is_retimed_to_the_lifetime_that_was_set():
    engine = Engine(Settings(retime_markers=True, prompt_cache_ttl="1h"))
    system = [{"text": text(2000)}, {"cachePoint": {"type": "default"}}]
    call = prepare(engine, {"system": system, "messages": [user([{"text": "Hi"}])]}, CONVERSE)
    assert json.loads(call.body)["system"][1] == {"cachePoint": {"type": "default", "ttl": "1h"}}


def test_a_lifetime_that_is_billed_shorter_is_not_counted_on():
    world = World()
    world.one_shots(15, 1500)
    world.clock.advance(4000)
    call = prepare(world.engine, claude())
    assert markers(call.body) == {"system[0]": "1h"}
    written = {
        "cache_creation_input_tokens": 2000,
        "cache_creation": {"ephemeral_5m_input_tokens": 2000},
    }
    answer(call, {"usage": {"input_tokens": 2, **written}})
    assert "1h" not in markers(prepare(world.engine, claude()).body).values()


def test_openai_explicit_mode_stops_paying_for_unread_tails():
    world = World()
    for number in range(12):
        usage = world.call(gpt(user(text(500, f"ask {number}")), model="gpt-5.6"), url=CHAT)
    assert world.body["prompt_cache_options"] == {"mode": "explicit"}
    assert (usage.cache_write, usage.cache_read) == (0, 2000)


def test_prompts_continued_by_id_count_as_coming_back():
    clock = VirtualClock()
    engine = Engine(clock=clock)
    for number in range(20):
        first = {"model": "gpt-5.6", "input": [user(text(3000, f"task {number}"))]}
        call = prepare(engine, first, RESPONSES)
        assert "prompt_cache_options" not in json.loads(call.body)
        answer(call, {"id": f"resp_{number}"})
        clock.advance(30)
        more = {"model": "gpt-5.6", "previous_response_id": f"resp_{number}", "input": "Go on"}
        answer(prepare(engine, more, RESPONSES), {"id": f"resp_{number}b"})
        clock.advance(30)


def test_qwen_is_marked_once_that_beats_its_free_cache():
    url = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions"
    world, seen = World(), []
    for number in range(40):
        world.call(gpt(user(f"Ask {number}"), model="qwen3-max"), url=url)
        seen.append(bool(world.markers))
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (False, True)


def test_engines_that_exchange_lessons_decide_as_one():
    alone, shared = World(), World()
    engines = [Engine(clock=shared.clock) for _ in range(3)]
    for number in range(30):
        shared.engine = engines[number % 3]
        for world in alone, shared:
            world.one_shots(1, 1500, name=str(number))
        assert shared.markers == alone.markers
        lessons = shared.engine.take_lessons()
        for other in set(engines) - {shared.engine}:
            other.learn([b"junk", *lessons])


def test_a_snapshot_carries_it_all():
    world = World()
    world.one_shots(15, 1500)
    snapshot = world.engine.snapshot()
    assert b"rules" not in snapshot
    world.engine = Engine(clock=world.clock)
    with pytest.raises(KeepwarmError, match="damaged"):
        world.engine.restore(snapshot[:-9])
    world.engine.restore(snapshot)
    assert world.one_shots(1, 1500, name="next").cache_read == 2000


def mixed_traffic(rng):
    """Chats of random length, pace and tidiness, over a few system prompts."""
    pace, length = rng.choice([5, 60, 400, 2000, 20_000]), rng.choice([1, 2, 4, 12])
    rewrites, systems = rng.choice([0, 0.2, 0.9]), rng.choice([1, 3, 1000])
    now, calls = 0.0, []
    while len(calls) < 120:
        now = at = now + rng.expovariate(1 / pace)
        system, messages = text(1500, f"rules {rng.randrange(systems)}"), []
        for _ in range(1 + int(rng.expovariate(1 / length)) if length > 1 else 1):
            if messages and rng.random() < rewrites:
                messages[rng.randrange(0, len(messages), 2)] = user(text(99, f"new {rng.random()}"))
            messages.append(user(text(rng.randrange(20, 900), f"ask {rng.random()}")))
            calls.append((at, claude(*messages, system=system)))
            messages.append(assistant(text(80)))
            at += rng.expovariate(1 / pace)
    return sorted(calls, key=lambda call: call[0])


def fixed_share(calls, ttl):
    clock, mark = VirtualClock(), MARK | {"ttl": ttl}
    simulator, start = Simulator(clock, bytes_per_token=4), clock()
    for at, request in calls:
        clock.set(start + at)
        system = [blocks(request["system"])[0] | {"cache_control": mark}]
        body = json.dumps(request | {"system": system, "cache_control": mark}).encode()
        simulator.respond(ANTHROPIC, {"x-api-key": "dummy"}, body)
    return simulator.total().share


@pytest.mark.parametrize("seed", range(10))
def test_it_stays_near_the_best_fixed_policy_in_hindsight(seed):
    calls, world = mixed_traffic(random.Random(seed)), World()
    start = world.clock()
    for at, request in calls:
        world.call(request, start + at - world.clock())
    best = min(1.0, fixed_share(calls, "5m"), fixed_share(calls, "1h"))
    assert world.simulator.total().share <= best + 0.1


@pytest.mark.parametrize("moment", [0, 40, 400])
def test_calls_made_while_a_snapshot_is_written_are_learned_once(monkeypatch, moment):
    world, written, encode = World(), iter(range(10**6)), memory._encode_into
    world.chat("first", 3)
    world.one_shots(30)

    def encode_and_call(*arguments):
        encode(*arguments)
        if next(written) == moment:
            # Another thread would wait for ever, if the lock were held.
            with ThreadPoolExecutor() as threads:
                threads.submit(world.chat, "first", 5, after=200).result()

    monkeypatch.setattr(memory, "_encode_into", encode_and_call)
    other = Engine(world.settings, world.clock)
    other.restore(world.engine.snapshot())
    assert world.clock() >= VirtualClock()() + 1000
    other.learn(world.engine.take_lessons())
    monkeypatch.undo()
    ours, theirs = (msgpack.decode(each.snapshot()[1:]) for each in (world.engine, other))
    assert ours == theirs
