"""Every private name of an SDK that keepwarm relies on, and objects that pass for an SDK's own.

No other file spells one of those names, so a new version of an SDK is mended here.
"""

from functools import partial, reduce
from typing import Any

# anthropic and openai clients
STAINLESS_MODULES = (
    "anthropic._base_client",
    "openai._base_client",
    "google.genai._interactions._base_client",  # in its older versions
)
HTTP_CLIENT = "_client"
MODULE_CLIENT = "_ModuleClient"  # a class of openai's
SIGN = "_prepare_request"
WORKLOAD_IDENTITY = "_workload_identity_auth"
# Where a client keeps the user's source of tokens, and the method that asks it.
_TOKEN_SOURCES = {
    "_azure_ad_token_provider": "_get_azure_ad_token",
    "_api_key_provider": "_refresh_api_key",
}

# google-genai: the first is on the client, the rest on what it names
API_CLIENT = "_api_client"
HTTPX_CLIENTS = ("_httpx_client", "_async_httpx_client")
USES_AIOHTTP = "_use_aiohttp"
HAS_AIOHTTP = "has_aiohttp"  # on its module
GET_AIOHTTP_SESSION = "_get_aiohttp_session"
USES_REQUESTS = "_use_google_auth_sync"
REQUEST_ONCE = "_request_once"
CREDENTIALS = "_credentials"
ACCESS_TOKENS = ("_access_token", "_async_access_token")
# The packages of the modules, such as `interactions`, that a client builds when first asked.
BUILT_ON_FIRST_USE = ("google.genai._gaos", "google.genai._interactions")
GEMINI_MODULE = "google.genai._api_client"
INTERACTIONS_MODULE = "google.genai._gaos.sdkconfiguration"
INTERACTIONS_CLIENTS = ("client", "async_client")

# LiteLLM
LITELLM_HTTPX_MODULE = "litellm.llms.custom_httpx.http_handler"
LITELLM_RETRIES = ("single_connection_request", "single_connection_post_request")
LITELLM_AIOHTTP_MODULE = "litellm.llms.custom_httpx.aiohttp_handler"
LITELLM_ROUTES_MODULE = "litellm.rust_bridge.catalog"
LITELLM_SESSION = "_get_async_client_session"

# HTTP libraries
HTTPX_SEND_ONE = "_send_single_request"
AIOHTTP_REQUEST = "_request"
AIOHTTP_MIDDLEWARES = "_middlewares"

# lm15, which DSPy has a copy of
LM15_MODULES = ("lm15.transports", "dspy._vendor.lm15.transports")
LM15_SENDS = {"StdlibTransport": "stream", "StdlibAsyncTransport": "_do_stream"}
LM15_BODY = ("_chunks", "_release")

# google-auth's wrapper of an aiohttp response
AIOHTTP_RESPONSE = "_response"

# a botocore client
ENDPOINT = "_endpoint"
MAKE_API_CALL = "_make_api_call"

# the standard library's thread pool
POOL_JOB = "_WorkItem"

# botocore's signer
SERVICE_NAME = "_service_name"

# botocore's EventStream and StreamingBody
RAW_STREAM = "_raw_stream"

# Where a signer keeps something that names its account, the most lasting first.
_ACCOUNT_PATHS = (
    "api_key",
    "aws_access_key",
    "aws_profile",
    "credentials._service_account_email",
    "access_token",
    "project_id",
    "_provider_runtime.prepare_request.__self__._config.access_key_id",
    "_provider_runtime.prepare_request.__self__._config.profile",
    "_credentials._account_id",
    "_credentials.access_key",
    "_credentials._access_key",
)


class OutOfReach(Exception):
    """This client cannot be hooked. The message says why."""


def need(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise OutOfReach(
            f"{type(owner).__name__}.{name} is gone from this version of the SDK."
        ) from None


def account_of(signer: object) -> str | None:
    for path in _ACCOUNT_PATHS:
        value = reduce(_stored, path.split("."), signer)
        if value and isinstance(value, str):
            return value
    return None


def token_source_of(signer: object) -> Any:
    asks = (ask for source, ask in _TOKEN_SOURCES.items() if _stored(signer, source))
    return getattr(signer, next(asks, ""), None)


def _stored(owner: object, name: str) -> object:
    # Never through a property, which may fetch fresh credentials.
    if name == "__self__":
        return getattr(owner, name, None)
    return getattr(owner, "__dict__", {}).get(name)


def passing_for(original: Any, replacement: Any) -> Any:
    """openai reads bodies itself, with finer retry rules, only if `send` looks like httpx's own."""
    disguised = partial(replacement)
    for name in ("__module__", "__func__", "__wrapped__"):
        if hasattr(original, name):
            setattr(disguised, name, getattr(original, name))
    return disguised


class StandIn:
    """Passes for `inner`, in `isinstance` too, except in what a subclass defines.

    SDKs check the class of their HTTP client and of its streams, and those classes come from
    httpx, httpx2 or the user. A subclass lists its own attributes in `__slots__`.
    """

    __slots__ = ("__weakref__", "inner")
    inner: Any

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.inner.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.inner, name, value)


def bare(thing: Any) -> Any:
    return thing.inner if isinstance(thing, StandIn) else thing
