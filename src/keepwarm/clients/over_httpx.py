"""The delegate that stands in for an SDK's httpx or httpx2 client, and sends through it.

SDKs sign a request between `build_request` and `send`, and retry whatever `send` raises. So edits
are made, and a budget refuses, in `build_request`. An async client must not block there, so its
budget is checked in `admit`, just before it signs.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import cached_property, partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from keepwarm.clients import private
from keepwarm.clients.attempt import (
    CREDENTIAL_HEADERS,
    Attempt,
    Hook,
    Message,
    drop_hints,
    exchange,
    is_hint,
    run_now,
    settled,
)
from keepwarm.clients.pinging import Sender, TokenSource
from keepwarm.clients.private import StandIn, bare
from keepwarm.formats import is_watched

SIGV4_HEADERS = ("authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")


class HttpxDelegate(StandIn):
    __slots__ = ("__dict__", "_attempts", "hook", "sees_replies", "signer", "token")

    def __init__(
        self, http_client: Any, hook: Hook, signer: Any = None, token: TokenSource | None = None
    ) -> None:
        """`signer` is the anthropic or openai client that authenticates the requests."""
        super().__init__(bare(http_client))
        self.hook = hook
        self.signer = signer
        self.token = token or private.token_source_of(signer)
        self.sees_replies = True  # without the reply, an edit could be neither hidden nor withdrawn
        self._attempts: WeakKeyDictionary[Any, Attempt] = WeakKeyDictionary()

    @property
    def is_async(self) -> bool:
        return hasattr(self.inner, "aclose")

    def build_request(self, *args: Any, **kwargs: Any) -> Any:
        return self.edited(self.inner.build_request(*args, **kwargs))

    def edited(self, request: Any) -> Any:
        body = _loaded_content(request) or b""
        is_call = request.method == "POST" and body
        if not self.sees_replies or not (is_call or is_watched(request.method, str(request.url))):
            drop_hints(request.headers)
            return request
        # A call's hint follows the client's default, and httpx would join the two with a comma.
        hints = {name: value for name, value in request.headers.multi_items() if is_hint(name)}
        attempt = self._begin(Message(str(request.url), dict(request.headers) | hints, body))
        request = _rewritten(request, attempt.original, attempt.message)
        if attempt.is_open:
            self._attempts[request] = attempt
        return request

    async def admit(self, request: Any) -> None:
        if (attempt := self._attempts.get(request)) is not None:
            await attempt.admit()

    def _begin(self, message: Message) -> Attempt:
        return self.hook.begin(message, private.account_of(self.signer), is_async=self.is_async)

    # google-genai looks for these two on the class.
    @cached_property
    def close(self) -> Any:
        return self.inner.close

    @cached_property
    def aclose(self) -> Any:
        return self.inner.aclose

    @cached_property
    def send(self) -> Any:
        return private.passing_for(self.inner.send, self._send if self.is_async else self._send_now)

    @cached_property
    def request(self) -> Any:
        # The library's own method, made to use our `build_request` and `send`.
        return MethodType(self.inner.__class__.request, self)

    def pass_on(self, request: Any, **options: Any) -> Any:
        return self.inner.send(request, **options)

    def _send_now(self, request: Any, **options: Any) -> Any:
        return run_now(self._send(request, **options))

    async def _send(self, request: Any, **options: Any) -> Any:
        attempt = self._attempts.get(request)
        if attempt is None:
            drop_hints(request.headers)
            return await settled(self.pass_on(request, **options))
        wire = _HttpxWire(self, request, attempt.message, options)
        if not attempt.is_open:  # the SDK sends the same request again, with a fresh token
            attempt = self._begin(attempt.original)
        return await exchange(attempt, wire)


def hook_on(http_client: Any) -> Hook | None:
    """The hook that `wrap` put there. What `instrument` hands out is of a subclass."""
    return http_client.hook if type(http_client) is HttpxDelegate else None


class _HttpxWire:
    def __init__(
        self, delegate: HttpxDelegate, request: Any, built_from: Message, options: dict[str, Any]
    ) -> None:
        self._delegate = delegate
        self._request = request
        self._built_from = built_from
        self._options = options

    async def send(self, attempt: Attempt) -> Any:
        request, signer = self._request, self._delegate.signer
        attempt.leave(request.headers)
        if attempt.message is not self._built_from:
            request = _rewritten(request, self._built_from, attempt.message)
            if signer and request.headers.get("authorization", "").startswith("AWS4-"):
                for name in SIGV4_HEADERS:
                    request.headers.pop(name, None)
                await settled(getattr(signer, private.SIGN)(request))
        response = await settled(self._delegate.pass_on(request, **self._options))
        decoded = _loaded_content(response) is not None
        attempt.ping_through(partial(self._sender, request), request.headers)
        attempt.start(response.status_code, response.headers, decoded=decoded)
        return response

    def _sender(self, sent: Any) -> Sender:
        # It keeps nothing that holds the body, whose memory the engine accounts for.
        delegate, options = self._delegate, self._options | {"stream": False}
        kind, extensions = type(sent), sent.extensions
        added = {
            name: sent.headers[name]
            for name in CREDENTIAL_HEADERS
            if sent.headers.get(name) not in (None, self._built_from.headers.get(name))
        }

        async def post(attempt: Attempt) -> None:
            url, headers, body = attempt.message
            request = kind("POST", url, headers=headers, content=body, extensions=extensions)
            if delegate.signer is not None:
                await settled(getattr(delegate.signer, private.SIGN)(request))
            for name, value in added.items():  # by something other than the signer
                if request.headers.get(name) == headers.get(name):
                    request.headers[name] = value
            response = await settled(delegate.inner.send(request, **options))
            attempt.start(response.status_code, response.headers, decoded=True)
            attempt.feed(response.content)

        return Sender(delegate.inner, post, is_async=delegate.is_async, token=delegate.token)

    async def discard(self, response: Any) -> None:
        await settled(response.aclose() if self._delegate.is_async else response.close())

    def watch(self, response: Any, attempt: Attempt) -> Any:
        if attempt.filters_reply:
            response.headers.pop("content-encoding", None)
            response.headers.pop("content-length", None)
        content = _loaded_content(response)
        if content is None:
            response.stream = Tee(response.stream, attempt)
            return response
        content = attempt.feed(content) + attempt.end()
        if not attempt.filters_reply:
            return response
        # A stream that an event hook or a mock transport has already read.
        filtered = type(response)(
            response.status_code,
            headers=response.headers,
            content=content,
            request=response.request,
            extensions=response.extensions,
            history=response.history,
        )
        with suppress(RuntimeError):
            filtered.elapsed = response.elapsed
        return filtered


class Tee(StandIn):
    """A response's byte stream, sync or async. Each chunk is passed on as it arrives."""

    __slots__ = ("_attempt",)

    def __init__(self, stream: Any, attempt: Attempt) -> None:
        super().__init__(stream)
        self._attempt = attempt

    def __iter__(self) -> Iterator[bytes]:
        with self._attempt.in_flight():
            try:
                for chunk in self.inner:
                    yield from filter(None, [self._attempt.feed(chunk)])
            except Exception:  # what was held back had come whole
                yield from filter(None, [self._attempt.end()])
                raise
        yield from filter(None, [self._attempt.end()])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._attempt.in_flight():
            try:
                async for chunk in self.inner:
                    if passed := await self._recorded(self._attempt.feed(chunk)):
                        yield passed
            except Exception:
                if rest := self._attempt.end():
                    yield rest
                raise
        if rest := await self._recorded(self._attempt.end()):
            yield rest

    async def _recorded(self, passed: bytes) -> bytes:
        await self._attempt.recorded()
        return passed

    def close(self) -> None:
        self._attempt.finish()
        self.inner.close()

    async def aclose(self) -> None:
        self._attempt.finish()
        await self.inner.aclose()
        await self._attempt.recorded()


def _loaded_content(request_or_response: Any) -> bytes | None:
    try:
        content = request_or_response.content
    except RuntimeError:  # RequestNotRead or ResponseNotRead, of either library
        return None
    return content if isinstance(content, bytes) else None


def _rewritten(request: Any, before: Message, after: Message) -> Any:
    if after == before:
        return request
    if not before.body:  # it has none, or one that is streamed and so was not read
        after.rewrite_headers(request.headers, before)
        return request
    headers = request.headers.copy()
    after.rewrite_headers(headers, before)
    return type(request)(
        request.method,
        request.url if after.url == before.url else after.url,
        headers=headers,
        content=after.body,
        extensions=request.extensions,
    )
