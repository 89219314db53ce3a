"""An engine that has settings of its own, and learns together with others in its process."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from keepwarm.accounting.counters import Counters
from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.patience import Patience
from keepwarm.runtime.sharing import Exchange
from keepwarm.settings import Settings


class SharingEngine(Engine):
    """Touches no learned state on disk, and starts no thread, before its first call."""

    def __init__(self, settings: Settings, exchange: Exchange, counters: Counters | None) -> None:
        self.exchange, learner = exchange, exchange.learner
        super().__init__(settings, learner.clock, counters=counters, memory=learner.memory)
        self.subscribe(exchange.after_call)
        with self.memory.lock:
            exchange.members.add(self)

    if not TYPE_CHECKING:

        def prepare(self, *args: Any, **options: Any) -> Any:
            return self._patiently(partial(super().prepare, *args, **options))

        def prepare_warming(self, *args: Any, **options: Any) -> Any:
            return self._patiently(partial(super().prepare_warming, *args, **options))

    def due_pings(self) -> list[Call]:
        """Only those for which it is known that no other worker has taken the conversation over."""
        pings = []
        for ping in super().due_pings():
            if ping.series is not None and self.exchange.has_heard_all_since(ping.series.began):
                pings.append(ping)
            else:
                ping.withdraw()
        return pings

    def _patiently(self, prepare: Callable[[], Call]) -> Call:
        """Every wait of the call for a store, now and when it ends, comes out of one allowance."""
        patience = Patience()
        patience(self.exchange.before_call)
        call = patience(prepare)
        if not call.counts_many:
            call.run_errand = patience
        return call
