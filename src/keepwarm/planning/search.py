"""Chooses markers, lifetimes and pings together, by their expected cost.

A marking costs its bill now, less what later requests are expected to save by the entries that it
leaves. A few markings are priced, and the cheapest wins.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import ceil
from operator import sub

from msgspec import Struct

from keepwarm.cache.bill import Bill, Entry, bill, reaches, read_price
from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.planning.estimator import AGES, Odds
from keepwarm.planning.pings import ping_interval
from keepwarm.providers.rules import Control, Lifetime

MOST_LIKELY = 0.98  # no prefix is counted on for more than about fifty returns
SAME_ODDS = 0.01  # a place whose odds are this near the next one's is no place to stop writing
PING_OVERHEAD = 20  # tokens that a ping costs besides its read: its output, and a stub of input


class Limits(Struct, frozen=True, kw_only=True):
    """What the caller and the settings leave open."""

    lifetimes: tuple[Lifetime, ...]  # those that may be asked for, the shortest first
    explicit: bool | None = None  # whether the provider's own breakpoint is off, if that is settled
    may_retime: bool = False  # the lifetimes of the caller's markers are open too
    is_whole: bool = False  # the caller says that all of the prompt will be sent again
    hinted: tuple[int, ...] = ()  # blocks after which the text is known to vary
    ping_for: float = 0  # seconds for which an idle entry may be kept warm


class Pings(Struct, frozen=True):
    index: int  # of the entry to keep warm
    count: int
    cost: float  # of each


class Prospect:
    """What later requests are expected to pay for one token that ends at some place."""

    def __init__(
        self, odds: Odds, later: Odds, layout: Layout, limits: Limits, reliability: float
    ) -> None:
        """`odds` are of its next return, and `later` of each one after that."""
        rules, self._odds, self._later, self._reliability = layout.rules, odds, later, reliability
        horizon = horizon_of(layout, limits)
        self._pings: dict[tuple[float, int], tuple[float, float]] = {}
        self.chance, self._again = self.returns(horizon), min(later.within(horizon), MOST_LIKELY)
        offers = [(each.seconds, each.write, rules.read) for each in limits.lifetimes]
        if rules.control is Control.OPTIONAL_MARKERS:
            offers.append((rules.lifetimes[0].seconds, 1.0, read_price(rules, True)))
        # What the next request pays if it finds no entry, with all after it, at the best offer.
        self._missed = 1 / (1 - self._again)
        for seconds, write, read in offers:
            hit = self._hit_again(seconds)
            after = (hit * read + (self._again - hit) * write) / (1 - self._again)
            self._missed = min(self._missed, write + after)

    def returns(self, seconds: float) -> float:
        return min(self._odds.within(seconds), MOST_LIKELY)

    def hit(self, seconds: float) -> float:
        """The chance that an entry with this lifetime is read."""
        return self.returns(seconds) * self._reliability

    def saved(self, seconds: float, read: float) -> float:
        """What all later requests are expected to save by an entry that lasts `seconds`."""
        hit = self._hit_again(seconds)
        found = (read + (self._again - hit) * self._missed) / (1 - hit)
        return self.hit(seconds) * (self._missed - found)

    def pings(self, interval: float, count: int, reach: float) -> tuple[float, float]:
        """The pings expected in the next pause, and in all later ones, at `count` a pause."""
        if (found := self._pings.get((interval, count))) is None:
            times = [number * interval for number in range(1, count + 1)]
            in_each = sum(1 - min(self._later.within(at), MOST_LIKELY) for at in times)
            pauses = self.hit(reach) / (1 - self._hit_again(reach))
            found = sum(1 - self.returns(at) for at in times), in_each * pauses
            self._pings[interval, count] = found
        return found

    def _hit_again(self, seconds: float) -> float:
        return min(self._later.within(seconds), MOST_LIKELY) * self._reliability


def horizon_of(layout: Layout, limits: Limits) -> float:
    """A return after this long is as good as none."""
    return limits.ping_for + layout.rules.lifetimes[-1].seconds


def cheapest(
    layout: Layout, entries: dict[int, Entry], limits: Limits, prospects: dict[int, Prospect]
) -> tuple[Marking, Pings | None]:
    """`prospects` are by block and in order."""
    spare, ends = _by_worth(layout, limits, prospects), _ends(layout, limits, prospects)
    lifetimes = limits.lifetimes[1:]
    read = next(reversed(entries), -1)
    if read >= 0 and not entries[read].is_free and layout.markable(read):
        # To stop short of a live entry gains nothing, and no new entry would outlast it.
        ends = [read, *(at for at in ends if at > read)]
        lifetimes = tuple(each for each in lifetimes if each.seconds <= entries[read].seconds)
    elif not limits.is_whole:
        ends = [-1, *ends]
    best: tuple[Marking, Pings | None] = layout.theirs, None
    least = float("inf")
    # The simplest come first, since the first of equals wins.
    stops = ends[-1:] if limits.is_whole else ends
    shapes = [(end, limits.lifetimes[0], -1) for end in stops]
    shapes += (
        (end, each, at) for each in lifetimes for end in stops for at in ends if 0 <= at <= end
    )
    for marking in dict.fromkeys(arrange(layout, entries, limits, *each, spare) for each in shapes):
        billed = bill(layout, entries, marking)
        cost = billed.cost(layout) - _saved_later(layout, billed, prospects)
        pings, gain = (
            best_pings(layout, billed, limits, prospects) if limits.ping_for else (None, 0)
        )
        if cost - gain < least - 1e-6:
            best, least = (marking, pings), cost - gain
    return best


def fixed(layout: Layout, entries: dict[int, Entry], limits: Limits) -> Marking:
    """The end of the request, of the system text and of the tools, as most tools mark them."""
    ends = *limits.hinted, layout.messages.start - 1, layout.tools.stop - 1
    spare = [_place_at(layout, end) for end in ends]
    return arrange(layout, entries, limits, layout.last, limits.lifetimes[0], -1, spare)


def thread_turn(layout: Layout, held: Sequence[Marker], lifetime: Lifetime) -> Marking:
    """For a request that shows only its new messages. The provider has the markers `held`.

    It drops the markers of earlier messages, so without a new one it reads none of those messages.
    """
    rules, theirs = layout.rules, (*held, *layout.theirs.markers)
    if (tail := layout.markable_before(layout.last + 1, layout.messages.start)) is None:
        return layout.theirs
    places = [tail]
    # The last entry lies before the reply, whose length is unknown.
    if layout.blocks[tail].position > rules.lookback / 2:
        places.append(next(filter(layout.markable, layout.messages)))
    free = [at for at in dict.fromkeys(places) if all(at != each.index for each in theirs)]
    free = free[: max(0, rules.max_markers - len(theirs))]
    markers = [
        *layout.theirs.markers,
        *(Marker(at, legal_beside(theirs, at, lifetime)) for at in free),
    ]
    return Marking(tuple(sorted(markers, key=lambda marker: marker.index)))


def _ends(layout: Layout, limits: Limits, prospects: dict[int, Prospect]) -> list[int]:
    """The blocks at which writing may stop: where the odds fall, and at the end."""
    hits = {
        at: [each.hit(life.seconds) for life in limits.lifetimes] for at, each in prospects.items()
    }
    falls = (at for at, then in pairwise(hits) if max(map(sub, hits[at], hits[then])) > SAME_ODDS)
    return sorted(
        {*filter(layout.markable, falls), _place_at(layout, layout.last), layout.last} - {-1}
    )


def arrange(
    layout: Layout,
    entries: dict[int, Entry],
    limits: Limits,
    end: int,
    long: Lifetime,
    long_end: int,
    spare: Sequence[int],
) -> Marking:
    """The legal marking that comes nearest to caching up to `end`, and to `long_end` for `long`.

    Slots that are left go to the `spare` places before `end`, where they cost nothing.
    """
    rules, theirs, short = layout.rules, layout.theirs, limits.lifetimes[0]
    control, last = rules.control, layout.last
    whole = theirs.lifetime or (long if long_end == last else short)
    if control is Control.NONE or (theirs.explicit and not theirs.markers):
        return theirs
    if control in (Control.AUTOMATIC, Control.REQUEST_MARKER):
        return Marking(theirs.markers, whole)
    if control is Control.OPTIONAL_MARKERS and end < 0:
        return theirs
    is_implicit = control is Control.BREAKPOINTS and not theirs.explicit
    explicit = theirs.explicit or (
        is_implicit and (end < last if limits.explicit is None else limits.explicit)
    )
    is_implicit &= not explicit
    if is_implicit and (theirs.markers or theirs.lifetime):
        whole = theirs.lifetime or rules.lifetimes[0]  # their breakpoints would inherit another
    taken = {marker.index for marker in theirs.markers}
    slots = rules.max_markers - len(theirs.markers) - (is_implicit and last not in taken)
    end, long_end = _place_at(layout, end), _place_at(layout, long_end)
    # An entry is asked for again with the lifetime that it has, in case it has been lost.
    for at, entry in entries.items() if long_end < 0 else ():
        if at <= end and entry.seconds == limits.lifetimes[-1].seconds > short.seconds:
            long, long_end = limits.lifetimes[-1], _place_at(layout, at)
    wanted = [end, long_end, *_anchor(layout, entries, [end, *taken])]
    written = max(end, *taken, last if is_implicit else -1)
    wanted += [at for at in spare if at < written]
    if is_implicit and (long if long_end == last else short).seconds <= whole.seconds:
        taken.add(last)
    ours = [at for at in dict.fromkeys(wanted) if layout.is_cacheable(at) and at not in taken]

    def lifetime_at(index: int) -> Lifetime:
        return long if index <= long_end else short

    kept = theirs.markers
    if limits.may_retime:
        kept = tuple(Marker(marker.index, lifetime_at(marker.index)) for marker in kept)
    added = (Marker(at, legal_beside(kept, at, lifetime_at(at))) for at in ours[: max(slots, 0)])
    markers = tuple(sorted((*kept, *added), key=lambda marker: marker.index))
    is_asked = is_implicit and whole != rules.lifetimes[0]
    return Marking(markers, whole if is_asked else theirs.lifetime, explicit)


def legal_beside(theirs: Sequence[Marker], index: int, wanted: Lifetime) -> Lifetime:
    """The nearest lifetime that keeps longer ones ahead of shorter, beside the caller's."""
    for marker in theirs:
        if marker.index >= index and marker.lifetime.seconds > wanted.seconds:
            wanted = marker.lifetime  # free: the caller's marker pays for these tokens anyway
    for marker in theirs:
        if marker.index < index and marker.lifetime.seconds < wanted.seconds:
            wanted = marker.lifetime
    return wanted


