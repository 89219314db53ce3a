"""`capture`: saves each request's body in a file that only its owner can read."""

import gzip
import os
import re
import threading
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from keepwarm.accounting.record import Record
from keepwarm.ledger.faults import WarnOnce

MAX_BYTES = 500 * 10**6  # on disk; the oldest go first
MAX_AGE = 7 * 86_400
_PRUNE_SECONDS = 600
_SUFFIX = ".json.gz"

# Bodies carry credentials too: for an MCP server, a gateway, or a search index.
_SECRET = re.compile(r"auth|headers|secret|passw|credential|connection|(key|token|url)$", re.I)
_PROMPT = frozenset(["messages", "input", "contents", "system", "properties", "$defs"])


def capture_folder(data_folder: Path) -> Path:
    return data_folder.absolute() / "captures"


class CaptureWriter:
    """Writes each request before `put` returns. A failed write is not retried."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._warn = WarnOnce()
        self._unpruned_bytes = 0
        self._pruned_at = 0.0

    def put(self, record: Record) -> None:
        if record.request is None:
            return
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._folder.chmod(0o700)
            # What cannot be parsed cannot be cleared of credentials, and is not kept.
            with suppress(msgspec.MsgspecError, RecursionError, UnicodeError, FileExistsError):
                self._unpruned_bytes += _save(self._folder, record)
        except OSError as error:
            self._warn("trouble", f"Cannot capture requests in {self._folder}: {error.strerror}.")
        now = time.time()
        if self._unpruned_bytes > MAX_BYTES / 20 or now - self._pruned_at > _PRUNE_SECONDS:
            self._unpruned_bytes, self._pruned_at = 0, now
            with suppress(RuntimeError):  # no thread starts at shutdown
                threading.Thread(target=self._prune, name="keepwarm-captures").start()

    def _prune(self) -> None:
        with suppress(OSError):
            prune(self._folder, time.time())


def _save(folder: Path, record: Record) -> int:
    """In the form of a request log's row, so that every command that takes files reads it."""
    request = _cleared(msgspec.json.decode(record.request or b"", type=dict[str, Any]))
    request = {"model": record.model} | request  # some dialects name it in the URL alone
    row = {"at": record.at, "session": record.session, "dialect": record.dialect}
    packed = gzip.compress(msgspec.json.encode(row | {"request": request}), compresslevel=1)
    with open(folder / f"{record.id}{_SUFFIX}", "xb", opener=_owner_only) as file:
        return file.write(packed)


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _cleared(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleared(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key in _PROMPT else _cleared(inner)
        for key, inner in value.items()
        if not _SECRET.search(key)
    }


def load(folder: Path, record_id: str | None) -> dict[str, Any] | None:
    """A call's row, if it is kept and whole."""
    if not record_id or not record_id.isalnum():
        return None
    try:
        packed = (folder / f"{record_id}{_SUFFIX}").read_bytes()
        return msgspec.json.decode(gzip.decompress(packed), type=dict[str, Any])
    except (OSError, EOFError, zlib.error, msgspec.MsgspecError):
        return None


def remove(folder: Path, record_ids: Sequence[str]) -> int:
    """How many of these calls had a capture."""
    removed = 0
    for record_id in filter(str.isalnum, record_ids):  # an imported id could spell a path
        if os.path.lexists(path := folder / f"{record_id}{_SUFFIX}"):
            path.unlink(missing_ok=True)
            removed += 1
    return removed


def prune(folder: Path, now: float) -> None:
    files = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # another process prunes too
            status = path.stat()
            files.append((status.st_mtime, max(status.st_size, 4096), path))  # a disk block
    kept = 0
    for written_at, size, path in sorted(files, reverse=True):
        kept += size
        if kept > MAX_BYTES or now - written_at > MAX_AGE:
            path.unlink(missing_ok=True)
