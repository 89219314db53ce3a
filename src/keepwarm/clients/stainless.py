"""Hooks the anthropic and openai SDKs, with their cloud clients. Stainless generates both.

anthropic's middleware is not used: it sees a dict that would have to be encoded twice, it changes
what Bedrock's raw streams look like, and older versions lack it.
"""

from functools import partial
from typing import Any

from keepwarm.clients import private
from keepwarm.clients.attempt import Hook
from keepwarm.clients.over_httpx import HttpxDelegate, hook_on
from keepwarm.clients.private import OutOfReach, bare, need
from keepwarm.runtime.unseen import warn_unseen

PAST_THE_HTTP_CLIENT = "openai's calls, as X.509 workload identity sends them past the HTTP client"


def hook_of(client: Any) -> Hook | None:
    return hook_on(need(client, private.HTTP_CLIENT))


def sees_calls(client: Any) -> bool:
    return not _bypasses_send(client)


def attach(client: Any, hook: Hook) -> Any:
    need(client, private.SIGN)
    if _bypasses_send(client):
        warn_unseen(PAST_THE_HTTP_CLIENT)
    try:
        twin = type(client).copy(client, http_client=bare(need(client, private.HTTP_CLIENT)))
    except Exception as error:
        raise OutOfReach(f"its copy() raised {type(error).__name__}.") from None
    _restore_settings(client, twin)
    return _install(twin, hook)


def _bypasses_send(client: Any) -> bool:
    return "X509" in type(getattr(client, private.WORKLOAD_IDENTITY, None)).__name__


def _restore_settings(client: Any, twin: Any) -> None:
    """copy() forgets some, such as Azure's deployment, and reads others from the environment."""
    plain = (str, int, float, type(client.base_url))
    for name, value in vars(client).items():
        if isinstance(value, plain) or (value is None and isinstance(vars(twin).get(name), str)):
            vars(twin)[name] = value


def _install(client: Any, hook: Hook) -> Any:
    delegate = HttpxDelegate(getattr(client, private.HTTP_CLIENT), hook, signer=client)
    delegate.sees_replies = not _bypasses_send(client)
    setattr(client, private.HTTP_CLIENT, delegate)
    if delegate.is_async:
        sign = getattr(type(client), private.SIGN)

        async def admit_and_sign(request: Any) -> None:
            await delegate.admit(request)
            await sign(client, request)

        setattr(client, private.SIGN, admit_and_sign)
    # A copy can have other credentials or another HTTP client, so it gets a delegate of its own.
    client.copy = client.with_options = partial(_copy, client, hook)
    return client


def _copy(client: Any, hook: Hook, /, **options: Any) -> Any:
    return _install(type(client).copy(client, **options), hook)
