"""Records for tests, and ways to store and read them."""

import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from decimal import localcontext
from pathlib import Path
from uuid import uuid4

import pytest

from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Record
from keepwarm.formats.reply import Usage
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.journal import from_line, journal_folder
from keepwarm.ledger.rows import to_row
from keepwarm.ledger.writer import LedgerWriter
from keepwarm.settings import Settings

NOON = 1_798_718_400.0  # 2026-12-31 12:00 UTC
PRICES = PriceBook(Settings())
# At $3 a million, with reads at a tenth and output at $15: $0.0084, or $0.057 with no caching.
HIT = Usage(uncached=500, cache_read=18_000, output=100)


def record(**fields):
    usage = fields.setdefault("usage", HIT)
    defaults = {
        "id": uuid4().hex,
        "at": NOON,
        "profile": "anthropic",
        "dialect": "anthropic",
        "model": "claude-sonnet-4-6",
        "session": "s",
        "status": 200,
        "baseline": usage and usage.without_cache(),
        "prices": PRICES,
    }
    return Record(**defaults | fields)


def store(path, *records):
    """Straight into the ledger."""
    with localcontext(prec=40):
        Ledger.at(path).insert([to_row(each) for each in records], pytest.fail)


def write(path, *records):
    """By way of a journal."""
    writer = LedgerWriter(path)
    for each in records:
        writer.put(each)
    writer.flush()
    writer.close()


def journaled(location, folder):
    """The records that wait on disk."""
    lines = set()
    for file in journal_folder(location, folder).glob("*"):
        with suppress(FileNotFoundError):
            lines.update(file.read_bytes().split(b"\n")[:-1])
    return [from_line(line) for line in lines if line]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def count(path):
    return sql(path, "SELECT count(*) FROM keepwarm_calls")[0][0]


def run_python(code, *args):
    """Run a program that must end well and complain of nothing, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(code), *args],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
