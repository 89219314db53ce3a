"""gevent patches `threading` after a preloaded program has made its locks and threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from urllib.request import urlopen

import pytest

from keepwarm.simulator import Simulator
from tests.ledger.records import run_python
from tests.support.redis import redis_running
from tests.support.servers import free_port, ledger_rows, serving

SESSIONS = [f"session-{number}" for number in range(12)]


@pytest.mark.parametrize("store", ["folder", "redis"])
@pytest.mark.parametrize(
    ("preload", "start"),
    [(False, "wraps"), (True, "wraps"), (True, "calls"), (True, "patches first")],
)
def test_gunicorn_answers_and_records_calls_that_arrive_together(preload, start, store, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "--worker-class=gevent", "--no-control-socket"]
    command += [*["--preload"] * preload, f"--bind=127.0.0.1:{port}", "tests.runtime.gevent_app"]

    def ask(session):
        with urlopen(f"http://127.0.0.1:{port}/?{session}", timeout=60) as reply:
            return int(reply.read())

    with (
        redis_running(tmp_path) if store == "redis" else nullcontext() as redis,
        Simulator(latency=0.05).serve() as upstream,
    ):
        variables = {
            "START": start,
            "UPSTREAM": upstream,
            "KEEPWARM_HOME": str(tmp_path / "home"),
            "KEEPWARM_SHARED_STATE": redis.url if redis else "auto",
            "KEEPWARM_SECRET": "s" * 32,
            "KEEPWARM_BUDGETS__DAY_USD": "100",
            "KEEPWARM_KEEP_ALIVE": "true",
        }
        with (
            serving(command, port, tmp_path, **variables) as server,
            ThreadPoolExecutor(len(SESSIONS)) as pool,
        ):
            assert list(pool.map(ask, SESSIONS)) == [1] * len(SESSIONS)
        if redis:
            assert redis.client().keys("*lessons")
    expected = SESSIONS + ["at import"] * (start != "wraps")
    assert sorted(name for (name,) in ledger_rows(tmp_path, "session")) == sorted(expected)
    assert "Traceback" not in server.log.read_text()


def test_a_lock_that_was_used_before_the_patch_takes_greenlets_in_turn():
    program = """
from keepwarm.forks import ProcessLock
lock, steps = ProcessLock(), []
with lock:
    import gevent.monkey
    gevent.monkey.patch_all()
def work():
    with lock:
        steps.append("in")
        gevent.sleep(0.01)
        steps.append("out")
gevent.joinall([gevent.spawn(work) for _ in range(2)], raise_error=True)
print(*steps)
"""
    assert run_python(program) == "in out in out\n"
