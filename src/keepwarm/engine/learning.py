"""Turns a call into lessons for `Memory`: when the provider accepts it, and when its reply ends."""

from keepwarm.accounting.record import Record
from keepwarm.cache.conversations import Conversation, Followed
from keepwarm.cache.fingerprints import Fingerprint
from keepwarm.cache.tree import World
from keepwarm.engine import rollout, signed, trims
from keepwarm.engine.answering import Answered
from keepwarm.engine.diagnosing import Compared, with_reply
from keepwarm.engine.edits import Planned
from keepwarm.engine.memory import Memory
from keepwarm.engine.past_edits import Edited
from keepwarm.engine.services import Services
from keepwarm.engine.stabilize.drift import Drifted
from keepwarm.engine.values import Parsed
from keepwarm.formats.reply import Reply
from keepwarm.planning import decisions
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
        memory.tell(decisions.Accepted(parsed.at, decision.question.caller, entries))
        return
    caller, projected = decision.question.caller, decision.options.get(World.PROJECTED)
    price = services.budgeting.token_price(parsed) if projected and projected.pings else 0
    cap = float(services.settings.keep_alive_daily_usd) / price if price else 0
    memory.tell(decisions.accepted(decision, memory.planner.application(caller).reliability, cap))
    _follow(memory, planned, compared)
    if planned.watched and (found := memory.drift.compare(planned.watched, parsed.conversation.id)):
        memory.tell(Drifted(parsed.at, found))
    if planned.outlined is not None:
        memory.tell(planned.outlined)
    tries = [(parsed.prompt_name(), planned.repeated)] if _may_be_retried(services, parsed) else []
    forms = signed.forms_of(memory, planned) if parsed.rules.binds_thinking else []
    if tries or forms:
        memory.tell(Edited(parsed.at, tries, forms))
    if services.settings.defer_trims:
        trims.learn(memory, planned)


def _may_be_retried(services: Services, parsed: Parsed) -> bool:
    """Whether its reply may offer a token for a retry, which would have to repeat its edits."""
    is_claude = parsed.rules.control is Control.MARKERS or parsed.rules.binds_thinking
    is_stabilized = bool(services.settings.stabilize) and parsed.dialect.offers_tokens
    return (is_claude or is_stabilized) and parsed.endpoint.edits and bool(parsed.layout.messages)


def _follow(memory: Memory, planned: Planned, compared: Compared) -> None:
    parsed, known, last = planned.parsed, planned.parsed.conversation, compared.sent.fingerprint
    draw = rollout.draw(memory, parsed) if 0 < parsed.endpoint.rollout < 1 else None
    turn = Conversation(known.id, known.opening, planned.key, (), parsed.thread, draw, last)
    tails = [last.tail ^ parsed.owner] if last.tail else []
    memory.conversations.hold(known.id, compared.sent, len(parsed.body))
    memory.tell(
        Followed(parsed.at, turn, tails, parsed.found_at, compared.clues, compared.sections)
    )


def learn_from_reply(
    memory: Memory, answered: Answered, record: Record, billed: decisions.Billed | None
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
    last = with_reply(memory, planned, compared, reply, record)
    _note_ways_back(memory, planned, reply)
    _follow_reply(memory, planned, decision, reply, last)


def _note_ways_back(memory: Memory, planned: Planned, reply: Reply) -> None:
    """A later request may redeem this reply's tokens, or hold its thinking."""
    parsed = planned.parsed
    if reply.tokens and parsed.layout.messages:
        # Equal prompts can have had different edits, and a token tells them apart.
        prompt = parsed.prompt_name()
        names = (prompt ^ memory.keyed(parsed.account, token) for token in reply.tokens)
        memory.tell(Edited(parsed.at, [(name, planned.repeated) for name in names]))
    if reply.signature:
        signed.learn_signature(memory, planned, reply.signature)


def _follow_reply(
    memory: Memory, planned: Planned, decision: Decision, reply: Reply, last: Fingerprint
) -> None:
    parsed, document = planned.parsed, planned.layout.request.document
    turn, tails = Conversation(parsed.conversation.id, last=last), []
    if reply.id and parsed.dialect.stores_reply(document):
        tails = list(filter(None, (last.reply, parsed.stored)))
        # A request that continues from this reply has these prefixes, though it shows none.
        visits = () if parsed.stateful else decision.visits
        turn.stored = tuple(visit.prefix for visit in visits if visit.contexts)
    memory.tell(Followed(parsed.at, turn, tails))
