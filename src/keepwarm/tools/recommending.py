"""The one recommendation: which settings to change, and what each would save.

`report`, `explain`, `replay` and the dashboard all show it. Each step of the ladder is priced on
top of those below it, so the savings add up.
"""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct, json
from msgspec.structs import replace
from sqlalchemy import ColumnElement, select

from keepwarm.background import meanwhile
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.misses import has_calls
from keepwarm.ledger.schema import Trait, calls
from keepwarm.ledger.selection import Selection, within
from keepwarm.ledger.totals import Summary, totals_having
from keepwarm.ledger.verdict import ENOUGH_CALLS, Verdict
from keepwarm.runtime.ladder import STEPS, rungs, switches
from keepwarm.settings import Settings

if TYPE_CHECKING:
    from keepwarm.tools.replay.sources import Cost, Trials

WORTH_A_CHANGE = 0.01  # of what was paid for input
FAR_FROM_THE_BILL = 0.25  # likewise
# The latest calls stand for all, so that a ledger of any size has its answer within a second.
PRICED_CALLS = 10_000
REPLAYED_CALLS = 300
_LATELY = 100  # calls, which show whether keepwarm is in use now

_ON = "add cache markers and routing keys, which the model cannot see"
_OFF = "only count calls, since its changes cost more than they save here"
_ROUGH = f"Settings were tried on up to {REPLAYED_CALLS} recent calls, so their savings are rough."
_NO_TEXT = "Settings that edit text or delay calls are priced only on new calls, in shadow or on."
_IMPORTED = (
    "Dollars are at API prices. Settings reach an agent only if you start it with `keepwarm run`, "
    "and a subscription is never pinged."
)
_DOUBT = (
    "No setting is recommended, since keepwarm's estimates are too far from what the provider "
    "billed. `keepwarm probe` tests the provider's cache."
)
_TOO_EARLY = "No setting is recommended yet: too few calls show whether keepwarm's edits will pay."


class Change(Struct, frozen=True):
    settings: dict[str, object]
    saves_usd: Decimal  # on top of the changes before it
    lets: str  # what keepwarm may then do
    commands: list[str]


class Recommendation(Struct, frozen=True):
    """All its dollars are estimates, over the calls shown and against what was paid for them."""

    settings: dict[str, object] = {}  # of all the steps; empty for "change nothing"
    saves_usd: Decimal = Decimal(0)
    steps: list[Change] = []
    input_usd: Decimal | None = None  # what was paid; None where there is no advice to give
    notes: list[str] = []


class _Prices(Struct, frozen=True):
    """What a change would take off the bill for input, in dollars."""

    steps: dict[str, float]  # each on top of all that are below it, with keepwarm fully on
    switches: list[str]  # see `ladder.switches`
    on: float = 0  # switching fully on
    off: float = 0
    error: float = 0  # how far the model of the cache is from the bill

    def times(self, scale: float) -> "_Prices":
        steps = {name: saving * scale for name, saving in self.steps.items()}
        return _Prices(steps, self.switches, self.on * scale, self.off * scale, self.error * scale)


def recommend(
    location: Database,
    selection: Selection,
    settings: Settings,
    *,
    simulated: bool | None = None,
    summary: Future[Summary] | None = None,
) -> Recommendation:
    """By default for the real calls; or for the simulated ones, if there are no others.

    If another thread is adding up the same calls, give its `summary`, which saves a query.
    """
    ledger = Ledger.at(location)
    kinds = (False, True) if simulated is None else (simulated,)
    simulated = next((kind for kind in kinds if has_calls(ledger, selection, simulated=kind)), None)
    if simulated is None:
        return Recommendation()  # the searches below would read every row
    held = Trait.SIMULATED if simulated else Trait(0)
    lacked = (Trait.SIMULATED & ~held) | Trait.NO_COST | Trait.NO_OUTPUT_COST | Trait.BATCH
    query = select(calls.c.traits).where(_having(held, lacked | Trait.UPKEEP))
    query = query.where(*within(calls, selection)).order_by(calls.c.at.desc()).limit(_LATELY)
    projected = [traits for (traits,) in ledger.fetch(query) if traits & Trait.PROJECTED]
    # A projection saw the text, so it knows better than a replay. The two are never mixed.
    if projected:
        held |= Trait.PROJECTED
    else:
        lacked |= Trait.PROJECTED
    only, notes = _having(held, lacked), list[str]()
    # The database adds up on one core, while Python replays on another.
    summed = meanwhile(partial(totals_having, ledger, selection, held, lacked, summary))
    live = _priced_live(ledger, selection, only)
    prices = live or _replayed(ledger, selection, only, settings)
    totals = summed.result()
    if not (prices and totals.input_cost and totals.uncached_input_cost):
        return Recommendation()
    paid = float(totals.input_cost)
    prices = prices.times(float(totals.uncached_input_cost) if live else paid)
    if not live:
        if projected and not projected[0] & Trait.SHADOW:
            prices = replace(prices, switches=switches(settings))
        notes = [_ROUGH] * (totals.calls > REPLAYED_CALLS) + [_NO_TEXT]
    if projected:
        off = -float(totals.added_by_keepwarm or 0)
        on, error = off + float(totals.projected_saving or 0), float(totals.model_error or 0)
        prices = replace(prices, on=on, off=off, error=error)
    if totals.calls < ENOUGH_CALLS:
        notes.append(f"This rests on fewer than {ENOUGH_CALLS} calls, so it may change.")
    if totals.imported:
        notes.append(_IMPORTED)
    advice = _advise(paid, prices, settings, notes)
    too_few = totals.verdict is Verdict.CANNOT_TELL if projected else totals.calls < ENOUGH_CALLS
    is_off = advice.settings.get("prompt_cache") == "off"  # the first losses are those of learning
    return Recommendation(notes=[_TOO_EARLY]) if too_few and is_off else advice


