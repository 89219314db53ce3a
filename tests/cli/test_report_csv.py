import csv
import io
import os
import subprocess
import sys

import pytest

from keepwarm.accounting.record import Flag
from keepwarm.formats.reply import Usage
from keepwarm.runtime.folders import data_dir
from tests.ledger.records import NOON, record, store


@pytest.fixture
def export(command):
    def run(*records, args=()):
        store(data_dir() / "ledger.db", *records)
        code, out, errors = command("report", "--csv", *args)
        assert (code, errors, out[:4]) == (0, "", "\ufeffid,")
        return list(csv.DictReader(io.StringIO(out[1:], newline="")))

    return run


def test_each_call_is_a_row_with_exact_dollars_and_an_iso_time(export):
    tiny, unreported = export(record(at=NOON + 1.5, usage=None), record(usage=Usage(cache_read=1)))
    assert (tiny["at"], tiny["cost"]) == ("2026-12-31T12:00:00.000000+00:00", "0.0000003")
    assert (tiny["cache_read"], tiny["output"], tiny["simulated"]) == ("1", "0", "false")
    assert unreported["at"] == "2026-12-31T12:00:01.500000+00:00"
    assert (unreported["cost"], unreported["output"]) == ("", "")


def test_cache_figures_that_were_not_reported_are_not_zero(export):
    [row] = export(record(usage=Usage(uncached=50), flags=frozenset([Flag.CACHE_UNREPORTED])))
    assert (row["uncached"], row["cache_read"], row["cache_write"]) == ("50", "", "")


def test_a_write_that_was_reported_with_no_read_is_kept(export):
    usage = Usage(cache_write_by_ttl={"5m": 4000})
    [row] = export(record(usage=usage, flags=frozenset([Flag.CACHE_UNREPORTED])))
    assert (row["cache_read"], row["cache_write"]) == ("", "4000")


def test_the_filters_apply(export):
    records = record(tenant="a"), record(tenant="b"), record(tenant="b", at=NOON - 86_400)
    rows = export(*records, args=["--tenant", "b", "--since", "2026-12-31"])
    assert [row["id"] for row in rows] == [records[1].id]
    assert export(args=["--model", "none"]) == []


def test_names_stay_text(export):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1"]
    plain = ['a,"b"', "two\nlines", "a=b", "会话 é"]
    names = enumerate(formulas + plain)
    rows = export(*(record(at=NOON + n, session=x, tenant=x, model=x) for n, x in names))
    for column in ("session", "tenant", "model"):
        assert [row[column] for row in rows] == [f"'{name}" for name in formulas] + plain


def test_no_formula_starts_after_a_semicolon(export):
    names = ["a;=1+1;", 'a;"=1', "a; b"]
    rows = export(*(record(at=NOON + n, session=name) for n, name in enumerate(names)))
    assert [row["session"] for row in rows] == ["a;'=1+1;", "a;'\"=1", "a; b"]


def test_the_file_is_utf8_whatever_the_locale():
    store(data_dir() / "ledger.db", record(session="会话"))
    out = subprocess.check_output(
        [sys.executable, "-m", "keepwarm", "report", "--csv"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        timeout=60,
    )
    assert out.startswith(b"\xef\xbb\xbfid,")
    assert ",会话,".encode() in out
    assert out.count(b"\r\n") == out.count(b"\n") == 2


@pytest.mark.parametrize("option", [["--json"], ["--by", "day"], ["--limit", "1"]])
def test_options_for_sums_are_refused(command, option):
    code, out, errors = command("report", "--csv", *option)
    assert (code, out) == (1, "")
    assert "--csv lists every call" in errors


def test_a_cost_that_is_a_floor_or_missing_says_why(export):
    rows = export(
        record(fees={"container": 1}),
        record(at=NOON + 1, usage=None, flags=(Flag.UNMETERED,)),
        record(at=NOON + 2, flags=(Flag.BATCH,)),
    )
    assert [(row["floor"], row["flags"]) for row in rows] == [
        ("true", '["floor"]'),
        ("false", '["unmetered"]'),
        ("false", '["batch"]'),
    ]
