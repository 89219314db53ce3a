"""The planner's input, `Question`, its output, `Decision`, and the lessons that follow from one.

A decision has an `Option` for each `World`: how the request would go there, and what it would cost.
"""

from collections.abc import Mapping
from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.cache.bill import Bill, Entry, bill, cost_of
from keepwarm.cache.layout import Layout, Marking
from keepwarm.cache.tree import Lesson, World, live
from keepwarm.formats.reply import Usage
from keepwarm.lazy import lazy
from keepwarm.planning.pings import Series, ping_interval
from keepwarm.planning.places import REMEMBERED, Caller, Visit
from keepwarm.planning.search import Limits, Pings

WILDEST_COUNT = 4  # a count of text that is this many times off its estimate is not believed


class StandDown(Enum):
    """Why a request goes as it came, though keepwarm would like to change it."""

    UNREAD = "the provider has not read back what it billed for writing"
    LOSSES = "its changes have cost more than they saved"
    RISK = "too many of its changes have yet to prove themselves on a bill"


class Question(Struct, frozen=True, kw_only=True):
    at: float
    caller: Caller
    conversation: str
    own: Layout  # the caller's request
    layout: Layout  # the same, with the edits to its prompt
    limits: Limits
    is_on: bool = True  # it really goes as planned
    projects: bool = False  # not all calls do, so the cost with keepwarm fully on is projected
    given: Marking | None = None  # settled already, so that only the balance has a say
    is_bet: bool = False  # the user's own, which the balance neither judges nor books
    debt: float = 0  # what it will cost the conversation to go back from `layout` to `own`
    # Where the provider holds the start of the prompt: its prefixes. The layouts have the rest.
    unseen: tuple[int, ...] | None = None


class Option(Struct, dict=True):
    """One way to send a request, in one world."""

    layout: Layout
    marking: Marking
    written: dict[int, Entry]  # the entries along it, by block
    held: dict[int, Entry]  # those of them that are live
    bill: Bill
    cost: float
    pings: Pings | None

    @classmethod
    def of(
        cls,
        layout: Layout,
        marking: Marking,
        written: dict[int, Entry],
        at: float,
        pings: Pings | None = None,
    ) -> "Option":
        billed = bill(layout, held := live(written, at), marking)
        pings = pings if pings and pings.index in billed.kept else None
        return cls(layout, marking, written, held, billed, billed.cost(layout), pings)

    @lazy
    def cold_cost(self) -> float:
        """The cost if the cache turns out to have lost everything."""
        if self.bill.read < 0:
            return self.cost
        return bill(self.layout, {}, self.marking).cost(self.layout)

    def usage(self, counted: Layout, output: int) -> Usage:
        """The usage that the model expects, with the lengths in `counted`."""
        return bill(counted, self.held, self.marking).usage(counted, output)

    def is_worth_a_wait(self, index: int) -> bool:
        """Whether an entry at this block adds enough to what is read to hold a call for it."""
        layout, read = self.layout, self.bill.read
        least = layout.tokens(read) + layout.rules.minimum * (read >= 0)
        return index > read and layout.tokens(index) >= least

    def entries(self, at: float) -> list[tuple[int, Entry]]:
        """What it leaves in the cache, by prefix."""
        ids, kept = self.layout.ids, self.bill.kept
        shared = {seconds: Entry(at, seconds, self.bill.is_free) for seconds in {*kept.values()}}
        return [(ids[index], shared[kept[index]]) for index in kept]


class Decision(Struct, eq=False, weakref=True):
    question: Question
    visits: list[Visit]
    options: dict[World, Option]
    wanted: Option  # the leader's request, which goes unless keepwarm stands down
    stood_down: StandDown | None = None
    risk: float = 0  # the most that the real request can lose against the caller's own
    shared: int = -1  # the block that ends the real request's longest prefix sent before
    shared_at: float | None = None
    extends: bool = False  # an earlier request ended there
    is_alone: bool = False  # its application has one conversation at a time

    @property
    def real(self) -> Option:
        return self.options[World.REAL]

    def debt(self, option: Option) -> tuple[int, float]:
        """For how many seconds `Question.debt` is owed, and how much.

        That is while the caller's own request would have left something to read.
        """
        own = self.options[World.OWN]
        if (
            option.layout is own.layout
            or max(own.bill.kept, default=-1) < own.layout.messages.start
        ):
            return 0, 0
        return max(own.bill.kept.values()), self.question.debt

    def series(self, option: Option) -> Series | None:
        if (pings := option.pings) is None:
            return None
        question, seconds = self.question, option.bill.kept[pings.index]
        return Series(
            caller=question.caller,
            conversation=question.conversation,
            prefixes=[option.layout.ids[at] for at in option.bill.kept if at <= pings.index],
            seconds=seconds,
            began=question.at,
            due=question.at + ping_interval(seconds),
            left=pings.count,
            cost=pings.cost,
            is_alone=self.is_alone and self.extends,
        )


