"""The cost of one source under keepwarm's settings, and under other policies."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.providers.rules import Control
from keepwarm.runtime.ladder import STEPS, rungs
from keepwarm.settings import Settings
from keepwarm.tools.recommending import Recommendation
from keepwarm.tools.replay.play import Outcome, changed, out_of_shadow
from keepwarm.tools.replay.policies import PEERS, Cache, Foresight
from keepwarm.tools.replay.sources import Cost, Trials

_COMPARED = ("prompt_cache", "retime_markers", *(step.setting for step in STEPS))
DEFAULTS = {name: getattr(Settings(), name) for name in _COMPARED}

Kind = Literal["baseline", "peer", "keepwarm", "bound"]


class Row(Struct, frozen=True):
    policy: str
    kind: Kind
    share: float  # of the uncached input cost
    input_usd: Decimal | None  # None if no model has a price
    hit_rate: float | None
    pings: int | None
    settings: Mapping[str, object] | None = None


class Comparison(Struct, frozen=True, kw_only=True):
    recommendation: Recommendation
    simulated: bool = True
    requests: int  # that the dollars are for
    played: int  # fewer, if a sample stood for them
    models: list[str]
    rows: list[Row]
    start: Row  # the bill, or else the requests as they are
    defaults: Row
    yours: Row
    billed: Row | None  # what the ledger's calls really cost
    replayed: Row | None  # the same calls, simulated with the markers and pings that really went
    imported: bool  # so `yours` is what your settings would do, and not what happened
    notes: list[str]


def compare(
    trials: Trials, settings: Settings, advice: Recommendation, *, every_row: bool = True
) -> Comparison:
    """Without `every_row`, only the defaults, your settings and the advised ones are played."""
    source, settings, tried = trials.source, out_of_shadow(settings), dict[str, Row]()

    def under(chosen: Settings) -> Row:
        choice = {name: getattr(chosen, name) for name in DEFAULTS}
        differing = {key: value for key, value in choice.items() if value != DEFAULTS[key]}
        words = [key if value is True else str(value) for key, value in differing.items()]
        name = f"keepwarm: {', '.join(words) or 'defaults'}"
        return tried.setdefault(name, _row(name, "keepwarm", trials.cost(name, chosen), choice))

    plain = trials.outcomes("Without keepwarm", None)
    uncached = trials.total([Outcome(each.tokens, 0, each.tokens) for each in plain])
    own = "As sent" if source.has_text or source.marked else "The provider's own caching"
    as_sent = _row(own, "baseline", trials.total(plain))
    billed = replayed = None
    if source.billed:
        billed = _row("As billed", "baseline", source.billed)
        replayed = _row("As billed, replayed", "baseline", trials.as_billed())
    on = changed(settings, prompt_cache="auto")
    defaults, yours = under(changed(settings, **DEFAULTS)), under(settings)
    advised = (step for step in STEPS if advice.settings.get(step.setting) == step.value)
    under(changed(on, **{step.setting: step.value for step in advised if source.can_try(step)}))
    rows = [billed or as_sent, *tried.values()]
    if every_row:
        for chosen in _variants(trials, on):
            under(chosen)
        *peers, bound = _others(trials, plain)
        first = _row("No caching", "baseline", uncached), billed, replayed, as_sent
        rows = [*filter(None, first), *peers, *tried.values(), bound]
    return Comparison(
        recommendation=advice,
        requests=source.stands_for or trials.count,
        played=trials.count,
        models=[model.name for model in source.models],
        rows=rows,
        start=billed or as_sent,
        defaults=defaults,
        yours=yours,
        billed=billed,
        replayed=replayed,
        imported=source.imported,
        notes=source.notes,
    )


def _variants(trials: Trials, on: Settings) -> Iterator[Settings]:
    """Each lifetime of the models that have several, and each rung that can differ."""
    offers = (model.rules.lifetimes for model in trials.source.models)
    for name in dict.fromkeys(each.name for offer in offers if offer[1:] for each in offer):
        yield changed(on, **DEFAULTS | {"prompt_cache_ttl": name})
    yield from (rung for _, rung in rungs(on, trials.source.can_try))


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


def _row(name: str, kind: Kind, cost: Cost, choice: Mapping[str, object] | None = None) -> Row:
    return Row(name, kind, cost.share, cost.input_usd, cost.hit_rate, cost.pings, choice)
