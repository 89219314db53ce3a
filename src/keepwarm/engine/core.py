"""`Engine`, which wrapped clients and the proxy both use. It touches no file, socket or thread."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from keepwarm.accounting.counters import Counters
from keepwarm.accounting.record import Subscriber
from keepwarm.engine.batches import batch_call
from keepwarm.engine.budgeting import bounds_of
from keepwarm.engine.call import Call, begin
from keepwarm.engine.hinting import NO_HINTS, Hints
from keepwarm.engine.keepalive.requests import warming_for
from keepwarm.engine.memory import Memory
from keepwarm.engine.parallel import Wake
from keepwarm.engine.promptless import watch
from keepwarm.engine.services import Services
from keepwarm.engine.values import Incoming, Relayed
from keepwarm.settings import Settings

# An engine that is given no secret stores nothing. All such engines derive the same routing
# keys, as the workers of one program must.
_NO_SECRET = b"keepwarm"


class Engine:
    """Prepares requests and accounts for their replies, for programs with their own HTTP code.

    It touches no file, socket or thread, and threads can share one. `secret` is the key of its
    hashes. `counters` and `memory` are how keepwarm's own runtime shares budgets and learning.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        clock: Callable[[], float] = time.time,
        *,
        secret: bytes | None = None,
        counters: Counters | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.settings = settings = settings or Settings()
        settings.check_entries()
        self.clock, self._has_budgets = clock, bool(settings.budgets.given())
        self.memory = memory or Memory(secret or (settings.secret or "").encode() or _NO_SECRET)
        self.services = Services(settings, lambda: self.clock(), self.memory, counters)

    def prepare(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        *,
        hints: Hints = NO_HINTS,
        account: str | None = None,
        sender: object = None,
        relayed: Relayed | None = None,
        admit: bool = True,
        defer: bool = False,
    ) -> Call:
        """Return the `Call` to send in place of this request. Raises only `BudgetExceeded`.

        `account` names the credential when the headers do not hold it yet. `sender` is any object
        that you will need for sending this call's pings, and comes back as each ping's `sender`.

        The other options serve keepwarm's own clients and proxy:

        - `hints` fills in those that the headers and the enclosing `hints()` block leave out.
        - `relayed` says that the request goes through a keepwarm proxy, which then plans it.
        - `admit=False` leaves the check of the budgets, which may block, to `call.admit()`.
        - `defer=True` leaves an edit that can take seconds in `call.slow_edit`, for a thread.
        """
        incoming = Incoming(url, headers, body, hints, account, relayed)
        call = begin(self.services, incoming)
        if not call.metered:
            call = batch_call(self.services, incoming) or watch(self.services, incoming) or call
            if call.slow_edit is not None and not defer:
                call.slow_edit()
            if admit:
                call.admit()
            return call
        call.sender = sender
        return self._budgeted(call, admit)

    def prepare_warming(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        *,
        hints: Hints = NO_HINTS,
        account: str | None = None,
        relayed: Relayed | None = None,
        admit: bool = True,
    ) -> Call:
        """Return the cheapest call that caches this prompt, or raise `KeepwarmError`."""
        relayed, hints = relayed and relayed._replace(edits=True), replace(hints, cache=True)
        call = begin(self.services, Incoming(url, headers, body, hints, account, relayed), "warm")
        warming = Call.of(self.services, warming_for(call.planned, call.headers))
        return self._budgeted(warming, admit)

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Like `keepwarm.subscribe`, for the calls of this engine alone."""
        return self.services.subscribers.add(subscriber)

    def next_ping_at(self) -> float | None:
        """When to call `due_pings` next, by the engine's clock. `None` if no ping is planned."""
        return self.services.keep_alive.next_at()

    def due_pings(self) -> list[Call]:
        """The pings to send now, and to finish like any call. Each is given out only once."""
        calls, keep_alive = [], self.services.keep_alive
        for series, ping, hold in keep_alive.take_due(self.clock()):
            call = Call.of(self.services, ping)
            call.sender, call.series, call.budget_hold = series.sender, series, hold
            calls.append(call)
        return calls

    def watch_pings(self, wake: Wake) -> Callable[[], None]:
        """Have `wake` called when `next_ping_at` moves earlier. Call the result to stop that."""
        return self.services.keep_alive.watchers.add(wake)

    def take_lessons(self) -> list[bytes]:
        """What this engine has learned since it was last asked, for other engines to `learn`."""
        with self.memory.lock:
            return self.memory.take_lessons()

    def learn(self, lessons: Iterable[bytes]) -> None:
        """Take in the lessons of another engine that has the same secret."""
        for data in lessons:
            with self.memory.lock:
                self.memory.learn(data)

    def snapshot(self) -> bytes:
        """All that has been learned, in keyed hashes and counts."""
        return self.memory.snapshot()

    def restore(self, data: bytes) -> None:
        """Load what `snapshot` returned. Raises `KeepwarmError` for any other data."""
        with self.memory.lock:
            self.memory.restore(data)

    def after_fork(self) -> None:
        """Call this in a child process: another thread may have held a lock at the fork."""
        self.services.after_fork()

    def _budgeted(self, call: Call, admit: bool) -> Call:
        try:
            if self._has_budgets and (planned := call.planned) is not None:
                bounds = partial(bounds_of, planned)
                call.budget_hold = self.services.budgeting.hold_for(planned.parsed, bounds)
        except Exception as error:
            self.services.notices.fault("A call was not checked against the budgets", error)
        if admit:
            call.admit()
        return call
