"""The objects that all calls of one engine share, and the hooks that a runtime fills in."""

from collections.abc import Callable, Mapping
from typing import Any

from keepwarm.accounting.counters import Counters, MemoryCounters
from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Event, LedgerReconciled, Record, Subscriber, TokenUsage
from keepwarm.engine.budgeting import Budgeting
from keepwarm.engine.faults import Listeners
from keepwarm.engine.keepalive.pinging import KeepAlive
from keepwarm.engine.memory import Memory
from keepwarm.engine.parallel import Gates
from keepwarm.providers.catalog import Catalog
from keepwarm.settings import Settings


class Services:
    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float],
        memory: Memory,
        counters: Counters | None,
    ) -> None:
        self.settings, self.clock, self.memory = settings, clock, memory
        self.notices = notices = memory.notices
        self.catalog = Catalog(settings)
        self.prices = PriceBook(settings)
        self.counters = counters = counters or MemoryCounters()
        self.budgeting = Budgeting(settings, clock, self.prices, self.counters, notices)
        self.keep_alive = KeepAlive(memory, self.budgeting)
        self.gates = Gates(settings.hold_parallel_seconds, notices)
        self.subscribers: Listeners[Subscriber] = Listeners(notices, "A subscriber failed")
        # Given a request's headers, whatever its record should carry as `trace`.
        self.trace_context: Callable[[Mapping[str, str]], object] = lambda _: None
        # Where `once.py` keeps its claims. It is opened at first use.
        self.claims: Callable[[], Counters] = lambda: counters
        # Give the ledger a row that a later one completes, and ask it for such a row.
        self.hold_place: Callable[[Record], None] = lambda _: None
        self.find_row: Callable[[str], Record | None] = lambda _: None
        # Told of each call as it begins, is accepted and is finished: see `runtime/ladder.py`.
        self.overhear: Callable[[Any], None] | None = None
        if settings.keep_alive:
            with memory.lock:
                memory.pinging.add(self.keep_alive)

    def publish(self, record: Record) -> None:
        events: list[Event] = [TokenUsage(record)]
        if record.usage is not None:
            estimates = record.estimated_input, record.estimated_read
            events.append(LedgerReconciled(record, record.usage, *estimates))
        for event in events:
            self.subscribers.tell(event)

    def after_fork(self) -> None:
        self.memory.after_fork()
        self.keep_alive.after_fork()
        self.budgeting.open_holds.clear()  # they are the parent's
        self.gates = Gates(self.settings.hold_parallel_seconds, self.notices)
        if isinstance(self.counters, MemoryCounters):
            self.counters.after_fork()
