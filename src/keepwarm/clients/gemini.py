"""The google-genai SDK, for the Gemini API and Vertex AI. It is hooked in place."""

import sys
import weakref
from functools import partial
from typing import Any

from keepwarm.clients import private
from keepwarm.clients.attempt import Hook, drop_hints
from keepwarm.clients.over_aiohttp import AiohttpDelegate
from keepwarm.clients.over_httpx import HttpxDelegate
from keepwarm.clients.private import need, warn_unmetered


def hook_of(client: Any) -> Hook | None:
    http_client = need(need(client, private.API_CLIENT), private.HTTPX_CLIENTS[0])
    return http_client.hook if isinstance(http_client, HttpxDelegate) else None


def sees_calls(client: Any) -> bool:
    return not getattr(getattr(client, private.API_CLIENT), private.USES_REQUESTS, bool)()


def attach(client: Any, hook: Hook) -> Any:
    api = need(client, private.API_CLIENT)
    http_clients = {name: need(api, name) for name in private.HTTPX_CLIENTS}
    options = need(api, private.HTTP_OPTIONS)

    hook, headers = hook.taking_hints_from(options.headers or {})
    setattr(api, private.HTTP_OPTIONS, options.model_copy(update={"headers": headers}))

    # Held weakly, because the SDK closes its connections when the last reference goes.
    sdk, owner = type(api), weakref.ref(api)

    def token(method: str) -> Any:
        alive = owner()
        return getattr(alive, method)() if getattr(alive, private.CREDENTIALS, None) else None

    tokens = [partial(token, method) for method in private.ACCESS_TOKENS]
    for (name, http_client), source in zip(http_clients.items(), tokens, strict=True):
        if http_client is not None:
            setattr(api, name, HttpxDelegate(http_client, hook, token=source))

    async def get_session() -> AiohttpDelegate:
        session = await getattr(sdk, private.GET_AIOHTTP_SESSION)(owner())
        return AiohttpDelegate(session, hook, tokens[1])

    def request_without_hints(request: Any, *args: Any, **kwargs: Any) -> Any:
        drop_hints(request.headers)
        return getattr(sdk, private.REQUEST_ONCE)(owner(), request, *args, **kwargs)

    has_aiohttp = getattr(sys.modules[sdk.__module__], private.HAS_AIOHTTP, False)
    if hasattr(sdk, private.GET_AIOHTTP_SESSION):
        setattr(api, private.GET_AIOHTTP_SESSION, get_session)
    elif getattr(api, private.USES_AIOHTTP, lambda: has_aiohttp)():
        warn_unmetered("async calls over aiohttp, as this version of the SDK has no hook for them")
    if getattr(api, private.USES_REQUESTS, lambda: False)():
        setattr(api, private.REQUEST_ONCE, request_without_hints)
        warn_unmetered("sync calls, as they use google-auth's own mutual TLS session")
    return client
