"""With the planner's own pings: they save money where they can, and cost next to none elsewhere."""

import random
from functools import partial

import pytest

from keepwarm import hints
from keepwarm.simulator import Simulator
from tests.engine.test_keep_alive import FIRST, World
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    assistant,
    claude,
    gpt,
    send,
    text,
    user,
)
from tests.support.upkeep import insist


def job(gap):
    return [(n * gap, claude(user(text(200, f"run {n}")))) for n in range(50)]


def tenants():
    rng = random.Random(1)
    prompts = [text(2000, f"tenant {n}") for n in range(20)]
    return [
        (rng.uniform(0, 7200), claude(user(f"Question {n}"), system=rng.choice(prompts)))
        for n in range(150)
    ]


def passages():
    rng, calls = random.Random(1), []
    for chat in range(20):
        at, history = chat * 120, []
        for turn in range(5):
            asked = f"Question {chat}.{turn}"
            blocks = [{"type": "text", "text": each} for each in (text(2000, asked), asked)]
            calls.append((at, claude(*history, user(blocks))))
            history += [user(asked), assistant(text(250, f"answer to {asked}"))]
            at += rng.uniform(60, 600)
    return calls


def side_calls():
    """Chats with pauses of about seven minutes, and a call for a title after each reply."""
    rng, calls = random.Random(1), []
    for chat in range(10):
        at, history = chat * 600, []
        for turn in range(rng.randint(4, 14)):
            history.append(user(text(300, f"question {chat}.{turn}")))
            calls.append((at, claude(*history)))
            history.append(assistant(text(300, f"answer {chat}.{turn}")))
            calls.append((at + 3, claude(*history, user("Give this a title."))))
            at += rng.uniform(320, 540)
    return calls


def cost(calls, keep_alive):
    world, total = World(keep_alive=keep_alive), 0
    began = world.clock()
    for at, request in sorted(calls, key=lambda call: call[0]):
        total += sum(ping.cost for ping in world.idle(began + at - world.clock()))
        total += world.call(request).cost
    return float(total + sum(ping.cost for ping in world.idle()))


@pytest.mark.parametrize(
    ("calls", "most"),
    [
        (lambda: job(420), 1.02),
        (lambda: job(1200), 1.02),
        (lambda: job(10_800), 1.02),
        (lambda: job(4200), 0.6),  # just past the longest lifetime
        (tenants, 1.2),  # it pings until it has learned that an hour is cheaper
        (passages, 1.02),
        (side_calls, 1.02),
    ],
)
def test_keep_alive_is_never_much_dearer(calls, most):
    assert cost(calls(), True) <= cost(calls(), False) * most


def chat_with_pauses(workers, turns, *, pings_miss):
    """Each turn goes to the next worker. Returns the records of all calls and pings."""
    records = []
    for turn in turns:
        if turn % 5 == 0:
            messages = [user(text(1500, f"chat {turn}"))]
        world = workers[turn % len(workers)]
        records.append(world.call(claude(*messages)))
        messages += [assistant("Done."), user(f"Step {turn}.")]
        end = world.clock() + 420
        while (world.engine.next_ping_at() or end) < end:
            provider = Simulator(world.clock) if pings_miss else world.simulator
            records += [send(ping, provider) for ping in world.due()]
        world.clock.set(end)
        lessons = world.engine.take_lessons()
        for other in set(workers) - {world}:
            other.engine.learn(lessons)
    return records


def pings_among(records):
    return [record for record in records if record.kind == "ping"]


@pytest.mark.parametrize("sound_turns", [0, 20])
def test_pings_that_only_write_are_given_up_by_all_workers(sound_turns):
    first = World(prompt_cache_ttl="5m")
    workers = [first, World(first, prompt_cache_ttl="5m")]
    sound = chat_with_pauses(workers, range(sound_turns), pings_miss=False)
    assert len(pings_among(sound)) >= sound_turns / 2
    broken = chat_with_pauses(workers, range(20, 60), pings_miss=True)
    assert pings_among(broken)
    assert len(pings_among(broken[-20:])) <= 1
    calls = [record for record in sound + broken if record.kind == "call"]
    uncached = [float(record.uncached_cost) for record in calls]
    paid = float(sum(record.cost for record in sound + broken))
    assert paid <= 1.02 * sum(uncached) + 10 * max(uncached)


def test_a_debt_outlives_a_restart():
    world = World(prompt_cache_ttl="5m")
    assert pings_among(chat_with_pauses([world], range(20), pings_miss=True))
    later = World(world, prompt_cache_ttl="5m")
    later.engine.restore(world.engine.snapshot())
    assert not pings_among(chat_with_pauses([later], range(20, 30), pings_miss=True))


REPLY, TITLE = assistant("Yes."), user("Give this a title.")
HISTORY = [FIRST, REPLY, user(text(800, "second"))]


def test_a_side_call_that_opts_out_of_caching_leaves_the_pings_alone(monkeypatch):
    insist(monkeypatch)
    world = World()
    world.call(claude(*HISTORY))
    world.clock.advance(3)
    with hints(cache=False):
        world.call(claude(*HISTORY, REPLY, TITLE))
    assert [ping.usage.cache_write for ping in world.idle()] == [0, 0, 0]


def test_a_conversation_that_goes_on_under_another_prompt_ends_the_old_pings(monkeypatch):
    insist(monkeypatch)
    world, messages = World(), [FIRST]
    for prompt in ("sales", "support", "support"):
        world.call(claude(*messages, system=text(2000, prompt)))
        messages += [REPLY, user("More.")]
        world.clock.advance(1)
    assert len(world.idle()) == 3


@pytest.mark.parametrize(
    ("url", "request_of", "lifetime", "pause"),
    [(ANTHROPIC, claude, "5m", 500), (CHAT, partial(gpt, model="gpt-5.6"), "30m", 2200)],
)
def test_pings_after_a_side_call_renew_the_history_that_it_read(url, request_of, lifetime, pause):
    world, messages, rates = World(prompt_cache_ttl=lifetime), [FIRST], []
    for turn in range(25):
        rates.append(world.call(request_of(*messages), url).usage.hit_rate)
        messages.append(assistant(f"Answer {turn}."))
        world.clock.advance(3)
        world.call(request_of(*messages, TITLE), url)
        messages.append(user(text(300, f"turn {turn}")))
        world.idle(pause)
    assert min(rates[-10:]) > 0.9
