"""Hints, fallback, holding, budgets and pings through the proxy, against the simulator."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from keepwarm.proxy import relay
from keepwarm.runtime import pinger
from keepwarm.simulator import Simulator, VirtualClock
from tests.support import messages
from tests.support.calls import KEY, claude, markers, text, user
from tests.support.upkeep import insist

REQUEST = claude(user(text(3000)))


@pytest.fixture
def clock():
    return VirtualClock()


@pytest.fixture
def simulator(rig, clock):
    simulator = Simulator(clock)

    async def answer(request):
        reply = simulator.respond(str(request.url), request.headers, rig.seen[-1].body)
        return web.Response(status=reply.status, headers=reply.headers, body=reply.body)

    rig.answer = answer
    return simulator


async def test_hints_are_used_and_never_sent_on(rig, simulator):
    await rig.start()
    hints = {"X-Keepwarm-Session": "a%20b", "x-keepwarm-tenant": "acme", "x-keepwarm-cache": "off"}
    await rig.fetch(json=REQUEST, headers=KEY | hints)
    record = await rig.recorded()
    assert (record.session, record.tenant, record.markers) == ("a b", "acme", ())
    assert "keepwarm" not in repr(rig.seen[0].headers).lower()


@pytest.mark.parametrize("tokens", [3000, 700_000])
async def test_the_second_call_reads_the_cache(rig, simulator, tokens):
    await rig.start()
    for _ in range(2):
        await rig.fetch(json=claude(user(text(tokens))), headers=KEY)
    assert (await rig.recorded(2)).usage.hit_rate > 0.99


async def test_usage_that_we_asked_for_is_kept_from_the_client(rig, simulator):
    await rig.start()
    request = {"model": "gpt-4.1", "stream": True, "messages": [user("Hello")]}
    reply = await rig.fetch("/openai/v1/chat/completions", json=request, headers=KEY)
    *events, done = [line[6:] for line in reply.data.splitlines() if line]
    assert done == b"[DONE]"
    assert all(json.loads(event)["choices"] for event in events)
    assert (await rig.recorded()).usage.output > 0


async def test_a_rejected_edit_is_followed_by_the_callers_own_bytes(rig):
    accept, packed = rig.answer, gzip.compress(json.dumps(REQUEST).encode())

    async def answer(request):
        return await accept(request) if rig.seen[-1].body == packed else web.Response(status=400)

    rig.answer = answer
    await rig.start()
    assert (await rig.fetch(data=packed, headers={"content-encoding": "gzip"})).status == 200
    assert markers(json.loads(rig.seen[0].body))
    assert rig.seen[1].headers["content-encoding"] == "gzip"
    assert "fallback" in (await rig.recorded()).flags


async def test_parallel_calls_wait_for_the_first(rig):
    accept, gate = rig.answer, asyncio.Event()

    async def answer(request):
        await gate.wait()
        return await accept(request)

    rig.answer = answer
    await rig.start(hold_parallel=True)
    replies = asyncio.gather(*(rig.fetch(json=claude(user(f"Question {n}"))) for n in range(4)))
    await rig.until(lambda: rig.seen)
    await asyncio.sleep(0.1)
    assert len(rig.seen) == 1
    gate.set()
    assert [reply.status for reply in await asyncio.wait_for(replies, 5)] == [200] * 4
    assert (await rig.recorded(4)).estimated_read > 1000


async def open_stream(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(messages.streamed(3000, [], 1)[0])
    await asyncio.Event().wait()


async def test_a_call_is_learned_from_while_its_reply_is_still_open(rig):
    rig.answer = open_stream
    await rig.start()
    async with rig.send(json=REQUEST, headers=KEY):
        await rig.until(lambda: rig.proxy.runtime.engine.memory.planner.tree.nodes)


async def test_a_plan_knows_of_every_reply_that_has_begun(rig, monkeypatch):
    monkeypatch.setattr(relay, "_LEARN_AFTER", 3600)
    whole, rig.answer = rig.answer, open_stream
    await rig.start()
    async with rig.send(json=REQUEST, headers=KEY):
        rig.answer = whole
        await rig.fetch(json=REQUEST, headers=KEY)
        assert (await rig.recorded()).estimated_read > 0


async def test_a_spent_budget_refuses_the_very_next_call(rig, simulator):
    await rig.start(budgets={"tenant_usd": "0.001"})
    headers = KEY | {"x-keepwarm-tenant": "acme"}
    first, second = [await rig.fetch(json=REQUEST, headers=headers) for _ in range(2)]
    assert (first.status, second.status, len(rig.seen)) == (200, 402, 1)
    assert "budgets.tenant_usd" in json.loads(second.data)["error"]["message"]


async def test_a_ping_keeps_the_entry_past_its_lifetime(rig, simulator, clock, monkeypatch):
    insist(monkeypatch, pings=1)
    monkeypatch.setattr(pinger, "_LONGEST_WAIT", 0.01)
    await rig.start(clock, keep_alive=True)
    await rig.fetch(json=REQUEST, headers=KEY)
    await rig.recorded()
    clock.set(rig.proxy.runtime.engine.next_ping_at())
    assert (await rig.recorded(2)).kind == "ping"
    assert rig.seen[1].target == "/v1/messages"
    clock.advance(200)
    await rig.fetch(json=REQUEST, headers=KEY | {"x-keepwarm-session": "back"})
    assert (await rig.recorded(3)).usage.hit_rate > 0.99


async def test_a_miss_has_its_cause_in_the_log_and_the_metrics(rig, simulator, caplog):
    caplog.set_level("INFO", "keepwarm.proxy")
    await rig.start()
    for day in "Monday", "Tuesday":
        request = REQUEST | {"system": f"{text(3000)} Today is {day}."}
        await rig.fetch(json=request, headers=KEY | {"x-keepwarm-session": "one"})
    miss = (await rig.recorded(2)).miss
    metrics = (await rig.fetch("/metrics", "GET")).data.decode()
    labels = f'{{cause="system_changed",model="{REQUEST["model"]}",provider="anthropic"}}'
    assert f"keepwarm_misses_total{labels} 1.0" in metrics
    assert f"keepwarm_missed_tokens_total{labels} {miss.lost_tokens}.0" in metrics
    assert [" miss=system_changed" in line for line in caplog.messages] == [False, True]


async def test_a_warning_names_a_provider_that_shares_its_address(rig, caplog):
    accept = rig.answer

    async def answer(request):
        marked = b"cache_control" in rig.seen[-1].body
        return web.Response(status=400) if marked else await accept(request)

    rig.answer = answer
    await rig.start()
    await rig.fetch(json=REQUEST, headers=KEY)
    await rig.recorded()
    assert caplog.messages[0].startswith("anthropic rejected a request")
