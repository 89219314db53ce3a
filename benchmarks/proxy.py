"""What `keepwarm serve` adds to a call, beside a bare relay and other gateways.

Run with `python -m benchmarks.proxy [--quick]`. Each request goes down every path in a shuffled
order, to an upstream that answers at once, and is timed to the reply's last byte. Added latency is
a path's percentile less the direct path's median.

The other gateways are optional. They may reach for the network, so with any of them the whole run
moves to a network namespace that has only loopback.
"""

import argparse
import asyncio
import json
import os
import random
import secrets
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import aiohttp
import msgspec
import psutil
import uvloop

from benchmarks.prepare import opening, turns
from benchmarks.proxy_servers import LAST_WORDS, PATHS
from tests.support.servers import free_port, keepwarm_serving, ledger_rows, serving

KB, MB = 10**3, 10**6
SMALL = 2 * KB
CLIENTS = 8
MODELS = {"Chat": "gpt-5", "Messages": "claude-sonnet-4-6"}
PROVIDERS = {"Chat": "openai", "Messages": "anthropic"}
LITELLM_KEY = f"sk-{secrets.token_hex(32)}"  # it does not start without one of its own
START_TENSORZERO = """
import socket, sys, threading, tensorzero
gateway = tensorzero._start_http_gateway(
    config_file=sys.argv[1], clickhouse_url=None, postgres_url=None, valkey_url=None,
    async_setup=False,
)
open(sys.argv[2], "w").write(gateway.base_url)
listener = socket.create_server(("127.0.0.1", int(sys.argv[3])))  # a sign that it is ready
threading.Event().wait()
"""


def chat_opening(request):
    """The same request, for Chat Completions."""
    tools = [
        {"name": it["name"], "description": it["description"], "parameters": it["input_schema"]}
        for it in request["tools"]
    ]
    return {
        "model": MODELS["Chat"],
        **({"tools": [{"type": "function", "function": it} for it in tools]} if tools else {}),
        "messages": [{"role": "system", "content": request["system"]}, *request["messages"]],
    }


