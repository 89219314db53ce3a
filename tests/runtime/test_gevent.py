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


def test_a_call_ends_while_its_hold_is_being_renewed():
    program = """
import faulthandler, json, keepwarm
faulthandler.dump_traceback_later(60, exit=True)
engine = keepwarm.Engine(keepwarm.Settings(budgets={"day_usd": 1}))
import gevent.monkey
gevent.monkey.patch_all()
turn = {"role": "user", "content": "Hello"}
body = json.dumps({"model": "claude-sonnet-4-6", "max_tokens": 9, "messages": [turn]})
call = engine.prepare("http://127.0.0.1:9/v1/messages", {"x-api-key": "dummy"}, body.encode())
spending = engine.services.budgeting.spending
swap = spending.swap
spending.swap = lambda *args: gevent.sleep(0.01) or print("swapped") or swap(*args)  # as Redis
renewing = gevent.spawn(call.budget_hold.renew, engine.clock() + 600)
gevent.joinall([renewing, gevent.spawn(call.finish)], raise_error=True)
"""
    assert run_python(program) == "swapped\n" * 2


def test_a_bedrock_stream_is_read_to_its_end():
    program = """
import faulthandler, sys, keepwarm.clients.bedrock
faulthandler.dump_traceback_later(60, exit=True)
import gevent.monkey
gevent.monkey.patch_all()
import boto3
client = keepwarm.wrap(boto3.client(
    "bedrock-runtime", "us-east-1", endpoint_url=sys.argv[1],
    aws_access_key_id="dummy", aws_secret_access_key="dummy",
))
def slowly(chunks):
    for chunk in chunks:
        gevent.sleep(0)
        yield chunk
def slow_down(response, **_):
    stream = response[0].raw.stream
    response[0].raw.stream = lambda *args: slowly(stream(1))
client.meta.events.register("needs-retry", slow_down)
turn = {"role": "user", "content": [{"text": "Hello"}]}
reply = client.converse_stream(modelId="anthropic.claude-sonnet-4-6", messages=[turn])
print(*list(reply["stream"])[-1])
"""
    with Simulator().serve() as upstream:
        assert run_python(program, upstream) == "metadata\n"
