"""A wrapped client whose base URL is a keepwarm proxy."""

import asyncio
import json
import re
from decimal import Decimal

import anthropic
import openai
import pytest
from aiohttp import web

import keepwarm
from keepwarm import Settings
from keepwarm.proxy import Proxy
from keepwarm.runtime import outer
from keepwarm.runtime.folders import data_dir
from tests.ledger.records import sql
from tests.support.calls import claude, gpt, markers, sse
from tests.support.redis import redis_running

TOKEN = "0123456789abcdef"
TENANTS = "SELECT tenant FROM keepwarm_calls"


@pytest.fixture(autouse=True)
def no_proxy_is_remembered():
    outer._receipts.clear()
    outer._has_own_edits.cache_clear()


def wrapped(url, headers=None, **options):
    client = anthropic.AsyncAnthropic(
        base_url=url, api_key="dummy", default_headers=headers, max_retries=0
    )
    return keepwarm.wrap(client, **options)


async def calls_until_refused(client, refusal):
    for count in range(20):
        try:
            await client.messages.create(**claude())
        except refusal:
            return count
    return None


async def tokens_used(rig, limit="day_tokens", store=None, **hints):
    """What the shared total has, as the refusal of a direct call gives it."""
    settings = Settings(budgets={limit: 0}, **(store or {}))
    async with wrapped(rig.upstream, settings=settings, **hints) as client:
        with pytest.raises(keepwarm.BudgetExceeded) as refusal:
            await client.messages.create(**claude())
    return int(re.search(r"used ([\d,]+) of", str(refusal.value))[1].replace(",", ""))


async def give_up_waiting(rig, client):
    """One call that reaches the provider and gets no reply."""
    rig.answer = lambda _: asyncio.Event().wait()
    seen, recorded = len(rig.seen), len(rig.records)
    call = asyncio.create_task(client.messages.create(**claude()))
    await rig.until(lambda: len(rig.seen) > seen)
    call.cancel()
    await asyncio.gather(call, return_exceptions=True)
    await rig.recorded(recorded + 1)


def tokens_of(record):
    return record.usage.total_input + record.usage.output


async def test_the_proxy_gets_the_hints_and_makes_the_only_row(rig):
    await rig.start(ledger=None)
    async with wrapped(f"{rig.url}/anthropic", {"x-keepwarm-tenant": "acme"}) as client:
        with keepwarm.hints(session="ticket 7"):
            await client.messages.create(**claude())
    assert keepwarm.session_totals("ticket 7").calls == 1
    assert [(record.tenant, bool(record.markers)) for record in rig.records] == [("acme", True)]
    assert len(markers(rig.seen[0].body)) == len(rig.records[0].markers)
    assert not [name for name in rig.seen[0].headers if "keepwarm" in name.lower()]


async def test_a_proxy_that_keeps_no_rows_leaves_them_to_the_client(rig):
    await rig.start(ledger="off")
    async with wrapped(f"{rig.url}/anthropic", session="s") as client:
        await client.messages.create(**claude())
    assert keepwarm.session_totals("s").calls == 1


async def test_a_token_reaches_the_proxy_on_every_path_and_goes_no_further(rig, monkeypatch):
    monkeypatch.setattr(outer, "_is_announced", lambda *_: False)  # as on another machine
    await rig.start(proxy={"token": TOKEN})
    async with wrapped(f"{rig.url}/anthropic", {"x-keepwarm-token": TOKEN}, tenant="t") as client:
        await client.messages.create(**claude())
        await client.get("/v1/models", cast_to=object)
        await client.with_options(timeout=9).messages.create(**claude())
    assert [record.tenant for record in rig.records] == ["t", "t"]
    assert [TOKEN in json.dumps(dict(seen.headers)) for seen in rig.seen] == [False] * 3


async def test_a_proxy_that_gave_no_sign_is_known_by_its_first_reply(rig, monkeypatch):
    monkeypatch.setattr(outer, "_is_announced", lambda *_: False)
    await rig.start(ledger=None)
    async with wrapped(f"{rig.url}/anthropic", session="s") as client:
        for _ in range(3):
            await client.messages.create(**claude())
    assert [record.session == "s" for record in rig.records] == [False, True, True]
    assert keepwarm.session_totals("s").calls == 2


