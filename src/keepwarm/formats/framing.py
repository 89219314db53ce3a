"""Decompresses a reply's bytes, however they are split, and cuts them into events.

It decompresses in pieces of limited size, so that a small input cannot fill memory.
"""

import json
import re
import sys
import zlib
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

MAX_EVENT_BYTES = 256 * 2**20
DONE = object()  # the `[DONE]` that ends a Chat stream

# Lines end in LF, CRLF or CR, in any mix. A CR at the very end may yet become a CRLF.
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r|\n\r(?=[^\n])")
_AWS_PRELUDE, _AWS_CHECKSUM = 12, 4

Decoder = Callable[[bytes], Iterator[bytes]]
_PIECE = 2**20
_EITHER_HEADER = zlib.MAX_WBITS | 32
_GZIP_OPENING = 0x1F
_NO_CODING = ("", "identity", "none", "utf-8")  # the last two are mistakes that clients overlook


class Frame(NamedTuple):
    raw: bytes  # exactly as received; empty where a format is never filtered
    value: Any  # None if it holds no JSON


class Framer(ABC):
    streamed = True
    filterable = False  # whether its frames carry their raw bytes

    def __init__(self) -> None:
        self.pending = bytearray()

    @abstractmethod
    def feed(self, data: bytes) -> Iterator[Frame]: ...

    def close(self) -> Iterator[Frame]:
        return iter(())

    def _hold(self, data: bytes) -> None:
        self.pending += data
        if len(self.pending) > MAX_EVENT_BYTES:
            raise ValueError("an event is too long to meter")

    def _take(self, length: int) -> bytes:
        taken = bytes(self.pending[:length])
        del self.pending[:length]
        return taken


def framer_for(opening: bytes) -> Framer | None:
    """Hosts mislabel their content type, but never their first byte. None: it has not come."""
    first = opening.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]
    if not first:
        return None
    if first == b"\0":  # the high byte of a message's length
        return AwsEvents()
    return WholeJson() if first in b"{[" else ServerSentEvents()


class WholeJson(Framer):
    streamed = False

    def feed(self, data: bytes) -> Iterator[Frame]:
        self._hold(data)
        return iter(())

    def close(self) -> Iterator[Frame]:
        value = _loads(self._take(len(self.pending)))
        self.streamed = isinstance(value, list)  # Gemini, without `alt=sse`
        for event in value if self.streamed else [value]:
            yield Frame(b"", event)


class ServerSentEvents(Framer):
    filterable = True

    def feed(self, data: bytes) -> Iterator[Frame]:
        searched = max(0, len(self.pending) - 2)  # so that one long event is scanned once
        self._hold(data)
        while found := _BLANK_LINE.search(self.pending, searched):
            searched = 0
            yield self._frame(self._take(found.end()))

    def close(self) -> Iterator[Frame]:
        if self.pending:
            yield self._frame(self._take(len(self.pending)))

    @staticmethod
    def _frame(raw: bytes) -> Frame:
        lines = raw.removeprefix(b"\xef\xbb\xbf").splitlines()
        data = b"\n".join([line[5:] for line in lines if line.startswith(b"data:")])
        return Frame(raw, DONE if data.strip() == b"[DONE]" else _loads(data))


class AwsEvents(Framer):
    def feed(self, data: bytes) -> Iterator[Frame]:
        self._hold(data)
        while len(self.pending) >= _AWS_PRELUDE:
            length, headers = int.from_bytes(self.pending[:4]), int.from_bytes(self.pending[4:8])
            if length < _AWS_PRELUDE + headers + _AWS_CHECKSUM:
                raise ValueError("not an AWS event stream")
            if len(self.pending) < length:
                return
            value = _loads(self._take(length)[_AWS_PRELUDE + headers : -_AWS_CHECKSUM])
            if isinstance(value, dict) and isinstance(value.get("bytes"), str):
                value = _loads(b64decode(value["bytes"]))  # InvokeModel wraps the model's event
            yield Frame(b"", value)


def _loads(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        pass
    # The standard parser is slower, but a model's output may hold half a surrogate pair.
    try:
        return json.loads(data.decode("utf-8-sig", "replace"), strict=False) if data else None
    except (ValueError, RecursionError):
        return None


def decoder_for(coding: str) -> Decoder | None:
    """A decoder for one body, or None for a coding that is not known."""
    names = [name.strip() for name in coding.lower().split(",")]
    names = [name for name in names if name not in _NO_CODING]
    if not names:
        return lambda data: iter((data,))
    make = _DECODERS.get(names[0]) if len(names) == 1 else None
    return make() if make else None


def _deflate() -> Decoder:
    """Servers send this with a zlib header or with none, and HTTP clients take both."""
    inner: Decoder | None = None

    def decode(data: bytes) -> Iterator[bytes]:
        nonlocal inner
        if data and inner is None:
            has_header = data[0] & 0x0F == zlib.DEFLATED or data[0] == _GZIP_OPENING
            inner = _zlib() if has_header else _zlib(-zlib.MAX_WBITS)
        return inner(data) if inner else iter(())

    return decode


def _zlib(window: int = _EITHER_HEADER) -> Decoder:
    state = zlib.decompressobj(window)

    def decode(data: bytes) -> Iterator[bytes]:
        nonlocal state
        piece = b""
        while data or len(piece) == _PIECE:
            if state.eof:  # gzip allows one member after another
                state = zlib.decompressobj(window)
            piece = state.decompress(data, _PIECE)
            data = state.unused_data if state.eof else state.unconsumed_tail
            yield piece

    return decode


def _zstd() -> Decoder:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    state = zstd.ZstdDecompressor()

    def decode(data: bytes) -> Iterator[bytes]:
        nonlocal state
        while data or not (state.needs_input or state.eof):
            if state.eof:
                state = zstd.ZstdDecompressor()
            piece = state.decompress(data, _PIECE)
            data = state.unused_data if state.eof else b""
            yield piece

    return decode


def _brotli() -> Decoder:
    import brotli  # type: ignore[import-untyped]

    state = brotli.Decompressor()

    def decode(data: bytes) -> Iterator[bytes]:
        while piece := state.process(data, output_buffer_limit=_PIECE):
            data = b""
            yield piece

    return decode


_DECODERS: dict[str, Callable[[], Decoder]] = {
    "gzip": _zlib,
    "x-gzip": _zlib,
    "deflate": _deflate,
    "zstd": _zstd,
    "br": _brotli,
}
