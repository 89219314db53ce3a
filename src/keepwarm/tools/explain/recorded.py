"""Explains the misses in the ledger, with their text where requests were captured."""

from pathlib import Path

from keepwarm.ledger import misses
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.totals import Selection
from keepwarm.settings import Settings
from keepwarm.tools.explain.explanation import Explanation
from keepwarm.tools.explain.losses import problems_of
from keepwarm.tools.recommending import recommend

UNSEEN = "More may have been lost where server tools ran or no cache counts came."


def explain_ledger(
    location: Database,
    selection: Selection,
    *,
    captured: Path,
    settings: Settings,
    now: float,
) -> Explanation:
    """Of the real calls; or of the simulated ones, if there are no others."""
    ledger = Ledger.at(location)
    counts = misses.count_calls(ledger, selection)
    simulated = bool(counts) and False not in counts
    result = Explanation(source="ledger", simulated=simulated, calls=counts.get(simulated, 0))
    losses = [x for x in misses.ranked_causes(ledger, selection) if x.simulated == simulated]
    problems = [
        p for loss in losses for p in problems_of(ledger, selection, loss, settings, captured)
    ]
    result.recommendation = recommend(location, selection, settings, simulated=simulated)
    result.rank(problems)
    result.models = sorted({model for loss in losses for model in loss.models})
    findings = misses.other_findings(ledger, selection, now)
    result.findings = [finding for finding in findings if finding.simulated == simulated]
    imported = bool(problems) and all(each.agent for each in problems)
    if len(counts) > 1:
        result.notes.append(f"Simulated calls ({counts[True]:,}) are left out.")
    unseen = any(
        p.cause in misses.TEXT_CAUSES and not (p.excerpt or p.agent) for p in result.problems
    )
    if unseen and not settings.capture:
        result.notes.append("To see the text that changed, set capture = true and run it again.")
    if not imported and misses.has_undiagnosed(ledger, selection, simulated):
        result.notes.append(UNSEEN)
    return result
