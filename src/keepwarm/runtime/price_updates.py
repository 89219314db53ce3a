"""With `update_prices`: fetches genai-prices' newest table, for the whole process.

Its own updater is not used, because that thread does not come through a fork into a worker.
"""

import logging
import time
from functools import lru_cache

from genai_prices import UpdatePrices
from genai_prices.data_snapshot import set_custom_snapshot

from keepwarm.background import start_thread
from keepwarm.forks import in_each_child

_EVERY = 3600  # seconds
_source = UpdatePrices()  # it remembers the last table, so an unchanged one is not sent again


def fetch_prices() -> None:
    """Never raises. After a failure, the table in force stays."""
    try:
        set_custom_snapshot(_source.fetch())
    except Exception as error:
        logging.getLogger("keepwarm").warning(
            "Newer prices could not be fetched (%s).", type(error).__name__
        )


def keep_prices_fresh(event: object = None) -> None:
    """Call this whenever prices are in use. It fetches once an hour, and never waits."""
    _fetch_once(time.monotonic() // _EVERY)


@lru_cache(1)
def _fetch_once(hour: float) -> None:
    start_thread("prices", fetch_prices)


in_each_child(_fetch_once.cache_clear)
