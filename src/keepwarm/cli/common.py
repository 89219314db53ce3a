"""What the commands share: options, and output that is safe in a terminal."""

import json
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer
from msgspec import DecodeError, to_builtins
from msgspec.json import format as indented

from keepwarm.errors import KeepwarmError

ESTIMATE = (
    "Dollars are an estimate from list prices, unless the provider stated its charge. An invoice "
    "may add cache storage, and calls that are not metered here, such as unread batches and "
    "WebSockets."
)
WRAP_LINE = "client = keepwarm.wrap(anthropic.Anthropic())"
SHADOW_LINE = "keepwarm config set prompt_cache shadow"
_CONFIG = "keepwarm.config"


def _inherit(context: typer.Context, path: Path | None) -> Path | None:
    """Let `--config` stand before or after the command. The later one wins."""
    if path is not None:
        context.meta[_CONFIG] = path
    given: Path | None = context.meta.get(_CONFIG)
    return given


ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The settings file to use.", callback=_inherit),
]
HostOption = Annotated[
    str, typer.Option(help="The address to listen on. Any but loopback needs an access token.")
]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def json_line(value: object) -> str:
    """Of plain data or msgspec structs. A Decimal becomes an exact string."""
    plain = to_builtins(value, builtin_types=[Decimal], enc_hook=str)
    return json.dumps(plain, default=lambda amount: format(amount, "f"))


def print_json(value: object) -> None:
    compact = json_line(value)
    try:
        text = indented(compact, indent=2)  # with `indent`, json.dumps is several times slower
    except DecodeError:  # msgspec refuses a file name that is not valid text, and infinity
        text = json.dumps(json.loads(compact), indent=2)
    print(text)


def printable(text: str) -> str:
    """Spell out control and direction codes, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def confirm(question: str, *, unasked: str, declined: str) -> None:
    """Raises `declined` unless the answer is yes, and `unasked` if there is no terminal."""
    if not sys.stdin.isatty():
        raise KeepwarmError(unasked)
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise KeepwarmError(declined)


def show_count(text: str) -> None:
    """In a terminal, say how far the work is. Whatever is printed next takes its place."""
    if sys.stderr.isatty():
        print(text, end="\r", file=sys.stderr)
