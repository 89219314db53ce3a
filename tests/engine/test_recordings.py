"""The engine against real recorded traffic."""

import gzip
import json
import logging
import random
from decimal import Decimal

import pytest

from keepwarm import Engine, Settings
from tests.support.calls import assert_same_meaning, markers
from tests.support.data import recorded, reply_bytes


def play(exchange, engine=None, rng=None, compress=False):
    call = (engine or Engine()).prepare(
        exchange["url"], {}, json.dumps(exchange["request"]).encode()
    )
    data, headers = reply_bytes(exchange), {"Content-Type": exchange["content_type"]}
    if compress:
        data, headers = gzip.compress(data, 1), headers | {"Content-Encoding": "gzip"}
    call.start(exchange["status"], headers)
    passed, at = [], 0
    while at < len(data):
        step = rng.choice((1, 2, 7, 64, 1000, 20_000)) if rng else len(data)
        passed.append(call.feed(data[at : at + step]))
        at += step
        if call.ended:  # as the shells do
            call.finish()
    if not call.filters_reply:
        assert b"".join(passed) + call.drain() == data
    return call.finish()


def by_id(name):
    return next(exchange for exchange in recorded() if exchange["id"] == name)


@pytest.mark.parametrize("compress", [False, True])
def test_every_expected_usage_is_read_however_the_reply_is_split(compress):
    engine, rng = Engine(), random.Random(1)
    exchanges = [exchange for exchange in recorded() if exchange["expected"]]
    assert len(exchanges) == 1209
    for exchange in exchanges:
        record = play(exchange, engine, rng, compress)
        got = {name: getattr(record.usage, name, None) for name in exchange["expected"]}
        assert got == exchange["expected"], exchange["id"]
        assert not record.partial, exchange["id"]


@pytest.mark.parametrize("ttl", ["auto", "1h"])
@pytest.mark.parametrize("minimum", [None, 1])
def test_every_request_keeps_its_meaning(ttl, minimum, caplog):
    # Most recorded prompts are short, so a minimum of one token exercises far more edits.
    overrides = {"rules": {"minimum": minimum}} if minimum else {}
    names = ("anthropic", "bedrock", "vertex", "openai", "azure", "openrouter")
    engine = Engine(Settings(prompt_cache_ttl=ttl, providers=dict.fromkeys(names, overrides)))
    edited = 0
    assert len(recorded()) == 1276
    for exchange in recorded():
        body = json.dumps(exchange["request"]).encode()
        call = engine.prepare(exchange["url"], {}, body)
        assert_same_meaning(json.loads(call.body), exchange["request"])
        assert len(markers(call.body)) <= max(4, len(markers(body))), exchange["id"]
        assert engine.prepare(call.url, call.headers, call.body).body == call.body, exchange["id"]
        edited += call.body != body
        call.finish()  # else its stake would count against the next
    assert edited > (450 if minimum else 200)
    faults = [
        r.message for r in caplog.records if r.levelno >= logging.WARNING and ".py:" in r.message
    ]
    assert not faults


def test_more_cached_than_prompt_tokens_is_clamped_and_flagged():
    exchange = next(e for e in recorded() if e["recording"] == "ruby_llm-208f0df2ec")
    record = play(exchange)
    assert record.raw_usage["prompt_tokens_details"]["cached_tokens"] > record.usage.total_input
    assert record.usage.total_input == record.usage.cache_read == record.raw_usage["prompt_tokens"]
    assert "clamped" in record.flags


def test_tokens_counted_as_both_read_and_written_never_go_negative():
    record = play(by_id("pydantic-ai-022d34bdb3-0"))
    usage = record.usage
    assert (usage.cache_read, usage.cache_write, usage.uncached) == (2161, 7, 0)
    assert "clamped" in record.flags
    assert record.cost == Decimal("0.0004970133333333333")  # the gateway's own figure


def test_compaction_is_billed_though_it_is_left_out_of_the_totals():
    read = play(by_id("pydantic-ai-4ffa6081c8-0")).usage
    assert (read.uncached, read.cache_read, read.output) == (281, 55_096, 91)
    assert play(by_id("pydantic-ai-e283d54122-0")).usage.cache_write_by_ttl == {"5m": 55_096}


def test_an_advisor_is_priced_as_its_own_model():
    record = play(by_id("pydantic-ai-3f462a4f84-0"))
    assert record.usage.total_input == 2411
    assert record.other_models["claude-opus-4-8"].total_input == 2543
    own = record.prices.cost(record.usage, profile="anthropic", model=record.model, at=record.at)
    assert record.cost - own == Decimal(2543 * 5 + 18 * 25) / 10**6


def test_a_stale_split_by_lifetime_does_not_lose_writes():
    exchanges = [e for e in recorded() if e["recording"] == "mirascope-2955d43566"]
    records = [play(exchange) for exchange in exchanges]
    assert [r.usage.cache_write_by_ttl for r in records] == [{"5m": 14_789}, {"5m": 24_164}]
    assert all("server_tools" in record.flags for record in records)


def test_what_geminis_tools_fetch_is_input_and_thoughts_are_output():
    record = play(by_id("rig-8cb1d469ab-1"))
    assert (record.usage.total_input, record.usage.cache_read) == (1107 + 1171, 1081)
    assert record.usage.output == 21 + 41


def test_reasoning_left_out_of_the_output_count_is_billed():
    exchange = next(
        e for e in recorded() if '"total_tokens":630' in e.get("response", "").replace(" ", "")
    )
    assert play(exchange).usage.output == 44 + 185


@pytest.mark.parametrize(
    ("name", "expected"),
    [("dd-trace-py-a91fad77c6-0", 20), ("opentelemetry-python-contrib-526a0550cd-1", 566)],
)
def test_other_families_behind_invoke_model_are_metered(name, expected):
    assert play(by_id(name)).usage.total_input == expected


def test_errors_and_token_counts_have_no_usage():
    exchanges = [e for e in recorded() if e["status"] != 200 or "count_tokens" in e["url"]]
    assert len(exchanges) == 4
    assert all(play(exchange).usage is None for exchange in exchanges)


def test_every_stream_that_is_cut_early_is_partial():
    engine = Engine()
    streams = [e for e in recorded() if e["expected"] and "stream" in e["content_type"]]
    assert len(streams) > 200
    for exchange in streams:
        call = engine.prepare(exchange["url"], {}, json.dumps(exchange["request"]).encode())
        call.start(200, {})
        call.feed(reply_bytes(exchange)[:150])
        assert call.finish().partial, exchange["id"]
