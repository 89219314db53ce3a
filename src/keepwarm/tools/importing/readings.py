"""Reads logs in parallel, each from the line at which the last import left it."""

import os
import signal
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from msgspec import msgpack

from keepwarm.tools.importing.files import Complain, Reading, read_log
from keepwarm.tools.importing.kept import keep, packed, recall, unpacked
from keepwarm.tools.importing.logged import Logged
from keepwarm.tools.request_files import BadFile

_WORTH_WORKERS = 8 << 20  # bytes; fewer are read before a process has started
_MOST_WORKERS = 8
_NO_INTERRUPTS = signal.SIGINT, signal.SIG_IGN  # in a worker, since the parent handles them


def read_logs(
    logs: list[Path], file: Path, version: str, complain: Complain, advance: Callable[[], object]
) -> list[list[Logged]]:
    """The calls of each log. `file` keeps the readings, for this `version` of keepwarm alone."""
    earlier = recall(file, dict[str, tuple[str, bytes]])
    stamps = {log: _stamp(log, version) for log in logs}  # first, since a log may be growing
    unread = {}
    for log, (name, state) in stamps.items():
        was, content = earlier.get(name, (None, b""))
        if was != state:
            unread[log] = content
    calls, kept = [], {}
    with closing(_read_all(unread)) as new:
        for log, (name, state) in stamps.items():
            read = next(new) if log in unread else earlier[name][1]
            found = msgpack.decode(read, type=Reading) if isinstance(read, bytes) else read
            calls.append(found.claude.calls + found.codex.calls)
            # A log that gave no call may only have been out of reach.
            if name and calls[-1] and isinstance(read, bytes):
                kept[name] = state, read
            for line, problem in found.problems:
                complain(BadFile(log, line, problem))
            advance()
    if kept != earlier:
        keep(file, kept)
    return calls


def _stamp(log: Path, version: str) -> tuple[str, str]:
    """Which file it is, and what changes when it does. A pipe has neither."""
    with suppress(OSError):
        if log.is_file():
            it = log.stat()
            state = it.st_size, it.st_mtime_ns, it.st_ctime_ns
            return f"{version} {it.st_dev} {it.st_ino}", repr(state)
    return "", ""


def _read_all(logs: dict[Path, bytes]) -> Generator[bytes | Reading, None, None]:
    workers = min(os.cpu_count() or 1, len(logs), _MOST_WORKERS)
    pool = None
    with suppress(OSError, NotImplementedError):  # some hosts cannot start workers
        if workers > 1 and sum(log.stat().st_size for log in logs) > _WORTH_WORKERS:
            pool = ProcessPoolExecutor(workers, initializer=signal.signal, initargs=_NO_INTERRUPTS)
    if pool is None:
        yield from map(_read, logs, logs.values())
        return
    with pool:
        yield from pool.map(_read, logs, logs.values(), chunksize=1 + len(logs) // (16 * workers))


def _read(log: Path, earlier: bytes) -> bytes | Reading:
    """Packed if it can be, which is also far quicker than pickling it."""
    reading = read_log(log, unpacked(earlier, Reading))
    return packed(reading) or reading
