"""The proxy's HTTP server: access checks, routing, and a shutdown that lets open calls finish."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web

from keepwarm.access import Access, listen
from keepwarm.engine.hinting import Hints
from keepwarm.formats import dialect_for, is_watched
from keepwarm.formats.batches import creates_batch
from keepwarm.proxy.key_check import check_credentials, split_check
from keepwarm.proxy.monitor import Monitor
from keepwarm.proxy.refusing import Refused
from keepwarm.proxy.relay import Relay
from keepwarm.proxy.routes import Routes
from keepwarm.proxy.upstream import HEADER_LIMIT, MOST_HEADERS, Upstream
from keepwarm.runtime import Runtime
from keepwarm.runtime.config import settings_in_force
from keepwarm.runtime.outer import announce, receipt
from keepwarm.settings import Settings

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BACKLOG = 2048
# aiohttp's messages quote the malformed line, and that can be the one with the key.
_UNHEARD = logging.Logger("keepwarm.proxy.http", logging.CRITICAL + 1)


class Proxy:
    """Serves `/PROVIDER/...` on the running event loop, from `start` until `stop`."""

    url: str  # set by `start`

    def __init__(
        self,
        settings: Settings,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        clock: Callable[[], float] = time.time,
        label: str | None = None,
    ) -> None:
        """`label` is for the calls that bring none."""
        self._hints = Hints(label=label)
        settings = settings_in_force(settings)
        self._own = own = settings.proxy
        self._host, self._port = host.strip("[]"), port
        self._access = Access(
            self._host, token=own.token, hosts=own.allowed_hosts, origins=own.allowed_origins
        )
        self._routes = Routes(settings)
        self.runtime = Runtime(self._routes.settings, clock)
        self._open: set[asyncio.Task[Any]] = set()
        self._listener: asyncio.Server | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._deadline = float("inf")

    async def start(self) -> None:
        bound, self.url = listen(self._host, self._port)
        self._server = web.Server(
            self._answer,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_UNHEARD,
            max_line_size=HEADER_LIMIT,
            max_field_size=HEADER_LIMIT,
            max_headers=MOST_HEADERS,
        )
        self._relay, self._monitor = Relay(self.runtime, Upstream(), self._hints), Monitor()
        self.runtime.engine.subscribe(self._monitor.hear)
        self._signs = announce(bound.getsockname()[1], self.runtime.stores)
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._server, sock=bound, backlog=_BACKLOG)

    async def stop(self, drain_seconds: float | None = None) -> None:
        """Let open calls finish, then flush the ledger. A second use can shorten the wait."""
        patience = self._own.drain_seconds if drain_seconds is None else drain_seconds
        self._deadline = min(self._deadline, time.monotonic() + patience)
        self._stopping = self._stopping or asyncio.create_task(self._wind_down())
        await asyncio.shield(self._stopping)

    async def _wind_down(self) -> None:
        if self._listener is not None:
            self._listener.close()
            await self._wait_while(lambda: self._open)
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)
            for connection in self._server.connections:
                connection.force_close()
            # A slow reader may still have the end of its reply in our buffer.
            await self._wait_while(lambda: self._server.connections)
            await self._server.shutdown(1)
            await self._relay.close()
            self._signs.close()
        await asyncio.to_thread(self.runtime.close)
        if self._listener is not None:
            await asyncio.to_thread(self._monitor.close)

    async def _wait_while(self, busy: Callable[[], object]) -> None:
        while busy() and time.monotonic() < self._deadline:
            await asyncio.sleep(0.01)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        assert task is not None
        shape, target = split_check(request.raw_path)
        path = target.partition("?")[0]
        route, rest = self._routes.split(target)
        dialect = None
        self._open.add(task)
        try:
            if self._stopping is not None:
                raise Refused(503, "stopping", "The proxy is stopping.")
            if path == "/healthz":  # open to all, as a probe has neither our name nor the token
                return web.Response(text="ok\n")
            if denial := self._access.denial(request.headers):
                raise Refused(denial.status, "access_denied", denial.reason)
            if path == "/metrics":
                text = await asyncio.to_thread(self._monitor.exposition, len(self._open) - 1)
                return web.Response(body=text, headers={"content-type": _METRICS_TYPE})
            if route is None:
                raise self._routes.unknown()
            if "websocket" in request.headers.get("upgrade", "").lower():
                raise Refused(426, "no_websocket", "WebSockets are not relayed. Use HTTP.")
            if shape is not None:
                check_credentials(shape, request, rest.partition("?")[0], route.origin)
            url = route.url_for(rest)
            # The base URL can hold a part of the path that tells the dialect.
            dialect = dialect_for(url.partition("?")[0].rstrip("/"))
            if dialect is not None and request.method == "POST":
                return await self._relay.model_call(request, route, url)
            if creates_batch(request.method, url.partition("?")[0]):
                return await self._relay.create_batch(request, route, url)
            if is_watched(request.method, url):
                return await self._relay.watch(request, route, url)
            return await self._relay.pass_through(request, route, url)
        except Exception as error:
            refused = _as_refusal(error)
            self._monitor.refused(refused.status, refused.code, refused.message)
            if request.writer.output_size:  # too late for another status
                request.protocol.force_close()
            dialect = dialect or dialect_for(path.rstrip("/"))
            usual = route.dialect if route else "openai-chat"
            response = refused.response(dialect.name if dialect else usual)
            response.headers.update(receipt(self.runtime.stores))
            if self._stopping is not None:
                response.force_close()
            return response
        finally:
            self._open.discard(task)


def _as_refusal(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return Refused(error.status, error.code, error.message)  # less its frames and their bodies
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        return Refused(400, "bad_body", "The request body is cut short or badly framed.")
    return Refused(500, "internal", f"The proxy failed ({type(error).__name__}).")
