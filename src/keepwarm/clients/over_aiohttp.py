"""Stands in for the aiohttp session of google-genai's async calls."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from keepwarm.clients import private
from keepwarm.clients.attempt import Attempt, Hook, Message, exchange, lowered, without_hints
from keepwarm.clients.pinging import Sender, TokenSource
from keepwarm.clients.private import StandIn, bare
from keepwarm.formats import is_watched


class AiohttpDelegate(StandIn):
    __slots__ = ("_hook", "_token")

    def __init__(self, session: Any, hook: Hook, token: TokenSource) -> None:
        super().__init__(bare(session))  # older versions store our stand-in and offer it again
        self._hook = hook
        self._token = token

    async def request(self, method: str, url: Any, **options: Any) -> Any:
        headers, body = options.get("headers") or {}, options.get("data")
        if isinstance(body, str):
            body = body.encode()
        if body is None and is_watched(method.upper(), str(url)):
            body = b""
        elif method.upper() != "POST" or not isinstance(body, bytes):
            options["headers"] = without_hints(headers)
            return await self.inner.request(method, url, **options)
        attempt = self._hook.begin(Message(str(url), lowered(headers), body), is_async=True)
        return await exchange(attempt, _AiohttpWire(self.inner, method, options, self._token))


class _AiohttpWire:
    def __init__(
        self, session: Any, method: str, options: dict[str, Any], token: TokenSource
    ) -> None:
        self._session = session
        self._method = method
        self._options = {name: value for name, value in options.items() if name != "data"}
        self._token = token

    async def send(self, attempt: Attempt) -> Any:
        url, headers, body = attempt.message
        # The names go out as the SDK spelled them.
        spelling = {name.lower(): name for name in self._options.get("headers") or {}}
        headers = {spelling.get(name, name): value for name, value in headers.items()}
        attempt.leave(headers)
        options = {**self._options, "headers": headers, "data": body or None}
        response = await self._session.request(self._method, url, **options)
        attempt.ping_through(self._sender, headers)
        attempt.start(_native(response).status, _native(response).headers, decoded=True)
        return response

    def _sender(self) -> Sender:
        return Sender(self._session, self._ping, is_async=True, token=self._token)

    async def _ping(self, attempt: Attempt) -> None:
        attempt.feed(await _native(await self.send(attempt)).read())

    async def discard(self, response: Any) -> None:
        _native(response).release()

    def watch(self, response: Any, attempt: Attempt) -> Any:
        _native(response).content = _Tee(_native(response).content, attempt)
        return response


def _native(response: Any) -> Any:
    return getattr(response, private.AIOHTTP_RESPONSE, response)


class _Tee(StandIn):
    """A response's StreamReader. Gemini's replies are never filtered, so it only listens."""

    __slots__ = ("_attempt",)

    def __init__(self, reader: Any, attempt: Attempt) -> None:
        super().__init__(reader)
        self._attempt = attempt

    async def _heard(self, read: Awaitable[bytes]) -> bytes:
        with self._attempt.in_flight():
            chunk = await read
        self._attempt.feed(chunk)
        if self.inner.at_eof():
            self._attempt.end()
        await self._attempt.recorded()
        return chunk

    async def read(self, n: int = -1) -> bytes:
        return await self._heard(self.inner.read(n))

    async def readany(self) -> bytes:
        return await self._heard(self.inner.readany())

    async def readline(self, **limits: Any) -> bytes:
        return await self._heard(self.inner.readline(**limits))

    def iter_any(self) -> AsyncIterator[bytes]:
        return _until_empty(self.readany)

    def iter_chunked(self, n: int) -> AsyncIterator[bytes]:
        return _until_empty(lambda: self.read(n))

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _until_empty(self.readline)

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        # How a response tells its reader that it was closed or released.
        self._attempt.finish()
        self.inner.set_exception(*args, **kwargs)


async def _until_empty(read: Callable[[], Awaitable[bytes]]) -> AsyncIterator[bytes]:
    while chunk := await read():
        yield chunk
