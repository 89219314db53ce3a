"""Prints the tables of `keepwarm report`."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table

from keepwarm.accounting.miss import Cause
from keepwarm.cli import report_words as words
from keepwarm.cli.common import ESTIMATE, WRAP_LINE, printable
from keepwarm.cli.display import counted, dollars, figures, moment, percent, plain_console
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.misses import ranked_causes
from keepwarm.ledger.periods import Periods, per_call
from keepwarm.ledger.totals import Selection, Summary, Totals
from keepwarm.ledger.verdict import Verdict
from keepwarm.misses.loss import total

_COMPARED = {
    "baseline_cost": "Without keepwarm, estimated",
    "added_by_keepwarm": "Saved by keepwarm, estimated",
    "projected_saving": "Saving fully on, projected",
}


def show(
    summary: Summary, by: str, selection: Selection, ledger: Database, periods: Periods | None
) -> None:
    console = plain_console()
    if summary.group_count:
        _section(console, summary, by, _scope(selection), periods)
        if summary.simulation:
            console.print()
            _section(console, summary.simulation, by, _scope(selection), None)
        if not summary.totals.simulated:
            console.print(f"\n{ESTIMATE}", style="dim")
    elif _scope(selection) and (not isinstance(ledger, Path) or ledger.exists()):
        console.print(f"No calls{_scope(selection)}.")
    else:
        console.print(f"No calls are recorded yet in {printable(str(ledger))}", soft_wrap=True)
        console.print(f"\nWrap your client, and run your program:\n\n    {WRAP_LINE}\n")
        console.print("Or see a simulated run first, with `keepwarm demo`.")


def show_unseen(notes: dict[str, float]) -> None:
    for note, at in notes.items():
        warned = f"Calls may be missing. At {moment(at)} UTC a program was warned"
        plain_console().print(f"\n{warned}: {printable(note)}")


def point_at_explain(ledger: Database, selection: Selection, *, simulated: bool) -> None:
    ranked = ranked_causes(Ledger.at(ledger), selection)
    losses = [loss for loss in ranked if loss.cause is not Cause.COMPACTION]
    lost = total(loss.lost_usd for loss in losses if loss.simulated == simulated)
    if lost is not None and lost > 0:
        kind = "Simulated misses" if simulated else "Misses"
        plain_console().print(f"\n{kind} cost {dollars(lost)}. `keepwarm explain` says why.")


def _scope(selection: Selection) -> str:
    scope = "".join(f", {name} {text!r}" for name, text in selection.names.items())
    scope = scope.replace(",", " for", 1)
    if selection.since is not None:
        scope += f" since {moment(selection.since)} UTC"
    if selection.until is not None:
        scope += f" before {moment(selection.until)} UTC"
    return scope


def _section(
    console: Console, summary: Summary, by: str, scope: str, periods: Periods | None
) -> None:
    totals = summary.totals
    console.print(words.headline(totals), style="bold")
    if ahead := words.outlook(totals):
        console.print(ahead)
    console.print()
    title = counted(totals.calls, "simulated call" if totals.simulated else "call") + scope
    title += f", {totals.shadowed:,} in shadow" * bool(totals.shadowed)
    console.print(title + (" (no real money was spent)" if totals.simulated else ""), style="bold")
    details = Table.grid(padding=(0, 2))
    details.add_column(no_wrap=True)
    details.add_column(justify="right", no_wrap=True)
    details.add_column(style="dim")
    for row in _details(totals):
        details.add_row(*row)
    console.print(details)
    console.print()
    shown = [group for _, group in summary.groups]
    if periods:
        console.print(_comparison(periods))
        console.print()
        shown += periods.before, periods.after
    console.print(_groups(summary, by))
    if totals.shadowed and any(each.verdict is Verdict.CANNOT_TELL for each in shown):
        console.print("? Cannot tell yet: too few calls, or an error as large as the saving.")
    if summary.group_count > len(summary.groups):
        which = "latest" if by == "day" else "dearest"
        console.print(
            f"The {which} {len(summary.groups):,} of {summary.group_count:,}; --limit shows more."
        )
    if lines := words.caveats(totals):
        console.print("\n" + "\n".join(lines))


def _details(totals: Totals) -> Iterator[tuple[str, str, str]]:
    split = f"input {dollars(totals.input_cost)}, output {dollars(totals.output_cost)}"
    yield words.cost_label(totals), dollars(totals.cost), split
    if totals.pings:
        yield "  on pings", dollars(totals.ping_cost), f"{totals.pings:,} to keep caches warm"
    if totals.wasted_pings:
        when = f"{totals.wasted_pings:,} after a conversation's last turn"
        yield "    wasted", dollars(totals.wasted_ping_cost), when
    inputs = f"input {dollars(totals.uncached_input_cost)}"
    yield "With no caching", dollars(totals.uncached_cost), inputs
    share = ""
    if totals.saved is not None and totals.uncached_cost:
        share = f"{percent(totals.saved / totals.uncached_cost)}, net of cache writes"
    yield "Saved by caching", dollars(totals.saved), share
    yield "  added by keepwarm", dollars(totals.added_by_keepwarm), "an estimate"
    if totals.shadowed:
        yield (
            "Fully on",
            dollars(totals.projected_cost),
            f"the projected cost{words.coverage(totals)}",
        )
    yield "Hit rate", percent(totals.hit_rate), "of input tokens, read from the cache"
    buckets = (
        f"{totals.cache_read:,} read, {totals.cache_write:,} written, {totals.uncached:,} uncached"
    )
    yield "Input tokens", f"{totals.total_input:,}", buckets
    yield "Output tokens", f"{totals.output:,}", ""


def _groups(summary: Summary, by: str) -> Table:
    shadowed = bool(summary.totals.shadowed)
    headings = ["Day (UTC)" if by == "day" else by.title(), "Calls", "Hit rate"]
    headings.append(words.cost_heading(summary.totals.imported))
    headings += ["Saved by\ncaching", "Saved by\nkeepwarm", *["Projected\nsaving"] * shadowed]
    rows = (
        (
            printable(name) if name else "(none)",
            f"{totals.calls:,}",
            percent(totals.hit_rate),
            *map(dollars, (totals.cost, totals.saved, totals.added_by_keepwarm)),
            *[words.projected(totals)] * shadowed,
        )
        for name, totals in summary.groups
    )
    return figures(headings, rows)


def _comparison(periods: Periods) -> Table:
    both = periods.before, periods.after
    rows = [
        ("Calls", *(f"{totals.calls:,}" for totals in both)),
        ("Hit rate", *(percent(totals.hit_rate) for totals in both)),
        ("Input tokens per call", *(_tokens_per_call(totals) for totals in both)),
    ]
    paid = words.cost_heading(sum(totals.imported for totals in both))
    for name, title in {"cost": paid, **_COMPARED}.items():
        if name != "projected_saving":
            rows.append((title, *(dollars(getattr(totals, name)) for totals in both)))
        elif any(totals.shadowed for totals in both):
            rows.append((title, *map(words.projected, both)))
        else:
            continue
        rows.append(("  per call", *(dollars(per_call(totals)[name]) for totals in both)))
    return figures((f"At {moment(periods.at)} UTC", "Before", "After"), rows)


def _tokens_per_call(totals: Totals) -> str:
    answered = totals.calls - totals.failed - totals.unreported - totals.unmetered - totals.pending
    return f"{totals.total_input / answered:,.0f}" if answered > 0 else "n/a"
