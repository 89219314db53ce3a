"""Compares the calls before some moment with those from then on."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.errors import KeepwarmError
from keepwarm.ledger.location import Database
from keepwarm.ledger.selection import Selection
from keepwarm.ledger.totals import Totals, summarize, totals_of_nothing

AMOUNTS = ("cost", "baseline_cost", "added_by_keepwarm", "projected_saving")


class Periods(Struct, frozen=True):
    at: float
    before: Totals
    after: Totals


def compare(ledger: Database, selection: Selection, at: float, *, simulated: bool) -> Periods:
    since, until = selection.since, selection.until
    if (since is not None and at <= since) or (until is not None and at >= until):
        raise KeepwarmError("--compare must be later than --since, and earlier than --until.")

    def totals(period: Selection) -> Totals:
        found = summarize([ledger], period, by="day", limit=1).kinds.get(simulated)
        return found.totals if found else totals_of_nothing()

    return Periods(at, totals(replace(selection, until=at)), totals(replace(selection, since=at)))


def per_call(totals: Totals) -> dict[str, Decimal | None]:
    """Each amount over the calls that have it, so that failed calls make nothing look cheaper."""
    averages = {}
    for name in AMOUNTS:
        amount, calls = getattr(totals, name), totals.priced_calls
        calls -= totals.unprojected if name == "projected_saving" else 0
        averages[name] = round(amount / calls, 9) if calls and amount is not None else None
    return averages
