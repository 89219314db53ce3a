"""The `keepwarm` command. Each subcommand has a file, and imports what it needs when it runs."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from keepwarm.cli.common import ConfigOption, printable
from keepwarm.errors import KeepwarmError

# In the order in which a new user needs them.
_PANELS = {
    "Try it, with no key": ("demo", "chat", "estimate", "import"),
    "Set it up": ("config", "probe"),
    "Cache a program's calls": ("run", "serve"),
    "See what it saves": ("report", "dashboard"),
    "Save more": ("explain", "replay", "stabilize", "warm", "check"),
    "Look after it": ("learned", "prune"),
}


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in _PANELS.values() for name in names]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _hide_flag_types(self, ctx)
        return super().parse_args(ctx, args)


def _hide_flag_types(command: Any, context: Any) -> None:
    """Typer shows a flag as if it took a <bool>."""
    for option in command.get_params(context):
        if getattr(option, "is_flag", False):
            option.metavar = ""
    for each in getattr(command, "commands", {}).values():
        _hide_flag_types(each, context)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so prompts and keys
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add_command(name: str, panel: str) -> None:
    """Its file has a function of the file's name, or else an `app` with subcommands."""
    stem = "import_logs" if name == "import" else name
    file = vars(import_module(f"{__name__}.{stem}"))
    if "app" in file:
        app.add_typer(file["app"], name=name, rich_help_panel=panel)
    else:
        app.command(name, rich_help_panel=panel, context_settings=file.get("CONTEXT"))(file[stem])


for _panel, _names in _PANELS.items():
    for _name in _names:
        _add_command(_name, _panel)


def _print_version(wanted: bool) -> None:
    if wanted:
        from keepwarm import __version__

        print(f"keepwarm {__version__}")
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
    """Prompt caching for LLM agents. Start with `keepwarm demo`, which needs no key."""


def main() -> None:
    atexit.register(gc.freeze)  # or Python takes a tenth of a second to free what is left
    if isinstance(sys.stdout, io.TextIOWrapper):  # prompts hold what a locale may not encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="keepwarm")
    except (KeepwarmError, OSError) as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"keepwarm: {message}", file=sys.stderr)
        sys.exit(1)
