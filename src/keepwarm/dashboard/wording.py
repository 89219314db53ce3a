"""Gives the page the commands' own wording and number formats, so that both say the same."""

import re
from unicodedata import category

from keepwarm.accounting.miss import Cause
from keepwarm.cli.advice_view import recommended, step_line
from keepwarm.cli.common import ESTIMATE
from keepwarm.cli.display import counted, dollars, moment, percent
from keepwarm.cli.explain_view import CAUSES, finding_line, title
from keepwarm.cli.report_words import (
    caveats,
    cost_heading,
    cost_label,
    coverage,
    headline,
    outlook,
    projected,
)
from keepwarm.ledger.totals import Totals
from keepwarm.ledger.views import Call

_UNSEEN = ("Cc", "Cf", "Cs", "Zl", "Zp")  # controls, formatting, half characters and line breaks
_JOINS = re.compile("[\u200c\u200d\U000e0020-\U000e007f]")  # as in emoji, flags and Persian


def outcome(call: Call) -> str:
    """Of a call that has a cause."""
    amount = f": {'lost' if call.missed else 'cost'} {dollars(call.miss_cost)}"
    return CAUSES[Cause(call.miss_cause or "")] + amount * (call.miss_cost is not None)


def notes(totals: Totals) -> list[str]:
    return caveats(totals) if totals.simulated else [*caveats(totals), ESTIMATE]


def number(value: int | None) -> str:
    return "n/a" if value is None else f"{value:,}"


def duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s"


def as_typed(text: str) -> str:
    """Only what would be invisible, or would reorder the text around it, is spelled out."""
    return "".join(
        ascii(c)[1:-1] if category(c) in _UNSEEN and not _JOINS.match(c) else c for c in text
    )


FILTERS = {
    "count": counted,
    "caveats": notes,
    "problem": title,
    "finding": finding_line,
    **{each.__name__: each for each in (as_typed, duration, moment, number, outcome)},
    **{each.__name__: each for each in (cost_heading, cost_label, coverage, headline, outlook)},
    **{each.__name__: each for each in (dollars, percent, projected, recommended, step_line)},
}
