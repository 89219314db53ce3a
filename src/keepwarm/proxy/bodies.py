"""A model call's body, read and decompressed within the limit."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import web
from msgspec import DecodeError, Raw, json

from keepwarm.formats.framing import decoder_for
from keepwarm.proxy.refusing import Refused
from keepwarm.proxy.room import Claim
from keepwarm.settings import Budgets, Settings

MB = 2**20
LARGE = 2 * MB  # reading a larger body keeps the engine busy for many milliseconds
_NEEDS_THE_BODY = re.compile(
    r"(?i)x-keepwarm-(?!(token|session|tenant|label|site|framework|cache)$)"
)
_NO_BUDGETS = Budgets()
STAND_IN = b"?"  # for a body that the engine should only meter
_MOST_COMMAS = 1_000_000  # more than any model's context holds


def must_be_read(settings: Settings, headers: Mapping[str, str]) -> bool:
    """Whether more than a saving rests on it: a budget's estimate, or an edit of signed history."""
    hinted = any(map(_NEEDS_THE_BODY.match, headers))
    return hinted or bool(settings.stabilize) or settings.budgets != _NO_BUDGETS


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refused(
            413,
            "body_too_large",
            f"The request body is over {limit // MB} MB when decompressed (proxy.max_body_mb).",
        )


async def read(request: web.BaseRequest, limit: int, claim: Claim) -> bytes:
    """Room is claimed only once all of it is here, so a client that stalls holds none."""
    content, upload = request.content, claim.upload
    while not content.at_eof():
        chunk, _ = await content.readchunk()  # as it arrived, so that the one copy is the join
        check_size(upload.size + len(chunk), limit)
        await upload.add(chunk)
    most = limit if request.headers.get("content-encoding") else upload.size
    if upload.size > LARGE and not await claim.take(most):
        claim.unread = upload
        return STAND_IN
    body = await upload.whole()
    upload.close()
    return body


async def decompressed(body: bytes, coding: str, limit: int, claim: Claim) -> bytes:
    if claim.unread is not None:
        return STAND_IN
    if limit > LARGE and not claim.held:
        with suppress(Refused):
            return await asyncio.to_thread(_decompress, body, coding, LARGE)
        if not await claim.take(limit):
            return STAND_IN
    plain = await asyncio.to_thread(_decompress, body, coding, limit)
    claim.keep(max(len(plain), len(body)))
    return plain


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
    return STAND_IN


def check_nesting(body: bytes) -> None:
    try:
        json.decode(body, type=Raw)
    except RecursionError:
        raise Refused(
            400, "nested_too_deeply", "The request's JSON is nested too deeply."
        ) from None
    except (DecodeError, UnicodeDecodeError):
        pass
