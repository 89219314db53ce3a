"""Gateways and compatible hosts: what each is sent, and how its replies are counted."""

import json
from decimal import Decimal

import pytest

from keepwarm import Engine, Settings, Usage
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    KEY,
    SONNET,
    answer,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    simulate,
    sse,
    text,
    user,
)

VERCEL = "https://ai-gateway.vercel.sh/v1"
CLOUDFLARE = "https://gateway.ai.cloudflare.com/v1/account/gateway"
OFFICE = "https://llm.example.com/v1"
SESSION_HEADERS = {"vercel": "x-session-id", "litellm": "x-litellm-session-id"}
SESSION_HEADERS["bifrost"] = "x-bf-session-id"


def declared(profile):
    office = {"base_url": OFFICE, "profile": profile, "prompt_cache": "auto"}
    return Engine(Settings(providers={"office": office}))


@pytest.mark.parametrize(
    ("profile", "url"),
    [
        ("vercel", VERCEL),
        ("cloudflare", f"{CLOUDFLARE}/compat"),
        ("databricks", "https://acme.cloud.databricks.com/serving-endpoints"),
        ("portkey", "https://api.portkey.ai/v1"),
        *((name, OFFICE) for name in ("litellm", "bifrost", "openai-compatible")),
    ],
)
def test_claude_on_chat_is_read_from_the_second_turn(profile, url):
    engine, simulator, turns = declared(profile), Simulator(), []
    for question in "ab":
        turns.append(user(text(500, question)))
        request = gpt(*turns, model=f"anthropic/{SONNET}")
        record = simulate(engine, simulator, request, f"{url}/chat/completions")
        turns.append(assistant("Yes."))
    assert (record.profile, record.miss) == (profile, None)
    assert record.usage.cache_read > 0.99 * simulator.bills[0].total_input
    assert record.cost < record.baseline_cost


def test_an_undeclared_gateway_is_sent_the_callers_bytes():
    request = gpt(model=SONNET)
    assert json.loads(prepare(Engine(), request, f"{OFFICE}/chat/completions").body) == request


def test_vercel_gets_its_marker_on_the_message():
    body = prepare(Engine(), gpt(model=SONNET), f"{VERCEL}/chat/completions").body
    assert list(markers(body)) == ["messages[0]", "messages[1]"]


def test_a_path_that_a_gateway_passes_on_keeps_its_own_providers_rules():
    url = f"{CLOUDFLARE}/aws-bedrock/bedrock-runtime/us-east-1/model/amazon.nova-pro-v1:0/converse"
    assert answer(prepare(Engine(), {"messages": []}, url)).profile == "bedrock"


@pytest.mark.parametrize(("profile", "header"), SESSION_HEADERS.items())
def test_a_conversation_is_pinned_unless_the_caller_has_named_its_session(profile, header):
    def pin(*turns, headers=KEY, **more):
        request = gpt(*turns, model=SONNET, **more)
        return prepare(engine, request, f"{OFFICE}/chat/completions", headers).headers.get(header)

    engine = declared(profile)
    assert pin(user("a")) == pin(user("a"), assistant("b"), user("c")) != pin(user("z"))
    assert pin(headers=KEY | {header: "mine"}) == "mine"
    assert pin(headers=KEY | {"X-Claude-Code-Session-Id": "mine"}) is None
    assert pin(metadata={"session_id": "mine"}) is None


def chat_usage(counted, read, total=None, **more):
    usage = {"prompt_tokens": counted, "completion_tokens": 5, "cache_read_input_tokens": read}
    return usage | {"total_tokens": (total or counted) + 5} | more


