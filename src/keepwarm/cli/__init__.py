"""The `keepwarm` command. Each subcommand has a file, and imports what it needs when it runs."""

import io
import sys
from typing import Annotated

import typer

from keepwarm.cli import (
    chat,
    check,
    config,
    dashboard,
    demo,
    estimate,
    explain,
    import_logs,
    learned,
    probe,
    prune,
    replay,
    report,
    run,
    serve,
    stabilize,
    warm,
)
from keepwarm.cli.common import ConfigOption, printable
from keepwarm.errors import KeepwarmError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so prompts and keys
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command(context_settings=run.CONTEXT)(run.run)
app.command()(serve.serve)
app.command()(report.report)
app.command()(dashboard.dashboard)
app.command()(explain.explain)
app.command()(replay.replay)
app.command()(estimate.estimate)
app.command()(check.check)
app.command("import")(import_logs.import_logs)
app.command()(prune.prune)
app.command()(warm.warm)
app.command()(probe.probe)
app.command()(chat.chat)
app.command()(stabilize.stabilize)
app.add_typer(config.app, name="config")
app.add_typer(learned.app, name="learned")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"keepwarm {version('keepwarm')}")
        raise typer.Exit


@app.callback()
def _root(
    settings_file: ConfigOption = None,
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Prompt caching for LLM agents. Start with `keepwarm demo`."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # prompts hold what a locale may not encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="keepwarm")
    except (KeepwarmError, OSError) as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"keepwarm: {message}", file=sys.stderr)
        sys.exit(1)
