"""Lays a request out, writes edits into it, and names each kind so that it can be switched off."""

from msgspec.structs import replace

from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.cache.tree import World
from keepwarm.engine.memory import Memory
from keepwarm.engine.trust import Edits
from keepwarm.engine.values import Parsed, Planned
from keepwarm.formats.base import REQUEST_MARKER_PATH, Dialect
from keepwarm.formats.blocks import Block, Kind, Request
from keepwarm.formats.document import Document, Path
from keepwarm.formats.reader import HEAD_BYTES, Keyed
from keepwarm.planning.places import Sender
from keepwarm.providers.rules import Control, Lifetime, Routing, Rules

SPLIT = "split of the system text"
MESSAGE_SPLIT = "split of a message"
TOOL_ORDER = "order of the tools"
OPENING = "opening line moved behind the system text"
CACHE_KEY = "cache key"
SESSION_HEADER = "session header"
STREAM_USAGE = "request for stream usage"
DIAGNOSTICS = "request for cache diagnostics"
LONG_LIFETIME = "longer lifetime"
RETIMING = "new lifetime for the caller's marker"
REPLACING = "removal of the caller's markers"
EXPLICIT_MODE = "explicit mode"
REQUEST_MARKER = "marker on the request"

_ROLES = ("system", "user", "assistant", "tool")
_MOST_MARKERS = 32  # far more than any provider takes, and each one is weighed


def marker_on(block: Block) -> str:
    return f"marker on {_describe(block)}"


def note_after(block: Block) -> str:
    return f"lines moved to after {_describe(block)}"


def _describe(block: Block) -> str:
    # These names are stored, and any other role is the caller's own text.
    return f"{block.role} {block.kind}" if block.role in _ROLES else block.kind


# Laying out


