"""What is learned: across restarts, between workers, and in a shipped file. All simulated."""

import json
import logging
import os
import sqlite3
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from keepwarm import cli
from keepwarm.engine.core import Engine
from keepwarm.engine.memory import Memory
from keepwarm.planning.decisions import Accepted
from keepwarm.runtime import Runtime, sharing
from keepwarm.runtime.folders import data_dir
from keepwarm.settings import Settings
from keepwarm.sharing import learned, lesson_file
from keepwarm.simulator import Simulator, VirtualClock
from tests.ledger.records import run_python
from tests.support.calls import claude, markers, prepare, simulate, text, user

BASE = "http://127.0.0.1:9"
URL = f"{BASE}/v1/messages"
SECRET = "a secret for the whole fleet"
MINUTES, DAY = 60, 86_400


def one_shot(number):
    return claude(user(text(200, f"PRIVATE question {number}")), system=text(3000, "PRIVATE rule"))


class World:
    def __init__(self):
        self.clock = VirtualClock()
        self.simulator = Simulator(self.clock)
        self.runtimes = []

    def start(self, **settings):
        settings = {"ledger": "off", "providers": {"anthropic": {"base_url": BASE}}, **settings}
        self.runtimes.append(Runtime(Settings(**settings), self.clock))
        return self.runtimes[-1]

    def call(self, runtime, key="DUMMY-KEY"):
        request = one_shot(len(self.simulator.bills))
        return simulate(runtime.engine, self.simulator, request, URL, {"x-api-key": key})

    def cron(self, runs, gap, **settings):
        for _ in range(runs):
            runtime = self.start(**settings)
            self.call(runtime)
            runtime.close()
            self.clock.advance(gap)

    def lifetimes(self, runtime, key="DUMMY-KEY"):
        call = prepare(runtime.engine, one_shot("next"), URL, {"x-api-key": key})
        return set(markers(call.body).values())


@pytest.fixture
def world():
    world = World()
    yield world
    for runtime in world.runtimes:
        runtime.close()


@pytest.fixture
def tally(monkeypatch):
    """Makes each engine's learning a count of the calls it knows, which shows any met twice."""

    def of(engine):
        return vars(engine.memory).setdefault("known", Counter())

    def tell(memory, told):
        if not isinstance(told, Accepted):
            return
        lesson = os.urandom(8).hex()
        vars(memory).setdefault("known", Counter())[lesson] += 1
        vars(memory).setdefault("outbox", []).append(b"\0" + lesson.encode())

    def take_lessons(engine):
        with engine.memory.lock:
            return vars(engine.memory).pop("outbox", [])

    def learn(engine, lessons):
        with engine.memory.lock:
            held = vars(engine.memory).get("held", ())
            of(engine).update(name for each in lessons if (name := each[1:].decode()) not in held)

    # Like the real one, a snapshot names the lessons in it that have yet to reach the log.
    def snapshot(engine):
        with engine.memory.lock:
            untold = [each[1:].decode() for each in vars(engine.memory).get("outbox", [])]
            return b"\0" + json.dumps([of(engine), untold]).encode()

    def restore(engine, data):
        with engine.memory.lock:
            known, engine.memory.held = json.loads(data[1:])
            engine.memory.known = Counter(known)

    monkeypatch.setattr(Memory, "tell", tell)
    for method in (take_lessons, learn, snapshot, restore):
        monkeypatch.setattr(Engine, method.__name__, method)
    return lambda runtime: sorted(of(runtime.engine).values())


