import base64
import json
from collections import Counter

import pytest

import keepwarm
from keepwarm import Engine, Settings
from keepwarm.simulator import VirtualClock
from tests.support.calls import CHAT, RESPONSES, answer, assistant, claude, gpt, prepare, text, user


def key_of(call):
    return json.loads(call.body).get("prompt_cache_key")


def test_the_key_follows_the_opening_whatever_changes_later():
    engine = Engine()
    keys = {
        key_of(prepare(engine, gpt(user(f"q{n}"), system=f"{text(2000)} {n}"), CHAT))
        for n in range(5)
    }
    (key,) = keys
    assert len(key) <= 64
    assert key_of(prepare(engine, gpt(system=text(2000, "other")), CHAT)) != key
    assert key_of(prepare(Engine(), gpt(), CHAT)) == key
    assert key_of(prepare(engine, gpt(prompt_cache_key="mine"), CHAT)) == "mine"


def test_a_hot_key_is_spread_and_each_conversation_keeps_its_own():
    clock = VirtualClock()
    engine, keys = Engine(clock=clock), []
    for n in range(60):
        clock.advance(0.5)
        call = prepare(engine, gpt(user(f"q{n}")), CHAT)
        answer(call)
        keys.append(key_of(call))
    assert sorted(Counter(keys).values()) == [15] * 4
    clock.advance(100)
    assert key_of(prepare(engine, gpt(user("q59"), assistant("a"), user("b")), CHAT)) == keys[59]
    assert key_of(prepare(engine, gpt(user("new")), CHAT)) == keys[0]


def test_a_stored_conversation_keeps_its_key_and_its_session():
    engine = Engine()
    first = prepare(engine, {"model": "gpt-4o", "input": gpt()["messages"]}, RESPONSES)
    record = answer(first, {"id": "resp_1"})
    request = {"model": "gpt-4o", "input": "More", "previous_response_id": "resp_1"}
    second = prepare(engine, request, RESPONSES)
    assert key_of(second) == key_of(first) is not None
    assert answer(second).session == record.session


@pytest.mark.parametrize(
    ("model", "keyed"),
    [("llama-4", True), ("deepseek-v4", False), ("Qwen/Qwen3", False), ("glm-5", False)],
)
def test_a_declared_gateway_gets_a_key_except_for_some_families(model, keyed):
    office = {"base_url": "https://llm.example.com/v1", "profile": "openai-compatible"}
    engine = Engine(Settings(providers={"office": office | {"prompt_cache": "auto"}}))
    call = prepare(engine, gpt(model=model), "https://llm.example.com/v1/chat/completions")
    assert (key_of(call) is not None) == keyed


class TestConversations:
    def session(self, engine, *messages, **more):
        return answer(prepare(engine, claude(*messages, **more))).session

    def test_chats_that_share_a_system_prompt_and_first_words_stay_apart(self):
        engine = Engine()
        firsts = [self.session(engine, user("Hi")) for _ in "ab"]
        seconds = [self.session(engine, user("Hi"), assistant("Yes"), user(q)) for q in "ab"]
        assert firsts == seconds
        assert len(set(firsts)) == 2

    def test_one_is_followed_across_models_and_system_prompts(self):
        engine = Engine()
        first = self.session(engine, user("Hi"))
        more = (user([{"type": "text", "text": "Hi"}]), assistant("Yes"), user("So"))
        assert self.session(engine, *more, model="claude-opus-4-8", system="New") == first

    def test_the_nearest_hint_names_the_session(self):
        engine = Engine()
        with keepwarm.hints(session="outer", tenant="acme"), keepwarm.hints(session="inner"):
            record = answer(prepare(engine, claude()))
            headed = answer(prepare(engine, claude(), headers={"x-keepwarm-session": "caf%C3%A9"}))
        assert (record.session, record.tenant, headed.session) == ("inner", "acme", "café")


def test_an_account_outlives_a_rotating_token_and_keys_stay_apart():
    def account(token, **settings):
        call = prepare(
            Engine(Settings(**settings)), claude(), headers={"authorization": f"Bearer {token}"}
        )
        return answer(call).account

    def jwt(**claims):
        return (
            f"eyJ9.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.s"
        )

    assert account(jwt(sub="a", exp=1)) == account(jwt(sub="a", exp=2)) != account(jwt(sub="b"))
    assert account("ya29.one") == account("ya29.two")
    assert account("dummy-1") != account("dummy-2")
    assert account("dummy-1", scope="team") == account("dummy-2", scope="team")


def test_a_pool_of_api_keys_gets_one_routing_key():
    engine = Engine()
    calls = [prepare(engine, gpt(), CHAT, {"authorization": f"Bearer dummy-{n}"}) for n in "12"]
    assert len({json.loads(call.body)["prompt_cache_key"] for call in calls}) == 1
