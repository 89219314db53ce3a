"""Journals: what is written, what is read back, and what happens when either goes wrong."""

import gzip
import os
import shutil
import sqlite3
import threading
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest
from sqlalchemy import select

from keepwarm import Engine, Settings
from keepwarm.accounting.prices import PriceBook
from keepwarm.formats.reply import Usage
from keepwarm.ledger import journal as journals
from keepwarm.ledger import schema
from keepwarm.ledger.backlog import Backlog
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.faults import WarnOnce
from keepwarm.ledger.journal import Journal, from_line, journal_folder, to_line
from keepwarm.ledger.location import PostgresUrl
from keepwarm.ledger.pruning import Pruning
from keepwarm.ledger.rows import to_row
from keepwarm.ledger.totals import Selection, summarize
from keepwarm.runtime.folders import data_dir
from keepwarm.runtime.recording import Recorder, ledger_to_read
from keepwarm.simulator import Simulator
from tests.ledger.records import count, eventually, record, run_python, sql, store, write
from tests.support.calls import assistant, claude, simulate, text, user

SPOOL = Path(__file__).parents[1] / "released/0.1.0/spool.db.gz"  # written by that release


@pytest.fixture
def path():
    return data_dir() / "ledger.db"


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, path):
    on_server = request.param == "postgres"
    return PostgresUrl(request.getfixturevalue("postgres").url) if on_server else path


def backlog_of(place):
    """What one process has, less its thread."""
    return Backlog(place, data_dir(), WarnOnce())


def move(place):
    backlog_of(place).move(lambda: None, everyones=True)


def ids(place):
    found = sorted(name for (name,) in Ledger.at(place).fetch(select(schema.calls.c.id)))
    assert summarize([place], Selection(), by="day").totals.calls == len(found)
    return "".join(found)


def leave(place, data, name="x.v1.open"):
    folder = journal_folder(place, data_dir())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)
    return folder / name


def test_the_file_that_is_made_ahead_holds_no_row_and_is_not_sealed_empty(path):
    backlog = backlog_of(path)
    backlog.add(record(id="a"))
    backlog.move(lambda: None, everyones=True)
    (ahead,) = backlog.journal.folder.iterdir()
    move(path)
    assert backlog.is_empty()
    backlog.add(record(id="b"))
    assert list(backlog.journal.folder.iterdir()) == [ahead]
    assert not backlog.is_empty()
    move(path)
    assert ids(path) == "ab"
    backlog.journal.close()


def test_a_line_of_the_first_format_is_read():
    row = to_row(
        from_line(
            b'{"record":{"id":"a","at":1798718400.0,"profile":"anthropic","model":"mine",'
            b'"session":"s","tenant":"acme","status":200,"usage":{"uncached":1000,'
            b'"cache_read":0,"cache_write_by_ttl":{"5m":2000},"output":100},'
            b'"miss":{"cause":"expired","lost_tokens":2000}},'
            b'"models":{"mine":{"model":"claude-sonnet-4-6","prices":{"input":"10"}}}}'
        )
    )
    assert (row["tenant"], row["cache_write"]) == ("acme", 2000)
    assert (row["cost"], row["miss_cost"]) == (Decimal("0.0365"), Decimal("0.023"))


def test_real_calls_come_back_whole_and_leave_no_prompt_or_secret():
    settings = Settings(capture=True, ledger="postgresql://me:hunter2@127.0.0.1/books")
    engine, simulator = Engine(settings), Simulator()
    history, records = [user(text(3000, "PRIVATE"))], []
    for hour in 1, 1, 1, 2:
        request = claude(*history, system=f"It is 1{hour}:00. {text(2000)}")
        records.append(simulate(engine, simulator, request))
        history += [assistant("Yes."), user("And?")]
    assert any(each.miss and each.miss.lost_usd for each in records)
    for each in records:
        line = to_line(each)
        assert to_row(from_line(line)) == to_row(each)
        assert b"PRIVATE" not in line
        assert b"hunter2" not in line


