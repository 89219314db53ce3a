"""Copies headers and reply bytes between connections, changing as little as HTTP allows."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from aiohttp import ClientError, ClientResponse, HttpVersion11, web
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDictProxy

from keepwarm.access import TOKEN_HEADER, is_loopback
from keepwarm.formats.batches import batch_route, with_results_at
from keepwarm.formats.framing import decoder_for
from keepwarm.proxy.bodies import LARGE

_HOP_BY_HOP = frozenset(
    (
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    )
)
_ENDS_HERE = _HOP_BY_HOP | {"host", "expect", TOKEN_HEADER}
_BROKEN = (ClientError, HttpProcessingError, OSError)

_FORWARDING = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "via")


def request_headers(headers: CIMultiDictProxy[str]) -> dict[str, str]:
    """What goes on, with names in lower case and the values of a repeated name in one list."""
    kept: dict[str, str] = {}
    for name, value in headers.items():
        name = name.lower()
        if name in kept:
            kept[name] += ("; " if name == "cookie" else ", ") + value
        elif name not in _ENDS_HERE:
            kept[name] = value
    for name in _named_by_connection(headers):
        kept.pop(name, None)
    return kept


def _named_by_connection(headers: CIMultiDictProxy[str]) -> list[str]:
    return headers.get("connection", "").lower().replace(",", " ").split()


class _Mirror(web.StreamResponse):
    """The upstream's status and headers."""

    def __init__(self, reply: ClientResponse, decoded: bool, own: Mapping[str, str]) -> None:
        super().__init__(status=reply.status, reason=reply.reason, headers=reply.headers)
        self._theirs, headers = reply.headers, self.headers
        for name in (*_HOP_BY_HOP, *_named_by_connection(reply.headers)):
            headers.popall(name, None)
        if decoded:
            headers.popall("content-encoding", None)
            headers.popall("content-length", None)
        headers.update(own)
        # A body that is here already shares a packet with them.
        self._send_headers_immediately = not reply.content.is_eof()

    async def _write_headers(self) -> None:
        for name in "content-type", "server":  # aiohttp fills these in
            if name not in self._theirs:
                self.headers.popall(name, None)
        await super()._write_headers()


Meter = Callable[[bytes, bool], Awaitable[bytes]]  # from a piece, and whether it is the last


async def deliver(
    request: web.BaseRequest,
    reply: ClientResponse,
    meter: Meter | None = None,
    *,
    decoded: bool = False,
    headers: Mapping[str, str] = {},
) -> web.StreamResponse:
    """Pass on each piece as it arrives. A slow client slows the upstream, and fills no memory."""
    response, content = _Mirror(reply, decoded, headers), reply.content
    try:
        await response.prepare(request)
        ended = False
        while not ended:
            chunk = await content.readany()
            ended = content.at_eof()
            if meter is not None:
                chunk = await meter(chunk, ended)
            await (response.write_eof if ended else response.write)(chunk)
    except _BROKEN:
        with suppress(*_BROKEN):
            await response.write(await meter(b"", True) if meter else b"")
        # With no proper end, so that the client cannot take a cut reply for a whole one.
        if request.transport is not None:
            request.transport.close()
    return response


def relinking(request: web.BaseRequest, reply: ClientResponse, meter: Meter) -> Meter | None:
    """`meter`, but giving the reply decoded and with links to this proxy. None: leave it.

    A batch's results are fetched from a link in its state. Unchanged, that leads past the proxy.
    """
    route = batch_route(request.path)
    if route is None or not route.links_to_results:
        return None
    decode, base = decoder_for(reply.headers.get("content-encoding", "")), _base(request)
    if decode is None or base is None or reply.status != 200:
        return None
    held = bytearray()

    async def relink(chunk: bytes, is_last: bool) -> bytes:
        for data in decode(await meter(chunk, is_last)):
            held.extend(data)
        if not is_last and len(held) < LARGE:
            return b""
        passed = with_results_at(bytes(held), base)
        held.clear()
        return passed

    return relink


def _base(request: web.BaseRequest) -> str | None:
    """None if the client's way here is unknown: a wrong link could fail, or expose its key."""
    headers = request.headers
    forwarded = request.version < HttpVersion11 or any(name in headers for name in _FORWARDING)
    is_direct = not forwarded and is_loopback(request.url.host or "")
    # Anthropic's SDKs join a bare path to their base URL, but their callers cannot fetch one.
    # A token suggests a server in front, which may have put loopback in the Host header.
    if "x-stainless-lang" in headers and (TOKEN_HEADER in headers or not is_direct):
        return ""
    mount = request.raw_path.partition("/messages/batches")[0].removesuffix("/v1")
    return f"http://{request.host}{mount}" if is_direct else None
