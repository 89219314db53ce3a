import json
import sqlite3
import time
from decimal import Decimal, localcontext
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import create_engine

from keepwarm import sqlite_files
from keepwarm.errors import ConfigError, KeepwarmError
from keepwarm.formats.reply import Usage
from keepwarm.ledger import backlog, migrations, schema
from keepwarm.ledger.location import locate
from keepwarm.ledger.rows import to_row
from keepwarm.ledger.totals import Selection, summarize
from keepwarm.ledger.writer import LedgerWriter
from keepwarm.runtime.recording import Recorder
from keepwarm.settings import Settings
from tests.ledger.records import count, eventually, record, sql, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#% folder" / "ledger.db"


def totals(path, **selection):
    return summarize([path], Selection(**selection), by="day").totals


def test_the_migrations_build_the_schema(path):
    write(path, record())
    assert len(migrations.STEPS) == schema.VERSION
    with create_engine("sqlite://", creator=lambda: sqlite3.connect(path)).connect() as connection:
        changes = compare_metadata(MigrationContext.configure(connection), schema.metadata)
    assert {change[0] for change in changes} == {"remove_index"}  # the schema names no index
    assert set(schema.to_columns(to_row(record()))) == set(schema.calls.c.keys())


def test_a_record_is_stored_once_and_privately(path):
    same = record(raw_usage={"input_tokens": 500})
    write(path, same, same)
    write(path, same)
    assert sql(path, "SELECT raw_usage FROM keepwarm_calls") == [('{"input_tokens":500}',)]
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_unreported_and_unpriced_are_null(path):
    write(path, record(id="a", usage=None), record(id="b", model="no-such-model"))
    stored = sql(path, "SELECT uncached, cost_micro FROM keepwarm_calls ORDER BY id")
    assert stored == [(None, None), (500, None)]


@given(st.decimals(min_value=-(10**6), max_value=10**6, places=15))
def test_money_survives_its_columns(amount):
    columns = schema.to_columns(to_row(record(usage=None, reported_cost=amount)))
    assert schema.to_dollars(columns["cost_micro"], columns["cost_femto"]) == amount


def test_large_sums_are_exact_whatever_the_decimal_context(path):
    each = Decimal("999998.999999999999999")
    with localcontext(prec=3):
        write(path, *(record(reported_cost=each) for _ in range(100)))
        cost = totals(path).cost
    assert cost == each * 100


def test_a_bad_record_costs_no_other(path):
    names = ["lone \ud800", "nul \0", "x" * 9999 + "a", "x" * 9999 + "b"]
    write(
        path,
        *(record(session=name, raw_usage={name: 10**30}) for name in names),
        record(usage=Usage(uncached=10**30), estimated_input=10**30),
        record(reported_cost=Decimal("NaN")),
        record(at=float("nan")),
        record(at=1e15),
        record(tenant=object()),
        record(session="last"),
    )
    assert count(path) == 7
    assert [totals(path, session=name).calls for name in [*names, "last"]] == [1] * 5
    assert (totals(path).unreported, totals(path).unpriced) == (1, 1)


def test_rows_arrive_without_a_flush(path):
    write(path, record())
    background = LedgerWriter(path)
    background.put(record())
    deadline = time.monotonic() + 20
    while count(path) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert count(path) == 2


def test_a_newer_ledger_is_refused_and_left_intact(path, caplog):
    write(path, record())
    sql(path, "UPDATE keepwarm_version SET version = 99")
    before = path.read_bytes()
    write(path, record())
    with pytest.raises(KeepwarmError, match="newer keepwarm"):
        totals(path)
    assert "newer keepwarm" in caplog.text
    assert path.read_bytes() == before


def test_an_unwritable_folder_warns_and_a_bounded_backlog_waits(path, caplog, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_IN_MEMORY", 3)
    path.parent.write_text("a file, where a folder should be")
    stuck = LedgerWriter(path)
    for _ in range(5):
        stuck.put(record())
        assert not stuck.flush()
    assert len(caplog.records) == 2  # of the folder, and of the rows that were dropped
    path.parent.unlink()
    assert stuck.flush()
    assert count(path) == 3


def test_results_of_a_batch_wait_for_the_ledger_where_no_disk_takes_them(path, monkeypatch):
    def refuse(*_):
        raise OSError("read-only")

    monkeypatch.setattr(backlog, "MAX_IN_MEMORY", 10)
    monkeypatch.setattr(backlog.Journal, "append", refuse)
    write(path, *(record(flags=("batch",)) for _ in range(50)))
    assert count(path) == 50


def test_a_full_database_warns_once_and_loses_nothing(path, caplog, monkeypatch):
    write(path, record())
    connect = sqlite_files.connect

    def cramped(file, patience=None):
        connection = connect(file, patience)
        connection.execute("PRAGMA max_page_count = 1")  # SQLite's own "disk is full"
        return connection

    full = LedgerWriter(path)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite_files, "connect", cramped)
        for _ in range(200):
            full.put(record())
        assert (full.flush(), full.flush()) == (False, False)
    assert ["is full" in entry.message for entry in caplog.records] == [True]
    assert full.flush()
    assert count(path) == 201


def test_a_locked_ledger_holds_rows_until_it_is_free(path):
    write(path, record())
    other = sqlite3.connect(path)
    other.execute("BEGIN IMMEDIATE")
    waiting = LedgerWriter(path)
    waiting.put(record())
    assert not waiting.flush(timeout=0.05)
    other.close()
    eventually(waiting.flush)
    assert count(path) == 2


def test_stdout_gets_json_lines_at_once(capsys, tmp_path):
    recorder = Recorder(Settings(ledger="stdout"), tmp_path)
    recorder.put(record(session="two\nlines"))
    recorder.put(record(usage=None))
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["session"], Decimal(first["cost"])) == ("two\nlines", Decimal("0.0084"))
    assert (second["cost"], second["cache_read"]) == (None, None)


@pytest.mark.parametrize(
    ("setting", "place"),
    [
        (None, "/data/ledger.db"),
        ("mine.db", "/data/mine.db"),
        ("/var/a.db", "/var/a.db"),
        ("sqlite:///mine.db", "/data/mine.db"),
        ("sqlite:////var/a.db", "/var/a.db"),
        ("off", "off"),
    ],
)
def test_where_the_ledger_is(setting, place):
    assert str(locate(setting, Path("/data"))) == place


def test_another_database_is_refused_without_repeating_its_password():
    with pytest.raises(ConfigError) as caught:
        locate("mysql://me:hunter2@127.0.0.1/x", Path("/data"))
    assert "hunter2" not in str(caught.value)
