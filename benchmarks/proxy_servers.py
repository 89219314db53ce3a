"""The proxy benchmark's instant upstream, and the bare relay that sets its floor.

Started as `python -m benchmarks.proxy_servers PORT [UPSTREAM_URL]`; with a URL it is the relay.
"""

import sys
from collections import Counter

import aiohttp
import uvloop
from aiohttp import web

from tests.support import messages

LAST_WORDS = "That is all."
DELTAS = [*[messages.delta("A few more words. ")] * 19, messages.delta(LAST_WORDS)]
TEXT = "A few more words. " * 19 + LAST_WORDS
ENDS = 20_000  # longer than the tools and system prompt together
HOP_BY_HOP = ("host", "connection", "content-length", "transfer-encoding")


def upstream(app):
    marked = Counter()

    async def answer(request):
        body = await request.read()
        # Only the ends are searched, so that the upstream's work is the same whoever calls.
        ends = body[:ENDS] + body[-ENDS:]
        marked[request.headers["x-api-key"]] += b'"cache_control"' in ends
        if b'"stream":true' not in ends and b'"stream": true' not in ends:
            reply = messages.whole(len(body) // 4, TEXT, 100)
            return web.Response(body=reply, content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in messages.streamed(len(body) // 4, DELTAS, 100):
            await response.write(event)
        return response

    async def count_marked(request):
        return web.json_response(marked)

    app.add_routes([web.post("/v1/messages", answer), web.get("/marked", count_marked)])


def relay(app, target):
    session = None

    def end_to_end(headers):
        return {name: value for name, value in headers.items() if name.lower() not in HOP_BY_HOP}

    async def connected(app):
        nonlocal session
        async with aiohttp.ClientSession(auto_decompress=False) as session:
            yield

    async def forward(request):
        body, headers = await request.read(), end_to_end(request.headers)
        async with session.post(target + request.path, data=body, headers=headers) as reply:
            head = {"status": reply.status, "headers": end_to_end(reply.headers)}
            if reply.content_length is not None:
                return web.Response(body=await reply.read(), **head)
            response = web.StreamResponse(**head)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    app.cleanup_ctx.append(connected)
    app.add_routes([web.post("/v1/messages", forward)])


def main(port, target=None):
    app = web.Application(client_max_size=2**27)
    if target:
        relay(app, target)
    else:
        upstream(app)
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, loop=loop)


if __name__ == "__main__":
    main(*sys.argv[1:])
