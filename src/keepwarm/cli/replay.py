"""`keepwarm replay`: what other policies and settings would have cost."""

from pathlib import Path

import click

from keepwarm.cli.advice_view import show_recommendation
from keepwarm.cli.common import current_settings, json_option, print_json, printable, when_option
from keepwarm.cli.display import dollars, figures, percent, plain_console, stages
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.selection import Selection
from keepwarm.runtime.recording import ledger_to_read
from keepwarm.tools.recommending import recommend, recommend_for
from keepwarm.tools.replay import sources
from keepwarm.tools.replay.compare import Comparison, compare


@click.command(epilog="The files are request logs or timing traces. Default: the ledger.")
@click.argument("files", type=Path, nargs=-1, metavar="[FILE]...")
@click.option("--model", metavar="NAME", help="Play every request on this model.")
@when_option("--since", "Of the ledger: 7d, 12h, or an ISO date or time.")
@click.option("--all", "every_row", is_flag=True, help="Show every policy, other tools' included.")
@json_option
def replay(
    files: tuple[Path, ...], model: str | None, since: float | None, every_row: bool, as_json: bool
) -> None:
    if files and since is not None:
        raise KeepwarmError("--since selects calls from the ledger, and cannot be used with files.")

    settings = current_settings()
    with stages() as stage:
        tick = stage("Reading", None)
        if files:
            source = sources.from_files(files, model, settings, tick)
        else:
            ledger = ledger_to_read(settings, "no ledger is kept. Give a file.")
            source = sources.from_ledger(ledger, since, model, settings)
        trials = sources.Trials(source, stage)
        if files or model:
            advice = recommend_for(trials, settings)
        else:
            advice = recommend(ledger, Selection(since=since), settings)
        result = compare(trials, settings, advice, every_row=every_row or as_json)
    if as_json:
        print_json(result)
    else:
        _show(result)


def _show(result: Comparison) -> None:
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
