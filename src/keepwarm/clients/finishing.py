"""Finishes each call exactly once, however its reply is dropped.

An abandoned stream is closed by the garbage collector, which can interrupt any code, also code
that holds one of the engine's locks. Finishing there would deadlock, so another thread does it.
"""

import _thread
import atexit
import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from keepwarm.engine.call import Call
from keepwarm.forks import in_each_child
from keepwarm.runtime import flush

# How long closing a stream, or the program, waits for usage that is about to arrive.
GRACE_SECONDS = 0.25

_unfinished: dict[object, Call] = {}
_readers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_collecting_thread: int | None = None


def track(ticket: object, call: Call) -> None:
    _unfinished[ticket] = call


def is_open(ticket: object) -> bool:
    return ticket in _unfinished


def awaits_reply(ticket: object) -> bool:
    call = _unfinished.get(ticket)
    return call is not None and not call.is_answered


def finish(ticket: object) -> None:
    if not is_open(ticket):
        return
    if in_collector():
        # `threading` takes locks of its own. At shutdown no thread starts, and `_at_exit` finishes.
        with suppress(RuntimeError):
            _thread.start_new_thread(finish, (ticket,))
    elif (call := _unfinished.pop(ticket, None)) is not None:
        try:
            call.current.finish()
        except Exception as error:
            log_fault("recording a call", error)


def log_fault(during: str, error: Exception) -> None:
    # Only the type: an exception's message can quote a prompt or a key.
    logging.getLogger("keepwarm").warning(
        "%s while %s; the call goes on without keepwarm.", type(error).__name__, during
    )


def in_collector() -> bool:
    return _collecting_thread == _thread.get_ident()


def read_in_background(read: Callable[[], None]) -> threading.Thread:
    reader = threading.Thread(target=read, name="keepwarm-reader", daemon=True)
    reader.start()
    _readers.add(reader)
    return reader


def _note_collection(phase: str, _info: object) -> None:
    global _collecting_thread
    _collecting_thread = _thread.get_ident() if phase == "start" else None


def _at_exit() -> None:
    gc.callbacks.remove(_note_collection)
    readers = list(_readers)
    if not (_unfinished or readers):
        return
    deadline = time.monotonic() + GRACE_SECONDS
    for reader in readers:
        reader.join(max(0.0, deadline - time.monotonic()))
    for ticket in list(_unfinished):
        finish(ticket)
    flush(GRACE_SECONDS)  # for what they taught: their rows are safe already


gc.callbacks.append(_note_collection)
atexit.register(_at_exit)
in_each_child(_unfinished.clear)  # the calls in flight at a fork are the parent's to record
