"""The pings that no later call of their conversation made use of."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from msgspec import Struct
from sqlalchemy import func, select

from keepwarm.storage.ledger import Ledger
from keepwarm.storage.schema import calls, to_dollars


class Waste(Struct, frozen=True):
    pings: int
    cost: Decimal  # of those that have a price


def pings_after_last_turn(
    ledgers: Iterable[Path], since: float | None = None, until: float | None = None
) -> Waste:
    """A conversation that is only pausing counts too, until its next call arrives."""
    row = calls.c
    last = (
        select(row.conversation, func.max(row.at).label("at"))
        .where(row.kind == "call")
        .group_by(row.conversation)
        .subquery()
    )
    query = (
        select(func.count(), func.sum(row.cost_micro), func.sum(row.cost_femto))
        .join_from(calls, last, row.conversation == last.c.conversation)
        .where(row.kind == "ping", row.at > last.c.at)
    )
    if since is not None:
        query = query.where(row.at >= since)
    if until is not None:
        query = query.where(row.at < until)
    found = [each for path in ledgers for each in Ledger.at(path).fetch(query)]
    pings, micro, femto = (sum(each[column] or 0 for each in found) for column in range(3))
    return Waste(pings, to_dollars(micro, femto))
