"""Where `instrument` reaches into each provider's SDK. Each function takes the SDK's module."""

from functools import partial, wraps
from types import ModuleType
from typing import Any

from keepwarm.clients import ambient, bedrock, gemini, private, stainless
from keepwarm.clients.attempt import EVERYWHERE, drop_hints
from keepwarm.clients.everywhere.handing import Delegate, admit, hand_out, is_httpx
from keepwarm.clients.everywhere.patching import around
from keepwarm.clients.over_aiohttp import AiohttpDelegate
from keepwarm.clients.private import need
from keepwarm.runtime.unseen import warn_unseen

_ADMITS = "_keepwarm_admits"


def cover_stainless(module: ModuleType) -> None:
    hand_out(need(module, "BaseClient"), private.HTTP_CLIENT, _for_stainless)


def cover_openai(module: ModuleType) -> None:
    """The client behind `openai.chat` and the like keeps its HTTP client in the module."""
    hand_out(need(module, private.MODULE_CLIENT), private.HTTP_CLIENT, _for_stainless)


def _for_stainless(client: Any, http_client: Any) -> Any:
    if not is_httpx(http_client):
        return http_client
    sign = getattr(type(client), private.SIGN)
    delegate = Delegate(http_client, signer=client)
    delegate.sees_replies = stainless.sees_calls(client)
    if not delegate.sees_replies:
        warn_unseen(stainless.PAST_THE_HTTP_CLIENT)
    if delegate.is_async and getattr(sign, _ADMITS, None) is not sign:
        _admit_before_signing(type(client))
    return delegate


def _admit_before_signing(kind: type) -> None:
    """The last place where a budget's refusal is not taken for a failed connection, and retried."""
    definer = next(base for base in kind.__mro__ if private.SIGN in vars(base))
    sign = getattr(definer, private.SIGN)

    @wraps(sign)
    async def admit_and_sign(client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        await admit(request)
        return await sign(client, request, *args, **kwargs)

    setattr(admit_and_sign, _ADMITS, admit_and_sign)
    setattr(definer, private.SIGN, admit_and_sign)


def cover_gemini(module: ModuleType) -> None:
    kind = need(module, "BaseApiClient")
    for index, name in enumerate(private.HTTPX_CLIENTS):
        hand_out(kind, name, partial(_for_gemini, index))
    if send := getattr(kind, private.REQUEST_ONCE, None):
        setattr(kind, private.REQUEST_ONCE, gemini.without_hints_over_requests(send))
    if getattr(module, private.HAS_AIOHTTP, False):

        @around(kind, private.GET_AIOHTTP_SESSION)
        async def get_session(get: Any, api: Any, *args: Any, **kwargs: Any) -> Any:
            session = await get(api, *args, **kwargs)
            if ambient.current is None:
                return session
            return AiohttpDelegate(session, EVERYWHERE, gemini.token_sources(api)[1])


def _for_gemini(index: int, api: Any, http_client: Any) -> Any:
    if not is_httpx(http_client):
        return http_client
    return Delegate(http_client, token=gemini.token_sources(api)[index])


def cover_interactions(module: ModuleType) -> None:
    """google-genai's newer modules keep the HTTP client that they found when first used."""
    for name in private.INTERACTIONS_CLIENTS:
        hand_out(need(module, "SDKConfiguration"), name, _for_interactions)


def _for_interactions(_: object, http_client: Any) -> Any:
    return Delegate(http_client) if is_httpx(http_client) else http_client


def cover_websockets(module: ModuleType) -> None:
    """The SDKs open WebSockets with this package. Only hint headers are taken from a handshake."""

    @around(need(module, "ClientProtocol"), "send_request")
    def send_request(send: Any, protocol: Any, request: Any) -> Any:
        drop_hints(request.headers)
        return send(protocol, request)


def cover_botocore(module: ModuleType) -> None:
    hand_out(need(module, "BaseClient"), private.ENDPOINT, _for_botocore)


def _for_botocore(client: Any, endpoint: Any) -> Any:
    """A client asks for its endpoint before each request, which is in time to add handlers."""
    if type(client).__name__ == "BedrockRuntime":
        bedrock.listen_to(client)
    return endpoint
