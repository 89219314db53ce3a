"""How keepwarm opens a SQLite file that several processes share."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

PATIENCE = 2.0  # seconds to wait for another process's lock


def create(path: Path) -> None:
    """Make the file, for its owner alone. SQLite gives its side files the same mode."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # An existing file is never opened here: closing it would drop this process's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path.resolve(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def connect(path: Path, patience: float | None = None) -> sqlite3.Connection:
    """A connection that creates no file, and begins no transaction by itself."""
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=rw",
        uri=True,
        timeout=PATIENCE if patience is None else patience,
        isolation_level=None,
        check_same_thread=False,
    )


def use_wal(connection: sqlite3.Connection, patience: float | None = None) -> None:
    """Let readers and a writer work at once. SQLite does not wait for this switch's lock."""
    deadline = time.monotonic() + (PATIENCE if patience is None else patience)
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            connection.execute("PRAGMA synchronous = NORMAL")
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
        else:
            return


def version(connection: sqlite3.Connection, known: int) -> int:
    """The file's format, which is 0 for a new one. One that is newer than `known` is an error."""
    [(found,)] = connection.execute("PRAGMA user_version").fetchall()
    if found > known:
        raise sqlite3.DatabaseError("a newer keepwarm wrote it")
    return int(found)


def is_busy(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL"))


def is_damaged(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def lock_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-lock")


@contextmanager
def turn(path: Path, patience: float | None = None) -> Iterator[None]:
    """Keeps two processes from setting a file aside, or one from filling it meanwhile.

    The lock is on an empty database, since a damaged one cannot be locked.
    """
    create(lock := lock_of(path))
    if lock.stat().st_size:  # which is damage
        os.truncate(lock, 0)
    with closing(connect(lock, patience)) as held:
        held.execute("PRAGMA journal_mode = OFF")
        held.execute("BEGIN IMMEDIATE")
        yield


def set_aside(path: Path) -> Path:
    """Rename a database with its side files. Nothing may create it again until this returns."""
    path = path.resolve()
    when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    aside = path.with_name(f"{path.name}.damaged-{when}-{os.urandom(4).hex()}")
    # The database goes first, so that no reader makes new side files for it.
    path.rename(aside)
    for ending in "-wal", "-shm", "-journal":
        with suppress(FileNotFoundError):
            os.rename(f"{path}{ending}", f"{aside}{ending}")
    return aside
