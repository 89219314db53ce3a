"""`keepwarm report`: what was paid, and whether keepwarm helped."""

import gc
from datetime import UTC, datetime
from functools import partial
from typing import Any

import click
from msgspec.structs import asdict

from keepwarm.background import meanwhile
from keepwarm.cli.common import ESTIMATE, current_settings, json_option, print_json, when_option
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.periods import Periods, per_call
from keepwarm.ledger.periods import compare as compare_periods
from keepwarm.ledger.totals import By, Selection, Summary, summarize
from keepwarm.runtime.recording import ledger_to_read
from keepwarm.runtime.unseen import unseen_since

_GROUPINGS = ("day", "model", "tenant", "session", "label", "site")
_TABLE_ROWS = 31


@click.command()
@click.option(
    "--by",
    type=click.Choice(_GROUPINGS, case_sensitive=False),
    metavar="WHAT",
    help="A row for each day (the default), model, tenant, session, label or call site.",
)
@when_option("--since", "7d, 12h, 30m, or an ISO date or time (UTC by default).")
@when_option("--until", "Only calls before this time.")
@when_option("--compare", "Compare the calls before and after this time.")
@click.option("--session", metavar="NAME", help="Only this session.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--tenant", metavar="NAME", help="Only this tenant.")
@click.option("--label", metavar="NAME", help="Only this label.")
@click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"Rows to list: {_TABLE_ROWS}, or all with --json.",
)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print every call, as CSV.")
def report(
    by: By | None,
    compare: float | None,
    limit: int | None,
    as_json: bool,
    as_csv: bool,
    **filters: Any,
) -> None:
    if as_csv and (as_json or by or limit or compare is not None):
        raise KeepwarmError(
            "--csv lists every call, so it takes no --json, --by, --limit or --compare."
        )
    by, selection = by or "day", Selection(**filters)
    since, until = selection.since, selection.until
    if since is not None and until is not None and until <= since:
        raise KeepwarmError("--until must be later than --since.")

    gc.set_threshold(1_000_000)  # most of what a report builds is kept to its end

    settings = current_settings()
    ledger = ledger_to_read(settings, "no ledger is kept to report from.")
    if as_csv:
        from keepwarm.cli.report_csv import export

        export(ledger, selection)
        return
    rows = limit or (None if as_json else _TABLE_ROWS)
    Ledger.at(ledger).fetch()  # which migrates an old ledger, before two threads can both try
    summing = meanwhile(partial(summarize, [ledger], selection, by=by, limit=rows))
    from keepwarm.tools.recommending import recommend  # here, so that the import overlaps the query

    advice = recommend(ledger, selection, settings, summary=summing)
    summary = summing.result()
    simulated, compared = summary.totals.simulated, None
    if compare is not None:
        compared = compare_periods(ledger, selection, compare, simulated=simulated)
    unseen = unseen_since(since)
    if as_json:
        more = {"comparison": compared and _periods_as_data(compared), "notes": [ESTIMATE, *unseen]}
        print_json({"recommendation": advice} | _as_data(summary, by) | more)
    else:
        from keepwarm.cli.advice_view import show_recommendation
        from keepwarm.cli.report_view import point_at_explain, show, show_unseen

        show(summary, by, selection, ledger, compared)
        show_unseen(unseen)
        point_at_explain(ledger, selection, simulated=simulated)
        show_recommendation(advice)


def _as_data(summary: Summary, by: str) -> dict[str, Any]:
    return {
        **asdict(summary.totals),
        "by": by,
        "group_count": summary.group_count,
        "groups": [{by: name, **asdict(totals)} for name, totals in summary.groups],
        "simulation": summary.simulation and _as_data(summary.simulation, by),
    }


def _periods_as_data(periods: Periods) -> dict[str, Any]:
    both = {"before": periods.before, "after": periods.after}
    return {
        "at": datetime.fromtimestamp(periods.at, UTC),
        **{name: asdict(totals) | {"per_call": per_call(totals)} for name, totals in both.items()},
    }
