"""Hooks the google-genai SDK, for the Gemini API and Vertex AI.

A client's parts, such as `models` and `chats`, all send through one inner API client. `wrap` copies
those parts, and gives the copies a view of the API client that has keepwarm's hooks.
"""

import asyncio
import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from inspect import getattr_static, iscoroutinefunction, isfunction
from types import MethodType
from typing import Any

from keepwarm.clients import private
from keepwarm.clients.attempt import Hook, drop_hints, running_loop
from keepwarm.clients.over_aiohttp import AiohttpDelegate
from keepwarm.clients.over_httpx import HttpxDelegate, hook_on
from keepwarm.clients.pinging import TokenSource
from keepwarm.clients.private import StandIn, bare, need
from keepwarm.runtime.unseen import warn_unseen


def hook_of(client: Any) -> Hook | None:
    return hook_on(need(need(client, private.API_CLIENT), private.HTTPX_CLIENTS[0]))


def sees_calls(client: Any) -> bool:
    return not _uses_requests(getattr(client, private.API_CLIENT))


def attach(client: Any, hook: Hook) -> Any:
    api = need(client, private.API_CLIENT)
    view = _View(bare(api), api.owner if isinstance(api, _View) else client)
    vars(view).update(_hooked_parts(bare(api), hook))
    _warn_of_unmetered_calls(bare(api))
    return _copy(client, api, view)


def token_sources(api: Any) -> list[TokenSource]:
    """For sync calls, then for async ones."""
    # Held weakly, because the SDK closes its connections when the last reference goes.
    owner = weakref.ref(api)

    def token(method: str) -> Any:
        alive = owner()
        return getattr(alive, method)() if getattr(alive, private.CREDENTIALS, None) else None

    return [partial(token, method) for method in private.ACCESS_TOKENS]


def _hooked_parts(api: Any, hook: Hook) -> dict[str, Any]:
    """What to put in the place of the API client's ways to the network, by name."""
    sdk, owner, tokens = type(api), weakref.ref(api), token_sources(api)

    async def get_session() -> AiohttpDelegate:
        session = await getattr(sdk, private.GET_AIOHTTP_SESSION)(owner())
        return AiohttpDelegate(session, hook, tokens[1])

    parts: dict[str, Any] = {
        name: HttpxDelegate(http_client, hook, token=source)
        for name, source in zip(private.HTTPX_CLIENTS, tokens, strict=True)
        if (http_client := need(api, name)) is not None
    }
    if hasattr(sdk, private.GET_AIOHTTP_SESSION):
        parts[private.GET_AIOHTTP_SESSION] = get_session
    if _uses_requests(api):
        send = without_hints_over_requests(need(sdk, private.REQUEST_ONCE))
        parts[private.REQUEST_ONCE] = MethodType(send, api)
    return parts


def without_hints_over_requests(send: Callable[..., Any]) -> Callable[..., Any]:
    """For the API client's sync method. With mutual TLS, it sends past the HTTP client."""

    @wraps(send)
    def send_without_hints(api: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if _uses_requests(api):
            drop_hints(request.headers)
        return send(api, request, *args, **kwargs)

    return send_without_hints


def _uses_requests(api: Any) -> bool:
    return bool(getattr(api, private.USES_REQUESTS, bool)())


def _warn_of_unmetered_calls(api: Any) -> None:
    sdk = type(api)
    has_aiohttp = getattr(sys.modules[sdk.__module__], private.HAS_AIOHTTP, False)
    uses_aiohttp = getattr(api, private.USES_AIOHTTP, lambda: has_aiohttp)()
    if uses_aiohttp and not hasattr(sdk, private.GET_AIOHTTP_SESSION):
        warn_unseen(
            "google-genai's async calls over aiohttp, as this version of the SDK has no hook"
        )
    if _uses_requests(api):
        warn_unseen("google-genai's sync calls, as they use google-auth's own mutual TLS session")


class _View(StandIn):
    """An API client with other hooks. It shares the rest: connections, credentials and locks."""

    __slots__ = ("__dict__", "owner")

    def __init__(self, api: Any, owner: Any) -> None:
        super().__init__(api)
        self.owner = owner  # the original client, which closes the connections when it is dropped

    def __getattr__(self, name: str) -> Any:
        api = object.__getattribute__(self, "inner")
        method = getattr_static(api, name, None)
        if isfunction(method) and name not in vars(api):
            return MethodType(method, self)  # so that it sends through the view's hooks
        return getattr(api, name)


def _copy(module: Any, api: Any, view: _View) -> Any:
    """A client, or one of its modules, that sends through `view` in place of `api`."""
    state: dict[str, Any] = {}
    for name, value in vars(module).copy().items():
        if value is api:
            state[name] = view
        elif type(value).__module__.startswith(private.BUILT_ON_FIRST_USE):
            state[name] = None
        elif getattr(value, "__dict__", {}).get(private.API_CLIENT) is api:
            state[name] = _copy(value, api, view)
        elif not (callable(value) and hasattr(type(module), name)):  # a patch calls the original
            state[name] = value
    if hasattr(module, "__del__"):
        closers = (name for name in ("close", "aclose") if hasattr(module, name))
        state |= {name: _Close(getattr(module, name)) for name in closers}
    twin = object.__new__(type(module))
    vars(twin).update(state)
    return twin


class _Close:
    """The original's `close` or `aclose`, for a copy.

    A client calls it as it is dropped, which must not close the connections that others share.
    """

    def __init__(self, method: Callable[[], Any]) -> None:
        self._method: Callable[[], Any] = method._method if isinstance(method, _Close) else method

    def __call__(self) -> Any:
        if sys._getframe(1).f_code.co_name != "__del__":
            return self._method()
        return asyncio.sleep(0) if iscoroutinefunction(self._method) and running_loop() else None
