"""Memory and time for large Message Batches: `python -m benchmarks.batches [COUNT ...]`.

The engine's peaks are traced allocations, beside the caller's own copy of the body. The proxy is a
process of its own, in front of the simulator, and is asked for its health all the while.
"""

import json
import os
import socket
import sys
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from urllib.request import Request, urlopen

from keepwarm import Engine, Settings
from keepwarm.ledger.totals import Selection, summarize
from tests.support.batches import CREATE, KEY, body_of, params, text

MB = 10**6


def batch_of(count):
    """100,000 of these just fit into the provider's 256 MB."""
    shared = [text(f"group {group}", 530) for group in range(100)]
    return body_of(
        params(f"Question {n}?", system=shared[n % 100], model="claude-opus-5")
        for n in range(count)
    )


def engine_peak(body):
    engine = Engine(Settings(prompt_cache_ttl="1h"))  # so that every request is marked
    tracemalloc.start()
    call = engine.prepare(CREATE, KEY, body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, call.body.count(b"cache_control")


def ask(url, body=None):
    return urlopen(Request(url, body, KEY), timeout=600)


def timed_beside_probes(url, work):
    """What `work` gives, its seconds, and the longest that the proxy took to answer meanwhile."""
    done, longest = threading.Event(), 0.0
    with ThreadPoolExecutor(1) as pool:
        began, future = time.perf_counter(), pool.submit(work)
        future.add_done_callback(lambda _: done.set())
        while not done.wait(0.01):
            asked = time.perf_counter()
            ask(f"{url}/healthz").read()
            longest = max(longest, time.perf_counter() - asked)
        return future.result(), time.perf_counter() - began, longest


def peak_of(process):
    """Its most resident memory since this was last asked. Linux only."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 // MB


def start(stack, *arguments, **options):
    process = stack.enter_context(Popen([sys.executable, "-m", *arguments], **options))
    stack.callback(process.terminate)
    return process


def through_the_proxy(body, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, ledger, config = f"http://127.0.0.1:{port}", folder / "calls.db", folder / "settings.toml"
    with ExitStack() as stack:
        simulator = start(stack, "keepwarm.simulator", stdout=PIPE, text=True)
        upstream = next(w for w in simulator.stdout.readline().split() if w.startswith("http"))
        config.write_text(f"ledger = '{ledger}'\n[providers.anthropic]\nbase_url = '{upstream}'")
        env = os.environ | {"KEEPWARM_HOME": str(folder), "KEEPWARM_CONFIG": str(config)}
        serve = "keepwarm", "serve", "--port", str(port)
        proxy = start(stack, *serve, env=env, stdout=DEVNULL, stderr=DEVNULL)
        for _ in range(300):
            with suppress(OSError), ask(f"{url}/healthz"):
                break
            time.sleep(0.1)
        batches = f"{url}/anthropic/v1/messages/batches"
        print(f"  proxy at rest: {peak_of(proxy)} MB")
        created, *times = timed_beside_probes(url, lambda: json.load(ask(batches, body)))
        report("creating", proxy, *times)
        link = json.load(ask(f"{batches}/{created['id']}"))["results_url"]
        for name in "reading", "reading again":
            _, *times = timed_beside_probes(url, lambda: sum(1 for _ in ask(link)))
            report(name, proxy, *times)
        bill = json.load(ask(f"{upstream}/bill"))
    totals = summarize([ledger], Selection(), by="model").totals
    input_usd = totals.cost - totals.output_cost
    print(f"  {totals.calls:,} rows, input ${input_usd:f}; simulator ${bill['input_usd']}")


def report(step, proxy, seconds, longest):
    print(f"  {step}: {seconds:.1f} s, peak {peak_of(proxy)} MB, longest probe {longest:.2f} s")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (10_000, 100_000)):
        body = batch_of(count)
        peak, marked = engine_peak(body)
        print(f"{count:,} requests, {len(body) / MB:.0f} MB, {marked:,} markers")
        print(f"  engine: peak {peak / MB:.0f} MB, {peak / len(body):.2f} times the batch")
        with tempfile.TemporaryDirectory() as folder:
            through_the_proxy(body, Path(folder))
