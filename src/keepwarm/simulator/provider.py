"""The simulated provider: read a request, bill it against the cache, and answer."""

import importlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from math import ceil
from random import Random
from types import ModuleType
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest as digest

from keepwarm.providers.rules import Control, Lifetime, TokenRates
from keepwarm.simulator import thinking
from keepwarm.simulator.batches import Batches, is_batch_path
from keepwarm.simulator.billing import Bill, Total
from keepwarm.simulator.cache import Cache, Charge, Visit
from keepwarm.simulator.prompt import Json, Prompt, Refusal
from keepwarm.simulator.route import Route, account, route_for, rules_of
from keepwarm.simulator.wire import FORMATS, frames
from keepwarm.simulator.wire.answer import Answer, Reply, Request, ToolCall, json_reply, reply_of
from keepwarm.simulator.wire.anthropic import Threads

Script = Callable[[Json], str | ToolCall | Sequence[str | ToolCall] | None]

DEFAULT_TEXT = "This is a simulated reply."
KEPT_BILLS = 100_000


class Faults(msgspec.Struct, frozen=True, kw_only=True):
    """Ways in which a provider breaks its own rules. It still bills every write."""

    evictions: float = 0.0  # the share of calls that find their entries gone; at 1, none reads
    lifetime: float = 1.0  # the share of its stated lifetime that an entry lasts
    caches: int = 1  # each call lands on one of so many separate caches, at random


