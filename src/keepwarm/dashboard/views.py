"""What each part of the page shows. A view waits for the ledger, and gives None if it is empty."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Cause
from keepwarm.dashboard import charts
from keepwarm.dashboard.filters import Filters
from keepwarm.ledger import misses
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.rows import storable
from keepwarm.ledger.totals import By, Selection, Summary, ranked_names, summarize
from keepwarm.ledger.views import ProblemKey, Timeline, switched_on_at
from keepwarm.misses.loss import total
from keepwarm.misses.problems import Problem
from keepwarm.settings import Settings
from keepwarm.tools.explain.losses import problems_of
from keepwarm.tools.explain.recorded import UNSEEN
from keepwarm.tools.recommending import recommend

T = TypeVar("T")

TABLE_ROWS = 12
PROBLEMS = 10
SESSION_ROWS = 1000
LATEST_MISSES = 50_000  # of one cause: each has to be read, and a page should take under a second
_HOURLY_DAYS = 3
_LISTED: tuple[By, ...] = ("session", "model", "tenant", "label", "site")

Facts = dict[str, Any]


class Window(Struct, frozen=True):
    """Which rows of a long list are on show. They are numbered from 1."""

    first: int
    size: int
    total: int

    @classmethod
    def page(cls, number: int, size: int, total: int) -> "Window":
        """The last page stands in for one beyond it, as after calls were pruned."""
        return cls(min(number - 1, max(total - 1, 0) // size) * size + 1, size, total)

    @classmethod
    def starting(cls, first: int, size: int, total: int) -> "Window":
        """Moved as far as it takes to be full."""
        return cls(max(1, min(first, total - size + 1)), size, total)

    @property
    def last(self) -> int:
        return min(self.first + self.size - 1, self.total)

    @property
    def number(self) -> int:
        return (self.first - 1) // self.size + 1

    def of(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[self.first - 1 : self.last]


class Query(Struct, frozen=True):
    ledger: Ledger
    filters: Filters
    settings: Settings
    now: float

    @property
    def selection(self) -> Selection:
        return self.filters.selection

    def summaries(self, by: By, limit: int | None = None) -> dict[bool, Summary]:
        """By whether their calls were simulated."""
        return summarize([self.ledger.location], self.selection, by=by, limit=limit).kinds

    def summary(self, by: By) -> Summary | None:
        """Of the kind of calls that the filters choose."""
        kinds = self.summaries(by)
        return None if (simulated := self.filters.choose(kinds)) is None else kinds[simulated]

    def kind(self) -> bool | None:
        """Whether the calls to show are simulated. None if no call matches."""
        return self.filters.choose(misses.count_calls(self.ledger, self.selection))

    def narrowed(self, **changes: object) -> "Query":
        selection = replace(self.selection, **changes)
        return replace(self, filters=replace(self.filters, selection=selection))


class Advice(Struct, frozen=True):
    problems: list[Problem]
    selection: Selection  # the calls that it rests on
    is_cut: bool  # they are only the latest


def totals(query: Query) -> Facts:
    kinds = {kind: summary.totals for kind, summary in query.summaries("day", limit=1).items()}
    simulated = query.filters.choose(kinds)
    shown = None if simulated is None else kinds.pop(simulated)
    on = _since_switched_on(query, shown.simulated) if shown and shown.shadowed else None
    since_on = on and on.summaries("day", limit=1).get(bool(simulated))
    return {
        "totals": shown,
        "simulated": bool(simulated),
        "others": list(kinds.values()),
        "on": on and on.filters,
        "totals_on": since_on and since_on.totals,
    }


def no_calls(query: Query) -> Facts | None:
    """For a page that has no totals, what they would say if no call matches."""
    return totals(query) if query.kind() is None else None


def _since_switched_on(query: Query, simulated: bool) -> Query | None:
    """The same query from then on, if keepwarm went from shadow to fully on."""
    at = switched_on_at(query.ledger, query.selection, simulated=simulated)
    return None if at is None else replace(query, filters=query.filters.since(at))


def recommendation(query: Query) -> Facts | None:
    if (simulated := query.filters.simulated) is None:
        simulated = not misses.has_calls(query.ledger, query.selection, simulated=False)
    advice = recommend(query.ledger.location, query.selection, query.settings, simulated=simulated)
    return {"simulated": simulated, "advice": advice} if advice.input_usd or advice.notes else None


def trend(query: Query) -> Facts | None:
    if (shown := query.summary("day")) is None:
        return None
    step = "day"
    first, last = (date.fromisoformat(str(shown.groups[end][0])) for end in (0, -1))
    if (last - first).days < _HOURLY_DAYS and (hourly := query.summary("hour")):
        step, shown = "hour", hourly
    groups = [(str(name).replace("T", " ").removesuffix("Z"), sums) for name, sums in shown.groups]
    return {
        "simulated": shown.totals.simulated,
        "imported": shown.totals.imported,
        "step": step,
        "groups": groups,
        "chart": charts.over_time(groups, step),
    }


def causes(query: Query) -> Facts | None:
    if (simulated := query.kind()) is None:
        return None
    # What went wrong in shadow is in the past, and its fix would be to switch on.
    has_range = query.selection.since is not None or query.selection.until is not None
    if on := None if has_range else _since_switched_on(query, simulated):
        query = on
    ledger, selection = query.ledger, query.selection
    every = [x for x in misses.ranked_causes(ledger, selection) if x.simulated == simulated]
    losses = [x for x in every if x.cause is not Cause.COMPACTION]
    findings = misses.other_findings(ledger, selection, query.now)
    return {
        "simulated": simulated,
        "filters": query.filters,
        "since_on": on is not None,
        "missed": sum(loss.calls for loss in losses),
        "lost": total(loss.lost_usd for loss in losses),
        "unpriced": sum(loss.unpriced for loss in losses),
        "problems": [(x, _advice(query, x)) for x in losses[:PROBLEMS]],
        "compactions": [x for x in every if x.cause is Cause.COMPACTION],
        "unseen": UNSEEN * misses.has_undiagnosed(ledger, selection, simulated),
        "more": losses[PROBLEMS:],
        "findings": [finding for finding in findings if finding.simulated == simulated],
    }


def cause(query: Query) -> Facts | None:
    """One problem, and the sessions that it struck."""
    ledger, filters = query.ledger, query.filters
    alike = _losses(query, filters.problem)
    if (simulated := filters.choose(alike)) is None:
        return None if no_calls(query) else {"loss": None}
    advice = _advice(query, alike[simulated])
    struck = misses.sessions_of(ledger, advice.selection, alike[simulated])
    window = _page(filters, len(struck))
    return {
        "simulated": simulated,
        "loss": alike[simulated],
        "advised": advice,
        "window": window,
        "sessions": window.of(struck),
    }


def _losses(query: Query, problem: ProblemKey | None) -> dict[bool, misses.Loss]:
    """Those of one problem, by whether their calls were simulated."""
    ranked = misses.ranked_causes(query.ledger, query.selection)
    return {x.simulated: x for x in ranked if (x.cause, x.place, x.kind) == problem}


def _advice(query: Query, loss: misses.Loss) -> Advice:
    ledger, selection = query.ledger, query.selection
    if is_cut := loss.calls > LATEST_MISSES:
        selection = misses.latest(ledger, selection, LATEST_MISSES, *misses.rows_of(loss))
    return Advice(problems_of(ledger, selection, loss, query.settings), selection, is_cut)


def table(by: By, query: Query) -> Facts | None:
    filters = query.filters
    ranked = ranked_names([query.ledger], filters.selection, by)
    if (simulated := filters.choose(ranked)) is None:
        return None
    is_asked_for = filters.given.get("list") == f"{by}s"
    if by in ("tenant", "label", "site") and ranked[simulated] == [""] and not is_asked_for:
        return None  # no call has one
    search = filters.search
    found = [name for name in ranked[simulated] if search in name.casefold()]
    window = _page(filters, len(found))
    shown = query.narrowed(among=(by, tuple(window.of(found)))).summaries(by).get(simulated)
    groups = shown.groups if shown else []
    return {"simulated": simulated, "by": by, "groups": groups, "window": window}


def _page(filters: Filters, rows: int) -> Window:
    return Window.page(int(filters.given.get("page", 1)), TABLE_ROWS, rows)


def session(query: Query) -> Facts | None:
    """The stretch that was asked for; or else that around the chosen call; or else the latest."""
    ledger, filters = query.ledger, query.filters
    if query.selection.session is None or (shown := query.summary("session")) is None:
        return None
    simulated, misses_only = shown.totals.simulated, "show" in filters.given
    timeline = Timeline(ledger, filters.selection, simulated=simulated, misses_only=misses_only)
    chosen = None
    if "call" in filters.given:
        chosen = timeline.call(storable(filters.given["call"]))
    elif filters.problem:
        chosen = timeline.dearest_miss(filters.problem)
    count = timeline.count()
    first = filters.given.get(
        "row", timeline.row_of(chosen) - SESSION_ROWS // 2 if chosen else count
    )
    window = Window.starting(int(first), SESSION_ROWS, count)
    rows = timeline.stretch(window.first, window.size)
    return {
        "simulated": simulated,
        "imported": shown.totals.imported,
        "misses_only": misses_only,
        "chosen": chosen,
        "number": chosen and timeline.number_of(chosen),
        "fixed": chosen and _cause_of_call(query, timeline.problem_of(chosen), simulated),
        "window": window,
        "rows": rows,
        "long_pause": charts.LONG_PAUSE,
        "chart": charts.session(rows, chosen),
    }


def _cause_of_call(
    query: Query, problem: ProblemKey | None, simulated: bool
) -> tuple[misses.Loss, Advice] | None:
    """A call's fix is that of its cause, over the calls of the page that led to it."""
    if query.filters.problem and "within" not in query.filters.given:
        query = query.narrowed(session=None)
    loss = _losses(query, problem).get(simulated)
    return (loss, _advice(query, loss)) if loss else None


# Each view's template, and its facts.
VIEWS: dict[str, tuple[str, Callable[[Query], Facts | None]]] = {
    "totals": ("totals.html", totals),
    "no-calls": ("totals.html", no_calls),
    "advice": ("advice.html", recommendation),
    "trend": ("trend.html", trend),
    "causes": ("causes.html", causes),
    "cause": ("cause.html", cause),
    "calls": ("calls.html", session),
    **{f"{by}s": ("table.html", partial(table, by)) for by in _LISTED},
}
