"""The proxy benchmark's instant upstream, and the bare relay that sets its floor.

Started as `python -m benchmarks.proxy_servers PORT [UPSTREAM_URL]`; with a URL it is the relay.
"""

import json
import re
import sys

import aiohttp
import uvloop
from aiohttp import web

from keepwarm.bounded import Bounded
from tests.support import messages

LAST_WORDS = "That is all."
WORDS = [*["A few more words. "] * 19, LAST_WORDS]
DELTAS, TEXT = list(map(messages.delta, WORDS)), "".join(WORDS)
PATHS = {"Chat": "/v1/chat/completions", "Messages": "/v1/messages"}
CHAT = {"id": "chatcmpl-1", "created": 1, "model": "gpt-5"}
TASK = re.compile(rb"Fix bug [0-9a-f]+")  # the first message, which names a conversation
STREAM = re.compile(rb'"stream": ?true')
MINIMUM = 1024  # tokens, below which nothing is cached
ENDS = 20_000  # longer than the tools and system prompt together
HOP_BY_HOP = ("host", "connection", "content-length", "transfer-encoding")


class Cache:
    """Just enough of a provider's cache for usage that keepwarm can believe.

    Only a body's ends are searched, so that the upstream's work is the same whoever calls.
    """

    def __init__(self):
        self._written = Bounded(10_000)  # tokens, by key and conversation

    def bill(self, key, body, is_automatic):
        """The tokens that are uncached, read and written."""
        total, task = len(body) // 4, TASK.search(body, 0, ENDS)
        if total < MINIMUM:
            return total, 0, 0
        if task is None:  # it is no conversation that can be followed, so all goes well
            return 0, total - MINIMUM, MINIMUM
        conversation = key, task[0]
        read = min(total, self._written.get(conversation, task.start() // 4))
        if not (is_automatic or b'"cache_control"' in body[body.rfind(b'"role"', -ENDS) :]):
            return total - read, read, 0
        self._written.put(conversation, total)
        return 0, read, total - read


def messages_reply(uncached, read, written, stream):
    usage = {"input_tokens": uncached, "cache_read_input_tokens": read}
    usage["cache_creation_input_tokens"] = written
    if stream:
        return messages.streamed(0, DELTAS, 100, usage)
    return messages.whole(0, TEXT, 100, usage)


def chat_event(choices, **fields):
    event = {**CHAT, "object": "chat.completion.chunk", "choices": choices, **fields}
    return f"data: {json.dumps(event)}\n\n".encode()


CHAT_DELTAS = [
    *(chat_event([{"index": 0, "delta": {"content": words}}]) for words in WORDS),
    chat_event([{"index": 0, "delta": {}, "finish_reason": "stop"}]),
]


def chat_reply(uncached, read, written, stream):
    total = uncached + read + written
    usage = {"prompt_tokens": total, "completion_tokens": 100, "total_tokens": total + 100}
    usage["prompt_tokens_details"] = {"cached_tokens": read - read % 128}
    if stream:
        return [*CHAT_DELTAS, chat_event([], usage=usage), b"data: [DONE]\n\n"]
    message = {"role": "assistant", "content": TEXT}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    reply = {**CHAT, "object": "chat.completion", "choices": choices, "usage": usage}
    return json.dumps(reply).encode()


def upstream(app):
    cache = Cache()

    async def answer(request):
        body, is_chat = await request.read(), request.path == PATHS["Chat"]
        key = request.headers.get("x-api-key") or request.headers["authorization"]
        stream = bool(STREAM.search(body[:ENDS] + body[-ENDS:]))
        reply = (chat_reply if is_chat else messages_reply)(*cache.bill(key, body, is_chat), stream)
        if not stream:
            return web.Response(body=reply, content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in reply:
            await response.write(event)
        return response

    app.add_routes(web.post(path, answer) for path in PATHS.values())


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
    app.add_routes(web.post(path, forward) for path in PATHS.values())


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
