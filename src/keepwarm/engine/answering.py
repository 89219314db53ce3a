"""From the third value to the record: the bill, and what it would have been without keepwarm."""

from keepwarm.accounting.price_overrides import region_of
from keepwarm.accounting.record import Flag, Record
from keepwarm.engine import settling
from keepwarm.engine.diagnosing import miss_of
from keepwarm.engine.own_markers import own_markers
from keepwarm.engine.projecting import project
from keepwarm.engine.services import Services
from keepwarm.engine.values import Answered, Planned
from keepwarm.formats import stated_cost
from keepwarm.formats.blocks import format_path
from keepwarm.formats.reply import Reply
from keepwarm.formats.usage import Usage

_REUSED = 8  # earlier turns have named the entries before these


def record_of(services: Services, answered: Answered) -> Record:
    """Never raises: after a fault, the record has what was known by then."""
    planned, parsed = answered.planned, answered.planned.parsed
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
        if planned.prompt is not None:
            _add_estimates(record, planned)
        if answered.reply is not None:
            _add_reply(record, answered, answered.reply)
        if services.settings.prompt_cache == "off" or _is_beyond_the_model(record, planned):
            record.projected = None
        elif record.usage and services.imagined_pings is not None:
            record.projected_ping_cost = services.imagined_pings.take_cost(parsed.account)
        if record.usage:
            record.own_markers = own_markers(planned, record.usage, services.memory.keyed)
        if answered.accepted and record.usage and Flag.CACHE_UNREPORTED not in record.flags:
            _name_entries(record, planned, record.usage)
            if Flag.UNBILLED not in record.flags:
                record.miss = miss_of(services, answered, record, record.usage)
    except Exception as error:
        services.notices.fault("A call's usage could not be read", error)
    return record


def _is_beyond_the_model(record: Record, planned: Planned) -> bool:
    """A shadowed call whose prompt is partly unseen. To project no saving would be a guess too."""
    unseen = Flag.SERVER_TOOLS in record.flags or planned.parsed.stateful
    return Flag.SHADOW in record.flags and unseen and not planned.parsed.relayed


def _add_estimates(record: Record, planned: Planned) -> None:
    dialect, rules, layout = planned.parsed.dialect, planned.parsed.rules, planned.view.layout
    record.estimated_input = layout.total
    record.estimated_read = layout.tokens(planned.expected.read) if planned.expected else 0
    record.shared_tokens = layout.tokens(planned.shared)
    apart = dialect.uncached_bytes(layout.request.document, rules)
    record.uncacheable_tokens = round(apart / rules.tokens.prose)
    record.markers = tuple(
        f"{format_path(dialect.path(layout.request, mark.index))} {mark.lifetime.name}"
        for mark in (planned.plan.marks if planned.plan else ())
    )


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
    if counts is None:
        record.reported_cost = stated_cost.of(reply, answered.headers)
        return
    counts.region = counts.region or region_of(parsed.endpoint.origin)
    counts.total_input = settling.total_input(counts, planned)
    # A server tool's own writes are of the default lifetime, whatever the markers asked for.
    default = parsed.rules.lifetimes[0].name
    asked = settling.lifetimes_asked(planned) or [default]
    assumed = default if counts.server_tools and counts.write_by_ttl else asked[-1]
    unsplit = counts.write > sum(counts.write_by_ttl.values())
    guessed = unsplit and (bool(counts.write_by_ttl) or set(asked) != {default})
    if unsplit and not counts.write_by_ttl and len(set(asked)) > 1:
        counts.write_by_ttl = settling.split_by_markers(counts, planned)
    usage = record.enter(counts, assumed)
    writes = planned.expected.writes if planned.expected and answered.accepted else ()
    shorter = writes and writes[-1].lifetime.name != default and default in usage.cache_write_by_ttl
    if guessed:
        record.flags += (Flag.TTL_ASSUMED,)
    elif shorter and not (counts.server_tools or counts.impossible):
        record.flags += (Flag.TTL_SHORTER,)
    project(record, answered, usage)


def _name_entries(record: Record, planned: Planned, usage: Usage) -> None:
    """So that the ledger can tell, later, which writes were never read."""
    expected, layout = planned.expected, planned.view.layout
    if expected is None:
        return
    if usage.cache_read:
        read = [at for at in planned.view.held if at <= expected.read][-_REUSED:]
        record.reused = tuple(f"{layout.ids[at]:016x}" for at in read)
    covered, cached = usage.cache_read, usage.cache_read + usage.cache_write
    for mark in expected.writes if usage.cache_write else ():
        end = round(layout.tokens(mark.index) * usage.total_input / max(layout.total, 1))
        end = cached if mark is expected.writes[-1] else min(end, cached)
        if end > covered and (mark.index > expected.read or not usage.cache_read):
            record.wrote[f"{layout.ids[mark.index]:016x}"] = end - covered
            covered = end
