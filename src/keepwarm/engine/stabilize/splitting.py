"""`stabilize = "split"`: cut long text into blocks where it stops being shared."""

from bisect import bisect_right
from itertools import compress

from msgspec.structs import replace

from keepwarm.cache.layout import Layout, Marking
from keepwarm.engine import editing
from keepwarm.engine.edits import Cut, Cuts, Planned, marker_on, split_of
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize.outlines import SHORTEST, Choice, Outlined, Prefixes, choose_cuts
from keepwarm.formats.base import MARKED

_FIRST_TEXTS = 3  # of those that are not cached, these and the last are outlined
_LOOKED_AT = 64  # blocks from each end of what is not cached
_LENGTH_ERROR = 1.1  # the factor by which an estimate of tokens may be out


def split(memory: Memory, planned: Planned, *, unmarks: bool = False) -> Planned:
    """`unmarks` says that the caller's markers will be taken out."""
    layout = planned.layout
    if not _can_mark(planned, Marking() if unmarks else layout.theirs):
        return planned
    if planned.watched is not None and memory.drift.would_find(planned.watched):
        return planned  # that line moves from the next request on, which mends the text
    cuts = _recalled(memory, planned)
    cut = editing.apply(memory, planned, Cut(cuts)) if cuts else planned
    if _cached(memory, cut) < _cached(memory, planned):  # it began before the text was first cut
        cut, cuts = planned, {}
    texts = (index for index in _new_texts(planned, _cached(memory, cut)) if index not in cuts)
    choices = {index: _choose(memory, planned, index) for index in texts}
    if new := {index: choice.cuts for index, choice in choices.items() if choice.cuts}:
        cuts = dict(sorted((cuts | new).items()))
        cut = editing.apply(memory, planned, Cut(cuts))
    outlined = Outlined(planned.parsed.at, [(layout.ids[index], cuts[index]) for index in cuts])
    for index, choice in choices.items():
        entries = [cut.layout.ids[at] for at in Cut(cuts).blocks(index)]
        outlined.texts.append(replace(choice.outline, entries=entries))
        outlined.endings.extend(filter(None, [choice.ending]))
    return replace(cut, outlined=outlined)


def _can_mark(planned: Planned, theirs: Marking) -> bool:
    """A cut is of use only with a marker on it."""
    parsed = planned.parsed
    if parsed.rules.control not in MARKED or parsed.hints.cache is False:
        return False
    if parsed.stateful or parsed.in_thread:
        return False
    return len(theirs.markers) < parsed.rules.max_markers and not theirs.explicit


def _cached(memory: Memory, planned: Planned) -> int:
    return planned.layout.tokens(max(editing.held(memory, planned), default=-1))


def _recalled(memory: Memory, planned: Planned) -> Cuts:
    ids, known = planned.layout.ids, memory.outlines.cuts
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
    if {split_of(layout, index), marker_on(layout.blocks[index])} & planned.paused:
        return False
    return planned.parsed.dialect.can_split(layout.request, index, layout.rules)


def _choose(memory: Memory, planned: Planned, index: int) -> Choice:
    parsed, layout = planned.parsed, planned.layout

    def is_live(prefix: int) -> bool:
        return memory.planner.tree.holds(prefix, editing.world_of(parsed), parsed.at)

    context = memory.keyed(
        layout.ids[index - 1] if index else layout.cache, layout.blocks[index].role
    )
    data = planned.text(index).encode()
    text, place = Prefixes(data, context, memory.keyed), _place(memory, planned, index)
    return choose_cuts(memory.outlines, text, place, _minimum(layout, index), is_live)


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