class Simulator:
    """Stands in for every provider at once; the path picks the dialect. Thread-safe.

    `bytes_per_token` replaces the model family's token rates and overheads with one rate.
    `reply` gets each decoded request, and returns text, a `ToolCall`, a list of those, or None
    for the default. `latency` is the time until a reply begins and its writes can be read.
    `batch_hit_rate` is the share of a batch's requests that can read the cache at all.
    `faults` may be set, and set back to None, at any time. `seed` fixes what is left to chance.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.time,
        *,
        bytes_per_token: float | None = None,
        reply: Script | None = None,
        latency: float = 0.0,
        batch_hit_rate: float = 1.0,
        seed: int = 0,
    ) -> None:
        if bytes_per_token is not None and not bytes_per_token > 0:
            raise ValueError("bytes_per_token must be more than 0")
        if not latency >= 0:
            raise ValueError("latency must be 0 or more")
        if not 0 <= batch_hit_rate <= 1:
            raise ValueError("batch_hit_rate must be from 0 to 1")
        self.latency = latency
        self.faults: Faults | None = None
        self._batch_hit_rate, self._luck = batch_hit_rate, Random(seed)
        self._batches = Batches(clock)
        self.bills: list[Bill] = []  # at least the latest KEPT_BILLS; `total` covers all
        self._clock = clock
        self._script = reply
        self._rates = (
            TokenRates(prose=bytes_per_token, tools=bytes_per_token) if bytes_per_token else None
        )
        self._caches: defaultdict[int, Cache] = defaultdict(Cache)
        self._threads = Threads()
        self._dropped = Total()
        self._serials = count(1)
        self._lock = threading.Lock()

    def respond(self, url: str, headers: Mapping[str, str], body: bytes) -> Reply:
        """Answer one request, without waiting. `url` may be a bare path. No body means a GET."""
        headers = {name.lower(): value for name, value in headers.items()}
        is_batch = is_batch_path(url)
        route = Route("anthropic") if is_batch else route_for(url)
        if route is None:
            refusal = Refusal("The simulator serves no API at this path", 404)
            return _refused(Route("openai-chat"), refusal)
        serve = partial(self._serve, route, url, headers, batch=is_batch)
        try:
            return self._batches.respond(url, headers, body, serve) if is_batch else serve(body)
        except Refusal as refusal:
            return _refused(route, refusal)

    def total(self) -> Total:
        """The sum of the bills of every call so far."""
        with self._lock:
            dropped, bills = self._dropped, self.bills[:]
        return dropped.plus(bills)

    def serve(self, port: int = 0, *, chunk_delay: float = 0.0) -> AbstractContextManager[str]:
        """Listen on loopback in a background thread, and give the base URL."""
        from keepwarm.simulator.server import serving

        return serving(self, port, chunk_delay)

    def transport(self, httpx: ModuleType | None = None) -> Any:
        """A transport for sync and async clients of `httpx2`, or of the module given."""
        module: Any = httpx or importlib.import_module("httpx2")

        class Chunks(module.SyncByteStream, module.AsyncByteStream):  # type: ignore[misc]
            def __init__(self, chunks: list[bytes]) -> None:
                self.chunks = chunks

            def __iter__(self) -> Iterator[bytes]:
                yield from self.chunks

            async def __aiter__(self) -> Any:
                for chunk in self.chunks:
                    yield chunk

        def handle(request: Any) -> Any:
            reply = self.respond(str(request.url), request.headers, request.content)
            return module.Response(reply.status, headers=reply.headers, stream=Chunks(reply.chunks))

        return module.MockTransport(handle)

    def _serve(
        self, route: Route, url: str, headers: dict[str, str], body: bytes, batch: bool
    ) -> Reply:
        owner = account(url, headers)
        request, prompt = self._read(route, owner, headers, body)
        if batch and (request.streams or prompt.warms_only):
            raise Refusal("A request in a batch cannot stream, or have max_tokens: 0")
        wire = FORMATS[request.route.dialect]
        if route.counts:
            tokens = ceil(sum(block.tokens for block in prompt.blocks)) + ceil(prompt.trailing)
            return json_reply({FORMATS[route.dialect].COUNT_FIELD: tokens})

        signed = prompt.thinks or prompt.rules.binds_thinking
        signature = thinking.check_and_sign(prompt) if signed else ""
        text, calls = self._compose(request, prompt)
        size = len(text.encode()) + (len(msgspec.json.encode(calls)) if calls else 0)
        output = ceil(size / prompt.rates.prose)
        scope = msgspec.json.encode([owner, request.profile, request.model])
        bill = self._bill(request, prompt, digest(scope), output, batch)

        answer = Answer(
            serial=next(self._serials),
            text=text,
            calls=calls,
            signature=signature if prompt.thinks and not prompt.warms_only else "",
            bill=bill,
            rules=prompt.rules,
        )
        if request.route.dialect == "anthropic" and request.body.get("thread"):
            with self._lock:
                self._threads.keep(owner, request.body, wire.whole(request, answer))
        if not request.streams:
            return json_reply(wire.whole(request, answer), bill=bill)
        content_type, chunks = frames.stream(request.route, wire.events(request, answer), answer)
        return reply_of(content_type, chunks, bill=bill)

    def _read(
        self, route: Route, owner: object, headers: dict[str, str], body: bytes
    ) -> tuple[Request, Prompt]:
        try:
            decoded = msgspec.json.decode(body, type=dict[str, Any])
            if route.aws and route.counts:
                route, decoded = frames.counted_by_bedrock(route, decoded)
            if route.dialect == "anthropic":
                decoded = self._threads.whole(owner, decoded)
            model = route.model or decoded.get("model")
            if route.profile == "azure":  # a deployment's name need not be its model's
                model = decoded.get("model") or model
            if not model or not isinstance(model, str):
                raise Refusal("model: Field required")
            profile, rules = rules_of(route, model)
            request = Request(route, profile, model, headers, decoded)
            prompt = Prompt(rules, self._rates or rules.tokens)
            FORMATS[route.dialect].read(request, prompt)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            # Readers take the shape of the body on trust, and stumble where it is wrong.
            raise Refusal(f"Malformed request ({type(error).__name__}: {error})") from error
        return request, prompt

    def _compose(self, request: Request, prompt: Prompt) -> tuple[str, list[ToolCall]]:
        if prompt.warms_only:
            return "", []
        scripted = self._script(request.body) if self._script else None
        if scripted is None:
            scripted = ToolCall(prompt.forced_tool) if prompt.forced_tool else DEFAULT_TEXT
        parts = [scripted] if isinstance(scripted, str | ToolCall) else scripted
        text = "".join(part for part in parts if isinstance(part, str))
        return text, [part for part in parts if not isinstance(part, str)]

    def _bill(self, request: Request, prompt: Prompt, scope: int, output: int, batch: bool) -> Bill:
        rules, read_price = prompt.rules, prompt.rules.read
        control, unasked = rules.control, prompt.lifetime
        if control is Control.OPTIONAL_MARKERS and not prompt.markers:
            control, read_price = Control.AUTOMATIC, rules.automatic_read or rules.read
            unasked = Lifetime(unasked.name, unasked.seconds, 1.0)  # only a marker's write is paid
        positions = prompt.positions(scope, pieces=control is Control.AUTOMATIC)
        with self._lock:
            latency = 0.0 if batch else self.latency
            visit = Visit(positions, rules, self._clock(), latency, ceil(prompt.trailing))
            cache = self._caches[0]
            if faults := self.faults:
                cache = self._caches[self._luck.randrange(faults.caches)]
                cache.evict(visit, 0 if self._luck.random() < faults.evictions else faults.lifetime)
            if batch and self._luck.random() >= self._batch_hit_rate:
                cache = Cache()  # it ran on a machine that has seen nothing
            if control is Control.NONE:
                charge = Charge(visit.total)
            elif control is Control.AUTOMATIC:
                charge = cache.automatic(visit, unasked)
            elif control is Control.BREAKPOINTS:
                charge = cache.breakpoints(visit, None if prompt.explicit else prompt.lifetime)
            elif control is Control.REQUEST_MARKER and not prompt.markers:
                charge = cache.read_only(visit)
            else:
                charge = cache.markers(visit)
            bill = Bill(
                at=visit.now,
                profile=request.profile,
                model=request.model,
                uncached=charge.uncached,
                cache_read=charge.read,
                cache_write_by_ttl={life.name: tokens for life, tokens in charge.written.items()},
                output=output,
                units=charge.units(read_price),
                batch=batch,
            )
            self.bills.append(bill)
            if len(self.bills) >= 2 * KEPT_BILLS:
                self._dropped = self._dropped.plus(self.bills[:KEPT_BILLS])
                del self.bills[:KEPT_BILLS]
        return bill


def _refused(route: Route, refusal: Refusal) -> Reply:
    error = FORMATS["converse" if route.aws else route.dialect].error(refusal)
    reply = json_reply(error, refusal.status)
    if route.aws:
        reply.headers["x-amzn-errortype"] = "ValidationException"
    return reply
