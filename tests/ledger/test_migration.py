"""A ledger at schema 1, on both databases, and the fields that later schemas add."""

import gzip
import json
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest
from sqlalchemy import MetaData, Table, delete, select

from keepwarm.accounting.record import OwnMarkers
from keepwarm.cli import app
from keepwarm.formats.reply import Usage
from keepwarm.ledger import migrations, schema, views
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.totals import Selection, summarize
from keepwarm.runtime.recording import print_row
from tests.ledger.records import HIT, record
from tests.ledger.test_sums import assert_exact, change, insert, place  # noqa: F401
from tests.released import test_releases

STORED, FIGURES = test_releases.FOLDER / "0.1.0", test_releases.FIGURES["0.1.0"]
RELEASED = FIGURES["tables"]["keepwarm_calls"]


@pytest.fixture
def old(place, monkeypatch):  # noqa: F811
    """The release's own file, or its rows in PostgreSQL."""
    if isinstance(place, Path):
        place.write_bytes(gzip.decompress((STORED / "home/ledger.db.gz").read_bytes()))
        return place
    with monkeypatch.context() as patch, Ledger.at(place)._connect() as connection:
        patch.setattr(migrations, "STEPS", migrations.STEPS[:1])
        migrations.upgrade(connection, 0)
        calls = Table("keepwarm_calls", MetaData(), autoload_with=connection)
        connection.execute(calls.insert(), RELEASED)
        connection.commit()
    return place


def test_old_rows_keep_their_figures_and_have_no_projection(old):
    totals = summarize([old], Selection(), by="day").simulation.totals
    released = FIGURES["reports"]["day"]["simulation"]
    assert totals.calls == released["calls"]
    for name in "cost", "saved", "added_by_keepwarm":
        assert getattr(totals, name) == Decimal(released[name])
    rows = list(views.each_call(old, Selection()))
    assert len(rows) == len(RELEASED)
    new = {(r.label, r.shadow, r.projected_cost, r.model_error, r.own_markers) for r in rows}
    assert new == {(None, False, None, None, None)}


def test_calls_that_the_release_imported_are_known_as_imported(old):
    name, flags = RELEASED[0]["id"], '["imported","unbilled"]'
    with Ledger.at(old)._connect() as connection:
        connection.execute(schema.calls.update().where(schema.calls.c.id == name), {"flags": flags})
        connection.commit()
    both = summarize([old], Selection(), by="day")
    assert both.totals.imported + both.simulation.totals.imported == 1
    assert_exact(old)


def test_writers_that_meet_an_old_ledger_together_lose_nothing_and_keep_the_sums(old):
    known = {name: RELEASED[0][name] for name in ("at", "session", "tenant", "model")}
    new = [record(label=label, projected=HIT, **known) for label in ("a", "b", None, None)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: insert(old, [each]), new))
    assert views.count_rows(old, Selection()) == len(RELEASED) + 4
    assert views.count_rows(old, Selection(label="a")) == 1
    assert_exact(old)
    change(old, delete(schema.calls))
    assert not Ledger.at(old).fetch(select(schema.sums))


def test_old_rows_have_no_site_and_new_ones_are_summed_by_theirs(old):
    known = {name: RELEASED[0][name] for name in ("at", "session", "tenant", "model")}
    insert(old, [record(site="a.py:1", framework="DSPy", **known) for _ in range(2)])
    rows = list(views.each_call(old, Selection()))
    assert {(r.site, r.framework) for r in rows} == {(None, None), ("a.py:1", "DSPy")}
    assert dict(summarize([old], Selection(), by="site").groups)["a.py:1"].calls == 2
    assert views.count_rows(old, Selection()) == len(RELEASED) + 2
    assert_exact(old)


def test_the_last_release_can_go_on_writing_a_ledger_that_was_migrated(old):
    """0.2.0 refuses a version above 2, and names only the columns that it knows."""
    insert(old, [record(site="a.py:1")])
    assert Ledger.at(old).fetch(select(schema.version)) == [(2,)]
    written = test_releases.FIGURES["0.2.0"]["tables"]["keepwarm_calls"][0] | {"id": "from-0.2.0"}
    change(old, schema.calls.insert().values(written))
    assert views.count_rows(old, Selection()) == len(RELEASED) + 2
    assert_exact(old)


def test_a_row_has_its_projection_and_the_models_check(tmp_path, capsys):
    call = record(
        label="search",
        flags=("shadow",),
        projected=Usage(cache_read=18_500, output=100),
        modelled=Usage(uncached=1500, cache_read=17_000, output=100),
        own_markers=OwnMarkers(marks=((18_000, "5m"),)),
    )
    insert(path := tmp_path / "ledger.db", [call, record(id="z", own_markers=OwnMarkers())])
    row, unmarked = views.each_call(path, Selection())
    print_row(call)
    line = json.loads(capsys.readouterr().out)
    amounts = {"projected_cost": "0.00705", "model_error": "0.0027", "checked_caching": "0.0459"}
    for name, amount in amounts.items():
        assert getattr(row, name) == Decimal(line[name]) == Decimal(amount)
    assert (row.label, line["label"], row.shadow) == ("search", "search", True)
    assert json.loads(row.own_markers) == line["own_markers"] == {"marks": [[18_000, "5m"]]}
    assert unmarked.own_markers == "{}"


def test_a_reports_threads_do_not_wait_for_each_others_migration(old, monkeypatch):
    def slowly(connection, current, upgrade=migrations.upgrade):
        time.sleep(0.5)
        upgrade(connection, current)

    monkeypatch.setattr(migrations, "upgrade", slowly)
    monkeypatch.setattr("keepwarm.sqlite_files.PATIENCE", 0.01)
    monkeypatch.setenv("KEEPWARM_LEDGER", str(old) if isinstance(old, Path) else old.reveal())
    with pytest.raises(SystemExit) as ended:
        app(["report", "--json"])
    assert ended.value.code == 0