def is_alike(one: Option, other: Option) -> bool:
    """Whether the two should be billed the same, whatever the cache has kept or lost."""
    return one is other or (
        abs(one.cost - other.cost) < 1 and abs(one.cold_cost - other.cold_cost) < 1
    )


def risk_of(ours: Option, own: Option) -> float:
    """At worst, ours finds nothing where the caller's own request would have found all."""
    return 0 if is_alike(ours, own) else max(0, ours.cold_cost - own.cost)


def forgone(ours: Option, own: Option) -> list[tuple[int, float]]:
    """What the caller's request would add to the cache and ours does not keep, or not as long.

    Each is given as the seconds that it would last, and what it would cost to miss it.
    """
    layout, rules, losses = own.layout, own.layout.rules, []
    covered = layout.tokens(own.bill.read)
    # The two may differ in length, so what ours leaves out is measured from its end.
    longer = ours.layout.tokens(ours.layout.last) - layout.tokens(layout.last)
    for index, seconds in own.bill.kept.items():
        if index > own.bill.read:
            lasting = (at for at, lasts in reversed(ours.bill.kept.items()) if lasts >= seconds)
            kept = ours.layout.tokens(next(lasting, -1)) - longer
            if (lost := layout.tokens(index) - max(covered, kept)) > 0:
                losses.append((seconds, lost * (rules.lifetimes[0].write - rules.read)))
            covered = layout.tokens(index)
    return losses


def recounted(real: Option, usage: Usage) -> Layout:
    """The real request with the lengths that its bill shows. Others are measured `beside` it."""
    layout, billed = real.layout, real.bill
    whole = layout.beside(layout, usage.total_input)
    if billed.is_free or not layout.blocks:
        return whole
    counts = layout.counts | {layout.last: whole.tokens(layout.last)}
    if usage.cache_read and real.held:
        read = min(real.held, key=lambda at: abs(whole.tokens(at) - usage.cache_read))
        counts.setdefault(read, usage.cache_read)
    if usage.cache_write and billed.kept:
        counts[max(billed.kept)] = usage.cache_read + usage.cache_write
    return layout.counted(counts, layout.scale, usage.total_input - counts[layout.last])


def believed(counted: Layout, known: Mapping[int, int] = {}) -> list[tuple[int, int]]:
    """The layout's new token counts by prefix, less any that a gateway seems to have garbled."""

    def is_likely(index: int, tokens: int) -> bool:
        estimate = counted.estimate(index)
        is_near = estimate / WILDEST_COUNT <= tokens <= estimate * WILDEST_COUNT
        return is_near or (counted.opaque(index) > 0 and tokens < 2**32)

    ids, counts = counted.ids, counted.counts.items()
    return [(ids[at], n) for at, n in counts if known.get(ids[at]) != n and is_likely(at, n)]


# What the planner learns from: that the provider accepted a request, and then what it billed


class Accepted(Lesson, frozen=True):
    """The provider took a request, so its entries can be read."""

    caller: Caller
    entries: dict[World, list[tuple[int, Entry]]]
    conversation: str = ""  # none where the request is no turn of one, as a ping is not
    visits: list[Visit] = []
    tokens: int = 0
    costs: dict[World, float] = {}  # of the leader's rivals, unless it may be too short to cache
    forgone: dict[World, list[tuple[int, float]]] = {}  # see `decisions.forgone`
    pings: dict[World, Series] = {}
    shadowed: list[int] = []  # prefixes that really went, where `visits` are of an edited prompt
    debts: dict[World, tuple[int, float]] = {}  # see `Decision.debt`

    @property
    def names(self) -> set[int | str]:
        """A series of pings that has any of these names is cancelled by this request."""
        return {self.conversation, self.caller.application, *(each.prefix for each in self.visits)}


class Billed(Lesson, frozen=True):
    caller: Caller
    tokens: int = 0  # of a call; none for a ping
    costs: dict[World, tuple[float, float]] = {}  # of the caller's own request, and of ours
    counts: list[tuple[int, int]] = []  # tokens, by prefix
    scale: float = 0
    read: float | None = None  # the share of an expected read that came
    lasts: int = 0  # seconds for which this automatic cache now seems to keep an entry
    shortened: list[tuple[int, Entry]] = []  # entries billed for less time than was asked


