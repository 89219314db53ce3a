"""The real SDKs, wrapped or behind the proxy, against the simulator on loopback."""

import asyncio
import gzip
import json
import subprocess
from contextlib import asynccontextmanager
from decimal import Decimal
from threading import current_thread
from urllib.request import Request, urlopen

import anthropic
import httpx2
import openai
import pytest
from click.testing import CliRunner

import keepwarm
from keepwarm import Settings
from keepwarm.cli import app
from keepwarm.engine.batch_marking import BatchMarker
from keepwarm.ledger.totals import Selection, summarize
from keepwarm.proxy import Proxy
from keepwarm.runtime.archive import Archive
from keepwarm.runtime.folders import data_dir
from keepwarm.settings import Budgets, ProxySettings
from keepwarm.sharing.learned import Batch, pack
from keepwarm.simulator import Simulator
from keepwarm.tools.replay.sources import from_ledger
from tests.support import preloaded
from tests.support.batches import (
    CREATE,
    KEY,
    body_of,
    jsonl,
    markers,
    output,
    questions,
    requests,
)
from tests.support.redis import redis_running

OUTPUT_PRICE = Decimal("7.5e-6")


@pytest.fixture
def provider():
    seen = []
    simulator = Simulator(reply=seen.append, batch_hit_rate=0.9)
    with simulator.serve() as simulator.url:
        simulator.seen = seen
        yield simulator


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "calls.db"


@asynccontextmanager
async def proxy_for(provider, ledger, **more):
    providers = {"anthropic": {"base_url": provider.url}}
    proxy = Proxy(Settings(providers=providers, ledger=str(ledger), **more))
    await proxy.start()
    try:
        yield f"{proxy.url}/anthropic"
    finally:
        await proxy.stop(1)


def client_for(url, ledger=None, kind=anthropic.Anthropic):
    client = kind(base_url=url, api_key="dummy", max_retries=0)
    return keepwarm.wrap(client, settings=Settings(ledger=str(ledger))) if ledger else client


def create_and_read(client, count, beta=False):
    batches = (client.beta if beta else client).messages.batches
    headers = {"x-keepwarm-tenant": "acme"}
    batch = batches.create(requests=requests(questions(count)), extra_headers=headers)
    partly = batches.results(batch.id)
    next(partly)
    partly.close()
    for _ in range(2):
        assert [each.result.type for each in batches.results(batch.id)] == ["succeeded"] * count
    client.close()


def assert_billed(provider, ledger, count):
    keepwarm.flush()
    assert len(provider.seen) == count
    assert [markers(each) for each in provider.seen[:20]] == [{"system[0]": "5m"}] * min(count, 20)
    totals, bill = (
        summarize([ledger], Selection(tenant="acme"), by="model").totals,
        provider.total(),
    )
    assert totals.cost == bill.input_usd + bill.output * OUTPUT_PRICE
    assert summarize([ledger], Selection(), by="model").totals.calls == count


@pytest.mark.parametrize(("count", "beta"), [(1000, False), (20, True)])
def test_through_wrap(provider, ledger, count, beta):
    create_and_read(client_for(provider.url, ledger), count, beta)
    assert_billed(provider, ledger, count)


async def test_through_wrap_on_an_event_loop(provider, ledger, monkeypatch):
    threads, mark = [], BatchMarker.mark
    monkeypatch.setattr(
        BatchMarker, "mark", lambda *args: threads.append(current_thread()) or mark(*args)
    )
    async with client_for(provider.url, ledger, anthropic.AsyncAnthropic) as client:
        with keepwarm.hints(tenant="acme"):
            batch = await client.messages.batches.create(requests=requests(questions(20)))
        for _ in range(2):
            assert (
                len([each async for each in await client.messages.batches.results(batch.id)]) == 20
            )
    assert_billed(provider, ledger, 20)
    assert [thread is current_thread() for thread in threads] == [False]


