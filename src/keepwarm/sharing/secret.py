"""The secret that keys every stored hash. It is made on first use, in the data folder."""

import os
from pathlib import Path

_MARK, _LENGTH = b"kw-", 67  # of a secret that keepwarm made


def machine_secret(folder: Path) -> bytes | None:
    """The folder's secret, made on first use. None where the folder cannot keep one."""
    try:
        return _read(folder / "secret") or _publish(folder / "secret")
    except OSError:
        return None


def _read(path: Path) -> bytes:
    """Empty for a file that is missing, or that a power cut has left blank."""
    text = path.read_bytes().lstrip(b"\0").strip() if path.exists() else b""
    return text[:_LENGTH] if text.startswith(_MARK) else text


def _publish(path: Path) -> bytes:
    """Processes that start together each append a secret, and all take the one that came first."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab", 0) as file:
        file.write(_MARK + os.urandom(32).hex().encode())
        first = _read(path)
        file.truncate(path.read_bytes().index(first) + len(first))
        os.fsync(file.fileno())
    return first
