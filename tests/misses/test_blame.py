"""The provider is blamed only when nothing that keepwarm saw has changed."""

import inspect

import botocore.session
import pytest
from anthropic.resources.beta.messages import Messages as BetaMessages
from anthropic.resources.messages import Messages
from google.genai.types import GenerateContentConfig
from openai.resources.chat.completions import Completions
from openai.resources.responses import Responses

from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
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
    prepare,
    simulate,
    sse,
    text,
    user,
)

GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-pro:generateContent"
TURNS = [user(text(3000, "first")), assistant("Yes."), user("Go on.")]
LONGER = [*TURNS, assistant("Well."), user("And then?")]


def claude_reply(uncached=3, read=0, write=3000, **more):
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": write}
    return {"type": "message", "usage": {"input_tokens": uncached, **cache}, **more}


def in_blocks(turns, field, reply):
    roles = {"user": "user", "assistant": reply}
    return [{"role": roles[turn["role"]], field: [{"text": turn["content"]}]} for turn in turns]


# By URL: a request of some turns, and a reply which shows that none of it was read.
COLD = {
    ANTHROPIC: (lambda turns: claude(*turns, system="Be brief."), claude_reply()),
    CHAT: (
        lambda turns: gpt(*turns, system="Be brief."),
        {"usage": {"prompt_tokens": 3000, "prompt_tokens_details": {"cached_tokens": 0}}},
    ),
    RESPONSES: (
        lambda turns: {"model": "gpt-4o", "input": turns},
        {"usage": {"input_tokens": 3000, "input_tokens_details": {"cached_tokens": 0}}},
    ),
    CONVERSE: (
        lambda turns: {"messages": in_blocks(turns, "content", "assistant")},
        {"usage": {"inputTokens": 3, "cacheWriteInputTokens": 3000}},
    ),
    GEMINI: (
        lambda turns: {"contents": in_blocks(turns, "parts", "model")},
        {"usageMetadata": {"promptTokenCount": 3000, "cachedContentTokenCount": 0}},
    ),
}


def second_miss(url=ANTHROPIC, fields=None, headers=None, query=""):
    (request, reply), engine = COLD[url], Engine()
    answer(prepare(engine, request(TURNS[:1]), url), reply)
    later = prepare(engine, request(TURNS) | (fields or {}), url + query, KEY | (headers or {}))
    return answer(later, reply).miss


def fields_of(*methods):
    names = {name for method in methods for name in inspect.signature(method).parameters}
    return {name for name in names if not name.startswith("extra_")} - {"self", "timeout"}


def sdk_fields(url):
    if url == CONVERSE:
        service = botocore.session.Session().get_service_model("bedrock-runtime")
        return set(service.operation_model("Converse").input_shape.members)
    if url == GEMINI:
        return {"contents", *(each.alias for each in GenerateContentConfig.model_fields.values())}
    methods = {CHAT: [Completions.create], RESPONSES: [Responses.create]}
    return fields_of(*methods.get(url, [Messages.create, BetaMessages.create]))


@pytest.mark.parametrize("url", COLD)
def test_no_field_that_an_sdk_knows_can_change_unseen(url):
    assert second_miss(url).cause == "provider"
    changes = [{name: "changed"} for name in sdk_fields(url)]
    if url == GEMINI:  # its SDK sends most of them in this field
        changes += [{"generationConfig": change} for change in changes]
    misses = {str(change): second_miss(url, change) for change in changes}
    assert not [name for name, miss in misses.items() if miss and miss.cause == "provider"]
    # The few others make it another prompt, or one that cannot be read.
    assert sum(map(bool, misses.values())) >= len(changes) - 4


@pytest.mark.parametrize(
    ("change", "cause", "path"),
    [
        ({"fields": {"metadata": {"user_id": "7"}}}, "settings_changed", "metadata"),
        ({"fields": {"never_heard_of": 1}}, "settings_changed", "never_heard_of"),
        ({"fields": {"max_tokens": 99, "user": "7"}}, "settings_changed", "user"),
        ({"fields": {"max_tokens": 99}}, "unexplained", "max_tokens"),
        ({"headers": {"Anthropic-Beta": "new"}}, "settings_changed", "anthropic-beta header"),
        ({"query": "?api-version=2"}, "settings_changed", "URL"),
        (
            {"url": GEMINI, "fields": {"generationConfig": {"topK": 1, "responseSchema": {}}}},
            "settings_changed",
            "generationConfig.responseSchema",
        ),
    ],
)
def test_what_differed_is_named(change, cause, path):
    miss = second_miss(**change)
    assert (miss.cause, miss.path) == (cause, path)


