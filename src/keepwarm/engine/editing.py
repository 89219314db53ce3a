"""Applies edits to a request, and builds its `Layout`, before them and after."""

from msgspec.structs import replace

from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.cache.tree import World
from keepwarm.engine.edits import Applied, Edit, Planned, marker_on
from keepwarm.engine.memory import Memory
from keepwarm.engine.trust import EditKinds
from keepwarm.engine.values import Parsed
from keepwarm.formats import rewriting
from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Block, Kind, Request
from keepwarm.formats.document import Document
from keepwarm.planning.places import Caller
from keepwarm.providers.rules import Control, Rules

_MOST_MARKERS = 32  # far more than any provider takes, and each one is weighed


def apply(memory: Memory, planned: Planned, *edits: Edit) -> Planned:
    """Make the edits in order, and add them to the plan's list."""
    for edit in edits:
        before = planned
        if edit.needs_layout:
            rewriting.keep_reading(before.layout.request)
        planned = edit.apply(before, memory.reader)
        has_changed = planned.document is not before.document or planned.headers != before.headers
        if has_changed and edit.needs_layout:
            planned = laid_out(memory, planned)
        kinds = edit.kinds(before) if has_changed else set()
        applied = Applied(edit, before.layout, kinds, edit.describe(before))
        planned = replace(planned, applied=(*before.applied, applied))
    return planned


def offer(memory: Memory, planned: Planned, edit: Edit) -> Planned:
    """Make the edit, unless its kind is switched off."""
    is_off = planned.paused and planned.paused & edit.kinds(planned)
    return planned if is_off else apply(memory, planned, edit)


def laid_out(memory: Memory, planned: Planned) -> Planned:
    return replace(planned, prompt=lay_out(memory, planned.parsed, planned.json, planned.paused))


def first_turns(memory: Memory, planned: Planned, turns: int) -> Planned:
    """The request as it was when the caller had sent only so many messages."""
    run = planned.layout.request.runs[-1]
    later = len(planned.parsed.layout.request.runs[-1].items) - turns
    if later <= 0:
        return planned
    document = planned.json.splice(run.path, len(run.items) - later, len(run.items), [])
    return laid_out(memory, replace(planned, document=document))


def lay_out(
    memory: Memory, parsed: Parsed, document: Document, paused: EditKinds = frozenset()
) -> Layout:
    dialect, rules, thread = parsed.dialect, parsed.rules, parsed.thread

    def accepts(block: Block) -> bool:
        if paused and marker_on(block) in paused:
            return False
        # A marker on a thread's tools or system text stays there for good. It would take a slot
        # that a later turn of the caller's may need, and no resend could free it.
        if parsed.in_thread and (block.kind is Kind.TOOL or block.role == "system"):
            return False
        return dialect.accepts(block, rules) and (thread is None or thread.accepts(block))

    request = memory.reader.read(dialect, document, rules)
    layout = Layout(
        request,
        rules,
        keyed=memory.keyed,
        cache=memory.keyed(parsed.account, dialect.name, parsed.model),
        accepts=accepts,
        theirs=marking_in(dialect, request, rules),
        apart=round(dialect.uncached_bytes(document, rules) / rules.tokens.prose),
    )
    caller = Caller.of(layout, parsed.account, memory.keyed)
    return memory.planner.measure(layout, caller, is_whole=not parsed.stateful)


def marking_in(dialect: Dialect, request: Request, rules: Rules) -> Marking:
    chosen, found = dialect.request_lifetime(request.document), request.markers[-_MOST_MARKERS:]
    markers = [Marker(index, rules.lifetime(ttl or chosen)) for index, ttl in found]
    if (ttl := dialect.request_marker(request.document)) is not None:
        if rules.control is Control.REQUEST_MARKER:
            chosen = ttl
        else:  # it lands on the last block that can take it, and uses up a slot
            last = (
                at for at in reversed(range(len(request.blocks))) if request.blocks[at].markable
            )
            markers.append(Marker(next(last, -1), rules.lifetime(ttl)))
    markers.sort(key=lambda marker: marker.index)
    lifetime = None if chosen is None else rules.lifetime(chosen)
    return Marking(tuple(markers), lifetime, bool(dialect.is_explicit(request.document)))


def world_of(parsed: Parsed) -> World:
    """The one whose cache it is planned for."""
    return World.PROJECTED if parsed.projects else World.REAL


def held(memory: Memory, planned: Planned) -> dict[int, Entry]:
    return memory.planner.held(planned.layout, world_of(planned.parsed), planned.parsed.at)
