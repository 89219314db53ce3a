"""Counts background calls, whose work goes on at the provider after the first reply.

Such a call gets a pending row. The request that later fetches the result completes that row.
"""

from msgspec.structs import replace

from keepwarm.accounting.record import Flag, Record
from keepwarm.engine.budgeting import Hold
from keepwarm.engine.hinting import Hints
from keepwarm.engine.once import count_once, note_begun, progress
from keepwarm.engine.services import Services
from keepwarm.engine.values import Parsed
from keepwarm.formats.reply import Reply

# What only the call that began it knows.
_FROM_THE_START = (
    *("at", "model", "account", "conversation", "session", "tenant", "label", "streamed"),
    *("site", "framework", "markers", "estimated_input", "estimated_read", "shared_tokens"),
)
_FROM_ANY_REQUEST = ("id", "provider", "profile", "dialect", "status", "simulated", "prices")


def is_final(reply: Reply, record: Record) -> bool:
    """Work that is queued, running or just cancelled may show zeros, or a count so far."""
    has_usage = bool(record.usage and record.usage.total_input + record.usage.output)
    has_failed = bool(reply.refused and reply.id)
    return reply.complete and not reply.running and (has_usage or has_failed)


def as_pending(record: Record) -> Record:
    """The row that stands for the call until its usage is read, which may be never."""
    known = {name: getattr(record, name) for name in (*_FROM_THE_START, *_FROM_ANY_REQUEST)}
    return Record(flags=(*record.flags, Flag.PENDING), **known)


def begin(services: Services, parsed: Parsed, pending: Record, hold: Hold | None) -> None:
    """Leave the call's row and its hold where any process can finish them."""
    try:
        if hold is not None:
            services.budgeting.assess(parsed, pending, hold.bounds.likely)
            hold.leave(pending.id, pending)
        services.hold_place(pending)
        note_begun(services, parsed, pending)
    except Exception as error:
        services.notices.fault("A background call has no row yet", error)


def end(services: Services, parsed: Parsed, record: Record) -> None:
    count_once(services, [(parsed, record)])
    services.budgeting.release(parsed, record.id)


def on_behalf_of(parsed: Parsed, begun: Record) -> Parsed:
    """A later request, with the payer of the call that began the work."""
    hints = Hints(session=begun.session, tenant=begun.tenant, label=begun.label)
    return replace(parsed, hints=hints, account=int(begun.account, 16), at=begun.at)


def collect(services: Services, parsed: Parsed, record: Record, reply: Reply) -> None:
    """A later request has found the work over. An ordinary call was counted at once."""
    begun, is_background = None, False
    try:
        is_background, is_counted = progress(services, parsed, record)
        if is_counted or (reply.background is False and not is_background):
            return
        with services.memory.lock:
            begun = services.memory.begun.get(record.id)
        if begun := begun or services.find_row(record.id):
            parsed = on_behalf_of(parsed, begun)
            _join(begun, record, services.clock())
    except Exception as error:
        services.notices.fault("A background call was counted without its hints", error)
    if not is_final(reply, record):  # it can cost no more, and its usage may never come
        services.budgeting.release(parsed, record.id, keep_estimate=True)
    elif begun is not None or is_background or reply.background:
        end(services, parsed, record)


def _join(begun: Record, record: Record, now: float) -> None:
    for name in _FROM_THE_START:
        setattr(record, name, getattr(begun, name) or getattr(record, name))
    record.seconds = max(0.0, now - begun.at)
    outdated = Flag.PENDING, Flag.ESTIMATED, Flag.RECORDED_BY_PROXY
    lasting = (flag for flag in begun.flags if flag not in outdated)
    record.flags = tuple(dict.fromkeys((*lasting, *record.flags)))
    if Flag.SHADOW in record.flags:  # the prompt is gone, and to project no saving would be a guess
        record.projected = None
