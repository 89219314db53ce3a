"""Connections to providers. Nothing is added to a request: no key, cookie or default header."""

import asyncio
import os
import socket
import ssl
import time
from collections.abc import AsyncIterable, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from yarl import URL

from keepwarm.errors import ConfigError
from keepwarm.proxy.refusing import Refused
from keepwarm.proxy.room import Upload
from keepwarm.proxy.routes import Route
from keepwarm.runtime.outer import FROM_PROXY

# Seconds. A server that has closed a socket says so within one round trip, from anywhere on earth.
ROUND_TRIP = 0.5

HEADER_LIMIT = 2**18  # a stable-prefix hint can hold a whole system prompt
MOST_HEADERS = 1024
_CONNECT_SECONDS = 30
_MOST_REPEATABLE = 2**20  # of a body that is only passed through
_MOST_COPIED = 2**18  # up to here, a copy is cheaper than a second write
_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
)


class _Counting(ResponseHandler):
    received = 0

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        super().data_received(data)


class Attempt:
    """Watches the next request that this task sends through a `Pool`."""

    def __init__(self) -> None:
        self.connection: _Counting | None = None
        self.received_before = 0
        self.began = time.monotonic()
        _attempt.set(self)

    @property
    def met_stale_socket(self) -> bool:
        """Whether its socket had carried an earlier reply, and failed at once with none of this.

        A socket that failed later was open, so the provider may bill the request.
        """
        if self.connection is None or time.monotonic() - self.began >= ROUND_TRIP:
            return False
        return 0 < self.received_before == self.connection.received


_attempt: ContextVar[Attempt] = ContextVar("attempt")


class Pool(aiohttp.TCPConnector):
    """Kept-alive connections. An `Attempt` tells one that had gone stale from a failed call."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # aiohttp's errors do not say whether a reply had begun.
        protocol: type[ResponseHandler] = _Counting
        self._factory = partial(protocol, loop=asyncio.get_running_loop())

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        if isinstance(protocol := connection.protocol, _Counting):
            attempt = _attempt.get()
            attempt.connection, attempt.received_before = protocol, protocol.received
        return connection


class _Whole(aiohttp.Payload):
    """A long body reaches the socket uncopied: aiohttp's own class joins it to the headers."""

    _autoclose = True

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self._size = len(body)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        if len(self._value) > _MOST_COPIED:
            writer.send_headers()
        await writer.write(self._value)


class Upstream:
    def __init__(self) -> None:
        trusted = _trusted()
        # Not `trust_env`, which would also send passwords from ~/.netrc.
        self._proxy_for = lru_cache(None)(_outbound_proxy)
        options: dict[str, Any] = {"limit": 0, "ssl": trusted, "socket_factory": _kept_alive}
        self._pooled = _session(Pool(**options))
        self._fresh = _session(aiohttp.TCPConnector(force_close=True, **options))

    async def send(
        self, route: Route, method: str, url: str, headers: Mapping[str, str], body: object
    ) -> aiohttp.ClientResponse:
        """A provider may close an idle socket just as it is reused. That fails no call."""
        if isinstance(body, AsyncIterable) and _is_short(headers):
            body = b"".join([chunk async for chunk in body])
        request = partial(self._request, route, method, url, headers, body)
        try:
            if not isinstance(body, AsyncIterable):  # a stream cannot be sent a second time
                attempt = Attempt()
                try:
                    return await request(self._pooled)
                except (aiohttp.ClientConnectionError, OSError):
                    if not attempt.met_stale_socket:
                        raise
            return await request(self._fresh)
        except (aiohttp.ClientError, OSError) as error:
            status = 504 if isinstance(error, TimeoutError) else 502
            message = f"No reply from {route.name} at {route.origin}: {_cause(error)}."
            raise Refused(status, "upstream_failed", message) from None

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()

    async def _request(
        self,
        route: Route,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: object,
        session: aiohttp.ClientSession,
    ) -> aiohttp.ClientResponse:
        if isinstance(body, Upload):
            headers, body = {**headers, "content-length": str(body.size)}, body.pieces()
        return await session.request(
            method,
            route.address(url),
            headers=headers,
            data=_Whole(body) if isinstance(body, bytes) else body,
            allow_redirects=False,
            trace_request_ctx=FROM_PROXY,
            proxy=self._proxy_for(route.base),
        )


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        read_bufsize=2**16,
        max_line_size=HEADER_LIMIT,
        max_field_size=HEADER_LIMIT,
        max_headers=MOST_HEADERS,
    )
    session._retry_connection = False  # its own retry of a GET or DELETE would come on top of ours
    return session


def _is_short(headers: Mapping[str, str]) -> bool:
    length = headers.get("content-length", "")
    return length.isdecimal() and int(length) <= _MOST_REPEATABLE


def _cause(error: Exception) -> str:
    """Not the error's own text, which can quote a query or a proxy's password."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted; SSL_CERT_FILE can name your CA"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the outbound proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return "the outbound proxy cannot be reached"
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error.strerror or type(error.os_error).__name__)
    return type(error).__name__


def _outbound_proxy(base: str) -> URL | None:
    url, proxies = URL(base), getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}") or proxy_bypass(url.host or ""):
        return None
    if "://" in proxy and not proxy.lower().startswith(("http://", "https://")):
        raise Refused(502, "upstream_failed", "The outbound proxy must be http:// or https://.")
    return URL(proxy if "://" in proxy else f"http://{proxy}")


def _trusted() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    for path, variable in {os.environ.get(name): name for name in _CA_VARIABLES}.items():
        if path:
            try:
                context.load_verify_locations(
                    **{"capath" if os.path.isdir(path) else "cafile": path}
                )
            except OSError as error:
                raise ConfigError(f"{variable}: cannot load {path}: {error.strerror}") from None
    return context


def _kept_alive(address: tuple[Any, ...]) -> socket.socket:
    """A router forgets a silent connection, and a model can think for many minutes."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in "TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL":  # each system has two of them
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 60)
    return connection
