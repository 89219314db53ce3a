"""Hooks LiteLLM's own HTTP code. Its calls through the openai SDK are hooked in `sdks.py`.

LiteLLM's aiohttp transport lies under an httpx client, so one delegate serves both transports.
"""

import json
import sys
from contextlib import suppress
from copy import copy
from importlib import import_module
from types import ModuleType
from typing import Any

from keepwarm.bounded import Bounded
from keepwarm.clients import ambient, finishing, private
from keepwarm.clients.attempt import EVERYWHERE
from keepwarm.clients.everywhere.handing import Delegate, hand_out, is_httpx
from keepwarm.clients.everywhere.patching import around
from keepwarm.clients.over_aiohttp import AiohttpDelegate
from keepwarm.clients.over_httpx import SIGV4_HEADERS
from keepwarm.clients.private import need
from keepwarm.engine.hinting import signed_headers
from keepwarm.engine.parsing import credential_in
from keepwarm.runtime.unseen import warn_unseen

# LiteLLM signs for AWS before it sends. Who made each recent signature can sign the edited body.
_signers: Bounded[str, Any] = Bounded(1024)
_MODEL_SERVICES = ("bedrock", "aws-external-anthropic")

_NATIVE = ("RUST_REQUIRED", "RUST_OPT_OUT")
_MODEL_ROUTES = ("CHAT_COMPLETIONS", "MESSAGES", "RESPONSES")


def cover_httpx(module: ModuleType) -> None:
    handler = need(module, "AsyncHTTPHandler")
    for kind in need(module, "HTTPHandler"), handler:
        hand_out(kind, "client", _delegate)
    for name in vars(handler).keys() & private.LITELLM_RETRIES:
        around(handler, name)(_retry_through_a_delegate)


def _delegate(_: object, http_client: Any) -> Any:
    return _Delegate(http_client) if is_httpx(http_client) else http_client


async def _retry_through_a_delegate(retry: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
    """After a failed connection, the handler tries again with a client that it does not keep."""
    if ambient.current is not None and "client" in kwargs:
        kwargs["client"] = _delegate(handler, kwargs["client"])
    return await retry(handler, *args, **kwargs)


class _Delegate(Delegate):
    __slots__ = ()

    def edited(self, request: Any) -> Any:
        """A request whose signer is not known is metered, and goes out as it was signed."""
        auth = _signers.get(request.headers.get("authorization", ""))
        if auth is None:
            return super().edited(request)
        signer, unsigned = _AwsSigner(auth, request.headers), copy(request)
        unsigned.stream, unsigned.extensions = request.stream, request.extensions
        unsigned.headers = request.headers.copy()
        for name in SIGV4_HEADERS:
            unsigned.headers.pop(name, None)
        edited = Delegate(self.inner, signer).edited(unsigned)
        try:
            signer.sign(edited)
        except Exception as error:
            finishing.log_fault("signing a call", error)
            return request
        return edited


class _AwsSigner:
    """Signs as an anthropic client does, so that fallbacks and pings are signed too."""

    def __init__(self, auth: Any, signed: Any) -> None:
        self._auth = auth
        self._covered = {*signed_headers(signed)} - {*SIGV4_HEADERS}
        self.aws_access_key = credential_in(signed, "")  # names the account
        setattr(self, private.SIGN, self.sign)

    def sign(self, request: Any) -> None:
        kind = import_module("botocore.awsrequest").AWSRequest
        headers = {name: request.headers[name] for name in self._covered & request.headers.keys()}
        signed = kind(request.method, str(request.url), headers, request.content)
        self._auth.add_auth(signed)
        request.headers.update(dict(signed.headers.items()))


def note_signers(module: ModuleType) -> None:
    """Takes botocore's module of signers."""

    @around(need(module, "SigV4Auth"), "add_auth")
    def add_and_note(add_auth: Any, auth: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = add_auth(auth, request, *args, **kwargs)
        is_model = str(getattr(auth, private.SERVICE_NAME, "")).startswith(_MODEL_SERVICES)
        if ambient.current and is_model and private.LITELLM_HTTPX_MODULE in sys.modules:
            _signers.put(request.headers.get("Authorization"), auth)
        return result


def warn_of_native_calls(module: ModuleType) -> None:
    """LiteLLM sends some calls from compiled code, where nothing in Python sees them."""

    @around(module, "rollout")
    def choose_and_warn(choose: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = choose(*args, **kwargs)
        with suppress(AttributeError, IndexError):
            route = args[0].route.name
            if ambient.current and chosen.name in _NATIVE and route in _MODEL_ROUTES:
                warn_unseen(f"{route.lower()} calls, which LiteLLM sends from Rust")
        return chosen


def cover_aiohttp(module: ModuleType) -> None:
    """The `aiohttp_openai` provider, which uses a session with no httpx over it."""

    @around(need(module, "BaseLLMAIOHTTPHandler"), private.LITELLM_SESSION)
    def get_session(get: Any, *args: Any, **kwargs: Any) -> Any:
        session = get(*args, **kwargs)
        return session if ambient.current is None else _Session(session, EVERYWHERE, lambda: None)


class _Session(AiohttpDelegate):
    __slots__ = ()

    async def post(self, url: Any, **options: Any) -> Any:
        if options.get("json") is not None and options.get("data") is None:
            options["data"] = json.dumps(options.pop("json"))
            headers = options.get("headers") or {}
            if not any(name.lower() == "content-type" for name in headers):
                options["headers"] = {**headers, "Content-Type": "application/json"}
        return await self.request("POST", url, **options)
