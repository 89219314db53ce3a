"""What is billed besides plain tokens, from a reply's bytes to the record, ledger and budgets."""

import json
from decimal import Decimal

import pytest

from keepwarm import BudgetExceeded, Engine, Settings
from keepwarm.ledger.journal import from_line, to_line
from keepwarm.ledger.rows import to_row
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    RESPONSES,
    SONNET,
    answer,
    claude,
    gpt,
    prepare,
    sse,
    text,
    user,
)

FABLE, OPUS, GPT = "claude-fable-5", "claude-opus-4-8", "gpt-5.4"
AZURE = "https://acme.openai.azure.com/openai/v1/responses"
TEXT = {"type": "text", "text": "Yes."}
NOW = 1_798_700_000  # 2026-12-31
both_ways = pytest.mark.parametrize("streamed", [False, True])


def billed(request, reply, url=ANTHROPIC, headers=None, **settings):
    """The record, once it is known that the ledger prices it alike."""
    engine = Engine(Settings(**settings), clock=lambda: NOW)
    record = answer(prepare(engine, request, url), reply, headers=headers)
    row = to_row(from_line(to_line(record)))
    assert (row["cost"], "floor" in row["flags"]) == (record.cost, record.cost_is_floor)
    return record


def price(record):
    """With a plus for a floor."""
    return record.cost is not None and f"{record.cost.normalize():f}" + "+" * record.cost_is_floor


def tokens(output=0, **more):
    return {"input_tokens": 100_000, "output_tokens": output, "cache_read_input_tokens": 0} | more


def message(usage, content=(TEXT,), *, streamed=False, model=OPUS, first=None, **ending):
    ending = {"stop_reason": "end_turn"} | ending
    if not streamed:
        return {"type": "message", "model": model, "content": content, "usage": usage} | ending
    opening = {"model": first or model, "content": [], "usage": tokens(1)}
    return sse(
        {"type": "message_start", "message": opening},
        *({"type": "content_block_start", "content_block": block} for block in content),
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    )


def seam(category, declined=FABLE, to=OPUS):
    names = {"from": {"model": declined}, "to": {"model": to}}
    return {"type": "fallback", "trigger": {"type": "refusal", "category": category}} | names


def fallback(category, output, *, streamed=False, named=FABLE):
    attempts = [
        tokens(output, type="message", model=named),
        tokens(2000, type="fallback_message", model=OPUS),
    ]
    content = [*[TEXT] * bool(output), seam(category), TEXT]
    return message(tokens(2000, iterations=attempts), content, streamed=streamed, first=FABLE)


def response(*output, streamed=False, model=GPT, **more):
    body = {"model": model, "output": output, "usage": {"input_tokens": 100_000}} | more
    if not streamed:
        return body
    return sse(
        *({"type": "response.output_item.done", "item": item} for item in output),
        {"type": "response.completed", "response": body},
    )


def asking(model=GPT):
    return {"model": model, "input": "Hello"}


@both_ways
@pytest.mark.parametrize("named", [FABLE, None])
@pytest.mark.parametrize(
    ("category", "output", "cost"),
    [("cyber", 1000, "1.6"), ("cyber", 0, "0.55"), (None, 0, "0.55"), ("bio", 0, "1.55")],
)
def test_each_attempt_is_billed_at_its_own_model(streamed, named, category, output, cost):
    record = billed(claude(model=FABLE), fallback(category, output, streamed=streamed, named=named))
    assert (price(record), record.served_model) == (cost, OPUS)
    assert record.usage.total_input == 100_000


def test_the_users_price_for_the_model_that_declined_is_for_its_attempt_alone():
    models = {FABLE: {"prices": {"input": 1, "output": 0}}}
    assert price(billed(claude(model=FABLE), fallback("cyber", 9), models=models)) == "0.65"


@both_ways
def test_a_chain_in_which_every_model_declines(streamed):
    last = "claude-sonnet-5"
    attempts = [
        tokens(0, type="message", model=FABLE),
        tokens(0, type="message", model=OPUS),
        tokens(0, type="fallback_message", model=last),
    ]
    content = [seam("cyber"), seam("bio", OPUS, last)]
    usage = tokens(0, iterations=attempts)
    reply = message(usage, content, streamed=streamed, model=last, stop_reason="refusal")
    assert price(billed(claude(model=FABLE), reply)) == "0.5"


