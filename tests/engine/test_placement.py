import json

import pytest

import keepwarm
from keepwarm import Engine, Settings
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
    markers,
    prepare,
    text,
    user,
)

TOOL = {"name": "a", "description": text(1500, "tool"), "input_schema": {"type": "object"}}
MARK = {"type": "ephemeral"}
TAIL = "messages[0].content[0]"


def placed(request, url=ANTHROPIC, **settings):
    return markers(prepare(Engine(Settings(**settings)), request, url).body)


def test_tools_system_and_tail_are_marked():
    assert list(placed(claude(tools=[TOOL]))) == ["tools[0]", "system[0]", TAIL]


def test_the_minimum_is_the_models_and_counts_the_whole_prefix():
    assert placed(claude(system=text(400))) == {}
    assert list(placed(claude(user(text(700, "q")), system=text(400)))) == [TAIL]
    assert placed(claude(system=text(1500), model="claude-haiku-4-5")) == {}


def test_a_prefix_that_may_reach_the_minimum_is_marked_until_a_bill_shows_otherwise():
    engine, request = Engine(), claude(system=text(700))
    call = prepare(engine, request)
    assert markers(call.body)
    answer(call, {"usage": {"input_tokens": 710, "cache_read_input_tokens": 0}})
    assert not markers(prepare(engine, request).body)


def test_a_deferred_tool_blank_text_and_thinking_are_passed_over():
    last = assistant(
        [{"type": "text", "text": " "}, {"type": "thinking", "thinking": "t", "signature": "s"}]
    )
    request = claude(user("Hi"), last, tools=[TOOL, TOOL | {"name": "b", "defer_loading": True}])
    assert list(placed(request)) == ["tools[0]", "system[0]", TAIL]


def test_markers_inside_a_tool_result_count_toward_the_limit():
    inner = [{"type": "text", "text": "x", "cache_control": MARK}] * 3
    result = {"type": "tool_result", "tool_use_id": "a", "content": inner}
    found = placed(claude(user([result, {"type": "text", "text": text(3000)}]), tools=[TOOL]))
    assert len(found) == 4
    assert "messages[0].content[1]" in found


def test_a_field_named_like_a_marker_in_the_users_data_is_not_one():
    use = {"type": "tool_use", "id": "a", "name": "a", "input": {"cache_control": MARK}}
    request = claude(user("Hi"), assistant([use] * 4), user("More"))
    assert len(answer(prepare(Engine(), request)).markers) == 2


def test_our_lifetimes_give_way_to_the_callers_to_stay_in_order():
    hour = [{"type": "text", "text": "Hi", "cache_control": MARK | {"ttl": "1h"}}]
    assert placed(claude(user(hour)), prompt_cache_ttl="5m") == {"system[0]": "1h", TAIL: "1h"}
    short = [{"type": "text", "text": text(2000), "cache_control": MARK}]
    assert placed(claude(system=short), prompt_cache_ttl="1h") == {"system[0]": None, TAIL: None}


def test_the_last_write_is_marked_when_it_is_beyond_the_look_back():
    many = [{"type": "text", "text": f"line {n}"} for n in range(25)]
    assert TAIL in placed(claude(user("Hi"), assistant("Yes"), user(many)))
    assert TAIL not in placed(claude(user("Hi"), assistant("Yes"), user(many[:10])))


def test_converse_gets_cache_points():
    request = {"system": [{"text": text(2000)}], "messages": [user([{"text": "Hi"}])]}
    assert placed(request, CONVERSE, prompt_cache_ttl="1h") == {
        "system[1]": "1h",
        "messages[0].content[1]": "1h",
    }


def test_claude_through_openrouter_gets_markers_and_a_session():
    url = "https://openrouter.ai/api/v1/chat/completions"
    first = gpt(model="anthropic/claude-sonnet-4.6")
    second = gpt(user("Hello"), assistant("Hi"), user("More"), model=first["model"])
    calls = [prepare(Engine(), request, url) for request in (first, second)]
    assert list(markers(calls[0].body)) == [TAIL, "messages[1].content[0]"]
    assert calls[0].headers["x-session-id"] == calls[1].headers["x-session-id"]
    assert "x-session-id" not in prepare(Engine(), first | {"session_id": "mine"}, url).headers


def test_new_gpt_models_get_a_breakpoint_and_no_key():
    body = prepare(Engine(), gpt(model="gpt-5.6"), CHAT).body
    assert list(markers(body)) == [TAIL]
    assert b"prompt_cache_key" not in body
    explicit = gpt(model="gpt-5.6", prompt_cache_options={"mode": "explicit"})
    assert placed(explicit, CHAT) == {}


def test_a_long_openai_lifetime_is_asked_for_only_where_it_exists():
    engine = Engine(Settings(prompt_cache_ttl="12h"))
    request = {"model": "gpt-5.6", "input": gpt()["messages"]}
    assert json.loads(prepare(engine, request, RESPONSES).body)["prompt_cache_options"] == {
        "ttl": "12h"
    }
    assert b"12h" not in prepare(engine, gpt(model="gpt-5.6"), CHAT).body


