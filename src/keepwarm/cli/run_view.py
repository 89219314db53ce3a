"""What `keepwarm run` says before and after its command. Standard output is the command's."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from keepwarm.cli.common import printable
from keepwarm.cli.display import dollars, percent
from keepwarm.cli.run_environment import Wiring
from keepwarm.ledger.rows import to_json

if TYPE_CHECKING:
    from keepwarm.ledger.totals import Totals

_MOST_WARNINGS = 10
_CAVEATS = {
    "failed": "failed",
    "partial": "cut short",
    "unreported": "with no usage reported",
    "floor": "priced at a floor",
    "unmetered": "unmetered",
    "pending": "pending",
    "cache_unreported": "with no cache figures",
    "unpriced": "unpriced",
    "uncompared": "left out of the savings",
}


class HeldWarnings(logging.Handler):
    """Keeps warnings until the command has given the screen back."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._counts: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if text not in self._counts and len(self._counts) >= _MOST_WARNINGS:
            text = "Further warnings, which --log FILE would keep."
        self._counts[text] += 1

    def show(self) -> None:
        for text, count in self._counts.items():
            say(text + f" ({count:,} times)" * (count > 1))


def say(text: str) -> None:
    _write(f"keepwarm: {printable(text)}")


def _write(line: str) -> None:
    # Unbuffered and forgiving, so that a closed terminal or pipe cannot change the exit code.
    with suppress(OSError):
        os.write(2, f"{line}\n".encode())


def show_wiring(wiring: Wiring) -> None:
    for redirect in wiring.redirects:
        say(f"{redirect.variable} -> proxy -> {redirect.origin}")
    bypassed = "keepwarm and its budgets" if wiring.settings.budgets.given() else "keepwarm"
    for variable, reason in wiring.left_alone.items():
        say(f"{variable} is left alone, and its calls go round {bypassed}: {reason}.")


def show_totals(ledger: Path, as_json: bool) -> None:
    if not (as_json or ledger.exists()):
        say("No model calls came through. Did the command use a base URL of its own?")
        return
    from keepwarm.ledger.totals import Selection, summarize

    summary = summarize([ledger], Selection(), by="day")
    apart = summary.simulation.totals if summary.simulation else None
    if as_json:
        _write(to_json(asdict(summary.totals) | {"simulation": apart and asdict(apart)}))
        return
    for totals in filter(None, (summary.totals, apart)):
        say(" ".join(_sentences(totals)))


def _sentences(totals: "Totals") -> Iterator[str]:
    kind = "simulated call" if totals.simulated else "call"
    counts = {text: getattr(totals, name) for name, text in _CAVEATS.items()}
    caveats = ", ".join(f"{count:,} {text}" for text, count in counts.items() if count)
    calls = f"{totals.calls:,} {kind}{'s' * (totals.calls != 1)}{caveats and f' ({caveats})'}"
    yield f"{calls}, hit rate {percent(totals.hit_rate)}."
    if totals.cost is not None:
        from keepwarm.cli.report_words import headline, outlook

        yield headline(totals)
        if totals.pings:
            yield f"That includes {dollars(totals.ping_cost)} on pings."
        if words := outlook(totals):
            yield words
    if totals.saved is not None:
        yield f"Saved by caching: {dollars(totals.saved)}."
