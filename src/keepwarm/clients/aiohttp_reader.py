"""Meters the body of an aiohttp response as the program reads it.

This is a file of its own so that aiohttp is imported only in programs that use it.
"""

import asyncio
from typing import Any

from aiohttp import StreamReader
from aiohttp.base_protocol import BaseProtocol

from keepwarm.clients.attempt import Attempt


class Reader(StreamReader):
    """Every way to read waits in `_wait`, so that is where it takes the real reader's bytes."""

    def __init__(self, real: StreamReader, attempt: Attempt) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(_Unpaused(loop), real.get_read_buffer_limits()[0], loop=loop)
        self._real, self._attempt = real, attempt

    async def _wait(self, func_name: str) -> None:
        with self._attempt.in_flight():
            chunk = await self._real.readany()
        self.feed_data(self._attempt.feed(chunk))
        if self._real.at_eof():
            self.feed_data(self._attempt.end())
            self.feed_eof()
        await self._attempt.recorded()

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        # How a response tells its reader that it was closed or released.
        self._attempt.finish()
        self._real.set_exception(*args, **kwargs)
        super().set_exception(*args, **kwargs)


class _Unpaused(BaseProtocol):
    """The real reader already holds back a connection that sends faster than it is read."""

    def pause_reading(self) -> None:
        pass

    def resume_reading(self, *args: Any, **kwargs: Any) -> None:
        pass
