"""Makes a finished call's record: its usage, and what other ways of sending it would have used.

The baseline is the usage of the caller's own request. The projection is the usage with keepwarm
fully on. Both come from `cache/bill.py`, with the lengths that the real bill has shown.
"""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.record import Flag, OwnMarkers, Record
from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Layout, Marker
from keepwarm.cache.tree import World
from keepwarm.engine.diagnosing import MISCOUNTED, Compared, miss_of
from keepwarm.engine.edits import Planned
from keepwarm.engine.services import Services
from keepwarm.formats.blocks import format_path
from keepwarm.formats.reader import Keyed
from keepwarm.formats.reply import Counts, Reply, Usage, is_replayed, stated_cost
from keepwarm.planning.decisions import (
    Billed,
    Decision,
    Option,
    booked,
    checked,
    is_alike,
    recounted,
)
from keepwarm.providers.rules import Lifetime

_NAME = 2**48 - 1  # short in JSON, and still rare to meet twice in a ledger
# Blocks named at each end of what is new, where later requests tend to part from it.
_FIRST, _LAST = 3, 10
_REUSED = 8  # earlier turns have named the entries before these
_ESTIMATE_ERROR = 1.3  # the factor by which a length that is estimated from bytes may be out
_UNCACHED_TAIL = 16  # tokens, at most, that follow an entry at the end of the prompt
_NEAR = 0.05  # an estimate cannot tell on which side of the minimum a prefix this near to it lies


class Answered(Struct, frozen=True, kw_only=True):
    """How the call ended."""

    planned: Planned
    seconds: float
    status: int | None  # None if no reply began
    headers: Mapping[str, str]
    unsent: bool
    compared: Compared | None  # None unless it is a call of the program's, and was accepted
    reply: Reply | None  # None unless the status was a success
    streamed: bool
    size: int  # of the reply


def record_of(services: Services, answered: Answered) -> tuple[Record, Billed | None]:
    """Never raises: after a fault, the record has what was known by then."""
    planned, parsed, lesson = answered.planned, answered.planned.parsed, None
    repairs = dict.fromkeys(repair.kind for repair in planned.repairs)
    record = Record(
        id=parsed.id,
        at=parsed.at,
        kind=parsed.kind,
        provider=parsed.endpoint.name,
        profile=parsed.endpoint.profile,
        dialect=parsed.dialect.name,
        model=parsed.model,
        account=f"{parsed.account:016x}",
        conversation=parsed.conversation.id,
        session=parsed.hints.session or parsed.conversation.id,
        tenant=parsed.hints.tenant,
        label=parsed.hints.label,
        site=parsed.hints.site,
        framework=parsed.hints.framework,
        status=answered.status,
        simulated="x-keepwarm-simulated" in answered.headers,
        flags=(*parsed.flags, *planned.flags, *repairs),
        seconds=answered.seconds,
        trace=parsed.trace,
        request=parsed.body if services.settings.capture and parsed.kind != "ping" else None,
        prices=services.prices,
    )
    if not answered.unsent and services.budgeting.proxy_keeps(parsed, "ledger"):
        record.flags += (Flag.RECORDED_BY_PROXY,)
    try:
        if (decision := planned.decision) is not None:
            _add_estimates(record, planned, decision)
        if answered.reply is not None:
            _add_reply(record, answered, answered.reply)
        if (usage := record.usage) is not None:
            record.baseline = usage
            record.projected = None if services.settings.prompt_cache == "off" else usage
            if decision is not None and Flag.REPLAYED not in record.flags:
                lesson = _compare(services, answered, decision, record, usage)
    except Exception as error:
        services.notices.fault("A call's usage could not be read", error)
    return record, lesson


