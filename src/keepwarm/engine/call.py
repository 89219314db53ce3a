"""One call, from top to bottom: parsed, planned, sent, answered and recorded."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus
from os import urandom
from typing import Literal

from msgspec.structs import replace

from keepwarm.accounting.record import Flag, Record
from keepwarm.cache.tree import World
from keepwarm.engine import background
from keepwarm.engine.answering import Answered, record_of
from keepwarm.engine.budgeting import Hold
from keepwarm.engine.deciding import next_try, plan
from keepwarm.engine.diagnosing import Compared, accept
from keepwarm.engine.edits import STREAM_USAGE, TRIMS, Planned
from keepwarm.engine.faults import gave_up, never_left
from keepwarm.engine.keepalive.pinging import RealSeries
from keepwarm.engine.learning import learn_from_reply, learn_from_request
from keepwarm.engine.meter import Meter
from keepwarm.engine.once import row_id
from keepwarm.engine.parallel import Gate, Wake
from keepwarm.engine.parsing import outgoing_headers, parse
from keepwarm.engine.services import Services
from keepwarm.engine.values import Incoming, Parsed
from keepwarm.formats.reply import is_replayed
from keepwarm.planning.decisions import Billed, Decision

_AT_ONCE = 0.25  # seconds: a refused connection takes less, and a useful timeout more

Step = Callable[[], None]


def begin(services: Services, incoming: Incoming, kind: Literal["call", "warm"] = "call") -> "Call":
    """The call to send in place of a request. Never raises."""
    try:
        with services.memory.lock:
            if (parsed := parse(services, incoming)) is not None:
                call = Call.of(services, planned := plan(services, replace(parsed, kind=kind)))
                in_shadow = parsed.endpoint.edits and not parsed.endpoint.rollout
                goes_at_once = incoming.relayed or in_shadow or Flag.SHADOW in planned.flags
                if services.settings.hold_parallel and not goes_at_once:
                    call._incoming = incoming._replace(hints=parsed.hints)
                if services.settings.keep_alive:
                    call.may_ping = not parsed.subscription
                    services.memory.latest[parsed.conversation.id] = call
                if services.overhear and kind == "call":
                    services.overhear(parsed)
                return call
    except Exception as error:
        services.notices.fault("A request was sent as it came, and not metered", error)
    return Call(services, incoming.url, outgoing_headers(incoming), incoming.body)


class Call:
    """A request from an `Engine`. Send its `url`, `headers` and `body`, then report the reply.

    If no reply comes, set `unsent` before `finish`: `True` if the request never left, which makes
    it free, and `False` if it did, so that budgets count an estimate.
    """

    counts_many = False  # whether its reply holds the usage of many calls, as a batch's does

    def __init__(self, services: Services, url: str, headers: dict[str, str], body: bytes) -> None:
        self.url, self.headers, self.body = url, headers, body
        self.planned: Planned | None = None  # None for a path that is no model call
        self.compared: Compared | None = None
        self.budget_hold: Hold | None = None  # where a budget applies
        self.series: RealSeries | None = None  # the pings that it began, or is one of
        self.sender: object = None  # given to `prepare`, and handed back on this call's pings
        self.may_ping = False
        self.unsent: bool | None = None  # whether the request never left; None has it inferred
        # Runs a step that may wait for the budgets' store. An event loop puts its own here.
        self.run_errand: Callable[[Step], None] = lambda step: step()
        self.slow_edit: Step | None = None  # see `defer` in `Engine.prepare`; it never raises
        self._services = services
        self._incoming: Incoming | None = None  # kept where it may have to be planned again
        self._gates: list[Gate] = []  # at which others wait for it
        self._held_until: float | None = None
        self._replacement: Call | None = None
        self._status: int | None = None
        self._reply_headers: dict[str, str] = {}
        self._meter: Meter | None = None
        self._waiting = b""
        self._postponed: list[Step] | None = None
        self._record: Record | None = None
        self._awaits_id = False  # it runs in the background, and its reply has yet to name it

    @classmethod
    def of(cls, services: Services, planned: Planned) -> "Call":
        parsed = planned.parsed
        headers, body = {**parsed.headers, **planned.headers}, parsed.body
        if planned.document is not parsed.document:
            body = planned.json.encode()
            headers |= {
                name: str(len(body)) for name in headers if name.lower() == "content-length"
            }
        call = cls(services, parsed.url, headers, body)
        call.planned = planned
        return call

    def __repr__(self) -> str:
        return f"<keepwarm.Call of {len(self.body)} bytes>"  # the rest may hold a credential

    # Before it is sent

    def admit(self) -> None:
        """After `prepare(admit=False)`: take the call's hold, or raise `BudgetExceeded`."""
        if self.budget_hold is not None:
            self.budget_hold.take()

    def hold(self, wake: Wake) -> float | None:
        """With `hold_parallel`, return the most seconds to wait before sending, or `None`.

        End the wait early if `wake` is called, which any thread may do. Then go on with the call
        that `again()` returns. If `wake` ended the wait, call `hold` on that call too.
        """
        services, decision = self._services, self._decision
        if decision is None or self._incoming is None or self._gates or self.is_answered:
            return None
        try:
            now = services.clock()
            if self._held_until is None:
                self._held_until = now + services.settings.hold_parallel_seconds
            gates = services.gates.enter(decision, wake if now < self._held_until else None, now)
            if gates is None:
                self._unstake()
                return self._held_until - now
            self._gates = gates
        except Exception as error:
            services.notices.fault("A call was not held for a parallel one", error)
        return None

    def again(self) -> "Call":
        """After a wait, return a newly planned call to send. This one then leaves no record."""
        if self._incoming is not None and not self.is_answered and self._replacement is None:
            self._unstake()
            self._open_gates()
            self._hand_over_to(call := begin(self._services, self._incoming))
            if self._decision and call._decision:  # without keepwarm it would not have waited
                call._decision.options[World.OWN] = self._decision.options[World.OWN]
        return self._replacement or self

    @property
    def is_late(self) -> bool:
        """Whether this is a ping whose entry has expired while it waited to be sent."""
        return self._pinging is not None and self._services.clock() >= self._pinging.deadline

    def withdraw(self) -> None:
        """In place of `finish`, drop a ping that you did not send, and those planned after it."""
        if self._pinging is not None and not self.is_answered:
            self._services.keep_alive.stop(self._pinging)
            self.series = None
            self._unstake()
            self._settle()

    # The reply

    def start(self, status: int, response_headers: Mapping[str, str]) -> None:
        """Report the reply's status and headers, as soon as they arrive."""
        planned, memory, self._status = self.planned, self._services.memory, status
        if planned is None or self._meter is not None:
            return
        try:
            self._reply_headers = {name.lower(): value for name, value in response_headers.items()}
            if 200 <= status < 300:
                hide_usage = STREAM_USAGE in planned.kinds
                dialect, notices = planned.parsed.dialect, self._services.notices
                self._meter = Meter(dialect, self._reply_headers, hide_usage, notices)
                document = planned.parsed.document
                self._awaits_id = document is not None and dialect.runs_in_background(document)
                if not is_replayed(self._reply_headers):  # or no provider has seen the request
                    if planned.decision is not None and planned.parsed.kind == "call":
                        with memory.lock:
                            self.compared = accept(self._services, planned)
                        if overhear := self._services.overhear:
                            overhear((planned.parsed.id, float(self._services.clock())))
                    self._soon(partial(self._learn_from_request, planned))
                # `body` has the edits. A second copy of a large prompt would last the whole reply.
                self.planned = replace(planned, document=planned.parsed.document)
        except Exception as error:
            self._services.notices.fault("Nothing was learned from a call", error)
        if self._gates:
            self._soon(partial(self._open_gates, is_over=self._meter is None))

    def fallback(self) -> "Call | None":
        """After a rejection that keepwarm's edits may have caused, return a call to send instead.

        Otherwise return `None`. The new call replaces this one, which leaves no record of its own.
        """
        planned = self.planned
        if planned is None or self._record is not None:
            return None
        is_rejected = self._status in planned.parsed.rules.rejections
        is_rejected |= (
            self._status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and TRIMS in planned.kinds
        )
        if self._replacement is None and is_rejected and planned.parsed.kind == "call":
            with self._services.memory.lock:
                instead = next_try(self._services, planned)
            if instead is not None:
                self._hand_over_to(Call.of(self._services, instead))
        return self._replacement

    @property
    def filters_reply(self) -> bool:
        """Whether `feed` decodes the reply, to remove a usage chunk that only keepwarm asked for.

        If so, drop `content-encoding` and `content-length` from the reply's headers.
        """
        return self._meter is not None and self._meter.filters

    def feed(self, chunk: bytes) -> bytes:
        """Take the reply's next bytes, as they came on the wire. Returns those to pass on."""
        passed = chunk if self._meter is None else self._meter.feed(chunk)
        if self._awaits_id:
            self._note_background()
        return passed

    def drain(self) -> bytes:
        """At the end of the body: the bytes of an unfinished event that `feed` held back."""
        return b"" if self._meter is None else self._meter.drain()

    def pass_on(self, chunk: bytes, is_last: bool = False) -> bytes:
        """`feed`, and `drain` at the end, for a shell that finishes the call once it has `ended`.

        A caller may hang up at the event that ends the text. So that waits for the usage behind it.
        """
        passed = self._waiting + self.feed(chunk) + (self.drain() if is_last else b"")
        waits = self._meter is not None and self._meter.awaits_usage and not is_last
        self._waiting = passed if waits else b""
        return b"" if waits else passed

    @property
    def ended(self) -> bool:
        """Whether the reply's last event has been fed. Finish before passing that event on."""
        return self._meter is not None and self._meter.reply.ended

    # The record

    def finish(self) -> Record:
        """Return the record. Call it however the call ended; a repeat gives the same record."""
        services, planned = self._services, self.planned
        if self._record is not None:
            return self._record
        if planned is None:
            self._record = Record(id=urandom(16).hex(), at=services.clock(), status=self._status)
            self._settle()
            return self._record
        if not self.ended:  # else `feed` may hold the start of an event, to pass on yet
            self.drain()
        if self._awaits_id:
            self._note_background()
        answered = self._answered()
        with services.memory.lock:
            record, billed = record_of(services, answered)
        self._record = record
        self._soon(partial(self._learn_from_reply, answered, record, billed))
        if Flag.BACKGROUND in record.flags:
            self._finish_background(answered, record)
        elif self._close(planned.parsed, record) and self._replacement is None:
            services.publish(record)
            if services.overhear and planned.parsed.kind == "call":
                services.overhear((answered, record))
        return record

    def _close(self, parsed: Parsed, record: Record) -> bool:
        """Have the record count in place of the hold. False if the call was never admitted."""
        hold, meter = self.budget_hold, self._meter
        if hold is None or hold.taken_at is None:
            self._settle()
            return hold is None
        is_known = record.usage is not None and not record.partial
        is_exact = is_known or self._did_no_work(hold.taken_at)
        estimate = None if is_exact else hold.guess(record, meter.size if meter else 0)
        self._services.budgeting.assess(parsed, record, estimate)
        self._settle(record)
        return True

    def _did_no_work(self, admitted_at: float) -> bool:
        if self._status is not None:
            is_refused = self._meter is not None and bool(self._meter.reply.refused)
            return is_refused or not 200 <= self._status < 300
        if self.unsent is not None:
            return self.unsent
        # The program has not said, but it most often finishes a call as it handles the failure.
        error = sys.exception()
        if error is not None and (never_left(error) or gave_up(error)):
            return never_left(error)
        return self._services.clock() - admitted_at < _AT_ONCE

    def _answered(self) -> Answered:
        planned, meter = self.planned, self._meter
        assert planned is not None
        return Answered(
            planned=planned,
            seconds=max(0.0, self._services.clock() - planned.parsed.at),
            status=self._status,
            headers=self._reply_headers,
            unsent=bool(self.unsent),
            compared=self.compared,
            reply=meter.reply if meter else None,
            streamed=meter is not None and meter.streamed,
            size=meter.size if meter else 0,
        )

    def _note_background(self) -> None:
        """As soon as it has an id, another request may poll or cancel it."""
        services, planned = self._services, self.planned
        if planned is None or self._meter is None or (name := self._meter.reply.id) is None:
            return
        self._awaits_id, parsed = False, planned.parsed
        parsed = replace(
            parsed, id=row_id(services, parsed, name), flags=(*parsed.flags, Flag.BACKGROUND)
        )
        self.planned = replace(planned, parsed=parsed)
        with services.memory.lock:
            record, _ = record_of(services, replace(self._answered(), reply=None))
            record.streamed = self._meter.streamed
            pending = services.memory.begun.put(record.id, background.as_pending(record))
        hold, self.budget_hold = self.budget_hold, None
        self.run_errand(partial(background.begin, services, parsed, pending, hold))

    def _finish_background(self, answered: Answered, record: Record) -> None:
        services, parsed, reply = self._services, answered.planned.parsed, answered.reply
        if reply is not None and (reply.refused or background.is_final(reply, record)):
            self.run_errand(partial(background.end, services, parsed, record))
        else:
            record.flags += (Flag.PENDING,)

    # Learning, which a shell can put off until its client has the first bytes

    def postpone(self) -> None:
        self._postponed = []

    def catch_up(self) -> None:
        steps, self._postponed = self._postponed, None
        for step in steps or ():
            self._soon(step)

    def _soon(self, step: Step) -> None:
        if self._postponed is not None:
            self._postponed.append(step)
            return
        try:
            step()
        except Exception as error:
            self._services.notices.fault("Nothing was learned from a call", error)

    def _learn_from_request(self, planned: Planned) -> None:
        if planned.prompt is None:
            return
        services = self._services
        with services.memory.lock:
            learn_from_request(services, planned, self.compared)
        if self.may_ping and self.compared is not None:
            self.series = services.keep_alive.start(planned, self.headers, self.sender)

    def _learn_from_reply(self, answered: Answered, record: Record, billed: Billed | None) -> None:
        try:
            if self.series is not None:
                self._services.keep_alive.finished(self.series, record)
            with self._services.memory.lock:
                learn_from_reply(self._services.memory, answered, record, billed)
        finally:
            self._open_gates()

    # Its state

    @property
    def metered(self) -> bool:
        """False for a path that is no model call."""
        return self.planned is not None

    @property
    def is_answered(self) -> bool:
        return self._status is not None or self._record is not None

    @property
    def current(self) -> "Call":
        """The call that stands for this one, after any `again` and `fallback`."""
        return self if self._replacement is None else self._replacement.current

    @property
    def _decision(self) -> Decision | None:
        return self.planned.decision if self.planned else None

    @property
    def _pinging(self) -> RealSeries | None:
        return self.series if self.planned and self.planned.parsed.kind == "ping" else None

    def _hand_over_to(self, call: "Call") -> None:
        self._replacement = call
        call.sender, call.run_errand = self.sender, self.run_errand
        call.budget_hold, self.budget_hold = self.budget_hold, None
        call._held_until, call._postponed = self._held_until, self._postponed

    def _unstake(self) -> None:
        """It will not be sent, so it is no risk to the balance."""
        if self._decision is not None:
            with self._services.memory.lock:
                self._services.memory.planner.in_flight.discard(self._decision)

    def _open_gates(self, *, is_over: bool = True) -> None:
        opening = [gate for gate in self._gates if is_over or not gate.opens_at_end]
        self._gates = [gate for gate in self._gates if gate not in opening]
        for gate in opening:
            self._services.gates.open(gate, self._services.clock() if self._meter else None)

    def _settle(self, record: Record | None = None) -> None:
        hold, self.budget_hold = self.budget_hold, None
        if hold is not None:
            self.run_errand(partial(hold.settle, record))
