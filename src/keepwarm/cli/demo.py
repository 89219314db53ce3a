"""`keepwarm demo`: a before-and-after run against the simulated provider."""

import click

from keepwarm.cli import demo_agent
from keepwarm.cli.common import SHADOW_LINE, WRAP_LINE, json_option, print_json
from keepwarm.cli.display import dollars, figures, percent, plain_console


@click.command()
@json_option
def demo(as_json: bool) -> None:
    before, after = demo_agent.run(cached=False), demo_agent.run(cached=True)
    saved = before.cost - after.cost
    if as_json:
        facts = {"simulated": True, "model": demo_agent.MODEL, "calls": after.calls}
        print_json(facts | {"before": before, "after": after, "saved": saved})
        return

    rows = [
        ("Input tokens", *(f"{run.total_input:,}" for run in (before, after))),
        ("  read from the cache", *(f"{run.cache_read:,}" for run in (before, after))),
        ("  written to it", *(f"{run.cache_write:,}" for run in (before, after))),
        ("Hit rate", *(percent(run.hit_rate) for run in (before, after))),
        ("Input cost", *(dollars(run.input_cost) for run in (before, after))),
        ("Total cost", *(dollars(run.cost) for run in (before, after))),
    ]
    console = plain_console()
    console.print("A simulated run: no key, no network, no real bill.", style="bold")
    console.print(
        f"A made-up support agent: {demo_agent.TICKETS} tickets, {after.calls} calls, "
        f"at {demo_agent.MODEL} prices.\n"
    )
    console.print(figures(("Simulated", "No caching", "With keepwarm"), rows))
    console.print(
        f"\nSaved {dollars(saved)} ({percent(saved / before.cost)}) in this simulation, "
        "net of cache writes.",
        style="bold",
    )
    console.print("Your saving depends on your traffic. The one line to add to a program is:")
    console.print(f"\n    {WRAP_LINE}\n")
    console.print(
        "The first step is to watch, in shadow. No request is changed, and `keepwarm report` "
        f"projects your saving:\n\n    {SHADOW_LINE}"
    )