def lay_out(
    memory: Memory, parsed: Parsed, document: Document, paused: Edits = frozenset()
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
    sender = Sender.of(layout, parsed.account, memory.keyed)
    return memory.planner.measure(layout, sender, is_whole=not parsed.stateful)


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


def with_prompt(memory: Memory, planned: Planned, document: Document) -> Planned:
    """After an edit that changes the prompt's blocks."""
    layout = lay_out(memory, planned.parsed, document, planned.paused)
    return replace(planned, document=document, prompt=layout)


def world_of(parsed: Parsed) -> World:
    """The one whose cache it is planned for."""
    return World.PROJECTED if parsed.projects else World.REAL


def held(memory: Memory, planned: Planned) -> dict[int, Entry]:
    return memory.planner.held(planned.layout, world_of(planned.parsed), planned.parsed.at)


# Writing


def edited(planned: Planned, kind: str, document: Document) -> Planned:
    """`planned` itself if the edit changes nothing, or its kind is switched off."""
    if document is planned.document or kind in planned.paused:
        return planned
    return replace(planned, document=document, edits=planned.edits | {kind})


def noted(planned: Planned, **steps: object) -> Planned:
    """Write an edit down, for a retry that has to repeat it."""
    if planned.recipe is None:
        return planned
    return replace(planned, recipe=replace(planned.recipe, **steps))


def can_retime(planned: Planned) -> bool:
    """Only if all of the caller's markers can be, or their order could end up illegal."""
    parsed, count = planned.parsed, len(planned.layout.theirs.markers)
    if parsed.in_thread:  # its other markers are on the server, or yet to come
        return False
    if parsed.rules.control not in (Control.MARKERS, Control.OPTIONAL_MARKERS):
        return False
    is_open = RETIMING not in planned.paused and count <= parsed.rules.max_markers
    return is_open and len(set(_their_paths(planned))) == count


def _their_paths(planned: Planned) -> list[Path]:
    dialect, theirs, request = planned.parsed.dialect, planned.layout.theirs, planned.layout.request
    paths = [dialect.marker_path(request, index) for index, _ in request.markers if index >= 0]
    if len(theirs.markers) > len(request.markers) and theirs.markers[0].index >= 0:
        paths.append(REQUEST_MARKER_PATH)
    return [path for path in paths if isinstance(request.document.get(*path), dict)]


def write_marking(planned: Planned) -> Planned:
    dialect, rules, layout = planned.parsed.dialect, planned.parsed.rules, planned.layout
    marking, theirs = planned.marking, layout.theirs
    document, edits = layout.request.document, set(planned.edits)

    def asked(lifetime: Lifetime | None) -> str | None:
        if lifetime is None or lifetime.name == rules.lifetimes[0].name:
            return None
        edits.add(LONG_LIFETIME)
        return lifetime.name

    taken = {marker.index for marker in theirs.markers}
    ours = [marker for marker in marking.markers if marker.index not in taken]
    retimed = [marker for marker in marking.markers if marker.index in taken]
    if retimed := retimed if tuple(retimed) != theirs.markers else []:
        edits.add(RETIMING)
        for path, marker in zip(_their_paths(planned), retimed, strict=True):
            document = dialect.retime(document, path, marker.lifetime.name)
    inherited = marking.lifetime if rules.control is Control.BREAKPOINTS else None
    for marker in reversed(ours):
        ttl = None if marker.lifetime == inherited else asked(marker.lifetime)
        document = dialect.mark(document, layout.request, marker.index, ttl, rules)
        edits.add(marker_on(layout.blocks[marker.index]))
    if rules.control is not Control.REQUEST_MARKER:
        if explicit := marking.explicit and not theirs.explicit:
            edits.add(EXPLICIT_MODE)
        ttl = None if theirs.lifetime else asked(marking.lifetime)
        document = dialect.set_options(document, ttl=ttl, explicit=explicit)
    elif marking.lifetime and theirs.lifetime is None:
        document = dialect.mark_request(document, asked(marking.lifetime))
        edits.add(REQUEST_MARKER)
    places = ([(m.index, m.lifetime.name) for m in each] for each in (ours, retimed))
    planned = replace(planned, document=document, edits=frozenset(edits))
    return noted(planned, marks=next(places), retimed=next(places))


# Keys that steer calls with a common prefix to the machine that holds it


def route(memory: Memory, planned: Planned) -> Planned:
    parsed, rules, layout = planned.parsed, planned.parsed.rules, planned.layout
    if rules.routing is Routing.NONE:
        return planned
    if parsed.stateful:  # the prefix is out of sight, so only its earlier key is any use
        key = parsed.conversation.key
    elif rules.routing is Routing.PREFIX_KEY:
        name = prefix_name(layout, planned.stable, memory.keyed)
        key = memory.conversations.key_for(name, parsed.conversation, parsed.at)
    else:
        key = session_name(layout, parsed.hints.session, parsed.account, memory.keyed)
    if key is None:
        return planned
    header = rules.session_header
    if rules.routing is not Routing.SESSION_HEADER or header is None:
        keyed = edited(planned, CACHE_KEY, parsed.dialect.set_key(planned.json, key))
        return planned if keyed is planned else replace(keyed, key=key)
    theirs = header.lower() in map(str.lower, parsed.headers)
    if theirs or parsed.dialect.has_session(planned.json) or SESSION_HEADER in planned.paused:
        return planned
    edits = planned.edits | {SESSION_HEADER}
    return replace(planned, key=key, headers={**planned.headers, header: key}, edits=edits)


def prefix_name(layout: Layout, stable: int | None, keyed: Keyed) -> str:
    """A name for how the prompt opens.

    It covers less than any provider's minimum, so that requests which could share a cache
    entry always share a name, whatever changes further on.
    """
    opening = layout.messages.start if stable is None else stable + 1
    heads: list[int] = []
    for block in layout.blocks[: opening or 1]:
        heads.append(block.head)
        if block.size >= HEAD_BYTES:
            break
    return f"kw-{keyed(layout.cache, heads):016x}"


def session_name(layout: Layout, session: str | None, account: int, keyed: Keyed) -> str:
    """A name that every worker derives alike for all of a conversation's turns."""
    first = [block.chain for block in layout.blocks[layout.messages.start :][:1]]
    return f"kw-{keyed(account, session or first):016x}"
