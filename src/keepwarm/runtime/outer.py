"""Keeps a wrapped client that calls a keepwarm proxy from recording or charging a call twice.

The proxy records and charges every call, and no request can ask it not to. It tells the client
which ledger and which budgets it writes to, and the client writes only to its other stores.
"""

import json
import os
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from keepwarm.access import TOKEN_HEADER, is_loopback
from keepwarm.accounting.counters import Counters
from keepwarm.bounded import Bounded
from keepwarm.engine.values import Parsed, Relayed
from keepwarm.ledger.journal import short_hash
from keepwarm.ledger.location import Location
from keepwarm.providers.catalog import is_providers_host
from keepwarm.providers.profiles import NAMED
from keepwarm.runtime.config import load_settings
from keepwarm.settings import Settings

OUTER = "_KEEPWARM_RUN"  # KEEPWARM_* is kept for settings
FROM_PROXY = object()  # marks a proxy's own requests, so that `instrument` leaves them alone
_RECEIPT_HEADER = "x-keepwarm-receipt"
_EDITING = ("prompt_cache_ttl", "stabilize", "retime_markers", "replace_markers")
_VERSION = re.compile(r"v\d\w*")  # a proxy's paths begin with a provider's name instead

# The names in the last reply from each host and first path segment. Empty if that is no proxy.
_receipts: Bounded[str, list[str]] = Bounded(1024)

# A name that is the same in every process that writes there, by "ledger" or a budget's setting.
Stores = Mapping[str, str]


def stores_of(settings: Settings, ledger: Location, counters: Counters) -> Stores:
    """Sessions are left out: each side counts those under an account of its own."""
    kind = "file" if settings.shared_state in ("auto", "off") else "redis"
    budgets = {f"budgets.{limit.partition('_')[0]}" for limit in settings.budgets.given()}
    stores = {each: f"{kind}:{counters.name(each)}" for each in budgets - {"budgets.session"}}
    if isinstance(ledger, Path):
        stores["ledger"] = short_hash(os.path.realpath(ledger))
    elif ledger != "off":  # two machines can spell one server differently
        stores["ledger"] = "stdout" if ledger == "stdout" else "postgresql"
    return stores


def receipt(stores: Stores, upstreams_headers: Mapping[str, str] = {}) -> dict[str, str]:
    """A proxy's header for its reply. It also has the stores of any proxy further on."""
    names = [*stores.values(), *_names_in(upstreams_headers)]
    return {_RECEIPT_HEADER: " ".join(names) or "none"}


def announce(port: int, stores: Stores) -> ExitStack:
    """Say the same to this machine's processes before they call, until the result is closed.

    Linux's abstract socket names reach as far as loopback does, and end with their process.
    """
    signs = ExitStack()
    if sys.platform == "linux":
        for name in "", *stores.values():
            sign = signs.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            with suppress(OSError):
                sign.bind(_sign_for(port, name))
    return signs


def note_reply(url: str, status: int, headers: Mapping[str, str]) -> None:
    """An error with no receipt tells nothing, since a load balancer may have made it."""
    if (names := _names_in(headers)) or status < 300:
        _receipts.put(_mount(urlsplit(url)), names)


def relayed(url: str, headers: Mapping[str, str], settings: Settings) -> Relayed | None:
    """None unless `url` is known to be a keepwarm proxy's. Nobody else may be sent the hints."""
    upstream = _behind_run(url) or _behind_serve(urlsplit(url), TOKEN_HEADER in headers)
    return None if upstream is None else Relayed(upstream, _has_own_edits(settings))


def proxy_keeps(stores: Stores, call: Parsed, which: str) -> bool:
    """Whether a keepwarm proxy writes the call to that one of our stores. Ask once it has ended."""
    store, address = stores.get(which), urlsplit(call.url)
    if store is None or (which == "budgets.tenant" and not call.relayed):  # it was sent no hints
        return False
    if names := _receipts.get(_mount(address)):
        return store in names
    if not call.relayed:
        return False
    if _is_announced(address):
        return _is_announced(address, store)
    # It has said nothing yet. Replicas share their servers, and `run` its data folder too.
    on_server = store.startswith(("redis:", "postgresql"))
    return names is None and (on_server or _behind_run(call.url) is not None)


def outer_addresses(environ: Mapping[str, str]) -> dict[str, str]:
    """Each address of the `keepwarm run` around this process, and the upstream it stands for."""
    try:
        return {proxy: str(url) for proxy, url in json.loads(environ.get(OUTER, "{}")).items()}
    except (ValueError, AttributeError):
        return {}


def _behind_run(url: str) -> str | None:
    for proxy, upstream in outer_addresses(os.environ).items() if OUTER in os.environ else ():
        if url.startswith(proxy):
            return upstream + url.removeprefix(proxy)
    return None


def _behind_serve(address: SplitResult, has_token: bool) -> str | None:
    name, _, rest = address.path[1:].partition("/")
    if not _receipts.get(_mount(address)):
        # A proxy on another machine always needs its token.
        if _VERSION.fullmatch(name) or not (has_token or _is_announced(address)):
            return None
        if is_providers_host(address.hostname or ""):
            return None
    base = NAMED[name].base_url if name in NAMED else None
    return f"{base}/{rest}" if base else address.geturl()


@lru_cache(128)
def _has_own_edits(settings: Settings) -> bool:
    """What the file and the variables say, a proxy on this machine has read too."""
    common = load_settings()
    return any(getattr(settings, name) != getattr(common, name) for name in _EDITING)


def _names_in(headers: Mapping[str, str]) -> list[str]:
    return headers.get(_RECEIPT_HEADER, "").split()


def _mount(address: SplitResult) -> str:
    return f"{address.netloc}/{address.path[1:].partition('/')[0]}"


def _is_announced(address: SplitResult, name: str = "") -> bool:
    if sys.platform == "linux" and is_loopback(address.hostname or ""):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            probe.connect(_sign_for(address.port or 80, name))
            return True
    return False


def _sign_for(port: int, name: str) -> str:
    return f"\0keepwarm-proxy-{port}{name and '-'}{name}"
