"""Kept-alive connections, and how to tell one that had gone stale from a call that failed."""

import asyncio
import time
from contextvars import ContextVar
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

# Seconds. A server that has closed a socket says so within one round trip, from anywhere on earth.
ROUND_TRIP = 0.5


class _Counting(ResponseHandler):
    received = 0

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        super().data_received(data)


class Attempt:
    """Watches the next request that this task sends through a `Pool`."""

    def __init__(self) -> None:
        self.connection: _Counting | None = None
        self.received_before = 0
        self.began = time.monotonic()
        _attempt.set(self)

    @property
    def met_stale_socket(self) -> bool:
        """Whether its socket had carried an earlier reply, and failed at once with none of this.

        A socket that failed later was open, so the provider may bill the request.
        """
        if self.connection is None or time.monotonic() - self.began >= ROUND_TRIP:
            return False
        return 0 < self.received_before == self.connection.received


_attempt: ContextVar[Attempt] = ContextVar("attempt")


class Pool(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # aiohttp's errors do not say whether a reply had begun.
        protocol: type[ResponseHandler] = _Counting
        self._factory = partial(protocol, loop=asyncio.get_running_loop())

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        if isinstance(protocol := connection.protocol, _Counting):
            attempt = _attempt.get()
            attempt.connection, attempt.received_before = protocol, protocol.received
        return connection