ARN = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-4-6"
RULES = {"read": 0.3, "lifetimes": [{"name": "5m", "seconds": 300, "write": 1.7}]}
MODELS = {
    "alias": {"model": "own", "prices": {"output": "0.1"}},
    "own": {
        "prices": {"input": "1.1", "output": 7},
        "rules": RULES,
    },
    "us.anthropic.claude-sonnet-4-6": {"prices": {"input": 2, "cache_write": {"5m": 9}}},
    "unused": {"prices": {"input": 1}},
}


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "alias"},
        {"model": ARN, "profile": "bedrock"},
        {"served_model": "own"},
        {"other_models": {"alias": Usage(uncached=7, output=9)}},
    ],
)
def test_a_reader_prices_a_call_with_the_writers_settings(fields):
    usage = Usage(uncached=5, cache_read=700, cache_write_by_ttl={"5m": 90}, output=3)
    mine = record(usage=usage, prices=PriceBook(Settings(models=MODELS)), **fields)
    assert mine.cost not in (None, record(usage=usage, **fields).cost)
    assert to_row(from_line(to_line(mine))) == to_row(mine)
    assert b"unused" not in to_line(mine)


def test_damaged_and_torn_lines_cost_no_other(path, caplog):
    a, b, c = (to_line(record(id=name)) for name in "abc")
    leave(path, a + b"\0\xff" * 9 + b'\n[]\n{"record":1}\n' + b + c[:-40])
    move(path)
    assert (ids(path), len(caplog.messages)) == ("ab", 1)


def test_a_newer_format_is_left_as_it_is(path, caplog):
    newer = leave(path, b"later\n", "x.v3.open")
    write(path, record(id="a"))
    assert (ids(path), newer.read_bytes()) == ("a", b"later\n")
    assert "left for the keepwarm that wrote them" in caplog.text


def test_a_write_cut_short_by_a_full_disk_costs_no_row(path, monkeypatch):
    backlog, whole = backlog_of(path), os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda file, data: whole(file, data[:50]))
        backlog.add(record(id="a"))
    backlog.add(record(id="b"))
    backlog.move(lambda: None, everyones=False)
    assert ids(path) == "ab"


def test_a_writer_outlives_its_folder(path):
    backlog = backlog_of(path)
    backlog.add(record(id="a"))
    shutil.rmtree(data_dir())
    backlog.add(record(id="b"))
    move(path)
    assert ids(path) == "b"


def test_rows_reach_only_their_own_ledger(path, monkeypatch):
    backlog_of(path).add(record(id="a"))
    move(path.with_name("other.db"))
    assert ids(path.with_name("other.db")) == ""

    def folder(url, database):
        monkeypatch.setenv("PGDATABASE", database)
        return journal_folder(PostgresUrl(f"postgresql://{url}"), data_dir())

    assert folder("me:old@db/books", "a") == folder("me:new@db/books", "b")
    assert folder("me@db/books", "a") != folder("me@db/other", "a")
    assert folder("me@db", "a") != folder("me@db", "b")


def test_a_data_folder_is_moved_with_its_waiting_rows(path, tmp_path):
    backlog_of(path).add(record(id="a"))
    moved = data_dir().rename(tmp_path / "moved") / "ledger.db"
    move(moved)
    assert ids(moved) == "a"


