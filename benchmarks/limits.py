"""keepwarm at its limits: many large conversations, a full snapshot, and many tenants.

Run with `python -m benchmarks.limits cliff|snapshot|tenants [COUNT]`.
"""

import argparse
import asyncio
import gc
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.prepare import HEADERS, URL
from benchmarks.proxy import CLIENTS, KB, MB, Gateway, Paths, Traffic, megabytes
from benchmarks.proxy_servers import Cache, messages_reply
from keepwarm import Engine
from tests.support.servers import free_port, keepwarm_serving, serving


class Caller:
    def __init__(self):
        self.engine, self.traffic, self._cache = Engine(), Traffic(), Cache()

    def call(self, body):
        """The engine's milliseconds."""
        start = time.thread_time()
        call = self.engine.prepare(URL, HEADERS, body)
        seconds = time.thread_time() - start
        reply = messages_reply(*self._cache.bill("", call.body, False), stream=False)
        start = time.thread_time()
        call.start(200, {})
        call.feed(reply)
        call.finish()
        self.engine.take_lessons()
        return (seconds + time.thread_time() - start) * 1000


def cliff(count=200):
    """A turn of each of that many 1 MB conversations, between requests that were never seen."""
    caller = Caller()
    conversations = [caller.traffic.bodies(MB, False, True) for _ in range(count)]
    for each in conversations:
        caller.call(next(each)[0])
    strangers, turns, unseen = caller.traffic.bodies(MB * 0.9, False, False), [], []
    for number, each in enumerate(conversations):
        turns.append(caller.call(next(each)[0]))
        if number % 5 == 0:
            unseen.append(caller.call(next(strangers)[0]))
    turn, stranger = statistics.median(turns), statistics.median(unseen)
    print(f"{count} live conversations: a turn {turn:.1f} ms, a never-seen one {stranger:.1f} ms")


def snapshot(count=25_000):
    """The slowest call while the learned state of that many conversations is being saved."""
    caller, slowest = Caller(), {False: [], True: []}
    bodies = (body for body, _ in caller.traffic.bodies(16 * KB, False, False))
    for body in islice(bodies, count):
        caller.call(body)
    gc.freeze()  # these two are as in the proxy
    sys.setswitchinterval(0.0005)

    def wait_for(body):
        start = time.perf_counter()
        caller.call(body)
        return (time.perf_counter() - start) * 1000

    with ThreadPoolExecutor() as threads:
        for _ in range(9):
            waits, saving = [], threads.submit(caller.engine.snapshot)
            while not (waits and saving.done()):
                waits.append(wait_for(next(bodies)))
            slowest[True].append(max(waits))
            slowest[False].append(max(map(wait_for, islice(bodies, len(waits)))))
    during, otherwise = (statistics.median(slowest[each]) for each in (True, False))
    size = len(saving.result()) / MB
    print(f"The slowest call: {during:.0f} ms as {size:.1f} MB are saved, else {otherwise:.0f} ms")


def tenants(count=100_000):
    """The memory of `keepwarm serve`, as each tenant begins a conversation."""
    bodies, numbers = Traffic().bodies(16 * KB, False, False), iter(range(1, count + 1))

    async def client(session, proxy):
        for number in numbers:
            gateway = Gateway(f"{proxy.url}/anthropic", {"x-keepwarm-tenant": f"tenant-{number}"})
            await Paths(session, {"keepwarm": gateway}).call("keepwarm", next(bodies)[0])
            if number % max(count // 10, 1) == 0:
                print(f"{number:>7,} tenants: {megabytes(proxy.pid):.0f} MB", flush=True)

    async def send(proxy):
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session, proxy) for _ in range(CLIENTS)))

    with tempfile.TemporaryDirectory() as temporary:
        folder, port = Path(temporary), free_port()
        command = [sys.executable, "-m", "benchmarks.proxy_servers", port]
        with (
            serving(command, port, folder) as upstream,
            keepwarm_serving(upstream.url, folder) as proxy,
        ):
            uvloop.run(send(proxy))


def main():
    measures = {each.__name__: each for each in (cliff, snapshot, tenants)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("count", type=int, nargs="?")
    options = parser.parse_args()
    measures[options.measure](*filter(None, [options.count]))


if __name__ == "__main__":
    main()
