"""Takes one request through the engine to its provider, and streams the reply back."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from aiohttp import ClientResponse, HttpVersion11, web

from keepwarm.background import IDLE_AFTER
from keepwarm.engine.call import Call
from keepwarm.engine.faults import never_left
from keepwarm.engine.hinting import Hints, for_upstream
from keepwarm.engine.sending import Head, Wait, sending
from keepwarm.errors import BudgetExceeded
from keepwarm.proxy import bodies
from keepwarm.proxy.piping import deliver, relinking, request_headers
from keepwarm.proxy.refusing import Refused
from keepwarm.proxy.room import Claim, Room, Upload
from keepwarm.proxy.routes import Route
from keepwarm.proxy.upstream import Upstream
from keepwarm.runtime import Runtime
from keepwarm.runtime.errands import Alarm, Errands, finish_errands
from keepwarm.runtime.outer import note_reply, receipt, relayed
from keepwarm.runtime.pinger import keep_time_for

T = TypeVar("T")

log = logging.getLogger("keepwarm.proxy")

_ROOM = 4  # for the large bodies that are open at once, as a multiple of the limit on one
_LARGEST_BATCH = 256 * bodies.MB  # Anthropic refuses a larger one
_PING_SECONDS = 120
_LEARN_AFTER = 0.005  # seconds for the first burst of a reply to reach its client


class Worker:
    """Runs the engine's steps: on the loop when they are quick, else in order on one thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "keepwarm-engine")
        self._queued: set[Future[Any]] = set()

    async def run(self, step: Callable[[], T], slow: bool = False) -> T:
        if slow or self.is_needed():
            return await asyncio.wrap_future(self._submit(step))
        return step()

    def run_soon(self, step: Callable[[], object]) -> None:
        """For a step that must happen even when its task has been cancelled."""
        if self.is_needed():
            self._submit(step)
        else:
            step()

    def close(self) -> None:
        self._thread.shutdown()

    def is_needed(self) -> bool:
        # A step on the thread holds the engine's lock, and the loop must not wait for that.
        return bool(self._queued)

    def _submit(self, step: Callable[[], T]) -> Future[T]:
        future = self._thread.submit(step)
        self._queued.add(future)
        future.add_done_callback(self._queued.discard)
        return future


