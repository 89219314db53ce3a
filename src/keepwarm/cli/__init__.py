"""The `keepwarm` command. Each subcommand has a file, which is loaded only when it is run."""

import atexit
import gc
import io
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from keepwarm import __version__
from keepwarm.cli.common import config_option, printable
from keepwarm.errors import KeepwarmError

# In the order in which a new user needs them. They are described here so that help loads none.
_SECTIONS = {
    "Try it, with no key": {
        "demo": "Run a made-up agent without and with keepwarm. Simulated: no key, no network.",
        "chat": "Talk to a model and watch the cache. Two turns show whether caching works.",
        "estimate": "Work out what caching would save, from sizes and a call rate.",
        "import": "Load Claude Code or Codex logs into the ledger: times and counts, and no text.",
    },
    "Set it up": {
        "config": "Show, validate and set settings.",
        "probe": (
            "Test how an endpoint caches, and print the settings to use. This sends billed calls."
        ),
    },
    "Cache a program's calls": {
        "run": "Run a command with its model calls cached by keepwarm, and show what they cost.",
        "serve": "Run the proxy. Give a program URL/anthropic or URL/openai/v1 as its base URL.",
    },
    "See what it saves": {
        "report": "Show what you paid, what keepwarm saved or would save, and how sure that is.",
        "dashboard": "Serve a page that shows spend, savings, misses and sessions as calls arrive.",
    },
    "Save more": {
        "explain": "Rank the causes of cache misses by dollars lost, each with its fix.",
        "replay": "Simulate your traffic under other policies, and find the settings to use.",
        "stabilize": (
            "Show what `stabilize` would edit in a file's requests, and save. Nothing is sent."
        ),
        "warm": "Cache a prompt ahead of its first user. This sends a real, billed request.",
        "check": (
            "Fail if requests break their prefix or cache too little. Needs no key or network."
        ),
    },
    "Look after it": {
        "learned": "Save what was learned, to ship with a function.",
        "prune": "Delete calls from the ledger, by age, by tenant, or by both at once.",
    },
}


class _Loaded(UserDict[str, Any]):
    """By name: a command's description until it is looked up, and from then on the command."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(description := self.data[name], str):
            stem = "import_logs" if name == "import" else name
            command = self.data[name] = getattr(import_module(f"{__name__}.{stem}"), stem)
            command.help = description
            for each in command, *getattr(command, "commands", {}).values():
                config_option(each)
        return self.data[name]


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:9}", text) for name, text in commands.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)  # as shells expect; Click would give 1, like a failure


@click.group(
    cls=_Commands,
    commands=_Loaded(item for section in _SECTIONS.values() for item in section.items()),
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@config_option
@click.version_option(__version__, message="keepwarm %(version)s", help="Print the version.")
def app() -> None:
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
