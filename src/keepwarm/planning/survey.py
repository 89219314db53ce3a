"""The places in a request where a marker might pay, and the class that each one learns in.

A prefix that was sent before is classed by how often. A new one is classed by its position, so
that what happened to earlier requests at that position speaks for it on first sight.
"""

from bisect import bisect_left
from collections.abc import Iterator
from enum import IntEnum

from msgspec import Struct

from keepwarm.dialects.reader import Keyed
from keepwarm.planning.classes import application, class_of, toolset_of, whole_family
from keepwarm.planning.estimates import Curve
from keepwarm.planning.experience import Experience
from keepwarm.planning.layout import Layout
from keepwarm.planning.plan import Situation
from keepwarm.planning.sighting import Trial
from keepwarm.planning.succession import Seat

_INDEXED = 48  # new prefixes kept from each end of a request
_FROM_END, _FROM_START, _SYSTEM_BLOCKS, _FORKS = 10, 3, 8, 3
_VISITS = (1, 2, 4, 16)
_LAST_GAPS = (300, 3600)


class _Family(IntEnum):
    """Where a family's numbers begin: some are followed by one for each position."""

    TOOLS = 0
    STABLE = 1
    AFTER_STABLE = 2
    SYSTEM = 3
    FROM_START = 16
    BEFORE_DOCUMENT = 20
    FROM_END = 24
    KNOWN_OPENING = 40
    KNOWN_MESSAGE = 41
    PREVIOUS_TURN = 42
    HISTORY = 43
    CONVERSATION = 44


class _Phase(IntEnum):
    FIRST_TURN = 1
    APPENDED = 3
    REWRITTEN = 5  # a later turn that does not extend any request seen


# With no evidence these give the fixed placement.
_PRIORS = {
    _Family.TOOLS: 0.88,
    _Family.STABLE: 0.85,
    _Family.AFTER_STABLE: 0.7,
    _Family.SYSTEM: 0.8,
    _Family.FROM_START: 0.7,
    _Family.BEFORE_DOCUMENT: 0.7,
    _Family.FROM_END: 0.7,
    _Family.KNOWN_OPENING: 0.88,
    _Family.KNOWN_MESSAGE: 0.7,
    _Family.PREVIOUS_TURN: 0.7,
}


class Place(Struct):
    index: int
    trial: Trial
    odds: float  # that its prefix is ever sent again
    evidence: float  # the trials behind that
    curve: Curve  # how soon
    later_curve: Curve  # and how soon after that
    # The share of a conversation's tokens that its next turn keeps, and the trials behind that.
    lasts: tuple[float, float] = 0.0, 0.0
    growth: float = 0.0  # the tokens that a turn adds
    goes_on: float = 0.0  # that its conversation has another turn, with this prefix or without


class Survey(Struct):
    app: int
    places: list[Place]  # in order
    trials: list[Trial]
    known: int  # the block that ends the longest prefix sent before, or -1
    passed: list[int]
    fresh: list[int]
    fork: int | None
    seat: Seat | None
    replaces: str | None


def survey(situation: Situation, experience: Experience, keyed: Keyed) -> Survey:
    layout, points = situation.layout, experience.points
    ids, last = layout.ids, len(layout.ids) - 1
    known = next((at for at in range(last, -1, -1) if ids[at] in points), -1)
    app = _application(layout, keyed)
    # Toolsets on first sight are learned about together, in case none ever comes twice.
    is_new = toolset_of(app) not in experience.toolsets
    learner = application(layout.cache, 0, has_tools=False) if is_new else app
    turn = layout.previous_turn
    if turn is None:
        phase = _Phase.FIRST_TURN
    else:
        phase = _Phase.APPENDED if known >= turn else _Phase.REWRITTEN

    places = []
    before_document = None if phase is _Phase.APPENDED else _before_document(layout, known)
    candidates = {*_candidates(situation, experience, known), before_document}
    for index in sorted(at for at in candidates if at is not None):
        pool = class_of(app, index in layout.messages)
        if index > known:
            family, position = _position(situation, index, known)
            if index == before_document:
                family, position = _Family.BEFORE_DOCUMENT, 0
            variant = phase + (known >= layout.messages.start - 1)
        else:
            family, position = _Family.KNOWN_MESSAGE, 0
            point = points.get(ids[index])
            variant = 1 + bisect_left(_VISITS, point.visits if point else 1)
            if index < layout.messages.start:
                family = _Family.KNOWN_OPENING
                # One customer's prompt can be hot while another's is cold.
                if point is not None and phase is _Phase.FIRST_TURN:
                    pool += 1 + bisect_left(_LAST_GAPS, situation.now - point.at)
            elif index == turn:
                family = _Family.PREVIOUS_TURN
        kind = class_of(learner, family + position, variant)
        trial = Trial(ids[index], kind, pool, layout.tokens(index))
        odds, evidence = experience.odds(kind, _PRIORS[family])
        curves = experience.curve(pool), experience.curve(whole_family(pool))
        places.append(Place(index, trial, odds, evidence, *curves))
    _make_consistent(places, known, before_document if known >= 0 else None)

    new = range(known + 1, last + 1)
    indexed = {*new[:_INDEXED], *new[-_INDEXED:], *(p.index for p in places if p.index > known)}
    fresh = [ids[at] for at in sorted(indexed) if at >= layout.tools.stop - 1]
    own = [ids[place.index] for place in places if place.index <= known]
    others = experience.on_trial(ids[: known + 1]).difference(own)
    fork = ids[known] if 0 <= known < last and known != turn else None
    trials = [place.trial for place in places]
    for family in (_Family.HISTORY, _Family.CONVERSATION)[: 1 + bool(situation.ping_for)]:
        # The conversation's next turn answers these, whatever its prefix.
        own.append(name := keyed(layout.cache, situation.conversation) ^ family)
        kind, pool = class_of(learner, family, phase), class_of(app, True)
        trials.append(Trial(name, kind, pool, layout.history(last), family is _Family.HISTORY))
    seat = replaces = None
    if situation.ping_for:
        name = keyed(app, situation.session)
        seat = Seat(name, situation.conversation, situation.is_new, layout.history(last))
        if replaces := experience.succession.replaced_by(seat):
            own.append(keyed(layout.cache, replaces) ^ _Family.CONVERSATION)
    _foresee_conversation(places, layout, experience, learner, phase)
    return Survey(app, places, trials, known, [*sorted(others), *own], fresh, fork, seat, replaces)


