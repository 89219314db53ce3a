"""Fixes that are settings, each priced by playing the traffic with it and without."""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Cause
from keepwarm.misses.fixes import LEARNED, UNMARKABLE, without_stabilize
from keepwarm.misses.problems import Problem
from keepwarm.misses.savings import in_micros
from keepwarm.settings import Settings
from keepwarm.tools.replay.compare import WORTH_A_CHANGE, Trials
from keepwarm.tools.replay.play import changed, out_of_shadow
from keepwarm.tools.replay.sources import Cost

_OF_MARKERS = (Cause.NOT_MARKED, Cause.BEYOND_LOOKBACK)
_OF_TEXT = (Cause.SYSTEM_CHANGED, Cause.TOOLS_REORDERED, Cause.TOOLS_CHANGED, Cause.HISTORY_CHANGED)
_NOTHING_PAYS = {
    Cause.EXPIRED: (
        "No setting pays: a longer lifetime or pings would cost about as much as they save, or "
        "more. Send such calls closer together, if you can."
    ),
    Cause.NOT_MARKED: f"No setting or hint pays. {LEARNED}",
}


class Lever(Struct, frozen=True):
    settings: Mapping[str, object] = {}
    hinted: bool = False  # every call gets `hints(cache=True)`

    def __str__(self) -> str:
        words = [f"{name} = {json.dumps(value)}" for name, value in self.settings.items()]
        setting = [f"set {' and '.join(words)}"] if words else []
        return (
            ", and ".join(setting + ["give every call hints(cache=True)"] * self.hinted)
            or "no change"
        )


class Levers:
    """`is_on`: keepwarm was editing all of the traffic."""

    def __init__(self, trials: Trials, settings: Settings, *, is_on: bool) -> None:
        self._trials, self._settings, self._is_on = trials, out_of_shadow(settings), is_on
        self._marked, self._has_text = trials.source.marked, trials.source.has_text
        self._switch_on: dict[str, object] = {} if is_on else {"prompt_cache": "auto"}
        if not is_on and settings.rollout < 1:
            self._switch_on = self._switch_on | {"rollout": 1.0}

    def priced(self, problem: Problem, scale: Decimal = Decimal(1)) -> Problem:
        """With the setting that saves most as its fix, if any pays."""
        cause = problem.cause
        if problem.fix == UNMARKABLE or cause not in (Cause.EXPIRED, *_OF_MARKERS, *_OF_TEXT):
            return problem
        if cause in _OF_TEXT and not self._has_text:
            return problem
        best = plain = Lever(self._switch_on)
        for lever in self._levers(cause):
            if self._beats(lever, best):
                best = lever
        if cause in _OF_TEXT:
            problem = replace(problem, fix=without_stabilize(problem.fix))
            if best is plain:
                return problem
        if not self._beats(best, Lever()):
            return unfixed(problem)
        saved = self._saving(best)
        words = f"{str(best)[0].upper()}{str(best)[1:]}."
        if self._switch_on and self._has_text:
            words = f"Use keepwarm, and {best}."
        return replace(
            problem,
            fix=f"{words} Or by hand: {problem.fix}" if cause in _OF_TEXT else words,
            saves_usd=saved and in_micros(saved * scale),
            by_hand_usd=problem.saves_usd if cause in _OF_TEXT else None,
            settings=dict(best.settings),
            hints={"cache": True} if best.hinted else {},
        )

    def switching_on(self) -> Decimal | None:
        """What keepwarm saves with no further setting."""
        return self._saving(Lever(self._switch_on))

    def _levers(self, cause: Cause) -> Iterator[Lever]:
        """The mildest first, since each has to save more than those before it."""
        for choice in self._choices(cause):
            if new := {k: v for k, v in choice.items() if getattr(self._settings, k) != v}:
                yield Lever(self._switch_on | new)
        if cause is Cause.NOT_MARKED and self._is_on:
            yield Lever(hinted=True)

    def _choices(self, cause: Cause) -> Iterator[dict[str, object]]:
        if cause is Cause.EXPIRED:
            retime: dict[str, object] = {"retime_markers": True} if self._marked else {}
            models = self._trials.source.models
            longer = (each.name for model in models for each in model.rules.lifetimes[1:])
            yield from ({"prompt_cache_ttl": name} | retime for name in dict.fromkeys(longer))
            yield {"prompt_cache_ttl": "auto"} | retime
            yield {"keep_alive": True}
        elif cause in _OF_TEXT:
            if self._settings.stabilize is not True:
                yield {"stabilize": "split"}
                yield {"stabilize": True}
        elif self._marked:
            yield {"replace_markers": True}

    def _beats(self, lever: Lever, other: Lever) -> bool:
        return self._cost(lever).share < self._cost(other).share * (1 - WORTH_A_CHANGE)

    def _saving(self, lever: Lever) -> Decimal | None:
        before, after = self._cost(Lever()).input_usd, self._cost(lever).input_usd
        return None if before is None or after is None else before - after

    def _cost(self, lever: Lever) -> Cost:
        chosen = changed(self._settings, **{"prompt_cache": "auto", **lever.settings})
        settings = chosen if self._is_on or lever.settings else None
        return self._trials.cost(f"Trying: {lever}", settings, hinted=lever.hinted)


def unfixed(problem: Problem) -> Problem:
    """For a problem that no setting pays to fix."""
    if problem.fix == UNMARKABLE or problem.cause not in _NOTHING_PAYS:
        return problem
    return replace(problem, fix=_NOTHING_PAYS[problem.cause], saves_usd=None)
