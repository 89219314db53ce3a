"""Takes one HTTP request of any SDK through the engine. An SDK's retry is another attempt.

An error inside keepwarm is caught here and logged, and the call goes on without keepwarm.
"""

import asyncio
from collections.abc import Callable, Container, Coroutine, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast
from urllib.parse import urlsplit

from msgspec.structs import replace

from keepwarm.access import TOKEN_HEADER
from keepwarm.clients import ambient, finishing
from keepwarm.clients.sites import current_site
from keepwarm.engine.call import Call
from keepwarm.engine.faults import never_left
from keepwarm.engine.hinting import HEADER_PREFIX, NO_HINTS, Hints
from keepwarm.engine.parsing import is_subscription
from keepwarm.engine.sending import Head, Send, Wait, sending
from keepwarm.errors import BudgetExceeded
from keepwarm.formats import dialect_for
from keepwarm.runtime.errands import Alarm, Errands
from keepwarm.runtime.outer import note_reply, relayed

if TYPE_CHECKING:
    from keepwarm.runtime import Runtime

T = TypeVar("T")

CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")

# Inside `warm`: the calls that it has made.
warmed: ContextVar[list[Call] | None] = ContextVar("keepwarm_warmed", default=None)
# The ticket of the attempt that this context sent last.
_sent: ContextVar[object] = ContextVar("keepwarm_sent", default=None)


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
    layers: ambient.Layers = ()  # the settings that `runtime` was made from

    def begin(
        self, request: Message, account: str | None = None, *, is_async: bool = False
    ) -> "Attempt":
        """Every request of every SDK starts here. Outside `warm`, raises only BudgetExceeded.

        With `is_async`, that waits for `Attempt.admit`.
        """
        if any(name in request.headers for name in CREDENTIAL_HEADERS):
            account = None
        under, headers = ambient.current, request.headers
        if under is None and self is EVERYWHERE:
            return Attempt(request, None)
        hints = self.hints.over(under.hints) if under else self.hints
        parts, loop = (request.url, headers, request.body), running_loop() if is_async else None
        options: dict[str, Any] = {"account": account, "admit": loop is None}
        calls = warmed.get()
        if calls is not None and not dialect_for(urlsplit(request.url).path):
            calls = None
        try:
            site, framework = current_site()
            options["hints"] = replace(hints, site=site, framework=framework)
            engine = (under.runtime_under(self.layers) if under else self.runtime).engine
            options["relayed"] = relayed(request.url, headers, engine.settings)
            if calls is None:
                call = engine.prepare(*parts, **options, defer=loop is not None)
            else:
                call = engine.prepare_warming(*parts, **options)
        except Exception as error:
            if calls is not None or isinstance(error, BudgetExceeded):
                raise
            finishing.log_fault("preparing a call", error)
            return Attempt(request, None)
        if calls is not None:
            calls.append(call)
        return Attempt(request, call, loop, may_wait=loop is not None or not is_async)


# For a client that only `instrument` reaches. It adds nothing to what that was given.
EVERYWHERE = Hook(cast("Runtime", None), NO_HINTS)


