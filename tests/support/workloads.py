"""The public workloads as timed traffic."""

from keepwarm.simulator.translate import from_chat
from tests.support.data import workload

__all__ = ["from_chat", "timeline"]

SESSION_GAP, REQUEST_GAP = 60, 15


def timeline(name):
    """(seconds from the start, session, Chat request), in time order."""
    due = {}
    rows = []
    for row in workload(name):
        session = row["session"]
        untimed = due.setdefault(session, SESSION_GAP * len(due))
        due[session] += REQUEST_GAP
        rows.append((untimed if row["at"] is None else row["at"], session, row["request"]))
    yield from sorted(rows, key=lambda row: row[0])
