"""Sends a ping through the same HTTP client and credentials as the call that it follows."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakKeyDictionary, ref

from keepwarm.clients.attempt import Attempt, Message, lowered, run_now, running_loop, settled
from keepwarm.engine.call import Call
from keepwarm.runtime.errands import Errands

Post = Callable[[Attempt], Coroutine[Any, Any, None]]  # sends `attempt.message`, reads the reply
TokenSource = Callable[[], Any]  # gives a bearer token or None, or a coroutine that does

_WAYS = "_keepwarm_pings"


class Sender:
    """Called on a thread of the ping's own. An async client's ping moves to that client's loop.

    `pool` is the HTTP client that has the connections, and a planned ping must not keep it open.
    `post` and `token` lead back to it, so they are stored on it, and are freed with it.
    """

    def __init__(
        self, pool: object, post: Post, *, is_async: bool, token: TokenSource | None = None
    ) -> None:
        vars(pool).setdefault(_WAYS, WeakKeyDictionary())[self] = post, token
        self._pool = ref(pool)
        self._is_async = is_async
        self._loop = running_loop() if is_async else None

    def __call__(self, ping: Call) -> None:
        if not self._is_async:
            run_now(self._send(ping))
        elif self._loop is not None and self._loop.is_running():
            steps = self._send(ping)
            try:
                asyncio.run_coroutine_threadsafe(steps, self._loop)
            except RuntimeError:  # the loop has just closed
                steps.close()
                ping.withdraw()
        else:
            ping.withdraw()

    async def _send(self, ping: Call) -> None:
        attempt = None
        if self._is_async:
            ping.run_errand = Errands().start
        try:
            headers = lowered(ping.headers)
            pool = self._pool()
            if pool is None or getattr(pool, "is_closed", False) or getattr(pool, "closed", False):
                return
            post, get_token = vars(pool)[_WAYS][self]
            bearer = headers.get("authorization", "").startswith("Bearer ")
            if bearer and get_token and (token := await settled(get_token())):
                ping.headers = headers | {"authorization": f"Bearer {token}"}
            if not ping.is_late:  # as it is when the loop was blocked, or stood still
                attempt = Attempt(Message(ping.url, headers, ping.body), ping)
                attempt.leave({})
                with attempt.in_flight():
                    await attempt.hold()
                    await post(attempt)
        except Exception as error:
            logging.getLogger("keepwarm").warning("A ping failed (%s).", type(error).__name__)
        finally:
            if attempt is None:
                ping.withdraw()
            else:
                attempt.end()
