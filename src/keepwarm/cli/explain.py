"""`keepwarm explain`: why calls missed the cache, what that cost, and the fix."""

import time
from pathlib import Path

import click

from keepwarm.cli.common import current_settings, json_option, print_json, when_option
from keepwarm.cli.display import stages
from keepwarm.cli.explain_view import show
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.captures import capture_folder, prune
from keepwarm.ledger.totals import Selection
from keepwarm.runtime.folders import data_dir
from keepwarm.runtime.recording import ledger_to_read
from keepwarm.tools.explain.recorded import explain_ledger


@click.command(epilog="The files hold one request, two, or a log. Default: the ledger.")
@click.argument("files", type=Path, nargs=-1, metavar="[FILE]...")
@click.option(
    "--model", metavar="NAME", help="Only this model; with files, play them on this model."
)
@when_option("--since", "7d, 12h, 30m, or an ISO date or time.")
@click.option("--session", metavar="NAME", help="Only this session.")
@click.option(
    "--limit", type=click.IntRange(1), default=4, metavar="N", help="Problems to describe."
)
@json_option
def explain(
    files: tuple[Path, ...],
    model: str | None,
    since: float | None,
    session: str | None,
    limit: int,
    as_json: bool,
) -> None:
    if files and (since is not None or session):
        raise KeepwarmError("--since and --session select from the ledger, and not from files.")

    settings = current_settings()
    if files:
        from keepwarm.tools.explain.files import explain_files

        with stages() as stage:
            stage("Reading", None)
            result = explain_files(files, model, settings, stage)
    else:
        ledger = ledger_to_read(settings, "no ledger is kept. Give a file.")
        captured, now = capture_folder(data_dir()), time.time()
        prune(captured, now)
        selection = Selection(since=since, session=session, model=model)
        result = explain_ledger(ledger, selection, captured=captured, settings=settings, now=now)
    if as_json:
        print_json(result)
    else:
        show(result, limit)
