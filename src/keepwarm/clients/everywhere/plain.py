"""Hooks httpx, aiohttp, requests and DSPy, for model calls that use no provider's SDK.

Each library is hooked beneath its redirects, authentication and response hooks, so a rejected edit
is withdrawn before the program's code can raise an error for it. Each `cover_` function takes the
library's module.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import partial
from inspect import iscoroutinefunction
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from keepwarm.clients import ambient, private
from keepwarm.clients.attempt import (
    EVERYWHERE,
    Attempt,
    Message,
    exchange,
    is_being_sent,
    lowered,
    run_now,
    settled,
)
from keepwarm.clients.everywhere.patching import around
from keepwarm.clients.over_aiohttp import AiohttpWire
from keepwarm.clients.over_httpx import HttpxDelegate, Tee
from keepwarm.clients.pinging import Sender
from keepwarm.clients.private import need
from keepwarm.formats import dialect_for, is_watched
from keepwarm.runtime.outer import FROM_PROXY, relayed
from keepwarm.runtime.unseen import warn_unseen

_ROUTING = ("proxy", "proxy_auth", "proxy_headers", "ssl", "server_hostname")  # aiohttp's options


def _is_for_us(method: str, url: str, headers: Mapping[str, Any]) -> bool:
    """Whether it goes to a known provider, and has not come through a hooked SDK already."""
    under = ambient.current
    if under is None or is_being_sent():
        return False
    try:
        dialect = dialect_for(urlsplit(url).path.rstrip("/")) if method == "POST" else None
        if dialect is None and not is_watched(method, url):
            return False
        engine = under.runtime.engine
        endpoint = engine.services.catalog.endpoint(url, dialect.name if dialect else "openai-chat")
        is_declared = endpoint.name == endpoint.entry
        if is_declared or not endpoint.guessed or relayed(url, lowered(headers), engine.settings):
            return True
    except ValueError:  # no valid URL, as the library will say
        return False
    if dialect is not None:
        warn_unseen(
            f"plain HTTP calls to {endpoint.name}, which is no provider that it knows",
            "If those are model calls, give its base_url under [providers.NAME] in the settings.",
        )
    return False


def _warn_of_streamed_bodies() -> None:
    warn_unseen("plain HTTP calls whose request is streamed", "Give the body as bytes or JSON.")


def cover_httpx(module: ModuleType) -> None:
    """Takes httpx or httpx2."""
    for kind in need(module, "Client"), need(module, "AsyncClient"):
        around(kind, private.HTTPX_SEND_ONE)(_through_a_delegate)


def _through_a_delegate(send: Any, client: Any, request: Any) -> Any:
    if not _is_for_us(request.method, str(request.url), request.headers):
        return send(client, request)
    if "transfer-encoding" in request.headers:
        _warn_of_streamed_bodies()
    delegate = HttpxDelegate(client, EVERYWHERE)
    vars(delegate)["pass_on"] = partial(send, client)
    return delegate.send(delegate.edited(request))


def cover_aiohttp(module: ModuleType) -> None:
    @around(need(module, "ClientSession"), private.AIOHTTP_REQUEST)
    async def request(send: Any, session: Any, *args: Any, **options: Any) -> Any:
        is_our_proxys = options.get("trace_request_ctx") is FROM_PROXY
        if ambient.current and not is_our_proxys and hasattr(session, private.AIOHTTP_MIDDLEWARES):
            theirs = options.get("middlewares")
            theirs = getattr(session, private.AIOHTTP_MIDDLEWARES) if theirs is None else theirs
            options["middlewares"] = (*(theirs or ()), partial(_middleware, dict(options)))
        return await send(session, *args, **options)


async def _middleware(options: dict[str, Any], request: Any, send: Any) -> Any:
    from aiohttp import BytesPayload

    url, body = str(request.url), request.body
    if not _is_for_us(request.method, url, request.headers):
        return await send(request)
    if body and (not isinstance(body, BytesPayload) or request.compress or request.chunked):
        _warn_of_streamed_bodies()
        return await send(request)
    message = Message(url, lowered(request.headers), body and await body.as_bytes())
    return await exchange(
        EVERYWHERE.begin(message, is_async=True), _AiohttpWire(request, message, send, options)
    )


class _AiohttpWire(AiohttpWire):
    def __init__(self, request: Any, sent: Message, send: Any, options: dict[str, Any]) -> None:
        route = {name: options[name] for name in _ROUTING if name in options}
        super().__init__(request.session, "POST", route, None)
        self._request, self._sent, self._send = request, sent, send
        decompresses = options.get("auto_decompress")
        self._decoded = request.session.auto_decompress if decompresses is None else decompresses

    async def send(self, attempt: Attempt) -> Any:
        request, message = self._request, attempt.message
        message.rewrite_headers(request.headers, self._sent)
        if message.body != self._sent.body:
            await request.update_body(message.body)
        self._sent = message
        attempt.leave(request.headers)
        response = await self._send(request)
        pings = AiohttpWire(self._session, "POST", self._options, None)  # which holds no body
        attempt.ping_through(pings.sender, request.headers)
        attempt.start(response.status, response.headers, decoded=self._decoded)
        return response


class _Wire(ABC):
    """For a library whose requests have a `url`, `headers` and a `body`, and which decodes replies.

    `pool` has the connections, and `send` takes a request and returns a response not yet read.
    """

    def __init__(self, pool: object, send: Callable[[Any], Any], request: Any) -> None:
        self._pool, self._send, self._is_async = pool, send, iscoroutinefunction(send)
        self._blank = copy(request)  # a planned ping keeps this wire, and must not keep the body
        self._blank.body = None if request.body is None else b""
        self._spelling = {name.lower(): name for name in dict(request.headers)}

    async def carry(self, request: Any) -> Any:
        body = request.body.encode() if isinstance(request.body, str) else request.body or b""
        message = Message(request.url, lowered(dict(request.headers)), body)
        return await exchange(EVERYWHERE.begin(message, is_async=self._is_async), self)

    async def send(self, attempt: Attempt) -> Any:
        request, (url, headers, body) = copy(self._blank), attempt.message
        if body:  # a ping has no length yet, and requests would then send it in chunks
            headers = {**headers, "content-length": str(len(body))}
        spelled = {self._spelling.get(name, name): value for name, value in headers.items()}
        attempt.leave(spelled)
        request.url, request.body = url, body or request.body
        request.headers = type(self._blank.headers)(spelled.items())
        response = await settled(self._send(request))
        attempt.ping_through(self._sender, headers)
        attempt.start(self.status_of(response), dict(response.headers), decoded=True)
        return response

    def _sender(self) -> Sender:
        return Sender(self._pool, self._ping, is_async=self._is_async)

    async def _ping(self, attempt: Attempt) -> None:
        attempt.feed(await settled(self.body_of(await self.send(attempt))))

    async def discard(self, response: Any) -> None:
        await settled(self.body_of(response))  # which frees its connection

    @abstractmethod
    def status_of(self, response: Any) -> Any: ...

    @abstractmethod
    def body_of(self, response: Any) -> Any: ...

    @abstractmethod
    def watch(self, response: Any, attempt: Attempt) -> Any: ...


def cover_requests(module: ModuleType) -> None:
    @around(need(module, "HTTPAdapter"), "send")
    def send_one(send: Any, adapter: Any, request: Any, *args: Any, **options: Any) -> Any:
        def pass_on(each: Any) -> Any:
            return send(adapter, each, *args, **options)

        if _is_for_us(request.method, request.url, request.headers):
            if isinstance(request.body, bytes | str | None):
                return run_now(_RequestsWire(adapter, pass_on, request).carry(request))
            _warn_of_streamed_bodies()
        return pass_on(request)


class _RequestsWire(_Wire):
    def status_of(self, response: Any) -> Any:
        return response.status_code

    def body_of(self, response: Any) -> Any:
        return response.content

    def watch(self, response: Any, attempt: Attempt) -> Any:
        if response.headers.pop("content-encoding", None) or attempt.filters_reply:
            response.headers.pop("content-length", None)
        response.raw = _Raw(response.raw, attempt)
        return response


class _Raw(io.RawIOBase):
    """In place of a urllib3 response. Its bytes are always decoded."""

    def __init__(self, real: Any, attempt: Attempt) -> None:
        self._real, self._attempt, self._rest = real, attempt, b""
        self._chunks: Iterator[bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def stream(self, amt: int | None = 2**16, decode_content: object = None) -> Iterator[bytes]:
        if self._chunks is None:
            self._chunks = iter(Tee(self._real.stream(amt, decode_content=True), self._attempt))
        while chunk := self._rest or next(self._chunks, b""):
            self._rest = b""
            yield chunk

    def read(self, amt: int | None = None, decode_content: object = None) -> bytes:
        if amt is None or amt < 0:
            return b"".join(self.stream())
        chunk = next(self.stream(), b"")
        self._rest = chunk[amt:]
        return chunk[:amt]

    def readinto(self, buffer: Any) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._attempt.finish()
        self._real.close()


def cover_lm15(module: ModuleType) -> None:
    """DSPy's default engine. It speaks HTTP itself, and only to models, so any address counts."""
    for kind, name in private.LM15_SENDS.items():
        around(need(module, kind), name)(_through_a_wire)


