"""`keepwarm report`: what was paid, and whether keepwarm helped."""

import gc
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keepwarm.cli.common import ESTIMATE, ConfigOption, JsonOption, print_json
from keepwarm.errors import KeepwarmError

if TYPE_CHECKING:
    from keepwarm.ledger.periods import Periods
    from keepwarm.ledger.totals import Summary

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TABLE_ROWS = 31
_LATEST = 253_402_300_799.0  # the last second of 9999: a later float can round to no date


class Grouping(StrEnum):
    day = "day"
    model = "model"
    tenant = "tenant"
    session = "session"
    label = "label"
    site = "site"


def report(
    by: Annotated[
        Grouping | None,
        typer.Option(
            metavar="WHAT",
            help="A row for each day (the default), model, tenant, session, label or call site.",
            case_sensitive=False,
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="7d, 12h, 30m, or an ISO date or time (UTC by default)."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Only calls before this time.")
    ] = None,
    compare: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Compare the calls before and after this time."),
    ] = None,
    session: Annotated[str | None, typer.Option(metavar="NAME", help="Only this session.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant.")] = None,
    label: Annotated[str | None, typer.Option(metavar="NAME", help="Only this label.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"Rows to list: {_TABLE_ROWS}, or all with --json."),
    ] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every call, as CSV.")] = False,
    config: ConfigOption = None,
) -> None:
    """Show what you paid, what keepwarm saved or would save, and how sure that is."""
    if as_csv and (as_json or by or limit or compare is not None):
        raise KeepwarmError(
            "--csv lists every call, so it takes no --json, --by, --limit or --compare."
        )
    by = by or Grouping.day
    now = time.time()
    start, end, middle = (
        None if text is None else parse_since(text, now, option)
        for option, text in (("--since", since), ("--until", until), ("--compare", compare))
    )
    if start is not None and end is not None and end <= start:
        raise KeepwarmError("--until must be later than --since.")

    gc.set_threshold(1_000_000)  # most of what a report builds is kept to its end

    from keepwarm.ledger import periods
    from keepwarm.ledger.database import Ledger
    from keepwarm.ledger.totals import Selection, summarize
    from keepwarm.runtime.config import load_settings
    from keepwarm.runtime.recording import ledger_to_read
    from keepwarm.runtime.unseen import unseen_since

    settings = load_settings(config)
    ledger = ledger_to_read(settings, "no ledger is kept to report from.")
    selection = Selection(
        since=start, until=end, session=session, model=model, tenant=tenant, label=label
    )
    if as_csv:
        from keepwarm.cli.report_csv import export

        export(ledger, selection)
        return
    rows = limit or (None if as_json else _TABLE_ROWS)
    Ledger.at(ledger).fetch()  # which migrates an old ledger, before two threads can both try
    with ThreadPoolExecutor(1) as pool:
        summing = pool.submit(summarize, [ledger], selection, by=by.value, limit=rows)
        from keepwarm.tools.recommending import recommend  # it loads as the database adds up

        advice = recommend(ledger, selection, settings, summary=summing)
    summary = summing.result()
    simulated, compared = summary.totals.simulated, None
    if middle is not None:
        compared = periods.compare(ledger, selection, middle, simulated=simulated)
    unseen = unseen_since(start)
    if as_json:
        more = {"comparison": compared and _periods_as_data(compared), "notes": [ESTIMATE, *unseen]}
        print_json({"recommendation": advice} | _as_data(summary, by.value) | more)
    else:
        from keepwarm.cli.advice_view import show_recommendation
        from keepwarm.cli.report_view import point_at_explain, show, show_unseen

        show(summary, by.value, selection, ledger, compared)
        show_unseen(unseen)
        point_at_explain(ledger, selection, simulated=simulated)
        show_recommendation(advice)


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


def _as_data(summary: "Summary", by: str) -> dict[str, Any]:
    from msgspec.structs import asdict

    return {
        **asdict(summary.totals),
        "by": by,
        "group_count": summary.group_count,
        "groups": [{by: name, **asdict(totals)} for name, totals in summary.groups],
        "simulation": summary.simulation and _as_data(summary.simulation, by),
    }


def _periods_as_data(periods: "Periods") -> dict[str, Any]:
    from msgspec.structs import asdict

    from keepwarm.ledger.periods import per_call

    both = {"before": periods.before, "after": periods.after}
    return {
        "at": datetime.fromtimestamp(periods.at, UTC),
        **{name: asdict(totals) | {"per_call": per_call(totals)} for name, totals in both.items()},
    }