def test_the_serving_models_tool_loop_is_counted_once():
    turns = [tokens(0, type="message"), tokens(2000, type="fallback_message", model=OPUS)]
    usage = tokens(2000, input_tokens=200_000, iterations=turns)
    assert price(billed(claude(model=FABLE), message(usage))) == "1.05"


def test_an_attempt_with_no_usage_or_no_price_makes_a_floor():
    assert price(billed(claude(model=FABLE), message(tokens(), [seam("bio"), TEXT]))) == "0.5+"
    assert price(billed(claude(model=FABLE), fallback("bio", 5, named="claude-new-9"))) == "0.55+"


@both_ways
@pytest.mark.parametrize(
    ("category", "output", "cost"),
    [
        *((free, 0, "0") for free in ("cyber", "cryptanalysis", "general_harms", None)),
        *((paid, 0, "0.5") for paid in ("bio", "frontier_llm", "reasoning_extraction")),
        ("cyber", 400, "0.51"),
    ],
)
def test_a_refusal_before_any_output_is_free_in_most_categories(streamed, category, output, cost):
    ending = {"stop_reason": "refusal", "stop_details": {"category": category}}
    reply = message(tokens(output), [TEXT] * bool(output), streamed=streamed, **ending)
    record = billed(claude(model=OPUS), reply)
    assert (price(record), "unbilled" in record.flags) == (cost, cost == "0")
    assert record.uncached_cost == record.baseline_cost == record.cost


@both_ways
@pytest.mark.parametrize(
    ("more", "cost"),
    [
        ({"inference_geo": "us"}, "0.55"),
        ({"inference_geo": "global"}, "0.5"),
        ({"inference_geo": "not_available"}, "0.5"),
        ({"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 2}}, "0.53"),
        ({"inference_geo": "us", "speed": "fast"}, "1.1"),
        ({"service_tier": "batch", "server_tool_use": {"web_search_requests": 1}}, "0.26"),
        ({"inference_geo": "us", "server_tool_use": {"web_search_requests": 1}}, "0.56"),
    ],
)
def test_claudes_regions_tiers_and_searches(streamed, more, cost):
    assert price(billed(claude(model=OPUS), message(tokens(**more), streamed=streamed))) == cost


def test_a_region_that_only_the_request_names():
    assert price(billed(claude(model=OPUS, inference_geo="us"), message(tokens()))) == "0.55"


def search(action="search"):
    return {"type": "web_search_call", "status": "completed", "action": {"type": action}}


@both_ways
@pytest.mark.parametrize(
    ("output", "more", "cost"),
    [
        ([search(), search(), search("open_page")], {}, "0.27"),
        ([search(), search()], {"tool_usage": {"web_search": {"num_requests": 1}}}, "0.26"),
        ([{"type": "file_search_call"}] * 2, {}, "0.255"),
        ([search(), {"type": "code_interpreter_call"}], {}, "0.26+"),
        ([{"type": "image_generation_call"}], {}, "0.25+"),
        ([{"type": "mcp_call"}], {}, "0.25"),
        ([search()], {"model": "gpt-4o", "tools": [{"type": "web_search_preview"}]}, "0.275"),
        ([search()], {"tools": [{"type": "web_search_preview"}]}, "0.26"),
        ([], {"service_tier": "flex"}, "0.125"),
        ([], {"service_tier": "priority"}, "0.5"),
        ([], {"service_tier": "ultrafast"}, "0.25+"),
    ],
)
def test_openais_tools_and_tiers(streamed, output, more, cost):
    assert price(billed(asking(), response(*output, streamed=streamed, **more), RESPONSES)) == cost


def test_a_search_model_on_chat_is_a_floor():
    model = "gpt-4o-search-preview"
    reply = {"model": model, "usage": {"prompt_tokens": 100_000}}
    assert price(billed(gpt(model=model), reply, CHAT)) == "0.25+"


@pytest.mark.parametrize(
    ("host", "model", "cost"),
    [("eu", GPT, "0.275"), ("eu", "gpt-4o", "0.25"), ("jp", GPT, "0.25+")],
)
def test_openais_regional_addresses(host, model, cost):
    url = f"https://{host}.api.openai.com/v1/responses"
    assert price(billed(asking(model), response(model=model), url)) == cost


@pytest.mark.parametrize(("multiplier", "cost"), [(None, "0.25+"), (1, "0.25"), (1.1, "0.275")])
def test_azure_is_a_floor_until_the_deployments_rate_is_given(multiplier, cost):
    models = {"chat-eu": {"prices": {"multiplier": multiplier}}} if multiplier else {}
    assert price(billed(asking("chat-eu"), response(), AZURE, models=models)) == cost


@pytest.mark.parametrize(("area", "cost"), [("global", "0.3"), ("eu", "0.33"), ("us-gov", "0.33+")])
def test_bedrocks_regions(area, cost):
    model = f"{area}.anthropic.claude-sonnet-4-5-20250929-v1:0"
    url = f"https://bedrock-runtime.us-east-1.amazonaws.com/model/{model}/converse"
    assert price(billed({"messages": []}, {"usage": {"inputTokens": 100_000}}, url)) == cost


@both_ways
@pytest.mark.parametrize(
    ("model", "grounding", "fee"),
    [
        ("gemini-3.5-flash", {"webSearchQueries": ["a", "b", "", "a"]}, "0.028"),
        ("gemini-2.5-flash", {"webSearchQueries": ["a", "b"]}, "0.035"),
        ("gemini-3.5-flash", {"webSearchQueries": ["a"], "groundingChunks": [{"maps": {}}]}, "0+"),
        ("gemini-3.5-flash", {"searchEntryPoint": {}}, "0"),
    ],
)
def test_geminis_grounding(streamed, model, grounding, fee):
    url = f"https://generativelanguage.googleapis.com/v1/models/{model}:generateContent"
    candidate = {"groundingMetadata": grounding, "finishReason": "STOP"}
    reply = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 0}}
    assert price(billed({"contents": []}, sse(reply, reply) if streamed else reply, url)) == fee


