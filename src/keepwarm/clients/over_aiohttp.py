"""Stands in for the aiohttp session of google-genai or LiteLLM."""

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
        return await exchange(attempt, AiohttpWire(self.inner, method, options, self._token))


class AiohttpWire:
    def __init__(
        self, session: Any, method: str, options: dict[str, Any], token: TokenSource | None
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
        attempt.ping_through(self.sender, headers)
        attempt.start(_native(response).status, _native(response).headers, decoded=True)
        return response

    def sender(self) -> Sender:
        return Sender(self._session, self._ping, is_async=True, token=self._token)

    async def _ping(self, attempt: Attempt) -> None:
        attempt.feed(await _native(await self.send(attempt)).read())

    async def discard(self, response: Any) -> None:
        _native(response).release()

    def watch(self, response: Any, attempt: Attempt) -> Any:
        listen_to(_native(response), attempt)
        return response


def listen_to(response: Any, attempt: Attempt) -> None:
    from keepwarm.clients.aiohttp_reader import Reader

    response.content = Reader(response.content, attempt)


def _native(response: Any) -> Any:
    return getattr(response, private.AIOHTTP_RESPONSE, response)
