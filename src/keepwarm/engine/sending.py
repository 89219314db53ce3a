"""The steps of sending a call: wait for a parallel one, send, and send again after a rejection.

They are a generator that does no I/O, so clients and the proxy can each wait and send their way.
"""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from keepwarm.engine.call import Call
from keepwarm.engine.parallel import Wake


class Wait(NamedTuple):
    """Until `wake` is called, or for so long. Answer with whether it was."""

    seconds: float


class Send(NamedTuple):
    """In place of any that was sent before. Answer with the reply's `Head`."""

    call: Call


class Head(NamedTuple):
    status: int
    headers: Mapping[str, str]


Steps = Generator[Wait | Send | None, Any, None]


def sending(call: Call, wake: Wake) -> Steps:
    """Yields None once the last reply is the one to pass on, through `call.current`."""
    while (seconds := call.hold(wake)) is not None:
        woken = yield Wait(seconds)
        call = call.again()
        if not woken:
            break
    call.start(*(yield Send(call)))
    while (instead := call.fallback()) is not None:
        call = instead
        call.start(*(yield Send(call)))
    yield None
