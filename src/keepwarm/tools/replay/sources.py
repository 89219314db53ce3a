"""The traffic to replay, from request logs, timing traces or the ledger, kept apart by model."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Flag
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.location import Database
from keepwarm.ledger.schema import calls as stored
from keepwarm.providers.catalog import Catalog
from keepwarm.providers.rules import Rules
from keepwarm.runtime.ladder import Step
from keepwarm.settings import Settings
from keepwarm.simulator.requests import has_markers, home_url, rules_at, usual_dialect
from keepwarm.tools.replay.layouts import Call, calls_of
from keepwarm.tools.replay.logs import LoggedRequest, RequestLog
from keepwarm.tools.replay.play import Outcome, Tick, changed, out_of_shadow, play
from keepwarm.tools.replay.policies import (
    as_billed,
    as_written,
    planned,
    played,
    with_found_entries,
)
from keepwarm.tools.replay.rows import Row, billed_in, read_latest, read_trace
from keepwarm.tools.replay.traffic import Traffic
from keepwarm.tools.request_files import entry_from, read_objects

PLAYED_CALLS = 1000  # of a ledger, so that one of any size is answered in seconds

_NO_CALLS = "There are no calls to replay. Give a file, or make calls with keepwarm."
_TRACE_NOTES = (
    "Only times and token counts are known. Savings are too high if several programs use one "
    "model, as they are taken to share their openings.",
    "Sessions that count time from 0 are played one a day.",
)

Stage = Callable[[str, int], Tick]  # a name and a number of requests; call the result after each


class Model(Struct):
    """One model's traffic, in time order. It has either `requests` or `billed`."""

    name: str
    url: str
    requests: Sequence[LoggedRequest] = ()
    billed: Sequence[Call] = ()  # pings included
    price: Decimal | None = None  # of a plain input token

    @property
    def rules(self) -> Rules:
        return rules_at(self.url, self.name)

    @property
    def count(self) -> int:
        return len(self.requests) + sum(not call.upkeep for call in self.billed)

    def calls(self, tick: Tick) -> Iterator[Call]:
        """The program's own."""
        for request in self.requests:
            yield request.laid_out()
            tick()
        for call in self.billed:
            if not call.upkeep:
                yield call
                tick()

    def play(self, settings: Settings | None, tick: Tick) -> Outcome:
        """With no settings, keepwarm is left out. Only text needs the engine and the simulator."""
        if self.requests:
            return play(Traffic([each.request for each in self.requests]), settings, tick)
        if settings is not None:
            endpoint = Catalog(settings).endpoint(self.url, usual_dialect(self.name))
            cap = float(settings.keep_alive_daily_usd) / float(self.price) if self.price else 0
            if endpoint.edits:
                return planned(self.calls(tick), settings, endpoint.ttl, cap)
        return played(self.calls(tick), as_written)


class Cost(Struct, frozen=True):
    """Of the input, pings included."""

    share: float  # of the cost with no caching
    input_usd: Decimal | None  # None if no model has a price
    hit_rate: float
    pings: int


class Source(Struct):
    models: list[Model]
    notes: list[str]
    marked: bool = False  # its caller sets markers
    imported: bool = False  # no call of it went through keepwarm
    was_on: bool = False  # keepwarm edited its calls, and shadowed none
    billed: Cost | None = None  # what the ledger's priced calls really cost
    stands_for: int | None = None  # so many calls, if it is a sample whose dollars are scaled up

    @property
    def has_text(self) -> bool:
        return bool(self.models[0].requests)

    def can_try(self, step: Step) -> bool:
        """Whether playing it with that step could come out differently."""
        if step.needs_overlap or (step.needs_text and not self.has_text):
            return False
        return any(step.can_help(model.rules, self.marked) for model in self.models)


