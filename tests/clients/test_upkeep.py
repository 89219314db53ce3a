"""Pings, warming and holding through the real SDKs, against the simulator on loopback."""

import asyncio
import gc
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil
import pytest

import keepwarm
from keepwarm.clients.attempt import settled
from keepwarm.ledger.totals import Selection, summarize
from keepwarm.runtime import runtime_for
from keepwarm.simulator import Simulator
from keepwarm.simulator.clock import VirtualClock
from tests.clients.sdks import BEDROCK_CLAUDE, KINDS, RULES, for_kinds
from tests.support import preloaded
from tests.support.upkeep import insist

ROOT = Path(__file__).parents[2]


def wrapped(kind, url, options=None, **settings):
    providers = {"mock": {"base_url": url, "profile": kind.profile}}
    settings = keepwarm.Settings(providers=providers, **{"ledger": "off", **settings})
    return keepwarm.wrap(kind.make(url, **options or {}), settings=settings), runtime_for(settings)


async def until(condition):
    async with asyncio.timeout(15):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def hurried(monkeypatch):
    """Two pings for each call, and a way to skip the wait for them."""
    insist(monkeypatch, pings=2)
    monkeypatch.setattr("keepwarm.runtime.pinger._LONGEST_WAIT", 0.005)

    async def hurry(runtime, records, pings=2):
        for _ in range(pings):
            wanted = len(records) + 1
            runtime.engine.clock = VirtualClock(runtime.engine.next_ping_at())
            await until(lambda wanted=wanted: len(records) == wanted)

    return hurry


@for_kinds(
    [
        *("Anthropic", "AsyncAnthropic", "AnthropicBedrock", "AsyncAnthropicBedrock"),
        *("AnthropicVertex", "OpenAI", "AsyncOpenAI-responses", "OpenAI-bedrock"),
        *("genai-vertex", "genai-aiohttp", "boto3-converse", "boto3-invoke"),
    ]
)
async def test_pings_go_through_the_client(kind, upstream, records, hurried):
    client, runtime = wrapped(kind, upstream.url, keep_alive=True)
    await kind.ask(client, stream=True, headers={"x-team": "blue"})
    await hurried(runtime, records)
    call, *pings = upstream.seen
    assert [record.kind for record in records] == ["call", "ping", "ping"]
    assert all(ping.usage.hit_rate > 0.9 and not ping.streamed for ping in records[1:])
    for ping in pings:
        assert ping.signature_ok is call.signature_ok is (kind.signs or None)
        assert ping.headers["x-team"] == "blue"
        for name in () if kind.signs else ("authorization", "x-api-key", "x-goog-api-key"):
            assert ping.headers.get(name) == call.headers.get(name)
    assert runtime.engine.next_ping_at() is None
    await kind.close(client)


@for_kinds(["AnthropicBedrock", "AsyncOpenAI", "genai-vertex", "genai-aiohttp", "boto3-converse"])
async def test_a_ping_is_its_callers_after_the_copy_is_gone(kind, upstream, records, hurried):
    client, runtime = wrapped(kind, upstream.url, keep_alive=True)
    await kind.ask(keepwarm.wrap(client, tenant="a"))
    keepwarm.wrap(client, tenant="b")
    gc.collect()
    await hurried(runtime, records)
    assert [record.tenant for record in records] == ["a"] * 3
    await kind.close(client)


async def test_one_thread_times_the_pings_of_all_settings(upstream, records, hurried):
    kind, runtimes = KINDS["Anthropic"], []
    for number in range(5):
        client, runtime = wrapped(kind, upstream.url, keep_alive=True, scope=f"tenant {number}")
        await kind.ask(client)
        runtimes.append((client, runtime))
    assert [thread.name for thread in threading.enumerate()].count("keepwarm-pinger") == 1
    for _, runtime in runtimes:
        await hurried(runtime, records)
    assert [record.kind for record in records] == ["call"] * 5 + ["ping"] * 10


async def test_a_call_under_other_settings_ends_the_pings_it_overtakes(upstream, hurried):
    kind = KINDS["Anthropic"]
    pinged, runtime = wrapped(kind, upstream.url, keep_alive=True, shared_state="off")
    await kind.ask(pinged)
    assert runtime.engine.next_ping_at() is not None
    await kind.ask(wrapped(kind, upstream.url, shared_state="off")[0])
    assert runtime.engine.next_ping_at() is None


