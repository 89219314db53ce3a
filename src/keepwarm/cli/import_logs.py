"""`keepwarm import`: load Claude Code and Codex logs into the ledger."""

import gc
import sys
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict

from keepwarm import __version__
from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Record
from keepwarm.cli.common import current_settings, json_option, print_json, printable
from keepwarm.cli.display import counted, dollars, figures, plain_console, stages
from keepwarm.misses.loss import total
from keepwarm.runtime.folders import data_dir
from keepwarm.runtime.recording import ledger_to_read
from keepwarm.tools.importing.claude_code import RESOLD
from keepwarm.tools.importing.files import find_logs
from keepwarm.tools.importing.history import History
from keepwarm.tools.importing.kept import kept_for
from keepwarm.tools.importing.loading import load, losses
from keepwarm.tools.importing.readings import read_logs
from keepwarm.tools.request_files import BadFile

SHOWN_LINES = 20


@click.command("import", epilog="PATH is a log, or a folder to search for .jsonl logs.")
@click.argument("path", type=Path)
@json_option
def import_logs(path: Path, as_json: bool) -> None:
    # All that is built here is kept to the end, so frequent collections would only take time.
    gc.set_threshold(1_000_000)

    settings = current_settings()
    ledger = ledger_to_read(settings, "there is no ledger to import into.")
    problems: list[BadFile] = []
    files = find_logs(path, problems.append)
    logs_kept, calls_kept = kept_for(path, data_dir())
    if settings.update_prices:
        from keepwarm.runtime.price_updates import fetch_prices

        fetch_prices()
    with stages() as stage:
        reading = stage("Reading", len(files))
        history = History(read_logs(files, logs_kept, __version__, problems.append, reading))
        records = list(history.records(PriceBook(settings)))
        if not records:
            _warn(problems)
            raise BadFile(path, None, "holds no calls of Claude Code or Codex, as JSON Lines")
        storing = stage("Storing", len(records))
        loaded = load(records, history, ledger, calls_kept, __version__, settings, storing)
    result = {
        "files": len(files),
        "sessions": len({record.session for record in records}),
        "calls": len(records),
        **asdict(loaded),
        "cost": total(record.cost for record in records),
        "misses": losses(records),
        "notes": _notes(history, records),
        "problems": list(map(str, problems)),
    }
    if as_json:
        print_json(result)
    else:
        _warn(problems)
        _show(result)


def _notes(history: History, records: list[Record]) -> list[str]:
    notes = [
        "Dollars are API list prices. A subscription does not pay them.",
        "The cost is a floor: an agent does not log every call, such as those that write titles.",
    ]
    if resold := sum(record.id.startswith(RESOLD) for record in records):
        notes.append(f"Calls through Bedrock or Vertex, with no premium for a region: {resold:,}.")
    if any(record.miss for record in records):
        notes.append("Causes are inferred: a log has the counts, and not the requests.")
    if unpriced := sum(record.cost is None for record in records):
        notes.append(f"Calls with no known price, left out of the dollars: {unpriced:,}.")
    if early := sum(not call.final for call in history.calls.values()):
        notes.append(f"Calls logged before they ended, whose output may be too low: {early:,}.")
    if history.unlogged:
        notes.append(f"Sub-agents left out, as their logs were not here: {len(history.unlogged)}.")
    return notes


def _warn(problems: list[BadFile]) -> None:
    """Every file is named, and the first few lines."""
    lines = [problem for problem in problems if problem.line]
    for problem in [problem for problem in problems if not problem.line] + lines[:SHOWN_LINES]:
        print(f"Skipped {printable(str(problem))}", file=sys.stderr)
    if (more := len(lines) - SHOWN_LINES) > 0:
        print(f"Skipped {more:,} more lines, which --json lists.", file=sys.stderr)


def _show(result: dict[str, Any]) -> None:
    labels = {
        "sessions": "Sessions",
        "calls": "Calls",
        "added": "  added to the ledger",
        "updated": "  brought up to date",
        "known": "  imported before",
        "metered": "  already metered by keepwarm",
    }
    say = plain_console().print
    rows = [(label, f"{result[k]:,}") for k, label in labels.items() if result[k] or k == "added"]
    rows.append(("Cost", dollars(result["cost"])))
    for cause, loss in result["misses"].items():
        misses = counted(loss.calls, "miss", "misses")
        rows.append((f"  lost to {misses} ({cause})", dollars(loss.lost_usd)))
    say(figures(["In these logs", ""], rows), "")
    say("\n".join(result["notes"]))
    say("Next: keepwarm report, keepwarm explain, keepwarm replay")
