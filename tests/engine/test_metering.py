import gzip
import json
import uuid
import zlib
from decimal import Decimal

import brotli
import pytest

import keepwarm
from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import (
    CHAT,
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

try:
    from compression import zstd
except ImportError:
    from backports import zstd

WORDS = {"choices": [{"delta": {"content": "é😀"}, "finish_reason": "stop"}]}
USAGE = {
    "prompt_tokens": 2000,
    "completion_tokens": 5,
    "prompt_tokens_details": {"cached_tokens": 1920},
}
STREAM = sse(
    {"choices": [], "prompt_filter_results": []}, WORDS, {"choices": [], "usage": USAGE}, "[DONE]"
)
FILTERED = sse({"choices": [], "prompt_filter_results": []}, WORDS, "[DONE]")
CODINGS = {
    "": bytes,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
    "zstd": zstd.compress,
}


def streamed(request, chunks, headers=None, url=CHAT, engine=None):
    call = prepare(engine or Engine(), request, url)
    call.start(200, headers or {})
    passed = b"".join(map(call.feed, chunks)) + call.drain()
    return call, passed, call.finish()


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_chat_stream_is_metered_without_showing_the_usage_chunk(coding, newline):
    data = CODINGS[coding](STREAM.replace(b"\n", newline))
    engine, request = Engine(), gpt(system="Be brief.", stream=True)
    for cut in range(len(data)):
        chunks, headers = [data[:cut], data[cut:]], {"content-encoding": coding}
        call, passed, record = streamed(request, chunks, headers, engine=engine)
        assert passed == FILTERED.replace(b"\n", newline)
        assert (record.usage.cache_read, record.usage.uncached) == (1920, 80)
    assert json.loads(call.body)["stream_options"] == {"include_usage": True}
    assert record.streamed
    assert not record.partial


@pytest.mark.parametrize("coding", CODINGS)
def test_a_reply_longer_than_one_decoded_piece_is_read(coding):
    data = CODINGS[coding](json.dumps({"pad": "x" * 3 * 2**20, "usage": USAGE}).encode())
    assert streamed(gpt(), [data], {"content-encoding": coding})[2].usage.cache_read == 1920


def test_a_caller_who_asked_for_usage_sees_it():
    request = gpt(stream=True, stream_options={"include_usage": True})
    assert streamed(request, [STREAM])[1] == STREAM


@pytest.mark.parametrize("data", [STREAM[:70], b'{"error":1}', b"<html>", b"\n", b"\0" * 40])
def test_filtering_withholds_nothing_else(data):
    assert streamed(gpt(stream=True), [data[:5], data[5:]])[1] == data


def test_a_stream_cut_before_its_usage_is_partial_and_unreported():
    record = streamed(gpt(stream=True), [sse(WORDS)])[2]
    assert (record.partial, record.usage, record.cost) == (True, None, None)


def test_a_cut_claude_stream_keeps_the_input_that_it_reported():
    start = {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 3, "cache_read_input_tokens": 90}},
    }
    record = answer(prepare(Engine(), claude(stream=True)), sse(start, {"type": "error"}))
    assert (record.partial, record.usage.total_input) == (True, 93)


def test_missing_cache_fields_are_unreported_not_zero():
    record = answer(prepare(Engine(), gpt(), CHAT), {"usage": {"prompt_tokens": 9}})
    assert "cache_unreported" in record.flags


def test_half_a_surrogate_pair_in_the_output_does_not_lose_the_usage():
    reply = b'{"content":[{"text":"\\ud83d"}],"usage":{"input_tokens":9}}'
    assert answer(prepare(Engine(), claude()), reply).usage.total_input == 9


def test_writes_take_the_reported_lifetime_or_else_the_one_asked_for():
    engine = Engine(Settings(prompt_cache_ttl="1h"))
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 10**6, "cache_read_input_tokens": 0}
    assumed = answer(prepare(engine, claude()), {"usage": usage})
    split = usage | {"cache_creation": {"ephemeral_5m_input_tokens": 10**6}}
    reported = answer(prepare(engine, claude()), {"usage": split})
    assert (assumed.cost, assumed.flags) == (Decimal(6), ("ttl_assumed",))
    assert (reported.cost, reported.flags) == (Decimal("3.75"), ("ttl_shorter",))
    assert reported.uncached_cost == Decimal(3)


def test_finishing_twice_records_once():
    engine, seen = Engine(), []
    engine.subscribe(seen.append)
    call = prepare(engine, claude())
    assert call.finish() is call.finish()
    assert [event.record.status for event in seen] == [None]


class TestWhatKeepwarmAdded:
    def two_turns(self, build, url=None, **more):
        clock = VirtualClock()
        engine, simulator = Engine(clock=clock), Simulator(clock)
        turns = [user(text(900, "q")), assistant("a"), user("b")]
        for length in (1, 3):
            clock.advance(5)
            record = simulate(
                engine, simulator, build(*turns[:length], **more), *filter(None, [url])
            )
        return record

    def test_is_everything_where_nothing_is_cached_unmarked(self):
        record = self.two_turns(claude)
        assert record.cost < record.baseline_cost == record.uncached_cost
        assert record.simulated

    def test_is_nothing_where_the_provider_caches_alone(self):
        for record in (
            self.two_turns(gpt, CHAT),
            self.two_turns(claude, cache_control={"type": "ephemeral"}),
        ):
            assert record.cost == record.baseline_cost < record.uncached_cost

    def test_leaves_out_what_the_callers_markers_earn(self):
        system = [{"type": "text", "text": text(2000), "cache_control": {"type": "ephemeral"}}]
        record = self.two_turns(claude, system=system)
        assert record.cost < record.baseline_cost < record.uncached_cost


def test_the_estimate_learns_from_reported_counts():
    engine, simulator = Engine(), Simulator(bytes_per_token=3)
    records = [simulate(engine, simulator, claude(user(f"q{n}"))) for n in range(2)]
    errors = [abs(r.estimated_input / r.usage.total_input - 1) for r in records]
    assert errors[1] < 0.02 < errors[0]


def test_audio_is_priced_as_audio():
    usage = {
        "prompt_tokens": 1100,
        "completion_tokens": 1000,
        "prompt_tokens_details": {"audio_tokens": 1000, "cached_tokens": 0},
        "completion_tokens_details": {"audio_tokens": 1000},
    }
    record = answer(prepare(Engine(), gpt(model="gpt-audio"), CHAT), {"usage": usage})
    # $32 and $64 a million for audio, and $2.50 for the 100 tokens of text.
    assert record.cost == record.uncached_cost == Decimal("0.09625")
    assert record.output_cost == Decimal("0.064")


def test_a_session_may_be_any_kind_of_id():
    with keepwarm.hints(session=uuid.UUID(int=1), tenant=7):
        record = answer(prepare(Engine(), claude()))
    assert (record.session, record.tenant) == (str(uuid.UUID(int=1)), "7")
