"""Prices the fixes for a ledger's problems, by replaying its latest calls from their counts."""

from decimal import Decimal
from functools import cached_property

from msgspec.structs import replace
from sqlalchemy import ColumnElement, func, select

from keepwarm.accounting.miss import Cause
from keepwarm.errors import KeepwarmError
from keepwarm.ledger import misses
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.schema import Trait, calls, to_dollars
from keepwarm.ledger.selection import Selection, hourly, within
from keepwarm.ledger.totals import whole_sum
from keepwarm.misses.fixes import UNMARKABLE
from keepwarm.misses.problems import Problem
from keepwarm.settings import Settings
from keepwarm.tools.explain.levers import Levers, unfixed
from keepwarm.tools.replay.compare import Stage, Trials
from keepwarm.tools.replay.rows import read_ledger
from keepwarm.tools.replay.sources import from_rows

LATEST_CALLS = 2_500  # each is played for every setting, and their saving is scaled up
SAMPLED = (
    f"Settings were tried on the latest {LATEST_CALLS:,} calls, so their savings are rough. "
    "`keepwarm replay` plays every call."
)
_REPLAYABLE = (Cause.EXPIRED, Cause.NOT_MARKED, Cause.BEYOND_LOOKBACK)


def may_need_replay(problem: Problem) -> bool:
    """Whether `Replayed` can find another fix or saving for it than arithmetic did."""
    return not problem.agent and (problem.cause in _REPLAYABLE or bool(problem.settings))


class Replayed:
    def __init__(
        self,
        location: Database,
        selection: Selection,
        settings: Settings,
        stage: Stage,
        *,
        simulated: bool,
    ) -> None:
        self._location, self._ledger, self._selection = location, Ledger.at(location), selection
        self._settings, self._stage, self._simulated = settings, stage, simulated

    def priced(self, problem: Problem) -> Problem:
        if problem.agent or problem.fix == UNMARKABLE:
            return problem
        if problem.cause in _REPLAYABLE:
            return self._replayed(problem)
        return self._switched_on(problem) if problem.settings and not self._is_on else problem

    def notes(self, problems: list[Problem]) -> list[str]:
        played = any(p.cause in _REPLAYABLE and not p.agent for p in problems)
        return [SAMPLED] if played and self._window != self._selection else []

    def _replayed(self, problem: Problem) -> Problem:
        if not (scale := self._scale(problem)) or self._levers is None:
            return replace(problem, saves_usd=None)
        priced = self._levers.priced(problem, scale)
        only_on = priced.settings and priced.settings.keys() <= {"prompt_cache", "rollout"}
        if not only_on or (projected := self._projected) is None:
            return priced
        return replace(priced, saves_usd=projected) if projected > 0 else unfixed(problem)

    def _switched_on(self, problem: Problem) -> Problem:
        """Its setting works only with keepwarm on, which has a saving or a cost of its own."""
        saves, more = problem.saves_usd, self._projected
        if saves is not None and more is None and self._levers is not None:
            more = self._levers.switching_on()
        return replace(
            problem,
            fix=f'{problem.fix} That setting needs prompt_cache = "auto".',
            saves_usd=saves and max(saves + (more or 0), Decimal(0)),
            settings={"prompt_cache": "auto", **problem.settings},
        )

    @cached_property
    def _projected(self) -> Decimal | None:
        """What switching on would save. Shadow saw the text, so it knows better than a replay."""
        row, shadowed = hourly(self._selection).c, Trait.SHADOW | Trait.PROJECTED
        wanted = shadowed | (Trait.SIMULATED if self._simulated else 0)
        query = select(whole_sum(row.cost_micro - row.projected_cost_micro), func.count()).where(
            row.traits.op("&")(int(shadowed | Trait.SIMULATED)) == int(wanted)
        )
        [(micro, count)] = self._ledger.fetch(query)
        return to_dollars(micro, 0) if count else None

    @cached_property
    def _only(self) -> list[ColumnElement[bool]]:
        seen = calls.c.traits.op("&")(int(Trait.IMPORTED)) == 0
        return [calls.c.simulated == self._simulated, seen]

    @cached_property
    def _window(self) -> Selection:
        return misses.latest(self._ledger, self._selection, LATEST_CALLS, *self._only)

    @cached_property
    def _is_on(self) -> bool:
        """Whether keepwarm edited most of the latest calls."""
        query = select(calls.c.traits).where(calls.c.kind == "call", *self._only)
        rows = self._ledger.fetch(query.where(*within(calls, self._window)))
        metered = [traits for (traits,) in rows if not traits & Trait.NO_COST]
        if not metered:
            return self._settings.prompt_cache == "auto"
        on = sum(traits & (Trait.PROJECTED | Trait.SHADOW) == Trait.PROJECTED for traits in metered)
        return on > len(metered) / 2

    def _scale(self, problem: Problem) -> Decimal | None:
        """From the latest calls to all of them. None if they do not have this problem."""
        if self._window == self._selection:
            return Decimal(1)
        lost = sum(
            part.lost_tokens
            for loss in misses.ranked_causes(self._ledger, self._window)
            if (loss.cause, loss.simulated) == (problem.cause, problem.simulated)
            for part in misses.parts_of(self._ledger, self._window, loss, [0])
            if part.agent is None
        )
        return Decimal(problem.lost_tokens) / lost if lost else None

    @cached_property
    def _levers(self) -> Levers | None:
        rows = read_ledger(self._location, None, *self._only, *within(calls, self._window))
        try:
            trials = Trials(from_rows(rows, None, self._settings), self._stage)
        except KeepwarmError:  # none of them can be replayed
            return None
        return Levers(trials, self._settings, is_on=self._is_on)