async def test_a_ping_gets_a_fresh_token(upstream, records, hurried):
    kind, serial = KINDS["AzureOpenAI"], count()
    options = {"api_key": None, "azure_ad_token_provider": lambda: f"dummy-{next(serial)}"}
    client, runtime = wrapped(kind, upstream.url, options, keep_alive=True)
    await kind.ask(client)
    await hurried(runtime, records, pings=1)
    assert len({seen.headers["authorization"] for seen in upstream.seen}) == 2


@for_kinds(["Anthropic", "AsyncAnthropic"])
async def test_a_closed_client_sends_no_ping(kind, upstream, records, hurried):
    client, runtime = wrapped(kind, upstream.url, keep_alive=True)
    await kind.ask(client)
    await kind.close(client)
    runtime.engine.clock = VirtualClock(runtime.engine.next_ping_at())
    await until(lambda: runtime.engine.next_ping_at() is None)
    assert len(records) == len(upstream.seen) == 1


@pytest.mark.parametrize("instrumented", [False, True])
@for_kinds(["Anthropic", "AsyncAnthropic", "AnthropicBedrock", "genai-vertex", "boto3-converse"])
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_dropped_client_keeps_no_socket_for_its_pings(
    kind, instrumented, upstream, records, hurried, request
):
    def is_connected():
        gc.collect()
        ports = {each.raddr.port for each in psutil.Process().net_connections() if each.raddr}
        return urlsplit(upstream.url).port in ports

    client, runtime = wrapped(kind, upstream.url, keep_alive=True)
    if instrumented:
        keepwarm.instrument(settings=runtime.settings)
        request.addfinalizer(keepwarm.uninstrument)
        client = kind.make(upstream.url)
    await kind.ask(client)
    assert is_connected()
    del client
    await until(lambda: not is_connected())
    engine = runtime_for(runtime.settings).engine if instrumented else runtime.engine
    engine.clock = VirtualClock(engine.next_ping_at())
    await until(lambda: engine.next_ping_at() is None)
    assert len(records) == len(upstream.seen) == 1


async def test_pings_after_the_last_turn_are_counted(upstream, records, hurried, tmp_path):
    kind, ledger = KINDS["Anthropic"], tmp_path / "ledger.db"
    client, runtime = wrapped(kind, upstream.url, keep_alive=True, ledger=str(ledger))
    request = kind.arguments()
    client.messages.create(**request)
    await hurried(runtime, records)
    runtime.engine.clock.advance(60)
    more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "How?"}]
    client.messages.create(**request | {"messages": request["messages"] + more})
    await hurried(runtime, records)
    keepwarm.flush()
    totals = summarize([ledger], Selection(), by="day").totals
    assert (totals.wasted_pings, totals.wasted_ping_cost) == (2, records[4].cost + records[5].cost)


def environment(upstream, seconds):
    lifetimes = f'[{{name = "5m", seconds = {seconds}, write = 1.25}}]'
    config = Path(os.environ["XDG_CONFIG_HOME"]).with_name("pinged.toml")
    config.write_text(
        f'keep_alive = true\n[providers.anthropic]\nbase_url = "{upstream.url}"\n'
        f"rules.lifetimes = {lifetimes}\n"
    )
    return os.environ | {"UPSTREAM": upstream.url, "KEEPWARM_CONFIG": str(config)}


def test_planned_pings_do_not_keep_a_program_alive(upstream):
    check = "import threading, tests.clients.pinged_app; print(threading.enumerate())"
    options = {"env": environment(upstream, 300), "cwd": ROOT, "text": True, "timeout": 60}
    assert "keepwarm-pinger" in subprocess.check_output(
        [preloaded.python(), "-c", check], **options
    )