def test_headers_that_differ_on_every_call_are_no_excuse():
    names = "Content-Length", "traceparent", "X-Request-Id", "x-stainless-retry-count", "X-Amz-Date"
    assert second_miss(headers=dict.fromkeys(names, "1")).cause == "provider"


def test_an_option_that_has_changed_without_loss_is_not_blamed_later():
    engine, replies = Engine(), [claude_reply(), claude_reply(read=3000, write=9), claude_reply()]
    for turns, reply in zip((TURNS[:1], TURNS, LONGER), replies, strict=True):
        request = claude(*turns, system="Be brief.", metadata={"turn": len(turns)})
        record = answer(prepare(engine, request), reply)
    assert (record.miss.cause, record.miss.path) == ("unexplained", "metadata")


def test_no_value_of_an_option_is_saved():
    engine = Engine()
    answer(prepare(engine, claude(user="private-1"), headers={"x-user": "private-2"}))
    assert b"private" not in engine.snapshot()


CLEARED = {"context_management": {"applied_edits": [{"cleared_input_tokens": 900}]}}
DROPPED = {"input_transformations": [{"type": "thinking_dropped"}]}


@pytest.mark.parametrize("edits", [CLEARED, DROPPED])
def test_an_edit_by_the_server_is_blamed_only_when_it_is_new(edits):
    engine, request = Engine(), COLD[ANTHROPIC][0]
    answer(prepare(engine, request(TURNS[:1])), claude_reply())
    stream = sse(
        {"type": "message_start", "message": claude_reply()},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, **edits},
    )
    miss = answer(prepare(engine, request(TURNS)), stream).miss
    assert (miss.cause, miss.path) == ("history_changed", *edits)
    again = answer(prepare(engine, request(LONGER)), claude_reply(**edits))
    assert again.miss.cause == "provider"


@pytest.mark.parametrize(
    ("model", "speaks", "cause"),
    [
        ("claude-sonnet-4-5", True, "history_changed"),
        ("claude-sonnet-4-5", False, "provider"),
        ("claude-sonnet-4-6", True, "provider"),
    ],
)
def test_some_models_drop_their_thinking_when_a_person_speaks(model, speaks, cause):
    def step(name):
        thinking = {"type": "thinking", "thinking": "Let me look.", "signature": name}
        call = {"type": "tool_use", "id": name, "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": name, "content": text(900, name)}
        return [assistant([thinking, call]), user([result])]

    engine, loop = Engine(), [user("Read it."), *step("one")]
    answer(prepare(engine, claude(*loop, model=model)), claude_reply())
    later = claude(*loop, *(TURNS[1:] if speaks else step("two")), model=model)
    miss = answer(prepare(engine, later), claude_reply(read=2000, write=1000)).miss
    assert miss.cause == cause


def test_markers_that_never_work_are_named():
    clock = VirtualClock()
    engine, turns, misses = Engine(Settings(), clock), TURNS[:1], []
    for turn in range(30):
        clock.advance(10)
        call = prepare(engine, claude(*turns))
        misses.append(answer(call, claude_reply(5000 + 8 * turn, write=0)).miss)
        turns = [*turns, assistant(f"Step {turn}."), user(f"After {turn}?")]
    assert all(miss.cause == "not_marked" and "strip" in miss.fix for miss in misses[1:])


def retrieved(turn):
    return "".join(f"Fact {n} of search {turn} is this one.\n" for n in range(400))


@pytest.mark.parametrize("where", ["system", "history"])
def test_new_text_is_not_lost(where):
    def request(turn, turns):
        if where == "system":
            return claude(*turns, system=retrieved(turn) + text(2000))
        return claude(user(retrieved(turn)), assistant("Noted."), *turns, system="Be brief.")

    engine, simulator = Engine(), Simulator(bytes_per_token=4)
    simulate(engine, simulator, request(1, TURNS))
    miss = simulate(engine, simulator, request(2, LONGER)).miss
    repeated = 5000 if where == "system" else 3000
    assert miss.cause == f"{where}_changed"
    assert miss.lost_tokens == pytest.approx(repeated, rel=0.02)