def store_file():
    [file] = data_dir().glob("learned-*.db")
    return file


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["keepwarm", "learned", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        cli.main()
    printed = capsys.readouterr()
    return ended.value.code, printed.out + printed.err


def test_runs_twenty_minutes_apart_learn_the_long_lifetime(world):
    world.cron(20, 20 * MINUTES)
    assert all(bill.hit_rate > 0.8 for bill in world.simulator.bills[-5:])
    assert world.lifetimes(world.start()) == {"1h"}
    assert "1h" not in world.lifetimes(world.start(shared_state="off"))
    assert "1h" not in world.lifetimes(world.start(secret="another"))


def test_runs_a_day_apart_stop_paying_for_writes(world):
    world.cron(20, DAY)
    assert world.simulator.bills[0].cache_write
    assert not any(bill.cache_write for bill in world.simulator.bills[-5:])


CRON_JOB = """
    import sys, time
    time.time = lambda: float(sys.argv[2])
    import json, keepwarm, urllib.request
    from keepwarm.runtime import runtime_for
    from tests.support.calls import claude, text, user
    url = sys.argv[1]
    settings = keepwarm.Settings(ledger="off", providers={"anthropic": {"base_url": url}})
    request = claude(user(text(200, "PRIVATE " + sys.argv[2])), system=text(3000, "PRIVATE"))
    headers = {"x-api-key": "DUMMY-KEY", "content-type": "application/json"}
    engine = runtime_for(settings).engine
    call = engine.prepare(url + "/v1/messages", headers, json.dumps(request).encode())
    with urllib.request.urlopen(urllib.request.Request(call.url, call.body, call.headers)) as reply:
        call.start(reply.status, dict(reply.headers))
        call.feed(reply.read())
    call.finish()
"""


def test_real_processes_learn_and_leave_nothing_private(world):
    with world.simulator.serve() as url:
        for _ in range(10):
            run_python(CRON_JOB, url, str(world.clock()))
            world.clock.advance(20 * MINUTES)
    assert world.simulator.bills[-1].hit_rate > 0.8
    assert store_file()
    for file in data_dir().iterdir():
        assert file.stat().st_mode & 0o777 == 0o600
        assert b"PRIVATE" not in file.read_bytes()
        assert b"DUMMY-KEY" not in file.read_bytes()


def test_workers_meet_each_lesson_once_through_compactions(world, tally, monkeypatch):
    monkeypatch.setattr(sharing, "SHORT_LOG", 300)
    monkeypatch.setattr(lesson_file, "OVERLAP", 0)
    *busy, sleeper = (world.start() for _ in range(4))
    world.call(sleeper)
    sleeper.close()
    serving = threading.Lock()

    def work(runtime):
        for _ in range(20):
            with serving:
                world.call(runtime)
            runtime.flush()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, busy))
    for runtime in (*busy, sleeper, world.start()):
        runtime.sync()
        assert tally(runtime) == [1] * 61
    with closing(sqlite3.connect(store_file())) as database:
        assert database.execute("SELECT count(*) FROM log").fetchone()[0] < 20