@pytest.mark.parametrize(
    ("url", "length", "usage", "expected", "is_inferred"),
    [
        (OFFICE, 9000, chat_usage(9000, 8000), 9000, False),
        (OFFICE, 9000, chat_usage(8000, 1000, 9000), 9000, False),  # as Portkey counts
        (OFFICE, 9000, chat_usage(5000, 4000), 9000, True),  # by the prompt's length
        (OFFICE, 10, chat_usage(3, 8997), 9000, True),  # far more cached tokens than input
        (OFFICE, 10, chat_usage(9000, 9010), 9000, False),
        ("https://api.openai.com/v1", 9000, chat_usage(5000, 4000), 5000, False),
    ],
)
def test_chats_input_count_is_settled(url, length, usage, expected, is_inferred):
    call = prepare(Engine(), gpt(system=text(length)), f"{url}/chat/completions")
    record = answer(call, {"usage": usage})
    assert (record.usage.total_input, record.usage.output) == (expected, 5)
    assert ("input_inferred" in record.flags) == is_inferred


def test_hidden_reasoning_as_long_as_the_read_is_still_output():
    usage = chat_usage(1000, 128, 1128, completion_tokens_details={"reasoning_tokens": 128})
    record = answer(prepare(Engine(), gpt(), CHAT), {"usage": usage})
    assert record.usage == Usage(uncached=872, cache_read=128, output=133)


@pytest.mark.parametrize("length", [9000, 17_000])
def test_messages_input_count_is_settled_but_not_at_anthropic(length):
    request, url = claude(system=text(length)), f"{OFFICE}/messages"
    reply = {"usage": {"input_tokens": 9000, "cache_read_input_tokens": 8000}}
    assert answer(prepare(Engine(), request, url), reply).usage.total_input == length
    assert answer(prepare(Engine(), request, ANTHROPIC), reply).usage.total_input == 17_000


def test_bifrosts_names_for_cached_tokens_are_read():
    split = {"cached_write_tokens_5m": 30, "cached_write_tokens_1h": 10}
    details = {"cached_read_tokens": 1950, "cached_write_tokens": 40}
    details["cached_write_token_details"] = split
    reply = {"usage": {"prompt_tokens": 2000, "prompt_tokens_details": details}}
    call = prepare(declared("bifrost"), gpt(model=SONNET), f"{OFFICE}/chat/completions")
    expected = Usage(uncached=10, cache_read=1950, cache_write_by_ttl={"5m": 30, "1h": 10})
    assert answer(call, reply).usage == expected


@pytest.mark.parametrize("mode", ["auto", "shadow"])
def test_usage_is_found_in_a_streams_last_choice(mode):
    last = {"delta": {}, "finish_reason": "stop", "usage": chat_usage(2000, 1024)}
    stream = sse({"choices": [{"delta": {"content": "Yes."}}]}, {"choices": [last]}, "[DONE]")
    url = "https://api.moonshot.ai/v1/chat/completions"
    call = prepare(Engine(Settings(prompt_cache=mode)), gpt(model="kimi-k3", stream=True), url)
    call.start(200, {})
    assert call.feed(stream) == stream
    assert call.finish().usage == Usage(uncached=976, cache_read=1024, output=5)


@pytest.mark.parametrize(
    "hit",
    [
        {"CF-AIG-Cache-Status": "HIT"},
        {"x-portkey-cache-status": "SEMANTIC HIT"},
        {"x-bifrost-cache-hit": "true"},
        {"x-litellm-cache-key": "a1b2", "x-litellm-response-cost": "0.01"},
    ],
)
def test_a_replayed_reply_is_free_and_renews_no_entry(hit):
    clock = VirtualClock()
    engine = Engine(Settings(prompt_cache_ttl="5m", budgets={"day_usd": Decimal(1)}), clock)
    usage = {"input_tokens": 3, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 2000}
    reply = {"type": "message", "usage": usage}
    first = answer(prepare(engine, claude()), reply, headers={"cf-aig-cache-status": "MISS"})
    clock.advance(200)
    again = answer(prepare(engine, claude()), reply, headers=hit)
    assert first.cost > again.cost == again.uncached_cost == again.budgeted.picodollars == 0
    assert (again.usage, again.raw_usage, again.miss) == (Usage(), usage, None)
    assert "replayed" in again.flags
    clock.advance(200)
    later = claude(user("Hello"), assistant("Yes."), user("More"))
    assert answer(prepare(engine, later), reply).miss.cause == "expired"