def _add_estimates(record: Record, planned: Planned, decision: Decision) -> None:
    layout, theirs = planned.layout, {marker.index for marker in planned.layout.theirs.markers}
    record.estimated_input = layout.total
    record.estimated_read = layout.tokens(decision.real.bill.read)
    record.shared_tokens = layout.tokens(decision.shared)
    record.uncacheable_tokens = planned.parsed.layout.apart
    record.markers = tuple(
        f"{format_path(planned.parsed.dialect.path(layout.request, at))} {marker.lifetime.name}"
        for marker in planned.marking.markers
        if (at := marker.index) not in theirs
    )


# What the reply says, and what it leaves open


def _add_reply(record: Record, answered: Answered, reply: Reply) -> None:
    planned, parsed = answered.planned, answered.planned.parsed
    record.streamed = answered.streamed
    record.partial = not reply.complete
    counts = parsed.dialect.bill(reply, answered.headers, parsed.document)
    record.served_model = reply.model
    record.model = record.model or reply.model or ""
    record.served_by = reply.served_by
    record.service_tier = reply.service_tier
    record.raw_usage = reply.usage or None
    if is_replayed(answered.headers):
        record.usage, record.reported_cost, record.partial = Usage(), Decimal(0), False
        record.flags += (Flag.REPLAYED,)
        return
    if counts is None:
        record.reported_cost = stated_cost(reply, answered.headers)
        return
    counts.region = counts.region or parsed.endpoint.region
    if _is_counted_otherwise(counts, planned):
        counts.total_input += counts.doubt
        record.flags += (Flag.INPUT_INFERRED,)
    real = planned.decision.real if planned.decision else None
    default = parsed.rules.lifetimes[0].name
    asked = (real and _lifetimes_asked(real)) or [default]
    # A server tool's own writes are of the default lifetime, whatever the markers asked for.
    assumed = default if counts.server_tools and counts.write_by_ttl else asked[-1]
    is_unsplit = counts.write > sum(counts.write_by_ttl.values())
    is_guessed = is_unsplit and (bool(counts.write_by_ttl) or set(asked) != {default})
    if real and is_unsplit and not counts.write_by_ttl and len(set(asked)) > 1:
        counts.write_by_ttl = _split_by_markers(counts, real)
    usage = record.enter(counts, assumed)
    is_shorter = asked[-1] != default and default in usage.cache_write_by_ttl
    if is_guessed:
        record.flags += (Flag.TTL_ASSUMED,)
    elif is_shorter and answered.compared and not (counts.server_tools or counts.impossible):
        record.flags += (Flag.TTL_SHORTER,)


def _is_counted_otherwise(counts: Counts, planned: Planned) -> bool:
    """Whether the host has put cached tokens in its input count, or left them out, unusually."""
    parsed, layout = planned.parsed, planned.prompt
    if not (counts.doubt and parsed.rules.input_count_varies) or counts.server_tools:
        return False
    usual = counts.total_input
    gross, net = sorted((usual, usual + counts.doubt))
    # An estimate cannot tell two lengths apart that are near each other, or measure an image.
    if layout and net > 1.5 * gross and not (parsed.stateful or layout.opaque(layout.last)):
        nearer = min(net, gross, key=lambda total: _apart(total, layout.total))
        if _apart(nearer, layout.total) <= _ESTIMATE_ERROR:
            return nearer != usual
    cached = net - gross
    if usual == gross:  # a little too many cached tokens is a slip, and gets clamped
        return cached > 2 * gross
    # It would be a rare chance for new tokens to outnumber the cached ones by so few.
    return gross - cached <= _UNCACHED_TAIL


def _lifetimes_asked(real: Option) -> list[str]:
    """By the markers that were sent, and by the one that the provider adds to them."""
    markers = [*real.marking.markers, *real.bill.writes[-1:]]
    lifetimes = [each.lifetime for each in markers] or filter(None, [real.marking.lifetime])
    return [lifetime.name for lifetime in lifetimes]


