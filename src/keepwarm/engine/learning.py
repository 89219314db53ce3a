"""What a call teaches: some lessons when the provider accepts it, and more from the reply."""

from msgspec.structs import replace

from keepwarm.accounting.record import Flag, Record
from keepwarm.cache.conversations import Followed, sketch
from keepwarm.cache.tree import World
from keepwarm.engine import fingerprinting, rollout, signed
from keepwarm.engine.edits import Edited
from keepwarm.engine.keepalive.pinging import daily_cap
from keepwarm.engine.memory import Memory
from keepwarm.engine.services import Services
from keepwarm.engine.stabilize.drift import Drifted
from keepwarm.engine.values import Answered, Compared, Parsed, Planned
from keepwarm.formats.reply import Reply
from keepwarm.planning import lessons
from keepwarm.planning.decisions import Decision
from keepwarm.providers.rules import Control


def learn_from_request(services: Services, planned: Planned, compared: Compared | None) -> None:
    """The reply has begun, so the provider took the request and its entries can be read."""
    memory, parsed, layout = services.memory, planned.parsed, planned.layout
    memory.trust.accept(layout.cache, planned.kinds)
    if planned.rejected:
        scope = layout.cache, parsed.conversation.id, layout.prompt
        # Not the endpoint's URL: some gateways take their key in the path.
        names = parsed.endpoint.name, parsed.model
        memory.tell(memory.trust.blame(*scope, planned.rejected, parsed.at, *names))
    if (decision := planned.decision) is None:
        return
    if compared is None:  # a ping or a warming request says nothing about the traffic
        worlds = {World.REAL, World.PROJECTED} & {*decision.options}
        entries = {world: decision.options[world].entries(parsed.at) for world in worlds}
        memory.tell(lessons.Accepted(parsed.at, decision.question.sender, entries))
        return
    sender, projected = decision.question.sender, decision.options.get(World.PROJECTED)
    cap = daily_cap(services, parsed) if projected and projected.pings else 0
    memory.tell(lessons.accepted(decision, memory.planner.application(sender).reliability, cap))
    memory.recent.keep(compared.sent, parsed.account, parsed.owner, sender.application)
    _follow(memory, planned)
    if planned.watched and (found := memory.drift.compare(planned.watched, parsed.conversation.id)):
        memory.tell(Drifted(parsed.at, found))
    if planned.outlined is not None:
        memory.tell(planned.outlined)
    tries = [(parsed.prompt_name(), planned.repeated)] if _may_be_retried(services, parsed) else []
    forms = signed.forms_of(memory, planned) if parsed.rules.binds_thinking else []
    if tries or forms:
        memory.tell(Edited(parsed.at, tries, forms))


def _may_be_retried(services: Services, parsed: Parsed) -> bool:
    """Whether its reply may offer a token for a retry, which would have to repeat its edits."""
    is_claude = parsed.rules.control is Control.MARKERS or parsed.rules.binds_thinking
    is_stabilized = bool(services.settings.stabilize) and parsed.dialect.offers_tokens
    return (is_claude or is_stabilized) and parsed.endpoint.edits and bool(parsed.layout.messages)


def _follow(memory: Memory, planned: Planned) -> None:
    parsed, own, conversation = planned.parsed, planned.parsed.layout, planned.parsed.conversation
    conversation.key = planned.key or conversation.key
    draw = rollout.draw(memory, parsed) if 0 < parsed.endpoint.rollout < 1 else None
    lesson = Followed(parsed.at, replace(conversation, stored=(), thread=None), draw=draw)
    if own.messages and not parsed.stateful:
        tail, sketched = own.blocks[-1].chain ^ parsed.owner, sketch(own, parsed.owner)
        lesson = replace(lesson, tail=tail, found_at=parsed.found_at, sketch=sketched)
    memory.tell(lesson)


def learn_from_reply(
    memory: Memory, answered: Answered, record: Record, billed: lessons.Billed | None
) -> None:
    planned, reply, compared = answered.planned, answered.reply, answered.compared
    if billed is not None:
        memory.tell(billed)
    if (decision := planned.decision) is None:
        return
    memory.planner.in_flight.discard(decision)
    if compared is None or reply is None:
        return
    compared.sent.reply = reply.id
    _note_ways_back(memory, planned, decision, reply)
    memory.tell(fingerprinting.lesson_of(memory, answered, compared.sent, record))
    if (usage := record.usage) and not {Flag.CACHE_UNREPORTED, Flag.SERVER_TOOLS} & {*record.flags}:
        compared.sent.tokens = usage.total_input
        if not decision.real.bill.is_free:
            compared.sent.cached = usage.cache_read + usage.cache_write


def _note_ways_back(memory: Memory, planned: Planned, decision: Decision, reply: Reply) -> None:
    """A later request may redeem this reply's tokens, hold its thinking or name its id."""
    parsed, document = planned.parsed, planned.layout.request.document
    if reply.tokens and parsed.layout.messages:
        # Equal prompts can have had different edits, and a token tells them apart.
        prompt = parsed.prompt_name()
        names = (prompt ^ memory.keyed(parsed.account, token) for token in reply.tokens)
        memory.tell(Edited(parsed.at, [(name, planned.repeated) for name in names]))
    if reply.signature:
        signed.learn_signature(memory, planned, reply.signature)
    if reply.id and parsed.dialect.stores_reply(document):
        # A request that continues from this reply has these prefixes, though it shows none.
        stored = () if parsed.stateful else tuple(v.prefix for v in decision.visits if v.contexts)
        conversation = replace(parsed.conversation, stored=stored, thread=parsed.thread)
        for reply_id in filter(None, (reply.id, parsed.dialect.continues(document))):
            memory.tell(Followed(parsed.at, conversation, memory.keyed(parsed.account, reply_id)))
