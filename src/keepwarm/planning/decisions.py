"""One request in every world: what it would cost in each, and what its real bill then shows."""

from enum import Enum

from msgspec import Struct

from keepwarm.cache.bill import Bill, Entry, bill
from keepwarm.cache.layout import Layout, Marking
from keepwarm.cache.tree import World, live
from keepwarm.formats.reply import Usage
from keepwarm.planning.pings import Series, ping_interval
from keepwarm.planning.places import Sender, Visit
from keepwarm.planning.search import Limits, Pings

WILDEST_COUNT = 4  # a count of text that is this many times off its estimate is not believed


class StandDown(Enum):
    """Why a request goes as it came, though keepwarm would like to change it."""

    UNREAD = "the provider has not read back what it billed for writing"
    LOSSES = "its changes have cost more than they saved"
    RISK = "too many of its changes have yet to prove themselves on a bill"


class Question(Struct, frozen=True, kw_only=True):
    at: float
    sender: Sender
    conversation: str
    own: Layout  # the caller's request
    layout: Layout  # the same, with the edits to its prompt
    limits: Limits
    is_on: bool = True  # it really goes as planned
    projects: bool = False  # not all calls do, so the cost with keepwarm fully on is projected
    given: Marking | None = None  # settled already, so that only the balance has a say
    is_bet: bool = False  # the user's own, which the balance neither judges nor books
    # Where the provider holds the start of the prompt: its prefixes. The layouts have the rest.
    unseen: tuple[int, ...] | None = None


class Option(Struct, frozen=True):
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

    @property
    def cold_cost(self) -> float:
        """Should the cache have lost everything."""
        if self.bill.read < 0:
            return self.cost
        return bill(self.layout, {}, self.marking).cost(self.layout)

    def usage(self, counted: Layout, output: int) -> Usage:
        """With the lengths that its bill has shown."""
        return bill(counted, self.held, self.marking).usage(counted, output)

    def entries(self, at: float) -> list[tuple[int, Entry]]:
        """What it leaves in the cache, by prefix."""
        ids, kept = self.layout.ids, self.bill.kept
        return [(ids[index], Entry(at, kept[index], self.bill.is_free)) for index in kept]


class Decision(Struct, eq=False, weakref=True):
    question: Question
    visits: list[Visit]
    options: dict[World, Option]
    wanted: Option  # the leader's
    stood_down: StandDown | None = None
    risk: float = 0  # the most that the real request can lose against the caller's own
    shared: int = -1  # the block that ends the real request's longest prefix sent before
    shared_at: float | None = None
    extends: bool = False  # an earlier request ended there
    is_alone: bool = False  # its application has one conversation at a time

    @property
    def real(self) -> Option:
        return self.options[World.REAL]

    def series(self, option: Option) -> Series | None:
        if (pings := option.pings) is None:
            return None
        question, seconds = self.question, option.bill.kept[pings.index]
        return Series(
            sender=question.sender,
            conversation=question.conversation,
            prefixes=[option.layout.ids[at] for at in option.bill.kept if at <= pings.index],
            seconds=seconds,
            began=question.at,
            due=question.at + ping_interval(seconds),
            left=pings.count,
            cost=pings.cost,
            is_alone=self.is_alone,
        )


def is_alike(one: Option, other: Option) -> bool:
    """Whether the two should be billed the same, whatever the cache has kept or lost."""
    return abs(one.cost - other.cost) < 1 and abs(one.cold_cost - other.cold_cost) < 1


def risk_of(ours: Option, own: Option) -> float:
    """At worst, ours finds nothing where the caller's own request would have found all."""
    return 0 if is_alike(ours, own) else max(0, ours.cold_cost - own.cost)


def forgone(ours: Option, own: Option) -> list[tuple[int, float]]:
    """What the caller's request would add to the cache and ours does not keep, or not as long.

    Each is given as the seconds that it would last, and what it would cost to miss it.
    """
    layout, rules, losses = own.layout, own.layout.rules, []
    covered = layout.tokens(own.bill.read)
    for index, seconds in own.bill.kept.items():
        if index > own.bill.read:
            lasting = (at for at, lasts in ours.bill.kept.items() if lasts >= seconds)
            kept = layout.total - ours.layout.total + ours.layout.tokens(max(lasting, default=-1))
            if (lost := layout.tokens(index) - max(covered, kept)) > 0:
                losses.append((seconds, lost * (rules.lifetimes[0].write - rules.read)))
            covered = layout.tokens(index)
    return losses


def recounted(option: Option, usage: Usage, *, is_real: bool) -> Layout:
    """Its layout with the lengths that a bill shows. Only the real request's shows inner ones."""
    layout, billed = option.layout, option.bill
    if not layout.blocks:
        return layout.counted({}, layout.scale, usage.total_input)
    counts = layout.counts | {layout.last: max(0, usage.total_input - layout.apart)}
    if is_real and not billed.is_free:
        whole = layout.counted(counts, layout.scale)
        if usage.cache_read and option.held:
            read = min(option.held, key=lambda at: abs(whole.tokens(at) - usage.cache_read))
            counts.setdefault(read, usage.cache_read)
        if usage.cache_write and billed.kept:
            counts[max(billed.kept)] = usage.cache_read + usage.cache_write
    return layout.counted(counts, layout.scale, usage.total_input - counts[layout.last])


def believed(counted: Layout) -> list[tuple[int, int]]:
    """Its counts by prefix, less any that a gateway has garbled."""

    def is_likely(index: int, tokens: int) -> bool:
        estimate = counted.estimate(index)
        is_near = estimate / WILDEST_COUNT <= tokens <= estimate * WILDEST_COUNT
        return is_near or (counted.opaque(index) > 0 and tokens < 2**32)

    return [(counted.ids[at], n) for at, n in counted.counts.items() if is_likely(at, n)]
