"""`defer_trims`: goes on sending history that the program has trimmed, while that is cheaper.

Text must never pass from one conversation to another, so this does not rely on
`cache/conversations.py`, which only guesses. A history is held under a hash of its ending: its last
reply and all that follows that reply, with its account, tenant and session. It is used once, by a
request that continues from that ending and differs otherwise only by a trim. If two different
histories have had one ending, in any worker that shares its lessons, neither is used.
"""

from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from keepwarm.cache.bill import Bill, bill, read_price
from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import World
from keepwarm.engine import signed
from keepwarm.engine.editing import apply, held
from keepwarm.engine.edits import TRIMS, Deferral, DeferTrims, Planned
from keepwarm.engine.memory import Memory
from keepwarm.engine.past_edits import Edited, HeldHistory
from keepwarm.engine.values import Parsed
from keepwarm.formats.blocks import Kind
from keepwarm.formats.document import closed
from keepwarm.formats.rewriting import unmarked
from keepwarm.formats.trimming import Message, messages_of, trim_between
from keepwarm.planning import search
from keepwarm.providers.rules import Control

_LONGEST = 2  # times the program's own request
_MARGIN = 1.05  # for a length that is partly estimated
_MOST_IMAGES = 20  # Converse takes no more, and above this Anthropic takes only smaller ones
_MOST_BYTES = 16 * 2**20  # Bedrock and Gemini refuse a body of 20 MB
_EVIDENCE = 200  # bytes that the two requests must share: many chats end with "OK" and "Thanks"
_MESSAGE_BYTES, _LEAST_BYTES = 500, 2**14  # of memory, for each message and each history


def defer(
    memory: Memory, planned: Planned, edit: Callable[[Planned], Planned | None]
) -> Planned | None:
    """The request after its other edits, with the held history if that is the cheaper way."""
    parsed, plain = planned.parsed, edit(planned)
    if parsed.hints.cache is False:
        _forget(memory, parsed)
    if plain is None or not _may_defer(planned) or parsed.dialect.redeems(planned.json):
        return plain
    if (found := _extended(memory, parsed)) is None:
        return plain
    deferral, turns = found
    longer = edit(apply(memory, planned, DeferTrims(deferral)))
    if longer is None:
        return plain
    short = plain.layout.beside(longer.layout, longer.layout.total)
    if not _fits(longer, short):
        return plain
    # Carrying the extra text costs a little more on each turn, and the rewrite is paid once. So
    # the trim is taken when the two are level. A program that trims several turns at once will
    # not trim again for as many, and there is no gain unless the text is carried until then.
    carrying, taking = _bill(memory, longer), _bill(memory, plain)
    read = read_price(parsed.rules, carrying.is_free)
    rent = (longer.layout.total - short.total) * read
    saving = taking.cost(short) - carrying.cost(longer.layout)
    if deferral.spent + rent * max(turns - 1, 0) >= saving:
        return plain
    debt = (short.total - short.tokens(taking.read)) * (parsed.rules.lifetimes[0].write - read)
    return replace(longer, deferral=replace(deferral, spent=deferral.spent + rent, debt=debt))


def repeat(memory: Memory, planned: Planned, turns: int) -> Planned:
    """A retry that redeems a token has to carry the history that its first try had."""
    asked = messages_of(planned.parsed.layout.request)
    asked = [each for each in asked if each.item < turns]
    history = _held(memory, planned.parsed, asked)
    if history is None or history.deferral is None or not _may_defer(planned):
        return planned
    if [each.name for each in history.messages] != [each.name for each in asked]:
        return planned
    later = range(len(asked), len(messages_of(planned.layout.request)))
    deferral = replace(history.deferral, sent=(*history.deferral.sent, *later))
    return apply(memory, planned, DeferTrims(deferral))


def learn(memory: Memory, planned: Planned) -> None:
    """The provider has accepted the request, so its history is the one to go on from."""
    parsed, deferral, past = planned.parsed, planned.deferral, memory.past_edits
    if parsed.stateful or not parsed.layout.messages or parsed.dialect.redeems(planned.json):
        return
    messages = messages_of(parsed.layout.request)
    name = memory.keyed(parsed.layout.blocks[-1].chain, deferral and deferral.source)
    past.histories.pop(_ending(memory, parsed, _answered(messages)))
    memory.tell(Edited(parsed.at, endings=[(ending := _ending(memory, parsed, messages), name)]))
    if parsed.is_ours_to_edit and _may_defer(planned):
        size = len(parsed.body) + _MESSAGE_BYTES * len(messages) + _bytes_in(deferral)
        conversation, session = parsed.conversation.id, (parsed.owner, parsed.hints.session)
        history = HeldHistory(name, conversation, session, messages, deferral)
        if size < _MOST_BYTES:
            past.histories.put(ending, history, max(size, _LEAST_BYTES))