@pytest.mark.parametrize(("count", "wrapped"), [(1000, False), (20, True)])
async def test_through_the_proxy(provider, ledger, count, wrapped):
    async with proxy_for(provider, ledger) as url:
        await asyncio.to_thread(create_and_read, client_for(url, wrapped and ledger), count)
    assert_billed(provider, ledger, count)


def ask(url, body=None, headers=()):
    with urlopen(Request(url, body, KEY | dict(headers)), timeout=30) as reply:
        return reply.read()


async def test_a_plain_http_client_is_led_back_through_the_proxy(provider, ledger):
    def use(url):
        headers = {"x-keepwarm-tenant": "acme", "content-encoding": "gzip"}
        created = json.loads(ask(url, gzip.compress(body_of(questions(5))), headers))
        state = f"{url}/{created['id']}"
        from_afar = json.loads(ask(state, headers={"x-forwarded-proto": "https"}))
        assert from_afar["results_url"].startswith(provider.url)
        assert json.loads(ask(state))["results_url"] == f"{state}/results"
        ask(f"{state}/results")

    async with proxy_for(provider, ledger) as url:
        await asyncio.to_thread(use, f"{url}/v1/messages/batches")
    assert_billed(provider, ledger, 5)


async def test_the_link_that_an_sdk_is_given_can_be_fetched_without_it(provider, ledger):
    def use(url):
        with client_for(url) as client:
            batches, acme = client.messages.batches, {"x-keepwarm-tenant": "acme"}
            name = batches.create(requests=requests(questions(5)), extra_headers=acme).id
            assert len(ask(batches.retrieve(name).results_url).splitlines()) == 5
            from_afar = batches.retrieve(name, extra_headers={"x-forwarded-proto": "https"})
            assert from_afar.results_url == f"/v1/messages/batches/{name}/results"

    async with proxy_for(provider, ledger) as url:
        await asyncio.to_thread(use, url)
    assert_billed(provider, ledger, 5)


@pytest.mark.parametrize(("count", "is_marked"), [(150, True), (250, False)])
async def test_the_limit_on_a_model_call_refuses_no_batch(provider, ledger, count, is_marked):
    async with proxy_for(provider, ledger, proxy=ProxySettings(max_body_mb=1)) as url:
        await asyncio.to_thread(create_and_read, client_for(url), count)
    assert any(map(markers, provider.seen)) is is_marked
    assert summarize([ledger], Selection(tenant="acme"), by="model").totals.calls == count


def test_a_wrapped_client_falls_back(ledger):
    simulator, bodies = Simulator(), []

    def answer(request):
        bodies.append(request.content)
        if b"cache_control" in request.content:
            return httpx2.Response(400, json={})
        reply = simulator.respond(str(request.url), request.headers, request.content)
        return httpx2.Response(200, headers=reply.headers, content=reply.body)

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = anthropic.Anthropic(base_url="http://127.0.0.1:9", api_key="dummy", http_client=http)
    batch = keepwarm.wrap(client).messages.batches.create(requests=requests(questions(5)))
    assert (batch.request_counts.processing, len(bodies)) == (5, 2)


def test_openais_output_file_counts_once_streamed_or_whole(ledger):
    file = jsonl(map(output, range(3)))
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=iter([file])))
    client = openai.OpenAI(
        base_url="http://127.0.0.1:9/v1",
        api_key="dummy",
        http_client=httpx2.Client(transport=transport),
    )
    client = keepwarm.wrap(client, settings=Settings(ledger=str(ledger)))
    assert client.files.content("file-1").content == file
    with client.files.with_streaming_response.content("file-1") as reply:
        assert reply.read() == file
    keepwarm.flush()
    totals = summarize([ledger], Selection(), by="model").totals
    assert (totals.calls, totals.cost) == (3, Decimal("0.009"))