class PerModel(Lesson, frozen=True):
    """Release 0.1.0 named an application by its model. Only a request can tell today's name."""

    opening: int


def accepted(decision: Decision, reliability: float, cap: float) -> Accepted:
    """`cap` is what a day's pings may cost."""
    question, options = decision.question, decision.options
    at, caller, own = question.at, question.caller, options[World.OWN]
    if question.unseen is not None:
        return Accepted(at, caller, {}, question.conversation, decision.visits)
    costs: dict[World, float] = {}
    losses: dict[World, list[tuple[int, float]]] = {}
    pings: dict[World, Series] = {}
    debts: dict[World, tuple[int, float]] = {}
    for world, option in options.items():
        if world in (World.REAL, World.PROJECTED):
            if not question.is_bet and (lost := forgone(option, own)):
                losses[world] = lost
            if question.debt and not question.is_bet:
                debts[world] = decision.debt(option)
        elif World.LEARNED in options and own.layout.total >= own.layout.rules.minimum:
            doubt = 1 - reliability
            costs[world] = option.cost + (doubt and doubt * (option.cold_cost - option.cost))
        if world is not World.REAL and (series := decision.series(option)):
            pings[world] = replace(series, share_of_cap=series.cost / max(cap, 1))
    entries = {world: option.entries(at) for world, option in options.items()}
    conversation, tokens = question.conversation, own.layout.total
    visits, shadowed = decision.visits, _shadowed(decision)
    return Accepted(
        at, caller, entries, conversation, visits, tokens, costs, losses, pings, shadowed, debts
    )


def _shadowed(decision: Decision) -> list[int]:
    """Misses are judged by what really went, so shadow remembers as much of that as `off` does."""
    question, layout = decision.question, decision.question.own
    if question.is_on or layout.prompt == question.layout.prompt:
        return []
    new = range(decision.shared + 1, layout.last + 1)
    ends = (decision.shared, layout.tools.stop - 1, layout.messages.start - 1)
    return [layout.ids[at] for at in {*ends, *new[:REMEMBERED], *new[-REMEMBERED:]} - {-1}]


def booked(decision: Decision, own: Usage, ours: dict[World, Usage]) -> Billed:
    """For the balances alone. The real bill is among `ours`, and the other usages are modelled."""
    question, options = decision.question, decision.options

    def cost(world: World, usage: Usage) -> float:
        # One bill stands for two requests that are alike, and so has one price.
        option = decision.real if usage is ours[World.REAL] else options.get(world, decision.real)
        return cost_of(usage, option.layout.rules, option.bill.is_free)

    costs = {world: (cost(World.OWN, own), cost(world, usage)) for world, usage in ours.items()}
    return Billed(question.at, question.caller, own.total_input, {} if question.is_bet else costs)


def checked(
    lesson: Billed, decision: Decision, usage: Usage, expected: int, counted: list[Layout]
) -> Billed:
    """Add where the bill departs from the model.

    `expected` is the model's cache read. `counted` begins with the real layout.
    """
    layout, at, real = counted[0], lesson.at, decision.real
    known = {layout.ids[i]: n for i, n in real.layout.counts.items() if i != layout.last}
    counts = [count for each in counted for count in believed(each, known)]
    # A short prompt is mostly overhead, and says little of a rate.
    is_plain = not layout.opaque(layout.last) and 4 * layout.total > layout.rules.minimum
    is_plain &= any(prefix == layout.prompt for prefix, _ in counts)
    scale = layout.tokens(layout.last) / max(layout.estimate(layout.last), 1) if is_plain else 0
    read, lasts = min(1, usage.cache_read / expected) if expected else None, 0
    entry = real.written.get(decision.shared)
    # Only of these two kinds of prefix is each use followed, so only their age is known.
    is_followed = decision.extends or decision.shared not in layout.messages
    if real.bill.is_free and entry and entry.is_free and is_followed:
        age, tokens = at - entry.used_at, layout.tokens(decision.shared)
        if expected < tokens / 2 < usage.cache_read and age > entry.seconds:
            lasts = round(2 * age)
        elif usage.cache_read < tokens / 2 < expected and 2 * age > entry.seconds:
            lasts = round(age / 2)
    return replace(lesson, counts=counts, scale=scale, read=read, lasts=lasts)
