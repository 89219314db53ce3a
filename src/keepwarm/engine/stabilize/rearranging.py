"""`stabilize = true`: sorts the tools, and moves changing lines behind the text that is fixed."""

from collections.abc import Container
from datetime import UTC, datetime

from msgspec.structs import replace

from keepwarm.engine import edits
from keepwarm.engine.editing import apply, held, offer
from keepwarm.engine.edits import Decline, MoveLines, Planned, SortTools, Spans, Stored
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize.drift import BY_USER, Watched
from keepwarm.engine.stabilize.lines import Line, Opening, loose_lines, opening_lines
from keepwarm.formats import rewriting
from keepwarm.formats.blocks import Kind
from keepwarm.providers.rules import Control

_MOST_BLOCKS = 16  # of the system text, that are looked at
_MOST_WATCHED = 24  # lines of one block
_LONGEST_NOTE = 2**16
_DAY = 86_400


def rearrange(
    memory: Memory, planned: Planned, *, unmarks: bool = False, learned: bool = True
) -> Planned | None:
    """None if keepwarm has stabilized the request before.

    `unmarks` says that the caller's markers will be taken out. Unless `learned`, the edits follow
    from the request alone.
    """
    parsed, layout = planned.parsed, planned.layout
    if parsed.rules.control is Control.NONE or parsed.hints.cache is False:
        return planned
    watched = Watched()
    if not (parsed.stateful or parsed.in_thread):  # there, a note would stay in the history
        watched = Watched(_loose(memory, planned), _opening(memory, planned).lines)
    to_note, to_end, watched = _changing(watched, memory.drift.found if learned else (), parsed.at)
    if not to_note and _ends_with_note(planned):
        return None
    if to_end and not _may_move_opening(memory, planned):
        to_end = {}
    place = None
    if to_note and _can_end_before_note(planned, unmarks):
        place = rewriting.note_place(parsed.dialect, layout.request, parsed.endpoint, parsed.rules)
    if to_note and place is None:
        planned = apply(memory, planned, Decline("no line can follow this last turn"))
    if place and edits.note_after(layout.blocks[-1]) not in planned.paused:
        planned = apply(memory, planned, MoveLines(to_end, to_note, place))
    elif to_end:
        planned = apply(memory, planned, MoveLines(to_end))
    return replace(offer(memory, planned, SortTools()), watched=watched)


def _changing(watched: Watched, found: Container[int], now: float) -> tuple[Spans, Spans, Watched]:
    """The lines that differ by call, those that differ by user, and all that are to be watched."""
    by_call = [
        line for line in watched.loose if line.certain or line.slot in found or _is_today(line, now)
    ]
    opening = [line for line in watched.opening if not any(map(line.overlaps, by_call))]
    by_user = []
    for line in opening:
        differs_by_user = line.slot ^ BY_USER in found
        if line.slot in found or (differs_by_user and line.per_call):
            by_call.append(line)
        elif differs_by_user:
            by_user.append(line)
    return _spans(by_call), _spans(by_user), Watched(watched.loose, opening)


def _spans(lines: list[Line]) -> Spans:
    spans: Spans = {}
    for line in sorted(lines, key=lambda line: (line.block, line.start)):
        spans.setdefault(line.block, []).append((line.start, line.stop))
    return spans


def _loose(memory: Memory, planned: Planned) -> list[Line]:
    """The lines that may change with each call, less any that a `stable_prefix` hint covers."""
    parsed, known, found = planned.parsed, memory.drift.loose, list[Line]()
    hinted = len(parsed.hints.stable_prefix or "") if planned.stable is not None else 0
    for index in _text_blocks(planned):
        key = index, planned.layout.blocks[index].digest ^ parsed.account
        if (lines := known.get(key)) is None:
            lines = loose_lines(text := planned.text(index), index)
            # Programs put what changes at one end or the other.
            lines.sort(key=lambda line: (not line.per_call, min(line.start, len(text) - line.stop)))
            lines = known.put(key, _keyed(memory, planned, lines[:_MOST_WATCHED]))
        found += (line for line in lines if line.start >= hinted)
        if hinted > 0:
            hinted -= len(planned.text(index))
    return found


