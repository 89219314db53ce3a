"""`keepwarm replay`: what other policies and settings would have cost."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keepwarm.cli.common import ConfigOption, JsonOption, print_json, printable
from keepwarm.cli.report import parse_since
from keepwarm.errors import KeepwarmError

if TYPE_CHECKING:
    from keepwarm.tools.replay.compare import Comparison, Row


def replay(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...", help="Request logs or timing traces. Default: the ledger."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Play every request on this model.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Of the ledger: 7d, 12h, or an ISO date or time."),
    ] = None,
    every_row: Annotated[
        bool, typer.Option("--all", help="Show every policy, other tools' included.")
    ] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Simulate your traffic under other policies, and find the settings to use."""
    if files and since:
        raise KeepwarmError("--since selects calls from the ledger, and cannot be used with files.")
    start = None if since is None else parse_since(since, time.time())

    from keepwarm.cli.display import stages
    from keepwarm.runtime.config import load_settings
    from keepwarm.runtime.recording import ledger_to_read
    from keepwarm.tools.replay import sources
    from keepwarm.tools.replay.compare import compare

    settings = load_settings(config)
    with stages() as stage:
        tick = stage("Reading", None)
        if files:
            source = sources.from_files(files, model, settings, tick)
        else:
            ledger = ledger_to_read(settings, "no ledger is kept. Give a file.")
            source = sources.from_ledger(ledger, start, model, settings)
        result = compare(source, settings, stage, peers=every_row or as_json)
    if as_json:
        print_json(result)
    else:
        _show(result, every_row)


def _show(result: "Comparison", every_row: bool) -> None:
    from keepwarm.cli.display import dollars, figures, percent, plain_console

    say, models = plain_console().print, printable(", ".join(result.models))
    caveat = 'Only "As billed" is a bill.' if result.billed else "This is not a bill."
    say(f"Simulated input cost of {result.requests:,} requests on {models}. {caveat}\n")
    rows = (
        (
            name,
            dollars(row.input_usd),
            percent(row.share),
            percent(row.hit_rate),
            f"{row.pings:,}" if row.pings else "",
        )
        for name, row in _named_rows(result, every_row)
    )
    say(figures(["Policy", "Cost", "Of uncached", "Hit rate", "Pings"], rows), "")
    if result.billed and result.replayed and result.billed.share:
        error = result.replayed.share / result.billed.share - 1
        say(f"Replayed as they were sent, the calls come within {abs(error):.1%} of the bill.")
    for note in result.notes:
        say(printable(note))
    if result.notes or result.billed:
        say("")
    for line in _verdict(result):
        say(line)


def _named_rows(result: "Comparison", every_row: bool) -> list[tuple[str, "Row"]]:
    if every_row:
        yours = None if result.imported else result.yours
        return [(row.policy + " (yours)" * (row is yours), row) for row in result.rows]
    best = min(result.best, result.recommended, key=lambda row: row.share)
    return [
        (result.start.policy, result.start),
        (result.defaults.policy, result.defaults),
        (best.policy.replace("keepwarm:", "Best settings:"), best),
    ]


def _verdict(result: "Comparison") -> Iterator[str]:
    chosen, yours = result.recommended.settings or {}, result.yours.settings or {}
    changes = [f"  {key} = {json.dumps(new)}" for key, new in chosen.items() if new != yours[key]]
    name = "with yours" if result.against is result.yours else result.against.policy
    start = name[0].lower() + name[1:]
    if result.saving is None and not changes:
        yield "Change nothing: no setting of keepwarm's saves 1% or more."
    elif result.saving is None:
        less = 1 - result.recommended.share / result.yours.share
        yield f"keepwarm saves nothing here. Settings to use, for {less:.0%} less than yours:\n"
    elif changes:
        yield f"Settings to use, fully on, for {result.saving:.0%} less than {start}:\n"
    else:
        yield f"Fully on with your settings, keepwarm costs {result.saving:.0%} less than {start}."
    yield from changes
    if result.imported and result.saving is not None:
        yield "\nSettings reach an agent only if you start it with `keepwarm run`."
