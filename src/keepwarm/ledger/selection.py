"""The filters of a query, and the choice of the table that can answer it fastest."""

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Subquery, Table, func, literal_column, select, union_all

from keepwarm.ledger.rows import storable
from keepwarm.ledger.schema import HOUR, SUM_KEYS, SUMMED, calls, sums

_NAMED = ("session", "model", "tenant", "label", "site")


class Selection(Struct, frozen=True, kw_only=True):
    since: float | None = None
    until: float | None = None  # up to this moment, but without it
    session: str | None = None
    model: str | None = None
    tenant: str | None = None
    label: str | None = None
    site: str | None = None
    among: tuple[str, tuple[str, ...]] | None = None  # a column, and stored names; "" is no name

    @property
    def names(self) -> dict[str, str]:
        """The names that were asked for, by column."""
        given = {name: getattr(self, name) for name in _NAMED}
        return {name: text for name, text in given.items() if text is not None}


def within(table: Table, selection: Selection) -> list[ColumnElement[bool]]:
    wanted = [table.c[name] == storable(text) for name, text in selection.names.items()]
    if selection.among is not None:
        column, names = table.c[selection.among[0]], selection.among[1]
        wanted.append(column.in_(names) | column.is_(None) if "" in names else column.in_(names))
    if selection.since is not None:
        wanted.append(table.c.at >= selection.since)
    if selection.until is not None:
        wanted.append(table.c.at < selection.until)
    return wanted


def hourly(selection: Selection) -> Subquery:
    """The selected calls as rows of `sums`: whole hours from there, and the rest call by call."""
    since, until = selection.since, selection.until
    whole = within(sums, replace(selection, since=None, until=None))
    edges = []
    if since is not None:
        first = -int(-since // HOUR)
        whole.append(sums.c.hour >= first)
        end = first * HOUR if until is None else min(first * HOUR, until)
        edges.append(replace(selection, until=end))
        since = end
    if until is not None:
        last = int(until // HOUR)
        whole.append(sums.c.hour < last)
        start = last * HOUR if since is None else max(last * HOUR, since)
        edges.append(replace(selection, since=start))
    single = [
        *(calls.c[name] for name in SUM_KEYS),
        literal_column("1"),
        *(func.coalesce(calls.c[name], 0) for name in SUMMED),
    ]
    rest = (select(*single).where(*within(calls, edge)) for edge in edges)
    return union_all(select(sums).where(*whole), *rest).subquery()