def recommend_for(trials: "Trials", settings: Settings) -> Recommendation:
    """For traffic that has no bill. The savings are against the requests as they were sent."""
    if not (sent := trials.cost("Without keepwarm", None).input_usd):
        return Recommendation()
    on = float(sent) - _usd_of(trials.fully_on(settings))
    prices = _Prices(_steps_played(trials, settings), ["prompt_cache"], on)
    return _advise(float(sent), prices, settings, [])


def _advise(paid: float, prices: _Prices, settings: Settings, notes: list[str]) -> Recommendation:
    worth, steps = paid * WORTH_A_CHANGE, []
    saved, passed_over = prices.on, 0.0
    for step in STEPS:
        # A step that only wins back what one below it lost is no gain.
        saving = min(prices.steps.get(step.name, 0) + min(passed_over, 0), paid - saved)
        if saving > worth:
            steps.append(_change({step.setting: step.value}, saving, step.lets))
            saved, passed_over = saved + saving, 0
        else:
            passed_over += prices.steps.get(step.name, 0)
    gain = saved if prices.switches else saved - prices.on
    if prices.off - saved > worth and settings.prompt_cache != "off":
        gain, steps = prices.off - saved, [_change({"prompt_cache": "off"}, prices.off, _OFF)]
    elif prices.switches:
        on = {key: 1.0 if key == "rollout" else "auto" for key in prices.switches}
        steps = [_change(on, prices.on, _ON), *steps] if gain > worth else []
    if prices.error > paid * FAR_FROM_THE_BILL or (steps and prices.error >= gain):
        return Recommendation(notes=[_DOUBT])
    chosen = {key: value for step in steps for key, value in step.settings.items()}
    saves = sum((step.saves_usd for step in steps), Decimal(0))
    return Recommendation(chosen, saves, steps, _usd(paid), notes)


def _change(settings: Mapping[str, object], saves: float, lets: str) -> Change:
    words = ([key, str(value).lower()] for key, value in settings.items())
    commands = [shlex.join(["keepwarm", "config", "set", *each]) for each in words]
    return Change(dict(settings), _usd(saves), lets, commands)


def _usd(amount: float) -> Decimal:
    return Decimal(f"{amount:z.6f}")


def _having(held: Trait, lacked: Trait) -> ColumnElement[bool]:
    return calls.c.traits.bitwise_and(int(held | lacked)) == int(held)


def _priced_live(ledger: Ledger, selection: Selection, only: ColumnElement[bool]) -> _Prices | None:
    """For each dollar that the input would cost with no caching.

    The latest call shows the program's settings, which may not be those of this command.
    """
    c = calls.c
    query = select(c.step_savings, c.uncached_cost_micro - c.output_cost_micro)
    query = query.where(c.step_savings.is_not(None), only, *within(calls, selection))
    if not (rows := ledger.fetch(query.order_by(c.at.desc(), c.id).limit(PRICED_CALLS))):
        return None
    saved, weighed = defaultdict[str, float](float), defaultdict[str, float](float)
    for stored, micro in rows:
        for name, saving in json.decode(stored).items():
            saved[name] += saving
            weighed[name] += (micro or 0) / 10**6
    untaken, steps = json.decode(rows[0][0]), {step.name for step in STEPS}
    savings = {name: saved[name] / weighed[name] for name in untaken if weighed[name]}
    return _Prices(savings, [name for name in untaken if name not in steps])


def _replayed(
    ledger: Ledger, selection: Selection, only: ColumnElement[bool], settings: Settings
) -> _Prices | None:
    """The latest conversations' savings, for each dollar that their input cost."""
    from keepwarm.tools.replay.rows import read_latest
    from keepwarm.tools.replay.sources import Trials, from_rows

    rows, _ = read_latest(ledger.location, REPLAYED_CALLS, only, *within(calls, selection))
    try:
        trials = Trials(source := from_rows(rows, None, settings))
    except KeepwarmError:  # none of them can be replayed
        return None
    if source.billed is None or not (billed := _usd_of(source.billed)):
        return None
    # Savings are measured from the replay, since its distance from the bill is none.
    replayed = _usd_of(trials.as_billed())
    return _Prices(
        steps=_steps_played(trials, settings),
        switches=switches(settings) or ["prompt_cache"] * (not source.was_on),
        on=replayed - _usd_of(trials.fully_on(settings)),
        off=replayed - _usd_of(trials.cost("Without keepwarm", None)),
        error=abs(replayed - billed),
    ).times(1 / billed)


def _steps_played(trials: "Trials", settings: Settings) -> dict[str, float]:
    below, savings = _usd_of(trials.fully_on(settings)), {}
    for step, rung in rungs(settings, trials.source.can_try):
        cost = _usd_of(trials.fully_on(rung))
        savings[step.name], below = below - cost, cost
    return savings


def _usd_of(cost: "Cost") -> float:
    return float(cost.input_usd or 0)
