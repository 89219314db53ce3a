"""`warm`: writes a prompt to the provider's cache ahead of the first real call."""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from keepwarm.accounting.record import Record
from keepwarm.clients import adapter_for, private, wrap
from keepwarm.clients.attempt import run_now, settled, warmed
from keepwarm.engine.call import Call
from keepwarm.errors import KeepwarmError
from keepwarm.formats import DIALECTS
from keepwarm.formats.pings import with_turn


def warm(client: Any, /, **request: Any) -> Any:
    """Write a prompt to the provider's cache before its first real call. This call is billed.

    `request` is what you would pass to the SDK's own method, and its messages may be left out. The
    result is the call's `Record`, where `usage.cache_write` counts the tokens written. With an
    async client, await it. Raises the SDK's own errors, and `KeepwarmError` for a request that
    cannot be warmed safely.
    """
    adapter = adapter_for(client)
    try:
        if adapter.hook_of(client) is None:
            client = wrap(client)
        hooked = adapter.hook_of(client) is not None and adapter.sees_calls(client)
    except private.OutOfReach:
        hooked = False
    if not hooked:
        raise KeepwarmError("keepwarm cannot reach this client's calls, so nothing was sent.")
    request = {name: value for name, value in request.items() if not name.startswith("stream")}
    steps = _warm(_method(client, request))
    return steps if _is_async(client) else run_now(steps)


async def _warm(send: Callable[[], Any]) -> Record:
    calls: list[Call] = []  # one for each of the SDK's attempts
    token = warmed.set(calls)
    try:
        reply = await settled(send())
    finally:
        warmed.reset(token)
    if isinstance(reply, dict) and "body" in reply:  # InvokeModel leaves its reply unread
        await settled(reply["body"].read())
    if not calls:
        raise KeepwarmError("The SDK's call did not pass through keepwarm.")
    return calls[-1].finish()


def _is_async(client: Any) -> bool:
    return hasattr(client, "aclose") or iscoroutinefunction(client.close)


def _method(client: Any, request: dict[str, Any]) -> Callable[[], Any]:
    """The SDK's method for a request of this shape, with a stub for what it lacks."""
    if hasattr(client, "converse"):
        if "body" in request:
            return partial(client.invoke_model, **request)
        name, method = "converse", client.converse
    elif hasattr(client, "messages"):
        name, method = "anthropic", (client.beta if "betas" in request else client).messages.create
        # The SDK refuses a large limit without streaming, and keepwarm sets its own.
        request = DIALECTS[name].with_limit(request, "", 1)
    elif not hasattr(client, "chat"):
        name, method = "gemini", client.models.generate_content
    elif DIALECTS["openai-chat"].turns_field in request:
        name, method = "openai-chat", client.chat.completions.create
    else:
        name, method = "openai-responses", client.responses.create
    return partial(method, **with_turn(DIALECTS[name], request))
