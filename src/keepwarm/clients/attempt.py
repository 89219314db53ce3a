"""One HTTP attempt through the engine, whatever the SDK. No fault of ours gets past this file."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from keepwarm.clients import finishing
from keepwarm.dialects import dialect_for
from keepwarm.engine.call import Call
from keepwarm.engine.hinting import HEADER_PREFIX, Hints, hints_for
from keepwarm.engine.replaying import is_subscription
from keepwarm.errors import BudgetExceeded
from keepwarm.runtime.outer import is_relayed

if TYPE_CHECKING:
    from keepwarm.runtime import Runtime

T = TypeVar("T")

CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")

# Inside `warm`: the calls that it has made.
warmed: ContextVar[list[Call] | None] = ContextVar("keepwarm_warmed", default=None)


class Message(NamedTuple):
    """A request, with its header names in lower case."""

    url: str
    headers: Mapping[str, str]
    body: bytes

    def rewrite_headers(self, headers: MutableMapping[str, str], before: "Message") -> None:
        """Apply only what differs from `before`, so the rest keep their case, order and repeats."""
        for name in before.headers.keys() - self.headers.keys():
            if name in headers:
                del headers[name]
        for name, value in self.headers.items():
            if before.headers.get(name) != value:
                if name in headers:  # botocore's headers append on assignment
                    del headers[name]
                headers[name] = value


class Hook(NamedTuple):
    """What `wrap` was given."""

    runtime: "Runtime"
    hints: Hints
    hint_headers: Mapping[str, str]  # taken out of the client's default headers

    def begin(self, request: Message, account: str | None = None) -> "Attempt":
        """Every request of every SDK starts here. Outside `warm`, raises only BudgetExceeded."""
        if any(name in request.headers for name in CREDENTIAL_HEADERS):
            account = None
        engine = self.runtime.engine
        parts = request.url, {**self.hint_headers, **request.headers}, request.body
        if (calls := warmed.get()) is not None and dialect_for(urlsplit(request.url).path):
            calls.append(engine.prepare_warming(*parts, hints=self.hints, account=account))
            return Attempt(request, calls[-1])
        if is_relayed(request.url):
            attempt = Attempt(request, None)
            hints = hints_for(parts[1], self.hints).as_headers()
            attempt.message = request._replace(headers={**attempt.message.headers, **hints})
            return attempt
        try:
            call = engine.prepare(*parts, hints=self.hints, account=account)
            return Attempt(request, call)
        except BudgetExceeded:
            raise
        except Exception as error:
            finishing.log_fault("preparing a call", error)
            return Attempt(request, None)

    def taking_hints_from(self, headers: Mapping[str, Any]) -> tuple["Hook", dict[str, Any]]:
        """Move hints out of a client's default headers, which its WebSockets send past our hook."""
        found = {name.lower(): value for name, value in headers.items() if is_hint(name)}
        merged = {**self.hint_headers, **found}
        kept = {name: value for name, value in merged.items() if isinstance(value, str)}
        return self._replace(hint_headers=kept), without_hints(headers)


