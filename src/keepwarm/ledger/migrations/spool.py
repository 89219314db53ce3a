"""Reads the SQLite file in which release 0.1.0 kept rows that waited for PostgreSQL."""

import json
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path

from keepwarm import sqlite_files
from keepwarm.forks import LEDGER_WORK
from keepwarm.ledger.rows import Row

log = logging.getLogger("keepwarm")

_AMOUNTS = ("cost", "uncached_cost", "baseline_cost", "output_cost", "miss_cost", "write_premium")
_LACKING = (
    *("label", "site", "framework", "own_markers", "miss_spans", "step_savings"),
    *("projected_cost", "model_error", "checked_caching"),
)


def batches(path: Path, size: int) -> Iterator[list[str]]:
    """The file is deleted once the caller has stored the last batch, and asks for another."""
    last = 0
    while found := _after(path, last, size):
        yield [text for _, text in found]
        last = found[-1][0]
    for ending in "", "-wal", "-shm":
        Path(f"{path}{ending}").unlink(missing_ok=True)


def restored(text: str) -> Row:
    row: Row = dict.fromkeys(_LACKING) | json.loads(text)
    return row | {name: Decimal(row[name]) for name in _AMOUNTS if row[name] is not None}


def _after(path: Path, number: int, size: int) -> list[tuple[int, str]]:
    query = "SELECT number, row FROM waiting WHERE number > ? ORDER BY number LIMIT ?"
    try:
        with LEDGER_WORK, closing(sqlite_files.connect(path)) as file:
            has_table = file.execute("PRAGMA table_info(waiting)").fetchall()
            return file.execute(query, (number, size)).fetchall() if has_table else []
    except sqlite3.Error as error:
        if sqlite_files.is_damaged(error):
            aside = sqlite_files.set_aside(path)
            log.warning("A file of waiting rows is damaged, and is kept as %s.", aside)
        elif path.exists():  # else another process has moved them all
            raise OSError(f"{path}: {error}") from None
        return []