def test_grounding_in_an_interaction():
    counts = [{"type": "google_search", "count": 2}]
    reply = {"usage": {"total_input_tokens": 0, "grounding_tool_count": counts}}
    url = "https://generativelanguage.googleapis.com/v1/interactions"
    assert price(billed(asking("gemini-3.5-flash"), reply, url)) == "0.028"


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
@pytest.mark.parametrize(
    ("in_usage", "in_body", "headers", "cost"),
    [
        ({"cost": 0.7, "cost_details": {}}, {}, {}, "0.7"),
        ({"cost": 0}, {}, {}, "0"),
        ({"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, {}, {}, "3"),
        ({"cost": {"total_cost": 0.7}}, {}, {}, "0.7"),
        ({"cost_in_usd_ticks": 7 * 10**9}, {}, {}, "0.7"),
        ({}, {"cost": {"usd": 0.7, "diem": 0}}, {}, "0.7"),
        ({}, {"provider_metadata": {"gateway": {"cost": "0.7"}}}, {}, "0.7"),
        ({}, {}, {"X-LiteLLM-Response-Cost": "7e-1"}, "0.7"),
        # None of these states a charge in dollars, so the list price stands.
        ({"cost_in_usd_ticks": 0}, {}, {}, "0.5"),
        ({"cost": 7, "currency": "CNY"}, {}, {}, "0.5"),
        ({"cost": 0, "is_byok": True}, {}, {}, "0.5"),
        *(({"cost": odd}, {}, {}, "0.5") for odd in (-1, True, "NaN", "1e-999999999", [1], 1e9)),
        *(({}, {}, {"x-litellm-response-cost": odd}, "0.5") for odd in ("0.0", "None", "")),
    ],
)
def test_a_stated_cost_is_the_cost(route, in_usage, in_body, headers, cost):
    reply = {"model": OPUS, "usage": tokens(prompt_tokens=100_000, **in_usage)} | in_body
    url = f"https://gateway.example.com/v1/{route}"
    assert price(billed(claude(model=OPUS), reply, url, headers)) == cost


def test_a_header_is_not_the_cost_of_each_result_in_a_batch():
    reply, headers = message(tokens(service_tier="batch")), {"x-litellm-response-cost": "9"}
    assert price(billed(claude(model=OPUS), reply, headers=headers)) == "0.25"


def test_a_stated_cost_has_the_fees_in_it():
    usage = tokens(cost=0.7, server_tool_use={"web_search_requests": 3})
    url = "https://openrouter.ai/api/v1/messages"
    assert price(billed(claude(model=OPUS), message(usage, streamed=True), url)) == "0.7"


@pytest.mark.parametrize(
    ("model", "length", "counted", "cached", "total", "expected"),
    [
        ("openai.gpt-5.6-sol", 10, 9000, 6000, 9000, 9000),  # the total has the cached tokens once
        ("openai.gpt-5.6-sol", 10, 9000, 6000, 15_000, 15_000),
        ("openai.gpt-5.6-sol", 15_000, 9000, 6000, 15_000, 15_000),
        ("openai.gpt-5.6-sol", 9000, 9000, 6000, 15_000, 9000),  # twice, as the length shows
        ("openai.gpt-5.6-sol", 10, 9000, 8998, 17_998, 9000),
        ("openai.gpt-5.6-sol", 18_000, 9000, 8998, 17_998, 17_998),
        ("openai.gpt-5.6-sol", 9000, 2, 8998, 9000, 9000),
        ("anthropic.claude-sonnet-4-6", 9000, 9000, 8998, 17_998, 17_998),
    ],
)
def test_converses_input_count_is_settled(model, length, counted, cached, total, expected):
    url = f"https://bedrock-runtime.us-east-1.amazonaws.com/model/us.{model}/converse"
    usage = {"inputTokens": counted, "cacheReadInputTokens": cached, "outputTokens": 5}
    request = {"messages": [user([{"text": text(length)}])]}
    usage = billed(request, {"usage": usage | {"totalTokens": total + 5}}, url).usage
    assert (usage.total_input, usage.cache_read) == (expected, cached)


@pytest.mark.parametrize("mode", ["auto", "shadow", "off"])
@pytest.mark.parametrize(
    ("read", "split"), [(0, {"1h": 6000, "5m": 2000}), (6000, {"5m": 2000}), (7000, {"5m": 1000})]
)
def test_unsplit_writes_are_priced_by_the_markers_that_were_sent(mode, read, split):
    def marked(length, ttl):
        control = {"type": "ephemeral", "ttl": ttl}
        return [{"type": "text", "text": text(length, ttl), "cache_control": control}]

    request = claude(user(marked(2000, "5m")), system=marked(6000, "1h"), model=SONNET)
    usage = tokens(input_tokens=3, cache_read_input_tokens=read)
    reply = message(usage | {"cache_creation_input_tokens": 8000 - read}, model=SONNET)
    record = billed(request, reply, prompt_cache=mode)
    assert record.usage.cache_write_by_ttl == pytest.approx(split, rel=0.02)
    assert (record.usage.cache_write, record.flags[-1]) == (8000 - read, "ttl_assumed")


def test_budgets_count_the_bill():
    engine = Engine(Settings(budgets={"day_usd": Decimal("1.5")}))
    for _ in range(3):
        answer(prepare(engine, claude(model=FABLE)), message(tokens(), [], stop_reason="refusal"))
    answer(prepare(engine, claude(model=FABLE)), fallback("cyber", 1000))
    with pytest.raises(BudgetExceeded, match=r"\$1\.6 of"):
        prepare(engine, claude())


def test_no_query_reaches_the_journal():
    url = "https://generativelanguage.googleapis.com/v1/models/gemini-3.5-flash:generateContent"
    candidate = {"groundingMetadata": {"webSearchQueries": ["a private matter"]}}
    reply = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 9}}
    line = to_line(billed({"contents": []}, reply, url))
    assert b"private" not in line
    assert json.loads(line)["record"]["fees"] == {"web_search": 1}


