"""`wrap`: the way in for programs that use a provider's own SDK."""

import logging
import sys
from importlib import import_module
from types import ModuleType
from typing import TypeVar, cast

from keepwarm.clients.ambient import with_layer
from keepwarm.clients.attempt import EVERYWHERE, Hook
from keepwarm.clients.everywhere import keep_hints_off_websockets
from keepwarm.clients.private import OutOfReach
from keepwarm.clients.sites import claim
from keepwarm.engine.hinting import Hints
from keepwarm.runtime import runtime_for
from keepwarm.runtime.pinger import keep_time_for
from keepwarm.settings import Settings

__all__ = ["wrap"]

ClientT = TypeVar("ClientT")

# A client is known by the names of its base classes, so that no SDK is imported to ask.
# An adapter offers `hook_of(client)`, `sees_calls(client)` and `attach(client, hook)`.
_ADAPTERS = {
    ("anthropic", "BaseClient"): "stainless",
    ("openai", "BaseClient"): "stainless",
    ("google", "Client"): "gemini",
    ("google", "AsyncClient"): "gemini",
    ("botocore", "BedrockRuntime"): "bedrock",
    ("aiobotocore", "BedrockRuntime"): "bedrock",
}


def wrap(
    client: ClientT,
    *,
    settings: Settings | None = None,
    session: str | None = None,
    tenant: str | None = None,
    label: str | None = None,
    stable_prefix: str | None = None,
    cache: bool | None = None,
) -> ClientT:
    """Return a copy of an SDK's client whose model calls are cached and recorded.

    `client` is a client of anthropic, openai or google-genai, or a Bedrock client of boto3 or
    aiobotocore. Use the result, because the original is left as it was. The two share connections.

    `settings` changes only the settings that it names. The other arguments are those of `hints`,
    and apply to every call of the copy. If `client` is already wrapped, the copy keeps the settings
    and hints that you do not give again.
    """
    adapter = adapter_for(client)
    hints = Hints(session, tenant, stable_prefix, cache, label)
    claim(sys._getframe(1))
    keep_hints_off_websockets()
    try:
        earlier = adapter.hook_of(client) or EVERYWHERE
        runtime = runtime_for(settings, earlier.runtime)
        keep_time_for(runtime)
        hook = Hook(runtime, hints.over(earlier.hints), with_layer(earlier.layers, settings))
        return cast(ClientT, adapter.attach(client, hook))
    except OutOfReach as reason:
        logging.getLogger("keepwarm").warning(
            "This %s works as before, but keepwarm neither caches nor meters its calls: %s",
            type(client).__name__,
            reason,
        )
        return client


def adapter_for(client: object) -> ModuleType:
    kind = type(client)
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        adapter = _ADAPTERS.get((package, base.__name__))
        # Other Google libraries have a Client too.
        if adapter and (package != "google" or base.__module__.startswith("google.genai.")):
            return import_module(f"{__name__}.{adapter}")
    given = (
        f"the class {client.__name__} itself"
        if isinstance(client, type)
        else f"{kind.__module__}.{kind.__name__}"
    )
    raise TypeError(
        "keepwarm.wrap takes a client of the anthropic, openai or google-genai SDK, or boto3's "
        f"'bedrock-runtime' client, but got {given}. With a framework, call "
        "keepwarm.instrument(), or wrap the SDK client that it uses."
    )
