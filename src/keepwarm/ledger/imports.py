"""Stores imported calls, and revises them when their log has grown or is read in a new way."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct, msgpack
from sqlalchemy import bindparam, select, update
from xxhash import xxh3_64_intdigest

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
_READ = ("id", "at", *_REVISED)
_MOST_IDS = 999  # in a query, for SQLite before 3.32

Inputs = tuple[int, int, int]  # uncached, read, written


class Stored(Struct, frozen=True):
    """Enough of a row to tell whose call it is."""

    id: str
    at: float
    account: str | None
    conversation: str | None
    uncached: int
    cache_read: int
    cache_write: int

    @property
    def inputs(self) -> Inputs:
        return self.uncached, self.cache_read, self.cache_write


class RevisableLedger(Ledger):
    def between(self, start: float, end: float) -> list[Stored]:
        """The calls of a period, less those that were simulated."""
        row = schema.calls.c
        query = select(*row[Stored.__struct_fields__]).where(
            row.at.between(start, end), row.uncached.is_not(None), row.simulated.is_(False)
        )
        return [Stored(*each) for each in self.fetch(query)]

    def columns(self, ids: Collection[str]) -> dict[str, Row]:
        """What may be revised of those calls that are stored, by id."""
        return {row[0]: dict(zip(_READ, row, strict=True)) for row in self._rows(ids)}

    def digests(self, ids: Collection[str]) -> dict[str, int]:
        """A hash of those same columns, to tell later whether any has changed."""
        return {row[0]: xxh3_64_intdigest(msgpack.encode(row[:])) for row in self._rows(ids)}

    def _rows(self, ids: Collection[str]) -> Sequence[Sequence[Any]]:
        row, wanted = schema.calls.c, sorted(ids)
        query = select(*row[_READ])
        few = (wanted[start : start + _MOST_IDS] for start in range(0, len(ids), _MOST_IDS))
        return self.fetch(*(query.where(row.id.in_(each)) for each in few))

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
