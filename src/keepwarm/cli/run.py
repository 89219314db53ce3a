"""`keepwarm run`: a private proxy for the life of one command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from keepwarm.cli.common import ConfigOption
from keepwarm.errors import KeepwarmError

# Whatever follows the command's name is the command's, with or without "--".
CONTEXT = {"allow_interspersed_args": False}


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", show_default=False)
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="Label the calls that have no label.")
    ] = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append a line for each call to this file.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the totals as the last line of stderr, in JSON.")
    ] = False,
    config: ConfigOption = None,
) -> None:
    """Run a command with its model calls cached by keepwarm, and show what they cost."""
    if not command or not command[0]:
        raise KeepwarmError("Name a command to run, as in: keepwarm run -- claude")
    if sys.platform == "win32":
        raise KeepwarmError("`run` needs POSIX signals. Use `keepwarm serve` on Windows.")

    from keepwarm.cli import run_child, run_proxy
    from keepwarm.cli.run_environment import dotenv_names, wire
    from keepwarm.runtime.config import load_settings

    wiring = wire(load_settings(config), os.environ, dotenv_names(Path.cwd(), command), command)
    wiring.label = label
    try:
        code = run_proxy.run_behind_proxy(run_child.Child(command), wiring, log, as_json)
    except run_child.NotStarted as error:
        run_proxy.say(f"{command[0]}: {error}")
        code = error.code
    run_child.exit_like(code)
