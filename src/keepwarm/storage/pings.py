"""The pings that no later call of their conversation made use of."""

from sqlalchemy import ColumnElement, func, select

from keepwarm.storage.schema import calls


def after_last_turn() -> ColumnElement[bool]:
    """A conversation that is only pausing counts too, until its next call arrives."""
    row, ping = calls.alias("turn").c, calls.alias("ping").c
    last = (
        select(row.conversation, func.max(row.at).label("at"))
        .where(row.kind == "call")
        .group_by(row.conversation)
        .subquery()
        .c
    )
    return calls.c.id.in_(
        select(ping.id).where(
            ping.kind == "ping", ping.conversation == last.conversation, ping.at > last.at
        )
    )
