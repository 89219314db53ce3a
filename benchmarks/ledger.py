"""How long the report and the dashboard take on a large ledger, on SQLite and on PostgreSQL.

Run with `python -m benchmarks.ledger FOLDER [ROWS [WORDS]]`. The ledgers are kept in FOLDER for
the next run, and WORDS picks the lines whose names have them.

PostgreSQL is measured if TEST_POSTGRES_BIN is set, with its default settings but no fsync.
Each time is the median of three. `report` runs as a process, so its time includes starting Python.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil
from sqlalchemy import func, select

from benchmarks.ledger_rows import MODELS, load
from keepwarm.dashboard.views import VIEWS
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import PostgresUrl
from keepwarm.ledger.schema import calls, sums
from tests.support.postgres import PASSWORD, Cluster

MONTH_AGO = "2026-12-01T12:20"  # before the last row, and not on the hour
KEEPWARM = [sys.executable, "-m", "keepwarm"]
MODEL = next(iter(MODELS))  # the commonest
TIMED = [psutil.Process()]
SEARCHED = ("sessions", "tenants")
PAGES = {
    "a search that finds few": (SEARCHED, "search=-399"),
    "a search that finds nearly all": (SEARCHED, "search=t"),
    "sessions, page 2,000": (["sessions"], "list=sessions&page=2000"),
    "the commonest cause": (["cause"], "cause=expired"),
    "a search within that cause": (["cause"], "cause=expired&search=-399"),
}


class KeptCluster(Cluster):
    def __init__(self, folder):
        super().__init__()
        self._folder.rmdir()
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def __enter__(self):
        if not (self._folder / "data").exists():
            return super().__enter__()
        with (self._folder / "data/postgresql.conf").open("a") as settings:
            settings.write(f"port={self.port}\n")
        self.start()
        self.url = f"postgresql://keepwarm:{PASSWORD}@127.0.0.1:{self.port}/ledger0"
        return self

    def __exit__(self, *error):
        self.stop()


@contextmanager
def filled(folder, kind, rows):
    """A ledger's setting and location. It is loaded afresh unless a whole one was kept."""
    folder, done = folder / f"{kind}-{rows}", folder / f"{kind}-{rows}.loaded"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)

    def ready(location):
        if not done.exists():
            print(f"Loading {rows:,} rows into {kind}...", file=sys.stderr)
            load(location, rows)
            done.touch()
        return location

    if kind == "sqlite":
        yield str(folder / "ledger.db"), ready(folder / "ledger.db")
    else:
        with KeptCluster(folder) as cluster:
            pid = (folder / "data/postmaster.pid").read_text().split()[0]
            TIMED[1:] = [psutil.Process(int(pid))]  # it has left this process's family
            yield cluster.url, ready(PostgresUrl(cluster.url))


def seconds(job):
    """On the clock, and of processor time."""
    times = []
    for _ in range(3):
        spent, start = processor_seconds(), time.perf_counter()
        job()
        times.append((time.perf_counter() - start, processor_seconds() - spent))
    return map(median, zip(*times, strict=True))


def processor_seconds():
    """Of this process, PostgreSQL and their children, whether those still run or have ended."""
    time.sleep(0.1)  # for PostgreSQL to collect the processes of closed connections
    spent = 0
    for process in (each for root in TIMED for each in (root, *root.children(recursive=True))):
        with suppress(psutil.NoSuchProcess):
            spent += sum(process.cpu_times()[:4])
    return spent


def reports(where, session):
    def run(*options):
        command = [*KEEPWARM, "report", *options]
        subprocess.run(command, **where, check=True, stdout=subprocess.DEVNULL)

    yield "report that finds nothing (start-up)", partial(run, "--session", "none")
    for by in ("day", "model", "tenant", "session"):
        yield f"report --by {by}", partial(run, "--by", by)
        yield f"report --by {by} --since (30 days)", partial(run, "--by", by, "--since", MONTH_AGO)
    yield "report --model", partial(run, "--model", MODEL)
    yield "report --session", partial(run, "--session", session)
    yield "report --by session --json (every session)", partial(run, "--by", "session", "--json")


def dashboard(where, session):
    command = [*KEEPWARM, "dashboard", "--port", "0"]
    with subprocess.Popen(command, **where, stdout=subprocess.PIPE, text=True) as server:
        try:
            [(url, token)] = re.findall(r"(http://\S+)/#token=(\S+)", server.stdout.readline())
            opener = build_opener(ProxyHandler({}))
            opener.addheaders = [("x-keepwarm-token", token)]

            def get(path):
                with opener.open(url + path, timeout=120) as reply:
                    assert reply.read(), f"{path} shows nothing"

            def load_page(views, query):
                """As the browser does: two small requests, and then every view at once."""
                get("/version")
                get(f"/period?{query}")
                with ThreadPoolExecutor() as pool:
                    list(pool.map(get, (f"/views/{view}?{query}" for view in views)))

            yield "dashboard version", partial(get, "/version")
            for only in ({}, {"since": MONTH_AGO}, {"model": MODEL}, {"session": session}):
                for view in VIEWS:
                    if view in ("cause", "no-calls") or (view == "calls" and "session" not in only):
                        continue  # it has nothing to show
                    label = f"dashboard {view}, {next(iter(only), 'unfiltered')}"
                    yield label, partial(get, f"/views/{view}?{urlencode(only)}")
            for label, (views, query) in PAGES.items():
                yield f"dashboard page: {label}", partial(load_page, views, query)
        finally:
            server.terminate()


def measure(kind, setting, location, only):
    fetch, size = Ledger.at(location).fetch, func.sum(sums.c["size"])
    sessions = fetch(select(sums.c.session, size).group_by(sums.c.session).order_by(size.desc()))
    [(hourly, rows)] = fetch(select(func.count(), size))
    longest = sessions[0][0]
    scan, _ = seconds(
        partial(fetch, select(func.sum(calls.c.cost_micro), func.sum(calls.c.output)))
    )
    print(f"\n{kind}: {rows:,} rows, {len(sessions):,} sessions, {hourly:,} hourly sums")
    print(f"{'bare SELECT sum(...) of the table':<48}{scan:6.2f} s")
    with TemporaryDirectory() as home:
        environment = {"PATH": os.defpath, "KEEPWARM_HOME": home, "KEEPWARM_LEDGER": setting}
        where = {"env": environment, "cwd": home}
        for jobs in (reports(where, longest), dashboard(where, longest)):
            for label, job in jobs:
                if only in label:
                    took, spent = seconds(job)
                    figures = f"{took:6.2f} s {spent:6.2f} s of CPU {took / scan:6.1f} x the scan"
                    print(f"{label:<48}{figures}", flush=True)


def main(folder, rows=1_000_000, only=""):
    for kind in ("sqlite", "postgresql")[: 1 + bool(os.environ.get("TEST_POSTGRES_BIN"))]:
        with filled(Path(folder).absolute(), kind, int(rows)) as (setting, location):
            measure(kind, setting, location, only)


if __name__ == "__main__":
    main(*sys.argv[1:])
