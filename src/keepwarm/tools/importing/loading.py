"""Puts imported calls into the ledger, once each."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path

from msgspec import Struct

from keepwarm.accounting.record import Record
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.imports import Inputs, RevisableLedger, Stored, revised
from keepwarm.ledger.location import Database
from keepwarm.ledger.rows import Row, storable, to_row
from keepwarm.misses.loss import total
from keepwarm.settings import Settings
from keepwarm.tools.importing import claude_code, codex
from keepwarm.tools.importing.history import History
from keepwarm.tools.importing.logged import SUMMARY, Logged
from keepwarm.tools.importing.settled import Settled, SettledCalls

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


def load(
    records: Sequence[Record],
    history: History,
    location: Database,
    file: Path,
    version: str,
    settings: Settings,
    advance: Callable[[int], object],
) -> Loaded:
    """`file` keeps the calls that the next import can pass over."""
    ledger = RevisableLedger(location)
    loader, settled = _Loader(ledger, history), SettledCalls(file, ledger, version, settings)
    left = []
    for record in records:
        ids = history.calls[record.id].own_id, history.shared_ids.get(record.id)
        key = settled.key(record, ids, history.follows[record.id])
        if found := settled.find(key):
            loader.pass_over(record, found)
        else:
            left.append((key, record))
    advance(len(records) - len(left))
    if left:
        loader.store([record for _, record in left], advance)
        settled.save({key: loader.outcomes[record.id] for key, record in left})
    return loader.result


class _Loader:
    def __init__(self, ledger: RevisableLedger, history: History) -> None:
        self.result = Loaded()
        self.outcomes: dict[str | None, Settled] = {}  # by a call's id
        self._ledger, self._history = ledger, history
        self._taken: set[str] = set()  # rows that are known to be some call's
        self._stored: dict[str, Row] = {}  # rows that have a call's id
        self._alike: dict[Inputs, list[Stored]] = {}  # rows that may be a call's under another id

    def pass_over(self, record: Record, settled: Settled) -> None:
        record.cost = settled.cost
        if record.miss:
            record.miss.lost_usd = settled.lost_usd
        self._settle(record, settled.row_id, settled.metered)
        self.result.known += not settled.metered

    def store(self, records: Sequence[Record], advance: Callable[[int], object]) -> None:
        calls = [self._history.calls[record.id] for record in records]
        self._stored = self._ledger.columns({name for call in calls for name in self._ids(call)})
        times = [call.at for call in self._history.calls.values()]
        for row in self._ledger.between(min(times) - _SAME_MOMENT, max(times) + _SAME_MOMENT):
            self._alike.setdefault(row.inputs, []).append(row)
        for start in range(0, len(records), _BATCH):
            self._store_batch(batch := records[start : start + _BATCH])
            advance(len(batch))

    def _store_batch(self, batch: Sequence[Record]) -> None:
        new, changed, stored = [], [], self._stored
        for record in batch:
            call = self._history.calls[record.id]
            name = self._row_id(call)
            if name not in stored and (twin := self._twin(record, call)):
                name = twin.id
                if _was_metered(twin):
                    self._settle(record, name, metered=True)
                    continue
                stored |= self._ledger.columns({name})
            self._settle(record, name)
            row = to_row(record)
            row["id"] = name
            if record.miss is not None:
                row["miss_against"] = self.outcomes[record.miss.against].row_id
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

    def _settle(self, record: Record, row_id: str, metered: bool = False) -> None:
        lost = record.miss.lost_usd if record.miss else None
        self.outcomes[record.id] = Settled(row_id, metered, record.cost, lost)
        self._taken.add(row_id)
        self.result.metered += metered

    def _ids(self, call: Logged) -> tuple[str, str]:
        """The one that the log gives it, and the one for when another call has that too."""
        given = self._history.shared_ids.get(call.id, call.id)
        return storable(given), storable(call.own_id or given)

    def _row_id(self, call: Logged) -> str:
        """An earlier import may have seen fewer, or other, calls with the same id."""
        given, own = self._ids(call)
        stored = self._stored
        if own in stored or given not in stored:
            return own if own in stored else storable(call.id)
        row = stored[given]
        inputs = row["uncached"], row["cache_read"], row["cache_write"]
        same = row["at"] == call.at or (inputs == call.inputs and not self._shares_id(call))
        return given if same and given not in self._taken else own

    def _twin(self, record: Record, call: Logged) -> Stored | None:
        free = (row for row in self._alike.get(call.inputs, ()) if row.id not in self._taken)
        return next((row for row in free if _is_twin(record, row)), None)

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