def _place_at(layout: Layout, index: int) -> int:
    while index >= 0 and not layout.markable(index):
        index -= 1
    return index


def _anchor(layout: Layout, entries: dict[int, Entry], marked: list[int]) -> list[int]:
    """The entry to read, if it lies too far back to be found without a marker of its own."""
    entry = next((at for at in reversed(entries) if at <= max(marked)), -1)
    turn = layout.previous_turn
    if entry < layout.messages.start and turn is not None and turn <= max(marked):
        entry = turn  # another machine may have served the last turn, and written where it ended
    if entry < 0 or any(reaches(layout, at, entry) for at in marked):
        return []
    return [_place_at(layout, entry)]


def _by_worth(layout: Layout, limits: Limits, prospects: dict[int, Prospect]) -> list[int]:
    """The places, first those where other requests are likeliest to part from this one."""
    places = [at for at in prospects if layout.markable(at)]
    worth, section_stops = {}, (layout.tools.stop, layout.messages.start)
    for at, following in pairwise(places):
        is_end = at in limits.hinted or any(at < stop <= following for stop in section_stops)
        # With no evidence, requests part after a section, or before the last part of a message.
        is_last_but_one = at + 1 == layout.last and layout.blocks[at].role != "assistant"
        parting = max(0, prospects[at].chance - prospects[following].chance)
        if is_end or is_last_but_one or parting > SAME_ODDS:
            worth[at] = (parting + SAME_ODDS) * layout.tokens(at) * (3 if is_end else 1)
    return sorted(worth, key=worth.__getitem__, reverse=True)