def _through_a_wire(send: Any, transport: Any, request: Any) -> Any:
    is_call = request.method == "POST" or is_watched(request.method, request.url)
    if ambient.current is None or not is_call:
        return send(transport, request)
    steps = _Lm15Wire(transport, partial(send, transport), request).carry(request)
    return steps if iscoroutinefunction(send) else run_now(steps)


class _Lm15Wire(_Wire):
    def status_of(self, response: Any) -> Any:
        return response.status

    def body_of(self, response: Any) -> Any:
        return response.read()

    def watch(self, response: Any, attempt: Attempt) -> Any:
        chunks, release = (getattr(response, name) for name in private.LM15_BODY)

        def finish_and_release(*args: Any) -> Any:
            attempt.finish()
            return release(*args)

        vars(response).update(
            zip(private.LM15_BODY, (Tee(chunks, attempt), finish_and_release), strict=True)
        )
        return response


def warn_of_urllib(module: ModuleType) -> None:
    @around(need(module, "OpenerDirector"), "open")
    def warn_and_open(send: Any, opener: Any, fullurl: Any, *args: Any, **kwargs: Any) -> Any:
        response = send(opener, fullurl, *args, **kwargs)
        is_request = isinstance(fullurl, module.Request)
        if is_request and _is_for_us(fullurl.get_method(), fullurl.full_url, fullurl.headers):
            warn_unseen("calls through urllib", "Send them with requests, httpx or aiohttp.")
        return response