class Trials:
    """What a source costs under any settings. Each set of them is played only once."""

    def __init__(self, source: Source, stage: Stage = lambda name, count: lambda: None) -> None:
        self.source, self.stage = source, stage
        self.count = sum(model.count for model in source.models)
        self._played: dict[str, list[Outcome]] = {}

    def cost(self, name: str, settings: Settings | None) -> Cost:
        """With no settings, keepwarm is left out. `name` labels the progress bar."""
        return self.total(self.outcomes(name, settings))

    def fully_on(self, settings: Settings) -> Cost:
        return self.cost("Trying settings", changed(out_of_shadow(settings), prompt_cache="auto"))

    def as_billed(self) -> Cost:
        """With the markers and pings that really went."""
        return self.total([played(model.billed, as_billed) for model in self.source.models])

    def outcomes(self, name: str, settings: Settings | None) -> list[Outcome]:
        if (key := repr(settings)) not in self._played:
            tick = self.stage(name, self.count)
            self._played[key] = [model.play(settings, tick) for model in self.source.models]
        return self._played[key]

    def total(self, outcomes: Sequence[Outcome]) -> Cost:
        """Of one outcome for each model, weighed by its price."""
        whole, cost, uncached = Outcome(), 0.0, 0.0
        for model, outcome in zip(self.source.models, outcomes, strict=True):
            whole.add(outcome.tokens, outcome.read, outcome.units)
            whole.pings += outcome.pings
            price = 1.0 if model.price is None else float(model.price)
            cost += outcome.units * price
            uncached += (outcome.tokens - outcome.deferred) * price
        usd = None if self.source.models[0].price is None else Decimal(f"{cost:.6f}")
        return Cost(cost / uncached if uncached else whole.share, usd, whole.hit_rate, whole.pings)


def from_files(paths: Sequence[Path], model: str | None, settings: Settings, tick: Tick) -> Source:
    log, traces = RequestLog(model, settings), list[list[Row]]()
    for path in paths:
        for line, row in read_objects(path):
            if "requests" in row:
                traces.append(read_trace(path, line, row, model, day=len(traces)))
            else:
                log.add(path, entry_from(path, line, row))
            tick()
    if not traces:
        return from_requests(log.in_order(), settings, log.notes())
    if log.seen:
        raise KeepwarmError("Replay timing traces and request logs separately.")
    rows = sorted((row for trace in traces for row in trace), key=lambda row: row.at)
    return _priced(_models(rows, None, settings), settings, [*_TRACE_NOTES])


def from_requests(requests: list[LoggedRequest], settings: Settings, notes: list[str]) -> Source:
    by_model = defaultdict(list)
    for each in requests:
        by_model[each.model].append(each)
    models = [Model(name, own[0].request.url, own) for name, own in by_model.items()]
    source = _priced(models, settings, notes)
    source.marked = any(has_markers(each.request.body) for each in requests)
    return source


def from_ledger(
    location: Database, since: float | None, model: str | None, settings: Settings
) -> Source:
    recent = stored.c.at >= (since or 0)
    rows, is_sample = read_latest(location, PLAYED_CALLS, recent)
    source = from_rows(rows, model, settings)
    if not is_sample:
        return source
    count = sum(each.count for each in source.models)
    sample = f"Only the latest conversations were played, with {count:,} calls."
    if source.billed and source.billed.input_usd:
        source.stands_for, paid = billed_in(location, recent)
        for each in source.models:
            each.price = each.price and each.price * paid / source.billed.input_usd
        source.billed = replace(source.billed, input_usd=paid)
        sample += " Dollars are scaled to the whole bill, and other figures are of those calls."
    source.notes.insert(0, sample)
    return source


