"""What `keepwarm serve` adds to a call, beside a bare relay and LiteLLM's proxy.

Run with `python -m benchmarks.proxy [--quick] [--litellm VENV]`. Each request goes down every path
in a shuffled order, to an upstream that answers at once, and is timed to the reply's last byte.
Added latency is a path's percentile less the direct path's median. LiteLLM reaches for the network,
so with it the whole run moves to a network namespace that has only loopback.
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
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import msgspec
import psutil
import uvloop

from benchmarks.prepare import opening, turns
from benchmarks.proxy_servers import LAST_WORDS
from tests.support.servers import free_port, keepwarm_serving, ledger_rows, serving

KB, MB = 10**3, 10**6
CLIENTS = 8
LITELLM_KEY = f"sk-{secrets.token_hex(32)}"  # it does not start without one of its own
CASES = [  # size, streamed, whether each request extends the last
    (100 * KB, False, True),
    (100 * KB, True, True),
    (MB, False, True),
    (MB, True, True),
    (100 * KB, False, False),
    (MB, False, False),
]


class Traffic:
    """Agent conversations, joined from turns that were encoded beforehand."""

    def __init__(self):
        self._rng = rng = random.Random(1)
        lengths = [rng.choice((200, 600, 1500, 4000)) for _ in range(1000)]
        self._turns = [msgspec.json.encode(next(turns(rng, n)))[1:-1] for n in lengths]

    def bodies(self, size, stream, extending):
        """Bodies within a tenth of `size`, each with whether it is of the kind asked for."""
        while True:
            request = {"stream": stream, **opening(self._rng)}
            parts = [msgspec.json.encode(request).removesuffix(b"]}")]
            length = len(parts[0])
            while length < size * (0.9 if extending else 1):
                parts.append(self._rng.choice(self._turns))
                length += len(parts[-1])
            body = b",".join(parts) + b"]}"
            yield body, not extending
            while extending and len(body) < size * 1.1:
                body = b"".join((memoryview(body)[:-2], b",", self._rng.choice(self._turns), b"]}"))
                yield body, True


class Paths:
    def __init__(self, session, urls):
        self._session, self.urls, self.calls = session, urls, Counter()

    async def call(self, name, body, stream=False):
        """Seconds until the last byte."""
        headers = {
            "x-api-key": LITELLM_KEY if name == "litellm" else f"dummy-{name}",
            "anthropic-version": "2023-06-01",
            "content-type": "application/json",
        }
        url, start = self.urls[name] + "/v1/messages", time.perf_counter()
        async with self._session.post(url, data=body, headers=headers) as response:
            reply = await response.read()
        seconds = time.perf_counter() - start
        if LAST_WORDS.encode() not in reply or stream != (b"message_stop" in reply):
            raise RuntimeError(f"{name} answered {response.status}: {reply[:500]}")
        self.calls[name] += 1
        return seconds


async def latency(paths, bodies, stream, rounds):
    """Each path's p50 and p99, in milliseconds."""
    rng, order = random.Random(2), list(paths.urls)
    samples = {name: [] for name in order}
    while len(samples["direct"]) < rounds:
        body, counts = next(bodies)
        rng.shuffle(order)
        for name in order:
            seconds = await paths.call(name, body, stream)
            if counts:
                samples[name].append(seconds * 1000)
            await asyncio.sleep(0.002)  # work that follows a reply is not the next path's
    cuts = {name: statistics.quantiles(s, n=100, method="inclusive") for name, s in samples.items()}
    return {name: (cut[49], cut[98]) for name, cut in cuts.items()}


async def throughput(paths, traffic, spells, seconds):
    """Requests a second: the median of spells that the paths take in turn."""

    async def client(name, until):
        for body, _ in traffic.bodies(100 * KB, False, True):
            if time.perf_counter() > until:
                return
            await paths.call(name, body)

    rates = {name: [] for name in paths.urls}
    for _ in range(spells):
        for name in paths.urls:
            before, start = paths.calls[name], time.perf_counter()
            await asyncio.gather(*(client(name, start + seconds) for _ in range(CLIENTS)))
            rates[name].append((paths.calls[name] - before) / (time.perf_counter() - start))
            await asyncio.sleep(0.3)
    return {name: statistics.median(rate) for name, rate in rates.items()}


