"""`keepwarm chat`: talk to a model and watch the cache."""

from pathlib import Path
from typing import Annotated

import typer

from keepwarm.cli.common import ConfigOption
from keepwarm.errors import KeepwarmError

SIMULATED_MODEL = "claude-sonnet-4-6"


def chat(
    provider: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Who gets the billed calls. Default: the simulator."),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to talk to.")] = None,
    system: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your system prompt. Default: one long enough to cache."),
    ] = None,
    dialect: Annotated[
        str | None, typer.Option(metavar="NAME", help="The API. Default: the provider's usual one.")
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Go on with a chat that /save wrote.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The longest reply, thinking included.")
    ] = 4096,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON a turn.")] = False,
    config: ConfigOption = None,
) -> None:
    """Talk to a model and watch the cache. Two turns show whether caching works."""
    from keepwarm.cli import chat_link, chat_session
    from keepwarm.cli.chat_view import View
    from keepwarm.runtime import flush
    from keepwarm.runtime.config import load_settings

    settings = load_settings(config)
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