def _forget(memory: Memory, parsed: Parsed) -> None:
    session = (parsed.owner, parsed.hints.session) if parsed.hints.session else None
    histories = memory.past_edits.histories
    for ending, history in histories.items():
        if history.conversation == parsed.conversation.id or history.session == session:
            histories.pop(ending)


def _may_defer(planned: Planned) -> bool:
    parsed = planned.parsed
    if parsed.hints.cache is False or TRIMS in planned.paused or parsed.kind != "call":
        return False
    if parsed.stateful or parsed.in_thread or parsed.rules.control is Control.NONE:
        return False
    # Another worker could not repeat the edit, so no thinking may be signed over it.
    if signed.may_be_signed(parsed) or not parsed.layout.messages:
        return False
    # The bills of these cannot be compared with what the program's own request would have cost.
    return not (parsed.relayed or parsed.dialect.has_server_tools(planned.json))


# Finding the history


def _answered(messages: list[Message]) -> list[Message]:
    """The messages before the last reply."""
    return [each for each in messages if each.turn < messages[-1].turn]


def _last_turn(messages: list[Message]) -> list[Message]:
    """The last reply, and all that follows it."""
    return messages[len(_answered(messages)) :]


def _ending(memory: Memory, parsed: Parsed, messages: list[Message]) -> int:
    names = [each.name for each in _last_turn(messages)]
    return memory.keyed(parsed.owner, parsed.hints.session, parsed.dialect.name, names)


def _held(memory: Memory, parsed: Parsed, messages: list[Message]) -> HeldHistory | None:
    """The history that ended as these messages do, if no other has."""
    past, ending = memory.past_edits, _ending(memory, parsed, messages)
    history = past.histories.get(ending)
    return history if history and past.endings.get(ending) == history.name else None


def _extended(memory: Memory, parsed: Parsed) -> tuple[Deferral, int] | None:
    """The held history with this request's new turn, and how many turns it has just trimmed."""
    messages = messages_of(parsed.layout.request)
    answered = _answered(messages)
    if messages[-1].role == "assistant" or (history := _held(memory, parsed, answered)) is None:
        return None
    if messages[-1].item - messages[0].item >= len(messages):
        return None  # a message with no content lies between them, and would be lost
    # The last turn is the same in both, since it names the ending.
    old, new = _answered(history.messages), _answered(answered)
    if (trim := trim_between(parsed.dialect, old, new)) is None:
        return None
    kept = trim.kept | {len(old) + at: len(new) + at for at in range(len(answered) - len(new))}
    if sum(answered[at].size for at in kept.values()) < _EVIDENCE:
        return None
    before = history.deferral or Deferral(tuple(range(len(history.messages))))
    sent: list[Raw | int] = []
    for each in before.sent:
        if not isinstance(each, int):
            sent.append(each)
        elif each in kept:
            sent.append(kept[each])
        else:  # a copy, or it would keep the whole of its request in memory
            sent.append(closed(unmarked(history.messages[each].raw)).copy())
    sent += range(len(answered), len(messages))
    deferral = Deferral(tuple(sent), history.name, before.spent)
    return (deferral, trim.turns) if _bytes_in(deferral) else None


def _bytes_in(deferral: Deferral | None) -> int:
    return sum(len(each) for each in deferral.sent if isinstance(each, Raw)) if deferral else 0


# Limits and prices


def _fits(longer: Planned, short: Layout) -> bool:
    parsed, layout = longer.parsed, longer.layout
    tokens, size = layout.total * _MARGIN, len(parsed.body) + _bytes_in(longer.deferral)
    return (
        tokens <= _LONGEST * short.total
        and tokens + (parsed.output_limit or 0) <= parsed.rules.context
        and _images_in(layout) <= max(_images_in(short), _MOST_IMAGES)
        and size <= _MOST_BYTES
    )


def _images_in(layout: Layout) -> int:
    """Files count too, and a tool's result counts once however many it has."""
    return layout.opaque(layout.last) - sum(each.kind is Kind.THINKING for each in layout.blocks)


def _bill(memory: Memory, planned: Planned) -> Bill:
    """What the request would be billed with fixed markers.

    The entries that fixed markers would have left count too. The planner stops marking a history
    that is always trimmed, and would otherwise never see that it can be read again.
    """
    layout = planned.layout
    fixed = memory.planner.held(layout, World.FIXED, planned.parsed.at)
    entries = dict(sorted((fixed | held(memory, planned)).items()))
    limits = search.Limits(lifetimes=layout.rules.lifetimes)
    return bill(layout, entries, search.fixed(layout, entries, limits))