class Attempt:
    """Send `message`, then report the reply. Dropping an attempt finishes it."""

    def __init__(
        self,
        original: Message,
        call: Call | None,
        loop: asyncio.AbstractEventLoop | None = None,
        may_wait: bool = True,
    ) -> None:
        """With `loop`, the budgets' store is used from a thread."""
        self._ticket = object()
        self.original = original
        self.message = original._replace(headers=without_hints(original.headers))
        self.filters_reply = False
        self._call = call
        self._errands = Errands() if loop else None
        self._may_wait = may_wait
        self._step: Wait | Send | None = None
        if call is not None:
            self._alarm = Alarm(loop)
            self._steps = sending(call, self._alarm.ring)
            self._adopt(call)

    def _adopt(self, call: Call) -> None:
        self.message = Message(call.url, lowered(call.headers), call.body)
        self._call = call
        call.unsent = True
        if self._errands is not None:
            self._errands.take(call)
        if call.metered:
            finishing.track(self._ticket, call)

    def _advance(self, answer: object = None) -> None:
        self._step = step = self._ask(lambda _: self._steps.send(answer), None)
        if isinstance(step, Send) and step.call is not self._call:
            self._adopt(step.call)

    async def admit(self) -> None:
        """For an async client: take the call's hold off the loop, or raise BudgetExceeded."""
        hold = self._call.budget_hold if self._call else None
        if self._errands is not None and hold is not None and hold.taken_at is None:
            with self.in_flight():
                self._errands.start(hold.take)
                await self._errands.done()

    async def edit(self) -> None:
        """For an async client: mark a batch off the loop. `message` may then be another."""
        if (call := self._call) is not None and call.slow_edit is not None:
            await asyncio.to_thread(call.slow_edit)
            self._adopt(call)

    async def recorded(self) -> None:
        """After `finish`: wait for the budgets, so that the caller's next call finds them right."""
        if self._errands is not None:
            await self._errands.done()

    def leave(self, headers: MutableMapping[str, Any]) -> None:
        """The request is about to be sent with `headers`, which may have gained hints again."""
        drop_hints(headers, keep=self.message.headers)  # it has some for a keepwarm proxy
        _sent.set(self._ticket)
        if self._call is not None:
            self._call.unsent = False

    def _ask(self, step: Callable[[Call], T], otherwise: T) -> T:
        return self._try(step, otherwise) if self.is_open else otherwise

    def _try(self, step: Callable[[Call], T], otherwise: T) -> T:
        if self._call is None:
            return otherwise
        try:
            return step(self._call)
        except Exception as error:
            finishing.log_fault("reading a reply", error)
            self.finish()
            self._call = None
            return otherwise

    @property
    def is_open(self) -> bool:
        return finishing.is_open(self._ticket)

    async def hold(self) -> None:
        """Wait while a parallel call writes this one's prefix. `message` may then be another."""
        self._advance()
        while isinstance(self._step, Wait):
            self._advance(self._may_wait and await self._alarm.wait(self._step.seconds))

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
        seen = lowered(headers)
        if decoded:
            seen.pop("content-encoding", None)
        if (call := self._call) is not None and self._step is not None:
            call.unsent = False
            self._advance(Head(status, seen))
            self.filters_reply = call.filters_reply
            note_reply(call.url, status, seen)

    def fall_back(self) -> bool:
        """After `start`: whether that was a rejection, and `message` is now the one to send."""
        return self._step is not None

    def feed(self, chunk: bytes) -> bytes:
        """A reply's last event finishes the attempt, so its row is safe before it is passed on."""
        passed = self._try(lambda call: call.pass_on(chunk), chunk)
        if self._call is not None and self._call.ended:
            self.finish()
        return passed

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """Around network I/O: a failure or a cancellation ends the attempt."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException | None) -> None:
        if self._call is not None and error is not None and not self._call.is_answered:
            self._call.unsent = self._call.unsent or never_left(error)
        self.finish()

    def end(self) -> bytes:
        """The body is complete: finish, and return whatever `feed` held back."""
        rest = self._try(lambda call: call.pass_on(b"", is_last=True), b"")
        self.finish()
        return rest

    def finish(self) -> None:
        finishing.finish(self._ticket)

    def __del__(self) -> None:
        if finishing is not None:  # modules are emptied at shutdown
            self.finish()


class Wire(Protocol):
    """A client's signer and HTTP settings, able to send any variant of one request."""

    async def send(self, attempt: Attempt) -> Any:
        """Send `attempt.message`, call `attempt.start`, and return the library's response."""

    async def discard(self, response: Any) -> None: ...

    def watch(self, response: Any, attempt: Attempt) -> Any:
        """The response for the SDK, whose body goes through `attempt` as it is read."""


async def exchange(attempt: Attempt, wire: Wire) -> Any:
    """The life of a request. It suspends only where `wire` does, so sync clients run it too."""
    await attempt.admit()
    try:
        with attempt.in_flight():
            await attempt.edit()
            await attempt.hold()
            response = await wire.send(attempt)
            while attempt.fall_back():
                await wire.discard(response)
                response = await wire.send(attempt)
            response = wire.watch(response, attempt) if attempt.is_open else response
    except Exception:  # a retry may follow at once; a cancellation waits for nothing
        await attempt.recorded()
        raise
    await attempt.recorded()
    return response


def is_being_sent() -> bool:
    """For a hook in an HTTP library: whether the request in hand has an attempt already."""
    return finishing.awaits_reply(_sent.get())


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
    return header.lower().startswith(HEADER_PREFIX) and header.lower() != TOKEN_HEADER


def without_hints(headers: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in headers.items() if not is_hint(name)}


def drop_hints(headers: MutableMapping[str, Any], keep: Container[str] = ()) -> None:
    for name in {name for name in headers if is_hint(name) and name.lower() not in keep}:
        del headers[name]


def lowered(headers: Mapping[str, Any]) -> dict[str, str]:
    return {
        name.lower(): value.decode("latin-1") if isinstance(value, bytes) else value
        for name, value in headers.items()
    }
