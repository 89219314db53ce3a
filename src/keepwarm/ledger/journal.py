"""The files in which rows wait for one ledger. Each process appends to a file of its own.

No process waits for another. Any may seal a file by renaming it, and then read it. A writer looks
for its file after each write, and if it is gone writes the line again to a new one. So a line is
never lost, but can be read twice, and its id makes the second time count for nothing.

A line is a record, unpriced, as a JSON object. "record" has the fields of `Record`, and "models"
the writer's `[models]` entries for this call, or null where it had no prices. Lines outlive an
upgrade, so renaming a field, or changing what one means, takes a new `VERSION` and a way to read
the old one.
"""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Record
from keepwarm.forks import ProcessLock
from keepwarm.ledger.location import Database
from keepwarm.misses.loss import pricer
from keepwarm.providers.names import unwrap_arn
from keepwarm.settings import Settings
from keepwarm.settings.table import Table

VERSION = 2  # its lines have fields and a cause of misses that release 0.2.0 would drop

FILE_BYTES = 10**6  # about a thousand rows, which share a transaction
_OPEN, _SEALED = (".v1.open", ".v2.open"), (".v1.sealed", ".v2.sealed")  # all that can be read
_LEFT_AFTER = 2.0  # seconds without a write, after which a file may be a dead process's
_EMPTY_LEFT_AFTER = 3600.0
_BLANK = b"\n"  # a file that has no more than this holds no row
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)


def to_line(record: Record) -> bytes:
    miss = record.miss and replace(record.miss, price=None)
    bare = replace(record, miss=miss, prices=None, request=None, trace=None)
    line = {"record": bare, "models": _models_of(record)}
    try:
        return msgspec.json.encode(line) + b"\n"
    except UnicodeError:  # a lone surrogate, which only the slower encoder can escape
        return json.dumps(msgspec.to_builtins(line)).encode() + b"\n"


def from_line(line: bytes) -> Record:
    fields = json.loads(line)
    record = msgspec.convert(fields["record"], Record)
    if fields["models"] is not None:
        record.prices = _price_book(json.dumps(fields["models"]))
    if record.miss is not None and record.usage is not None:
        record.miss.price = pricer(record, record.usage, record.miss.lost_tokens)
    return record


def _models_of(record: Record) -> dict[str, Any] | None:
    """Prices depend on no other setting, and these hold no secret."""
    if record.prices is None:
        return None
    if not (models := record.prices.models):
        return {}
    names = {record.model, record.served_model or "", *record.other_models}
    names |= set(map(unwrap_arn, names))
    names |= {unwrap_arn(models[name].model or name) for name in names if name in models}
    return {name: _given(models[name]) for name in names if name in models}


def _given(value: object) -> object:
    if isinstance(value, Table):
        value = {name: each for name, each in asdict(value).items() if each is not None}
    if isinstance(value, Mapping):
        return {name: _given(each) for name, each in value.items()}
    return value


@lru_cache(maxsize=256)
def _price_book(models: str) -> PriceBook:
    return PriceBook(Settings(models=json.loads(models)))


def journal_folder(ledger: Database, data_folder: Path) -> Path:
    """Beside a SQLite file, so that the two are moved and mounted together."""
    if isinstance(ledger, Path):
        ledger = Path(os.path.realpath(ledger))
        return ledger.with_name(f"journal-{short_hash(ledger.name)}")
    return data_folder.absolute() / f"journal-{short_hash(ledger.identity())}"


