"""HTTP content codings, undone in bounded pieces so that a small input cannot fill memory."""

import sys
import zlib
from collections.abc import Callable, Iterator

Decoder = Callable[[bytes], Iterator[bytes]]
_PIECE = 2**20


def decoder_for(coding: str) -> Decoder | None:
    """A decoder for one body, or None for a coding that is not known."""
    make = _DECODERS.get(coding.strip().lower())
    return make() if make else None


def _identity() -> Decoder:
    return lambda data: iter((data,))


def _zlib() -> Decoder:
    either_header = zlib.MAX_WBITS | 32
    state = zlib.decompressobj(either_header)

    def decode(data: bytes) -> Iterator[bytes]:
        nonlocal state
        piece = b""
        while data or len(piece) == _PIECE:
            if state.eof:  # gzip allows one member after another
                state = zlib.decompressobj(either_header)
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
    "": _identity,
    "identity": _identity,
    "gzip": _zlib,
    "x-gzip": _zlib,
    "deflate": _zlib,
    "zstd": _zstd,
    "br": _brotli,
}
