"""Logs keepwarm's own errors, once each and with no text from the request.

It also tells whether an HTTP library's error came before the request was sent.
"""

import logging
from collections.abc import Callable
from pathlib import PurePath
from traceback import walk_tb
from typing import Generic, TypeVar

log = logging.getLogger("keepwarm")

F = TypeVar("F", bound=Callable[..., object])

# By name, since httpx, aiohttp and botocore each have their own, and none may be imported here.
_BEFORE_SENDING = frozenset(
    (
        *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"),
        *("ClientConnectorError", "ClientHttpProxyError", "ConnectionTimeoutError"),
        *("ConnectTimeoutError", "EndpointConnectionError", "ProxyConnectionError"),
        *("ConnectionRefusedError", "SSLCertVerificationError", "gaierror"),
    )
)
# Where those libraries wait for a connection. An error of any kind that comes from there, such
# as a cancellation, is from before the request.
_CONNECTING = frozenset(
    (
        *("PoolRequest.wait_for_connection", "AsyncPoolRequest.wait_for_connection"),
        *("HTTPConnection._connect", "AsyncHTTPConnection._connect"),
        *("BaseConnector.connect", "HTTPConnection._new_conn"),
    )
)


def never_left(error: BaseException) -> bool:
    """Whether a request failed before any of it was sent, so that it cannot have been billed."""
    causes = list(filter(None, (error, error.__cause__ or error.__context__)))
    kinds = {kind.__name__ for each in causes for kind in type(each).__mro__}
    frames = (frame for each in causes for frame, _ in walk_tb(each.__traceback__))
    places = {frame.f_code.co_qualname for frame in frames}
    return bool(kinds & _BEFORE_SENDING or places & _CONNECTING)


def gave_up(error: BaseException) -> bool:
    """Whether the caller stopped waiting, by a timeout, a cancellation or an interrupt."""
    return not isinstance(error, Exception) or "Timeout" in type(error).__name__


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, message: str) -> None:
        level = logging.DEBUG if message in self._given else logging.WARNING
        if len(self._given) < 1000:
            self._given.add(message)
        log.log(level, "%s", message)

    def fault(self, consequence: str, error: BaseException) -> None:
        # An exception's own message may quote a prompt, so only its type and place are given.
        place, trace = "", error.__traceback__
        while trace is not None:
            place = f" at {PurePath(trace.tb_frame.f_code.co_filename).name}:{trace.tb_lineno}"
            trace = trace.tb_next
        self.once(f"{consequence} ({type(error).__name__}{place}).")


class Listeners(Generic[F]):
    """Callbacks that are not ours, so one that fails harms nothing else."""

    def __init__(self, notices: Notices, consequence: str) -> None:
        self._notices, self._consequence = notices, consequence
        self._callbacks: dict[object, F] = {}

    def add(self, callback: F) -> Callable[[], None]:
        """Returns the way to remove it."""
        self._callbacks[token := object()] = callback

        def remove() -> None:
            self._callbacks.pop(token, None)

        return remove

    def tell(self, *news: object) -> None:
        for callback in self._callbacks.copy().values():
            try:
                callback(*news)
            except Exception as error:
                self._notices.fault(self._consequence, error)
