"""Bounds the memory of request bodies, so that no slow client or provider blocks other calls."""

import asyncio
import hashlib
import secrets
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import IO, TypeVar

from msgspec import Struct

from keepwarm.proxy.refusing import Refused

_T = TypeVar("_T")
_BLOCK = 2**17  # what an upload may keep in memory when there is no room

PATIENCE_SECONDS = 5.0  # enough for a burst to clear


class Allowance(Struct):
    """The memory that uploads share. None of them waits for it."""

    free: int


class Upload:
    """A body that is still arriving: in memory while there is room, and on disk beyond that."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._chunks: list[bytes] = []
        self._in_memory = 0
        self._overflow: _Overflow | None = None
        self.size = 0

    async def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._count(len(chunk))
        chunks = self._chunks
        if len(chunk) < 256 and chunks and len(chunks[-1]) < 4096:
            chunk = chunks.pop() + chunk  # an object for each tiny chunk would outweigh the body
        chunks.append(chunk)
        if self._allowance.free < 0 and self._in_memory >= _BLOCK:
            self._overflow = self._overflow or _Overflow()
            await _on_disk(partial(self._overflow.write, chunks))
            self._forget()

    async def pieces(self) -> AsyncIterator[bytes]:
        if (overflow := self._overflow) is not None:
            for number in range(overflow.count):
                yield await _on_disk(partial(overflow.read, number))
        for chunk in self._chunks:
            yield chunk

    async def whole(self) -> bytes:
        if self._overflow is None:
            return b"".join(self._chunks)
        body = BytesIO()
        async for piece in self.pieces():
            body.write(piece)
        return body.getvalue()

    def close(self) -> None:
        self._forget()
        if self._overflow is not None:
            self._overflow.close()

    def _forget(self) -> None:
        self._chunks = []
        self._count(-self._in_memory)

    def _count(self, size: int) -> None:
        self._in_memory += size
        self._allowance.free -= size


async def _on_disk(work: Callable[[], _T]) -> _T:
    try:
        return await asyncio.to_thread(work)
    except OSError:
        problem = "Too many uploads are open, and the temporary folder cannot take the rest."
        raise Refused(503, "no_room", problem) from None


class _Overflow:
    """A nameless file under a key that only memory holds, so that no prompt text is on disk."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._offsets = [0]
        self._file: IO[bytes] | None = None
        self._reading = threading.Lock()  # a second try may begin while the first still reads

    @property
    def count(self) -> int:
        return len(self._offsets) - 1

    def write(self, chunks: list[bytes]) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        for chunk in chunks:
            self._file.write(self._cipher(self.count, chunk))
            self._offsets.append(self._offsets[-1] + len(chunk))
        self._file.flush()

    def read(self, number: int) -> bytes:
        assert self._file is not None
        start, end = self._offsets[number : number + 2]
        with self._reading:
            self._file.seek(start)
            return self._cipher(number, self._file.read(end - start))

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # a full disk fails the last flush too
                self._file.close()

    def _cipher(self, number: int, chunk: bytes) -> bytes:
        """SHAKE as a stream cipher, which is its own inverse. The standard library has no other."""
        stream = hashlib.shake_128(self._key + number.to_bytes(8)).digest(len(chunk))
        return (int.from_bytes(chunk) ^ int.from_bytes(stream)).to_bytes(len(chunk))


class Room:
    """Uploads and whole bodies have separate shares, since only a client decides when one ends."""

    def __init__(self, size: int) -> None:
        self.free = size
        self.uploads = Allowance(size // 4)
        self.queue: list[tuple[Claim, int, asyncio.Future[None]]] = []

    def admit(self) -> None:
        """In order of arrival, but a body that does not fit holds up none that does."""
        waiting, self.queue = self.queue, []
        for claim, size, turn in waiting:
            if turn.cancelled():
                continue
            if size > self.free:
                self.queue.append((claim, size, turn))
                continue
            self.free -= size
            claim.held = size
            turn.set_result(None)


class Claim:
    """One call's share. It is taken once and then only shrinks, so no two wait for each other."""

    def __init__(self, room: Room, *, must_be_read: bool = True) -> None:
        self._room = room
        self._must_be_read = must_be_read
        self.held = 0
        self.upload = Upload(room.uploads)
        self.unread: Upload | None = None  # the body, if it found no room to be put together in

    async def take(self, size: int) -> bool:
        """False if there was no room in time, for a call that can go without being read."""
        if not self.held:
            turn = asyncio.get_running_loop().create_future()
            self._room.queue.append((self, size, turn))
            self._room.admit()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self._must_be_read else PATIENCE_SECONDS):
                    await turn
        return self.held > 0

    def close(self) -> None:
        self.upload.close()
        self.keep(0)

    def keep(self, size: int) -> None:
        if self.held > size:
            self._room.free += self.held - size
            self.held = size
            self._room.admit()