def from_rows(rows: list[Row], model: str | None, settings: Settings) -> Source:
    notes = []
    if batched := sum(Flag.BATCH in row.flags for row in rows):
        rows = [row for row in rows if Flag.BATCH not in row.flags]
        notes.append(f"{batched:,} results of batches are left out: when each ran is not known.")
    unpriced = [row for row in rows if row.paid is None and row.kind == "call"]
    if is_billed := not model and any(row.uncached for row in rows):
        rows = [row for row in rows if row.paid is not None]
        notes += [_left_out(Counter(row.model for row in unpriced))] if unpriced else []
    source = _priced(_models(rows, model, settings), settings, notes)
    calls = [row for row in rows if row.kind == "call"]
    if is_billed:
        paid = sum((row.paid for row in rows if row.paid), Decimal(0))
        source.billed = Cost(
            share=float(paid / sum(row.uncached for row in rows)),
            input_usd=paid,
            hit_rate=sum(row.read for row in calls) / sum(row.tokens for row in calls),
            pings=len(rows) - len(calls),
        )
    own = [call for each in source.models for call in each.billed if not call.upkeep]
    source.marked = any(call.layout.theirs.markers for call in own)
    source.imported = all(Flag.IMPORTED in row.flags for row in calls)
    edited = any(row.edited or (row.markers and row.markers.sent) for row in calls)
    source.was_on = edited and not any(Flag.SHADOW in row.flags for row in calls)
    source.notes += _ledger_notes(calls, found=sum(bool(call.found) for call in own))
    return source


def _models(rows: list[Row], played_on: str | None, settings: Settings) -> list[Model]:
    catalog, by_model = Catalog(settings), defaultdict(list)
    for row in rows:
        by_model[catalog.resolve(row.model)[0]].append(row)
    models = []
    for name, own in by_model.items():
        if tokens := sum(row.tokens for row in own if row.kind == "call"):
            model = Model(name, home_url(usual_dialect(name), name))
            model.billed = [*with_found_entries(calls_of(own, model.rules))]
            if all(row.paid is not None for row in own):
                # The average takes in their tiers, their dates and the user's own prices.
                model.price = sum((row.uncached for row in own), Decimal(0)) / tokens
            models.append(model)
    if not models:
        raise KeepwarmError(_NO_CALLS)
    if played_on is None:
        return models
    name = catalog.resolve(played_on)[0]
    target = Model(name, home_url(usual_dialect(name), name))
    rules, calls = target.rules, (call for model in models for call in model.billed)
    target.billed = sorted((call.on(rules) for call in calls), key=lambda call: call.at)
    return [target]


def _priced(models: list[Model], settings: Settings, notes: list[str]) -> Source:
    """A model that was not billed has today's price. Those with none are left out, unless all."""
    book, catalog = PriceBook(settings), Catalog(settings)
    for each in models:
        if each.price is None:
            profile = catalog.endpoint(each.url, usual_dialect(each.name)).profile
            each.price = book.input_price(profile=profile, model=each.name, at=time.time())
    priced = [each for each in models if each.price is not None]
    unpriced = {each.name: each.count for each in models if each.price is None}
    if not priced:
        notes.append(f"No price is known for {', '.join(unpriced)}, so all tokens weigh alike.")
    elif unpriced:
        notes.append(_left_out(unpriced))
    return Source(priced or models, notes)


def _left_out(unpriced: Mapping[str, int]) -> str:
    named = ", ".join(f"{count:,} on {model or 'no model'}" for model, count in unpriced.items())
    return f"Calls with no price are left out: {named}."


def _ledger_notes(calls: list[Row], found: int) -> Iterator[str]:
    if imported := sum(Flag.IMPORTED in call.flags for call in calls):
        yield (
            f"{imported:,} of the calls are imported: their agent made them without keepwarm. "
            "Its markers are worked out from what it read and wrote."
        )
    if unknown := sum(call.markers is None for call in calls) - imported:
        yield (
            f"{unknown:,} of the calls have no record of your own markers (older rows, or prompts "
            "that keepwarm could not see whole). All that they read and wrote counts as your "
            "markers' doing. What they shared is a guess, too high if several programs use a model."
        )
    if found:
        yield (
            f"{found:,} of the calls read an entry that no call here is known to have left. "
            "Every policy finds those entries too."
        )
