"""`instrument`: the way in for programs whose clients are out of reach.

No client is changed. An SDK's class is made to hand out, in place of each client's HTTP client,
the delegate that `wrap` would have put there. Tracers patch other things, an SDK's public methods
and its HTTP library, so neither is in the way when the other is removed.
"""

import logging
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
    """Cache and meter the model calls of every client that `wrap` takes, and LiteLLM's.

    That includes clients which exist already, and SDKs which are imported later. Calling it again
    replaces the settings and hints that are given, and keeps the rest, as `wrap` does.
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
        logging.getLogger("keepwarm").warning(
            "Calls through %s work as before, but keepwarm may neither cache nor meter them: %s",
            module.__name__,
            error if isinstance(error, private.OutOfReach) else type(error).__name__,
        )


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
    "threading": partial(_cover, "work", "cover_threads"),
    "concurrent.futures.thread": partial(_cover, "work", "cover_pools"),
    **dict.fromkeys(("asyncio", "uvloop"), partial(_cover, "work", "cover_tasks")),
}
_lock = ForkLock()
_watcher = Watcher(_COVERS)