class Relay:
    def __init__(self, runtime: Runtime, upstream: Upstream, hints: Hints) -> None:
        self._hints = hints
        settings = runtime.settings
        self._engine = runtime.engine
        self._stores = runtime.stores
        self._upstream = upstream
        self._limit = settings.proxy.max_body_mb * bodies.MB
        self._batch_limit = max(self._limit, _LARGEST_BATCH)
        self._room = Room(_ROOM * self._limit)
        self._worker = Worker()
        self._engine.services.budgeting.spending.is_proxy = True
        self._loop = asyncio.get_running_loop()
        self._cold_at = 0.0  # the first call after a lull reads what other processes have learned
        self._pings: set[asyncio.Task[None]] = set()
        self._unlearned: dict[Call, asyncio.TimerHandle] = {}
        self._closed = False
        keep_time_for(runtime)

    async def pass_through(
        self, request: web.BaseRequest, route: Route, url: str
    ) -> web.StreamResponse:
        """Anything but a model call: streamed both ways, and not recorded."""
        headers = for_upstream(request_headers(request.headers))
        _invite_body(request)
        body = request.content.iter_any() if request.body_exists else None
        async with await self._upstream.send(route, request.method, url, headers, body) as reply:
            return await deliver(request, reply)

    async def watch(
        self, request: web.BaseRequest, route: Route, url: str, stand_in: bytes = b""
    ) -> web.StreamResponse:
        """A request with no prompt to read. It is streamed both ways, and its reply is metered."""
        prepare = partial(self._prepare, route, url, request_headers(request.headers), stand_in)
        call, errands = await self._worker.run(prepare, True), Errands()
        errands.take(call)
        call.unsent = True
        _invite_body(request)
        body = request.content.iter_any() if request.body_exists else None
        try:
            await _admit(call, errands)
            async with await self._send(route, call, call.headers, body, request.method) as reply:
                call.start(reply.status, reply.headers)
                done = self._receipt(route, reply)
                meter = partial(self._meter, call, errands)
                if relink := relinking(request, reply, meter):
                    return await deliver(request, reply, relink, decoded=True, headers=done)
                return await deliver(request, reply, meter, headers=done)
        finally:
            self._worker.run_soon(call.finish)

    async def _meter(self, call: Call, errands: Errands, chunk: bytes, is_last: bool) -> bytes:
        """The call's row is safe, and its cost counted, before its reply's end is passed on."""
        passed = call.pass_on(chunk, is_last)
        if is_last or call.ended:
            await self._worker.run(call.finish)
        await errands.done()  # also after each piece of a batch's results, so that none pile up
        return passed

    async def model_call(
        self, request: web.BaseRequest, route: Route, url: str
    ) -> web.StreamResponse:
        bodies.check_size(request.content_length or 0, self._limit)
        _invite_body(request)
        claim = Claim(
            self._room, must_be_read=bodies.must_be_read(self._engine.settings, request.headers)
        )
        try:
            return await self._relay(request, route, url, claim)
        finally:
            claim.close()

    async def create_batch(
        self, request: web.BaseRequest, route: Route, url: str
    ) -> web.StreamResponse:
        """The limit on a model call is no reason to refuse it. With no room, it goes unmarked."""
        if (request.content_length or 0) > min(self._batch_limit, _ROOM * self._limit):
            return await self.watch(request, route, url, bodies.STAND_IN)
        _invite_body(request)
        with closing(Claim(self._room, must_be_read=False)) as claim:
            return await self._relay(request, route, url, claim, is_batch=True)

    async def _relay(
        self, request: web.BaseRequest, route: Route, url: str, claim: Claim, is_batch: bool = False
    ) -> web.StreamResponse:
        limit = self._batch_limit if is_batch else self._limit
        body = original = await bodies.read(request, limit, claim)
        headers = request_headers(request.headers)
        headers.pop("content-length", None)
        if coding := headers.pop("content-encoding", None):
            body = await bodies.decompressed(original, coding, limit, claim)
        if large := len(body) > bodies.LARGE:
            claim.keep(max(len(body), len(original)))
            body = body if is_batch else await asyncio.to_thread(bodies.for_the_engine, body)

        async def send(call: Call) -> ClientResponse:
            headers = call.headers
            data: bytes | Upload = call.body
            if data is body:  # else it was edited, and goes uncompressed
                data = claim.unread or original
                headers = headers | {"content-encoding": coding} if coding else headers
            return await self._send(route, call, headers, data)

        for earlier in list(self._unlearned):  # so that no plan lacks what is already known
            self._learn_from(earlier)
        run, now = self._worker.run, time.monotonic()
        cold, self._cold_at = now > self._cold_at, now + IDLE_AFTER
        prepare = partial(self._prepare, route, url, headers, body, is_batch=is_batch)
        # A batch takes seconds and seldom needs the lock, so other calls must not queue behind it.
        call = await (asyncio.to_thread(prepare) if is_batch else run(prepare, large or cold))
        del prepare  # which holds the body
        errands, alarm = Errands(), Alarm(self._loop)
        errands.take(call)
        call.unsent = True
        call.postpone()
        steps = sending(call, alarm.ring)
        reply: ClientResponse | None = None
        answer: bool | Head | None = None
        try:
            await _admit(call, errands)
            while step := await run(partial(steps.send, answer), large and answer is True):
                if isinstance(step, Wait):
                    answer = await alarm.wait(step.seconds)
                    continue
                if reply is not None:
                    reply.release()
                reply = await send(call := step.call)
                answer = Head(reply.status, reply.headers)
            assert reply is not None
            body = original = b""  # a stream can stay open for minutes
            self._unlearned[call] = self._loop.call_later(_LEARN_AFTER, self._learn_from, call)
            done = self._receipt(route, reply)
            meter = partial(self._meter, call, errands)
            return await deliver(request, reply, meter, decoded=call.filters_reply, headers=done)
        finally:
            if reply is not None:
                reply.release()  # which closes the connection, if the reply has not ended
            if timer := self._unlearned.pop(call, None):
                timer.cancel()
            self._worker.run_soon(partial(_end, call))

    def _learn_from(self, call: Call) -> None:
        self._unlearned.pop(call).cancel()
        self._worker.run_soon(call.catch_up)

    def _receipt(self, route: Route, reply: ClientResponse) -> dict[str, str]:
        """The upstream may be another keepwarm proxy."""
        note_reply(route.base, reply.status, reply.headers)
        return receipt(self._stores, reply.headers)

    async def close(self) -> None:
        self._closed = True
        if self._pings:
            await asyncio.wait(self._pings, timeout=2)
        for ping in self._pings:
            ping.cancel()
        await asyncio.gather(*self._pings, return_exceptions=True)
        await self._upstream.close()
        await asyncio.to_thread(self._worker.close)
        await asyncio.to_thread(finish_errands)

    def _prepare(
        self, route: Route, url: str, headers: dict[str, str], body: bytes, is_batch: bool = False
    ) -> Call:
        sender, engine = partial(self._hand_over, route), self._engine
        behind = relayed(route.base + url.removeprefix(route.known_as), {}, engine.settings)
        behind = behind and behind._replace(side="relayed by a proxy")
        call = engine.prepare(
            url, headers, body, hints=self._hints, sender=sender, relayed=behind, admit=False
        )
        if not is_batch and (call.planned is None or call.planned.prompt is None):
            bodies.check_nesting(body)
        return call

    async def _send(
        self,
        route: Route,
        call: Call,
        headers: dict[str, str],
        body: bytes | Upload | AsyncIterable[bytes] | None,
        method: str = "POST",
    ) -> ClientResponse:
        call.unsent = False
        try:
            return await self._upstream.send(route, method, call.url, headers, body)
        except Refused as error:
            call.unsent = error.code != "upstream_failed" or never_left(error)
            raise
        except asyncio.CancelledError as error:  # its client has hung up
            call.unsent = never_left(error)
            raise

    def _hand_over(self, route: Route, ping: Call) -> None:
        """Called on a thread of the pinger's."""
        try:
            self._loop.call_soon_threadsafe(self._begin_ping, route, ping)
        except RuntimeError:  # the loop has closed
            ping.withdraw()

    def _begin_ping(self, route: Route, ping: Call) -> None:
        ping.run_errand = Errands().start
        if self._closed or ping.is_late:
            ping.withdraw()
        else:
            task = self._loop.create_task(self._ping(route, ping))
            self._pings.add(task)
            task.add_done_callback(self._pings.discard)

    async def _ping(self, route: Route, ping: Call) -> None:
        try:
            async with (
                asyncio.timeout(_PING_SECONDS),
                await self._send(route, ping, ping.headers, ping.body) as reply,
            ):
                await self._worker.run(partial(ping.start, reply.status, reply.headers))
                async for chunk in reply.content.iter_any():
                    ping.feed(chunk)
        except Exception as error:
            why = error.message if isinstance(error, Refused) else type(error).__name__
            log.warning("A ping failed: %s", why)
        finally:
            self._worker.run_soon(ping.finish)


def _end(call: Call) -> None:
    call.current.finish()
    call.current.catch_up()


async def _admit(call: Call, errands: Errands) -> None:
    if call.budget_hold is not None:
        errands.start(call.admit)
        try:
            await errands.done()
        except BudgetExceeded as error:
            # Not 429, which SDKs would retry.
            raise Refused(402, "budget_exceeded", str(error)) from None


def _invite_body(request: web.BaseRequest) -> None:
    expects = request.headers.get("expect", "").lower() == "100-continue"
    if expects and request.version == HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
