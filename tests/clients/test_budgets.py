"""Budgets under real SDKs, many calls at once, and a row that is safe before its reply ends."""

import asyncio
import sqlite3
import subprocess
import threading
from contextlib import closing, nullcontext
from decimal import Decimal

import aiohttp
import httpx
import pytest

import keepwarm
from keepwarm.engine.faults import never_left
from keepwarm.runtime.folders import data_dir
from tests.clients.sdks import KINDS, PATHS, each, either_way, for_kinds, settled
from tests.support import preloaded
from tests.support.redis import redis_running
from tests.support.servers import free_port

BURST = """
import asyncio, sys, anthropic, keepwarm

async def main(url, count):
    client = keepwarm.wrap(anthropic.AsyncAnthropic(base_url=url, api_key="dummy", max_retries=0))
    def call(n):
        messages = [{"role": "user", "content": f"{sys.argv[3]} {n} " + "some words. " * 1000}]
        return client.messages.create(model="claude-sonnet-4-6", max_tokens=50, messages=messages)
    print(flush=True)
    sys.stdin.readline()
    ends = await asyncio.gather(*map(call, range(count)), return_exceptions=True)
    kinds = {type(end).__name__ for end in ends}
    assert kinds <= {"Message", "BudgetExceeded"}, kinds

asyncio.run(main(sys.argv[1], int(sys.argv[2])))
"""


@pytest.mark.parametrize(("processes", "store"), [(1, "file"), (4, "file"), (4, "redis")])
def test_200_calls_at_once_pass_a_budget_by_one_at_the_most(
    upstream, tmp_path, monkeypatch, processes, store
):
    monkeypatch.setenv("KEEPWARM_BUDGETS__DAY_USD", "0.2")
    with redis_running(tmp_path) if store == "redis" else nullcontext() as redis:
        workers = []
        for n in range(processes):
            if redis:
                monkeypatch.setenv("KEEPWARM_HOME", str(tmp_path / f"machine-{n}"))
                monkeypatch.setenv("KEEPWARM_SHARED_STATE", redis.url)
                monkeypatch.setenv("KEEPWARM_SECRET", "s" * 32)
            command = [preloaded.python(), "-c", BURST, upstream.url, str(200 // processes), str(n)]
            workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.close()
        assert [worker.wait(120) for worker in workers] == [0] * processes
    bills = [bill.input_usd + bill.output * Decimal("15e-6") for bill in upstream.simulator.bills]
    assert Decimal("0.1") < sum(bills) <= Decimal("0.2") + max(bills)


@for_kinds([name for name in PATHS if KINDS[name].is_async])
@either_way
async def test_an_event_loop_never_waits_for_the_budgets_store(kind, connect, monkeypatch):
    from keepwarm.sharing.counters import SharedCounters

    threads = []
    for name in "read", "add":

        def spy(*arguments, method=getattr(SharedCounters, name)):  # noqa: B008
            threads.append(threading.current_thread())
            return method(*arguments)

        monkeypatch.setattr(SharedCounters, name, spy)
    client = connect(kind, budgets={"day_usd": 100})
    for stream in False, True:
        await kind.ask(client, stream=stream)
    assert len(threads) == 6
    assert threading.current_thread() not in threads


async def test_a_locked_store_refuses_no_call_and_lifts_no_budget(connect, upstream):
    kind = KINDS["AsyncAnthropic"]
    client = connect(kind, budgets={"day_tokens": 15_000})
    await kind.ask(client)
    with closing(sqlite3.connect(data_dir() / "budgets.db", isolation_level=None)) as shell:
        shell.execute("BEGIN IMMEDIATE")
        await kind.ask(client)
        await kind.ask(client)
    with pytest.raises(keepwarm.BudgetExceeded):
        await kind.ask(client)


@for_kinds(PATHS)
@either_way
async def test_a_provider_that_cannot_be_reached_uses_up_no_budget(
    kind, connect, records, monkeypatch
):
    monkeypatch.setattr("random.randint", lambda *_: -1)  # google-genai then retries at once
    client = connect(kind, url=f"http://127.0.0.1:{free_port()}", budgets={"day_tokens": 1})
    for _ in range(2):
        with pytest.raises(Exception, match=r"(?i)connect") as failure:
            await kind.ask(client)
        assert failure.type is not keepwarm.BudgetExceeded
    assert not any("budget_estimated" in record.flags for record in records)


async def test_a_cancelled_call_counts_by_estimate(connect, upstream, records):
    kind, upstream.hold_at = KINDS["AsyncAnthropic"], "head"
    client = connect(kind, budgets={"day_tokens": 1000})
    task = asyncio.create_task(kind.ask(client))
    await asyncio.to_thread(upstream.holding.wait, 10)
    task.cancel()
    await asyncio.wait([task])
    with pytest.raises(keepwarm.BudgetExceeded, match=r"\(budgets.day_tokens\), so"):
        await kind.ask(client)
    assert ["budget_estimated" in record.flags for record in records] == [True]


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as caught:
        await task
    return caught.value


async def test_a_call_that_is_cancelled_as_it_waits_for_a_connection_is_free(
    connect, upstream, records
):
    kind, upstream.hold_at, leaving = KINDS["AsyncAnthropic"], "head", asyncio.Queue()
    httpx2 = pytest.importorskip("httpx2")
    limits, hooks = httpx2.Limits(max_connections=1), {"request": [leaving.put]}
    pool = httpx2.AsyncClient(limits=limits, event_hooks=hooks, trust_env=False)
    client = connect(kind, budgets={"day_tokens": 10**6}, http_client=pool)
    first = asyncio.create_task(kind.ask(client))
    await asyncio.to_thread(upstream.holding.wait, 10)
    second = asyncio.create_task(kind.ask(client))
    for _ in range(2):
        await leaving.get()
    for task in second, first:
        await turns_of_the_loop()
        await cancelled(task)
    assert [record.budgeted.tokens > 0 for record in records] == [False, True]


async def turns_of_the_loop():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    "one_connection",
    [
        lambda: httpx.AsyncClient(limits=httpx.Limits(max_connections=1), trust_env=False),
        lambda: aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1)),
    ],
    ids=["httpx", "aiohttp"],
)
async def test_a_wait_for_a_connection_is_told_from_a_wait_for_a_reply(upstream, one_connection):
    upstream.hold_at = "head"
    async with one_connection() as client:

        async def post():
            await client.post(f"{upstream.url}/v1/messages", json={})

        first = asyncio.create_task(post())
        await asyncio.to_thread(upstream.holding.wait, 10)
        second = asyncio.create_task(post())
        await turns_of_the_loop()
        assert [never_left(await cancelled(task)) for task in (second, first)] == [True, False]


@for_kinds([*PATHS, "OpenAI-responses"])
async def test_a_call_is_recorded_before_the_caller_has_its_last_event(kind, connect, records):
    stream = await settled(kind.send(connect(kind), True, None))
    recorded = [len(records) async for _ in each(stream)]
    assert recorded[-1] == 1
    assert records[0].usage.output
    assert not records[0].partial


@for_kinds(["OpenAI", "AsyncOpenAI"])
@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
async def test_a_caller_who_leaves_at_the_finish_reason_has_a_row_with_usage(
    kind, connect, records, options
):
    create = connect(kind).chat.completions.create
    stream = await settled(create(**kind.arguments(), stream=True, **options))
    async for chunk in each(stream):
        if chunk.choices and chunk.choices[0].finish_reason:
            assert [bool(record.usage.output) for record in records] == [True]
            break
    else:
        pytest.fail("no finish_reason")
    await settled(stream.close())
