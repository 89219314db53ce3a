"""Hooks the bedrock-runtime client of boto3 or aiobotocore, through botocore's events.

`wrap` returns a copy that shares the original client's event handlers, and a context variable tells
the handlers which copy is calling. They leave the original's own calls alone, unless `instrument`
is on.
"""

from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from inspect import iscoroutinefunction
from io import BytesIO
from queue import Queue
from threading import Thread
from typing import Any, NamedTuple

from keepwarm.clients import ambient, finishing, over_aiohttp, over_httpx, private
from keepwarm.clients.attempt import (
    EVERYWHERE,
    Attempt,
    Hook,
    Message,
    drop_hints,
    lowered,
    run_now,
    settled,
)
from keepwarm.clients.pinging import Sender
from keepwarm.clients.private import StandIn
from keepwarm.forks import ForkLock
from keepwarm.runtime.unseen import warn_unseen

# The name of our entry in a copy of a client, in the original's `meta` and in a request's context.
_KEY = "keepwarm"
_RESEND = "keepwarm_resend"
_PING = "keepwarm_ping"
_HOLD_THE_BODY = (_KEY, "input_params")

# Signs that the model has finished and at most the usage is still to come: Converse's messageStop
# header, and the metrics in InvokeModel's last chunk, at each of base64's three alignments.
_ENDINGS = (
    b":event-type\x07\x00\x0bmessageStop",
    *(b64encode(b"amazon-bedrock-invocationMetrics"[skip : skip + 30]) for skip in range(3)),
)
_LONGEST_ENDING = max(map(len, _ENDINGS))


class _Copy(NamedTuple):
    source: Any  # the original client
    hook: Hook


_calling: ContextVar[_Copy | None] = ContextVar("keepwarm_calling", default=None)
_registering = ForkLock()


def hook_of(client: Any) -> Hook | None:
    copy: _Copy | None = vars(client).get(_KEY)
    return copy.hook if copy else None


def sees_calls(client: Any) -> bool:
    return True


def attach(client: Any, hook: Hook) -> Any:
    private.need(client, private.MAKE_API_CALL)
    source = vars(client)[_KEY].source if _KEY in vars(client) else client
    listen_to(source)
    copy, twin = _Copy(source, hook), object.__new__(type(source))
    vars(twin).update(vars(source), **{_KEY: copy})
    # Every operation ends in the first. The others are there if a tracer has patched them.
    patched = vars(source).keys() & source.meta.method_to_api_mapping.keys()
    for method in (private.MAKE_API_CALL, *patched):
        setattr(twin, method, _on_behalf_of(copy, method))
    return twin


def listen_to(client: Any) -> None:
    if not hasattr(client.meta, _KEY):
        with _registering:
            if not hasattr(client.meta, _KEY):
                setattr(client.meta, _KEY, _register_handlers(client))


def _on_behalf_of(copy: _Copy, method: str) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        token = _calling.set(copy)
        try:
            return await settled(getattr(copy.source, method)(*args, **kwargs))
        finally:
            _calling.reset(token)

    return _as_fits(copy.source, call)


def _is_async(client: Any) -> bool:
    return iscoroutinefunction(type(client).close)


def _as_fits(client: Any, steps: Callable[..., Any]) -> Callable[..., Any]:
    """A coroutine function as it is for aiobotocore, and as a plain function for botocore."""
    return steps if _is_async(client) else lambda *args, **kwargs: run_now(steps(*args, **kwargs))


def _register_handlers(client: Any) -> object:
    """Returns a mark by which the handlers know the copies of this client."""
    endpoint, mark = vars(client).get(private.ENDPOINT), object()
    is_async = _is_async(client)

    def current_hook() -> Hook | None:
        copy = _calling.get()
        # A handler of the user's may call one client in the middle of another's call.
        if copy and getattr(copy.source.meta, _KEY) is mark:
            return copy.hook
        return EVERYWHERE if ambient.current else None

    async def before_sign(
        request: Any, request_signer: Any = None, operation_name: str = "", **_: Any
    ) -> None:
        if (ping := request.context.get(_PING)) is not None:
            # The user's handlers have added their headers a second time.
            request.headers = type(request.headers).from_dict(ping.headers)
            return
        hook = current_hook()
        if hook is None and _RESEND not in request.context:
            return
        await _prepare(hook or EVERYWHERE, request, request_signer, is_async)
        if (attempt := request.context.get(_KEY)) is not None:
            sender = partial(_sender, endpoint, request_signer, operation_name, request)
            attempt.ping_through(sender, request.headers)

    def before_send(request: Any, **_: Any) -> None:
        if attempt := getattr(request, "context", {}).get(_KEY):
            attempt.leave(request.headers)
        elif current_hook():
            drop_hints(request.headers)

    handlers: dict[str, Any] = {
        # Emitted for each attempt. Under its bare name, a handler runs after all of the user's.
        "before-sign": _as_fits(client, before_sign),
        "before-send": before_send,
        "response-received": _as_fits(client, _on_response),
        "needs-retry": _delay_of_resend,
        "after-call-error": _on_error,
    }
    for event, handler in handlers.items():
        client.meta.events.register_last(event, handler, unique_id=f"{_KEY}-{event}")
    return mark


async def _prepare(hook: Hook, request: Any, signer: Any, is_async: bool) -> None:
    body = _body_of(request.data)
    if request.method != "POST" or not body or request.context.get("is_presign_request"):
        drop_hints(request.headers)
        return
    original = Message(request.url, lowered(request.headers), body)
    resend = request.context.pop(_RESEND, None)
    attempt = resend or hook.begin(original, private.account_of(signer), is_async=is_async)
    request.context[_KEY] = attempt
    if resend is None:
        await attempt.admit()
        with attempt.in_flight():
            await attempt.hold()
    # Against the attempt's own original, so that a resend keeps botocore's fresh retry headers.
    attempt.message.rewrite_headers(request.headers, attempt.original)
    request.url = attempt.message.url
    if attempt.message.body != body:
        request.data = attempt.message.body


