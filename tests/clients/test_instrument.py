"""What only `instrument` does. test_calls.py runs what it shares with `wrap`."""

import copy
import gc
import json
import os
import subprocess
import sys
import weakref
from types import ModuleType
from unittest import mock

import anthropic
import httpx
import httpx2
import openai
import pytest

import keepwarm
from keepwarm.clients import ambient, private
from keepwarm.clients.everywhere import _COVERS, _OUT_OF_REACH
from keepwarm.settings import Budgets
from tests.clients.sdks import KINDS, PATHS, each, for_kinds
from tests.clients.test_upkeep import hurried  # noqa: F401

pytestmark = pytest.mark.usefixtures("way")
CLAUDE = KINDS["Anthropic"]


def settings_for(kind, upstream, **more):
    providers = {"mock": {"base_url": upstream.url, "profile": kind.profile}}
    return keepwarm.Settings(providers=providers, ledger="off", **more)


@for_kinds(PATHS)
async def test_on_twice_off_and_on_again(kind, upstream, records):
    before = kind.make(upstream.url)
    await kind.ask(before)
    keepwarm.instrument(settings=settings_for(kind, upstream), tenant="a", label="first")
    keepwarm.instrument(label="second")
    after = kind.make(upstream.url)
    await kind.ask(before)
    with keepwarm.hints(session="s", tenant="b"):
        await kind.ask(after, stream=True)
    keepwarm.uninstrument()
    keepwarm.uninstrument()
    await kind.ask(before)
    await kind.ask(after)
    keepwarm.instrument(settings=settings_for(kind, upstream))
    await kind.ask(after)

    assert [(r.provider, r.session == "s", r.tenant, r.label) for r in records] == [
        ("mock", False, "a", "second"),
        ("mock", True, "b", "second"),
        ("mock", False, None, None),
    ]
    on = kind.edits
    assert [seen.edited for seen in upstream.seen] == [False, on, on, False, False, on]
    for client in before, after:
        await kind.close(client)


@pytest.mark.parametrize("wrap_first", [False, True])
@for_kinds(PATHS)
async def test_a_wrapped_clients_own_settings_and_hints_hold(kind, wrap_first, upstream, records):
    def instrument():
        settings = settings_for(kind, upstream, prompt_cache="off")
        keepwarm.instrument(settings=settings, tenant="all", label="app")

    if not wrap_first:
        instrument()
    own = keepwarm.Settings(prompt_cache="auto", ledger="off")
    client = keepwarm.wrap(kind.make(upstream.url), settings=own, tenant="own")
    if wrap_first:
        instrument()
    await kind.ask(client)
    keepwarm.uninstrument()
    await kind.ask(client)

    assert [(r.provider == "mock", r.tenant, r.label) for r in records] == [
        (True, "own", "app"),
        (False, "own", None),
    ]
    assert upstream.seen[0].edited == kind.edits
    await kind.close(client)


@for_kinds(PATHS)
async def test_the_process_budget_binds_wrapped_clients_too(kind, upstream, records):
    client = kind.make(upstream.url, retries=2)
    wrapped = keepwarm.wrap(kind.make(upstream.url), settings=keepwarm.Settings(keep_alive=False))
    budgets = Budgets(session_usd=0.000001)
    keepwarm.instrument(settings=settings_for(kind, upstream, budgets=budgets), session="s")
    await kind.ask(client)
    for each_client in client, wrapped:
        with pytest.raises(keepwarm.BudgetExceeded):
            await kind.ask(each_client)
        await kind.close(each_client)
    assert len(upstream.seen) == 1


@for_kinds(["Anthropic", "AsyncAnthropicBedrock", "genai-aiohttp", "boto3-converse"])
async def test_pings_go_through_the_client(kind, upstream, records, hurried):  # noqa: F811
    keepwarm.instrument(settings=settings_for(kind, upstream, keep_alive=True))
    client = kind.make(upstream.url)
    await kind.ask(client)
    await hurried(ambient.current.runtime, records)
    assert [record.kind for record in records] == ["call", "ping", "ping"]
    assert {seen.signature_ok for seen in upstream.seen} == {kind.signs or None}
    await kind.close(client)


async def test_a_call_under_way_outlives_uninstrument(upstream, records):
    class Interrupted(openai.OpenAI):
        def _prepare_request(self, request):  # between the edit and the sending
            keepwarm.uninstrument()

    kind = KINDS["OpenAI"]
    keepwarm.instrument(settings=settings_for(kind, upstream))
    with Interrupted(base_url=f"{upstream.url}/v1", api_key="dummy") as client:
        chunks = [chunk async for chunk in each(kind.send(client, True, None))]
    assert b"include_usage" in upstream.seen[0].body
    assert all(chunk.choices for chunk in chunks)
    assert records.wait_for(1)[0].usage.output


