"""Replicas that share a real Redis. The provider is simulated."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import pytest

from benchmarks import replicas, workloads
from keepwarm import BudgetExceeded, ConfigError, Settings
from keepwarm.runtime import archive, budget_stores, sharing
from keepwarm.sharing import redis_link, trading
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.play import play
from tests.runtime.test_learned_state import MINUTES, SECRET, URL, command, tally, world
from tests.support.calls import CHAT, KEY, assistant, claude, gpt, send, simulate, text, user
from tests.support.redis import redis_running
from tests.support.servers import ROOT, free_port
from tests.support.upkeep import insist

__all__ = ["tally", "world"]

PASSWORD = "dummy-PASSWORD"


@pytest.fixture
def server(tmp_path):
    with redis_running(tmp_path, password=PASSWORD) as server:
        yield server


@pytest.fixture
def join(server, world, monkeypatch, tmp_path):
    """Starts a replica, with a data folder of its own."""
    monkeypatch.setattr("keepwarm.runtime.sharing.EVERY", 0.01)
    monkeypatch.setattr(sharing, "RETRY_REDIS_AFTER", 0.01)
    monkeypatch.setattr(sharing, "START_WAIT", 10)

    monkeypatch.setattr(trading, "EVERY", 0.01)

    def join(**settings):
        monkeypatch.setattr(budget_stores, "_stores", {})
        monkeypatch.setenv("KEEPWARM_HOME", str(tmp_path / f"machine-{len(world.runtimes)}"))
        runtime = world.start(**{"shared_state": server.url, "secret": SECRET, **settings})
        runtime.engine.exchange.before_call()
        return runtime

    yield join
    for runtime in world.runtimes:
        runtime.close()


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def spent_today(runtime):
    now = runtime.engine.clock()
    return runtime._counters.read([f"day:{int(now // 86_400)}"], now)[0].tokens


def tokens(record):
    return record.usage.total_input + record.usage.output


def test_a_new_machine_starts_from_what_others_learned_even_after_redis_is_emptied(
    world, join, server, monkeypatch, capsys, tmp_path
):
    first = join()
    for _ in range(20):
        world.call(first)
        world.clock.advance(20 * MINUTES)
    first.sync()
    until(lambda: first.engine.exchange._cursor)
    server.stop()
    server.start()
    world.call(first)
    log = f"{first.engine.exchange._link.prefix}lessons"
    until(lambda: server.client().hexists(log, "snapshot"))
    assert world.lifetimes(join()) == {"1h"}
    assert "1h" not in world.lifetimes(join(secret="another"))
    assert not list(tmp_path.glob("machine-*/*"))

    monkeypatch.setenv("KEEPWARM_SHARED_STATE", server.url)
    code, said = command(monkeypatch, capsys, "save", tmp_path / "file")
    assert code == 1
    assert "KEEPWARM_SECRET" in said
    monkeypatch.setenv("KEEPWARM_SECRET", SECRET)
    assert not command(monkeypatch, capsys, "save", tmp_path / "file")[0]
    shipped = world.start(secret=SECRET, shared_state="off", learned_file=str(tmp_path / "file"))
    assert world.lifetimes(shipped) == {"1h"}


def test_every_lesson_is_met_once_across_an_outage(world, join, server, tally, monkeypatch):
    monkeypatch.setattr(sharing, "SHORT_LOG", 100)
    monkeypatch.setattr(sharing, "REST", 0)
    three = [join() for _ in range(3)]

    def serve(calls, known):
        for n in range(calls):
            world.call(three[n % 3])
        if known:
            until(lambda: all(tally(runtime) == [1] * known for runtime in three))

    serve(9, known=9)
    server.stop()
    serve(9, known=None)
    server.start()
    serve(9, known=27)
    assert tally(join()) == [1] * 27


def test_a_replica_that_is_set_back_to_a_snapshot_keeps_its_unsent_lessons(
    world, join, server, tally
):
    first, second = join(), join()
    world.call(first)
    until(lambda: tally(second) == [1] and first.engine.exchange._cursor)
    exchange, log = second.engine.exchange, f"{first.engine.exchange._link.prefix}lessons"
    with exchange._lock:
        world.call(second)
        exchange._collect()  # as when Redis goes away between a read and a write
        world.call(second)
        server.client().delete(log)
        world.call(first)
        until(lambda: server.client().hexists(log, "snapshot"))
    until(lambda: tally(first) == tally(second) == [1] * 4)


@pytest.mark.parametrize("trouble", ["freeze", "stop"])
def test_only_one_call_waits_for_redis_and_what_was_spent_meanwhile_counts_once(
    world, join, server, monkeypatch, caplog, trouble
):
    budgets = {"day_tokens": 10**9}
    early = join(budgets=budgets)
    total = tokens(world.call(early))
    early.sync()
    getattr(server, trouble)()
    monkeypatch.setattr(sharing, "START_WAIT", 0.05)
    late, records = join(budgets=budgets), []
    records += map(world.call, (early, late))
    # Were another call to touch a frozen Redis, it would never end.
    monkeypatch.setattr(redis_link, "TIMEOUT", 3600)
    caller = threading.Thread(
        target=lambda: records.extend(world.call(each) for each in [early, late] * 4), daemon=True
    )
    caller.start()
    caller.join(20)
    done, logged = len(records), caplog.text
    server.thaw() if trouble == "freeze" else server.start()
    assert logged.count(f"Cannot share budgets: Redis at 127.0.0.1:{server.port} ") == 2
    assert done == 10
    total += sum(map(tokens, records))
    three = early, late, join(budgets=budgets)
    until(lambda: [spent_today(each) for each in three] == [total] * 3)
    assert PASSWORD not in caplog.text


def test_a_closed_replica_with_no_budget_stops_calling_redis(join, server):
    before = set(threading.enumerate())
    runtime = join()
    runtime.engine.services.claims().read(["a batch"], runtime.engine.clock())
    runtime.close()
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("scope", ["session", "tenant", "day"])
def test_a_budget_overshoots_by_one_call_at_the_most(server, scope):
    clock, gap, budget, spent = VirtualClock(), 0.03, 100_000, []
    simulator, settings = Simulator(clock), Settings(budgets={f"{scope}_tokens": budget})
    headers = KEY | {"x-keepwarm-session": "one", "x-keepwarm-tenant": "acme"}
    with closing(replicas.Fleet(server.url, settings, clock)) as three:
        for n in range(150):
            three.advance(clock() + gap)
            with suppress(BudgetExceeded):
                record = simulate(three.engines[n % 3], simulator, claude(), headers=headers)
                spent.append(tokens(record))
    assert budget <= sum(spent) <= budget + max(spent)


def test_a_forked_child_sends_only_what_it_spent_itself(world, join):
    parent = join(budgets={"day_tokens": 10**9})
    each = tokens(world.call(parent))
    if not (child := os.fork()):
        try:
            world.call(parent)
            parent.flush()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    parent.sync()
    assert spent_today(join(budgets={"day_tokens": 10**9})) == pytest.approx(2 * each, abs=20)


def test_redis_is_told_no_name_text_key_or_secret(world, join, server):
    runtime = join(budgets={"session_tokens": 10**9, "tenant_usd": 5}, stabilize=True)
    headers = {"x-keepwarm-session": "PRIVATE-session", "x-keepwarm-tenant": "PRIVATE-tenant"}
    with server.client().monitor() as monitor:
        for request, url in (
            (claude(user("PRIVATE"), system=text(3000, "PRIVATE")), URL),
            (gpt(user("PRIVATE")), CHAT),
            (gpt(user("PRIVATE"), prompt_cache_key="PRIVATE-key", user="PRIVATE-user"), CHAT),
        ):
            simulate(
                runtime.engine, world.simulator, request, url, headers | {"x-api-key": "KEY-1"}
            )
        runtime.close()
        server.client().echo("the end")
        heard = b""
        while b"the end" not in heard:
            heard += monitor.connection.read_response(disable_decoding=True)
    assert b"keepwarm-learned" in heard
    assert b":total:" in heard
    assert not [word for word in ("PRIVATE", "KEY-1", SECRET) if word.encode() in heard]


def turn(number):
    history = [user(text(1500, "question"))]
    for n in range(number):
        history += [assistant(text(50, f"answer {n}")), user(text(50, f"more {n}"))]
    return claude(*history)


@pytest.mark.parametrize(("daily_usd", "pings"), [(10, 3), (0.003, 2)])
def test_one_conversation_gets_one_stream_of_pings_under_one_cap(
    server, monkeypatch, daily_usd, pings
):
    insist(monkeypatch, pings=3)
    clock, sent = VirtualClock(), []
    simulator, settings = (
        Simulator(clock),
        Settings(keep_alive=True, keep_alive_daily_usd=daily_usd),
    )
    with closing(replicas.Fleet(server.url, settings, clock)) as three:
        for n in range(5):
            simulate(three.engines[n % 3], simulator, turn(n))
            three.advance(clock() + (20, 0.01)[n % 2])
        assert [engine.next_ping_at() is not None for engine in three.engines] == [0, 1, 0]
        sent += [send(ping, simulator) for ping in three.pings_until(clock() + 3600)]
        assert len(sent) == pings
        # Another replica's pings come out of the same cap.
        simulate(three.engines[2], simulator, turn(5))
        more = [send(ping, simulator) for ping in three.pings_until(clock() + 3600)]
        assert len(more) == (3 if daily_usd == 10 else 0)


@pytest.mark.parametrize("trouble", [None, "stopped", "frozen", "emptied"])
def test_no_ping_is_sent_by_a_replica_that_may_have_missed_a_turn(
    world, join, server, monkeypatch, trouble
):
    insist(monkeypatch)
    runtime = join(keep_alive=True)
    simulate(runtime.engine, world.simulator, turn(0), URL)
    until(lambda: runtime.engine.exchange._cursor)
    world.clock.set(runtime.engine.next_ping_at())
    if trouble == "emptied":
        server.client().flushall()
    elif trouble:
        server.stop() if trouble == "stopped" else server.freeze()
    runtime.sync()
    pings = runtime.engine.due_pings()
    server.thaw()
    assert len(pings) == (trouble is None)


def test_a_missing_or_mismatched_secret_is_named(world, join, caplog):
    join(), join()
    assert not caplog.records
    world.call(join(secret=None))
    assert "no secret is set" in caplog.text
    join(secret="another")
    assert "with a different secret" in caplog.text


def test_a_missing_extra_is_named_and_fails_no_call(world, monkeypatch, caplog):
    monkeypatch.setattr(archive, "find_spec", lambda _: None)
    assert world.call(world.start(shared_state="redis://127.0.0.1:9", secret=SECRET)).usage
    assert "'redis>=" in caplog.text


def test_a_wrong_password_is_named_and_not_shown(world, join, server, caplog):
    caplog.set_level(logging.DEBUG)
    assert world.call(join(shared_state=server.url.replace(PASSWORD, "WRONG-WORD"))).usage
    assert f"Redis at 127.0.0.1:{server.port} needs another user name or password" in caplog.text
    assert "WRONG-WORD" not in caplog.text


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("redis://:HIDDEN@127.0.0.1", True),
        ("redis://HIDDEN@127.0.0.1/2", True),
        ("rediss://me:HID@DEN@127.0.0.1:6380/0?ssl_ca_certs=/ca.pem", True),
        ("redis://127.0.0.1?password=HIDDEN", True),
        ("redis://:HID/DEN@127.0.0.1", False),
        ("redis://me:12?HIDDEN@127.0.0.1", False),
        ("redis://:HID#DEN@127.0.0.1", False),
        ("redis://:HIDDEN@127.0.0.1:port", False),
        ("redis:/:HIDDEN@127.0.0.1", False),
        ("valkey://:HIDDEN@127.0.0.1", False),
    ],
)
def test_the_password_is_never_shown(url, allowed):
    if allowed:
        shown = repr(Settings(shared_state=url))
    else:
        with pytest.raises(ConfigError, match="shared_state") as refused:
            Settings(shared_state=url)
        shown = str(refused.value)
    assert "HID" not in shown
    assert "DEN" not in shown


def test_over_tls_the_certificate_is_checked(world, join, tmp_path, caplog):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    options = ["--tls-port", str(port), "--tls-auth-clients", "no"]
    options += ["--tls-key-file", key, "--tls-cert-file", certificate]
    with redis_running(tmp_path, options=options) as secure:
        url = f"rediss://127.0.0.1:{port}"
        join(shared_state=url).close()
        assert "certificate verify failed" in caplog.text
        assert not secure.client().dbsize()
        join(shared_state=f"{url}?ssl_ca_certs={certificate}").close()
        assert secure.client().dbsize()


def test_short_processes_share_a_budget_from_their_first_call(server):
    settings = {"shared_state": server.url, "secret": SECRET, "ledger": "off"}
    program = f"""
