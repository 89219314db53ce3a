"""What a client does under keepwarm, with the real SDKs against a loopback upstream."""

import asyncio
import gc
import logging

import pytest

import keepwarm
from keepwarm.clients.attempt import settled
from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.settings import Budgets
from tests.clients.sdks import KINDS, PATHS, each, either_way, for_kinds
from tests.clients.upstream import listening, make_certificates, tunnel_to

pytestmark = either_way
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(autouse=True)
def retries_at_once(monkeypatch):
    for sdk in "anthropic", "openai":
        monkeypatch.setattr(f"{sdk}._base_client.INITIAL_RETRY_DELAY", 0)
    monkeypatch.setattr("botocore.retryhandler.delay_exponential", lambda **_: 0)
    monkeypatch.setattr("random.randint", lambda *_: -1)  # google-genai waits 1 s more than this


def assert_billed(records, upstream):
    def counts(usage):
        return usage.uncached, usage.cache_read, usage.cache_write, usage.output

    assert records
    assert [counts(r.usage) for r in records] == [counts(b) for b in upstream.simulator.bills]
    assert not any(record.partial for record in records)


async def failure_of(kind, client, **options):
    try:
        await kind.ask(client, **options)
    except Exception as error:
        return type(error)
    pytest.fail("the call went through")


async def bare(kind, url, action, **options):
    keepwarm.uninstrument()
    client = kind.make(url, **options)
    try:
        return await action(client)
    finally:
        await kind.close(client)


@for_kinds()
async def test_calls_are_cached_and_metered(kind, connect, upstream, records):
    client = connect(kind)
    await kind.ask(client)
    events = await kind.ask(client, stream=True, headers={"X-Keepwarm-Session": "s1"})

    assert_billed(records, upstream)
    assert records[1].usage.cache_read > 4000
    assert records[1].session == "s1"
    for seen in upstream.seen:
        assert seen.edited == kind.edits
        assert seen.signature_ok is (True if kind.signs else None)
        assert not [name for name in seen.headers if "keepwarm" in name]
    unwrapped = await bare(kind, upstream.url, lambda client: kind.ask(client, stream=True))
    assert list(map(type, events)) == list(map(type, unwrapped))
    assert upstream.seen[2].path == upstream.seen[1].path
    assert upstream.seen[2].headers.keys() <= upstream.seen[1].headers.keys()
    assert len(records) == 2


@streamed_or_not
@for_kinds([name for name, kind in KINDS.items() if kind.edits])
async def test_a_rejected_edit_is_withdrawn(kind, stream, connect, upstream, records):
    upstream.refuse = lambda seen: 400 if seen.edited else None
    await kind.ask(connect(kind), stream=stream, headers={"x-keepwarm-tenant": "t"})

    assert [seen.edited for seen in upstream.seen] == [True, False]
    assert upstream.seen[1].signature_ok is (True if kind.signs else None)
    assert "x-keepwarm-tenant" not in upstream.seen[1].headers
    assert [(r.status, "fallback" in r.flags) for r in records] == [(200, True)]


@streamed_or_not
@for_kinds(PATHS)
async def test_a_real_400_reaches_the_caller(kind, stream, connect, upstream, records):
    upstream.refuse = lambda seen: 400
    error = await failure_of(kind, connect(kind), stream=stream)
    assert len(upstream.seen) == 1 + kind.edits
    assert [record.status for record in records] == [400]
    assert (
        error.__name__ == (await bare(kind, upstream.url, lambda c: failure_of(kind, c))).__name__
    )


@streamed_or_not
@for_kinds(PATHS)
async def test_the_sdk_retries_a_429(kind, stream, connect, upstream, records):
    upstream.refuse = lambda seen: 429 if len(upstream.seen) == 1 else None
    await kind.ask(connect(kind, retries=1), stream=stream)
    assert [record.status for record in records] == [429, 200]
    assert upstream.seen[0].body == upstream.seen[1].body


@streamed_or_not
@for_kinds([name for name in PATHS if "boto3" not in name])  # botocore takes no gzip
async def test_compressed_replies(kind, stream, connect, upstream, records):
    upstream.gzip = True
    events = await kind.ask(connect(kind), stream=stream)
    assert_billed(records, upstream)
    assert len(events) == len(await bare(kind, upstream.url, lambda c: kind.ask(c, stream=stream)))


@for_kinds(PATHS)
async def test_each_broken_connection_is_one_record(kind, connect, upstream, records):
    upstream.hang_up = True
    error = await failure_of(kind, connect(kind, retries=1))
    assert [record.status for record in records] == [None] * len(upstream.seen)
    assert error is await bare(kind, upstream.url, lambda c: failure_of(kind, c), retries=1)