def test_openais_module_level_functions(upstream, records, monkeypatch):
    kind = KINDS["OpenAI"]
    given = {"base_url": f"{upstream.url}/v1/", "api_key": "dummy", "http_client": None}
    for name, value in (given | {"_client": None}).items():
        monkeypatch.setitem(vars(openai), name, value)
    keepwarm.instrument(settings=settings_for(kind, upstream))
    for _ in range(2):
        openai.chat.completions.create(**kind.arguments())
    openai.http_client.close()
    assert [seen.edited for seen in upstream.seen] == [True, True]
    assert len(records) == 2


@pytest.mark.parametrize("used_before", [False, True])
def test_geminis_interactions(used_before, upstream, records):
    kind = KINDS["genai"]
    upstream.refuse = lambda seen: 403

    def create():
        with pytest.raises(Exception, match="403"):
            client.interactions.create(model="gemini-2.5-flash", input="Hello")

    with kind.make(upstream.url) as client:
        if used_before:
            create()
        keepwarm.instrument(settings=settings_for(kind, upstream))
        create()
        keepwarm.uninstrument()
        create()
    assert [record.status for record in records] == [403]


def test_other_traffic_is_left_alone(upstream, records):
    keepwarm.instrument(settings=settings_for(CLAUDE, upstream))
    body = json.dumps(CLAUDE.arguments()).encode()
    for library in httpx, httpx2:
        with library.Client() as shared:
            if library is httpx2:
                anthropic.Anthropic(base_url=upstream.url, api_key="dummy", http_client=shared)
            shared.post(f"{upstream.url}/orders", content=body, headers={"x-keepwarm-a": "1"})
    assert [(s.body, s.headers["x-keepwarm-a"]) for s in upstream.seen] == [(body, "1")] * 2
    assert not records


async def test_a_client_holds_nothing_of_ours(upstream, records):
    keepwarm.instrument(settings=settings_for(CLAUDE, upstream))
    client = CLAUDE.make(upstream.url)
    http_client = vars(client)["_client"]
    for each_client in client.with_options(timeout=5), copy.copy(client):
        await CLAUDE.ask(each_client)
        assert vars(each_client)["_client"] is http_client
    assert client._client == http_client == client._client
    assert len(records) == 2
    client.close()
    gone = weakref.ref(client)
    del client, each_client
    gc.collect()
    assert gone() is None


async def test_a_programs_mocks_still_work(upstream, records):
    keepwarm.instrument(settings=settings_for(CLAUDE, upstream))
    client = CLAUDE.make(upstream.url)
    refuse = mock.patch.object(client._client, "send", side_effect=httpx2.ConnectError("no"))
    with refuse, pytest.raises(anthropic.APIConnectionError):
        await CLAUDE.ask(client)
    with mock.patch.object(client, "_client") as stand_in:
        assert client._client is stand_in
    assert not upstream.seen
    await CLAUDE.ask(client)
    assert [record.status for record in records] == [None, 200]
    client.close()


@pytest.mark.parametrize("name", [name for name in _COVERS if name not in _OUT_OF_REACH])
def test_an_sdk_with_other_internals_gets_a_warning(name, caplog):
    module = ModuleType(name)
    for kind in "BaseClient", "BaseApiClient", "HTTPHandler", "AsyncHTTPHandler", "SigV4Auth":
        setattr(module, kind, type(kind, (), {}))
    _COVERS[name](module)
    assert "is gone from this version" in caplog.text


async def test_a_client_with_other_internals_works(upstream, records, monkeypatch, caplog):
    keepwarm.instrument(settings=settings_for(CLAUDE, upstream))
    monkeypatch.setattr(private, "SIGN", "_renamed")
    with CLAUDE.make(upstream.url) as client:
        await CLAUDE.ask(client)
    assert len(records) == 1  # as a plain httpx call
    assert "cannot meter" in caplog.text


LATER = """
import tests.support.quick_start
import asyncio, sys
import keepwarm

finders = list(sys.meta_path)
keepwarm.instrument()
packages = {"anthropic", "openai", "google", "botocore", "boto3", "litellm", "httpx", "httpx2"}
assert not packages & {name.partition(".")[0] for name in sys.modules}

from tests.clients.sdks import KINDS

for name in "Anthropic", "AsyncOpenAI", "genai", "boto3-converse":
    asyncio.run(KINDS[name].ask(KINDS[name].make(sys.argv[1])))
assert "keepwarm" not in type(sys.modules["openai._base_client"].__spec__.loader).__module__
keepwarm.uninstrument()
assert not [f for f in sys.meta_path if f not in finders and "keepwarm" in type(f).__module__]
"""


def test_no_sdk_is_imported_and_a_later_one_is_covered(upstream):
    command = [sys.executable, "-c", LATER, upstream.url]
    environment = os.environ | {"KEEPWARM_LEDGER": "stdout"}
    rows = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert len(rows) == len(upstream.seen) == 4
    assert upstream.seen[0].edited