def _opening(memory: Memory, planned: Planned) -> Opening:
    parsed, blocks = planned.parsed, _text_blocks(planned)
    if not blocks or planned.stable is not None:
        return Opening([], False)
    key = planned.layout.blocks[blocks[-1]].chain ^ parsed.account, blocks[0]
    if (opening := memory.drift.openings.get(key)) is None:
        lines, is_long = opening_lines(texts := _texts(planned))
        lines = [
            line
            for line in lines
            if not rewriting.must_stay(texts[line.block][line.start : line.stop], parsed.endpoint)
        ]
        opening = memory.drift.openings.put(key, Opening(_keyed(memory, planned, lines), is_long))
    return opening


def _keyed(memory: Memory, planned: Planned, lines: list[Line]) -> list[Line]:
    """With slots that can be stored and passed on."""
    return [replace(line, slot=memory.keyed(planned.parsed.account, line.slot)) for line in lines]


def _may_move_opening(memory: Memory, planned: Planned) -> bool:
    layout = planned.layout
    # A conversation that is cached as it stands would lose more than it gained.
    is_cached = max(held(memory, planned), default=-1) >= layout.messages.start
    if is_cached or edits.OPENING in planned.paused or not _opening(memory, planned).is_long:
        return False
    needs_marker = layout.rules.control is Control.BREAKPOINTS  # to end the shared text
    return not needs_marker or layout.blocks[_text_blocks(planned)[-1]].markable


def _can_end_before_note(planned: Planned, unmarks: bool) -> bool:
    """Whether the provider can be kept from putting its own breakpoint on the note."""
    parsed, layout = planned.parsed, planned.layout
    if parsed.rules.control is not Control.BREAKPOINTS:
        return True
    if (explicit := parsed.dialect.is_explicit(planned.json)) is not None:
        return explicit
    others = 0 if unmarks else sum(each.index != layout.last for each in layout.theirs.markers)
    markable = layout.markable(layout.last) or layout.request.runs[-1].bare
    return markable and others < parsed.rules.max_markers and not planned.paused


def _ends_with_note(planned: Planned) -> bool:
    if len(planned.layout.messages) < 2:
        return False
    before, last = planned.layout.blocks[-2:]
    if last.kind is not Kind.TEXT or last.size - before.size > _LONGEST_NOTE:
        return False
    text = planned.text(planned.layout.last)
    return text.startswith(edits.OPEN) and text.endswith(edits.CLOSE)


def _is_today(line: Line, now: float) -> bool:
    """In any time zone. A policy's fixed date, or an example's, is not."""
    return line.today is not None and any(
        datetime.fromtimestamp(now + shift, UTC).date().isoformat() == line.today
        for shift in (0, -_DAY, _DAY)
    )


def _text_blocks(planned: Planned) -> list[int]:
    layout = planned.layout
    return [at for at in layout.system[:_MOST_BLOCKS] if layout.blocks[at].kind is Kind.TEXT]


def _texts(planned: Planned) -> dict[int, str]:
    return {index: planned.text(index) for index in _text_blocks(planned)}


# For signed history


def commonest_edits(planned: Planned) -> tuple[Stored, ...]:
    """A guess at lost edits: most often, the first line went to the end of the system text."""
    first = opening_lines(_texts(planned)).lines[:1]
    return (MoveLines(_spans(first)), SortTools()) if first else ()


def relocated(planned: Planned, move: MoveLines) -> MoveLines | None:
    """The same lines in this request, where their lengths may differ. None if they are gone."""
    texts, to_note, to_end = _texts(planned), list[Line](), list[Line]()
    loose = (line for index, text in texts.items() for line in loose_lines(text, index))
    lines = {(line.block, line.start): line for line in (*opening_lines(texts).lines, *loose)}
    for index in {*move.to_note, *move.to_end}:
        noted, shift = move.to_note.get(index, []), 0
        for start, stop in sorted(noted + move.to_end.get(index, [])):
            if (line := lines.get((index, start + shift))) is None:
                return None
            (to_note if (start, stop) in noted else to_end).append(line)
            shift = line.stop - stop
    return MoveLines(_spans(to_end), _spans(to_note), move.place)
