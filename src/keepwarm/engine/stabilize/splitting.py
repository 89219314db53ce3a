"""`stabilize = "split"`: cut long text into blocks where it stops being shared."""

from bisect import bisect_right
from itertools import compress, pairwise

from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.cache.layout import Layout
from keepwarm.engine import editing
from keepwarm.engine.editing import with_prompt
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize.cutting import Choice, choose_cuts
from keepwarm.engine.stabilize.outlines import SHORTEST, Prefixes
from keepwarm.engine.stabilize.partings import Studied
from keepwarm.engine.stabilize.repairs import Cuts, Repair
from keepwarm.engine.values import Planned
from keepwarm.formats import moving
from keepwarm.formats.base import MARKED
from keepwarm.formats.blocks import format_path

_FIRST_TEXTS = 3  # of those that are not cached, these and the last are studied
_LOOKED_AT = 64  # blocks from each end of what is not cached
_SPARED = 2  # of a text's last cuts, which get a marker where that is free
_LENGTH_ERROR = 1.1  # the factor by which an estimate of tokens may be out
_QUOTED = 60  # characters before a cut, in a preview


def split(memory: Memory, planned: Planned) -> Planned:
    """The whole step, for a request that is free to be cut."""
    if not _can_mark(planned):
        return planned
    if planned.seen is not None and memory.drift.would_find(planned.seen):
        return planned  # that line moves from the next request on, which mends the text
    layout = planned.layout
    cuts = _recalled(memory, planned)
    cut = apply(memory, planned, cuts)
    if _cached(memory, cut) < _cached(
        memory, planned
    ):  # a conversation from before the text was first cut
        cut, cuts = planned, {}
    choices = {
        index: _choose(memory, planned, index)
        for index in _new_texts(planned, _cached(memory, cut))
        if index not in cuts
    }
    if new := {index: choice.cuts for index, choice in choices.items() if choice.cuts}:
        cuts = dict(sorted((cuts | new).items()))
        cut = apply(memory, planned, cuts)
    studied = Studied(
        planned.parsed.at, [(layout.ids[index], offsets) for index, offsets in cuts.items()]
    )
    for index, choice in choices.items():
        pieces = _pieces(cuts, index)
        entries = cut.layout.ids[pieces.start : pieces.stop]
        studied.texts.append(replace(choice.outline, entries=entries))
        studied.endings.extend(filter(None, [choice.ending]))
    return replace(cut, studied=studied)


def apply(memory: Memory, planned: Planned, cuts: Cuts) -> Planned:
    """Make these cuts and no others. They name blocks of `planned` as it stands."""
    dialect, layout = planned.parsed.dialect, planned.layout
    request, document = layout.request, layout.request.document
    repairs: list[Repair] = []
    made: Cuts = {}
    for index, offsets in sorted(cuts.items(), reverse=True):
        # Stored cuts may be those of a message that the caller has rewritten since.
        if index >= len(layout.blocks) or not dialect.can_split(request, index, layout.rules):
            continue
        text = dialect.part(request, index).value
        pieces = [text[start:stop] for start, stop in pairwise([0, *offsets, len(text)])]
        if all(piece and not piece.isspace() for piece in pieces):
            document, made[index] = dialect.split(document, request, index, pieces), offsets
            repairs.insert(0, _repair(planned, index, pieces))
    if not made:
        return planned
    moving.keep_reading(request)
    return replace(
        editing.noted(with_prompt(memory, planned, document), cuts=made),
        cut_ends=tuple(at for index in made for at in _pieces(made, index)[-2::-1][:_SPARED]),
        edits=planned.edits | {_kind(layout, index) for index in made},
        repairs=(*planned.repairs, *repairs),
    )


def _can_mark(planned: Planned) -> bool:
    """A cut is of use only with a marker on it."""
    parsed = planned.parsed
    if parsed.rules.control not in MARKED or parsed.hints.cache is False:
        return False
    if parsed.stateful or parsed.in_thread:
        return False
    return len(planned.staying.markers) < parsed.rules.max_markers and not planned.staying.explicit


def _cached(memory: Memory, planned: Planned) -> int:
    return planned.layout.tokens(max(editing.held(memory, planned), default=-1))


