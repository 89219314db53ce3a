"""What a row keeps so that its call can be replayed: counts, lifetimes and keyed names."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from keepwarm.accounting.record import OwnMarkers
from keepwarm.cache.layout import Layout, Marker
from keepwarm.engine.values import Planned
from keepwarm.formats.base import REQUEST_MARKER_PATH
from keepwarm.formats.blocks import format_path
from keepwarm.formats.reader import Keyed
from keepwarm.formats.reply import Usage
from keepwarm.planning.decisions import Decision
from keepwarm.providers.rules import Lifetime

_NAME = 2**48 - 1  # short in JSON, and still rare to meet twice in a ledger
# Blocks named at each end of what is new, where later requests tend to part from it.
_FIRST, _LAST = 3, 10


def own_markers(
    planned: Planned, decision: Decision, usage: Usage, keyed: Keyed
) -> OwnMarkers | None:
    """In tokens scaled to the reported total. None unless the whole prompt was in sight."""
    if not (layout := planned.layout).total:
        return None
    asked, marking = planned.replaced or layout.theirs, planned.marking
    theirs, went = _obeyed(layout, asked.markers), _obeyed(layout, marking.markers)
    ends = sorted({*_ends(layout, decision), *(mark.index for mark in (*theirs, *went))} - {-1})
    tokens = {at: layout.tokens(at) * usage.total_input // layout.total for at in ends}

    def stored(
        marks: list[Marker], lifetime: Lifetime | None, explicit: bool, key: str | None
    ) -> OwnMarkers:
        return OwnMarkers(
            marks=tuple((tokens[mark.index], mark.lifetime.name) for mark in marks),
            lifetime=lifetime.name if lifetime else None,
            explicit=explicit,
            key=keyed(key) & _NAME if key else None,
        )

    their_key = planned.parsed.dialect.cache_key(layout.request.document)
    own = stored(theirs, asked.lifetime, asked.explicit, their_key)
    sent = stored(went, marking.lifetime, marking.explicit, their_key or planned.key)
    return replace(
        own,
        sender=(decision.question.sender.tools, decision.question.sender.opening),
        gains=_gains(planned, decision, usage),
        sent=None if sent == own else sent,
        prefixes=tuple((layout.ids[at] & _NAME, tokens[at], *_block(layout, at)) for at in ends),
    )


def _obeyed(layout: Layout, marks: Sequence[Marker]) -> list[Marker]:
    placed = sorted((mark for mark in marks if mark.index >= 0), key=lambda mark: mark.index)
    return placed[-layout.rules.max_markers :]


def _ends(layout: Layout, decision: Decision) -> list[int]:
    """The blocks at which an earlier or a later request may end, or part from this one."""
    turn = layout.previous_turn
    new = range(max(decision.shared + 1, layout.messages.start), layout.messages.stop)
    return [
        *layout.tools[:1],
        *layout.tools[-1:],
        *layout.system[:_FIRST],
        *layout.system[-1:],
        decision.shared,
        decision.real.bill.read,
        *(() if turn is None else (turn, turn + 1)),
        *new[:_FIRST],
        *new[-_LAST:],
        len(layout.blocks) - 1,
    ]


def _block(layout: Layout, index: int) -> tuple[str, int]:
    if index not in layout.messages:
        return "tools" if index in layout.tools else "system", 0
    block = layout.blocks[index]
    position = block.position - layout.blocks[layout.messages.start].position + 1
    if not layout.rules.merges_tool_runs:
        position = index - layout.messages.start + 1
    # Any other role is the caller's own text.
    return "assistant" if block.role == "assistant" else "user", position


def _gains(planned: Planned, decision: Decision, usage: Usage) -> dict[str, int]:
    """What each of the caller's markers gained or lost, by its place, in tokens of plain input.

    A marker answers for the tokens between it and the marker before. Reading them gains, and
    writing them loses the premium.
    """
    layout, billed = planned.layout, decision.real.bill
    theirs = {marker.index for marker in layout.theirs.markers}
    if not theirs or billed.is_free or planned.parsed.relayed:
        return {}
    markers = [m for m in planned.marking.markers if m.index in billed.kept]
    markers += (m for m in billed.writes if m not in markers)
    read, cached = usage.cache_read, usage.cache_read + usage.cache_write
    moving = _moving_from(planned)
    gains: dict[str, int] = defaultdict(int)
    start, gain = 0, 0.0
    for mark in markers:
        # Estimates give way to the reported counts, where those say the same thing.
        end = layout.tokens(mark.index) * usage.total_input // layout.total
        end = read if read and mark.index == billed.read else end
        end = cached if mark is markers[-1] else min(max(end, start), cached)
        hit = min(max(read - start, 0), end - start)
        gain += hit * (1 - layout.rules.read) + (end - start - hit) * (1 - mark.lifetime.write)
        start = end
        if mark.index in theirs:
            gains[_place(planned, mark.index, moving)] += round(gain)
        # What keepwarm's marker reads of a history, the caller's wrote on an earlier turn.
        if mark.index in theirs or mark.index < moving:
            gain = 0.0
    return dict(gains)


def _moving_from(planned: Planned) -> int:
    """The first block at which a marker is taken to move along with its conversation."""
    layout = planned.layout
    stop = len(layout.blocks)
    if planned.parsed.found_at is not None:
        stop = next((at for at in layout.messages if layout.blocks[at].role == "assistant"), stop)
    last = layout.markable_before(stop, layout.messages.start)
    return layout.messages.start if last is None else last


def _place(planned: Planned, index: int, moving: int) -> str:
    """Markers that move read what each other wrote, so they count as one."""
    dialect, request = planned.parsed.dialect, planned.layout.request
    if index < moving:
        return format_path(dialect.path(request, index))
    if dialect.request_marker(request.document) is not None:
        return format_path(REQUEST_MARKER_PATH)
    return format_path((dialect.turns_field, -1))