class Attempt:
    """Send `message`, then report the reply. Dropping an attempt finishes it."""

    def __init__(self, original: Message, call: Call | None) -> None:
        self._ticket = object()
        self._call = call
        self._fell_back = False
        self.original = original
        self.filters_reply = False
        if call is None:
            self.message = original._replace(headers=without_hints(original.headers))
        else:
            self._adopt(call)

    def _adopt(self, call: Call) -> None:
        self.message = Message(call.url, lowered(call.headers), call.body)
        self._call = call
        if call.metered:
            finishing.track(self._ticket, call)

    def _ask(self, step: Callable[[Call], T], otherwise: T) -> T:
        if self._call is None or not self.is_open:
            return otherwise
        try:
            return step(self._call)
        except Exception as error:
            finishing.log_fault("reading a reply", error)
            self.finish()
            return otherwise

    @property
    def is_open(self) -> bool:
        return finishing.is_open(self._ticket)

    async def hold(self, is_async: bool) -> None:
        """Wait while a parallel call writes this one's prefix. `message` may then be another."""
        if self._call is None or self._call.replan is None:
            return
        loop = running_loop() if is_async else None
        if is_async and loop is None:
            return
        while await self._wait_once(loop):
            pass

    async def _wait_once(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        event: Any = threading.Event() if loop is None else asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                event.set() if loop is None else loop.call_soon_threadsafe(event.set)

        seconds = self._ask(lambda call: call.hold(wake), None)
        if seconds is None:
            return False
        if loop is None:
            event.wait(seconds)
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), seconds)
        self._ask(lambda call: self._adopt(call.again()), None)
        return bool(event.is_set())

    def ping_through(self, sender: Callable[[], object], sent: Mapping[str, str]) -> None:
        """Say, before `start`, how pings would be sent. `sent` are the headers that went out."""

        def offer(call: Call) -> None:
            if call.may_ping:
                # A client may add its token only as it sends.
                call.may_ping = not is_subscription(call.url, lowered(sent))
                call.sender = sender()

        self._ask(offer, None)

    def start(self, status: int, headers: Mapping[str, str], *, decoded: bool = False) -> None:
        """`decoded` says that the HTTP library has already undone the content encoding."""

        def start(call: Call) -> bool:
            seen = lowered(headers)
            if decoded:
                seen.pop("content-encoding", None)
            call.start(status, seen)
            return call.filters_reply

        self.filters_reply = self._ask(start, False)

    def fall_back(self) -> bool:
        """Whether the reply was a rejection, and `message` is now the one to send instead."""
        call = None if self._fell_back else self._ask(lambda call: call.fallback(), None)
        if call is not None:
            self._fell_back = True
            self._adopt(call)
        return call is not None

    def feed(self, chunk: bytes) -> bytes:
        return self._ask(lambda call: call.feed(chunk), chunk)

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """Around network I/O: a failure or a cancellation ends the attempt."""
        try:
            yield
        except BaseException:
            self.finish()
            raise

    def end(self) -> bytes:
        """The body is complete: finish, and return whatever `feed` held back."""
        rest = self._ask(lambda call: call.drain(), b"")
        self.finish()
        return rest

    def finish(self) -> None:
        finishing.finish(self._ticket)

    def __del__(self) -> None:
        if finishing is not None:  # modules are emptied at shutdown
            self.finish()


class Wire(Protocol):
    """A client's signer and HTTP settings, able to send any variant of one request."""

    is_async: bool

    async def send(self, attempt: Attempt) -> Any:
        """Send `attempt.message`, call `attempt.start`, and return the library's response."""

    async def discard(self, response: Any) -> None: ...

    def watch(self, response: Any, attempt: Attempt) -> Any:
        """The response for the SDK, whose body goes through `attempt` as it is read."""


async def exchange(attempt: Attempt, wire: Wire) -> Any:
    """The life of a request. It suspends only where `wire` does, so sync clients run it too."""
    with attempt.in_flight():
        await attempt.hold(wire.is_async)
        response = await wire.send(attempt)
        if attempt.fall_back():
            await wire.discard(response)
            response = await wire.send(attempt)
        return wire.watch(response, attempt) if attempt.is_open else response


async def settled(result: Any) -> Any:
    """The result of a method that is a coroutine on async clients and plain on sync ones."""
    return await result if isawaitable(result) else result


def run_now(steps: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine that never suspends, with no event loop."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value
    steps.close()
    raise RuntimeError("A synchronous client's HTTP library returned an awaitable.")


def running_loop() -> asyncio.AbstractEventLoop | None:
    """None under trio too, whose clients get no pings and are never held."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def is_hint(header: str) -> bool:
    return header.lower().startswith(HEADER_PREFIX)


def without_hints(headers: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in headers.items() if not is_hint(name)}


def drop_hints(headers: MutableMapping[str, Any]) -> None:
    for name in {name for name in headers if is_hint(name)}:
        del headers[name]


def lowered(headers: Mapping[str, Any]) -> dict[str, str]:
    return {
        name.lower(): value.decode("latin-1") if isinstance(value, bytes) else value
        for name, value in headers.items()
    }