def megabytes(process):
    parent = psutil.Process(process.pid)
    return sum(each.memory_info().rss for each in (parent, *parent.children(True))) / MB


def show(label, cells):
    print(f"{label:<30}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def show_compared(label, cells, values):
    others = [name for name in ("relay", "litellm") if name in values]
    show(label, [*cells, *(f"{values['keepwarm'] / values[name]:.3f}" for name in others)])


async def measure(servers, rounds, quick):
    urls = {name: server.url for name, server in servers.items()}
    urls["keepwarm"] += "/anthropic"
    async with aiohttp.ClientSession() as session:
        paths, traffic = Paths(session, urls), Traffic()
        for stream in (False, True):  # whatever is loaded on first use
            await latency(paths, traffic.bodies(100 * KB, stream, True), stream, 10)
            await asyncio.sleep(1)
        print(f"p50 / p99 in ms, of {rounds} calls: the whole for direct, and what the others add")
        show("", [*urls, *(f"keepwarm/{name}" for name in ("relay", "litellm") if name in urls)])

        async def compare(cases):
            for size, stream, extending in cases:
                bodies = traffic.bodies(size, stream, extending)
                found = await latency(paths, bodies, stream, rounds)
                floor = found["direct"][0]
                found |= {n: (a - floor, b - floor) for n, (a, b) in found.items() if n != "direct"}
                show_compared(
                    f"{size // KB:,} KB" + ", streamed" * stream + ", all new" * (not extending),
                    [f"{p50:.2f} / {p99:.2f}" for p50, p99 in found.values()],
                    {name: p50 for name, (p50, _) in found.items()},
                )

        def show_memory(label):
            memory = {name: megabytes(each) for name, each in servers.items() if name != "direct"}
            show_compared(label, ["", *(f"{m:.0f}" for m in memory.values())], memory)

        await compare(case for case in CASES if case[2])
        rates = await throughput(paths, traffic, *((1, 1.5) if quick else (5, 3)))
        label = f"Requests/s, {CLIENTS} clients, 100 KB"
        show_compared(label, [f"{rate:,.0f}" for rate in rates.values()], rates)
        show_memory("Resident MB")
        await compare(case for case in CASES if not case[2])
        show_memory("Resident MB, after all new")
        async with session.get(urls["direct"] + "/marked") as response:
            marked = await response.json()
        show("Arrived marked", [f"{marked[f'dummy-{n}'] / paths.calls[n]:.0%}" for n in urls])
        return paths.calls["keepwarm"]


def litellm_serving(venv, upstream, folder):
    model = {
        "model": "anthropic/claude-sonnet-4-6",
        "api_base": upstream,
        "api_key": "dummy-litellm",
    }
    model["cache_control_injection_points"] = [
        {"location": "message", "role": "system"},
        {"location": "message", "index": -1},
    ]
    port, config = free_port(), folder / "litellm.yaml"
    entry = {"model_name": "claude-sonnet-4-6", "litellm_params": model}
    config.write_text(json.dumps({"model_list": [entry]}))
    command = [venv / "bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    variables = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}  # as its makers advise
    variables |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": LITELLM_KEY}
    return serving(command, port, folder, **variables)


def leave_the_network():
    again = [sys.executable, "-m", "benchmarks.proxy", *sys.argv[1:], "--isolated"]
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "-rn", "sh", "-c", script, "sh", *again])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="too few calls for a p99")
    parser.add_argument("--litellm", type=Path, metavar="VENV", help="holds litellm[proxy]")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.litellm and not options.isolated:
        leave_the_network()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with ExitStack() as stack:

            def ours(*arguments):
                port = free_port()
                command = [sys.executable, "-m", "benchmarks.proxy_servers", port, *arguments]
                return stack.enter_context(serving(command, port, folder))

            servers = {"direct": (upstream := ours()), "relay": ours(upstream.url)}
            servers["keepwarm"] = stack.enter_context(keepwarm_serving(upstream.url, folder))
            if options.litellm:
                peer = litellm_serving(options.litellm.absolute(), upstream.url, folder)
                servers["litellm"] = stack.enter_context(peer)
            calls = uvloop.run(measure(servers, 40 if options.quick else 300, options.quick))
        rows = len(ledger_rows(folder))
    print(f"keepwarm's ledger holds {rows:,} of {calls:,} calls")
    sys.exit(rows != calls)


if __name__ == "__main__":
    main()