@pytest.mark.parametrize(
    ("host", "tier", "share", "share_of_read"),
    [
        ("aiplatform", "FLEX", "0.5", "0.5"),
        ("aiplatform", "PRIORITY", "1.8", "1.8"),
        ("generativelanguage", "PRIORITY", "1.8", "1.8"),
        ("generativelanguage", "FLEX", "0.5", "1"),  # this model's reads are not discounted there
    ],
)
def test_gemini_is_priced_at_the_tier_that_served_it(host, tier, share, share_of_read):
    def cost(traffic, read):
        url = f"https://{host}.googleapis.com/v1/models/gemini-3-flash-preview:generateContent"
        usage = {"promptTokenCount": 9000, "cachedContentTokenCount": read, "trafficType": traffic}
        return billed({"contents": []}, {"usageMetadata": usage}, url).cost

    for read, times in (0, share), (9000, share_of_read):
        assert cost(f"ON_DEMAND_{tier}", read) == cost("ON_DEMAND", read) * Decimal(times)


@pytest.mark.parametrize(("kind", "expected"), [(None, "0.02"), ("ephemeral", "0.01")])
def test_qwen_reads_a_marked_entry_for_less(kind, expected):
    details = {"cached_tokens": 100_000, "cache_type": kind}
    reply = {"usage": {"prompt_tokens": 100_000, "prompt_tokens_details": details}}
    url = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions"
    models = {"qwen-plus": {"prices": {"input": 1, "output": 2}}}
    assert price(billed(gpt(model="qwen-plus"), reply, url, models=models)) == expected
