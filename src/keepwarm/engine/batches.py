"""Handles requests to a batch API: creating a batch, asking about it, and reading its results."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from urllib.parse import urlsplit

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from keepwarm.accounting.record import Flag, Record
from keepwarm.engine import rollout
from keepwarm.engine.batch_marking import BatchMarker
from keepwarm.engine.batch_starts import BatchNamed, BatchStart, Stake, Tally
from keepwarm.engine.budgeting import Bounds, bounds_by_size
from keepwarm.engine.call import Call
from keepwarm.engine.hinting import Hints
from keepwarm.engine.once import count_once, row_id
from keepwarm.engine.parsing import addressed
from keepwarm.engine.promptless import Promptless
from keepwarm.engine.services import Services
from keepwarm.engine.values import Incoming, Parsed
from keepwarm.formats import DIALECTS
from keepwarm.formats.batches import (
    SERVICE_TIER,
    Action,
    BatchRoute,
    Result,
    Results,
    batch_route,
    limits_in,
    states_in,
)
from keepwarm.formats.framing import Decoder, decoder_for
from keepwarm.formats.reply import Reply, Usage
from keepwarm.providers.names import identify

_EDITS = frozenset(["markers in a batch"])
_REJECTIONS = (400, 413, 422)  # markers can take a batch over a gateway's limit on size
_LARGEST_STATE = 2**22  # bytes, of a page of batches
_AT_ONCE = 500  # results that are counted together
_PARTIAL_CONTENT = 206
_MOST_TOKENS = 2**40  # a garbled count must not be too large to save


def batch_call(services: Services, incoming: Incoming) -> Call | None:
    """None for a request that has nothing to do with a batch. Never raises."""
    call: _Look | None = None
    try:
        if (route := batch_route(urlsplit(incoming.url).path)) is None:
            return None
        parsed = addressed(services, incoming, DIALECTS[route.dialect])
        if route.action in (Action.RESULTS, Action.FILE):
            return _Download(services, parsed, route)
        call = _Look(services, parsed, route)
        if route.name is None and parsed.body:
            if services.settings.budgets.given():
                model, output = limits_in(parsed.body)
                # Each result counts when it is read, so the batch itself counts no estimate.
                most = bounds_by_size(parsed, output).most
                bounds = partial(Bounds, Usage(), most, SERVICE_TIER)
                priced = replace(parsed, model=services.catalog.model(model))
                call.budget_hold = services.budgeting.hold_for(priced, bounds)
            if route.action is Action.CREATE:
                call.slow_edit = call.mark
    except Exception as error:
        services.notices.fault("A request about a batch was sent as it came", error)
    return call


def _name(services: Services, provider_id: str | None) -> int:
    """With no endpoint in it: results can be on another host than the one that took the batch."""
    return services.memory.keyed("batch", ascii(provider_id))


def _start_of(services: Services, name: int) -> BatchStart | None:
    starts = services.memory.batches.by_name
    return starts.get(name) or starts.get(name ^ 1)


class _Reading(Promptless):
    """Its reply passes unchanged, and `_read` gets a decoded copy."""

    def __init__(self, services: Services, parsed: Parsed, route: BatchRoute) -> None:
        super().__init__(services, parsed)
        self._route = route
        self._decode: Decoder | None = None  # None: nothing, or nothing more, is to be read

    def start(self, status: int, response_headers: Mapping[str, str]) -> None:
        super().start(status, response_headers)
        if 200 <= status < 300:
            self._decode = decoder_for(self._reply_headers.get("content-encoding", ""))
            if self._decode is None:
                self._services.notices.once("A reply in an unknown content coding was not read.")

    def feed(self, chunk: bytes) -> bytes:
        try:
            for data in self._decode(chunk) if self._decode else ():
                if not self._read(data):
                    self._decode = None
                    break
        except Exception as error:
            self._decode = None
            self._services.notices.fault("A reply about a batch was not read", error)
        return chunk

    def _new_meter(self) -> None:
        return None

    def _read(self, data: bytes) -> bool:
        """Whether to go on."""
        raise NotImplementedError


class _Look(_Reading):
    """Creates a batch, or asks about some. The reply names them."""

    def __init__(self, services: Services, parsed: Parsed, route: BatchRoute) -> None:
        super().__init__(services, parsed, route)
        self._reply = bytearray()
        self._is_on = route.action is not Action.CREATE  # no other kind is ever edited
        self._ours_alone = self._was_rejected = False
        self._stake: Stake | None = None
        # What `Trust` would call its cache, its conversation and its prompt.
        self._cache = services.memory.keyed(parsed.account, "batches")
        self._session, self._prompt = parsed.conversation.id, 0

    def mark(self) -> None:
        self.slow_edit = None
        try:
            self._mark()
        except Exception as error:
            self._services.notices.fault("A batch was sent as it came", error)

    def _mark(self) -> None:
        services, parsed, memory = self._services, self.parsed, self._services.memory
        draw = rollout.drawn(memory, ascii(parsed.hints.session or parsed.id))
        self._is_on = parsed.editable and draw < parsed.endpoint.rollout
        if not self._is_on or parsed.left_to_proxy or parsed.hints.cache is False:
            return
        self._prompt = memory.keyed.of_bytes(xxh3_128_digest(parsed.body))
        with memory.lock:
            if memory.trust.paused(self._cache, self._session, self._prompt, parsed.at):
                return
        self.body, self._stake, self._ours_alone = BatchMarker(services, parsed).mark()
        if self.body is not parsed.body:
            sized = (name for name in self.headers if name.lower() == "content-length")
            self.headers = self.headers | dict.fromkeys(sized, str(len(self.body)))

    def fallback(self) -> Call | None:
        is_edited = self.body is not self.parsed.body
        if self._status not in _REJECTIONS or not is_edited or self._record is not None:
            return None
        if self._replacement is None:
            plain = _Look(self._services, self.parsed, self._route)
            plain._is_on, plain._was_rejected, plain._prompt = True, True, self._prompt
            self._hand_over_to(plain)
            self._stake = None
        return self._replacement

    def _read(self, data: bytes) -> bool:
        self._reply += data
        return len(self._reply) <= _LARGEST_STATE

    def _account(self) -> None:
        memory, parsed = self._services.memory, self.parsed
        states = states_in(bytes(self._reply))
        # A batch that was made from a file is of unknown size, and holds nothing once it is made.
        if states and self._route.action is Action.CREATE and (hold := self.budget_hold):
            self.budget_hold, batch = None, str(_name(self._services, states[0].name))
            self.run_errand(partial(hold.leave, batch, None))
        self._settle()
        for state in states:
            name = _name(self._services, state.name)
            with memory.lock:
                if self._route.name is None and not state.is_listed:
                    self._note_creation(name)
                start = _start_of(self._services, name)
                file = _name(self._services, state.output_file)
                if start and state.output_file and file not in memory.batches.by_name:
                    memory.tell(BatchNamed(parsed.at, file, start))
        self._stake = None

    def _note_creation(self, name: int) -> None:
        memory, parsed, hints = self._services.memory, self.parsed, self.parsed.hints
        start = BatchStart(
            at=parsed.at,
            account=parsed.account,
            session=hints.session,
            tenant=hints.tenant,
            label=hints.label,
            is_on=self._is_on,
            ours_alone=self._ours_alone,
            stake=self._stake,
            site=hints.site,
            framework=hints.framework,
        )
        if self._stake is not None:
            memory.batches.in_flight.discard(self._stake)
            for lesson in self._stake.placed(parsed.at):
                memory.tell(lesson)
        # A proxy knows better what was sent, so its note has the name, and its client's stands by.
        memory.tell(BatchNamed(parsed.at, name ^ bool(parsed.relayed), start))
        if self._was_rejected:
            scope = self._cache, self._session, self._prompt
            memory.tell(
                memory.trust.blame(*scope, _EDITS, parsed.at, parsed.endpoint.name, "a batch")
            )
        elif self.body is not parsed.body:
            memory.trust.accept(self._cache, _EDITS)


class _Download(_Reading):
    """Each result is counted as its line goes by, so a download that stops has counted its part."""

    counts_many = True

    def __init__(self, services: Services, parsed: Parsed, route: BatchRoute) -> None:
        super().__init__(services, parsed, route)
        self._results, self._tally = Results(route), Tally()
        name = _name(services, route.name)
        self._start = start = _start_of(services, name)
        self._payer = replace(
            parsed,
            flags=(Flag.BATCH, *(flag for flag in parsed.flags if flag is Flag.RELAYED)),
            conversation=replace(parsed.conversation, id=f"{name:016x}"),
        )
        if start is not None:
            hints = Hints(session=start.session, tenant=start.tenant, label=start.label)
            hints = replace(hints, site=start.site, framework=start.framework)
            self._payer = replace(
                self._payer, at=start.at, account=start.account, hints=hints.over(parsed.hints)
            )
        self._anywhere = replace(parsed, endpoint=replace(parsed.endpoint, origin=""))

    def start(self, status: int, response_headers: Mapping[str, str]) -> None:
        super().start(status, response_headers)
        if status == _PARTIAL_CONTENT:
            self._results.may_begin_midway()

    def _read(self, data: bytes) -> bool:
        self._count(self._results.feed(data))
        return not self._results.is_other_file

    def drain(self) -> bytes:
        self._count(self._results.end())
        return b""

    def _account(self) -> None:
        if self._route.action is Action.RESULTS and self._decode is not None:
            batch = str(_name(self._services, self._route.name))
            self.run_errand(partial(self._services.budgeting.release, self._payer, batch))
        if not self.parsed.left_to_proxy:
            self.run_errand(self._learn)
        if self._results.unread:
            self._services.notices.once("A line of a batch's results could not be read.")

    def _count(self, results: Iterable[Result]) -> None:
        results = iter(results)
        while some := list(islice(results, _AT_ONCE)):
            self.run_errand(partial(self._count_now, some))

    def _count_now(self, results: list[Result]) -> None:
        for parsed, record in count_once(self._services, list(map(self._bill, results))):
            if record.usage is not None and Flag.CACHE_UNREPORTED not in record.flags:
                self._tally.add(record.usage, parsed.rules)

    def _learn(self) -> None:
        memory, start, now = self._services.memory, self._start, self.parsed.at
        if start and start.stake and 0 < self._tally.tokens < _MOST_TOKENS:
            with memory.lock:
                for lesson in start.stake.settled(now, self._tally, ours_alone=start.ours_alone):
                    memory.tell(lesson)

    def _bill(self, result: Result) -> tuple[Parsed, Record]:
        services, dialect, reply = self._services, DIALECTS[result.dialect], Reply()
        try:
            dialect.observe(reply, result.body)
        except Exception as error:
            services.notices.fault("A batch's result was not understood", error)
        reply.complete, reply.service_tier = True, SERVICE_TIER
        model = services.catalog.model(reply.model or "")
        name = row_id(services, self._anywhere, result.name)
        parsed = replace(self._payer, id=name, dialect=dialect, model=model)
        if identify(model).family:  # else, as for embeddings, unknown rules would be warned of
            rules = services.catalog.rules(parsed.endpoint, dialect.name, model)
            parsed = replace(parsed, rules=rules)
        record = self._record_for(parsed, reply)
        record.status, record.seconds = 200, 0.0  # the download's are not the call's
        if self._start is not None and self._start.ours_alone and record.usage is not None:
            record.baseline = record.usage.without_cache()
        if self._route.action is Action.RESULTS and not (self._start and self._start.is_on):
            record.projected = None  # what markers would have saved is not worked out
        return parsed, record
