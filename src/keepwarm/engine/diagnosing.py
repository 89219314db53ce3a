"""Hands a call to `misses`, which finds the cause."""

from functools import lru_cache

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.accounting.record import Flag, Record
from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import World
from keepwarm.engine import fingerprinting
from keepwarm.engine.services import Services
from keepwarm.engine.values import Answered, Compared, Planned
from keepwarm.formats.base import MARKED
from keepwarm.formats.blocks import Kind
from keepwarm.formats.usage import Usage
from keepwarm.misses.case import Case
from keepwarm.misses.causes import diagnose
from keepwarm.misses.fixes import KEY_MOVED, fix_for
from keepwarm.misses.loss import pricer
from keepwarm.misses.recent import SentRequest
from keepwarm.providers.names import identify

_NOW_MOVED = (
    "stabilize has just moved or cut this text, to cache what does not change. That costs one "
    "miss, and needs no change from you."
)


def accept(services: Services, planned: Planned) -> Compared:
    """Call this when the reply begins, before the call's own entries are believed in."""
    parsed, layout, memory, decision = (
        planned.parsed,
        planned.layout,
        services.memory,
        planned.decision,
    )
    assert decision is not None
    in_time = services.clock() - parsed.at <= services.settings.hold_parallel_seconds
    if parsed.projects and services.settings.hold_parallel and in_time:
        memory.planner.project_again(decision)
    new = (at for at in decision.real.bill.kept if at not in decision.real.held)
    raced = max(
        (at for at in new if memory.planner.tree.holds(layout.ids[at], World.REAL, parsed.at)),
        default=-1,
    )
    sent = SentRequest(
        record=parsed.id,
        conversation=parsed.conversation.id,
        at=parsed.at,
        model=parsed.model,
        dialect=parsed.dialect,
        blocks=layout.blocks,
        sections=(layout.tools, layout.system, layout.messages),
        settings=layout.request.settings,
        request=layout.request,
        size=len(parsed.body),
        key=planned.key or parsed.dialect.cache_key(layout.request.document),
        stateful=parsed.stateful,
    )
    if planned.repairs and parsed.prompt is not None:
        sent.as_written = memory.recent.keep_system_text(parsed.layout.request, parsed.dialect)
    sibling = None
    if parsed.before is None and not parsed.stateful:
        sibling = memory.recent.sibling(sent, parsed.account, decision.question.sender.application)
    return Compared(sent, sibling, raced, fingerprinting.earlier(memory, planned, sent))


def miss_of(services: Services, answered: Answered, record: Record, usage: Usage) -> Miss | None:
    planned, accepted, reply = answered.planned, answered.compared, answered.reply
    parsed, decision, thread = planned.parsed, planned.decision, planned.parsed.thread
    if (
        not (accepted and reply and decision)
        or parsed.hints.cache is False
        or Flag.SERVER_TOOLS in record.flags
    ):
        return None
    case = Case(
        at=parsed.at,
        layout=planned.layout,
        dialect=parsed.dialect,
        model=parsed.model,
        before=parsed.before,
        rewritten=parsed.rewritten,
        sibling=accepted.sibling,
        earlier=accepted.earlier,
        as_written=parsed.layout if planned.repairs else None,
        moved=[repair.text for repair in planned.repairs if repair.kind is Flag.LINES_MOVED],
        served_model=reply.model,
        stateful=parsed.stateful,
        in_thread=parsed.in_thread,
        # In a thread that was not seen from its start, there may be a marker on the request.
        marked=bool(planned.marking.markers) or thread is None or thread.automatic,
        shared=decision.shared,
        shared_at=decision.shared_at,
        written=decision.real.written,
        raced=accepted.raced,
        expected=None if parsed.stateful else decision.real.bill,
        key=accepted.sent.key,
        key_is_ours=planned.key is not None,
        knows_model=_is_known(services.catalog.resolve(parsed.model)[0]),
        providers_reason=reply.miss_reason,
    )
    memory = services.memory
    if (miss := diagnose(case, usage, memory.recent, memory.fingerprints)) is None:
        return None
    editing = parsed.endpoint.edits and Flag.SHADOW not in planned.flags
    markable = _is_markable(planned.layout, decision.shared)
    miss.fix = fix_for(miss, parsed.rules, services.settings, editing=editing, markable=markable)
    if planned.key and miss.path and miss.path == parsed.dialect.key_field:
        miss.fix = KEY_MOVED
    if miss.cause is Cause.SYSTEM_CHANGED and planned.repairs and not miss.spans:
        miss.fix = _NOW_MOVED
    miss.price = pricer(record, usage, miss.lost_tokens)
    return miss


def _is_markable(layout: Layout, shared: int) -> bool:
    """False where the repeated prefix ends in text that needs a marker and can take none."""
    if shared < 0 or layout.rules.control not in MARKED:
        return True
    return layout.blocks[shared].markable or layout.blocks[shared].kind is not Kind.TEXT


@lru_cache(maxsize=64)
def _is_known(model: str) -> bool:
    return identify(model).family is not None
