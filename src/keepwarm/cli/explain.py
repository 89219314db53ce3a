"""`keepwarm explain`: why calls missed the cache, what that cost, and the fix."""

import time
from pathlib import Path
from typing import Annotated

import typer

from keepwarm.cli.common import ConfigOption, JsonOption, print_json
from keepwarm.cli.report import parse_since
from keepwarm.errors import KeepwarmError


def explain(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...", help="One request, two, or a log. Default: the ledger."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this model; with files, play them on this model."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="7d, 12h, 30m, or an ISO date or time.")
    ] = None,
    session: Annotated[str | None, typer.Option(metavar="NAME", help="Only this session.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Problems to describe.")] = 4,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Rank the causes of cache misses by dollars lost, each with its fix."""
    if files and (since or session):
        raise KeepwarmError("--since and --session select from the ledger, and not from files.")
    start = None if since is None else parse_since(since, time.time())

    from keepwarm.cli.display import stages
    from keepwarm.cli.explain_view import show
    from keepwarm.ledger.captures import capture_folder, prune
    from keepwarm.ledger.totals import Selection
    from keepwarm.runtime.config import load_settings
    from keepwarm.runtime.folders import data_dir
    from keepwarm.runtime.recording import ledger_to_read
    from keepwarm.tools.explain.recorded import explain_ledger

    settings = load_settings(config)
    if files:
        from keepwarm.tools.explain.files import explain_files

        with stages() as stage:
            stage("Reading", None)
            result = explain_files(files, model, settings, stage)
    else:
        ledger = ledger_to_read(settings, "no ledger is kept. Give a file.")
        captured, now = capture_folder(data_dir()), time.time()
        prune(captured, now)
        selection = Selection(since=start, session=session, model=model)
        result = explain_ledger(ledger, selection, captured=captured, settings=settings, now=now)
    if as_json:
        print_json(result)
    else:
        show(result, limit)
