"""What is remembered of each batch, since its results may be read days later by another process."""

from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.bounded import Bounded
from keepwarm.cache.bill import cost_of
from keepwarm.cache.tree import Lesson, World
from keepwarm.formats.reader import Keyed
from keepwarm.formats.reply import Usage
from keepwarm.planning.decisions import Billed
from keepwarm.planning.places import Caller
from keepwarm.providers.rules import Rules

_MOST_EVIDENCE = 10  # in calls: a batch's requests share their luck, however many they are


class Stake(Struct, array_like=True, eq=False, weakref=True):
    """What a batch's markers may lose. That counts as lost until its results show otherwise."""

    cache: int  # names the account's batches for one model, or for one set of them
    offered: list[int]  # the lifetimes that were weighed, in seconds
    is_bet: bool  # the user's own, which the balance neither judges nor books
    seconds: int = 0  # the one that was chosen
    risk: float = 0
    requests: int = 1
    readable: float = 0  # the share of the marked tokens that a perfect cache would read

    @property
    def payer(self) -> Caller:
        """Batches have their own balance, or one that awaits results would stop single calls."""
        return self.at(1)

    def at(self, seconds: int) -> Caller:
        """Each lifetime has its own hit rate."""
        return Caller(self.cache, 0, seconds)

    def placed(self, now: float) -> list[Billed]:
        """Each batch also fades the old hit rates, so that a lifetime is tried again in time."""
        faded = [Billed(now, self.at(seconds)) for seconds in self.offered]
        return [*faded, self._booked(now, 0, self.risk, 0)]

    def settled(self, now: float, tally: "Tally", *, ours_alone: bool) -> list[Billed]:
        """Beside the caller's markers, a bill cannot show what keepwarm's have saved."""
        tokens = tally.tokens // tally.results
        if not ours_alone:
            return [self._booked(now, tally.paid, tally.paid, tokens)]
        refund = self.risk * tally.results / self.requests
        share = min(1, tally.read / max(1, tally.cached * self.readable))
        hits = [Billed(now, self.at(self.seconds), read=share)] * min(tally.marked, _MOST_EVIDENCE)
        return [self._booked(now, tally.tokens, tally.paid - refund, tokens), *hits]

    def _booked(self, now: float, own: float, paid: float, tokens: int) -> Billed:
        return Billed(now, self.payer, tokens, {} if self.is_bet else {World.REAL: (own, paid)})


class Tally(Struct):
    """The input of the results that one download has counted."""

    results: int = 0
    marked: int = 0  # those of them that were read or written
    tokens: int = 0
    cached: int = 0  # the tokens that were read or written
    read: int = 0
    paid: float = 0

    def add(self, usage: Usage, rules: Rules) -> None:
        cached = usage.cache_read + usage.cache_write
        self.results, self.marked = self.results + 1, self.marked + bool(cached)
        self.tokens, self.cached = self.tokens + usage.total_input, self.cached + cached
        self.read, self.paid = self.read + usage.cache_read, self.paid + cost_of(usage, rules)


class BatchStart(Struct, frozen=True, array_like=True):
    """What the call that created a batch knew, for the rows of its results."""

    at: float
    account: int
    session: str | None
    tenant: str | None
    label: str | None
    is_on: bool  # keepwarm was: it was neither off nor in shadow
    ours_alone: bool  # it had markers of keepwarm's, and none of the caller's
    stake: Stake | None = None
    site: str | None = None
    framework: str | None = None


class BatchNamed(Lesson, frozen=True):
    name: int  # for the batch, or for its output file
    start: BatchStart


class Pruned(Lesson, frozen=True):
    """The user has deleted some calls, so their batches are to keep no names."""

    tenant: int | None = None  # a keyed hash; None for all
    before: float | None = None


class BatchStarts:
    def __init__(self, keyed: Keyed) -> None:
        self._keyed = keyed
        self.by_name: Bounded[int, BatchStart] = Bounded(10_000)
        self.in_flight: WeakSet[Stake] = WeakSet()  # of those that this worker is creating

    def forget_names(self, pruned: Pruned) -> bool:
        """Whether there were any. Those batches' results are still counted, with no hints."""
        named = {
            name: replace(start, session=None, tenant=None, label=None)
            for name, start in self.by_name.items()
            if (start.session or start.tenant or start.label)
            and (pruned.before is None or start.at < pruned.before)
            and pruned.tenant in (None, self._keyed(ascii(start.tenant)))
        }
        self.by_name.update(named)
        return bool(named)
