"""What the commands share: options, and output that is safe in a terminal."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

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


def print_json(value: object) -> None:
    """Print plain data or msgspec structs. A Decimal becomes an exact string."""
    from msgspec import DecodeError, to_builtins
    from msgspec.json import format as indented

    plain = to_builtins(value, builtin_types=[Decimal], enc_hook=str)
    compact = json.dumps(plain, default=lambda amount: format(amount, "f"))
    try:
        text = indented(compact, indent=2)  # with `indent`, json.dumps is several times slower
    except DecodeError:  # msgspec refuses a file name that is not valid text, and infinity
        text = json.dumps(json.loads(compact), indent=2)
    print(text)


def printable(text: str) -> str:
    """Spell out control and direction codes, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
