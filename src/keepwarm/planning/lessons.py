"""What the planner learns from: that the provider accepted a request, and then what it billed."""

from msgspec.structs import replace

from keepwarm.cache.bill import Entry, cost_of
from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import Lesson, World
from keepwarm.formats.reply import Usage
from keepwarm.planning.decisions import Decision, believed, forgone
from keepwarm.planning.pings import Series
from keepwarm.planning.places import Sender, Visit


class Accepted(Lesson, frozen=True):
    """The provider took a request, so its entries can be read."""

    sender: Sender
    entries: dict[World, list[tuple[int, Entry]]]
    conversation: str = ""  # none where the request is no turn of one, as a ping is not
    visits: list[Visit] = []
    tokens: int = 0
    costs: dict[World, float] = {}  # of the leader's rivals
    forgone: dict[World, list[tuple[int, float]]] = {}  # see `decisions.forgone`
    pings: dict[World, Series] = {}

    @property
    def names(self) -> set[int | str]:
        """Of the series of pings that it ends."""
        return {self.conversation, self.sender.application, *(each.prefix for each in self.visits)}


class Billed(Lesson, frozen=True):
    sender: Sender
    tokens: int = 0  # of a call; none for a ping
    costs: dict[World, tuple[float, float]] = {}  # of the caller's own request, and of ours
    counts: list[tuple[int, int]] = []  # tokens, by prefix
    scale: float = 0
    read: float | None = None  # the share of an expected read that came
    lasts: int = 0  # seconds for which this automatic cache now seems to keep an entry
    shortened: list[tuple[int, Entry]] = []  # entries billed for less time than was asked


def accepted(decision: Decision, reliability: float, cap: float) -> Accepted:
    """`cap` is what a day's pings may cost."""
    question, options = decision.question, decision.options
    at, sender, own = question.at, question.sender, options[World.OWN]
    if question.unseen is not None:
        return Accepted(at, sender, {}, question.conversation, decision.visits)
    costs: dict[World, float] = {}
    losses: dict[World, list[tuple[int, float]]] = {}
    pings: dict[World, Series] = {}
    for world, option in options.items():
        if world in (World.REAL, World.PROJECTED):
            if not question.is_bet and (lost := forgone(option, own)):
                losses[world] = lost
        elif World.LEARNED in options:
            doubt = 1 - reliability
            costs[world] = option.cost + (doubt and doubt * (option.cold_cost - option.cost))
        if world is not World.REAL and (series := decision.series(option)):
            pings[world] = replace(series, share_of_cap=series.cost / max(cap, 1))
    entries = {world: option.entries(at) for world, option in options.items()}
    conversation, tokens = question.conversation, own.layout.total
    return Accepted(
        at, sender, entries, conversation, decision.visits, tokens, costs, losses, pings
    )


def booked(decision: Decision, own: Usage, ours: dict[World, Usage]) -> Billed:
    """For the balances alone. The real bill is among `ours`, and the other usages are modelled."""
    question, options = decision.question, decision.options

    def cost(world: World, usage: Usage) -> float:
        # One bill stands for two requests that are alike, and so has one price.
        option = decision.real if usage is ours[World.REAL] else options.get(world, decision.real)
        return cost_of(usage, option.layout.rules, option.bill.is_free)

    costs = {world: (cost(World.OWN, own), cost(world, usage)) for world, usage in ours.items()}
    return Billed(question.at, question.sender, own.total_input, {} if question.is_bet else costs)


def checked(lesson: Billed, decision: Decision, usage: Usage, counted: list[Layout]) -> Billed:
    """Add where the bill departs from the model. `counted` begins with the real layout."""
    layout, at, real = counted[0], lesson.at, decision.real
    counts = [count for each in counted for count in believed(each)]
    # A short prompt is mostly overhead, and says little of a rate.
    is_plain = not layout.opaque(layout.last) and 4 * layout.total > layout.rules.minimum
    is_plain &= any(prefix == layout.prompt for prefix, _ in counts)
    scale = layout.tokens(layout.last) / max(layout.estimate(layout.last), 1) if is_plain else 0
    expected = real.usage(layout, 0).cache_read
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
