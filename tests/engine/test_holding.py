"""`hold_parallel` and warming in the pure engine."""

import json
from functools import partial

import pytest

from keepwarm import Engine, KeepwarmError, Settings
from keepwarm.simulator import Simulator
from keepwarm.simulator.clock import VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    KEY,
    RESPONSES,
    answer,
    claude,
    gpt,
    prepare,
    send,
    simulate,
    text,
    user,
)

QWEN = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions"


@pytest.fixture
def engine():
    return Engine(Settings(hold_parallel=True), VirtualClock())


def asking(engine, count):
    return [prepare(engine, claude(user(f"Question {n}"))) for n in range(count)]


def test_followers_wait_for_the_reply_to_begin_and_leave_one_record_each(engine):
    woken, events = [], []
    engine.subscribe(events.append)
    leader, *followers = calls = asking(engine, 4)
    assert [call.hold(lambda: woken.append(1)) for call in calls] == [None, 30, 30, 30]
    leader.start(200, {})
    assert len(woken) == 3
    for follower in followers:
        call = follower.again()
        assert call.hold(list) is None
        assert answer(call).estimated_read > 1000
        follower.finish()
    assert len(events) == 3


@pytest.mark.parametrize("fail", [lambda call: call.start(529, {}), lambda call: call.finish()])
def test_one_follower_takes_over_within_the_same_deadline(engine, fail):
    woken = []
    leader, *followers = calls = asking(engine, 4)
    for call in calls:
        call.hold(lambda: woken.append(1))
    engine.clock.advance(10)
    fail(leader)
    assert len(woken) == 3
    assert [call.again().hold(list) for call in followers] == [None, 20, 20]


def test_a_leader_that_is_never_heard_of_again_holds_nobody_for_long(engine):
    leader, follower = asking(engine, 2)
    assert (leader.hold(list), follower.hold(list)) == (None, 30)
    engine.clock.advance(30)
    assert follower.again().hold(list) is None


def test_only_a_shared_cold_prefix_is_waited_for(engine):
    (leader,) = asking(engine, 1)
    leader.hold(list)
    assert prepare(engine, claude(system=text(2000, "other"))).hold(list) is None
    assert prepare(engine, claude(), headers={"x-api-key": "other"}).hold(list) is None
    answer(leader)
    assert [call.hold(list) for call in asking(engine, 3)] == [None] * 3
    assert [call.hold(list) for call in asking(Engine(), 2)] == [None] * 2


@pytest.mark.parametrize("asked", [10, 1500], ids=["short questions", "long questions"])
def test_more_calls_than_the_balance_can_bear_at_once_still_write_once(engine, asked):
    simulator, usages, woken = Simulator(engine.clock), [], []
    requests = [claude(user(text(asked, f"question {n}")), system=text(8000)) for n in range(100)]
    calls = [prepare(engine, request) for request in requests]
    while calls:
        going = [call for call in calls if call.hold(partial(woken.append, call)) is None]
        replies = [simulator.respond(call.url, call.headers, call.body) for call in going]
        usages += [answer(c, reply.body).usage for c, reply in zip(going, replies, strict=True)]
        calls, woken[:] = [call.again() for call in woken], []
    assert [usage.cache_read >= 7000 for usage in usages] == [False] + [True] * 99


def test_a_call_that_would_read_nothing_does_not_wait_for_the_balance(engine):
    calls = [prepare(engine, claude(user(text(3000, f"job {n}")), system="Go.")) for n in range(60)]
    assert [call.hold(list) for call in calls] == [None] * 60
    assert "stood_down_risk" in calls[-1].finish().flags


def test_qwen_is_waited_for_to_the_end(engine):
    woken, request = [], gpt(model="qwen-plus")
    leader = prepare(engine, request, QWEN)
    leader.hold(list)
    leader.start(200, {})
    assert prepare(engine, request, QWEN).hold(lambda: woken.append(1)) == 30
    assert not woken
    leader.finish()
    assert woken


def warming(engine, request, url=ANTHROPIC):
    return engine.prepare_warming(url, KEY, json.dumps(request).encode())


def test_warming_writes_even_where_the_traffic_says_not_to(engine):
    simulator = Simulator(engine.clock)
    for n in range(30):
        engine.clock.advance(60)
        last = simulate(engine, simulator, claude(system=text(2000, f"customer {n}")))
    assert last.usage.cache_write == 0
    record = send(warming(engine, claude(stream=True)), simulator)
    assert (record.kind, record.usage.output) == ("warm", 0)
    assert simulate(engine, simulator, claude(user("Else"))).usage.cache_read > 1500


@pytest.mark.parametrize(
    ("url", "request_"),
    [
        (RESPONSES, {"model": "gpt-5", "input": "Hi", "tools": [{"type": "web_search"}]}),
        (RESPONSES, {"model": "gpt-5", "input": "Hi", "previous_response_id": "resp_1"}),
        (ANTHROPIC, ["no request"]),
    ],
)
def test_what_cannot_be_warmed_is_refused(engine, url, request_):
    with pytest.raises(KeepwarmError):
        warming(engine, request_, url)


def test_warming_that_could_write_nothing_is_refused():
    with pytest.raises(KeepwarmError, match="prompt_cache"):
        warming(Engine(Settings(prompt_cache="off")), claude())
