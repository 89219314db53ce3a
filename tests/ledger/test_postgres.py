"""The ledger on a real PostgreSQL, and the rows that wait for it."""

import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest
from sqlalchemy import select, text

import keepwarm
from keepwarm import KeepwarmError, Settings
from keepwarm.accounting.miss import Cause, Miss
from keepwarm.errors import ConfigError
from keepwarm.formats.reply import Usage
from keepwarm.ledger import backlog, schema
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.journal import journal_folder
from keepwarm.ledger.location import PostgresUrl, locate
from keepwarm.ledger.rows import to_row
from keepwarm.ledger.totals import Selection, summarize
from keepwarm.ledger.writer import LedgerWriter
from keepwarm.runtime.folders import data_dir
from keepwarm.runtime.process import Runtime
from tests.ledger.records import eventually, journaled, record, run_python, store, write
from tests.support.postgres import PASSWORD
from tests.support.servers import free_port, serving


@pytest.fixture
def url(postgres):
    return PostgresUrl(postgres.url)


@pytest.fixture
def writer(url):
    made = LedgerWriter(url, data_dir())
    yield made
    made.close()


def stored(url):
    """The number of calls, on which the table and the report must agree."""
    count = len(Ledger.at(url).fetch(select(schema.calls.c.id)))
    assert summarize([url], Selection(), by="day").totals.calls == count
    return count


def waiting(url):
    return len(journaled(url, data_dir()))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://me:hush@db:5432/books", "postgresql://me@db:5432/books"),
        (" postgres://me:hu%40sh:@[::1]/b\n", "postgresql://me@[::1]/b"),
        ("postgresql+psycopg://me:hush#1@a:1,b:2/c", "postgresql://me@a:1,b:2/c"),
        ("postgresql:///b?password=hush&host=/run/db", "postgresql:///b?host=/run/db"),
    ],
)
def test_a_url_is_shown_without_its_password(given, shown, tmp_path):
    url = locate(given, tmp_path)
    assert (str(url), repr(url)) == (shown, f"PostgresUrl({shown!r})")


@pytest.mark.parametrize("password", ["a@hush", "hush/a", "1/hush", "1?hush", "hush%", "hush a"])
def test_a_password_that_needs_escaping_is_refused_and_not_quoted(password, tmp_path):
    with pytest.raises(ConfigError, match="%40") as raised:
        locate(f"postgresql://me:{password}@127.0.0.1/books", tmp_path)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("ending", ["?password=wrong-hush", "?password=a&hush", "_absent"])
def test_errors_name_the_database_but_no_password(postgres, ending):
    with pytest.raises(KeepwarmError, match=f"127.0.0.1:{postgres.port}") as raised:
        stored(PostgresUrl(postgres.url + ending))
    assert "hush" not in str(raised.value)
    assert PASSWORD not in str(raised.value)


def test_every_column_arrives_as_sqlite_has_it(url, writer, tmp_path):
    records = [
        record(session="nul\0 \ud800 '%s é" + "𝄞" * 300, raw_usage={"a": [1.5, "\0", None]}),
        record(usage=None, status=None),
        record(model="unpriced", tenant="acme", reused=("e",)),
        record(usage=Usage(cache_write_by_ttl={"1h": 4001}), wrote={"e": 4001}),
        record(miss=Miss(cause=Cause.EXPIRED, lost_tokens=9, gap=301.25)),
    ]
    write(tmp_path / "ledger.db", *records)
    for each in records * 2:
        writer.put(each)
    assert writer.flush()
    for table in schema.calls, schema.writes, schema.reads:
        query = select(table).order_by(*table.primary_key)
        assert Ledger.at(url).fetch(query) == Ledger.at(tmp_path / "ledger.db").fetch(query) != []
    assert (stored(url), waiting(url)) == (5, 0)


def test_a_row_that_the_database_refuses_costs_no_other(url, writer, caplog):
    for status in 200, 2**35, 200:
        writer.put(record(status=status))
    assert writer.flush()
    # psycopg adds a warning of its own if the refusal arrives before it has sent the whole batch.
    ours = [each for each in caplog.records if each.name == "keepwarm"]
    assert (stored(url), waiting(url), len(ours)) == (2, 0, 1)


def test_replicas_that_start_at_once_with_the_same_rows_store_them_once(url):
    rows, together = [to_row(record()) for _ in range(50)], threading.Barrier(6)

    def start(number):
        ledger = Ledger(url)
        together.wait()
        ledger.insert(rows[:: (-1) ** number], pytest.fail)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start, range(6)))
    assert stored(url) == 50
    assert Ledger(url).fetch(select(schema.revision)) == [(schema.VERSION,)]


def test_rows_wait_privately_through_an_outage(postgres, url, writer, caplog):
    postgres.stop(abruptly=True)
    for _ in range(3):
        writer.put(record())
        assert not writer.flush()
    for file in journal_folder(url, data_dir()).iterdir():
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert PASSWORD.encode() not in file.read_bytes()
    assert waiting(url) == 3
    assert [PASSWORD in message for message in caplog.messages] == [False]
    postgres.start()
    eventually(lambda: waiting(url) == 0)  # with no call and no flush
    assert stored(url) == 3


def test_a_hung_server_keeps_no_row_from_the_disk(postgres, url, writer, monkeypatch):
    monkeypatch.setattr("keepwarm.ledger.writer.PATIENCE", 0.1)
    with postgres.frozen():
        for _ in range(2):
            writer.put(record())
            assert not writer.flush()
        assert waiting(url) == 2
    eventually(writer.flush)
    assert stored(url) == 2


