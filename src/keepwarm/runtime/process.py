"""`Runtime`, and this process's one instance of it for each set of settings.

`wrap` loads this file, so slow imports are put off until they are needed.
"""

import logging
import time
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet, WeakValueDictionary

from keepwarm.bounded import Bounded
from keepwarm.forks import ProcessLock
from keepwarm.ledger.location import locate
from keepwarm.ledger.writer import FLUSH_TIMEOUT, flush_all
from keepwarm.runtime.config import load_settings, settings_in_force
from keepwarm.runtime.folders import data_dir, lasting_data_dir
from keepwarm.runtime.recording import Recorder, totals_of
from keepwarm.settings import Budgets, Settings

if TYPE_CHECKING:
    from keepwarm.accounting.record import Event, Subscriber
    from keepwarm.ledger.totals import Totals
    from keepwarm.runtime.sharing import Exchange
    from keepwarm.sharing.trading import TradingCounters

log = logging.getLogger("keepwarm")


class Runtime:
    """An engine whose calls reach the ledger, the machine's budgets and the subscribers.

    It learns through `exchange`, which outlives it, or else through one of its own.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.time,
        exchange: "Exchange | None" = None,
    ) -> None:
        from keepwarm.runtime import ladder, outer, telemetry
        from keepwarm.runtime.errands import keep_renewing
        from keepwarm.runtime.sharing import SharingEngine

        self.settings = settings
        self.folder = data_dir()
        self._recorder = Recorder(settings, self.folder)
        self.ledger = self._recorder.ledger
        if _keeps_accounts(settings) and lasting_data_dir() is None:
            _warn_of_temporary(self.folder)
        self._owns_exchange = exchange is None
        exchange = exchange or _new_exchange(settings, self.folder, clock)
        self._archive = exchange.archive
        self._counters: TradingCounters | None = None
        if settings.budgets.given() or settings.keep_alive:
            self._open_counters()
        self.engine = SharingEngine(settings, exchange, self._counters)
        self.stores = outer.stores_of(settings, self.ledger, self.engine.services.counters)
        self.engine.services.budgeting.proxy_keeps = partial(outer.proxy_keeps, self.stores)
        self.engine.services.hold_place = self._recorder.hold_place
        self.engine.services.find_row = self._recorder.find_pending
        if _keeps_accounts(settings) or settings.shared_state != "off":
            self.engine.services.claims = self._open_counters
        self.engine.services.budgeting.on_holding = keep_renewing
        if settings.opentelemetry:
            self.engine.services.trace_context = telemetry.current_context
            self.engine.subscribe(telemetry.emit_span)
        if settings.update_prices:
            from keepwarm.runtime.price_updates import keep_prices_fresh

            keep_prices_fresh()
            self.engine.subscribe(keep_prices_fresh)
        self.engine.subscribe(self._publish)
        self._pricer = ladder.pricer
        if settings.prompt_cache != "off" and (writer := self._recorder.writer) is not None:
            self.engine.services.overhear = partial(self._pricer.overhear, settings, writer.put)
        with _lock:
            _live.add(self)

    def flush(self, timeout: float = FLUSH_TIMEOUT) -> bool:
        """Write what was learned, and every finished call. False if the ledger lacks some."""
        self._pricer.flush(timeout)
        self.engine.exchange.flush(timeout)
        return self._recorder.writer is None or self._recorder.writer.flush(timeout)

    def resume(self) -> None:
        """Start sending the rows that earlier processes left waiting, ahead of any call."""
        if self._recorder.writer is not None:
            self._recorder.writer.resume()

    def sync(self) -> None:
        """Exchange what was learned with the other workers now. Never raises; waits briefly."""
        self.engine.exchange.sync()

    def close(self) -> None:
        """Flush, and let go of the thread and files. A call still open is recorded all the same."""
        with _lock:
            for key in [key for key, runtime in _shared.items() if runtime is self]:
                del _shared[key]
                _recent.pop(key, None)
        self._pricer.end_stretch()
        if self._owns_exchange:
            self.engine.exchange.close()
        else:
            self.engine.exchange.flush()
        self._recorder.close()
        if self._counters is not None:
            self._counters.close()

    def _open_counters(self) -> "TradingCounters":
        """The budgets' store. Batches and background calls use it even if there is no budget."""
        from keepwarm.runtime.budget_stores import store_for

        self._counters = store_for(self._archive, self.folder.absolute(), self.ledger)
        return self._counters

    def _publish(self, event: "Event") -> None:
        if event.type == "token_usage":
            self._recorder.put(event.record)
        for callback in _subscribers.copy().values():
            try:
                callback(event)
            except Exception as error:
                # Only the type: the message is the subscriber's, and could hold anything.
                log.warning("A subscriber raised %s.", type(error).__name__)


