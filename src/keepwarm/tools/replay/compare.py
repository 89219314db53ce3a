"""Every policy's cost on one source, and the settings to use."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.providers.rules import Control
from keepwarm.settings import Settings
from keepwarm.tools.replay.play import Outcome, Tick, changed, out_of_shadow
from keepwarm.tools.replay.policies import PEERS, Cache, Foresight, as_billed
from keepwarm.tools.replay.sources import Cost, Source

WORTH_A_CHANGE = 0.01  # of the cost
DEFAULTS = {
    "prompt_cache": "auto",
    "prompt_cache_ttl": "auto",
    "keep_alive": False,
    "stabilize": False,
    "retime_markers": False,
    "replace_markers": False,
}

Kind = Literal["baseline", "peer", "keepwarm", "bound"]
Choice = Mapping[str, object]
Stage = Callable[[str, int], Tick]  # a name and a number of requests; call the result after each


class Row(Struct, frozen=True):
    policy: str
    kind: Kind
    share: float  # of the uncached input cost
    input_usd: Decimal | None  # None if no model has a price
    hit_rate: float | None
    pings: int | None
    settings: Choice | None = None


class Comparison(Struct, frozen=True, kw_only=True):
    simulated: bool = True
    requests: int
    models: list[str]
    rows: list[Row]
    start: Row  # the bill, or else the requests as they are
    defaults: Row
    best: Row
    yours: Row
    recommended: Row
    saving: float | None  # of `recommended`, as a share of the cost; None if not worth a change
    against: Row  # what `saving` is measured from: `start`, unless its replay or yours costs less
    billed: Row | None  # what the ledger's calls really cost
    replayed: Row | None  # the same calls, simulated with the markers and pings that really went
    imported: bool  # so `yours` is what your settings would do, and not what happened
    notes: list[str]


class Trials:
    """What a source costs under any settings. Each set of them is played only once."""

    def __init__(self, source: Source, stage: Stage) -> None:
        self.source, self.stage = source, stage
        self.count = sum(model.count for model in source.models)
        self._played: dict[tuple[str, bool], list[Outcome]] = {}

    def cost(self, name: str, settings: Settings | None, *, hinted: bool = False) -> Cost:
        """With no settings, keepwarm is left out. `name` labels the progress bar."""
        return self.total(self.outcomes(name, settings, hinted=hinted))

    def outcomes(
        self, name: str, settings: Settings | None, *, hinted: bool = False
    ) -> list[Outcome]:
        if (key := (repr(settings), hinted)) not in self._played:
            tick, models = self.stage(name, self.count), self.source.models
            self._played[key] = [model.play(settings, tick, hinted=hinted) for model in models]
        return self._played[key]

    def total(self, outcomes: Sequence[Outcome]) -> Cost:
        """Of one outcome for each model, weighed by its price."""
        whole, cost, uncached = Outcome(), 0.0, 0.0
        for model, outcome in zip(self.source.models, outcomes, strict=True):
            whole.add(outcome.tokens, outcome.read, outcome.units)
            whole.pings += outcome.pings
            price = 1.0 if model.price is None else float(model.price)
            cost += outcome.units * price
            uncached += outcome.tokens * price
        usd = None if self.source.models[0].price is None else Decimal(f"{cost:.6f}")
        return Cost(cost / uncached if uncached else whole.share, usd, whole.hit_rate, whole.pings)

    @property
    def lifetimes(self) -> list[str]:
        """Those of the models that have more than one."""
        offers = (model.rules.lifetimes for model in self.source.models)
        return [*dict.fromkeys(each.name for offer in offers if offer[1:] for each in offer)]


def compare(source: Source, settings: Settings, stage: Stage, *, peers: bool = True) -> Comparison:
    """Without `peers`, other tools' policies and perfect foresight are not played."""
    trials, settings, tried = Trials(source, stage), out_of_shadow(settings), dict[str, Row]()

    def under(choice: Choice) -> Row:
        differing = {key: value for key, value in choice.items() if value != DEFAULTS[key]}
        words = [key if value is True else str(value) for key, value in differing.items()]
        name = f"keepwarm: {', '.join(words) or 'defaults'}"
        cost = trials.cost(name, changed(settings, **choice))
        return tried.setdefault(name, _row(name, "keepwarm", cost, choice))

    plain = trials.outcomes("Without keepwarm", None)
    uncached = trials.total([Outcome(each.tokens, 0, each.tokens) for each in plain])
    own = "As sent" if source.has_text or source.marked else "The provider's own caching"
    as_sent = _row(own, "baseline", trials.total(plain))
    billed = replayed = None
    if source.billed:
        billed = _row("As billed", "baseline", source.billed)
        replayed = _row("As billed, replayed", "baseline", _replayed(trials))
    yours = under({name: getattr(settings, name) for name in DEFAULTS})
    best = _search(trials, under)
    recommended = _better(yours, best)

    # A saving has to show against both the bill and its replay, or it may be the model's error.
    held = list(filter(None, [billed or as_sent, replayed, yours if source.was_on else None]))
    today = min(row.share for row in held)
    is_worth_it = recommended.share < today * (1 - WORTH_A_CHANGE)
    others = _others(trials, plain) if peers else []
    first = _row("No caching", "baseline", uncached), billed, replayed, as_sent
    return Comparison(
        requests=trials.count,
        models=[model.name for model in source.models],
        rows=[*filter(None, first), *others[:-1], *tried.values(), *others[-1:]],
        start=billed or as_sent,
        defaults=under(DEFAULTS),
        best=best,
        yours=yours,
        recommended=recommended if is_worth_it or not billed else yours,
        saving=1 - recommended.share / today if is_worth_it else None,
        against=reduce(_better, held),
        billed=billed,
        replayed=replayed,
        imported=source.imported,
        notes=source.notes,
    )


