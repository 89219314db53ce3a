"""The `keepwarm` command. Each subcommand has a file, which is loaded only when it is needed."""

import atexit
import gc
import io
import sys
from collections import UserDict
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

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


class _Loaded(UserDict[str, Any]):
    """By name: a command's panel until it is looked up, and from then on the command."""

    def __getitem__(self, name: str) -> Any:
        """Its file has a function of the file's name, or else an `app` with subcommands."""
        if isinstance(panel := self.data[name], str):
            stem = "import_logs" if name == "import" else name
            file, holder = vars(import_module(f"{__name__}.{stem}")), typer.Typer()
            if "app" in file:
                holder.add_typer(file["app"], name=name, rich_help_panel=panel)
            else:
                settings = file.get("CONTEXT")
                holder.command(name, rich_help_panel=panel, context_settings=settings)(file[stem])
            self.data[name] = get_group(holder).commands[name]
        return self.data[name]


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Loaded({name: panel for panel in _PANELS for name in _PANELS[panel]})

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _hide_flag_types(ctx, self)
        return super().parse_args(ctx, args)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if command := self.commands.get(cmd_name):
            _hide_flag_types(ctx, command, *getattr(command, "commands", {}).values())
        return command


def _hide_flag_types(context: Any, *commands: Any) -> None:
    """Typer shows a flag as if it took a <bool>."""
    for option in (option for each in commands for option in each.get_params(context)):
        if getattr(option, "is_flag", False):
            option.metavar = ""


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so prompts and keys
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    gc.set_threshold(20_000)  # modules and calls make many objects, and next to no cycles
    atexit.register(gc.freeze)  # or Python takes a tenth of a second to free what is left
    if isinstance(sys.stdout, io.TextIOWrapper):  # prompts hold what a locale may not encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="keepwarm")
    except (KeepwarmError, OSError) as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        print(f"keepwarm: {message}", file=sys.stderr)
        sys.exit(1)