def _split_by_markers(counts: Counts, real: Option) -> dict[str, int]:
    """Writes begin where the read ended, and each stretch lasts as the marker that ends it asks."""
    covered, end = counts.read or 0, (counts.read or 0) + counts.write
    uncached = counts.total_input - end
    usage = Usage(uncached=uncached, cache_read=covered, cache_write_by_ttl={"": counts.write})
    layout, by_ttl = recounted(real, usage), dict[str, int]()
    for marker in real.marking.markers:
        reached = min(layout.tokens(marker.index), end)
        # A read ends where an entry does, so a marker this near to it has written nothing.
        if reached > covered * 1.02 and layout.is_cacheable(marker.index):
            by_ttl[marker.lifetime.name] = by_ttl.get(marker.lifetime.name, 0) + reached - covered
            covered = reached
    return by_ttl


def _apart(one: float, other: float) -> float:
    return max(one, other) / max(min(one, other), 1)


# The same call in other worlds


def _compare(
    services: Services, answered: Answered, decision: Decision, record: Record, usage: Usage
) -> Billed | None:
    planned, parsed = answered.planned, answered.planned.parsed
    if parsed.kind == "ping":
        if parsed.projects:
            record.projected = Usage()  # the projection has pings of its own, for both groups
        lesson = booked(decision, Usage(), {World.REAL: usage})
        expected = usage.total_input - decision.real.layout.apart
        return replace(lesson, read=min(1, usage.cache_read / max(expected, 1)))
    if not parsed.stateful:
        record.own_markers = own_markers(planned, decision, usage, services.memory.keyed)
    if answered.compared is None:
        return None
    layout = recounted(decision.real, usage)
    if parsed.relayed:  # what was sent on is the proxy's to know
        lesson = booked(decision, usage, {World.REAL: usage})
    elif parsed.stateful or Flag.SERVER_TOOLS in record.flags:
        record.baseline = _baseline_if_unseen(planned, decision, usage)
        if Flag.SHADOW in record.flags:  # to project no saving would be a guess too
            record.projected = None
        lesson = booked(decision, record.baseline, {World.REAL: usage})
    else:
        lesson = _model(services, planned, decision, record, usage, layout)
    if Flag.CACHE_UNREPORTED not in record.flags and Flag.UNBILLED not in record.flags:
        record.miss = miss_of(
            services, planned, answered.compared, answered.reply, record, usage, layout
        )
    return None if Flag.UNBILLED in record.flags else lesson


def _baseline_if_unseen(planned: Planned, decision: Decision, usage: Usage) -> Usage:
    """The usage counts stored turns, or a server tool's inner ones, which no model here follows."""
    thread = planned.parsed.thread if planned.parsed.stateful else None
    own, is_marked = decision.options[World.OWN], bool(planned.marking.markers)
    if not is_marked or own.marking.markers or own.bill.kept:
        return usage
    read = min(usage.cache_read, thread.marked_tokens) if thread else 0
    return Usage(uncached=usage.total_input - read, cache_read=read, output=usage.output)


