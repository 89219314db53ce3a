import io
import json
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select

from keepwarm.formats.reply import Usage
from keepwarm.ledger import pruning, schema
from keepwarm.ledger.captures import CaptureWriter, capture_folder
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.journal import Journal, journal_folder, to_line
from keepwarm.ledger.location import locate
from keepwarm.ledger.misses import other_findings
from keepwarm.ledger.selection import Selection
from keepwarm.runtime.folders import data_dir
from tests.ledger.records import NOON, record, store

OLD = NOON - 40 * 86_400
CALLS = {"a": ("acme", OLD), "b": ("acme", NOON), "c": ("zed", OLD), "d": (None, NOON)}


def call(name):
    tenant, at = CALLS[name]
    usage = Usage(cache_write_by_ttl={"5m": 4000})
    entries = {"wrote": {name: 4000}, "reused": (name,)}
    return record(id=name, session=name, tenant=tenant, at=at, usage=usage, **entries)


@pytest.fixture(params=["sqlite", "postgres"])
def ledger(request, monkeypatch):
    setting = request.getfixturevalue("postgres").url if request.param == "postgres" else "l.db"
    monkeypatch.setenv("KEEPWARM_LEDGER", setting)
    monkeypatch.setattr(pruning, "BATCH", 1)
    location = locate(setting, data_dir())
    store(location, *map(call, CALLS))
    captures = CaptureWriter(capture_folder(data_dir()))
    for name in CALLS:
        captures.put(record(id=name, request=b"{}"))
    return Ledger.at(location)


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["--tenant", "acme"], "cd"),
        (["--before", "2026-12-01"], "bd"),
        (["--before", "2026-12-01", "--tenant", "acme"], "bcd"),
        (["--tenant", ""], "abcd"),
    ],
)
def test_the_chosen_calls_go_with_all_that_is_kept_of_them(command, ledger, options, left):
    code, out, _ = command("prune", *options, "--yes", "--json")
    gone = 4 - len(left)
    assert (code, json.loads(out)) == (
        0,
        {"calls": gone, "entries": 2 * gone, "captures": gone},
    )
    names = schema.calls.c.id, schema.writes.c.entry, schema.reads.c.entry, schema.sums.c.session
    for column in names:
        assert "".join(sorted(name for (name,) in ledger.fetch(select(column)))) == left
    assert "".join(sorted(file.name[0] for file in capture_folder(data_dir()).iterdir())) == left
    assert json.loads(command("report", "--json")[1])["calls"] == len(left)


def test_nothing_goes_without_a_yes(command, ledger, monkeypatch):
    def answering(answer, terminal=True):
        keys = io.StringIO(answer)
        keys.isatty = lambda: terminal
        monkeypatch.setattr("sys.stdin", keys)
        code, _, errors = command("prune", "--tenant", "acme")
        assert "2 calls of tenant 'acme'" in errors
        return code, len(ledger.fetch(select(schema.calls.c.id)))

    assert answering("y\n", terminal=False) == answering("\n") == answering("") == (1, 4)
    assert answering("Y\n") == (0, 2)


@pytest.mark.parametrize("options", [[], ["--before", "3M"], ["--before", ""]])
def test_a_missing_or_unclear_choice_is_refused(command, options):
    code, _, errors = command("prune", "--yes", *options)
    assert (code, "--before" in errors) == (1, True)


def holding(name):
    files = (file for file in data_dir().rglob("*") if file.is_file())
    return [file.name for file in files if name in file.read_bytes()]


def test_rows_in_a_live_journal_are_deleted_and_never_arrive(command, ledger):
    journal = Journal(journal_folder(ledger.location, data_dir()))
    for tenant in "acme", "zed":
        journal.append(to_line(record(tenant=tenant, session="e")))
    assert json.loads(command("prune", "--tenant", "acme", "-y", "--json")[1])["calls"] == 3
    assert holding(b"acme") == []
    journal.append(to_line(record(session="f")))
    journal.close()
    groups = json.loads(command("report", "--by", "session", "--json")[1])["groups"]
    assert sorted(group["session"] for group in groups) == ["c", "d", "e", "f"]


def test_a_name_leaves_the_log_that_an_open_connection_keeps(command):
    path = data_dir() / "ledger.db"
    store(path, record())
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("SELECT * FROM keepwarm_calls").fetchall()
        store(path, *(record(tenant=["acme", "zed"][n % 2]) for n in range(200)))
        other.execute("BEGIN")
        other.execute("SELECT * FROM keepwarm_calls").fetchall()
        code, _, errors = command("prune", "--tenant", "acme", "-y")
        assert (code, "Run this again" in errors) == (1, True)
        other.execute("COMMIT")
        assert command("prune", "--tenant", "acme", "-y")[0] == 0
        assert holding(b"acme") == []


def test_a_read_whose_write_is_still_on_its_way_outlasts_another_tenant(command, ledger):
    store(ledger.location, record(tenant="zed", at=NOON + 9, reused=("late",)))
    assert command("prune", "--tenant", "acme", "--yes")[0] == 0
    usage = Usage(cache_write_by_ttl={"5m": 4000})
    store(ledger.location, record(tenant="zed", usage=usage, wrote={"late": 4000}))
    assert other_findings(ledger, Selection(), NOON + 3600) == []


def test_an_entry_that_two_tenants_wrote_stays_read(command, ledger):
    usage = Usage(cache_write_by_ttl={"5m": 4000})
    store(ledger.location, record(tenant="zed", usage=usage, wrote={"b": 4000}))
    assert command("prune", "--tenant", "acme", "--yes")[0] == 0
    assert other_findings(ledger, Selection(), NOON + 3600) == []


def test_old_reads_with_no_write_go_by_age(command, ledger):
    store(ledger.location, record(at=OLD, reused=("old",)), record(reused=("new",)))
    assert command("prune", "--before", "2026-12-01", "--yes")[0] == 0
    assert sorted(name for (name,) in ledger.fetch(select(schema.reads.c.entry))) == [
        "b",
        "d",
        "new",
    ]