def _foresee_conversation(
    places: list[Place], layout: Layout, experience: Experience, app: int, phase: _Phase
) -> None:
    history = class_of(app, _Family.HISTORY, _Phase.APPENDED)
    lasts = experience.odds(history, 0.0)
    goes_on, _ = experience.odds(class_of(app, _Family.CONVERSATION, phase), 0.0)
    for place in places:
        if place.index in layout.messages:
            place.lasts, place.goes_on = lasts, goes_on
            # In the long run, as many tokens join a conversation as leave it.
            place.growth = (1 - lasts[0]) * experience.usual_size(history)


def _application(layout: Layout, keyed: Keyed) -> int:
    """Which program or sub-agent this is, whatever its clock reads or its tools' order."""
    tools = sum(block.gist for block in layout.blocks[: layout.tools.stop])
    system = layout.blocks[layout.system.start].gist if layout.system else None
    return application(keyed(layout.cache, tools), keyed(system), has_tools=bool(layout.tools))


def _candidates(situation: Situation, experience: Experience, known: int) -> Iterator[int]:
    layout, last = situation.layout, len(situation.layout.blocks) - 1
    messages = layout.messages
    new = range(max(known + 1, messages.start), messages.stop)
    opening = range(messages.start, min(known, messages.start + _INDEXED))
    forks = [at for at in opening if (p := experience.points.get(layout.ids[at])) and p.fork]
    wanted = (
        *layout.system[: _SYSTEM_BLOCKS - 1],
        *layout.system[-1:],
        *forks[-_FORKS:],
        *new[:_FROM_START],
        *new[-_FROM_END:],
        known if known >= layout.tools.stop else None,
        situation.stable,
        situation.anchor,
    )
    yield from (at for at in wanted if at is not None and layout.markable(at))
    ends = layout.markable_before(layout.tools.stop), layout.markable_before(last + 1)
    yield from (at for at in ends if at is not None)
    yield from (mark.index for mark in situation.theirs if mark.index >= 0)
    if not layout.takes_markers:  # the provider keeps these by itself
        yield from (at for at in (messages.start - 1, known, last) if at >= 0)


def _before_document(layout: Layout, known: int) -> int | None:
    """Files and search results are swapped whole, at no fixed distance from either end."""
    blocks, start = layout.blocks, max(known + 1, layout.messages.start) + 1
    largest = max(
        range(start, len(blocks)), key=lambda at: blocks[at].size - blocks[at - 1].size, default=0
    )
    if not largest or layout.tokens(largest) - layout.tokens(largest - 1) < layout.total / 10:
        return None
    return largest - 1 if layout.markable(largest - 1) else None


def _position(situation: Situation, index: int, known: int) -> tuple[_Family, int]:
    layout = situation.layout
    if index == situation.stable:
        return _Family.STABLE, 0
    if index in layout.tools:
        return _Family.TOOLS, 0
    if index in layout.system and situation.stable is not None and index > situation.stable:
        return _Family.AFTER_STABLE, 0
    if index in layout.system:
        return _Family.SYSTEM, min(index - layout.system.start, _SYSTEM_BLOCKS)
    if (from_end := len(layout.blocks) - 1 - index) < _FROM_END:
        return _Family.FROM_END, from_end
    return _Family.FROM_START, min(index - max(known + 1, layout.messages.start), _FROM_START)


def _make_consistent(places: list[Place], known: int, before_document: int | None) -> None:
    """A prefix comes back at least as often as any longer one."""
    ceiling = 1.0
    for place in places:
        if place.index > known:
            ceiling = place.odds = min(place.odds, ceiling)
        if place.index == before_document:  # of the ways to fail, some are the document's
            ceiling -= ceiling * (1 - ceiling) / 2
    floor = 0.0
    for place in reversed(places):
        floor = place.odds = max(place.odds, floor)
