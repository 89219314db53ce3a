"""`instrument`: the way in for programs that cannot wrap their clients, as in a framework.

No client object is changed. Each SDK's class is patched, so that a client which asks for its HTTP
client gets the delegate that `wrap` would have put there. Tracing libraries patch an SDK's public
methods, so either they or keepwarm can be removed without disturbing the other.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from types import ModuleType

from keepwarm.clients import ambient, private
from keepwarm.clients.everywhere.importing import Watcher
from keepwarm.clients.sites import claim
from keepwarm.engine.hinting import Hints
from keepwarm.forks import ForkLock
from keepwarm.runtime import runtime_for
from keepwarm.runtime.outer import OUTER
from keepwarm.runtime.unseen import warn_unseen
from keepwarm.settings import Settings

__all__ = ["instrument", "uninstrument"]


def instrument(
    *,
    settings: Settings | None = None,
    session: str | None = None,
    tenant: str | None = None,
    label: str | None = None,
    stable_prefix: str | None = None,
    cache: bool | None = None,
) -> None:
    """Cache and record the model calls of the whole process, with no need to wrap each client.

    This covers every client that `wrap` takes, LiteLLM, DSPy, and plain httpx, aiohttp and requests
    calls to a provider. Clients that already exist and SDKs that are imported later are included.
    The arguments are those of `wrap`. A second call keeps those that you do not give again.
    """
    hints = Hints(session, tenant, stable_prefix, cache, label)
    claim(sys._getframe(1))
    with _lock:
        earlier = ambient.current
        runtime = runtime_for(settings, earlier.runtime if earlier else None)
        ambient.current = ambient.Ambient(runtime, hints.over(earlier.hints) if earlier else hints)
        _watcher.start()
    _watcher.catch_up()


def uninstrument() -> None:
    """Undo `instrument`. Calls under way are still recorded, and wrapped clients stay wrapped."""
    with _lock:
        ambient.current = None
        _watcher.stop()


@cache
def keep_hints_off_websockets() -> None:
    """The one part of `instrument` that `wrap` needs too, as no client has a hook for them."""
    with suppress(ImportError):
        _COVERS[_WEBSOCKETS](import_module(_WEBSOCKETS))


def _cover(home: str, name: str, module: ModuleType) -> None:
    try:
        cover = getattr(import_module(f"{__name__}.{home}"), name)
        with _lock:
            if not vars(module).get(_COVERED):
                vars(module)[_COVERED] = True
                cover(module)
    except Exception as error:
        why = str(error) if isinstance(error, private.OutOfReach) else type(error).__name__
        warn_unseen(f"calls through {module.__name__}, which work as before ({why.rstrip('.')})")


def _warn_of(name: str, _: ModuleType) -> None:
    if not (name == "claude_agent_sdk" and OUTER in os.environ):
        warn_unseen(f"calls through {name}", _OUT_OF_REACH[name])


# Libraries that send over gRPC or from another process, each with the way round.
_OUT_OF_REACH = {
    "claude_agent_sdk": "Start the program with `keepwarm run`.",
    "google.generativeai": "Use the google-genai package.",
    "vertexai.generative_models": "Use the google-genai package.",
    "xai_sdk": "Use the openai package with xAI's base URL.",
}
_WEBSOCKETS = "websockets.client"
_COVERED = "_keepwarm_covered"
_COVERS: dict[str, Callable[[ModuleType], None]] = {
    **dict.fromkeys(private.STAINLESS_MODULES, partial(_cover, "sdks", "cover_stainless")),
    "openai": partial(_cover, "sdks", "cover_openai"),
    private.GEMINI_MODULE: partial(_cover, "sdks", "cover_gemini"),
    private.INTERACTIONS_MODULE: partial(_cover, "sdks", "cover_interactions"),
    _WEBSOCKETS: partial(_cover, "sdks", "cover_websockets"),
    "botocore.client": partial(_cover, "sdks", "cover_botocore"),
    "botocore.auth": partial(_cover, "litellm", "note_signers"),
    private.LITELLM_HTTPX_MODULE: partial(_cover, "litellm", "cover_httpx"),
    private.LITELLM_AIOHTTP_MODULE: partial(_cover, "litellm", "cover_aiohttp"),
    private.LITELLM_ROUTES_MODULE: partial(_cover, "litellm", "warn_of_native_calls"),
    **dict.fromkeys(private.LM15_MODULES, partial(_cover, "plain", "cover_lm15")),
    **dict.fromkeys(("httpx", "httpx2"), partial(_cover, "plain", "cover_httpx")),
    "aiohttp": partial(_cover, "plain", "cover_aiohttp"),
    "requests.adapters": partial(_cover, "plain", "cover_requests"),
    "urllib.request": partial(_cover, "plain", "warn_of_urllib"),
    **{name: partial(_warn_of, name) for name in _OUT_OF_REACH},
    "threading": partial(_cover, "work", "cover_threads"),
    "anyio.to_thread": partial(_cover, "work", "cover_anyio"),
    "concurrent.futures.thread": partial(_cover, "work", "cover_pools"),
    **dict.fromkeys(("asyncio", "uvloop"), partial(_cover, "work", "cover_tasks")),
}
_lock = ForkLock()
_watcher = Watcher(_COVERS)
