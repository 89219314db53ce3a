"""Seeded random conversations: whatever the request, the placement is legal."""

import json
import random
import re

import pytest

from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CONVERSE,
    KEY,
    RESPONSES,
    SONNET,
    assert_same_meaning,
    markers,
    prepare,
    send,
    text,
)

SCHEMA = {"type": "object", "properties": {"a": {"type": "number", "maximum": 1.0}}}
PIXEL = {"type": "base64", "media_type": "image/png", "data": "AAAA"}


def words(rng):
    return text(rng.choice((3, 40, 400, 1500)), f"é{rng.random()}")


def anthropic_turns(rng):
    request = {"model": SONNET, "max_tokens": 9, "messages": []}
    if rng.random() < 0.7:
        request["tools"] = [
            {"name": f"t{n}", "description": words(rng), "input_schema": SCHEMA}
            | ({"defer_loading": True} if n and rng.random() < 0.4 else {})
            for n in range(rng.randint(1, 4))
        ]
    if rng.random() < 0.8:
        blocks = [{"type": "text", "text": words(rng)} for _ in range(rng.randint(1, 3))]
        request["system"] = rng.choice((words(rng), blocks))
    content = words(rng)
    while True:
        request["messages"].append({"role": "user", "content": content})
        yield with_callers_markers(json.loads(json.dumps(request)), rng)
        calls = [f"c{rng.getrandbits(32)}" for _ in range(rng.choice((0, 1, 30)))]
        reply = [{"type": "redacted_thinking", "data": "x"}] * rng.randint(0, 1)
        reply += [{"type": "text", "text": words(rng)}]
        reply += [
            {"type": "tool_use", "id": c, "name": "t0", "input": {"b": 1, "a": 2.0}} for c in calls
        ]
        request["messages"].append({"role": "assistant", "content": reply})
        content = [{"type": "tool_result", "tool_use_id": c, "content": "ok"} for c in calls]
        content += [{"type": "text", "text": f"line {n}"} for n in range(rng.choice((1, 1, 25)))]
        content += [{"type": "image", "source": PIXEL}] * (rng.random() < 0.1)


def with_callers_markers(request, rng):
    blocks = [tool for tool in request.get("tools", []) if "defer_loading" not in tool]
    for holder in (request.get("system"), *(m["content"] for m in request["messages"])):
        if isinstance(holder, list):
            blocks += [block for block in holder if block["type"] != "redacted_thinking"]
    count = min(len(blocks), rng.choice((0, 0, 0, 1, 2, 3, 4)))
    long_ones = rng.randint(0, count)
    for number, at in enumerate(sorted(rng.sample(range(len(blocks)), count))):
        ttl = {"ttl": "1h"} if number < long_ones else {}
        blocks[at]["cache_control"] = {"type": "ephemeral", **ttl}
    if not count and rng.random() < 0.2:
        request["cache_control"] = {"type": "ephemeral"}
    return request


def converse_turns(rng):
    tool = {"toolSpec": {"name": "t", "description": words(rng), "inputSchema": {"json": SCHEMA}}}
    point = [{"cachePoint": {"type": "default"}}]
    request = {
        "system": [{"text": words(rng)}, *point * rng.randint(0, 1)],
        "toolConfig": {"tools": [tool, *point * rng.randint(0, 1)]},
        "messages": [],
    }
    sheet = {"document": {"format": "csv", "name": "d", "source": {"bytes": "AAAA"}}}
    thought = {"reasoningContent": {"redactedContent": "AAAA"}}
    while True:
        content = [{"text": f"{n} {words(rng)}"} for n in range(rng.choice((1, 1, 25)))]
        request["messages"].append(
            {"role": "user", "content": content + [sheet] * rng.randint(0, 1)}
        )
        yield request
        request["messages"].append({"role": "assistant", "content": [thought, {"text": "So."}]})


def responses_turns(rng):
    request = {"model": "gpt-5.6", "input": [{"role": "developer", "content": words(rng)}]}
    if rng.random() < 0.5:
        request["instructions"] = words(rng)
    request["tools"] = [{"type": "function", "name": "t", "description": words(rng)}]
    while True:
        request["input"].append({"role": "user", "content": words(rng)})
        yield request
        call = f"c{rng.getrandbits(32)}"
        request["input"] += [
            {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
            {"type": "function_call", "call_id": call, "name": "t", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call, "output": words(rng)},
        ]


DIALECTS = {ANTHROPIC: anthropic_turns, CONVERSE: converse_turns, RESPONSES: responses_turns}


@pytest.mark.parametrize("ttl", ["auto", "5m", "1h"])
@pytest.mark.parametrize("url", DIALECTS, ids=["anthropic", "converse", "responses"])
def test_placement_is_always_legal(url, ttl):
    rng, clock, added = random.Random(ttl), VirtualClock(), 0
    engine, simulator = Engine(Settings(prompt_cache_ttl=ttl), clock), Simulator(clock)
    for _ in range(40):
        turns = DIALECTS[url](rng)
        for _ in range(rng.randint(1, 5)):
            clock.advance(rng.choice((5, 5, 30, 600, 5000)))
            request = next(turns)
            call = prepare(engine, request, url)
            theirs, sent = markers(json.dumps(request).encode()), markers(call.body)
            assert_same_meaning(json.loads(call.body), request)
            assert len(sent) <= 4
            lifetimes = [each == "1h" for each in sent.values()]
            assert lifetimes == sorted(lifetimes, reverse=True)
            if not theirs and ttl != "auto" and url != RESPONSES:
                assert set(sent.values()) <= {"1h" if ttl == "1h" else None}
            assert engine.prepare(url, KEY, call.body).body == call.body
            record = send(call, simulator)  # which refuses a marker where the provider does
            if record.usage.total_input < 400 and not re.search(
                b"image|thinking|Content", call.body
            ):
                # Too far under the minimum for any doubt.
                assert sent == theirs
            added += len(sent) - len(theirs)
    assert added > 25


@pytest.mark.parametrize("url", [ANTHROPIC, CONVERSE], ids=["anthropic", "converse"])
def test_each_turn_reads_what_the_last_one_wrote_however_many_blocks_it_adds(url):
    rng, clock, checked = random.Random(3), VirtualClock(), 0
    engine, simulator = Engine(Settings(prompt_cache_ttl="5m"), clock), Simulator(clock)
    for _ in range(80):
        turns, held = DIALECTS[url](rng), 0
        for _ in range(5):
            clock.advance(10)
            request = next(turns)
            call = prepare(engine, request, url)
            usage = send(call, simulator).usage
            if b"image/png" in call.body:  # the first image loses the messages' cache
                break
            if len(markers(request)) <= 2 and "1h" not in markers(request).values():
                assert usage.cache_read >= held
                checked += held > 0
                held = usage.cache_read + usage.cache_write
            else:
                held = 0
    assert checked > 40
