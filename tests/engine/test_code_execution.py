"""A call made by code execution, and its result, take no marker."""

import json

import pytest

from keepwarm import Engine
from keepwarm.simulator import Simulator
from tests.support.calls import (
    ANTHROPIC,
    CONVERSE,
    KEY,
    RESPONSES,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    simulate,
    text,
    user,
)

BY_CODE = {"type": "code_execution_20260120", "tool_id": "run"}
DIRECT = {"type": "direct"}
GATEWAY = "https://openrouter.ai/api/v1/chat/completions"


def use(name, caller):
    return {"type": "tool_use", "id": name, "name": "stock", "input": {}, "caller": caller}


def result(name):
    return {"type": "tool_result", "tool_use_id": name, "content": text(300)}


def messages(caller):
    return claude(user("Count"), assistant([use("a", caller)]), user([result("a")]))


def chat(caller):
    call = {"id": "a", "type": "function", "function": {"name": "stock"}, "caller": caller}
    return gpt(
        user("Count"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": text(300)},
        model="anthropic/claude-sonnet-4.6",
    )


def converse(caller):
    call = {"toolUse": {"toolUseId": "a", "name": "stock", "input": {}, "caller": caller}}
    answer = {"toolResult": {"toolUseId": "a", "content": [{"text": text(300)}]}}
    return {"messages": [user([{"text": text(2000)}]), assistant([call]), user([answer])]}


@pytest.mark.parametrize(
    ("url", "build"), [(ANTHROPIC, messages), (GATEWAY, chat), (CONVERSE, converse)]
)
@pytest.mark.parametrize("caller", [BY_CODE, DIRECT, None])
def test_only_the_models_own_calls_are_marked(url, build, caller):
    sent = json.loads(prepare(Engine(), build(caller), url).body)
    assert bool(markers(sent["messages"][-2:])) is (caller is not BY_CODE)
    assert markers(sent)


@pytest.mark.parametrize("caller", [{"type": "program", "caller_id": "run"}, DIRECT])
def test_a_programs_output_gets_no_breakpoint(caller):
    call = {"type": "function_call", "call_id": "a", "name": "stock", "caller": caller}
    output = {"type": "function_call_output", "call_id": "a", "output": text(3000)}
    request = {"model": "gpt-5.6", "input": [user("Count"), call, output, user("And?")]}
    blocks = prepare(Engine(), request, RESPONSES, KEY).planned.layout.blocks
    assert blocks[2].markable is (caller is DIRECT)


def test_the_call_may_lie_in_history_that_is_not_decoded_again():
    engine, simulator = Engine(), Simulator()
    history = [user(text(6000)), assistant([use("early", BY_CODE), use("late", BY_CODE)])]
    history.append(user([result("early")]))
    for turn in range(6):
        simulate(engine, simulator, claude(*history))
        history += assistant([use(f"t{turn}", DIRECT)]), user([result(f"t{turn}")])
    history += assistant("Waiting."), user([result("late")])
    record = simulate(engine, simulator, claude(*history))
    assert record.usage.hit_rate > 0.9


def test_the_simulator_refuses_such_a_marker():
    request = messages(BY_CODE)
    request["messages"][-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    assert Simulator().respond(ANTHROPIC, KEY, json.dumps(request).encode()).status == 400
