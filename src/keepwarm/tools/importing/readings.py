"""Reads logs in parallel, and caches each one's calls, so that an unchanged log is read once.

A cached log is not skipped. The logs of one folder explain one another, and the ledger or the
prices may have changed, so every import still goes through every call.
"""

import os
import shutil
import signal
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from msgspec import DecodeError, Struct, msgpack

from keepwarm.files import replace_file
from keepwarm.tools.importing.files import Complain, read_log
from keepwarm.tools.importing.logged import Logged
from keepwarm.tools.request_files import BadFile

_FOLDER = "imported"
_WORTH_WORKERS = 8 << 20  # bytes; fewer are read before a process has started
_MOST_WORKERS = 8


class _Reading(Struct):
    calls: list[Logged]
    problems: list[tuple[int | None, str]]  # with the line of each


def read_logs(
    root: Path,
    logs: Sequence[Path],
    home: Path,
    version: str,
    complain: Complain,
    advance: Callable[[], object],
) -> list[list[Logged]]:
    """The calls of each log under `root`. `home` is the data folder, and `version` is ours."""
    found = root.stat()
    file = home / _FOLDER / f"{found.st_dev}-{found.st_ino}"
    kept = _recall(file)
    stamps = {log: _stamp(log, version) for log in logs}  # first, since a log may be growing
    unread = [log for log in logs if stamps[log] not in kept]
    readings = {}
    with closing(_read_all(unread)) as new:
        for log in logs:
            readings[log] = reading = kept.get(stamps[log]) or next(new)
            for line, problem in reading.problems:
                complain(BadFile(log, line, problem))
            advance()
    if unread:
        # A log that gave no call may only have been out of reach.
        _keep(file, {stamps[log]: x for log, x in readings.items() if stamps[log] and x.calls})
    return [reading.calls for reading in readings.values()]


def forget(home: Path) -> None:
    """What is kept has the names of sessions."""
    with suppress(FileNotFoundError):
        shutil.rmtree(home / _FOLDER)


def _stamp(log: Path, version: str) -> str:
    """It changes with the file, or with the code that reads it. A pipe has none."""
    with suppress(OSError):
        if log.is_file():
            found = log.stat()
            times = found.st_mtime_ns, found.st_ctime_ns
            return repr((version, found.st_dev, found.st_ino, found.st_size, *times))
    return ""


def _read_all(logs: Sequence[Path]) -> Generator[_Reading, None, None]:
    workers = min(os.cpu_count() or 1, len(logs), _MOST_WORKERS)
    pool = None
    with suppress(OSError, NotImplementedError):  # some hosts cannot start workers
        if workers > 1 and sum(log.stat().st_size for log in logs) > _WORTH_WORKERS:
            pool = ProcessPoolExecutor(workers, initializer=_leave_interrupts_to_the_parent)
    if pool is None:
        yield from map(_read, logs)
        return
    with pool:
        yield from pool.map(_read, logs, chunksize=1 + len(logs) // (16 * workers))


def _leave_interrupts_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _read(log: Path) -> _Reading:
    problems: list[BadFile] = []
    calls = read_log(log, problems.append)
    return _Reading(calls, [(each.line, each.problem) for each in problems])


def _recall(file: Path) -> dict[str, _Reading]:
    try:
        return msgpack.decode(file.read_bytes(), type=dict[str, _Reading])
    except (OSError, DecodeError, UnicodeError):
        return {}


def _keep(file: Path, readings: dict[str, _Reading]) -> None:
    """If this fails, the next import reads every log again."""
    with suppress(OSError, OverflowError, UnicodeError):
        content = msgpack.encode(readings)
        for folder in file.parent.parent, file.parent:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(file, content)