def _recalled(memory: Memory, planned: Planned) -> Cuts:
    ids, known = planned.layout.ids, memory.partings.cuts
    found = compress(range(len(ids)), map(known.__contains__, ids))
    return {index: known[ids[index]].tolist() for index in found if _may_cut(planned, index)}


def _new_texts(planned: Planned, cached: int) -> list[int]:
    """The long texts that end after the first `cached` tokens."""
    layout = planned.layout
    blocks = range(layout.tools.stop, len(layout.blocks))
    new = blocks[bisect_right(blocks, cached, key=layout.tokens) :]
    near = dict.fromkeys([*new[:_LOOKED_AT], *new[-_LOOKED_AT:]])
    texts = [
        index
        for index in near
        if _size(layout, index) > _minimum(layout, index).start and _may_cut(planned, index)
    ]
    return list(dict.fromkeys([*texts[:_FIRST_TEXTS], *texts[-1:]]))


def _may_cut(planned: Planned, index: int) -> bool:
    layout, hinted = planned.layout, planned.stable
    if hinted is not None and index <= hinted:
        return False
    if {_kind(layout, index), editing.marker_on(layout.blocks[index])} & planned.paused:
        return False
    return planned.parsed.dialect.can_split(layout.request, index, layout.rules)


def _choose(memory: Memory, planned: Planned, index: int) -> Choice:
    parsed, layout = planned.parsed, planned.layout

    def is_live(prefix: int) -> bool:
        return memory.planner.tree.holds(prefix, editing.world_of(parsed), parsed.at)

    context = memory.keyed(
        layout.ids[index - 1] if index else layout.cache, layout.blocks[index].role
    )
    data = parsed.dialect.part(layout.request, index).value.encode()
    text, place = Prefixes(data, context, memory.keyed), _place(memory, planned, index)
    return choose_cuts(memory.partings, text, place, _minimum(layout, index), is_live)


def _place(memory: Memory, planned: Planned, index: int) -> int | None:
    """Names a program's template by what surrounds it. None for a text of an earlier turn."""
    layout = planned.layout
    turn, tools = layout.previous_turn, sum(layout.blocks[at].gist for at in layout.tools)
    if turn is not None and layout.messages.start <= index <= turn:
        return None
    if index in layout.system:
        return memory.keyed(planned.parsed.account, tools, layout.system.stop - index)
    system = layout.blocks[layout.system.start].gist if layout.system else None
    from_end = len(layout.blocks) - index
    return memory.keyed(planned.parsed.account, tools, system, turn is None, from_end)


def _size(layout: Layout, index: int) -> int:
    first = index == layout.request.run_of(index).start
    return layout.blocks[index].size - (0 if first else layout.blocks[index - 1].size)


def _minimum(layout: Layout, index: int) -> range:
    """The bytes of a text within which the prompt becomes long enough to cache."""
    rules, doubt = layout.rules, _LENGTH_ERROR
    lacking = (rules.minimum * each - layout.tokens(index - 1) for each in (1 / doubt, doubt))
    return range(*(max(SHORTEST, round(n * rules.tokens.prose / layout.scale)) for n in lacking))


def _pieces(cuts: Cuts, index: int) -> range:
    """The blocks that block `index` becomes."""
    start = index + sum(len(offsets) for at, offsets in cuts.items() if at < index)
    return range(start, start + len(cuts.get(index, ())) + 1)


def _kind(layout: Layout, index: int) -> str:
    return editing.SPLIT if index in layout.system else editing.MESSAGE_SPLIT


def _repair(planned: Planned, index: int, pieces: list[str]) -> Repair:
    layout = planned.layout
    where = f"at character {sum(map(len, pieces[:-1])):,}"
    return Repair(
        Flag.SYSTEM_SPLIT if index in layout.system else Flag.MESSAGE_SPLIT,
        format_path(planned.parsed.dialect.path(layout.request, index)),
        pieces[-2].rstrip()[-_QUOTED:].rpartition("\n")[2],
        where if len(pieces) == 2 else f"in {len(pieces):,}, the last time {where}",
    )
