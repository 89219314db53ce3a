"""Puts imported calls into the ledger, once each."""

from collections.abc import Callable, Sequence
from decimal import Decimal

from msgspec import Struct

from keepwarm.accounting.record import Record
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.imports import RevisableLedger, Stored, revised
from keepwarm.ledger.location import Database
from keepwarm.ledger.rows import Row, storable, to_row
from keepwarm.misses.loss import total
from keepwarm.tools.importing import claude_code, codex
from keepwarm.tools.importing.history import History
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


def load(
    records: Sequence[Record],
    history: History,
    location: Database,
    advance: Callable[[int], object],
) -> Loaded:
    loader = _Loader(RevisableLedger(location), history, records)
    for start in range(0, len(records), _BATCH):
        loader.store(batch := records[start : start + _BATCH])
        advance(len(batch))
    return loader.result


class _Loader:
    def __init__(
        self, ledger: RevisableLedger, history: History, records: Sequence[Record]
    ) -> None:
        self.result = Loaded()
        self._ledger, self._history = ledger, history
        times = [record.at for record in records]
        self._alike = ledger.between(min(times) - _SAME_MOMENT, max(times) + _SAME_MOMENT)
        self._rows: dict[str | None, str] = {}  # by a call's id, that of its row
        self._taken: set[str] = set()  # rows that are known to be some call's

    def store(self, batch: Sequence[Record]) -> None:
        calls = [self._history.calls[record.id] for record in batch]
        stored = self._ledger.columns({name for call in calls for name in self._ids(call)})
        new, changed = [], []
        for record, call in zip(batch, calls, strict=True):
            name = self._row_id(call, stored)
            if name not in stored and (twin := self._twin(record, call)):
                name = twin.id
                if _was_metered(twin):
                    self._rows[call.id] = name
                    self.result.metered += 1
                    continue
                stored |= self._ledger.columns({name})
            self._rows[call.id] = name
            self._taken.add(name)
            row = to_row(record) | {"id": name}
            if record.miss is not None:
                row["miss_against"] = self._rows.get(record.miss.against)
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

    def _ids(self, call: Logged) -> tuple[str, str]:
        """The one that the log gives it, and the one for when another call has that too."""
        given = self._history.shared_ids.get(call.id, call.id)
        return storable(given), storable(call.own_id or given)

    def _row_id(self, call: Logged, stored: dict[str, Row]) -> str:
        """An earlier import may have seen fewer, or other, calls with the same id."""
        given, own = self._ids(call)
        if own in stored or given not in stored:
            return own if own in stored else storable(call.id)
        row = stored[given]
        inputs = row["uncached"], row["cache_read"], row["cache_write"]
        same = row["at"] == call.at or (inputs == call.inputs and not self._shares_id(call))
        return given if same and given not in self._taken else own

    def _twin(self, record: Record, call: Logged) -> Stored | None:
        alike = self._alike.get(call.inputs, [])
        twin = next((other for other in alike if _is_twin(record, other)), None)
        if twin is not None:
            alike.remove(twin)
        return twin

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
