"""A conversation that moves between keys or endpoints."""

from functools import partial
from itertools import pairwise

import pytest

from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import ANTHROPIC, CHAT, assistant, claude, gpt, prepare, send, text, user

KEYS = [(ANTHROPIC, {"x-api-key": f"dummy-{n}"}) for n in range(3)]
REGIONS = [(f"http://127.0.0.1:900{n}/v1/messages", {"x-api-key": "dummy"}) for n in range(3)]
GPT_KEYS = [(CHAT, {"authorization": f"Bearer dummy-{n}"}) for n in range(3)]


def history(turn):
    pairs = [(user(text(600, f"ask {n}")), assistant(f"Answer {n}.")) for n in range(turn + 1)]
    return [message for pair in pairs for message in pair][:-1]


def go_round(pool, request=claude, *, one_cache=False, restarts=False, turns=6):
    clock, records = VirtualClock(), []
    engine, hosts = Engine(Settings(), clock, secret=b"shared"), {}
    for turn in range(turns):
        clock.advance(10)
        url, headers = pool[turn % len(pool)]
        call = prepare(engine, request(*history(turn)), url, headers)
        if one_cache:
            call.headers = pool[0][1]
        records.append(send(call, hosts.setdefault(url, Simulator(clock))))
        if restarts:
            saved, engine = engine.snapshot(), Engine(Settings(), clock, secret=b"shared")
            engine.restore(saved)
    return records


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("pool", "ask"), [(KEYS, claude), (REGIONS, claude), (GPT_KEYS, gpt)])
def test_what_is_paid_for_again_is_lost_to_the_route(pool, ask, restarts):
    records = go_round(pool, ask, restarts=restarts)
    assert records[0].miss is None
    for before, record in pairwise(records):
        assert (record.miss.cause, record.miss.against) == ("route_changed", before.id)
        again = before.usage.total_input - record.usage.cache_read
        assert record.miss.lost_tokens == pytest.approx(again, abs=10)


def test_each_key_keeps_its_own_account_and_session():
    records = go_round(KEYS, turns=3)
    assert len({each.account for each in records}) == len({each.session for each in records}) == 3


@pytest.mark.parametrize(
    ("pool", "ask"), [(KEYS, claude), (GPT_KEYS, partial(gpt, prompt_cache_key="shop"))]
)
def test_keys_that_share_a_cache_lose_nothing(pool, ask):
    assert not any(record.miss for record in go_round(pool, ask, one_cache=True))


def test_a_conversation_is_not_followed_to_another_tenant():
    pool = [(url, key | {"x-keepwarm-tenant": key["x-api-key"]}) for url, key in KEYS]
    assert not any(record.miss for record in go_round(pool, turns=3))


def test_the_same_chat_on_two_keys_is_two_conversations():
    engine, simulator = Engine(), Simulator()
    for turn in range(3):
        for url, key in KEYS[:2]:
            assert send(prepare(engine, claude(*history(turn)), url, key), simulator).miss is None
