"""Counts the usage of a batch's result or a background call once, however often it is fetched.

The row's id is a keyed hash of the provider's id, and the ledger takes no id twice. Each process
that fetches the result also claims that id in the budgets' store. Only the first to claim it counts
it toward budgets, and tells subscribers and metrics.
"""

from collections.abc import Sequence

from keepwarm.accounting.budgets import DAY
from keepwarm.accounting.counters import Change, Spent
from keepwarm.accounting.record import Record
from keepwarm.engine.services import Services
from keepwarm.engine.values import Parsed

KEPT = 60 * DAY  # providers keep results for 55 days at the most


def row_id(services: Services, parsed: Parsed, *provider_ids: str) -> str:
    """The credential is left out, as any key of a project can read what another began."""
    keyed, name = services.memory.keyed, ascii((parsed.endpoint.origin, provider_ids))
    return f"{keyed('row', name):016x}{keyed(name, 'row'):016x}"


def count_once(
    services: Services, bills: Sequence[tuple[Parsed, Record]]
) -> list[tuple[Parsed, Record]]:
    """Count, publish and return those that are new. It waits for a store, so make it an errand.

    Each record's id is a `row_id`, and its `Parsed` says whose budgets pay.
    """
    try:
        now = services.clock()
        claims = [Change(_key("counted", *bill), Spent(1), now + KEPT) for bill in bills]
        # An id that comes twice in one list is claimed for its last record.
        unique = dict(zip(claims, bills, strict=True))
        totals = services.claims().add(list(unique), now)
        new = [bill for bill, to in zip(unique.values(), totals, strict=True) if to.tokens == 1]
        for parsed, record in new:
            services.budgeting.assess(parsed, record)
            services.publish(record)
        services.budgeting.count(new)
    except Exception as error:
        services.notices.fault("A stored result was not counted", error)
        return []
    return new


def claim_for(row: str, at: float) -> Change:
    """What the process that wrote a row had claimed, for a store that has lost it."""
    return Change(f"counted:direct:{row}", Spent(1), at + KEPT)


def note_begun(services: Services, parsed: Parsed, record: Record) -> None:
    """Tell every process that this row awaits its usage."""
    now = services.clock()
    services.claims().add([Change(_key("begun", parsed, record), Spent(1), now + KEPT)], now)


def progress(services: Services, parsed: Parsed, record: Record) -> tuple[bool, bool]:
    """Whether it is known to have begun, and whether it has been counted."""
    keys = [_key(step, parsed, record) for step in ("begun", "counted")]
    noted, counted = services.claims().read(keys, services.clock())
    return noted.tokens > 0, counted.tokens > 0


def _key(step: str, parsed: Parsed, record: Record) -> str:
    # A client and its proxy each have subscribers, and may each have budgets.
    return f"{step}:{parsed.relayed.side if parsed.relayed else 'direct'}:{record.id}"
