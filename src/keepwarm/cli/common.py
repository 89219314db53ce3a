"""What the commands share: options, and output that is safe in a terminal."""

import json
import re
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

import click
from msgspec import DecodeError, to_builtins
from msgspec.json import format as indented

from keepwarm.errors import KeepwarmError
from keepwarm.runtime.config import load_settings
from keepwarm.settings import Settings

ESTIMATE = (
    "Dollars are an estimate from list prices, unless the provider stated its charge. An invoice "
    "may add cache storage, and calls that are not metered here, such as unread batches and "
    "WebSockets."
)
WRAP_LINE = "client = keepwarm.wrap(anthropic.Anthropic())"
SHADOW_LINE = "keepwarm config set prompt_cache shadow"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LATEST = 253_402_300_799.0  # the last second of 9999: a later float can round to no date

C = TypeVar("C", bound=Callable[..., object])


def _keep_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Let `--config` stand before or after the command. The later one wins."""
    if path is not None:
        context.meta["keepwarm.config"] = path


def config_file() -> Path | None:
    """The one that `--config` names. Every command has that option."""
    return click.get_current_context().meta.get("keepwarm.config")


def current_settings() -> Settings:
    return load_settings(config_file())


config_option = click.option(
    "--config",
    type=Path,
    metavar="FILE",
    help="The settings file to use.",
    callback=_keep_config,
    expose_value=False,
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
host_option = click.option(
    "--host",
    default="127.0.0.1",
    help="The address to listen on. Any but loopback needs an access token.",
)


def port_option(default: int) -> Callable[[C], C]:
    ports = click.IntRange(0, 65535)
    return click.option(
        "--port", type=ports, metavar="N", default=default, help="0 picks a free port."
    )


def when_option(name: str, meaning: str) -> Callable[[C], C]:
    """An option for a time, which the command gets in Unix seconds."""

    def parse(context: click.Context, _: click.Parameter, text: str | None) -> float | None:
        now = context.meta.setdefault("keepwarm.now", time.time())  # the same for all its options
        return None if text is None else parse_since(text, now, name)

    return click.option(name, metavar="WHEN", help=meaning, callback=parse)


def parse_since(text: str, now: float, option: str = "--since") -> float:
    text = text.strip()
    try:
        # A capital M could mean months, so it is refused.
        if span := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhdwHDW])", text):
            return max(now - float(span[1]) * _SECONDS[span[2].lower()], 0)
        moment = datetime.fromisoformat(text)
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp()
        return min(max(seconds, 0), _LATEST)
    except (ValueError, OverflowError):
        raise KeepwarmError(
            f"{option} {text!r} is not a time. Give a span (30m, 12h, 7d, 2w), "
            "a date (2026-12-01) or a time (2026-12-01T09:30, UTC unless it has an offset)."
        ) from None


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
    """Fail with the message `declined` on any answer but yes, or `unasked` with no terminal."""
    if not sys.stdin.isatty():
        raise KeepwarmError(unasked)
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise KeepwarmError(declined)


def show_count(text: str) -> None:
    """In a terminal, say how far the work is. Whatever is printed next takes its place."""
    if sys.stderr.isatty():
        print(text, end="\r", file=sys.stderr)
