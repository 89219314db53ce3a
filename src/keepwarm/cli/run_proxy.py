"""The proxy's side of `keepwarm run`. It writes to standard error, before and after the command."""

import asyncio
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from keepwarm.accounting.record import Event
from keepwarm.cli import run_child
from keepwarm.cli.common import printable
from keepwarm.cli.display import counted, dollars, percent
from keepwarm.cli.run_environment import Wiring, child_environment
from keepwarm.ledger.rows import to_json
from keepwarm.ledger.writer import LedgerWriter
from keepwarm.proxy import Proxy

if TYPE_CHECKING:
    from keepwarm.ledger.totals import Totals

assert sys.platform != "win32"  # `run` says so, before it imports this

DRAIN_SECONDS = 2  # for calls of processes that the command left behind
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


def run_behind_proxy(
    child: run_child.Child, wiring: Wiring, log: Path | None, as_json: bool
) -> int:
    held = _HeldWarnings()
    handlers: list[logging.Handler] = [held]
    if log is not None:
        handlers.append(logging.FileHandler(log, encoding="utf-8"))
        logging.getLogger("keepwarm").setLevel(logging.INFO)
    logging.basicConfig(handlers=handlers, format="%(asctime)s %(message)s")
    logging.captureWarnings(True)

    # A ledger of its own: the user's may be off, and holds other programs' calls.
    with TemporaryDirectory(prefix="keepwarm-run-", ignore_cleanup_errors=True) as folder:
        ledger = Path(folder, "ledger.db")
        code = asyncio.run(_serve(child, wiring, LedgerWriter(ledger)))
        held.show()
        if as_json or ledger.exists():
            _show_totals(ledger, as_json)
        elif not held.proxy_warned:  # else the calls came, and its warning says why none went on
            # A wrapped client checks the budgets itself, so the proxy never hears of its refusal.
            spent = "a budget refuse them, or did " * bool(wiring.settings.budgets.given())
            say(f"No model calls came through. Did {spent}the command use a base URL of its own?")
    return code


async def _serve(child: run_child.Child, wiring: Wiring, tally: LedgerWriter) -> int:
    def count(event: Event) -> None:
        if event.type == "token_usage":
            tally.put(event.record)

    proxy = Proxy(wiring.settings, label=wiring.label)
    await proxy.start()
    try:
        proxy.runtime.engine.subscribe(count)
        _show_wiring(wiring)
        child.start(child_environment(os.environ, wiring.redirects, proxy.url))
        return await asyncio.to_thread(child.wait)
    finally:
        await proxy.stop(DRAIN_SECONDS)
        tally.close()


class _HeldWarnings(logging.Handler):
    """Keeps warnings until the command has given the screen back."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._counts: Counter[str] = Counter()
        self.proxy_warned = False

    def emit(self, record: logging.LogRecord) -> None:
        self.proxy_warned |= record.name == "keepwarm.proxy"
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


def _show_wiring(wiring: Wiring) -> None:
    for redirect in wiring.redirects:
        say(f"{redirect.variable} -> proxy -> {redirect.origin}")
    bypassed = "keepwarm and its budgets" if wiring.settings.budgets.given() else "keepwarm"
    for variable, reason in wiring.left_alone.items():
        say(f"{variable} is left alone, and its calls go round {bypassed}: {reason}.")


def _show_totals(ledger: Path, as_json: bool) -> None:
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
    calls = counted(totals.calls, kind) + (f" ({caveats})" if caveats else "")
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
