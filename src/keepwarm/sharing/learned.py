"""The stored format of learned state: snapshots, and lessons in batches, each with a checksum."""

from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, Struct, msgpack
from xxhash import xxh3_64_digest

from keepwarm.errors import KeepwarmError
from keepwarm.sharing.lessons import Newer

_MAGIC = b"keepwarm-learned\x00"
VERSION = 1


class Damaged(KeepwarmError):
    """The bytes are not what was written, so nothing is lost by dropping them."""


class Batch(Struct, array_like=True):
    name: bytes  # random, so that its writer knows it again
    accounts: list[str]
    lessons: list[bytes]


class Snapshot(Struct, array_like=True):
    """Also the content of a shipped file."""

    secret_id: str
    accounts: list[str]  # keyed hashes, as in the ledger; the latest last
    state: bytes


T = TypeVar("T", Batch, Snapshot)


def secret_id(key: bytes) -> str:
    """Tells one secret from another, and gives away no more of it than any keyed hash."""
    return blake2b(b"secret id", key=key, digest_size=8).hexdigest()


def is_learned_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def pack(value: Batch | Snapshot) -> bytes:
    body = msgpack.encode(value)
    return b"".join((_MAGIC, bytes([VERSION]), xxh3_64_digest(body), body))


def unpack(data: bytes, kind: type[T]) -> T:
    if not data.startswith(_MAGIC):
        raise Damaged("it is not a file that `keepwarm learned save` wrote")
    rest = memoryview(data)[len(_MAGIC) :]
    if rest and rest[0] > VERSION:
        raise Newer
    checksum, body = rest[1:9], rest[9:]
    try:
        if checksum == xxh3_64_digest(body):
            return msgpack.decode(body, type=kind)
    except DecodeError:
        pass
    raise Damaged("it is damaged or cut short")