from keepwarm import Settings
from keepwarm.runtime import Runtime, sharing
from keepwarm.simulator import Simulator
from tests.support.calls import claude, simulate
sharing.START_WAIT = 20
runtime = Runtime(Settings(**{json.dumps(settings)}, budgets={{"day_tokens": 1000}}))
simulate(runtime.engine, Simulator(), claude())
"""
    first, second = (
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=60)
        for _ in range(2)
    )
    assert (first.returncode, first.stderr) == (0, b"")
    assert b"BudgetExceeded" in second.stderr


def rotation_over_one(server, name, **settings):
    traffic, settings = workloads.traffic(name, "claude-sonnet-4-6")[0], Settings(**settings)
    traffic.requests[60:] = []
    return replicas.in_rotation(traffic, settings, server.url).units / play(traffic, settings).units


@pytest.mark.parametrize(
    ("name", "stabilize"),
    [("documents", False), ("aider", False), ("clock", True), ("per-customer", True)],
)
def test_three_replicas_in_rotation_cost_what_one_does(server, name, stabilize):
    assert rotation_over_one(server, name, stabilize=stabilize) <= 1 + replicas.TOLERANCE


def test_three_that_exchange_nothing_cost_more(server, monkeypatch):
    monkeypatch.setattr(replicas.Fleet, "beat", lambda _: None)
    assert rotation_over_one(server, "clock", stabilize=True) > 1 + replicas.TOLERANCE