def chat_turn(turn):
    (text, use), [result] = (message["content"] for message in turn)
    function = {"name": use["name"], "arguments": json.dumps(use["input"])}
    call = {"id": use["id"], "type": "function", "function": function}
    return [
        {"role": "assistant", "content": text["text"], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": use["id"], "content": result["content"]},
    ]


class Traffic:
    """Agent conversations, joined from turns that were encoded beforehand."""

    def __init__(self, api="Messages"):
        self._api, self._rng = api, random.Random(1)
        self._turns = self._encoded(self._rng.choices((200, 600, 1500, 4000), k=1000))
        self._short_turns = self._encoded([30] * 100)

    def _encoded(self, lengths):
        made = (next(turns(self._rng, length)) for length in lengths)
        made = map(chat_turn, made) if self._api == "Chat" else made
        return [b"," + msgspec.json.encode(turn)[1:-1] for turn in made]

    def _opening(self, size, stream):
        request = opening(self._rng) | {"messages": [{"role": "user", "content": "Fix bug NAME"}]}
        if size <= SMALL:
            request |= {"tools": request["tools"][:1], "system": request["system"][:400]}
        request = chat_opening(request) if self._api == "Chat" else request
        return msgspec.json.encode({"stream": stream, **request}).removesuffix(b"]}")

    def bodies(self, size, stream, growing):
        """Bodies of about `size`, each with whether it is of the kind asked for.

        Every conversation has tool calls of its own, or it would look like an edit of another.
        """
        start = self._opening(size, stream)
        pool, spread = (self._short_turns, 0.4) if size <= SMALL else (self._turns, 0.1)
        while True:
            name = b"%x" % self._rng.getrandbits(48)
            parts, length = [start.replace(b"NAME", name)], len(start)
            while length < size * (1 - spread * growing):
                parts.append(self._rng.choice(pool).replace(b'"toolu_', b'"%b%x' % (name, length)))
                length += len(parts[-1])
            body = b"".join([*parts, b"]}"])
            yield body, not growing
            while growing and len(body) < size * (1 + spread):
                turn = self._rng.choice(pool).replace(b'"toolu_', b'"%b%x' % (name, len(body)))
                body = b"".join((memoryview(body)[:-2], turn, b"]}"))
                yield body, True


@dataclass
class Gateway:
    url: str  # "{provider}" in it, or in a header, stands for the provider's name
    headers: dict = field(default_factory=dict)
    apis: tuple = tuple(PATHS)
    model_prefix: bytes = b""
    is_optional: bool = False  # a case that it fails is left blank
    pid: int = 0


class Paths:
    def __init__(self, session, gateways, api="Messages"):
        self._session, self._api, self.calls = session, api, Counter()
        self.gateways = {name: each for name, each in gateways.items() if api in each.apis}

    async def call(self, name, body):
        """Seconds until the last byte."""
        gateway, key = self.gateways[name], f"dummy-{name}"
        headers = {"content-type": "application/json"}
        if self._api == "Chat":
            headers["authorization"] = f"Bearer {key}"
        else:
            headers |= {"x-api-key": key, "anthropic-version": "2023-06-01"}
        for header, value in gateway.headers.items():
            headers[header] = value.format(provider=PROVIDERS[self._api])
        if gateway.model_prefix:
            body = body.replace(b'"model":"', b'"model":"' + gateway.model_prefix, 1)
        url = gateway.url.format(provider=PROVIDERS[self._api]) + PATHS[self._api]
        start = time.perf_counter()
        async with self._session.post(url, data=body, headers=headers) as response:
            reply = await response.read()
        seconds = time.perf_counter() - start
        is_stream = body.startswith(b'{"stream":true')
        if LAST_WORDS.encode() not in reply or is_stream != (b"data:" in reply):
            raise RuntimeError(f"{name} answered {response.status}: {reply[:300]}")
        self.calls[name] += 1
        return seconds

    async def drop_those_that_fail(self, body):
        for name in [name for name, each in self.gateways.items() if each.is_optional]:
            try:
                await self.call(name, body)
            except (RuntimeError, aiohttp.ClientError) as error:
                print(f"Left out: {error}", file=sys.stderr)
                del self.gateways[name]


async def latency(paths, bodies, rounds):
    """Each path's p50 and p99, in milliseconds."""
    rng, order = random.Random(2), list(paths.gateways)
    samples = {name: [] for name in order}
    while len(samples["direct"]) < rounds:
        body, counts = next(bodies)
        rng.shuffle(order)
        for name in order:
            seconds = await paths.call(name, body)
            if counts:
                samples[name].append(seconds * 1000)
            await asyncio.sleep(0.002)  # work that follows a reply is not the next path's
    cuts = {name: statistics.quantiles(s, n=100, method="inclusive") for name, s in samples.items()}
    return {name: (cut[49], cut[98]) for name, cut in cuts.items()}


async def throughput(paths, bodies, spells, seconds):
    """Requests a second: the median of spells that the paths take in turn."""

    async def client(name, its_bodies, until):
        while time.perf_counter() < until:
            await paths.call(name, next(its_bodies)[0])

    rates = {name: [] for name in paths.gateways if name != "direct"}
    clients = {name: [bodies() for _ in range(CLIENTS)] for name in rates}
    for name, each in clients.items():  # so that no spell has only first requests
        await asyncio.gather(*(paths.call(name, next(its)[0]) for its in each))
    for _, name in product(range(spells), rates):
        before, start = paths.calls[name], time.perf_counter()
        await asyncio.gather(*(client(name, its, start + seconds) for its in clients[name]))
        rates[name].append((paths.calls[name] - before) / (time.perf_counter() - start))
        await asyncio.sleep(0.3)
    return {name: statistics.median(rate) for name, rate in rates.items()}


def megabytes(pid):
    parent = psutil.Process(pid)
    return sum(each.memory_info().rss for each in (parent, *parent.children(True))) / MB


def show(label, cells):
    print(f"{label:<38}" + "".join(f"{cell:>23}" for cell in cells), flush=True)


async def measure(gateways, options):
    rounds, spells = (60, (1, 2)) if options.quick else (300, (3, 3))
    names, calls = list(gateways)[1:], 0
    print(f"Added ms as p50 / p99 of {rounds} calls; and requests a second from {CLIENTS} clients")
    show("", names)
    async with aiohttp.ClientSession() as session:
        for api in PATHS:
            traffic = Traffic(api)
            for size, stream, growing in product((SMALL, 100 * KB, MB), (False, True), (1, 0)):
                label = f"{api}, {size // KB:,} KB, {'growing' if growing else 'never seen'}"
                label += ", stream" * stream
                if (stream and size == SMALL) or options.only not in label:
                    continue

                def bodies(case=(size, stream, growing), traffic=traffic):
                    return traffic.bodies(*case)

                paths = Paths(session, gateways, api)
                await paths.drop_those_that_fail(next(bodies())[0])
                await latency(paths, bodies(), 200 if size == SMALL else 3)  # to warm each up
                found = await latency(paths, bodies(), rounds // (1 + (size == MB)))
                floor = found["direct"][0]
                cells = {n: f"{a - floor:.1f} / {b - floor:.1f}" for n, (a, b) in found.items()}
                if not stream:
                    for name, rate in (await throughput(paths, bodies, *spells)).items():
                        cells[name] += f"; {rate:>5,.0f}"
                show(label, [cells.get(name, "-") for name in names])
                calls += paths.calls["keepwarm"]
    show("Resident MB", [f"{megabytes(gateways[name].pid):.0f}" for name in names])
    return calls


@contextmanager
def litellm(venv, upstream, folder):
    model = {"model": "anthropic/claude-sonnet-4-6", "api_base": upstream, "api_key": "dummy"}
    model["cache_control_injection_points"] = [
        {"location": "message", "role": "system"},
        {"location": "message", "index": -1},
    ]
    port, config = free_port(), folder / "litellm.yaml"
    entry = {"model_name": MODELS["Messages"], "litellm_params": model}
    config.write_text(json.dumps({"model_list": [entry]}))
    command = [venv / "bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    variables = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}  # as its makers advise
    variables |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": LITELLM_KEY}
    with serving(command, port, folder, **variables) as server:
        headers = {"x-api-key": LITELLM_KEY}
        yield Gateway(server.url, headers, ("Messages",), is_optional=True, pid=server.pid)


@contextmanager
def portkey(project, upstream, folder):
    port, script = free_port(), project / "node_modules/@portkey-ai/gateway/build/start-server.js"
    command = ["node", script, f"--port={port}", "--headless"]
    headers = {"x-portkey-provider": "{provider}", "x-portkey-custom-host": f"{upstream}/v1"}
    with serving(command, port, folder, NODE_ENV="production") as server:
        yield Gateway(server.url, headers, is_optional=True, pid=server.pid)


@contextmanager
def tensorzero(venv, upstream, folder):
    port, config, address = free_port(), folder / "tensorzero.toml", folder / "tensorzero.url"
    config.write_text(f"""
        [gateway]
        disable_pseudonymous_usage_analytics = true
        observability.enabled = false
        [models.{MODELS["Chat"]}]
        routing = ["upstream"]
        providers.upstream.type = "openai"
        providers.upstream.model_name = "{MODELS["Chat"]}"
        providers.upstream.api_base = "{upstream}/v1/"
    """)
    command = [venv / "bin/python", "-c", START_TENSORZERO, config, address, port]
    with serving(command, port, folder, OPENAI_API_KEY="dummy-tensorzero") as server:
        url, prefix = (
            address.read_text().rstrip("/").removesuffix("/v1"),
            b"tensorzero::model_name::",
        )
        yield Gateway(url, {}, ("Chat",), prefix, is_optional=True, pid=server.pid)


PEERS = {
    portkey: "a folder in which npm has installed @portkey-ai/gateway",
    tensorzero: "a virtual environment that holds tensorzero",
    litellm: "a virtual environment that holds litellm[proxy]",
}


def leave_the_network():
    again = [sys.executable, "-m", "benchmarks.proxy", *sys.argv[1:], "--isolated"]
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "-rn", "sh", "-c", script, "sh", *again])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="too few calls for a p99")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose names have it")
    for peer, place in PEERS.items():
        parser.add_argument(f"--{peer.__name__}", type=Path, metavar="FOLDER", help=place)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    peers = {peer: place for peer in PEERS if (place := getattr(options, peer.__name__))}
    if peers and not options.isolated:
        leave_the_network()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with ExitStack() as stack:

            def ours(*arguments):
                port = free_port()
                command = [sys.executable, "-m", "benchmarks.proxy_servers", port, *arguments]
                server = stack.enter_context(serving(command, port, folder))
                return Gateway(server.url, pid=server.pid)

            gateways = {"direct": (upstream := ours()), "relay": ours(upstream.url)}
            proxy = stack.enter_context(keepwarm_serving(upstream.url, folder))
            gateways["keepwarm"] = Gateway(proxy.url + "/{provider}", pid=proxy.pid)
            for peer, place in peers.items():
                started = peer(place.absolute(), upstream.url, folder)
                gateways[peer.__name__] = stack.enter_context(started)
            calls = uvloop.run(measure(gateways, options))
        rows = ledger_rows(folder, "flags")
    stood_down = sum("stood_down" in flags for (flags,) in rows)
    print(f"keepwarm's ledger holds {len(rows):,} of {calls:,} calls; {stood_down:,} stood down")
    sys.exit(len(rows) != calls)


if __name__ == "__main__":
    main()
