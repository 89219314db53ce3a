"""A call that would have worked still works."""

import json
import random

import pytest

from keepwarm import Engine
from keepwarm.engine import deciding
from keepwarm.simulator import VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    CONVERSE,
    KEY,
    RESPONSES,
    answer,
    assert_same_meaning,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    text,
    user,
)

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}


@pytest.mark.parametrize("url", [ANTHROPIC, CHAT, RESPONSES, CONVERSE, "http://[bad", ""])
@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"messages":7}', b'{"messages":[null]}',
     b'{"model":"\xff"}', b'{"a":"\\ud83d"}', b'{"messages":' + b"[" * 100_000],
    ids=range(10),
)  # fmt: skip
def test_a_request_that_cannot_be_read_is_sent_as_it_came(url, body):
    call = Engine().prepare(url, KEY | {"x-keepwarm-session": "s"}, body)
    assert (call.url, call.headers, call.body) == (url, KEY, body)
    assert answer(call, b"\x00\xff").status == 200


def test_requests_of_the_wrong_shape_never_lose_anything():
    rng, engine = random.Random(5), Engine()
    junk = [None, 1, 2.5, True, "", "x", [], {}, [None], [[]], {"type": []}, {"text": 1}]

    def spoil(value):
        if rng.random() < 0.07:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: spoil(inner) for key, inner in value.items()}
        return [spoil(inner) for inner in value] if isinstance(value, list) else value

    turns = (user([{"type": "text", "text": "a"}]), assistant("b"), user("c"))
    samples = {
        ANTHROPIC: claude(*turns, tools=[{"name": "a"}]),
        CHAT: gpt(*turns, model="gpt-5.6", stream=True, stream_options={"a": 1}),
        RESPONSES: {"model": "gpt-5.6", "input": gpt(*turns)["messages"]},
        CONVERSE: {"system": [{"text": text(2000)}], "messages": [user([{"text": "a"}])]},
    }
    for url, sample in list(samples.items()) * 400:
        request = {key: spoil(value) for key, value in sample.items()}
        call = prepare(engine, request, url)
        assert_same_meaning(json.loads(call.body), request)
        answer(call, spoil({"usage": {"input_tokens": 5, "prompt_tokens": 5, "inputTokens": 5}}))


def test_an_internal_error_sends_the_callers_bytes_and_logs_no_text(monkeypatch, caplog):
    def fail(*_):
        raise KeyError("private words")

    monkeypatch.setattr(deciding, "apply", fail)
    call = prepare(Engine(), claude())
    assert json.loads(call.body) == claude()
    assert answer(call, {"usage": {"input_tokens": 9}}).usage.total_input == 9
    assert "KeyError" in caplog.text
    assert "private words" not in caplog.text


def test_a_failing_subscriber_harms_no_call_and_no_other_subscriber():
    engine, seen = Engine(), []
    engine.subscribe(lambda event: 1 / 0)
    engine.subscribe(seen.append)
    answer(prepare(engine, claude()), {"usage": {"input_tokens": 9}})
    assert [event.type for event in seen] == ["token_usage", "ledger_reconciled"]


class TestFallback:
    def rejected(self, engine, request, status=400):
        call = prepare(engine, request)
        call.start(status, {})
        return call, call.fallback()

    @pytest.mark.parametrize("status", [400, 422])
    def test_sends_the_callers_bytes_once_and_leaves_one_record(self, status):
        engine, seen = Engine(), []
        engine.subscribe(seen.append)
        first, second = self.rejected(engine, claude(), status)
        assert second.body == json.dumps(claude()).encode()
        second.start(status, {})
        assert second.fallback() is None
        first.finish()
        assert "fallback" in second.finish().flags
        assert len(seen) == 1
        assert markers(prepare(engine, claude()).body)  # the error was real, so nothing is off

    @pytest.mark.parametrize("status", [200, 401, 429, 500])
    def test_other_statuses_get_none(self, status):
        assert self.rejected(Engine(), claude(), status)[1] is None

    def test_an_edit_that_was_accepted_before_is_taken_back_too(self):
        engine = Engine()
        for _ in range(5):
            answer(prepare(engine, claude()))
        request = claude(user("Other"))
        assert self.rejected(engine, request)[1].body == json.dumps(request).encode()

    def test_a_new_kind_of_edit_is_suspected_first(self):
        engine = Engine()
        answer(prepare(engine, claude()))
        answer(self.rejected(engine, claude(user([IMAGE])))[1])
        assert list(markers(prepare(engine, claude(user([IMAGE]))).body)) == ["system[0]"]

    def test_an_edit_goes_off_for_the_conversation_then_for_all_then_comes_back(self, caplog):
        clock = VirtualClock()
        engine = Engine(clock=clock)
        answer(self.rejected(engine, claude(user("a")))[1])
        later = prepare(engine, claude(user("a"), assistant([{"type": "x"}]), user("c")))
        assert list(markers(later.body)) == ["messages[2].content[0]"]
        assert "edits_off" in answer(later).flags
        assert "switched off" in caplog.text
        for words in "de":
            answer(self.rejected(engine, claude(user(words)))[1])
        assert "system[0]" not in markers(prepare(engine, claude(user("f"))).body)
        clock.advance(3601)
        assert "system[0]" in markers(prepare(engine, claude(user("f"))).body)
