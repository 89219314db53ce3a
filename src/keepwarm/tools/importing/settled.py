"""The calls that an import can pass over, which saves pricing them and comparing their rows."""

import time
from decimal import Decimal
from importlib import metadata
from pathlib import Path

from msgspec import Struct
from xxhash import xxh3_128_digest

from keepwarm.ledger.imports import RevisableLedger
from keepwarm.settings import Settings
from keepwarm.tools.importing.kept import keep, packed, recall


class Settled(Struct, array_like=True):
    """How an import left a call."""

    row_id: str
    metered: bool  # keepwarm wrote that row itself, as the call was made
    cost: Decimal | None
    lost_usd: Decimal | None
    row_digest: int = 0


class SettledCalls:
    """A call stays settled while it, its row and the prices are as `file` says that they were."""

    def __init__(
        self, file: Path, ledger: RevisableLedger, version: str, settings: Settings
    ) -> None:
        self._file, self._ledger = file, ledger
        table = time.time() if settings.update_prices else metadata.version("genai-prices")
        self._pricing = xxh3_128_digest(repr((version, table, settings.models)).encode())
        earlier = recall(file, dict[bytes, Settled])
        digests = ledger.digests({call.row_id for call in earlier.values()})
        self._earlier = {
            key: call
            for key, call in earlier.items()
            if digests.get(call.row_id) == call.row_digest
        }
        self._found: dict[bytes, Settled] = {}

    def key(self, *facts: object) -> bytes:
        """From all that a call's row depends on. Empty for a call that cannot be kept."""
        content = packed((self._pricing, facts))
        return content and xxh3_128_digest(content)

    def find(self, key: bytes) -> Settled | None:
        if call := self._earlier.get(key):
            self._found[key] = call
        return call

    def save(self, stored: dict[bytes, Settled]) -> None:
        """Keep the calls that were found, and those that have just been `stored`."""
        digests = self._ledger.digests({call.row_id for call in stored.values()})
        for key, call in stored.items():
            if key and call.row_id in digests:
                call.row_digest = digests[call.row_id]
                self._found[key] = call
        keep(self._file, self._found)