def test_one_stream_a_conversation_under_gunicorn_preload(upstream):
    pytest.importorskip("gunicorn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=3"]
        command += ["--no-control-socket", f"--bind=fd://{listener.fileno()}"]
        server = subprocess.Popen(
            [*command, "tests.clients.pinged_app"],
            env=environment(upstream, 6),
            cwd=ROOT,
            pass_fds=[listener.fileno()],
        )
        try:
            workers, turns = set(), 0
            while len(workers) < 2 or turns < 6:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/?{turns}"
                with urlopen(url, timeout=60) as reply:
                    workers.add(reply.read())
                turns += 1
            served = len(upstream.seen)
            time.sleep(7.5)  # both pings, 3 s apart, and time for any stray one
        finally:
            server.terminate()
            server.wait(30)
    bodies = [json.loads(seen.body) for seen in upstream.seen]
    assert [len(b["messages"]) for b in bodies[served:] if "chat" in str(b)] == [2 * turns - 1] * 2
    assert sum("parent" in str(body) for body in bodies if body["max_tokens"] == 0) == 2


WARMING = {
    "Anthropic": {"model": "claude-sonnet-4-6", "system": RULES, "max_tokens": 64_000},
    "AsyncAnthropicBedrock": {"model": BEDROCK_CLAUDE, "system": RULES, "stream": True},
    "OpenAI": {"model": "gpt-4o", "messages": [{"role": "system", "content": RULES}]},
    "AsyncOpenAI-responses": {"model": "gpt-4o", "input": [{"role": "system", "content": RULES}]},
    "genai": {"model": "gemini-2.5-flash", "config": {"system_instruction": RULES}},
    "boto3-converse": {"modelId": BEDROCK_CLAUDE, "system": [{"text": RULES}]},
    "boto3-invoke": {"modelId": BEDROCK_CLAUDE, "body": KINDS["boto3-invoke"].body()},
}


@for_kinds(WARMING)
async def test_the_first_user_reads_what_was_warmed(kind, connect, records):
    client = connect(kind)
    warmed = await settled(keepwarm.warm(client, **WARMING[kind.name]))
    await kind.ask(client)
    assert [record.kind for record in records] == ["warm", "call"]
    assert warmed is records[0]
    assert warmed.usage.cache_read == 0
    assert records[1].usage.hit_rate > 0.9
    if kind.profile in ("anthropic", "bedrock"):
        assert warmed.usage.cache_write >= records[1].usage.cache_read


async def test_an_unsafe_warming_is_not_sent(upstream, connect):
    with pytest.raises(keepwarm.KeepwarmError, match="server tool"):
        keepwarm.warm(connect(KINDS["OpenAI"]), model="gpt-4o", tools=[{"type": "web_search"}])
    assert not upstream.seen


@pytest.mark.parametrize(
    ("name", "hold"),
    [
        ("Anthropic", True),
        ("AsyncAnthropic", True),
        ("boto3-converse", True),
        ("AsyncAnthropic", False),
    ],
)
async def test_fifty_parallel_calls_on_a_cold_prefix_pay_for_one_write(name, hold, records):
    kind, simulator, start = KINDS[name], Simulator(latency=0.5), threading.Barrier(50)

    def ask(n):
        if not kind.is_async:
            start.wait()
        if name.startswith("boto3"):
            return kind.send(client, False, None)
        question = [{"role": "user", "content": f"Question {n}"}]
        return client.messages.create(**kind.arguments() | {"messages": question})

    with simulator.serve() as url:
        client, _ = wrapped(kind, url, hold_parallel=hold)
        if kind.is_async:
            await asyncio.gather(*map(ask, range(50)))
        else:
            with ThreadPoolExecutor(50) as pool:
                list(pool.map(ask, range(50)))
        await kind.close(client)
    assert len(records) == 50
    writes = sum(record.usage.cache_write > 1000 for record in records)
    reads = sum(record.usage.cache_read > 1000 for record in records)
    assert (writes, reads) == (1, 49) if hold else writes > 1


async def test_a_held_call_is_signed_again_and_outlives_a_cancelled_leader(upstream, records):
    kind = KINDS["AsyncAnthropicBedrock"]
    client, _ = wrapped(kind, upstream.url, hold_parallel=True)
    upstream.hold_at = "head"
    leader = asyncio.create_task(kind.ask(client))
    await until(upstream.holding.is_set)
    follower = asyncio.create_task(kind.ask(client))
    await asyncio.sleep(0.2)
    assert len(upstream.seen) == 1
    upstream.hold_at = None
    leader.cancel()
    await asyncio.wait_for(follower, 10)
    assert [seen.signature_ok for seen in upstream.seen] == [True, True]
    await kind.close(client)
