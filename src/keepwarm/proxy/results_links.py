"""A batch's results are fetched from a link in its state. Unchanged, that leads past the proxy."""

from aiohttp import ClientResponse, HttpVersion11, web

from keepwarm.access import TOKEN_HEADER, is_loopback
from keepwarm.formats.batches import batch_route, with_results_at
from keepwarm.formats.framing import decoder_for
from keepwarm.proxy.bodies import LARGE
from keepwarm.proxy.piping import Meter

_FORWARDING = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "via")


def relinking(request: web.BaseRequest, reply: ClientResponse, meter: Meter) -> Meter | None:
    """`meter`, but giving the reply decoded and with links to this proxy. None: leave it."""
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
