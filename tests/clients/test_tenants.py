"""One client, wrapped for each tenant: every copy keeps its own hints and settings."""

import asyncio
import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from google import genai

import keepwarm
from keepwarm.clients.attempt import Hook, run_now
from tests.clients.sdks import KINDS, PATHS, for_kinds

SYNC = ["genai", "boto3-converse"]
CONVERSE = KINDS["boto3-converse"]
MODEL = "gemini-2.5-flash"


def session_of(record):
    """The session that was given, and not one that keepwarm made up."""
    return None if re.fullmatch("[0-9a-f]{16}", record.session or "") else record.session


def live_hooks():
    gc.collect()
    return sum(type(thing) is Hook for thing in gc.get_objects())


@pytest.fixture
async def original(kind, upstream):
    client = kind.make(upstream.url)
    yield client
    await kind.close(client)


@pytest.fixture
def named(kind, upstream):
    """Settings that can be told apart by the provider's name in a record."""
    return lambda name: keepwarm.Settings(
        ledger="off", providers={name: {"base_url": upstream.url, "profile": kind.profile}}
    )


@pytest.mark.parametrize("stream", [False, True])
@for_kinds([*PATHS, "genai-vertex", "genai-vertex-aiohttp"])
async def test_each_copy_keeps_its_own(kind, stream, original, named, records):
    a = keepwarm.wrap(original, tenant="a", session="of-a", settings=named("first"))
    b = keepwarm.wrap(original, tenant="b", settings=named("second"))
    plain = keepwarm.wrap(original)
    later = keepwarm.wrap(a, session="later")
    for count, client in enumerate((a, b, later, a, plain), 1):
        assert type(client) is type(original)
        await kind.ask(client, stream=stream)
        records.wait_for(count)
    assert [(r.tenant, session_of(r), r.provider) for r in records[:4]] == [
        ("a", "of-a", "first"),
        ("b", None, "second"),
        ("a", "later", "first"),
        ("a", "of-a", "first"),
    ]
    assert (records[4].tenant, session_of(records[4])) == (None, None)
    assert records[4].provider not in ("first", "second")


@for_kinds(SYNC)
def test_threads_that_wrap_for_each_request(kind, original, records):
    def serve(number):
        client = keepwarm.wrap(original, tenant=number)
        run_now(kind.ask(client))
        with keepwarm.hints(session=number):
            run_now(kind.ask(client))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(serve, range(12)))
    assert sorted(int(r.tenant) for r in records) == sorted([*range(12)] * 2)
    assert all(session_of(r) in (None, r.tenant) for r in records)


@for_kinds(["genai-aiohttp", "genai-aio-httpx"])
async def test_chats_and_the_async_half_of_genai(kind, original, records):
    a, b = (keepwarm.wrap(original.aio, tenant=name) for name in "ab")
    chats = [client.chats.create(model=MODEL) for client in (a, b)]
    sync_chat = keepwarm.wrap(original, tenant="c").chats.create(model=MODEL)
    assert type(a) is genai.client.AsyncClient
    del a, b
    gc.collect()
    await asyncio.gather(*(chat.send_message("Hello") for chat in chats))
    list(sync_chat.send_message_stream("Hello"))
    assert sorted(record.tenant for record in records) == ["a", "b", "c"]


@for_kinds(PATHS)
async def test_the_original_is_left_alone(kind, original, named, upstream, records):
    first = keepwarm.wrap(original, tenant="a", settings=named("first"))
    await kind.ask(original)
    assert not records
    assert not upstream.seen[0].edited
    await kind.ask(first)
    await kind.ask(keepwarm.wrap(original))
    assert [(r.tenant, r.provider == "first") for r in records] == [("a", True), (None, False)]


@for_kinds(SYNC)
def test_copies_are_freed_and_outlive_the_original(kind, upstream, records):
    original = kind.make(upstream.url)
    client, dropped = keepwarm.wrap(original, tenant="kept"), []
    del original
    before = live_hooks()
    for number in range(500):
        client = keepwarm.wrap(client, session=number)
        dropped[:] = [weakref.ref(keepwarm.wrap(client, tenant=number))]
    assert dropped[0]() is None
    assert live_hooks() <= before
    run_now(kind.ask(client))
    assert [(record.tenant, record.session) for record in records] == [("kept", "499")]


@for_kinds(["genai"])
def test_closing_a_copy_closes_the_connections(kind, original):
    with keepwarm.wrap(original):
        assert not original._api_client._httpx_client.is_closed
    assert original._api_client._httpx_client.is_closed


@pytest.mark.filterwarnings("ignore::UserWarning")
@for_kinds(["genai"])
def test_modules_built_on_first_use_are_the_copys_own(kind, original):
    before = original.interactions
    assert keepwarm.wrap(original, tenant="a").interactions is not before


@for_kinds(["genai"])
def test_default_hint_headers_reach_every_copy(kind, upstream, records):
    original = kind.make(upstream.url, headers={"x-keepwarm-session": "default"})
    for name in "ab":
        run_now(kind.ask(keepwarm.wrap(original, tenant=name)))
    assert [(r.tenant, r.session) for r in records] == [("a", "default"), ("b", "default")]


@for_kinds(["boto3-converse"])
def test_boto3_keeps_patches_paginators_and_nested_calls(kind, original, upstream, records):
    plain, converse, traced = CONVERSE.make(upstream.url), original.converse, []
    other = keepwarm.wrap(plain, tenant="other")

    def tracing(**request):
        traced.append(CONVERSE.send(other, False, None))
        CONVERSE.send(plain, False, None)
        return converse(**request)

    original.converse = tracing
    a, _ = (keepwarm.wrap(original, tenant=name) for name in "ab")
    CONVERSE.send(a, False, None)
    assert len(traced) == 1
    assert [record.tenant for record in records] == ["other", "a"]
    with pytest.raises(a.exceptions.ClientError):
        list(a.get_paginator("list_async_invokes").paginate())
    assert upstream.seen[-1].path == "/async-invoke"