def _new_exchange(settings: Settings, folder: Path, clock: Callable[[], float]) -> "Exchange":
    from keepwarm.runtime.archive import Archive
    from keepwarm.runtime.sharing import Exchange

    return Exchange(Archive(settings, folder, clock), clock)


def _keeps_accounts(settings: Settings) -> bool:
    """Whether the data folder holds anything that would be missed."""
    on_disk = settings.ledger not in ("stdout", "off")
    return on_disk or (settings.budgets != Budgets() and settings.shared_state in ("auto", "off"))


@cache
def _warn_of_temporary(folder: Path) -> None:
    log.warning(
        "There is no home folder to keep data in, so the ledger and budgets use %s, which may "
        "not outlast a restart. Set KEEPWARM_HOME to a folder that does.",
        folder,
    )


_lock = ProcessLock()
_live: WeakSet[Runtime] = WeakSet()
_shared: WeakValueDictionary[Hashable, Runtime] = WeakValueDictionary()
# A client that is wrapped for one request takes its runtime with it, unless it is held here.
_recent: Bounded[Hashable, Runtime] = Bounded(128)
_exchanges: "WeakValueDictionary[Hashable, Exchange]" = WeakValueDictionary()
_subscribers: dict[object, "Subscriber"] = {}


def runtime_for(settings: Settings | None = None, base: Runtime | None = None) -> Runtime:
    """This process's one runtime for `settings` over those of `base`, or over the user's."""
    if settings is None and base is not None:
        return base
    settings = settings_in_force(settings, base.settings if base else None)
    folder = data_dir()
    # A cap that was asked for binds the layers above it, where the same one by default does not.
    key = folder, settings, "keep_alive_daily_usd" in settings.named()
    destination = folder, settings.secret, settings.shared_state, settings.learned_file
    with _lock:
        if (runtime := _shared.get(key)) is None:
            exchange = _exchanges.get(destination) or _new_exchange(settings, folder, time.time)
            _exchanges[destination] = exchange
            runtime = _shared[key] = Runtime(settings, exchange=exchange)
        return _recent.put(key, runtime)


def flush(timeout: float = FLUSH_TIMEOUT) -> bool:
    """Write every finished call to the ledger now, and save what keepwarm has learned.

    Call it before a serverless host freezes the process. `timeout` is in seconds, and is 30 by
    default. Returns `False` if some calls have not reached the ledger.
    """
    from keepwarm.runtime.ladder import pricer
    from keepwarm.runtime.sharing import flush_exchanges

    pricer.flush(timeout)
    flush_exchanges(timeout)
    return flush_all(timeout)


def subscribe(callback: "Subscriber") -> Callable[[], None]:
    """Have `callback` called with the events of every call in this process.

    The events are `TokenUsage` and `LedgerReconciled`. The callback runs on the call's own thread,
    so keep it short. Its errors fail no call. Returns a function that ends the subscription.
    """
    token = object()
    _subscribers[token] = callback

    def unsubscribe() -> None:
        _subscribers.pop(token, None)

    return unsubscribe


def session_totals(session: str) -> "Totals":
    """Flush, and return a session's totals from the ledger, whichever processes made the calls.

    The attributes are the totals of `keepwarm report --json`, such as `calls`, `cost` and `saved`.
    Raises `KeepwarmError` if no ledger is kept.
    """
    folder = data_dir()
    with _lock:
        ledgers = {runtime.ledger for runtime in _live if runtime.folder == folder}
    ledgers = ledgers or {locate(load_settings().ledger, folder)}
    flush()
    return totals_of(session, ledgers, folder)