def test_live_writers_and_several_movers_store_each_row_once(place, monkeypatch):
    monkeypatch.setattr(journals, "FILE_BYTES", 20_000)
    store(place, record(id="-"))
    shared = backlog_of(place)

    def add():
        for _ in range(400):
            shared.add(record(id=os.urandom(8).hex()))
            threading.Event().wait(0.001)

    def keep_moving():
        while any(each.is_alive() for each in writers):
            move(place)

    writers = [threading.Thread(target=add) for _ in range(3)]
    threads = writers + [threading.Thread(target=keep_moving) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    move(place)
    assert (len(ids(place)), shared.journal.size()) == (1 + 16 * 1200, 0)


def test_a_slow_mover_does_not_bring_back_a_pruned_row(place, monkeypatch):
    backlog_of(place).add(record(id="a", tenant="acme"))
    insert = Ledger.insert

    def overtaken(*arguments):
        monkeypatch.setattr(Ledger, "insert", insert)
        move(place)
        assert Pruning(place, data_dir(), before=None, tenant="acme").run(int).calls == 1
        return insert(*arguments)

    monkeypatch.setattr(Ledger, "insert", overtaken)
    move(place)
    assert ids(place) == ""


def test_a_reader_that_goes_on_takes_in_what_is_left_later(path):
    store(path, record())
    ledger_to_read(Settings(), "")
    Journal(journal_folder(path, data_dir())).append(to_line(record()))
    eventually(lambda: count(path) == 2)


def test_the_spool_of_the_first_release_is_taken_in_whole(postgres):
    away = backlog_of(PostgresUrl("postgresql://me:x@127.0.0.1:1/books"))
    assert away._spool.name == "waiting-a9d234e1fe004700.db"
    url = PostgresUrl(postgres.url)
    spool = backlog_of(url)._spool
    spool.parent.mkdir()
    spool.write_bytes(gzip.decompress(SPOOL.read_bytes()))
    assert b"acme" in spool.read_bytes()
    move(url)
    row = schema.calls.c
    stored = Ledger.at(url).fetch(select(row.id, row.tenant, row.cost_micro).order_by(row.id))
    assert stored == [("a", "acme", 8400), ("b", None, 24006), ("c", None, None)]
    assert Ledger.at(url).fetch(select(schema.writes.c.tokens)) == [(4001,)]
    assert backlog_of(url).is_empty()
    assert not list(data_dir().glob("waiting-*"))


@pytest.mark.parametrize("whole_bytes", [0, 100, 8192])
def test_a_damaged_ledger_is_set_aside_once(path, whole_bytes, caplog):
    store(path, *(record() for _ in range(50)))
    data = path.read_bytes()
    path.write_bytes(damaged := data[:whole_bytes].ljust(len(data), b"\xa5"))
    threads = [threading.Thread(target=write, args=(path, record(id=name))) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    [aside] = path.parent.glob("*.damaged-*Z-????????")
    assert (ids(path), aside.read_bytes()) == ("abc", damaged)
    assert [str(aside) in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("restarted", [False, True])
def test_a_ledger_that_was_cut_to_nothing_warns_once(path, restarted, caplog):
    store(path, record())
    path.write_bytes(b"")
    for name in "ab":
        (write if restarted else store)(path, record(id=name))
    assert ids(path) == "ab"
    assert ["rows that it held are lost" in message for message in caplog.messages] == [True]


def test_an_empty_file_made_for_the_ledger_or_a_deleted_ledger_gives_no_warning(path, caplog):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    write(path, record(id="a"))
    path.unlink()
    write(path, record(id="b"))
    assert (ids(path), caplog.messages) == ("b", [])


def test_a_damaged_ledgers_log_goes_with_it_while_another_program_has_it_open(path):
    store(path, record())
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("CREATE TABLE notes (text)")
        other.execute("PRAGMA writable_schema = ON")
        other.execute("UPDATE sqlite_master SET sql = 'CREATE (' WHERE name = 'notes'")
        write(path, record(id="a"))
        [log] = path.parent.glob("*.damaged-*-wal")
        assert b"notes" in log.read_bytes()
    assert (ids(path), sql(path, "PRAGMA integrity_check")) == ("a", [("ok",)])


def test_a_locked_ledger_holds_up_no_fork_and_no_exit(path):
    store(path, record(id="a"))
    program = """
        import os, pathlib, sys, time
        from keepwarm.ledger import backlog
        from keepwarm import forks
        from keepwarm.ledger import writer
        from tests.ledger.records import record
        backlog.BUSY_PATIENCE = forks._PATIENCE = 600  # a wait for either fails the test
        writer.CLOSING_PATIENCE = 0.1
        mine = writer.LedgerWriter(pathlib.Path(sys.argv[1]))
        mine.put(record(id="b"))
        writer.log.disabled = True
        assert not mine.flush(0.3)
        if os.fork() == 0:
            mine.put(record(id="c"))
            os._exit(0)
        os.wait()
        """
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        run_python(program, path)
    move(path)
    assert ids(path) == "abc"
    assert not list(path.parent.glob("*.damaged-*"))


def test_a_capture_is_on_disk_when_put_returns():
    recorder = Recorder(Settings(capture=True, ledger="off"), data_dir())
    recorder.put(record(id="a", request=b"{}"))
    assert (data_dir() / "captures" / "a.json.gz").stat().st_size


def test_recorders_of_one_ledger_share_a_thread(path):
    before = set(threading.enumerate())
    recorders = [Recorder(Settings(ledger=name), data_dir()) for name in (None, str(path)) * 5]
    for recorder in recorders:
        recorder.put(record())
    assert len(set(threading.enumerate()) - before) == 1
    recorders[0].close()
    recorders[1].put(record())
    eventually(lambda: count(path) == 11)
