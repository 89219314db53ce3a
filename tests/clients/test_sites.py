"""Each call's record names the line of the program that made it."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import anyio.to_thread
import pytest
import uvloop

import keepwarm
from keepwarm.accounting.miss import Cause, Change, Miss
from keepwarm.cli import main
from keepwarm.runtime.folders import data_dir
from tests.clients.sdks import CLAUDE
from tests.ledger.records import record, store
from tests.support import preloaded

REQUEST = {"model": CLAUDE, "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
instrumented = pytest.mark.parametrize("way", ["instrument"], indirect=True)


def line_above():
    return f"tests/clients/test_sites.py:{inspect.currentframe().f_back.f_lineno - 1}"


@pytest.fixture
def make(upstream, way):
    def make(kind):
        client = kind(base_url=upstream.url, api_key="dummy")
        return keepwarm.wrap(client) if way == "wrap" else keepwarm.instrument() or client

    return make


@pytest.mark.parametrize("way", ["wrap", "instrument"], indirect=True)
async def test_a_call_has_the_nearest_line_of_the_program(make, records):
    make(anthropic.Anthropic).messages.create(**REQUEST)
    lines = [line_above()]
    await make(anthropic.AsyncAnthropic).messages.create(**REQUEST)
    lines.append(line_above())
    assert [(each.site, each.framework) for each in records] == [(line, None) for line in lines]


@instrumented
def test_threads_and_pooled_jobs_have_the_line_that_started_each(make, records):
    create = make(anthropic.Anthropic).messages.create
    (thread := threading.Thread(target=create, kwargs=REQUEST)).start()
    lines = [line_above()]
    thread.join()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(create, **REQUEST).result()
        lines.append(line_above())
        pool.submit(create, **REQUEST).result()
        lines.append(line_above())
    assert [record.site for record in records] == lines


@instrumented
@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_task_has_the_line_that_started_it(make, records, run):
    async def main():
        async with make(anthropic.AsyncAnthropic) as client:
            await asyncio.gather(*[client.messages.create(**REQUEST) for _ in range(2)])
            return line_above()

    line = run(main())
    assert [record.site for record in records] == [line, line]


@instrumented
async def test_each_job_in_anyios_threads_has_its_own_line(make, records):
    create = partial(make(anthropic.Anthropic).messages.create, **REQUEST)
    await anyio.to_thread.run_sync(create)
    lines = [line_above()]
    await anyio.to_thread.run_sync(create)
    assert [record.site for record in records] == [*lines, line_above()]


PROGRAM = """import anthropic, keepwarm, strands
client = keepwarm.wrap(anthropic.Anthropic(base_url={url!r}, api_key="dummy"))
strands.ask(client.messages.create, {request!r})
"""


@pytest.mark.parametrize(
    ("kept_in", "site"),
    [
        ("alice/work/shop", "shop/search.py:3"),
        ("alice/libraries/shop", "shop/search.py:3"),  # installed by pip
        ("alice", "search.py:3"),  # imported from above the home folder
    ],
)
def test_the_report_has_a_path_within_the_program(upstream, tmp_path, kept_in, site):
    libraries, package = tmp_path / "alice/libraries", tmp_path / kept_in
    (libraries / "strands-1.dist-info").mkdir(parents=True)
    (libraries / "strands.py").write_text("def ask(create, request): create(**request)")
    package.mkdir(parents=True, exist_ok=True)
    (package / "search.py").write_text(PROGRAM.format(url=upstream.url, request=REQUEST))
    environ = os.environ | {"HOME": str(tmp_path / "alice"), "PYTHONPATH": str(libraries)}

    def run(*words):
        command = [preloaded.python(), "-m", *words]
        return subprocess.check_output(command, cwd=package.parent, env=environ, text=True)

    run(f"{package.name}.search")
    report = json.loads(run("keepwarm", "report", "--by", "site", "--json"))
    assert [(group["site"], group["calls"]) for group in report["groups"]] == [(site, 1)]
    assert f",{site},Strands" in run("keepwarm", "report", "--csv")


def test_explain_lists_a_problems_sites_and_its_frameworks_remedy(monkeypatch, capsys):
    def lost(tokens, site, framework):
        miss = Miss(cause=Cause.HISTORY_CHANGED, kind=Change.TRIMMING, lost_tokens=tokens, fix="F.")
        return record(miss=miss, site=site, framework=framework)

    data_dir().mkdir(parents=True, exist_ok=True)
    calls = lost(2000, "a.py:1", None), *(lost(9000, "b.py:2", "Strands") for _ in range(2))
    store(data_dir() / "ledger.db", *calls)
    monkeypatch.setattr(sys, "argv", ["keepwarm", "explain"])
    with pytest.raises(SystemExit):
        main()
    text = " ".join(capsys.readouterr().out.split())
    assert text.index("At b.py:2, through Strands: 2 calls") < text.index("At a.py:1: 1 call")
    assert "In Strands: By default an Agent keeps only its last 40 messages" in text
