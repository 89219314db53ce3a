"""The series that the browser draws. Plotly reads markup in labels, so no user's text goes here."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from keepwarm.cli.display import dollars, moment, percent
from keepwarm.cli.report_words import cost_label
from keepwarm.dashboard.wording import duration, number, outcome
from keepwarm.ledger.totals import Totals
from keepwarm.ledger.views import Call, Request

LONG_PAUSE = 300  # seconds: the shortest lifetime that providers commonly give an entry
_ROOMY_STEPS = 40


def over_time(groups: Sequence[tuple[str, Totals]], step: str) -> dict[str, Any]:
    seconds = 3600 if step == "hour" else 86_400
    first, last = (datetime.fromisoformat(groups[end][0]) for end in (0, -1))
    steps = (last - first).total_seconds() / seconds + 1
    return {
        "seconds": seconds,
        # On a true time axis, a few busy days in half a year would be hairlines.
        "packed": steps > max(_ROOMY_STEPS, 3 * len(groups)),
        "at": [name for name, _ in groups],
        "paid": [_height(sums.cost) for _, sums in groups],
        "baseline": [_height(sums.baseline_cost) for _, sums in groups],
        "uncached": [_height(sums.uncached_cost) for _, sums in groups],
        "hit_rate": [sums.hit_rate for _, sums in groups],
        "tips": [
            f"{name}<br>{cost_label(sums)} {dollars(sums.cost)}<br>"
            f"Without keepwarm, about {dollars(sums.baseline_cost)}<br>"
            f"With no caching {dollars(sums.uncached_cost)}<br>Hit rate {percent(sums.hit_rate)}"
            for name, sums in groups
        ],
    }


def session(rows: Sequence[Request], chosen: Call | None) -> dict[str, Any]:
    """The bars stand side by side, whatever their numbers. Marks name them by index."""
    calls = [row.call for row in rows]
    pauses = {i: row.pause for i, row in enumerate(rows) if row.pause and row.pause >= LONG_PAUSE}
    return {
        "numbers": [row.number for row in rows],
        "chosen": [i for i, call in enumerate(calls) if call == chosen],
        "read": [call.cache_read for call in calls],
        "written": [call.cache_write for call in calls],
        "uncached": [call.uncached for call in calls],
        "misses": [i for i, call in enumerate(calls) if call.missed],
        "pings": [i for i, call in enumerate(calls) if call.kind != "call"],
        "pauses": [(i, duration(pause)) for i, pause in pauses.items()],
        "tips": [_tip(row.number, row.call, pauses.get(i)) for i, row in enumerate(rows)],
    }


def _tip(n: int, call: Call, pause: float | None) -> str:
    lines = [
        f"{n}. {'Call' if call.kind == 'call' else 'Ping'} at {moment(call.at, '%H:%M:%S')}",
        f"{number(call.cache_read)} read, {number(call.cache_write)} written",
        f"{number(call.uncached)} uncached, cost {dollars(call.cost)}",
    ]
    if pause:
        lines.append(f"After a pause of {duration(pause)}")
    if call.miss_cause:
        lines.append(outcome(call))
    return "<br>".join(lines)


def _height(amount: Decimal | None) -> float | None:
    return None if amount is None else float(amount)
