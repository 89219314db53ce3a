"""What one import leaves in the data folder for the next. Losing any of it only costs time."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, msgpack
from xxhash import xxh3_64_digest

from keepwarm.files import replace_file

T = TypeVar("T")

_FOLDER = "imported"


def kept_for(root: Path, home: Path) -> tuple[Path, Path]:
    """The files for the logs under `root`, and for their calls. `home` is the data folder."""
    found = root.stat()
    logs = home / _FOLDER / ("pipe" if root.is_fifo() else f"{found.st_dev}-{found.st_ino}")
    return logs, logs.with_suffix(".calls")


def forget(home: Path) -> None:
    """What is kept has the names of sessions."""
    with suppress(FileNotFoundError):
        shutil.rmtree(home / _FOLDER)


def packed(value: object) -> bytes:
    """Less its functions and prices. Empty if it has half a character, or an enormous number."""
    with suppress(OverflowError, UnicodeError):
        return msgpack.encode(value, enc_hook=lambda _: None)
    return b""


def unpacked(content: bytes, kind: type[T]) -> T:
    """An empty one, if the content is not of that kind."""
    with suppress(DecodeError, UnicodeError):
        return msgpack.decode(content, type=kind)
    return kind()


def recall(file: Path, kind: type[T]) -> T:
    with suppress(OSError):
        content = file.read_bytes()
        if xxh3_64_digest(memoryview(content)[:-8]) == content[-8:]:
            return unpacked(content[:-8], kind)
    return kind()


def keep(file: Path, value: object) -> None:
    """With a checksum, since a value may hold others that stay packed."""
    content = packed(value)
    with suppress(OSError):
        for folder in file.parent.parent, file.parent:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(file, content + xxh3_64_digest(content))