def short_hash(name: str) -> str:
    return blake2b(name.encode(errors="backslashreplace"), digest_size=8).hexdigest()


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._owner = os.urandom(8).hex()  # not the pid, which containers on one volume share
        self._lock = ProcessLock()
        self._file: int | None = None
        self._path = ""
        self._size = 0
        self._torn = False

    def append(self, line: bytes) -> None:
        """Once this returns, the line outlives the process."""
        with self._lock:
            if self._size >= FILE_BYTES:
                self._let_go()
            while True:
                file = self._open() if self._file is None else self._file
                data = b"\n" + line if self._torn else line
                written = os.write(file, data)
                self._size += written
                self._torn = written < len(data)
                if self._torn:
                    raise OSError("the disk is full")
                if os.access(self._path, os.F_OK):
                    return
                self._let_go()

    def seal(self, *, everyones: bool) -> None:
        """End this process's files and those that seem left behind, or else all of them."""
        self._renew()
        for path, status in self._files(*_OPEN):
            if self._is_due(path, status, everyones):
                # Another process came first, or this is Windows and the writer has it open.
                with suppress(FileNotFoundError, PermissionError):
                    os.rename(path, path.removesuffix(".open") + ".sealed")

    def sealed(self, *, everyones: bool) -> list[list[Path]]:
        """In batches of about `FILE_BYTES`, oldest first."""
        batches: list[list[Path]] = []
        size = FILE_BYTES
        for path, status in sorted(self._files(*_SEALED), key=lambda file: file[1].st_mtime):
            if self._is_due(path, status, everyones):
                if size >= FILE_BYTES:
                    batches.append([])
                    size = 0
                batches[-1].append(Path(path))
                size += max(status.st_size, 1)
        return batches

    def size(self) -> int:
        """The bytes that wait here, from all processes."""
        files = self._files(*_OPEN) + self._files(*_SEALED)  # in this order, to miss no rename
        return sum(status.st_size for _, status in files if status.st_size > len(_BLANK))

    def unknown_files(self) -> list[str]:
        """Those in the format of a newer release."""
        files = self._files(".open", ".sealed")
        return [path for path, _ in files if not path.endswith(_OPEN + _SEALED)]

    def close(self) -> None:
        """A later `append` starts another file."""
        with self._lock:
            unused = self._path if not self._size else ""
            self._let_go()
            with suppress(OSError):
                os.unlink(unused)
            with suppress(OSError):  # it stays while any process has a file in it
                self.folder.rmdir()

    def after_fork(self) -> None:
        """The open file is the parent's."""
        self._let_go()
        self._owner = os.urandom(8).hex()

    def _renew(self) -> None:
        """Making a file and its first page takes longer than a write, so it is done ahead."""
        # The holder may be a thread that a signal interrupted, and whose handler waits for us.
        if (lock := self._lock.lock).acquire(timeout=0.1):
            try:
                if self._size:
                    self._let_go()
                    with suppress(OSError):  # `append` meets the same error, and reports it
                        os.write(self._open(), _BLANK)
            finally:
                lock.release()

    def _open(self) -> int:
        path = os.path.join(self.folder, f"{self._owner}-{os.urandom(8).hex()}.v{VERSION}.open")
        for _ in range(3):  # a process that ends may remove the folder again
            try:
                self._file, self._path = os.open(path, _NEW_FILE, 0o600), path
                return self._file
            except FileNotFoundError:
                self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.folder.mkdir(mode=0o700, exist_ok=True)
        raise OSError("no file can be made there")

    def _let_go(self) -> None:
        file, self._file = self._file, None
        self._path, self._size, self._torn = "", 0, False
        if file is not None:
            with suppress(OSError):
                os.close(file)

    def _is_due(self, path: str, status: os.stat_result, everyones: bool) -> bool:
        idle = abs(time.time() - status.st_mtime)
        if status.st_size <= len(_BLANK) and path.endswith(_OPEN):
            return idle > _EMPTY_LEFT_AFTER
        return everyones or idle > _LEFT_AFTER or os.path.basename(path).startswith(self._owner)

    def _files(self, *endings: str) -> list[tuple[str, os.stat_result]]:
        found = []
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self.folder):
                path = os.path.join(self.folder, name)
                if name.endswith(endings):
                    with suppress(FileNotFoundError):  # sealed or moved since it was listed
                        found.append((path, os.stat(path)))
        return found