async def test_a_local_gateway_with_a_like_path_gets_no_hints(rig):
    async with wrapped(f"{rig.upstream}/anthropic", tenant="acme") as client:
        await client.messages.create(**claude())
    assert not [name for name in rig.seen[0].headers if "keepwarm" in name.lower()]


@pytest.mark.parametrize("proxys", [{}, {"day_usd": 100}], ids=["alone", "beside the proxy's"])
async def test_the_programs_own_budget_holds_and_counts_each_call_once(rig, proxys):
    await rig.start(budgets=proxys)
    own = Settings(budgets={"day_tokens": 10_000, "day_usd": Decimal(100)})
    async with wrapped(f"{rig.url}/anthropic", settings=own) as client:
        sent = await calls_until_refused(client, keepwarm.BudgetExceeded)
    each = rig.records[0].usage.total_input + rig.records[0].usage.output
    assert sent == -(-10_000 // each)


async def test_a_lone_call_is_not_refused_by_the_proxy_for_its_own_reservation(rig):
    budgets = {"day_usd": Decimal("0.10")}
    await rig.start(budgets=budgets)
    async with wrapped(f"{rig.url}/anthropic", settings=Settings(budgets=budgets)) as client:
        await client.messages.create(**claude(max_tokens=20_000))
    assert len(rig.seen) == 1


async def test_a_client_with_another_ledger_and_lifetime_keeps_both(rig):
    await rig.start(ledger=None)
    own = Settings(ledger="own.db", prompt_cache_ttl="1h")
    async with wrapped(f"{rig.url}/anthropic", settings=own, tenant="t") as client:
        await client.messages.create(**claude())
    keepwarm.flush()
    assert set(markers(rig.seen[0].body).values()) == {"1h"}
    assert [sql(data_dir() / name, TENANTS) for name in ("own.db", "ledger.db")] == [[("t",)]] * 2


async def test_a_token_does_not_make_a_proxy_of_a_provider(rig):
    async with wrapped(rig.upstream, {"x-keepwarm-token": TOKEN}, tenant="acme") as client:
        await client.messages.create(**claude())
    assert markers(rig.seen[0].body)
    assert not [name for name in rig.seen[0].headers if "keepwarm" in name.lower()]
    url = "https://api.deepseek.com/anthropic/v1/messages"
    assert outer.relayed(url, {"x-keepwarm-token": TOKEN}, Settings()) is None


async def test_the_programs_budget_gets_the_usage_of_a_chat_stream(rig):
    async def answer(_):
        stop = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        usage = {"choices": [], "usage": {"prompt_tokens": 3000, "completion_tokens": 20_000}}
        return web.Response(body=sse(stop, usage, "[DONE]"), content_type="text/event-stream")

    rig.answer = answer
    await rig.start()
    bare = openai.AsyncOpenAI(base_url=f"{rig.url}/openai/v1", api_key="dummy")
    async with keepwarm.wrap(bare, settings=Settings(budgets={"day_tokens": 20_000})) as client:
        stream = await client.chat.completions.create(**gpt(stream=True))
        assert [len(chunk.choices) async for chunk in stream] == [1]
        with pytest.raises(keepwarm.BudgetExceeded, match="23,000"):
            await client.chat.completions.create(**gpt(stream=True))


async def test_a_proxy_in_front_of_another_counts_and_records_a_call_once(rig):
    shared = {"ledger": None, "budgets": {"day_usd": Decimal("0.10")}}
    await rig.start(**shared)
    front = Proxy(Settings(providers={"anthropic": {"base_url": f"{rig.url}/anthropic"}}, **shared))
    await front.start()
    try:
        async with wrapped(f"{front.url}/anthropic", tenant="t") as client:
            await client.messages.create(**claude(max_tokens=20_000))
    finally:
        await front.stop(0)
    keepwarm.flush()
    assert sql(data_dir() / "ledger.db", TENANTS) == [("t",)]


@pytest.mark.parametrize("sign", ["port", "run"])
async def test_a_first_call_that_gets_no_reply_has_one_row_and_one_charge(rig, monkeypatch, sign):
    budgets = {"day_tokens": 10**6}
    await rig.start(ledger=None, budgets=budgets)
    if sign == "run":
        monkeypatch.setattr(outer, "_is_announced", lambda *_: False)
        monkeypatch.setenv(outer.OUTER, json.dumps({f"{rig.url}/anthropic": rig.upstream}))
    async with wrapped(f"{rig.url}/anthropic", settings=Settings(budgets=budgets)) as client:
        await give_up_waiting(rig, client)
    await rig.proxy.stop()
    keepwarm.flush()
    assert len(sql(data_dir() / "ledger.db", TENANTS)) == 1
    assert 0 < await tokens_used(rig) < 2 * rig.records[0].estimated_input


async def test_a_distant_proxy_is_taken_to_share_the_servers(rig, monkeypatch, postgres, tmp_path):
    monkeypatch.setattr(outer, "_is_announced", lambda *_: False)
    with redis_running(tmp_path) as redis:
        store = {"shared_state": redis.url, "secret": "dummy", "ledger": postgres.url}
        shared = {**store, "budgets": {"day_tokens": 10**6}}
        await rig.start(proxy={"token": TOKEN}, **shared)
        options = {"settings": Settings(**shared), "session": "s"}
        async with wrapped(f"{rig.url}/anthropic", {"x-keepwarm-token": TOKEN}, **options) as ours:
            await give_up_waiting(rig, ours)
        await rig.proxy.stop()
        assert keepwarm.session_totals("s").calls == 1
        assert 0 < await tokens_used(rig, store=store) < 2 * rig.records[0].estimated_input


async def test_a_session_pays_once_through_two_proxies(rig):
    await rig.start()
    budgets = {"session_tokens": 3000}  # a call has about 2,000
    anthropic_at = {"anthropic": {"base_url": f"{rig.url}/anthropic"}}
    front = Proxy(Settings(providers=anthropic_at, budgets=budgets))
    await front.start()
    try:
        own = Settings(budgets=budgets)
        async with wrapped(f"{front.url}/anthropic", settings=own, session="s") as client:
            assert await calls_until_refused(client, keepwarm.BudgetExceeded) == 2
    finally:
        await front.stop(0)


async def test_a_call_with_no_reply_is_in_the_stores_that_the_proxy_lacks(rig):
    await rig.start(ledger="off")
    own = Settings(budgets={"day_tokens": 10**6})
    async with wrapped(f"{rig.url}/anthropic", settings=own, session="s") as client:
        await give_up_waiting(rig, client)
    assert keepwarm.session_totals("s").calls == 1
    assert await tokens_used(rig) > 0


async def test_a_call_to_a_proxy_that_has_stopped_has_the_clients_row(rig):
    await rig.start(ledger=None)
    async with wrapped(f"{rig.url}/anthropic", session="s") as client:
        await client.messages.create(**claude())
    await rig.proxy.stop()
    async with wrapped(f"{rig.url}/anthropic", session="s") as client:
        with pytest.raises(anthropic.APIConnectionError):
            await client.messages.create(**claude())
    assert keepwarm.session_totals("s").calls == 2


async def test_a_tenant_pays_once_for_the_call_that_found_the_proxy(rig, monkeypatch):
    monkeypatch.setattr(outer, "_is_announced", lambda *_: False)
    budgets = {"day_tokens": 10**6, "tenant_tokens": 10**6}
    await rig.start(budgets=budgets)
    own = Settings(budgets=budgets)
    async with wrapped(f"{rig.url}/anthropic", settings=own, tenant="t") as client:
        for _ in range(2):
            await client.messages.create(**claude())
    spent = sum(map(tokens_of, rig.records))
    assert await tokens_used(rig) == await tokens_used(rig, "tenant_tokens", tenant="t") == spent


async def test_a_proxy_that_counts_tokens_does_not_hide_dollars_from_its_client(rig):
    await rig.start(budgets={"day_tokens": 10**6})
    own = Settings(budgets={"day_usd": Decimal("0.000001")})
    async with wrapped(f"{rig.url}/anthropic", settings=own) as client:
        assert await calls_until_refused(client, keepwarm.BudgetExceeded) == 1


async def test_no_header_spares_a_client_the_proxys_row_or_charge(rig):
    await rig.start(ledger=None, budgets={"day_tokens": 10**6})
    receipt = (await rig.fetch(json=claude())).headers["x-keepwarm-receipt"]
    await rig.fetch(json=claude(), headers={"x-keepwarm-receipt": receipt})
    await rig.proxy.stop()
    assert len(sql(data_dir() / "ledger.db", TENANTS)) == 2
    assert await tokens_used(rig) == sum(map(tokens_of, rig.records))