@for_kinds(PATHS)
async def test_the_users_timeout_holds_in_mid_stream(kind, connect, upstream, records):
    upstream.hold_at = 1
    client = connect(kind, timeout=0.4)
    error = await failure_of(kind, client, stream=True)
    assert "Timeout" in error.__name__
    assert [record.partial for record in records] == [True]


@for_kinds(PATHS)
async def test_the_users_proxy_and_ca_are_used(kind, connect, upstream, records, tmp_path):
    ca, tls = make_certificates(tmp_path)
    tunnels = []
    with listening(upstream.answer, tls) as url:
        port = int(url.rpartition(":")[2])
        with listening(tunnel_to(port, tunnels)) as proxy:
            await kind.ask(connect(kind, url=url, proxy=proxy, ca=ca))
        assert tunnels == [f"127.0.0.1:{port}"]
        assert_billed(records, upstream)
        await failure_of(kind, connect(kind, url=url, retries=1))
    assert len(upstream.seen) == 1


@for_kinds(PATHS)
async def test_a_stream_is_not_held_back(kind, connect, upstream, records):
    upstream.hold_at = 1
    events = each(await settled(kind.send(connect(kind), True, None)))
    await anext(events)
    assert upstream.holding.wait(10)
    assert not records
    upstream.release.set()
    assert [event async for event in events]
    assert_billed(records, upstream)


@pytest.mark.parametrize("leave", ["closed", "dropped"])
@for_kinds(PATHS)
async def test_a_stream_left_early_is_partial(kind, leave, connect, upstream, records):
    upstream.hold_at = 1
    stream = await settled(kind.send(connect(kind), True, None))
    await settled(anext(aiter(stream)) if kind.is_async else next(iter(stream)))
    if leave == "closed":
        await settled((getattr(stream, "close", None) or stream.aclose)())
    del stream
    for _ in range(20):  # async generators are closed by the loop, a layer at a time
        if not records:
            gc.collect()
            await asyncio.sleep(0.01)
    assert [(r.status, r.partial) for r in records.wait_for(1)] == [(200, True)]


@pytest.mark.parametrize("hold_at", ["head", 1])
@for_kinds([name for name in PATHS if KINDS[name].is_async])
async def test_a_cancelled_task_is_recorded(kind, hold_at, connect, upstream, records):
    upstream.hold_at = hold_at
    task = asyncio.create_task(kind.ask(connect(kind), stream=True))
    await asyncio.to_thread(upstream.holding.wait, 10)
    await asyncio.sleep(0.05)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(records) == 1
    assert records[0].partial or records[0].status is None


@streamed_or_not
@for_kinds(PATHS)
async def test_a_spent_budget_is_not_retried(kind, stream, connect, upstream, monkeypatch):
    client = connect(kind, retries=3, budgets=Budgets(day_tokens=10))
    await kind.ask(client)
    prepare, prepared = Engine.prepare, []
    monkeypatch.setattr(Engine, "prepare", lambda *a, **k: prepared.append(1) or prepare(*a, **k))
    assert await failure_of(kind, client, stream=stream) is keepwarm.BudgetExceeded
    assert len(prepared) == len(upstream.seen) == 1


@pytest.mark.parametrize("step", ["prepare", "start", "fallback", "feed", "drain", "finish"])
@for_kinds(["Anthropic", "genai-aiohttp", "boto3-converse"])
async def test_a_fault_of_ours_breaks_no_call(kind, step, connect, upstream, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise ValueError("a secret")

    monkeypatch.setattr(Engine if step == "prepare" else Call, step, fail)
    with caplog.at_level(logging.WARNING, "keepwarm"):
        assert await kind.ask(connect(kind), stream=True, headers={"x-keepwarm-session": "s"})
    [seen] = upstream.seen
    assert "x-keepwarm-session" not in seen.headers
    assert seen.edited == (kind.edits and step != "prepare")
    assert "ValueError" in caplog.text
    assert "a secret" not in caplog.text


@for_kinds(PATHS)
async def test_wrapping_twice_is_wrapping_once(kind, connect, upstream, records):
    once = connect(kind, hints={"session": "old", "tenant": "acme"})
    twice = keepwarm.wrap(once, session="new")
    assert type(twice) is type(once)
    await kind.ask(twice)
    with keepwarm.hints(session="block"):
        await kind.ask(twice)
    assert [(r.session, r.tenant) for r in records] == [("new", "acme"), ("block", "acme")]
    assert {record.provider for record in records} == {"mock"}
