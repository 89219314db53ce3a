import asyncio
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from keepwarm import Settings
from keepwarm.proxy import Proxy
from tests.support import messages


class Rig:
    """A scripted upstream, a proxy in front of it, and a client that changes nothing."""

    def __init__(self, stack):
        self._stack = stack
        self.seen, self.records = [], []
        self.reads_body = True

    async def answer(self, request):
        return web.Response(body=messages.whole(2000, "Hello.", 5), content_type="application/json")

    async def _handle(self, request):
        body = await request.content.read() if self.reads_body else None
        seen = {"method": request.method, "target": request.raw_path, "headers": request.headers}
        self.seen.append(SimpleNamespace(body=body, **seen))
        return await self.answer(request)

    async def listen(self, ssl=None):
        server = web.Server(self._handle, auto_decompress=False, handler_cancellation=True)
        listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0, ssl=ssl)
        self._stack.push_async_callback(server.shutdown, 0.01)
        self._stack.callback(listener.close)
        return f"http{'s' if ssl else ''}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"

    async def start(self, clock=time.time, **settings):
        providers = {
            "anthropic": {"base_url": self.upstream},
            "openai": {"base_url": f"{self.upstream}/v1"},
        }
        settings = Settings(**{"providers": providers, "ledger": "off", **settings})
        self.proxy = Proxy(settings, clock=clock)
        self.proxy.runtime.engine.subscribe(
            lambda event: event.type == "token_usage" and self.records.append(event.record)
        )
        await self.proxy.start()
        self._stack.push_async_callback(self.proxy.stop, 0)
        self.url = self.proxy.url

    def send(self, path="/anthropic/v1/messages", method="POST", **options):
        url = URL(self.url + path, encoded=True)
        return self.client.request(method, url, allow_redirects=False, **options)

    async def fetch(self, *args, **options):
        async with self.send(*args, **options) as reply:
            reply.data = await reply.read()
            return reply

    async def raw(self, data):
        """The reply to bytes that no HTTP client would send."""
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(self.url).port)
        self._stack.callback(writer.close)
        writer.write(data)
        return await asyncio.wait_for(reader.read(2**16), 5)

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition():
                await asyncio.sleep(0.005)

    async def recorded(self, count=1):
        await self.until(lambda: len(self.records) >= count)
        assert len(self.records) == count
        return self.records[-1]


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        rig.upstream = await rig.listen()
        session = aiohttp.ClientSession(
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        rig.client = await stack.enter_async_context(session)
        yield rig
