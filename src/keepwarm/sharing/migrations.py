"""Brings the budgets that earlier releases stored up to date."""

import sqlite3
from ast import literal_eval
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from keepwarm import sqlite_files

VERSION = 2
COPY = "budgets-copy.db"

_CREATE = (
    "CREATE TABLE totals (name TEXT PRIMARY KEY, version INTEGER NOT NULL, tokens INTEGER NOT NULL,"
    " picodollars INTEGER NOT NULL, expiry REAL NOT NULL) WITHOUT ROWID",
    "CREATE INDEX totals_expiry ON totals (expiry)",
    f"PRAGMA user_version = {VERSION}",
)
_KEEP_NEWER = """
    INSERT OR REPLACE INTO totals SELECT ?1, ?2, ?3, ?4, ?5
    WHERE NOT EXISTS (SELECT 1 FROM totals WHERE name = ?1 AND version >= ?2)
"""


def upgrade(database: sqlite3.Connection, name: Callable[[str], str]) -> None:
    """From an empty file too. `name` hashes a key, which 0.1.0 kept as plain text."""
    if sqlite_files.version(database, VERSION) < VERSION:
        database.execute("PRAGMA secure_delete = ON")
        with database:
            database.execute("BEGIN IMMEDIATE")
            version = sqlite_files.version(database, VERSION)
            for statement in _CREATE if version < VERSION else ():
                database.execute(statement)
            if version == 1:
                for key, *rest in database.execute("SELECT * FROM counters").fetchall():
                    hashed = name(key.decode(errors="surrogatepass"))
                    database.execute(_KEEP_NEWER, (hashed, 1, *rest))
                database.execute("DROP TABLE counters")
        if version == 1:
            database.execute("VACUUM")
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def older_keys(key: str) -> list[str]:
    """Where 0.1.0 kept a part of this total. It counted a session by its name alone.

    The stores have only hashes of names, so the parts can be joined only when a call names them.
    """
    if not key.startswith("session of "):
        return []
    _tenant, session = literal_eval(key.split(" ", 3)[3])
    return [f"session:{session}"]


def take_in_copy(database: sqlite3.Connection, path: Path, *, is_reset: bool) -> None:
    """0.2.0 wrote each total to a second file too, and believed the one with the higher version.

    That file gives way to a link to the first, so that a process of 0.2.0 counts in one file too.
    If the user has deleted the first, to reset the budgets, the second one's totals are dropped.
    """
    if (copy := path.with_name(COPY)).is_symlink():
        return
    # A copy that is locked is left for another time. Windows lets few users make a link.
    with suppress(sqlite3.Error, OSError):
        if copy.exists() and not is_reset:
            with closing(sqlite_files.connect(copy, 0.25)) as old, database:
                for each in old, database:
                    each.execute("BEGIN IMMEDIATE")
                database.executemany(_KEEP_NEWER, old.execute("SELECT * FROM totals"))
        for ending in "-wal", "-shm", "":
            Path(f"{copy}{ending}").unlink(missing_ok=True)
        copy.symlink_to(path.name)
