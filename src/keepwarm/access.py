"""Who may use the proxy or the dashboard.

A server on any address but loopback needs a token. Requests from other web sites are refused.
"""

import os
import socket
from collections.abc import Iterable, Mapping
from hmac import compare_digest
from ipaddress import ip_address
from typing import NamedTuple

from keepwarm.errors import ConfigError, KeepwarmError

TOKEN_HEADER = "x-keepwarm-token"  # not `authorization`, which carries the provider's key


class Denial(NamedTuple):
    status: int
    reason: str


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or (_is_address(host) and ip_address(host).is_loopback)


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and its URL."""
    family, form = (socket.AF_INET6, "[{}]:{}") if ":" in host else (socket.AF_INET, "{}:{}")
    try:
        bound = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else "no such address"
        raise KeepwarmError(
            f"Cannot listen on {form.format(host, port)}: {why}. Try another --port or --host."
        ) from None
    return bound, f"http://{form.format(*bound.getsockname()[:2])}"


class Access:
    """The rules for a server bound to `bind`."""

    def __init__(
        self,
        bind: str,
        *,
        token: str | None = None,
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
    ) -> None:
        self._exposed = not is_loopback(bind)
        if self._exposed and not token:
            raise ConfigError(
                f"{bind!r} is not a loopback address, so it needs an access token: set "
                f"KEEPWARM_PROXY__TOKEN, and have clients send it as {TOKEN_HEADER}."
            )
        self._token = token.encode() if token else None
        self._hosts = set(map(_name_in, ("localhost", "127.0.0.1", "::1", bind, *hosts))) - {""}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    def denial(self, headers: Mapping[str, str]) -> Denial | None:
        """Why a request is refused, if it is. `headers` must find names in lower case."""
        host = headers.get("host", "")
        if not self._is_ours(_name_in(host)):
            return Denial(
                403,
                "The Host header does not name this server. "
                "If the name is yours, add it to proxy.allowed_hosts.",
            )
        if self._is_from_another_site(headers, host.lower()):
            if headers.get("sec-fetch-mode") == "navigate":  # a link has no origin to allow
                return Denial(
                    403,
                    "A link from another site cannot open this page, and reloading will not help. "
                    "Copy the address, and paste it into a new tab.",
                )
            return Denial(
                403,
                "Requests from other web pages are refused. "
                "If the page is yours, add its origin to proxy.allowed_origins.",
            )
        if self._token is not None:
            given = headers.get(TOKEN_HEADER, "").encode(errors="replace")
            if not compare_digest(given, self._token):
                return Denial(401, f"The access token is missing or wrong. Send {TOKEN_HEADER}.")
        return None

    def _is_ours(self, name: str) -> bool:
        # Another site can point its own name at us, but it cannot own a bare address.
        return name in self._hosts or (_is_address(name) if self._exposed else is_loopback(name))

    def _is_from_another_site(self, headers: Mapping[str, str], host: str) -> bool:
        if (origin := headers.get("origin")) is None:  # as when a page loads us as an image
            return headers.get("sec-fetch-site") in ("cross-site", "same-site")
        return origin.lower() not in (f"http://{host}", f"https://{host}", *self._origins)


def _name_in(authority: str) -> str:
    name, colon, port = authority.rpartition(":")
    has_port = colon and port.isdigit() and (":" not in name or name.endswith("]"))
    return (name if has_port else authority).strip("[]").lower()


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
