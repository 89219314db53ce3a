"""Leaves a fingerprint of each call, and finds those that a new call is to be compared with."""

from keepwarm.accounting.record import Flag, Record
from keepwarm.cache.conversations import resembles, sketch
from keepwarm.engine.memory import Memory
from keepwarm.engine.values import Answered, Planned
from keepwarm.misses.case import Earlier
from keepwarm.misses.fingerprints import (
    Fingerprint,
    Fingerprinted,
    bytes_through,
    extends,
    section_names,
)
from keepwarm.misses.recent import SentRequest

_MISCOUNTED = frozenset((Flag.CACHE_UNREPORTED, Flag.SERVER_TOOLS, Flag.CLAMPED, Flag.UNBILLED))
_MOST_TOKENS = 2**40  # a garbled count must not be too large to save


def earlier(memory: Memory, planned: Planned, sent: SentRequest) -> Earlier:
    parsed, layout, known = planned.parsed, planned.layout, memory.fingerprints
    last = known.latest.get(parsed.conversation.id)
    if last is None:
        if parsed.before is not None or parsed.stateful:
            return Earlier()
        return Earlier(
            sibling=known.named(_application(memory, planned, sent)),
            in_session=known.named(_session(memory, planned)),
        )
    if parsed.stateful:
        return Earlier(last if last.reply == parsed.stored else None)
    # One with more messages has the other's reply, whatever two machines' clocks say.
    if last.ended > parsed.at and len(layout.messages) <= last.messages:
        return Earlier()  # the two ran side by side
    if parsed.before is not None and parsed.before.record == last.record:
        return Earlier(last, parsed.rewritten)
    if parsed.before is not None and parsed.before.at > last.at:
        return Earlier()  # that one's reply has yet to end
    if not last.tail or extends(layout, last):
        return Earlier(last if last.tail else None)
    uncut = parsed.layout
    turn = uncut.previous_turn
    branches = turn is not None and parsed.found_at == uncut.blocks[turn].chain ^ parsed.owner
    return Earlier(last, not branches and resembles(last.sketch, uncut, parsed.owner))


def lesson_of(
    memory: Memory, answered: Answered, sent: SentRequest, record: Record
) -> Fingerprinted:
    planned, keyed, reply = answered.planned, memory.keyed, answered.reply
    parsed, layout = planned.parsed, planned.layout
    kept = (
        [*planned.decision.real.bill.kept.values()]
        if planned.decision and not parsed.stateful
        else []
    )
    whole = bool(layout.messages and not parsed.stateful)
    tokens, cached, is_exact = _counts(planned, record)
    size, sections = bytes_through(layout, len(layout.blocks) - 1), section_names(layout)
    fingerprint = Fingerprint(
        record=parsed.id,
        conversation=parsed.conversation.id,
        at=parsed.at,
        ended=parsed.at + answered.seconds,
        dialect=parsed.dialect.name,
        model=keyed(parsed.model),
        served_model=keyed(reply.model) if reply and reply.model else 0,
        key=keyed(sent.key),
        reply=keyed(parsed.account, reply.id) if reply and reply.id else 0,
        settings=sent.settings,
        sections=sections,
        messages=len(layout.messages),
        tail=layout.blocks[-1].chain if whole else 0,
        sketch=sketch(parsed.layout, parsed.owner) if whole else [],
        size=size,
        history=size - bytes_through(layout, layout.messages.start - 1),
        tokens=tokens,
        cached=cached,
        is_exact=is_exact,
        seconds=kept[-1] if kept else parsed.rules.lifetimes[0].seconds,
    )
    return Fingerprinted(
        at=parsed.at,
        fingerprint=fingerprint,
        names=[*_application(memory, planned, sent), *_session(memory, planned)] if whole else [],
        sections=memory.fingerprints.new_sections(layout, parsed.dialect, sections),
    )


def _counts(planned: Planned, record: Record) -> tuple[int, int, bool]:
    """Its tokens, those that it left in the cache, and whether the provider reported the latter."""
    usage, rules, decision = record.usage, planned.parsed.rules, planned.decision
    if usage is None or usage.total_input > _MOST_TOKENS or _MISCOUNTED.intersection(record.flags):
        return 0, 0, False
    reported = usage.cache_read + usage.cache_write
    if usage.cache_write or (decision and not decision.real.bill.is_free):
        return usage.total_input, reported, True
    noted = len(planned.note.text) / rules.tokens.prose if planned.note else 0
    kept = usage.total_input - record.uncacheable_tokens - round(noted)
    kept -= kept % rules.step
    return usage.total_input, max(reported, kept if kept >= rules.minimum else 0), False


def _application(memory: Memory, planned: Planned, sent: SentRequest) -> list[int]:
    """A deploy may change any one of its tools, its system text and that text's opening words."""
    layout, found = planned.layout, planned.decision.question.sender if planned.decision else None
    if found is None:
        return []
    tools, system = section_names(layout)
    names = [found.application, system and system ^ layout.cache, tools and tools ^ layout.cache]
    if ending := memory.recent.ending(sent):
        names.append(layout.cache ^ memory.keyed.of_bytes(ending.encode(errors="surrogatepass")))
    return list(filter(None, names))


def _session(memory: Memory, planned: Planned) -> list[int]:
    session, found = (
        planned.parsed.hints.session,
        planned.decision.question.sender if planned.decision else None,
    )
    return (
        [memory.keyed(planned.parsed.owner, found.application, session)]
        if session and found
        else []
    )