def _sender(endpoint: Any, signer: Any, operation: str, sent: Any) -> Sender:
    kind = type(sent)
    context = {name: value for name, value in sent.context.items() if name not in _HOLD_THE_BODY}

    async def post(attempt: Attempt) -> None:
        url, headers, body = attempt.message
        request = kind("POST", url, dict(headers), body)
        request.context = context | {_PING: attempt.message}
        await settled(signer.sign(operation, request))
        response = await settled(endpoint.http_session.send(request.prepare()))
        attempt.start(response.status_code, response.headers)
        attempt.feed(await settled(response.content))

    return Sender(endpoint.http_session, post, is_async=iscoroutinefunction(signer.sign))


def _body_of(data: Any) -> bytes | None:
    if isinstance(data, bytes | bytearray):
        return bytes(data)
    if hasattr(data, "seekable") and data.seekable():
        position = data.tell()
        content = data.read()
        data.seek(position)
        data = content
    if isinstance(data, str):
        return data.encode()
    return data if isinstance(data, bytes) else None


async def _on_response(
    context: dict[str, Any],
    response_dict: Any,
    parsed_response: Any,
    exception: Any = None,
    **_: Any,
) -> None:
    attempt: Attempt | None = context.pop(_KEY, None)
    if attempt is None or not attempt.is_open:
        return
    if response_dict is None:
        attempt.fail(exception)
        return
    attempt.start(response_dict["status_code"], response_dict["headers"])
    if attempt.fall_back():
        context[_RESEND] = attempt
    elif isinstance(response_dict["body"], bytes):
        attempt.feed(response_dict["body"])
        attempt.end()
    else:
        stream = parsed_response.get("stream") or parsed_response.get("body")
        _listen_to_stream(stream, attempt)
    await attempt.recorded()


def _listen_to_stream(stream: Any, attempt: Attempt) -> None:
    raw = getattr(stream, private.RAW_STREAM, None)
    if raw is None:
        gone = f"{type(stream).__name__}.{private.RAW_STREAM}"
        warn_unseen(f"streamed replies, as {gone} is gone from this version of botocore")
        attempt.finish()
    elif hasattr(raw, "aiter_raw"):  # aiobotocore, over httpx
        raw.stream = over_httpx.Tee(raw.stream, attempt)
    elif hasattr(raw, "wait_for_close"):  # aiobotocore, over aiohttp
        over_aiohttp.listen_to(raw, attempt)
    else:
        setattr(stream, private.RAW_STREAM, _Tee(raw, attempt))


def _delay_of_resend(request_dict: dict[str, Any], **_: Any) -> int | None:
    return 0 if _RESEND in request_dict["context"] else None


def _on_error(context: dict[str, Any], **_: Any) -> None:
    for key in (_KEY, _RESEND):
        if attempt := context.pop(key, None):
            attempt.finish()


class _Tee(StandIn):
    """A urllib3 response. Bedrock's replies are never filtered, so it only listens.

    Callers often stop at the end of the message, just before the usage, and never close the
    stream. So from there a thread reads the little that is left, and queues it for the caller.
    """

    __slots__ = ("_attempt", "_closing", "_reader")

    def __init__(self, raw: Any, attempt: Attempt) -> None:
        super().__init__(raw)
        self._attempt = attempt
        self._reader: Thread | None = None
        self._closing = False

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> bytes:
        with self._attempt.in_flight():
            chunk: bytes = self.inner.read(amt, *args, **kwargs)
        self._attempt.feed(chunk)
        if amt is None or (amt and not chunk) or getattr(self.inner, "length_remaining", 1) == 0:
            self._attempt.end()
        return chunk

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        chunk = self.read(len(view))
        view[: len(chunk)] = chunk
        return len(chunk)

    def readlines(self) -> list[bytes]:
        return list(BytesIO(self.read()))

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readlines())

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        chunks, recent = self._heard(self.inner.stream(*args, **kwargs)), b""
        for chunk in chunks:
            recent = recent[-_LONGEST_ENDING:] + chunk
            if any(ending in recent for ending in _ENDINGS):
                rest = self._read_ahead(chunks)
                yield chunk
                yield from rest
                return
            yield chunk

    def _heard(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        with self._attempt.in_flight():
            for chunk in chunks:
                self._attempt.feed(chunk)
                yield chunk
        self._attempt.end()

    def _read_ahead(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        queue: Queue[bytes | BaseException | None] = Queue()  # a SimpleQueue would block gevent

        def read() -> None:
            try:
                for chunk in chunks:
                    queue.put(chunk)
            except BaseException as error:
                queue.put(error)
            queue.put(None)
            if self._closing:
                self.inner.close()

        def queued() -> Iterator[bytes]:
            while (item := queue.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item

        try:
            self._reader = finishing.read_in_background(read)
        except RuntimeError:  # no thread to be had
            return chunks
        return queued()

    def close(self) -> None:
        reader = self._reader
        self._closing = True
        if reader and not finishing.in_collector():
            reader.join(finishing.GRACE_SECONDS)
        self._attempt.finish()
        if reader and reader.is_alive():
            # close() would wait for the blocked read. Wake the reader, which then closes.
            with suppress(AttributeError, OSError, RuntimeError, ValueError):
                self.inner.shutdown()
        else:
            self.inner.close()
