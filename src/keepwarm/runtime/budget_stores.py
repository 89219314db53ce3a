"""Opens the budgets' store, once for each data folder or Redis, however many runtimes use it."""

import atexit
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from keepwarm.accounting.counters import Change
from keepwarm.forks import LEDGER_WORK
from keepwarm.ledger.location import Location, is_database
from keepwarm.ledger.writer import writer_for
from keepwarm.runtime.archive import Archive

if TYPE_CHECKING:
    from keepwarm.sharing.trading import TradingCounters

_stores: dict[object, "TradingCounters"] = {}


def store_for(archive: Archive, folder: Path, ledger: Location) -> "TradingCounters":
    from keepwarm.sharing.counters import SharedCounters
    from keepwarm.sharing.redis_counters import RedisCounters

    destination = folder if archive.link is None else (archive.settings.shared_state, archive.key)
    if destination not in _stores:
        if archive.link is None:
            _stores.setdefault(folder, SharedCounters(folder, partial(_recount, ledger, folder)))
        else:
            _stores.setdefault(destination, RedisCounters(archive.link.another(), archive.key))
    return _stores[destination]


def _recount(location: Location, folder: Path, now: float) -> list[Change]:
    if not is_database(location):
        return []
    writer_for(location, folder).flush()
    with LEDGER_WORK:
        from keepwarm.runtime.recount import recount
    return recount(location, now)


@atexit.register
def close_all() -> None:
    """A last chance for what a store could not take earlier. Each opens again when it is used."""
    for store in list(_stores.values()):
        store.close()
