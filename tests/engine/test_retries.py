"""Requests that spend a token: they repeat the first try's edits, and are never replayed."""

import json

import pytest

from keepwarm import Engine, KeepwarmError, Settings
from keepwarm.simulator import VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CONVERSE,
    KEY,
    RESPONSES,
    answer,
    assistant,
    claude,
    markers,
    prepare,
    text,
    user,
)
from tests.support.upkeep import insist

TOKENS = [
    {"fallback_credit_token": "token", "model": "claude-opus-4-8"},
    {"fallback_credit_token": {"token": "token"}, "model": "claude-haiku-4-5"},
    {"resumption": {"type": "enabled", "token": "token"}},
]
SO_FAR = assistant([{"type": "text", "text": text(300, "so far")}])
TOOLS = [{"name": name, "description": text(600, name), "input_schema": {}} for name in "ba"]
CLOCKED = f"Current time: 2026-10-01 10:15:00\n\n{text(2000)}"
MARK = {"cache_control": {"type": "ephemeral"}}
WAYS = {
    "markers": ({}, {}, {}),
    "an hour": ({"prompt_cache_ttl": "1h", "provider_diagnostics": True}, {}, {}),
    "hinted": ({}, {}, {"x-keepwarm-stable-prefix": "rules%20and%20more%20words.%20" * 250}),
    "retimed": (
        {"retime_markers": True, "prompt_cache_ttl": "1h"},
        {"system": [{"type": "text", "text": text(2000), **MARK}], **MARK},
        {},
    ),
    "stabilized": ({"stabilize": True}, {"system": CLOCKED, "tools": TOOLS}, {}),
    "stabilized, with a marker on the request": (
        {"stabilize": True},
        {"system": CLOCKED, **MARK},
        {},
    ),
}


def retry_of(request, token, appended):
    return request | token | {"messages": [*request["messages"], *appended]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("token", TOKENS)
@pytest.mark.parametrize("appended", [[], [SO_FAR]])
@pytest.mark.parametrize("worker", ["same", "lessons", "snapshot"])
def test_a_retry_is_the_first_try_and_its_token(way, token, appended, worker):
    settings, fields, hints = WAYS[way]
    engine = Engine(Settings(**settings))
    request = claude(user(text(6000, "a")), assistant("Yes"), user("Go on"), **fields)
    first = prepare(engine, request, headers=KEY | hints)
    answer(first)
    other = engine if worker == "same" else Engine()  # which would decide otherwise
    if worker == "lessons":
        other.learn(engine.take_lessons())
    elif worker == "snapshot":
        other.restore(engine.snapshot())
    retry = prepare(other, retry_of(request, token, appended))
    assert json.loads(first.body) != request
    assert json.loads(retry.body) == retry_of(json.loads(first.body), token, appended)
    retry.start(400, {})
    assert json.loads(retry.fallback().body) == retry_of(request, token, appended)


def test_an_edit_is_repeated_though_it_was_switched_off_since():
    engine, request = Engine(), claude(user(text(500, "first")))
    answer(first := prepare(engine, request))
    for words in "abc":
        (other := prepare(engine, claude(user(words)))).start(400, {})
        answer(other.fallback())
    assert markers(prepare(engine, request).body) != markers(first.body)
    for grown in [SO_FAR], [assistant(SO_FAR["content"] * 2)]:
        retry = prepare(engine, retry_of(request, TOKENS[2], grown))
        assert markers(retry.body) == markers(first.body)
        answer(retry)


def test_a_first_try_that_went_unedited_is_retried_unedited():
    engine, request = Engine(), claude()
    first = prepare(engine, request)
    first.start(400, {})
    answer(first.fallback())
    retry = retry_of(request, TOKENS[0], [SO_FAR])
    assert prepare(engine, retry).body == json.dumps(retry).encode()


def test_the_token_tells_equal_prompts_apart():
    engine, request = Engine(), claude()
    first, token = prepare(engine, request), {"fallback_credit_token": "redeem-me"}
    answer(first, {"stop_reason": "refusal", "stop_details": token})
    answer(prepare(engine, request, headers=KEY | {"x-keepwarm-cache": "0"}))
    assert markers(prepare(engine, retry_of(request, token, [])).body) == markers(first.body)
    assert b"redeem-me" not in engine.snapshot()


def test_edits_are_not_carried_over_to_a_request_of_another_shape():
    engine = Engine()
    answer(prepare(engine, claude(thread={"type": "create"})), {"id": "one"})
    turn = {"thread": {"type": "continue", "previous_message_id": "one"}, "system": []}
    refusal = {"id": "two", "stop_details": {"fallback_credit_token": "token"}}
    answer(prepare(engine, claude(user("More")) | turn), refusal)
    whole = claude(user("Hello"), assistant("Hi"), user("More"), thread={"type": "create"})
    sent = markers(prepare(engine, whole | TOKENS[0] | {"model": whole["model"]}).body)
    assert list(sent) == ["messages[2].content[0]"]


@pytest.mark.parametrize("way", WAYS)
def test_a_machine_that_shares_nothing_edits_what_the_first_try_held(way):
    settings, fields, hints = WAYS[way]
    request = claude(**fields)
    first, retry = (
        json.loads(prepare(Engine(Settings(**settings)), each, headers=KEY | hints).body)
        for each in (request, retry_of(request, TOKENS[2], [SO_FAR]))
    )
    assert retry == retry_of(first, TOKENS[2], [SO_FAR])


ONE_OFF = [*TOKENS, {"thread": {"type": "create"}}, {"compaction": {"type": "summarize"}}]


@pytest.mark.parametrize("fields", ONE_OFF)
def test_a_step_that_happens_once_is_not_pinged_and_is_warmed_without_it(fields, monkeypatch):
    insist(monkeypatch)
    engine, request = Engine(Settings(keep_alive=True)), claude(system=text(6000)) | fields
    answer(prepare(engine, request))
    assert engine.next_ping_at() is None
    warming = engine.prepare_warming(ANTHROPIC, KEY, json.dumps(request).encode())
    assert json.loads(warming.body).keys() == claude().keys()


def test_a_ping_asks_for_no_token_and_no_other_model(monkeypatch):
    insist(monkeypatch)
    engine = Engine(Settings(keep_alive=True), clock := VirtualClock())
    request = claude(resumption={"type": "enabled"}, fallbacks="default", compaction=None)
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 2000, "cache_read_input_tokens": 0}
    answer(prepare(engine, request), {"usage": usage})
    clock.set(engine.next_ping_at())
    (ping,) = engine.due_pings()
    assert json.loads(ping.body).keys() == claude().keys()


def test_fields_that_converse_passes_on_are_not_warmed_with():
    request = {
        "messages": [user([{"text": text(2000)}])],
        "additionalModelRequestFields": {"fallback_credit_token": "token", "top_k": 5},
    }
    warming = Engine().prepare_warming(CONVERSE, KEY, json.dumps(request).encode())
    assert json.loads(warming.body)["additionalModelRequestFields"] == {"top_k": 5}


@pytest.mark.parametrize(
    ("url", "last"),
    [(f"{RESPONSES}/compact", user("Hi")), (RESPONSES, {"type": "compaction_trigger"})],
)
def test_openais_compaction_is_not_warmed(url, last):
    request = {"model": "gpt-5.6", "input": [user(text(2000)), last]}
    with pytest.raises(KeepwarmError):
        Engine().prepare_warming(url, KEY, json.dumps(request).encode())
