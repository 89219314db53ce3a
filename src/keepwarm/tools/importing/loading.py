"""Puts imported calls into the ledger, once each."""

import time
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from importlib import metadata
from pathlib import Path

from msgspec import Struct
from xxhash import xxh3_128_digest

from keepwarm.accounting.record import Record
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.imports import Inputs, RevisableLedger, Stored, revised
from keepwarm.ledger.location import Database
from keepwarm.ledger.rows import Row, storable, to_row
from keepwarm.misses.loss import total
from keepwarm.settings import Settings
from keepwarm.tools.importing import claude_code, codex
from keepwarm.tools.importing.history import History
from keepwarm.tools.importing.kept import keep, packed, recall
from keepwarm.tools.importing.logged import SUMMARY, Logged

_BATCH = 3000  # calls to a transaction, during which other writers wait
_SAME_MOMENT = 120  # seconds between two accounts of one call


class Loss(Struct):
    calls: int = 0
    lost_tokens: int = 0
    lost_usd: Decimal | None = None  # of those that have a price


class Loaded(Struct):
    added: int = 0
    updated: int = 0  # their logs have grown, or an earlier version read them wrongly
    known: int = 0
    metered: int = 0  # keepwarm recorded them as they were made


class _Settled(Struct, array_like=True):
    """A call's row as an import left it, and the call's exact prices."""

    row: Stored
    cost: Decimal | None
    lost_usd: Decimal | None


def load(
    records: Sequence[Record],
    history: History,
    location: Database,
    file: Path,
    version: str,
    settings: Settings,
    advance: Callable[[int], object],
) -> Loaded:
    """A call is passed over while it, its row and the prices are as `file` says that they were."""
    table = time.time() if settings.update_prices else metadata.version("genai-prices")
    pricing = xxh3_128_digest(repr((version, table, settings.models)).encode())
    ledger, times = RevisableLedger(location), [record.at for record in records]
    period = min(times) - _SAME_MOMENT, max(times) + _SAME_MOMENT
    earlier, rows = recall(file, dict[bytes, _Settled]), ledger.between(*period)
    loader, kept, left = _Loader(ledger, history, rows.values()), dict[bytes, _Settled](), []
    for record in records:
        call = history.calls[record.id]
        facts = packed((pricing, record, call, history.follows[call.id], loader.ids(call)))
        key = facts and xxh3_128_digest(facts)
        if (settled := earlier.get(key)) and rows.get(settled.row.id) == settled.row:
            loader.pass_over(record, call, kept.setdefault(key, settled))
        else:
            left.append((key, record))
    advance(len(kept))
    for start in range(0, len(left), _BATCH):
        loader.store(batch := [record for _, record in left[start : start + _BATCH]])
        advance(len(batch))
    if left:
        rows = ledger.between(*period)
        for key, record in left:
            if key and (row := rows.get(loader.row_ids[record.id])):
                lost = record.miss.lost_usd if record.miss else None
                kept[key] = _Settled(row, record.cost, lost)
        keep(file, kept)
    return loader.result


class _Loader:
    def __init__(self, ledger: RevisableLedger, history: History, rows: Iterable[Stored]) -> None:
        self.result = Loaded()
        self.row_ids: dict[str | None, str] = {}  # by a call's id
        self._ledger, self._history = ledger, history
        self._taken: set[str] = set()  # rows that are known to be some call's
        self._alike: dict[Inputs, dict[str, Stored]] = {}  # rows that may yet be a twin, by id
        for row in rows:
            self._alike.setdefault(row.inputs, {})[row.id] = row

    def pass_over(self, record: Record, call: Logged, settled: _Settled) -> None:
        record.cost, row = settled.cost, settled.row
        if record.miss:
            record.miss.lost_usd = settled.lost_usd
        self.row_ids[call.id] = row.id
        self._taken.add(row.id)
        if row.id not in self.ids(call):
            self._alike[row.inputs].pop(row.id, None)
        self.result.metered += _was_metered(row)
        self.result.known += not _was_metered(row)

    def store(self, batch: Sequence[Record]) -> None:
        calls = [self._history.calls[record.id] for record in batch]
        stored = self._ledger.columns({name for call in calls for name in self.ids(call)})
        new, changed = [], []
        for record, call in zip(batch, calls, strict=True):
            name = self._row_id(call, stored)
            if name not in stored and (twin := self._twin(record, call)):
                name = twin.id
                if _was_metered(twin):
                    self.row_ids[call.id] = name
                    self.result.metered += 1
                    continue
                stored |= self._ledger.columns({name})
            self.row_ids[call.id] = name
            self._taken.add(name)
            row = to_row(record) | {"id": name}
            if record.miss is not None:
                row["miss_against"] = self.row_ids.get(record.miss.against)
            if name not in stored:
                new.append(row)
            elif revision := self._revision(call, row, stored[name]):
                changed.append(revision)
            else:
                self.result.known += 1
        self._ledger.insert(new, _refuse)
        self._ledger.revise(changed)
        self.result.added += len(new)
        self.result.updated += len(changed)

    def ids(self, call: Logged) -> tuple[str, str]:
        """The one that the log gives it, and the one for when another call has that too."""
        given = self._history.shared_ids.get(call.id, call.id)
        return storable(given), storable(call.own_id or given)

    def _row_id(self, call: Logged, stored: dict[str, Row]) -> str:
        """An earlier import may have seen fewer, or other, calls with the same id."""
        given, own = self.ids(call)
        if own in stored or given not in stored:
            return own if own in stored else storable(call.id)
        row = stored[given]
        inputs = row["uncached"], row["cache_read"], row["cache_write"]
        same = row["at"] == call.at or (inputs == call.inputs and not self._shares_id(call))
        return given if same and given not in self._taken else own

    def _twin(self, record: Record, call: Logged) -> Stored | None:
        alike = self._alike.get(call.inputs, {})
        twins = (name for name, other in alike.items() if _is_twin(record, other))
        return alike.pop(next(twins, ""), None)

    def _revision(self, call: Logged, row: Row, stored: Row) -> Row | None:
        """None unless this account of the call differs, and is as full as the stored one."""
        lead = call.usage.output - (stored["output"] or 0)
        if call.id.endswith(SUMMARY) and not stored["id"].endswith(SUMMARY):
            return revised(stored, row, counts_only=True) if lead > 0 else None
        if lead < 0 and not self._shares_id(call):
            return None
        return revised(stored, row, counts_only=self._history.follows[call.id] is None)

    def _shares_id(self, call: Logged) -> bool:
        return call.id in self._history.shared_ids


def losses(records: Sequence[Record]) -> dict[str, Loss]:
    found: dict[str, Loss] = {}
    for miss in (record.miss for record in records if record.miss):
        loss = found.setdefault(miss.cause.value, Loss())
        loss.calls += 1
        loss.lost_tokens += miss.lost_tokens
        loss.lost_usd = total([loss.lost_usd, miss.lost_usd])
    return found


def _is_twin(record: Record, other: Stored) -> bool:
    """Whether a stored call with the same input counts is this one, under another id."""
    if _was_metered(other):
        return abs(other.at - record.at) <= _SAME_MOMENT
    summarized = record.id.endswith(SUMMARY) or other.id.endswith(SUMMARY)
    return summarized and other.conversation == record.conversation


def _was_metered(call: Stored) -> bool:
    return call.account not in (claude_code.AGENT, codex.AGENT)


def _refuse(error: Exception) -> None:
    raise KeepwarmError(f"A call could not be stored in the ledger ({type(error).__name__}).")