def _model(
    services: Services,
    planned: Planned,
    decision: Decision,
    record: Record,
    usage: Usage,
    layout: Layout,
) -> Billed:
    """Where the model sees no difference, as with a routing key, the bill stands for both.

    `layout` is the real request, with the lengths that its bill shows.
    """
    parsed, options, real = planned.parsed, decision.options, decision.real
    counted = {real.layout: layout}

    def lengths(option: Option) -> Layout:
        if option.layout not in counted:
            counted[option.layout] = option.layout.beside(real.layout, usage.total_input)
        return counted[option.layout]

    def expected(option: Option) -> Usage:
        return option.usage(lengths(option), usage.output)

    due = expected(real)

    def modelled(option: Option) -> Usage:
        if is_alike(option, real):
            return usage
        # An automatic cache reads on into a block, by an amount that only the bill shows.
        found = expected(option)
        is_near = abs(found.cache_read - due.cache_read) <= parsed.rules.step
        if is_near and option.bill.is_free and real.bill.is_free:
            more = lengths(option).total - usage.total_input
            return replace(usage, uncached=max(0, usage.uncached + more)) if more else usage
        return found

    # The projection takes edits to be accepted, so a rejection is an error of the model's.
    record.modelled = expected(decision.wanted) if planned.rejected else due
    own = modelled(options[World.OWN]) if parsed.endpoint.rollout > 0 else usage
    record.baseline = own = _read_up_to_note(planned, options[World.OWN], own, usage)
    ours = {World.REAL: usage}
    if (projected := options.get(World.PROJECTED)) is not None:
        record.projected = ours[World.PROJECTED] = modelled(projected)
        if record.projected is not usage:
            record.projected_otherwise = _near_minimum(projected, lengths(projected), usage.output)
        if pings := services.memory.planner.unrecorded_pings.pop(real.layout.cache, 0):
            record.projected_ping_cost = round(
                Decimal(pings * services.budgeting.token_price(parsed)), 12
            )
    lesson = booked(decision, own, ours)
    if Flag.TTL_SHORTER in record.flags:  # some gateways drop the lifetime
        entry = Entry(parsed.at, parsed.rules.lifetimes[0].seconds)
        lesson = replace(
            lesson, shortened=[(real.layout.ids[m.index], entry) for m in real.bill.writes]
        )
    if MISCOUNTED.intersection(record.flags):
        return lesson
    _name_entries(record, real, layout, usage)
    return checked(lesson, decision, usage, due.cache_read, list(counted.values()))


def projected_in(
    services: Services, answered: Answered, real: Record, own: Usage
) -> tuple[Record, Billed]:
    """A call that another engine made, as this one sees it in shadow. `own` is its baseline."""
    planned, record = answered.planned, replace(real, wrote={}, projected_ping_cost=None)
    assert planned.decision is not None
    layout = recounted(planned.decision.real, own)
    return record, _model(services, planned, planned.decision, record, own, layout)


def _read_up_to_note(planned: Planned, own: Option, modelled: Usage, usage: Usage) -> Usage:
    """An automatic cache would have read as far as the first line that `stabilize` moved."""
    if planned.note is None or not own.bill.is_free:
        return modelled
    layout, (index, characters) = own.layout, planned.note.taken_from
    read = layout.tokens(index - 1) + round(characters / layout.rules.tokens.prose * layout.scale)
    read = min(read - read % layout.rules.step, usage.cache_read, modelled.total_input)
    if read < max(layout.rules.minimum, modelled.cache_read):
        return modelled
    return Usage(uncached=modelled.total_input - read, cache_read=read, output=usage.output)


def _near_minimum(option: Option, layout: Layout, output: int) -> Usage | None:
    """The usage if a prefix that is near the minimum lies on its other side."""
    minimum, usual = layout.rules.minimum, option.usage(layout, output)
    lengths = (layout.tokens(marker.index) for marker in option.marking.markers)
    if any(abs(tokens - minimum) < _NEAR * minimum for tokens in lengths):
        for factor in 1 - _NEAR, 1 + _NEAR:
            other = layout.counted(layout.counts, layout.scale)
            other.rules = replace(layout.rules, minimum=round(minimum * factor))
            if (usage := option.usage(other, output)) != usual:
                return usage
    return None


def _name_entries(record: Record, real: Option, layout: Layout, usage: Usage) -> None:
    """Note the entries read and written, so that the ledger can find writes that go unread."""
    if usage.cache_read:
        read = [at for at in real.held if at <= real.bill.read][-_REUSED:]
        record.reused = tuple(f"{layout.ids[at]:016x}" for at in read)
    covered = usage.cache_read
    for index in real.bill.kept if usage.cache_write else ():
        end = min(layout.tokens(index), usage.cache_read + usage.cache_write)
        if end > covered and (index > real.bill.read or not usage.cache_read):
            record.wrote[f"{layout.ids[index]:016x}"] = end - covered
            covered = end


# What a row keeps so that its call can be replayed: counts, lifetimes and keyed names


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
        caller=(decision.question.caller.tools, decision.question.caller.opening),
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
