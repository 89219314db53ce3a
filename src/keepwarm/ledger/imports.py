"""Stores imported calls, and revises them when their log has grown or is read in a new way."""

from collections.abc import Collection, Sequence

from msgspec import Struct
from sqlalchemy import bindparam, select, update

from keepwarm.ledger import schema
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.rows import Row

_BILLED = (
    *("model", "service_tier", "traits", "flags", "partial"),
    *("estimated_input", "cache_write_by_ttl", *schema.SUMMED),
)
# These rest on the call before. Sessions and conversations stay, as a copy names them otherwise.
_COMPARED = ("shared_tokens", *(c.name for c in schema.calls.c if c.name.startswith("miss_")))
_REVISED = (*_BILLED, *_COMPARED)
_MOST_IDS = 999  # in a query, for SQLite before 3.32

Inputs = tuple[int, int, int]  # uncached, read, written


class Stored(Struct, frozen=True, array_like=True):
    """Enough of a row to tell whose call it is, and whether it has changed."""

    id: str
    at: float
    account: str | None
    conversation: str | None
    uncached: int
    cache_read: int
    cache_write: int
    output: int
    cost_micro: int | None
    miss_cause: str | None
    miss_tokens: int | None

    @property
    def inputs(self) -> Inputs:
        return self.uncached, self.cache_read, self.cache_write


class RevisableLedger(Ledger):
    def between(self, start: float, end: float) -> dict[str, Stored]:
        """The real calls of a period, by id."""
        row = schema.calls.c
        query = select(*row[Stored.__struct_fields__]).where(
            row.at.between(start, end), row.uncached.is_not(None), row.simulated.is_(False)
        )
        return {each[0]: Stored(*each) for each in self.fetch(query)}

    def columns(self, ids: Collection[str]) -> dict[str, Row]:
        """What may be revised of those calls that are stored, by id."""
        names, row = ("id", "at", *_REVISED), schema.calls.c
        query, wanted = select(*row[names]), sorted(ids)
        few = (wanted[start : start + _MOST_IDS] for start in range(0, len(ids), _MOST_IDS))
        found = self.fetch(*(query.where(row.id.in_(each)) for each in few))
        return {each[0]: dict(zip(names, each, strict=True)) for each in found}

    def revise(self, revisions: Sequence[Row]) -> None:
        if not revisions:
            return
        statement = update(schema.calls).where(schema.calls.c.id == bindparam("call"))
        with self._connect() as connection:
            self._begin_writing(connection)
            connection.execute(statement, revisions)
            connection.commit()


def revised(stored: Row, row: Row, *, counts_only: bool) -> Row | None:
    """What `revise` takes to bring `stored` in line with `row`, or None if it is already."""
    columns, names = schema.to_columns(row), _BILLED if counts_only else _REVISED
    if not (changes := {name: columns[name] for name in names if columns[name] != stored[name]}):
        return None
    return {name: stored[name] for name in _REVISED} | changes | {"call": stored["id"]}