@pytest.mark.parametrize("count", [5, 250])
async def test_the_proxy_refuses_a_batch_of_any_size_once_a_budget_is_used_up(
    provider, ledger, count
):
    limits = {"budgets": Budgets(day_tokens=1000), "proxy": ProxySettings(max_body_mb=1)}
    async with proxy_for(provider, ledger, **limits) as url:
        await asyncio.to_thread(create_and_read, client_for(url), 2)
        with pytest.raises(anthropic.APIStatusError, match="has used"):
            await asyncio.to_thread(create_and_read, client_for(url), count)
    assert len(provider.seen) == 2


READER = """
import sys, anthropic, keepwarm
client = anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy")
client = keepwarm.wrap(client, settings=keepwarm.Settings(ledger=sys.argv[2]))
heard = []
keepwarm.subscribe(heard.append)
list(client.messages.batches.results(sys.argv[3]))
print(sum(event.type == "token_usage" for event in heard))
"""


def test_other_processes_count_results_once_and_for_their_creator(provider, ledger):
    with client_for(provider.url, ledger) as client, keepwarm.hints(tenant="acme"):
        batch = client.messages.batches.create(requests=requests(questions(5)))
    keepwarm.flush()
    command = [preloaded.python(), "-c", READER, provider.url, ledger, batch.id]
    assert [int(subprocess.check_output(command, timeout=90)) for _ in range(2)] == [5, 0]
    assert_billed(provider, ledger, 5)
    with pytest.raises(keepwarm.KeepwarmError):
        from_ledger(ledger, None, None, Settings())  # `replay` has no times to go by


@pytest.mark.parametrize("option", [["--tenant", "gone-inc"], ["--before", "2999-01-01"]])
def test_prune_leaves_no_name_that_a_batch_was_made_under(provider, option, tmp_path):
    with keepwarm.wrap(client_for(provider.url)) as client:
        batches, names = client.messages.batches, []
        for name in "gone", "kept":
            with keepwarm.hints(tenant=f"{name}-inc", session=f"{name}-s", label=f"{name}-l"):
                names.append(batches.create(requests=requests(questions(2))).id)
        client.messages.create(**questions(1)[0])
        keepwarm.flush()
        shipped = tmp_path / "shipped"
        for command in ["learned", "save", str(shipped)], ["prune", *option, "--yes"]:
            assert CliRunner().invoke(app, command).exit_code == 0
        keepwarm.flush()  # this process goes on, and must not bring the names back
        for name in names:
            list(batches.results(name))
    keepwarm.flush()
    assert b"kept-" not in shipped.read_bytes()
    files = [path for path in data_dir().rglob("*") if path.is_file()]
    assert [path.name for path in files if b"gone-" in path.read_bytes()] == []
    tenants = dict(summarize([data_dir() / "ledger.db"], Selection(), by="tenant").groups)
    kept = {"kept-inc": 2, None: 3} if "--tenant" in option else {None: 4}
    assert {name: totals.calls for name, totals in tenants.items()} == kept


async def test_metrics_count_floors_and_give_a_batch_no_duration(provider, ledger):
    def use(url):
        create_and_read(client_for(url), 3)
        return ask(url.replace("/anthropic", "/metrics")).decode()

    async with proxy_for(provider, ledger) as url:
        metrics = await asyncio.to_thread(use, url)
    assert "keepwarm_call_seconds_count 0.0" in metrics
    assert 'floor_calls_total{model="claude-sonnet-4-6",provider="anthropic"} 0.0' in metrics


def test_a_fleet_forgets_a_pruned_name_too(tmp_path):
    with redis_running(tmp_path) as server, server.client() as redis:
        archive = Archive(Settings(shared_state=server.url, secret="s" * 40), tmp_path)
        engine = archive.new_engine()
        call = engine.prepare(CREATE, KEY | {"x-keepwarm-tenant": "acme"}, body_of(questions(2)))
        call.start(200, {})
        call.feed(b'{"id": "msgbatch_1"}')
        call.finish()
        archive.store.append(pack(Batch(b"name", [], engine.take_lessons())))
        [log] = redis.keys("*lessons")
        assert b"acme" in b"".join(redis.hvals(log))
        archive.forget_names("acme", None)
        assert b"acme" not in b"".join(redis.hvals(log))
