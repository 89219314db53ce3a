"""`keepwarm estimate`: what caching would save, before there is any traffic."""

import time
from decimal import Decimal
from math import isfinite

import click
from msgspec.structs import asdict

from keepwarm.accounting.prices import PriceBook
from keepwarm.cli.common import current_settings, json_option, print_json, printable
from keepwarm.cli.display import dollars, figures, plain_console
from keepwarm.errors import KeepwarmError
from keepwarm.providers.catalog import Catalog
from keepwarm.simulator.requests import home_url, usual_dialect
from keepwarm.tools.replay import estimate as arithmetic
from keepwarm.tools.replay.estimate import Estimate

_MOST = 10**9
_TOKENS = click.IntRange(0, _MOST)


@click.command()
@click.option(
    "--fixed", type=_TOKENS, required=True, metavar="TOKENS", help="What every call starts with."
)
@click.option("--calls-per-day", type=click.FloatRange(0.001, _MOST), required=True, metavar="N")
@click.option(
    "--variable", type=_TOKENS, default=0, metavar="TOKENS", help="What is new in each call."
)
@click.option("--days", type=click.IntRange(1, 3660), default=30, metavar="N")
@click.option("--model", default="claude-sonnet-4-6", metavar="NAME")
@click.option(
    "--price",
    type=click.FloatRange(0, 10**4),
    metavar="USD",
    help="Per million input tokens, if not the model's.",
)
@json_option
def estimate(
    fixed: int,
    calls_per_day: float,
    variable: int,
    days: int,
    model: str,
    price: float | None,
    as_json: bool,
) -> None:
    if not isfinite(calls_per_day + (price or 0)):
        raise KeepwarmError("--calls-per-day and --price must be numbers.")

    settings = current_settings()
    catalog = Catalog(settings)
    target = catalog.resolve(model)[0]
    dialect = usual_dialect(target)
    endpoint = catalog.endpoint(home_url(dialect, target), dialect)
    rules = catalog.rules(endpoint, dialect, model)
    if price is not None:
        per_million = Decimal(str(price))
    else:
        listed = PriceBook(settings).input_price(
            profile=endpoint.profile, model=model, at=time.time(), tokens=fixed + variable
        )
        if listed is None:
            raise KeepwarmError(f"No price is known for {model!r}. Give one with --price.")
        per_million = listed.scaleb(6)
    load = arithmetic.Load(
        fixed=fixed, variable=variable, calls_per_day=calls_per_day, days=days, price=per_million
    )
    result = arithmetic.estimate(load, rules, settings.keep_alive_idle_seconds)
    if as_json:
        print_json({"model": model, **asdict(result)})
    else:
        _show(result, model, rules.minimum)


def _show(result: Estimate, model: str, minimum: int) -> None:
    say, load = plain_console().print, result.load
    say(
        f"Estimated input cost of {load.calls:,.0f} evenly spaced calls in {load.days} days, "
        f"on {printable(model)} at {dollars(load.price)} a million tokens:\n"
    )
    say(f"  Uncached  {dollars(result.uncached_usd)}")
    if result.lifetime:
        say(f"  Cached    {dollars(result.cached_usd)}, with a lifetime of {result.lifetime}\n")
    elif result.tiers:
        say("  Caching does not pay at this rate of calls.\n")
    elif load.fixed < minimum:
        say(f"  Nothing is cached: this model needs a fixed part of {minimum:,} tokens.\n")
    else:
        say("  This model has no cache.\n")
    if result.tiers:
        headings = "Lifetime", "Reads to\nbreak even", "Evenly\nspaced", "At random\ntimes"
        rows = (
            (
                tier.lifetime,
                "never" if tier.reads_to_break_even is None else str(tier.reads_to_break_even),
                *map(dollars, (tier.usd, tier.usd_at_random, tier.usd_changing_hourly)),
            )
            for tier in result.tiers
        )
        say(figures([*headings, "Prompt changes\nevery hour"], rows), "")
    if result.levers:
        say(
            figures(["Lever", "Saves"], ((x.action, dollars(x.saves_usd)) for x in result.levers)),
            "",
        )
    if result.lifetime:
        saved = dollars(result.uncached_usd - result.cached_usd)
        say(f"First: cache the fixed part, which saves {saved}.")
    if lever := result.next_lever:
        say(f"Next: {lever.action[0].lower()}{lever.action[1:]}.")
    else:
        say("Next: nothing. At this level of spend, no further lever repays the work.")