def _search(trials: Trials, under: Callable[[Choice], Row]) -> Row:
    source, names, best = trials.source, trials.lifetimes, under(DEFAULTS)
    for name in names:
        best = _better(best, under(DEFAULTS | {"prompt_cache_ttl": name}))
    if source.has_text:  # first, so that `true`, which does more, has to earn it
        best = _better(best, under({**(best.settings or {}), "stabilize": "split"}))
        best = _better(best, under(DEFAULTS | {"stabilize": "split"}))
    switches = {"stabilize": source.has_text, "retime_markers": source.marked}
    switches["replace_markers"] = source.marked
    for switch in [*filter(switches.get, switches), "keep_alive"]:
        # A switch changes which lifetime is best, so others get another chance beside it.
        chosen = {**(best.settings or {}), switch: True}
        if switch == "replace_markers":  # it does all that the narrower one does
            chosen["retime_markers"] = False
        for name in ["auto", *(names if switch.endswith("_markers") else ())]:
            best = _better(best, under(chosen | {"prompt_cache_ttl": name}))
        best = _better(best, under(chosen))
    return best


def _replayed(trials: Trials) -> Cost:
    outcomes = []
    for model in trials.source.models:
        cache = Cache(as_billed)
        for call in model.billed:
            cache.send(call)
        outcomes.append(cache.outcome)
    return trials.total(outcomes)


def _others(trials: Trials, plain: list[Outcome]) -> list[Row]:
    """The peers and, last, perfect foresight. Peers change nothing where no marker is needed."""
    tick = trials.stage("Other policies", trials.count)
    peers: dict[str, list[Outcome]] = {}
    least = []
    for index, model in enumerate(trials.source.models):
        names = PEERS if model.rules.control is Control.MARKERS else ()
        caches, foresight = {name: Cache(PEERS[name]) for name in names}, Foresight(model.rules)
        for call in model.calls(tick):
            foresight.send(call)
            for cache in caches.values():
                cache.send(call)
        for name, cache in caches.items():
            peers.setdefault(name, [*plain])[index] = cache.outcome
        # An automatic cache also finds the start of a block, which foresight cannot see.
        least.append(min(foresight.outcome, plain[index], key=lambda outcome: outcome.share))
    rows = (_row(name, "peer", trials.total(outcomes)) for name, outcomes in peers.items())
    bound = _row("Perfect foresight", "bound", trials.total(least))
    return [*rows, replace(bound, hit_rate=None, pings=None)]


def _row(name: str, kind: Kind, cost: Cost, choice: Choice | None = None) -> Row:
    return Row(name, kind, cost.share, cost.input_usd, cost.hit_rate, cost.pings, choice)


def _better(held: Row, other: Row) -> Row:
    return other if other.share < held.share * (1 - WORTH_A_CHANGE) else held
