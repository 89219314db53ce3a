"""`keepwarm chat`: talk to a model and watch the cache."""

from pathlib import Path

import click

from keepwarm.cli import chat_link, chat_session
from keepwarm.cli.chat_view import View
from keepwarm.cli.common import current_settings
from keepwarm.errors import KeepwarmError
from keepwarm.runtime import flush

SIMULATED_MODEL = "claude-sonnet-4-6"


@click.command()
@click.option(
    "--provider", metavar="NAME", help="Who gets the billed calls. Default: the simulator."
)
@click.option("--model", metavar="NAME", help="The model to talk to.")
@click.option(
    "--system",
    type=Path,
    metavar="FILE",
    help="Your system prompt. Default: one long enough to cache.",
)
@click.option("--dialect", metavar="NAME", help="The API. Default: the provider's usual one.")
@click.option("--resume", type=Path, metavar="FILE", help="Go on with a chat that /save wrote.")
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    default=4096,
    metavar="N",
    help="The longest reply, thinking included.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON a turn.")
def chat(
    provider: str | None,
    model: str | None,
    system: Path | None,
    dialect: str | None,
    resume: Path | None,
    max_tokens: int,
    as_json: bool,
) -> None:
    settings = current_settings()
    if provider is None:
        link = chat_link.to_simulator(settings, model or SIMULATED_MODEL, dialect)
    elif model:
        link = chat_link.to_provider(settings, provider, model, dialect)
    else:
        raise KeepwarmError("With --provider, name the --model too.")
    session = chat_session.Session(link, View(as_json), max_tokens, system, resume)
    try:
        session.run()
    finally:
        flush()