def _stretches(
    layout: Layout, billed: Bill, prospects: dict[int, Prospect]
) -> Iterator[tuple[int, int, Prospect, int]]:
    """For each entry: its block, the tokens that it adds to the last, its prospect and lifetime."""
    covered = 0
    for index, seconds in billed.kept.items():
        if index in prospects:
            yield index, layout.tokens(index) - covered, prospects[index], seconds
            covered = layout.tokens(index)


def _saved_later(layout: Layout, billed: Bill, prospects: dict[int, Prospect]) -> float:
    read = read_price(layout.rules, billed.is_free)
    return sum(
        tokens * prospect.saved(seconds, read)
        for _, tokens, prospect, seconds in _stretches(layout, billed, prospects)
    )


def best_pings(
    layout: Layout, billed: Bill, limits: Limits, prospects: dict[int, Prospect]
) -> tuple[Pings | None, float]:
    """The pings that save most on this and later pauses, and that saving.

    A ping pays for all that it sends, and saves only on what would have expired. So a busy system
    prompt adds to its cost and nothing to its gain.
    """
    best, most, read = None, 0.0, read_price(layout.rules, billed.is_free)
    stretches = list(_stretches(layout, billed, prospects))
    for number, (index, _, prospect, seconds) in enumerate(stretches, 1):
        after = layout.total - layout.tokens(index) if index in layout.messages else 0
        extra, interval = after + PING_OVERHEAD, ping_interval(seconds)
        price = layout.tokens(index) * read + extra
        # Nothing is known of when, within an age, a prefix returns. So pings cover whole ages.
        for reach in (edge for edge in AGES if edge > seconds):
            if (count := ceil((reach - seconds) / interval)) * interval > limits.ping_for:
                break
            sent, later = prospect.pings(interval, count, reach)
            gain = -price * sent - extra * later
            for _, tokens, each, lasts in stretches[:number]:
                # In later pauses it is sent with the last stretch, or else for its own sake.
                kept = each.saved(max(reach, lasts), read) - each.saved(lasts, read)
                its_own = max(later, each.pings(interval, count, reach)[1])
                gain += tokens * max(-read * later, kept - read * its_own)
            if gain > most:
                best, most = Pings(index, count, price), gain
    return best, most
