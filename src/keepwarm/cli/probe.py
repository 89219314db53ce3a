"""`keepwarm probe`: find out whether an endpoint really caches."""

import sys
from collections.abc import Iterator
from decimal import Decimal

import click
import tomlkit
from msgspec.structs import asdict

from keepwarm.cli.common import (
    confirm,
    current_settings,
    json_option,
    print_json,
    printable,
    show_count,
)
from keepwarm.cli.display import dollars
from keepwarm.tools.probe.advice import summary, tables_for
from keepwarm.tools.probe.checks import check_assumptions, minutes_of_waiting, most_calls
from keepwarm.tools.probe.target import find_target
from keepwarm.tools.probe.trials import Findings, Probe, most_cost, prompt_size


@click.command(epilog="Give a provider's name, or a base URL.")
@click.argument("where", metavar="PROVIDER|URL")
@click.option("--model", required=True, metavar="NAME", help="The model to call.")
@click.option(
    "--dialect", metavar="NAME", help="The API, such as anthropic. Default for a URL: openai-chat."
)
@click.option(
    "--key-env", metavar="VARIABLE", help="The variable with a URL's key. Default: no key."
)
@click.option(
    "--tokens",
    type=int,
    metavar="N",
    help="The prompt's size. Default: 1.5 times the model's minimum.",
)
@click.option("--wait", is_flag=True, help="Also check lifetimes and pings, which takes a while.")
@click.option("--yes", "-y", is_flag=True, help="Send without asking.")
@json_option
def probe(
    where: str,
    model: str,
    dialect: str | None,
    key_env: str | None,
    tokens: int | None,
    wait: bool,
    yes: bool,
    as_json: bool,
) -> None:
    target = find_target(current_settings(), where, model, dialect, key_env)
    size = prompt_size(target, tokens)
    most = most_cost(target, size, limit := most_calls(wait))
    price = "No price is known" if most is None else f"At most about {dollars(most)} at list prices"
    plan = f"Up to {limit} calls of about {size:,} tokens each, to {target.url}. {price}."
    if wait:
        plan += f" It will wait for about {minutes_of_waiting(target.rules):,} minutes."
    print(printable(plan), file=sys.stderr)
    if not yes:
        unasked = "Nothing was sent. With no terminal to ask in, give --yes."
        confirm("Send them?", unasked=unasked, declined="Nothing was sent.")

    trials = Probe(target, size, lambda number: show_count(f"Call {number}"))
    found = trials.run()
    if found.caches:
        check_assumptions(trials, wait)
    answered = [record for record in trials.records if record.status == 200]
    costs = [record.cost for record in answered if record.cost is not None]
    cost = sum(costs, Decimal(0)) if len(costs) == len(answered) else None
    simulated = any(record.simulated for record in answered)
    toml, calls = tomlkit.dumps(tables_for(target, found)), len(trials.records)
    if as_json:
        facts = {"url": target.url, "model": model, "dialect": target.dialect.name, **asdict(found)}
        print_json(facts | {"simulated": simulated, "calls": calls, "cost": cost, "settings": toml})
    else:
        lines = [
            summary(found),
            f"Markers:        {found.markers}",
            f"Cache keys:     {found.keys}",
            f"Usage:          {found.usage}",
            f"Streamed usage: {found.stream_usage}",
            *_proof(found, wait),
            f"{calls} {'simulated ' * simulated}calls. Cost: {dollars(cost)}.",
        ]
        # As comments, so that the whole output loads as a settings file.
        print("".join(f"# {printable(line)}\n" for line in lines), toml, sep="\n", end="")
    if not found.caches:
        sys.exit(1)


def _proof(found: Findings, wait: bool) -> Iterator[str]:
    for name, outcome in found.checks.items():
        yield f"Check of {name}: {outcome.result}. {outcome.seen}"
    if found.caches and not wait:
        yield "Lifetimes and pings are checked only with --wait."
    if talk := found.conversation:
        yield f"The input of a conversation of {talk.turns} turns, by the usage that was reported:"
        for how, billed in ("Without", talk.without_keepwarm), ("With", talk.with_keepwarm):
            read = f"{billed.read_tokens:,} of {billed.input_tokens:,} tokens read from the cache"
            yield f"  {how} keepwarm: {dollars(billed.input_usd)}, {read}."
    elif found.caches:
        yield "The conversation with and without keepwarm was given up, as a call failed."
