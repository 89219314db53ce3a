import io
import json

import pytest
from sqlalchemy import select

from keepwarm.dialects.usage import Usage
from keepwarm.runtime.config import data_dir
from keepwarm.storage import pruning, schema
from keepwarm.storage.captures import CaptureWriter, capture_folder
from keepwarm.storage.ledger import Ledger
from keepwarm.storage.location import PostgresUrl, locate
from keepwarm.storage.misses import other_findings
from keepwarm.storage.rows import to_row
from keepwarm.storage.selection import Selection
from keepwarm.storage.spool import Spool
from tests.storage.records import NOON, record, store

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
    captures.close()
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
        {"calls": gone, "waiting": 0, "entries": 2 * gone, "captures": gone},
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


def test_rows_that_wait_on_disk_are_deleted_and_never_arrive(command, postgres, monkeypatch):
    monkeypatch.setenv("KEEPWARM_LEDGER", postgres.url)
    spool = Spool(PostgresUrl(postgres.url), data_dir())
    spool.add([to_row(call(name)) for name in CALLS], pytest.fail)
    assert json.loads(command("prune", "--tenant", "acme", "-y", "--json")[1])["waiting"] == 2
    assert b"acme" not in spool.path.read_bytes()
    groups = json.loads(command("report", "--by", "session", "--json")[1])["groups"]
    assert [group["session"] for group in groups] == ["c", "d"]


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
