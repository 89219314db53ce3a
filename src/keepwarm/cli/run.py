"""`keepwarm run`: a private proxy for the life of one command."""

import os
import sys
from pathlib import Path

import click

from keepwarm.cli.common import current_settings
from keepwarm.cli.run_environment import dotenv_names, wire
from keepwarm.errors import KeepwarmError


# Whatever follows the command's name is the command's, with or without "--".
@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.option("--label", metavar="NAME", help="Label the calls that have no label.")
@click.option("--log", type=Path, metavar="FILE", help="Append a line for each call to this file.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print the totals as the last line of stderr, in JSON."
)
def run(command: tuple[str, ...], label: str | None, log: Path | None, as_json: bool) -> None:
    if not command or not command[0]:
        raise KeepwarmError("Name a command to run, as in: keepwarm run -- claude")
    if sys.platform == "win32":
        raise KeepwarmError("`run` needs POSIX signals. Use `keepwarm serve` on Windows.")

    from keepwarm.cli import run_child, run_proxy

    wiring = wire(current_settings(), os.environ, dotenv_names(Path.cwd(), command), command)
    wiring.label = label
    try:
        code = run_proxy.run_behind_proxy(run_child.Child(command), wiring, log, as_json)
    except run_child.NotStarted as error:
        run_proxy.say(f"{command[0]}: {error}")
        code = error.code
    run_child.exit_like(code)
