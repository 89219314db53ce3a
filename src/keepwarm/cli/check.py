"""`keepwarm check`: fail a build whose requests would not cache."""

import sys
from pathlib import Path

import click

from keepwarm.cli.common import current_settings, json_option, print_json, printable
from keepwarm.cli.display import stages
from keepwarm.errors import KeepwarmError
from keepwarm.tools import check as gate
from keepwarm.tools.request_files import read_requests

FAILED, NOT_CHECKED = 1, 2


@click.command(
    epilog="The files are request bodies or logs, in order. Exits with 0 if they pass, "
    "1 if they fail, and 2 if they could not be checked."
)
@click.argument("files", type=Path, nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--min-hit-rate",
    type=float,
    metavar="SHARE",
    help="Fail under this simulated hit rate, such as 0.8.",
)
@click.option(
    "--allow",
    multiple=True,
    metavar="CAUSE",
    help="A change to let pass, such as history_changed or stamps.",
)
@click.option("--model", metavar="NAME", help="For requests that name no model.")
@json_option
def check(
    files: tuple[Path, ...],
    min_hit_rate: float | None,
    allow: tuple[str, ...],
    model: str | None,
    as_json: bool,
) -> None:
    entries = ((f"{file}:{entry.line}", entry) for file in files for entry in read_requests(file))
    try:
        with stages() as stage:
            verdict = gate.check(
                entries,
                current_settings(),
                min_hit_rate=min_hit_rate,
                allow=allow,
                model=model,
                tick=stage("Checking", None),
            )
    except KeepwarmError as error:
        print(f"keepwarm: {printable(str(error))}", file=sys.stderr)
        sys.exit(NOT_CHECKED)
    if as_json:
        print_json(verdict)
    else:
        print("\n".join(map(printable, str(verdict).split("\n"))))
    if not verdict.passed:
        sys.exit(FAILED)