def test_kimis_anthropic_route_gets_a_marker_on_the_request():
    url = "https://api.moonshot.ai/anthropic/v1/messages"
    assert placed(claude(model="kimi-k3"), url) == {"": None}


@pytest.mark.parametrize(
    ("url", "request_"),
    [
        ("https://llm.example.com/v1/chat/completions", gpt(stream=True)),
        ("https://api.deepseek.com/chat/completions", gpt(model="deepseek-v4-flash")),
        ("https://api.deepseek.com/anthropic/v1/messages", claude(model="deepseek-v4-flash")),
        ("https://api.minimax.io/anthropic/v1/messages", claude(model="MiniMax-M2.7")),
        (
            "https://dashscope.aliyuncs.com/compatible-mode/v1/chat/completions",
            gpt(model="qwen-plus"),
        ),
        ("https://api.anthropic.com/v1/messages/count_tokens", claude()),
    ],
)
def test_bodies_that_gain_nothing_stay_byte_identical(url, request_):
    body = json.dumps(request_, indent=1).encode()
    assert Engine().prepare(url, KEY, body).body is body


def test_off_a_signature_and_a_hint_each_leave_the_bytes_alone():
    body = json.dumps(claude()).encode()
    off = Engine(Settings(prompt_cache="off")).prepare(ANTHROPIC, KEY, body)
    signed = Engine().prepare(ANTHROPIC, {"Authorization": "AWS4-HMAC-SHA256 Credential=A/b"}, body)
    hinted = Engine().prepare(ANTHROPIC, {"X-Keepwarm-Cache": "off"}, body)
    for call in (off, signed, hinted):
        assert call.body is body
        assert answer(call, {"usage": {"input_tokens": 9}}).usage.total_input == 9
    assert hinted.headers == {}


def test_untouched_values_keep_their_bytes_and_the_length_is_corrected():
    odd = b'{"type":"tool_use","id":"a","name":"a","input":{"z":1.10,"a":1E2,"b":"\\u00e9"}}'
    body = json.dumps(claude(user("Hi"), assistant(["ODD"]))).encode().replace(b'"ODD"', odd)
    call = Engine().prepare(ANTHROPIC, {"Content-Length": str(len(body))}, body)
    assert odd[:-1] + b',"cache_control"' in call.body
    assert call.headers == {"Content-Length": str(len(call.body))}


class TestStablePrefix:
    RULES = text(2000)

    def system(self, system, prefix=RULES, **more):
        with keepwarm.hints(stable_prefix=prefix):
            return json.loads(prepare(Engine(), claude(system=system, **more)).body)["system"]

    def test_splits_and_marks_the_first_part(self):
        first, rest = self.system(self.RULES + "\nToday: é")
        assert first == {"type": "text", "text": self.RULES, "cache_control": MARK}
        assert rest["text"] == "\nToday: é"

    def test_spans_blocks_and_leaves_the_callers_marker_at_its_place(self):
        blocks = [
            {"type": "text", "text": self.RULES[:100]},
            {"type": "text", "text": self.RULES[100:] + "Today", "cache_control": MARK},
        ]
        system = self.system(blocks)
        assert [block["text"] for block in system] == [self.RULES[:100], self.RULES[100:], "Today"]
        assert ["cache_control" in block for block in system] == [False, True, True]

    def test_never_leaves_a_blank_block(self):
        assert [block["text"] for block in self.system(self.RULES + "\n")] == [self.RULES + "\n"]

    def test_is_ignored_with_one_warning_if_it_is_no_prefix(self, caplog):
        engine = Engine()
        with keepwarm.hints(stable_prefix="Other"):
            bodies = [prepare(engine, claude()).body for _ in range(3)]
        assert bodies == [prepare(engine, claude()).body] * 3
        assert caplog.text.count("stable_prefix") == 1

    def test_splits_a_chat_system_message(self):
        with keepwarm.hints(stable_prefix=self.RULES):
            engine = Engine()
            call = prepare(engine, gpt(model="gpt-5.6", system=self.RULES + "Today"), CHAT)
            assert engine.prepare(CHAT, KEY, call.body).body == call.body
        content = json.loads(call.body)["messages"][0]["content"]
        assert [part["text"] for part in content] == [self.RULES, "Today"]
        assert TAIL in markers(call.body)

    def test_is_never_taken_back_where_thinking_is_bound_to_it(self):
        request = claude(system=self.RULES + "Today", model="claude-sonnet-5-5")
        with keepwarm.hints(stable_prefix=self.RULES):
            call = prepare(Engine(), request)
        call.start(400, {})
        body = call.fallback().body
        assert markers(body) == {}
        assert len(json.loads(body)["system"]) == 2
