"""A model call's body, read and decompressed within the limit."""

import asyncio
from contextlib import suppress

from aiohttp import web
from msgspec import DecodeError, Raw, json

from keepwarm.dialects.codings import decoder_for
from keepwarm.proxy.refusing import Refused
from keepwarm.proxy.room import Claim

MB = 2**20
LARGE = 2 * MB  # reading a larger body keeps the engine busy for many milliseconds
_MOST_COMMAS = 1_000_000  # more than any model's context holds


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refused(
            413,
            "body_too_large",
            f"The request body is over {limit // MB} MB when decompressed (proxy.max_body_mb).",
        )


async def read(request: web.BaseRequest, limit: int, claim: Claim) -> bytes:
    content, size = request.content, 0
    chunks: list[bytes] = []
    while not content.at_eof():
        chunk, _ = await content.readchunk()  # as it arrived, so that the one copy is the join
        size += len(chunk)
        check_size(size, limit)
        if size > LARGE:
            declared = None if "content-encoding" in request.headers else request.content_length
            await claim.take(declared or limit)
        if len(chunk) < 256 and chunks and len(chunks[-1]) < 4096:
            chunk = chunks.pop() + chunk  # an object for each tiny chunk would outweigh the body
        chunks.append(chunk)
    return b"".join(chunks)


async def decompressed(body: bytes, coding: str, limit: int, claim: Claim) -> bytes:
    if limit > LARGE and not claim.held:
        with suppress(Refused):
            return await asyncio.to_thread(_decompress, body, coding, LARGE)
        await claim.take(limit)
    return await asyncio.to_thread(_decompress, body, coding, limit)


def _decompress(body: bytes, coding: str, limit: int) -> bytes:
    """`body` itself if it cannot be decoded: the provider will say what is wrong with it."""
    decode, pieces, size = decoder_for(coding), [], 0
    if decode is None:
        return body
    try:
        for piece in decode(body):
            size += len(piece)
            check_size(size, limit)
            pieces.append(piece)
        return b"".join(pieces)
    except Refused:
        raise
    except Exception:  # each library has an error class of its own
        return body
    finally:
        pieces.clear()  # a traceback would keep them


def for_the_engine(body: bytes) -> bytes:
    """`body`, or a stand-in that is only metered: each tiny value would become a large object."""
    if body.count(b",") <= _MOST_COMMAS:
        return body
    check_nesting(body)
    return b"?"


def check_nesting(body: bytes) -> None:
    try:
        json.decode(body, type=Raw)
    except RecursionError:
        raise Refused(
            400, "nested_too_deeply", "The request's JSON is nested too deeply."
        ) from None
    except (DecodeError, UnicodeDecodeError):
        pass
