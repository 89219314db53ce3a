"""Hints: what a caller knows about its calls that the request does not say, such as the tenant.

A `hints` block is kept in a context variable, so the tasks that it starts inherit it. That is not
enough for a generator, which runs in the context of whoever steps it. A block that is open across a
`yield` would leak to the consumer, and be missing from a step taken in another thread. So a
generator's blocks are also filed under its frame, and a call looks for that frame on its stack.
"""

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from opcode import opmap
from types import FrameType
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from msgspec import Struct
from msgspec.structs import asdict, astuple, force_setattr, replace

HEADER_PREFIX = "x-keepwarm-"

F = TypeVar("F", bound=Callable[..., Any])

# Functions that enter a block for other code, as `contextmanager` and pytest's fixtures do.
# A generator that one of them steps yields to the body of the block, and not to a consumer.
_ENTERING = {"__enter__", "__aenter__", "enter_context", "call_fixture_func"}
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Hints(Struct, frozen=True):
    session: str | None = None
    tenant: str | None = None
    stable_prefix: str | None = None
    cache: bool | None = None
    label: str | None = None
    # A wrapped client finds these two itself, and tells them to a keepwarm proxy like the rest.
    site: str | None = None
    framework: str | None = None

    def __post_init__(self) -> None:
        # Ids often come as UUIDs or integers, which no ledger or budget key would take.
        for name in "session", "tenant", "label":
            if (value := getattr(self, name)) is not None:
                force_setattr(self, name, str(value))

    def over(self, other: "Hints") -> "Hints":
        """These hints, with their gaps filled from `other`."""
        if self is NO_HINTS:
            return other
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Hints(*(theirs if ours is None else ours for ours, theirs in pairs))

    def as_headers(self) -> dict[str, str]:
        return {
            HEADER_PREFIX + name.replace("_", "-"): quote(str(value), errors="replace")
            for name, value in asdict(self).items()
            if value is not None
        }


NO_HINTS = Hints()


class _Block:
    """Hints that hold for a whole context, and for the contexts that are copied from it."""

    def __init__(self, hints: Hints) -> None:
        self.covers = _running_blocks()  # entered inside these, so its own hints win over theirs
        self.hints = hints.over(_merged(self.covers))
        self.is_void = False  # it ended, but could not be taken out of the context where it began

    def over(self, outer: Hints) -> Hints:
        return outer if self.is_void else self.hints.over(outer)


class _GeneratorBlock(_Block):
    """Hints that hold for a generator's own code, and not for its consumer."""

    def __init__(self, hints: Hints, frame: FrameType) -> None:
        self.hints, self.covers, self.is_void = hints, [], False
        self.frame: FrameType | None = frame
        self._token = _probe.set(None)

    def over(self, outer: Hints) -> Hints:
        """For a task or thread that inherited this block, from the generator or its consumer.

        It is taken for the generator's while the generator is in the middle of a step. That is
        not proof, so a call for which two tenants are named gets neither.
        """
        frame = self.frame
        if frame is None or not _is_mid_step(frame) or self._began_in_this_context():
            return outer
        hints = self.hints.over(outer)
        return hints if outer.tenant in (None, hints.tenant) else replace(hints, tenant=None)

    def _began_in_this_context(self) -> bool:
        try:
            _probe.reset(self._token)
        except (ValueError, RuntimeError):
            return False
        self._token = _probe.set(None)
        return True


_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("keepwarm_hints", default=())
_probe: ContextVar[None] = ContextVar("keepwarm_probe")  # only a token's own context can reset it
_in_generators: dict[FrameType, list[_Block]] = {}


class hints:
    """Describe the calls made inside a `with` block, or inside a decorated function or generator.

    - `session`, `tenant` and `label` name the piece of work, the customer and the feature or
      release. Reports group by all three, and budgets can limit the first two.
    - `stable_prefix` is the opening of the system text that never changes, to be cached by itself.
    - `cache=True` caches the whole prompt, and `cache=False` adds no caching to it.

    An inner block adds to an outer one. Hints reach asyncio tasks, but not thread pools.
    """

    def __init__(
        self,
        *,
        session: str | None = None,
        tenant: str | None = None,
        label: str | None = None,
        stable_prefix: str | None = None,
        cache: bool | None = None,
    ) -> None:
        self._hints = Hints(session, tenant, stable_prefix, cache, label)
        self._block: _Block | None = None

    def __enter__(self) -> None:
        if self._block is not None:
            raise RuntimeError("This block is already open. Call keepwarm.hints() for each one.")
        frames = _frames_entering(sys._getframe(1))
        owner = frames[-1]
        in_generator = owner.f_code.co_flags & _GENERATOR
        block = _GeneratorBlock(self._hints, owner) if in_generator else _Block(self._hints)
        self._block, self._frames = block, [f for f in frames if f.f_code.co_flags & _GENERATOR]
        for frame in self._frames:
            _in_generators.setdefault(frame, []).append(block)
        self._token = _blocks.set((*(each for each in _blocks.get() if not each.is_void), block))

    def __exit__(self, *error: object) -> None:
        block, self._block = cast(_Block, self._block), None
        while self._frames:
            frame = self._frames.pop()
            _in_generators[frame].remove(block)
            if not _in_generators[frame]:
                del _in_generators[frame]
        if isinstance(block, _GeneratorBlock):
            block.frame, block.is_void = None, True
        others = tuple(each for each in _blocks.get() if each is not block)
        try:
            _blocks.reset(self._token)
        except ValueError:  # it began in another context
            block.is_void = True
        else:
            _blocks.set(others)  # blocks in generators can end in any order

    def __call__(self, function: F) -> F:
        # Frameworks ask what kind of function they were given, so the wrapper is of the same kind.
        for is_function, _, wrapper in _RUN_LATER:
            if is_function(function):
                return cast(F, wraps(function)(wrapper(self._hints, function)))
        return cast(F, wraps(function)(_hinted_function(self._hints, function)))


