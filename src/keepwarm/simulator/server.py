"""The simulator over loopback HTTP."""

import asyncio
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Protocol

import msgspec
from aiohttp import web

from keepwarm.simulator.billing import Total
from keepwarm.simulator.wire.answer import Reply

LARGEST_BODY = 256 * 2**20


class Provider(Protocol):
    latency: float

    def respond(self, url: str, headers: Mapping[str, str], body: bytes) -> Reply: ...

    def total(self) -> Total: ...


def _application(simulator: Provider, chunk_delay: float) -> web.Application:
    async def bill(_: web.Request) -> web.Response:
        total = await asyncio.to_thread(simulator.total)
        derived = ("cache_write", "total_input", "hit_rate", "share")
        fields = msgspec.to_builtins(total) | {name: getattr(total, name) for name in derived}
        return web.json_response(fields | {"simulated": True})

    async def call(request: web.Request) -> web.StreamResponse:
        reply = simulator.respond(request.raw_path, request.headers, await request.read())
        if simulator.latency and reply.bill:
            await asyncio.sleep(simulator.latency)
        if len(reply.chunks) == 1:
            return web.Response(status=reply.status, headers=reply.headers, body=reply.body)
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        with suppress(ConnectionError):  # a client may leave in mid-stream
            await response.prepare(request)
            for chunk in reply.chunks:
                await response.write(chunk)
                if chunk_delay:
                    await asyncio.sleep(chunk_delay)
        return response

    async def label(_: web.Request, response: web.StreamResponse) -> None:
        response.headers["x-keepwarm-simulated"] = "1"

    application = web.Application(client_max_size=LARGEST_BODY)
    batches = web.get("/{path:.*/messages/batches/.+}", call)
    application.add_routes([web.get("/bill", bill), batches, web.post("/{path:.*}", call)])
    application.on_response_prepare.append(label)
    return application


@contextmanager
def serving(simulator: Provider, port: int, chunk_delay: float) -> Iterator[str]:
    application = _application(simulator, chunk_delay)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)

    async def start() -> None:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="keepwarm-simulator", daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
