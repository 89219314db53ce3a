"""`keepwarm replay`: what other policies and settings would have cost."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keepwarm.cli.common import ConfigOption, JsonOption, print_json, printable
from keepwarm.cli.report import parse_since
from keepwarm.errors import KeepwarmError

if TYPE_CHECKING:
    from keepwarm.tools.replay.compare import Comparison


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
    from keepwarm.ledger.selection import Selection
    from keepwarm.runtime.config import load_settings
    from keepwarm.runtime.recording import ledger_to_read
    from keepwarm.tools.recommending import recommend, recommend_for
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
        trials = sources.Trials(source, stage)
        if files or model:
            advice = recommend_for(trials, settings)
        else:
            advice = recommend(ledger, Selection(since=start), settings)
        result = compare(trials, settings, advice, every_row=every_row or as_json)
    if as_json:
        print_json(result)
    else:
        _show(result)


def _show(result: "Comparison") -> None:
    from keepwarm.cli.advice_view import show_recommendation
    from keepwarm.cli.display import dollars, figures, percent, plain_console

    say, models = plain_console().print, printable(", ".join(result.models))
    caveat = 'Only "As billed" is a bill.' if result.billed else "This is not a bill."
    say(f"Simulated input cost of {result.requests:,} requests on {models}. {caveat}\n")
    rows = (
        (
            row.policy + " (yours)" * (row is result.yours and not result.imported),
            dollars(row.input_usd),
            percent(row.share),
            percent(row.hit_rate),
            f"{row.pings:,}" if row.pings else "",
        )
        for row in result.rows
    )
    say(figures(["Policy", "Cost", "Of uncached", "Hit rate", "Pings"], rows))
    if result.notes or result.billed:
        say()
    if result.billed and result.replayed and result.billed.share:
        error = result.replayed.share / result.billed.share - 1
        say(f"Replayed as they were sent, the calls come within {abs(error):.1%} of the bill.")
    for note in result.notes:
        say(printable(note))
    show_recommendation(result.recommendation)
