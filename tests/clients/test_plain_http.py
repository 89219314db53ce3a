"""Under `instrument`, model calls through an HTTP library, and those that cannot be seen."""

import json
import sys
import urllib.request

import aiohttp
import httpx
import httpx2
import pytest
import requests

import keepwarm
from keepwarm.cli import main
from keepwarm.clients import ambient
from keepwarm.proxy import Proxy
from tests.clients.sdks import KINDS
from tests.clients.test_upkeep import hurried  # noqa: F401

pytestmark = pytest.mark.usefixtures("way")
CLAUDE, GPT = KINDS["Anthropic"].arguments(), KINDS["OpenAI"].arguments()
KEY = {"X-Api-Key": "dummy"}


class OverHttpx:
    """Each of these raises for an error status as early as its library allows."""

    def __init__(self):
        self.client = httpx.Client(event_hooks={"response": [httpx.Response.raise_for_status]})

    async def lines(self, url, body, headers=KEY):
        with self.client.stream("POST", url, json=body, headers=headers) as response:
            return list(response.iter_lines())

    async def close(self):
        self.client.close()


class OverAsyncHttpx2:
    def __init__(self):
        self.client = httpx2.AsyncClient()

    async def lines(self, url, body, headers=KEY):
        response = await self.client.post(url, json=body, headers=headers)
        return response.raise_for_status().text.splitlines()

    async def close(self):
        await self.client.aclose()


class OverAiohttp:
    def __init__(self):
        self.client = aiohttp.ClientSession(raise_for_status=True)

    async def lines(self, url, body, headers=KEY):
        async with self.client.post(url, json=body, headers=headers) as response:
            return [line.decode().strip() async for line in response.content]

    async def close(self):
        await self.client.close()


class OverRequests(OverHttpx):
    def __init__(self):
        self.client = requests.Session()
        self.client.hooks["response"].append(lambda response, **_: response.raise_for_status())

    async def lines(self, url, body, headers=KEY):
        with self.client.post(url, json=body, headers=headers, stream=True) as response:
            return [line.decode() for line in response.iter_lines()]


class OverRawRequests(OverRequests):
    async def lines(self, url, body, headers=KEY):
        with self.client.post(url, json=body, headers=headers, stream=True) as response:
            return [line.decode().strip() for line in response.raw]


@pytest.fixture(params=[OverHttpx, OverAsyncHttpx2, OverAiohttp, OverRequests, OverRawRequests])
async def library(request):
    yield (made := request.param())
    await made.close()


def declare(upstream, profile="anthropic", **more):
    providers = {"mock": {"base_url": upstream.url, "profile": profile}}
    keepwarm.instrument(settings=keepwarm.Settings(providers=providers, **more))
    return f"{upstream.url}/v1/{'messages' if profile == 'anthropic' else 'chat/completions'}"


@pytest.mark.parametrize("gzip", [False, True])
async def test_calls_are_cached_and_recorded_once(library, upstream, records, gzip):
    url, upstream.gzip = declare(upstream), gzip
    for _ in range(2):
        lines = await library.lines(url, CLAUDE, KEY | {"x-keepwarm-tenant": "acme"})
    assert json.loads(lines[0])["usage"]["cache_read_input_tokens"] > 0
    assert [r.usage.cache_read for r in records] == [b.cache_read for b in upstream.simulator.bills]
    assert {(r.tenant, r.site.partition(":")[0]) for r in records} == {
        ("acme", "tests/clients/test_plain_http.py")
    }
    assert not any("x-keepwarm-tenant" in seen.headers for seen in upstream.seen)


async def test_a_rejected_edit_is_withdrawn_before_the_program_can_raise(
    library, upstream, records
):
    upstream.refuse = lambda seen: 400 if seen.edited else None
    assert await library.lines(declare(upstream), CLAUDE)
    assert [seen.edited for seen in upstream.seen] == [True, False]
    assert json.loads(upstream.seen[1].body) == CLAUDE
    assert [record.status for record in records] == [200]


async def test_a_usage_chunk_that_keepwarm_asked_for_is_hidden(library, upstream, records):
    lines = await library.lines(declare(upstream, "openai"), GPT | {"stream": True})
    *chunks, last = [line.removeprefix("data: ") for line in lines if line]
    assert last == "[DONE]"
    assert chunks
    assert all(json.loads(chunk)["choices"] for chunk in chunks)
    assert [record.usage.output for record in records] == [upstream.simulator.bills[0].output]


async def test_pings_go_through_the_same_library(library, upstream, records, hurried):  # noqa: F811
    await library.lines(declare(upstream, keep_alive=True), CLAUDE)
    await hurried(ambient.current.runtime, records)
    assert [(r.kind, r.status) for r in records] == [("call", 200), ("ping", 200), ("ping", 200)]


async def test_a_spent_budget_sends_nothing(library, upstream, records):
    with pytest.raises(keepwarm.BudgetExceeded):
        await library.lines(declare(upstream, budgets={"day_tokens": 0}), CLAUDE)
    assert not upstream.seen


async def test_an_unknown_address_is_left_alone_with_one_warning(library, upstream, caplog):
    keepwarm.instrument()
    for _ in range(2):
        await library.lines(f"{upstream.url}/v1/messages", CLAUDE)
    assert not any(seen.edited for seen in upstream.seen)
    assert caplog.text.count("cannot meter plain HTTP calls to 127.0.0.1") == 1


async def test_a_proxy_in_the_same_process_records_a_call_once(upstream, records, caplog):
    declare(upstream)
    await (proxy := Proxy(ambient.current.runtime.settings)).start()
    await (library := OverAiohttp()).lines(f"{proxy.url}/mock/v1/messages", CLAUDE)
    await library.close()
    await proxy.stop()
    assert keepwarm.session_totals(records[0].session).calls == len(upstream.seen) == 1
    assert "cannot meter" not in caplog.text


def test_the_report_repeats_what_could_not_be_seen(upstream, tmp_path, monkeypatch, capsys):
    url = declare(upstream)
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(CLAUDE).encode(), KEY)).close()
    (tmp_path / "xai_sdk.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    __import__("xai_sdk")
    del sys.modules["xai_sdk"]

    def report(*words):
        monkeypatch.setattr(sys, "argv", ["keepwarm", "report", *words])
        with pytest.raises(SystemExit):
            main()
        return " ".join(capsys.readouterr().out.split())

    for text in report(), report("--json"):
        assert "cannot meter calls through urllib. Send them with requests" in text
        assert "cannot meter calls through xai_sdk. Use the openai package" in text
    assert "cannot meter" not in report("--since", "2999-01-01")


def test_urllib_still_takes_its_address_by_keyword(upstream):
    declare(upstream)
    with urllib.request.build_opener().open(fullurl="data:,hello") as response:
        assert response.read() == b"hello"
