"""The answer to "did it help?", in the same words for `report`, `run` and the dashboard."""

from keepwarm.cli.display import counted, dollars, percent
from keepwarm.ledger.totals import Totals
from keepwarm.ledger.verdict import ENOUGH_CALLS, Verdict
from keepwarm.planning.decisions import StandDown

_STOOD_DOWN = "left to your own caching: keepwarm stood down, since"
_CAVEATS = {
    "stood_down_unread": f"{_STOOD_DOWN} {StandDown.UNREAD.value}.",
    "stood_down_losses": f"{_STOOD_DOWN} {StandDown.LOSSES.value}.",
    "stood_down_risk": f"{_STOOD_DOWN} {StandDown.RISK.value}.",
    "imported": "imported: counted at API prices, which a subscription does not pay.",
    "unpriced": "unpriced: the model has no price, so only their tokens are counted.",
    "floor": (
        "priced at a floor: a tool's fee, or the rate of a tier, a region or an Azure deployment, "
        "is not known."
    ),
    "uncompared": "priced by the provider alone: in what was paid, but not in the savings.",
    "unprojected": (
        "with no projection: made with keepwarm off or at 0.1.0, imported, or shadowed with "
        "server tools or stored history."
    ),
    "unreported": "unreported: the provider sent no usage, so tokens and cost are unknown.",
    "unmetered": "unmetered: keepwarm cannot read their endpoint's usage, so the cost is a floor.",
    "pending": "pending: begun in the background, and no request has read their usage.",
    "cache_unreported": "with no cache figures: priced as uncached, and left out of the hit rate.",
    "partial": "partial: cut short, or logged before the end, so the usage may be too low.",
    "clamped": "clamped: the provider reported more cached tokens than input tokens.",
    "failed": "failed: an error, or no reply.",
}
_UNTESTED = (
    "rests on the provider's documented rules, since nothing that was sent has tested its cache."
)


def is_floor(totals: Totals) -> bool:
    """Whether some calls cost more than `totals.cost` has for them."""
    short = totals.unpriced or totals.unreported or totals.partial or totals.floor
    return totals.cost is not None and bool(short or totals.unmetered or totals.pending)


def cost_heading(imported: int) -> str:
    """A log does not say whether a subscription covered its calls, so they are never "paid"."""
    return "At API prices" if imported else "Paid"


def cost_label(totals: Totals) -> str:
    return cost_heading(totals.imported) + ", at least" * is_floor(totals)


def caveats(totals: Totals) -> list[str]:
    return [f"{n:,} {text}" for name, text in _CAVEATS.items() if (n := getattr(totals, name))]


def headline(totals: Totals) -> str:
    """What was paid, what it would have been without keepwarm, and the difference."""
    if totals.cost is None:
        return "The cost is unknown." if totals.imported else "What was paid is unknown."
    amount = "at least " * is_floor(totals) + "a simulated " * totals.simulated
    amount += dollars(totals.cost)
    paid = f"Cost {amount} at API prices" if totals.imported else f"Paid {amount}"
    added, baseline = totals.added_by_keepwarm, totals.baseline_cost
    if added is None:
        return f"{paid}; the cost without keepwarm is unknown."
    if not added:
        return f"{paid}, the same as without keepwarm."
    outcome = "a saving" if added > 0 else "a loss"
    share = f" ({percent(abs(added) / baseline)})" if baseline else ""
    return (
        f"{paid}, against an estimated {dollars(baseline)} without keepwarm: "
        f"{outcome} of {dollars(abs(added))}{share}."
    )


def outlook(totals: Totals) -> str:
    """What switching fully on would save, and how far to trust it. Empty with no projection."""
    saving, error, cost = totals.projected_saving, totals.model_error, totals.projected_cost
    if saving is None or error is None or cost is None:
        return ""
    if totals.verdict is Verdict.CANNOT_TELL:
        question = "what switching fully on would save" if totals.shadowed else "whether it helps"
        kind = "projected" if totals.shadowed else "estimated"
        if error and error >= abs(saving):
            why = f"the margin of error, {dollars(error)}, is as large as the {kind} saving"
            return f"Cannot tell yet {question}: {why}, {dollars(saving)}."
        so_far = f" So far the projected saving is {dollars(saving)}." * bool(totals.shadowed)
        return f"Cannot tell yet {question}: {_too_few(totals)}.{so_far}"
    if totals.verdict is Verdict.NO_DIFFERENCE:
        nothing = f"Switching fully on is projected to change nothing{coverage(totals)}."
        return nothing * bool(totals.shadowed)
    claim = f"The estimated saving is {dollars(saving)}"
    if totals.shadowed:
        share = f" ({percent(abs(saving) / (cost + saving))})" if cost + saving else ""
        verb = "save" if saving > 0 else "lose"
        claim = f"Switching fully on would {verb} a projected {dollars(abs(saving))}{share}"
    claim += coverage(totals)
    if totals.verdict is Verdict.UNTESTED:
        if totals.shadowed:
            return f"{claim}. That {_UNTESTED} A rollout would test it."
        return f"The estimate {_UNTESTED}"
    margin = f", give or take {dollars(error)}, judging by how well keepwarm predicted the bills."
    claim += margin if error else ". So far, keepwarm has predicted the bills exactly."
    part = totals.untested_saving
    return claim + (f" Of that saving, {dollars(part)} {_UNTESTED}" if part else "")


def coverage(totals: Totals) -> str:
    """Follows a projected amount that leaves out some of the calls that were paid for."""
    calls = totals.priced_calls - totals.unprojected
    return f" on the {counted(calls, 'call')} with a projection" * bool(
        calls and totals.unprojected
    )


def projected(totals: Totals) -> str:
    """The projected saving in a table, with a question mark where the report cannot tell."""
    return dollars(totals.projected_saving) + "?" * (totals.verdict is Verdict.CANNOT_TELL)


def _too_few(totals: Totals) -> str:
    if (calls := totals.priced_calls - totals.unprojected) < ENOUGH_CALLS:
        needed = f"{ENOUGH_CALLS} calls" + " with a projection" * bool(totals.unprojected)
        return f"that takes {needed}, and there {'is' if calls == 1 else 'are'} {calls}"
    tested = counted(totals.checked_calls, "call")
    return f"only {tested} tested the provider's cache, and it takes {ENOUGH_CALLS}"