def test_a_statement_that_is_never_answered_is_given_up(url, monkeypatch):
    store(url, record())
    monkeypatch.setattr("keepwarm.ledger.postgres.SILENCE", 0.5)
    with pytest.raises(KeepwarmError, match="no answer"):
        Ledger.at(url).fetch(text("SELECT pg_sleep(30)"))


def test_rows_go_straight_to_the_database_where_there_is_no_disk(url, tmp_path, caplog):
    (tmp_path / "file").touch()
    writer = LedgerWriter(url, tmp_path / "file" / "home")
    writer.put(record())
    writer.close()
    assert stored(url) == 1
    assert ["wait in memory" in message for message in caplog.messages] == [True]


def test_the_disk_takes_no_more_past_its_limit(postgres, url, writer, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 100_000)
    postgres.stop()
    for _ in range(8):
        for _ in range(50):
            writer.put(record())
        writer.flush()
    assert 0 < waiting(url) < 400
    postgres.start()
    eventually(writer.flush)
    assert stored(url) == 400


def test_a_missing_driver_names_its_extra_and_loses_nothing(url, writer, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "psycopg", None)
        patch.delitem(sys.modules, "keepwarm.ledger.postgres", raising=False)
        patch.delattr("keepwarm.ledger.postgres", raising=False)
        writer.put(record())
        assert not writer.flush()
    assert "'psycopg[binary]>=" in caplog.text
    eventually(writer.flush)
    assert stored(url) == 1


def test_session_totals_reads_it(postgres, url):
    store(url, record(session="a"), record(session="b"))
    runtime = Runtime(Settings(ledger=postgres.url))
    assert keepwarm.session_totals("a").calls == 1
    runtime.close()


PROGRAM = """
import os, sys
from keepwarm.runtime.folders import data_dir
from keepwarm.ledger.writer import LedgerWriter
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import PostgresUrl
from tests.ledger.records import record
writer = LedgerWriter(PostgresUrl(sys.argv[1]), data_dir())
"""


def test_a_death_between_the_commit_and_the_receipt_doubles_nothing(postgres, url):
    dying = """
insert = Ledger.insert
Ledger.insert = lambda *arguments: (insert(*arguments), os._exit(0))
writer.put(record())
writer.flush()
"""
    run_python(PROGRAM + dying, postgres.url)
    assert (stored(url), waiting(url)) == (1, 1)
    run_python(PROGRAM + "writer.put(record())", postgres.url)  # sent at exit
    assert (stored(url), waiting(url)) == (2, 0)


def test_forks_in_the_middle_of_deliveries(postgres, url):
    forking = """
import time
from keepwarm.ledger import writer as writing
writing.CLOSING_PATIENCE = writing.CLOSING_LIMIT = 100  # nine exits at once, on a busy machine
for _ in range(8):
    for _ in range(100):
        writer.put(record())
    time.sleep(0.11)
    if os.fork() == 0:
        writer.put(record())
        sys.exit()
assert [os.wait()[1] for _ in range(8)] == [0] * 8
"""
    run_python(PROGRAM + forking, postgres.url)
    assert (stored(url), waiting(url)) == (808, 0)


def test_a_delivery_imports_nothing_that_a_fork_could_interrupt(postgres):
    watching = """
from keepwarm.ledger.rows import to_row
row, ledger = to_row(record(reused=("e",))), writer._backlog.load()
before = set(sys.modules)
ledger.insert([row], print)
print(sorted(set(sys.modules) - before))
"""
    assert run_python(PROGRAM + watching, postgres.url) == "[]\n"


APPLICATION = """
import os
from keepwarm.runtime.folders import data_dir
from keepwarm.ledger.writer import LedgerWriter
from keepwarm.ledger.location import PostgresUrl
from tests.ledger.records import record

writer = LedgerWriter(PostgresUrl(os.environ["LEDGER"]), data_dir())
writer.put(record())

def application(environ, start_response):
    writer.put(record())
    start_response("200 OK", [])
    return []
"""


def test_gunicorn_preload_records_the_master_and_each_worker_once(postgres, url, tmp_path):
    (tmp_path / "preloaded.py").write_text(APPLICATION)
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--no-control-socket"]
    command += [f"--bind=127.0.0.1:{port}", f"--pythonpath={tmp_path}", "preloaded"]
    with serving(
        command, port, tmp_path, LEDGER=postgres.url, KEEPWARM_HOME=str(data_dir())
    ) as app:
        for _ in range(20):
            urlopen(app.url, timeout=60).close()
    assert (stored(url), waiting(url)) == (21, 0)


@pytest.mark.parametrize(
    "setting",
    [
        "host=127.0.0.1 password=hunter2 dbname=books",
        "dbname = books host = 127.0.0.1 password = hunter2",
        "Host=127.0.0.1;Password=hunter2;Database=books",
        "postgresql:/me:hunter2@127.0.0.1/books",
        "postgres//me:hunter2@127.0.0.1/books",
        "postgresql:127.0.0.1/books",
        "me:hunter2@127.0.0.1/books",
    ],
)
def test_a_mistyped_database_is_not_taken_for_a_file(setting, tmp_path):
    with pytest.raises(ConfigError, match="postgresql://") as refusal:
        locate(setting, tmp_path)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "name", ["postgres/l.db", "me@work/l.db", r"C:\me@work\l.db", "C:/me@work/l.db", "day=1/l.db"]
)
def test_a_file_may_look_a_little_like_a_database(name, tmp_path):
    assert locate(name, tmp_path) == tmp_path / name