def wait_until(condition):
    deadline = time.monotonic() + 8
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_lessons_travel_unasked_and_the_thread_ends_in_a_lull(world, tally, monkeypatch):
    monkeypatch.setattr(sharing, "EVERY", 0.005)
    before = set(threading.enumerate())
    one, other = world.start(), world.start()
    world.call(one), world.call(other)
    wait_until(lambda: tally(one) == tally(other) == [1, 1])
    monkeypatch.setattr("keepwarm.background.IDLE_AFTER", 0)
    wait_until(lambda: set(threading.enumerate()) <= before)
    world.call(one)
    one.sync()
    world.lifetimes(other)
    assert tally(other) == [1, 1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("handed_over", [False, True])
def test_forked_workers_do_not_repeat_their_parents_lessons(world, tally, handed_over):
    parent = world.start()
    world.call(parent)
    if handed_over:
        parent.sync()
    children = []
    for _ in range(3):
        if not (child := os.fork()):
            try:
                world.call(parent)
                wait_until(lambda: parent.sync() or len(tally(parent)) == 4)
                os._exit(int(tally(parent) != [1] * 4))
            finally:
                os._exit(2)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
    parent.sync()
    assert tally(parent) == [1] * 4


def test_a_damaged_file_warns_once_and_is_begun_again(world, tally, caplog):
    world.cron(1, 0)
    store_file().write_bytes(b"not a database, " * 500)
    world.cron(3, 0)
    [warning] = caplog.messages
    assert "damaged" in warning
    later = world.start()
    later.sync()
    assert len(tally(later)) >= 2


@pytest.mark.parametrize("secret", [None, SECRET])
def test_an_unwritable_folder_warns_once(world, tmp_path, caplog, secret):
    data_dir().write_text("a file, where a folder should be")
    runtime = world.start(ledger=str(tmp_path / "ledger.db"), secret=secret)
    for _ in range(3):
        assert world.call(runtime).usage
        runtime.sync()
    [warning] = caplog.messages
    assert "learns by itself" in warning


def test_a_full_disk_warns_once_and_the_lessons_wait(world, tally, caplog, monkeypatch):
    monkeypatch.setattr(sharing, "RETRY_AFTER", 0)
    monkeypatch.setattr(sharing, "EVERY", 5)
    runtime = world.start()
    connect, full = sqlite3.connect, [True]

    def cramped(*args, **options):
        database = connect(*args, **options)
        database.execute(f"PRAGMA max_page_count = {1 if full else 10**6}")
        return database

    monkeypatch.setattr(sqlite3, "connect", cramped)
    for _ in range(3):
        assert world.call(runtime).usage
        runtime.sync()
    [warning] = caplog.messages
    assert "full" in warning
    full.clear()
    runtime.sync()
    later = world.start()
    later.sync()
    assert tally(later) == tally(runtime) == [1, 1, 1]


def plant_snapshot(state):
    data = learned.pack(learned.Snapshot("", [], state))
    with closing(sqlite3.connect(store_file())) as database, database:
        assert database.execute("UPDATE snapshot SET data = ?", [data]).rowcount == 1
    return data


def test_an_outdated_snapshot_does_not_stop_learning(world, caplog, monkeypatch):
    monkeypatch.setattr(sharing, "SHORT_LOG", 0)  # so each run also restores a real snapshot
    world.cron(1, 0)
    plant_snapshot(b"\0 from an earlier engine")
    world.cron(20, 20 * MINUTES)
    assert len(caplog.messages) == 1
    assert world.lifetimes(world.start()) == {"1h"}


def test_a_newer_snapshot_is_never_overwritten(world, caplog, monkeypatch):
    monkeypatch.setattr(sharing, "SHORT_LOG", 0)
    running = world.start()
    world.call(running)
    running.flush()
    newer = plant_snapshot(b"\xff from a later engine")
    for runtime in (running, world.start()):
        assert world.call(runtime).usage
        runtime.close()
    assert len(caplog.messages) == 2
    with closing(sqlite3.connect(store_file())) as database:
        assert database.execute("SELECT data FROM snapshot").fetchall() == [(newer,)]


@pytest.fixture
def shipped(world, tmp_path, monkeypatch, capsys):
    """A file saved on one machine, and then a host that can write nothing."""
    world.cron(20, 20 * MINUTES, secret=SECRET, scope="shop")
    monkeypatch.setenv("KEEPWARM_SECRET", SECRET)
    file = tmp_path / "keepwarm.learned"
    code, printed = command(monkeypatch, capsys, "save", file, "--json")
    assert (code, json.loads(printed)["accounts"]) == (0, 1)
    monkeypatch.setenv("KEEPWARM_HOME", str(file / "no folder can be here"))
    return file


def test_a_shipped_file_works_on_a_read_only_host_with_another_key(world, shipped, caplog):
    host = world.start(learned_file=str(shipped), secret=SECRET, scope="shop", ledger="stdout")
    assert world.lifetimes(host, key="OTHER") == {"1h"}
    assert world.call(host, key="OTHER").usage
    assert host.flush()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    for private in (SECRET, "PRIVATE", "DUMMY-KEY", "shop"):
        assert private.encode() not in shipped.read_bytes()


@pytest.mark.parametrize(
    ("settings", "spoil", "named"),
    [
        ({"secret": None}, bytes, "none is set here"),
        ({"secret": "another"}, bytes, "another is set here"),
        ({"scope": None}, bytes, "another API key, scope or base URL"),
        ({"learned_file": "/nowhere/file"}, bytes, "No such file"),
        ({}, lambda data: data[:-9], "cut short"),
        ({}, lambda data: b"", "not a file that"),
        ({}, lambda data: data.replace(b"\0\1", b"\0\2", 1), "newer keepwarm"),
    ],
)
def test_a_file_that_cannot_help_says_why_once(world, shipped, caplog, settings, spoil, named):
    shipped.write_bytes(spoil(shipped.read_bytes()))
    good = {"learned_file": str(shipped), "secret": SECRET, "scope": "shop"}
    host = world.start(**good | settings)
    assert world.call(host).usage
    assert world.call(host).usage
    [warning] = caplog.messages
    assert named in warning


def test_the_commands_refuse_clearly(shipped, tmp_path, monkeypatch, capsys):
    assert command(monkeypatch, capsys, "check", shipped)[0] == 0
    monkeypatch.setenv("KEEPWARM_SECRET", "another")
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    saved = shipped.read_bytes()
    for arguments, named in [
        (("check", shipped), "KEEPWARM_SECRET"),
        (("save", shipped), "Nothing has been learned"),
        (("save", notes), "not a learned file"),
    ]:
        code, printed = command(monkeypatch, capsys, *arguments)
        assert code == 1
        assert named in printed
    assert (notes.read_text(), shipped.read_bytes()) == ("mine", saved)


def test_the_machines_own_secret_can_be_given_to_the_host(world, tmp_path, monkeypatch, capsys):
    world.cron(20, 20 * MINUTES)
    secret, file = (data_dir() / "secret").read_text(), tmp_path / "keepwarm.learned"
    code, printed = command(monkeypatch, capsys, "save", file)
    assert code == 0
    assert secret not in printed
    monkeypatch.setenv("KEEPWARM_HOME", str(tmp_path / "host"))
    assert world.lifetimes(world.start(learned_file=str(file), secret=secret)) == {"1h"}