def _frames_entering(frame: FrameType) -> list[FrameType]:
    """From the frame that enters a block, up to the frame whose code the block encloses."""
    frames = [frame]
    while (caller := frame.f_back) is not None:
        is_helper = frame.f_code.co_flags & _GENERATOR and caller.f_code.co_name in _ENTERING
        if not is_helper and frame.f_code.co_name not in _ENTERING:
            break
        frames.append(frame := caller)
    return frames


def _running_blocks() -> list[_Block]:
    """The open blocks of the generators on this stack, the outermost first."""
    blocks: list[_Block] = []
    frame = sys._getframe(1) if _in_generators else None
    while frame is not None:
        blocks[:0] = _in_generators.get(frame, ())
        frame = frame.f_back
    return blocks


def _is_mid_step(frame: FrameType) -> bool:
    """Whether a generator is running or awaiting, as opposed to paused at a `yield`."""
    if frame.f_back is not None:
        return True
    # A paused frame is at a RESUME or just before one, whose argument is 3 after an `await`.
    code = frame.f_code.co_code[frame.f_lasti :]
    return any(code[at] == opmap["RESUME"] and code[at + 1] & 3 == 3 for at in (0, 2) if code[at:])


def _merged(blocks: list[_Block]) -> Hints:
    merged = NO_HINTS
    for block in blocks:
        merged = block.hints.over(merged)
    return merged


def _in_force() -> Hints:
    inherited, running = NO_HINTS, _running_blocks()
    for block in _blocks.get():
        inherited = block.over(inherited)
        if block.covers and not block.is_void:
            running = [each for each in running if each not in block.covers]
    return _merged(running).over(inherited)


@contextmanager
def _step(hints: Hints, left_open: list[_Block]) -> Iterator[None]:
    """One run of decorated code. The blocks that it leaves open are put aside for its next."""
    outer = (*_blocks.get(), _Block(hints))
    token = _blocks.set((*outer, *left_open))
    try:
        yield
    finally:
        left_open[:] = [block for block in _blocks.get() if block not in outer]
        with suppress(ValueError):  # the collector closes a coroutine in any context
            _blocks.reset(token)


def _hinted_function(hints: Hints, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _step(hints, []):
            result = function(*args, **kwargs)
        # Another decorator may have hidden what kind of function it is.
        for _, is_result, wrapper in _RUN_LATER:
            if is_result(result):
                return wrapper(hints, lambda: result)()
        return result

    return call


def _hinted_coroutine(hints: Hints, function: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with _step(hints, []):
            return await function(*args, **kwargs)

    return call


def _hinted_generator(hints: Hints, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        steps = function(*args, **kwargs)
        left_open: list[_Block] = []
        resume, value = steps.send, None
        while True:
            try:
                with _step(hints, left_open):
                    item = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = steps.send, (yield item)
            except BaseException as error:
                resume, value = steps.throw, error

    return call


def _hinted_async_generator(hints: Hints, function: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps = function(*args, **kwargs)
        left_open: list[_Block] = []
        resume, value = steps.asend, None
        while True:
            try:
                with _step(hints, left_open):
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = steps.asend, (yield item)
            except GeneratorExit:
                with _step(hints, left_open):
                    await steps.aclose()
                raise
            except BaseException as error:
                resume, value = steps.athrow, error

    return call


# Code that runs after its function has returned: how to tell the function and its result.
_RUN_LATER: tuple[tuple[Callable[..., Any], ...], ...] = (
    (inspect.iscoroutinefunction, inspect.iscoroutine, _hinted_coroutine),
    (inspect.isgeneratorfunction, inspect.isgenerator, _hinted_generator),
    (inspect.isasyncgenfunction, inspect.isasyncgen, _hinted_async_generator),
)


def for_upstream(headers: Mapping[str, str]) -> dict[str, str]:
    """`headers` less the hints, but for any that the caller's signature covers."""
    lowered = {name.lower(): value for name, value in headers.items()}
    sealed = signed_headers(lowered)
    return {
        name: value
        for name, value in headers.items()
        if not name.lower().startswith(HEADER_PREFIX) or name.lower() in sealed
    }


def hints_for(lowered_headers: Mapping[str, str], defaults: Hints) -> Hints:
    """The nearest source wins: a call's headers, then the enclosing block, then `defaults`."""
    given = {
        name.removeprefix(HEADER_PREFIX): unquote(value)
        for name, value in lowered_headers.items()
        if name.startswith(HEADER_PREFIX)
    }
    if not given:
        return _in_force().over(defaults)
    cache = given.get("cache")
    return Hints(
        given.get("session"),
        given.get("tenant"),
        given.get("stable-prefix"),
        None if cache is None else cache.strip().lower() not in ("0", "false", "no", "off"),
        given.get("label"),
        given.get("site"),
        given.get("framework"),
    ).over(_in_force().over(defaults))


def signed_headers(headers: Mapping[str, str]) -> list[str]:
    return headers.get("authorization", "").partition("SignedHeaders=")[2].split(",")[0].split(";")
