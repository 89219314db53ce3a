"""Simulated input cost through three replicas in rotation, against one. Redis is real.

Run with `python -m benchmarks.replicas`. The method is in docs/replicas.md.
"""

import argparse
import math
import os
import shutil
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

from msgspec.structs import replace

from benchmarks import workloads
from benchmarks.costs import BASELINE_SESSIONS, CLAUDE, GPT, STABILIZED, TIMING, row
from keepwarm import Engine, Settings
from keepwarm.accounting.budgets import SESSION_IDLE
from keepwarm.accounting.counters import Change, Spent
from keepwarm.ledger.location import locate
from keepwarm.ledger.writer import LedgerWriter
from keepwarm.runtime.archive import Archive
from keepwarm.runtime.sharing import EVERY, REST, Exchange, SharingEngine
from keepwarm.sharing.redis_counters import RedisCounters
from keepwarm.sharing.redis_link import RedisLink
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.play import HEADERS, Outcome, changed, play, send
from tests.support.postgres import Cluster
from tests.support.redis import redis_running

REPLICAS, TOLERANCE = 3, 0.02


class Fleet:
    """Replicas whose exchanges keep to a virtual clock, in place of their threads.

    At each beat all read before any writes. So a lesson takes one to two beats to arrive, which
    is the slowest that real replicas can be.
    """

    def __init__(self, url, settings, clock, size=REPLICAS):
        settings = changed(settings, shared_state=url, secret=os.urandom(16).hex())
        self.archives = [Archive(settings, Path(os.devnull), clock) for _ in range(size)]
        self.counters = [RedisCounters(each.link.another(), each.key) for each in self.archives]
        self.engines = [
            SharingEngine(settings, Exchange(archive, clock), counters)
            for archive, counters in zip(self.archives, self.counters, strict=True)
        ]
        self.clock, self._rested_at = clock, 0.0
        for engine in self.engines:
            # No thread: `advance` takes its steps.
            engine.exchange._routine = Mock(is_awake=True, use=lambda hurry: True)
            engine.exchange._secrets_at = math.inf  # each fleet here has a secret of its own
            engine.exchange.sync()

    def advance(self, to):
        # After two beats with no call there is nothing left to exchange.
        for _ in range(min(int(to // EVERY - self.clock() // EVERY), 2)):
            self.beat()
        self.clock.set(max(to, self.clock()))

    def beat(self):
        pairs = list(zip(self.engines, self.archives, strict=True))
        rested = self.clock() >= self._rested_at
        self._rested_at = self.clock() + REST if rested else self._rested_at
        for engine, archive in pairs:
            engine.exchange._receive(archive.store)
            engine.exchange._tidy(rested)
        for engine, archive in pairs:
            engine.exchange._give(archive.store)

    def pings_until(self, end):
        while True:
            planned = [(e.next_ping_at(), n) for n, e in enumerate(self.engines)]
            due, index = min(((at, n) for at, n in planned if at is not None), default=(end, 0))
            if due >= end:
                return
            self.advance(due)
            self.engines[index].exchange.sync()  # as the pinger does
            yield from self.engines[index].due_pings()

    def close(self):
        for counters in self.counters:
            counters.close()
        for engine in self.engines:
            engine.exchange.close()


def in_rotation(traffic, settings, url):
    clock, outcome = VirtualClock(), Outcome()
    offset = clock() - traffic.requests[0].at
    simulator = Simulator(clock, bytes_per_token=traffic.bytes_per_token)
    cap = settings.keep_alive_daily_usd / traffic.shrink
    with closing(Fleet(url, changed(settings, keep_alive_daily_usd=cap), clock)) as fleet:

        def ping_until(end):
            for ping in fleet.pings_until(end):
                outcome.add_ping(send(ping, simulator)[0].bill.units)

        for index, request in enumerate(traffic):
            ping_until(request.at + offset)
            fleet.advance(request.at + offset)
            call = fleet.engines[index % REPLICAS].prepare(request.url, HEADERS, request.body)
            bill = send(call, simulator)[0].bill
            outcome.add(bill.total_input, bill.cache_read, bill.units)
        ping_until(math.inf)
    return outcome


def cases(names, model):
    for name in names:
        if name == TIMING:
            traffic = workloads.timing(model, BASELINE_SESSIONS)[0]
        else:
            traffic = workloads.traffic(name, model)[0]
        yield name, traffic, Settings()
        if name in STABILIZED:
            yield f"{name}, stabilize", traffic, Settings(stabilize=True)
        if name == TIMING:
            yield f"{name}, keep_alive", traffic, Settings(keep_alive=True)


def cost_table(names, model, url):
    """Prints it, and yields the cases that cost too much."""
    print()
    row(model, "One replica", "Three", "Difference", "Pings, one", "Pings, three")
    for name, traffic, settings in cases(names, model):
        one, three = play(traffic, settings), in_rotation(traffic, settings, url)
        more = three.units / one.units - 1
        pings = (one.pings, three.pings) if settings.keep_alive else ()
        row(name, f"{one.share:.4f}", f"{three.share:.4f}", f"{more:+.2%}", *pings)
        if more > TOLERANCE:
            yield f"{model} {name}: {more:+.2%}"


def capacity_table(names, server):
    """What one replica's call costs Redis and each other replica, at 100 calls a second."""
    print()
    row(
        "For each call", "Log, bytes", "Learning, us", "Planning, us", "Snapshot, KB", "Folding, ms"
    )
    for name in names:
        traffic, clock = workloads.traffic(name, CLAUDE)[0], VirtualClock()
        simulator, start = Simulator(clock, bytes_per_token=traffic.bytes_per_token), clock()
        planning = learning = logged = 0
        with closing(Fleet(server.url, Settings(), clock, size=2)) as fleet:
            (busy, other), store = fleet.engines, fleet.archives[0].store
            for index, request in enumerate(traffic, 1):
                clock.set(start + request.at)
                began = time.thread_time()
                call = busy.prepare(request.url, HEADERS, request.body)
                planning += time.thread_time() - began
                send(call, simulator)
                if index % round(100 * EVERY) == 0 or index == len(traffic.requests):
                    busy.exchange.sync()
                    began = time.thread_time()
                    other.exchange.sync()
                    learning += time.thread_time() - began
            logged = sum(map(len, store.read(None).batches))
            began = time.thread_time()
            other.exchange._compact()
            folding, snapshot = time.thread_time() - began, store.read(None).snapshot
        each = [round(total / index) for total in (logged, learning * 1e6, planning * 1e6)]
        row(f"{name}, {index} calls", *each, len(snapshot) // 1000, round(folding * 1000))


def stored_table(server, folder, count=5000):
    """Bytes that stay: for each session's budget in Redis, and for each call in the ledger."""
    print()
    row("Stored", "Bytes")
    clock, redis = VirtualClock(), server.client()
    before = redis.info("memory")["used_memory"]
    changes = [Change(str(n), Spent(10**6, 10**12), clock() + SESSION_IDLE) for n in range(count)]
    for _ in range(3):
        with closing(RedisCounters(RedisLink(server.url, "id"), b"key")) as counters:
            counters.add(changes, clock())
    row("A session's budget, Redis", (redis.info("memory")["used_memory"] - before) // count)

    simulator, engine, records = Simulator(clock), Engine(Settings(), clock), []
    for request in workloads.traffic("tau-airline", CLAUDE)[0]:
        records.append(send(engine.prepare(request.url, HEADERS, request.body), simulator)[1])

    def fill(setting):
        writer = LedgerWriter(locate(setting, folder), folder)
        for n in range(count):
            record = records[n % len(records)]
            session = f"{record.session}-{n // len(records)}"
            writer.put(replace(record, id=os.urandom(16).hex(), at=record.at + n, session=session))
        assert writer.flush(120)
        writer.close()

    fill("ledger.db")
    row("A call, SQLite", sum(file.stat().st_size for file in folder.glob("ledger.db*")) // count)
    if os.environ.get("TEST_POSTGRES_BIN"):
        import psycopg

        with Cluster() as cluster:
            fill(cluster.url)
            with psycopg.connect(cluster.url) as database:
                size = (
                    "SELECT pg_total_relation_size('keepwarm_calls') / count(*) FROM keepwarm_calls"
                )
                row("A call, PostgreSQL", *database.execute(size).fetchone())


def main(arguments=None):
    names = [*workloads.WORKLOADS, TIMING]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--model", help=f"one model, in place of {CLAUDE} and {GPT}")
    parser.add_argument("--capacity", action="store_true", help="bytes and CPU, in place of cost")
    options = parser.parse_args(arguments)
    program = os.environ.get("TEST_REDIS_SERVER") or shutil.which("redis-server")
    if not program:
        parser.error("install redis-server, or name it in TEST_REDIS_SERVER")
    with tempfile.TemporaryDirectory() as folder, redis_running(folder, program) as server:
        if options.capacity:
            capacity_table([name for name in options.only if name != TIMING], server)
            return stored_table(server, Path(folder))
        print("Simulated input cost, pings included, as a share of the uncached cost.")
        models = [options.model] if options.model else [CLAUDE, GPT]
        worse = [case for model in models for case in cost_table(options.only, model, server.url)]
    return sys.exit("\n".join([f"Over {TOLERANCE:.0%}:", *worse])) if worse else None


if __name__ == "__main__":
    main()
