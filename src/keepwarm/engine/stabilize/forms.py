"""Remembers the form in which each request went, on a model that binds thinking to the prefix.

A form is the edits that the model can see, as places in the caller's request. It holds no text.
"""

from array import array
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from keepwarm.accounting.record import Flag
from keepwarm.cache.layout import Layout
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize import past_notes
from keepwarm.engine.stabilize.repairs import Formed, Recipe
from keepwarm.engine.values import Parsed, Planned
from keepwarm.formats.blocks import Kind

DROPPED = (
    "Thinking may be signed over edits that keepwarm can no longer repeat, "
    "so the provider was allowed to drop it."
)
PLAIN = Recipe(0)

_TURNS_BACK = 4  # news of the last turns may still be on its way from another worker
IF_ON = 1  # sets apart the form that a shadowed conversation would have had


class Known(NamedTuple):
    forms: list[Recipe]  # the likeliest first
    is_sure: bool = False  # if the first is rejected, that is the caller's own error


def forms_of(memory: Memory, planned: Planned) -> list[tuple[int, Recipe]]:
    """What the next turn has to know of an accepted request, by name."""
    parsed = planned.parsed
    if not _is_ours(parsed):
        return []
    names, form = _names(memory, parsed, -1), form_of(planned)
    forms = [(name, form) for name in names]
    if has_form(form):  # this outlasts the forms of its older conversations
        forms.append((parsed.account, PLAIN))
    if form.drops:
        memory.notices.once(DROPPED)
    if planned.projected_form is not None:
        forms += [(name ^ IF_ON, planned.projected_form) for name in names]
    return forms


def learn_signature(memory: Memory, planned: Planned, signature: str) -> None:
    """The reply holds thinking. Equal requests can have had different forms, and this tells which.

    A conversation has one first form, so that is kept apart, and outlasts those of its turns.
    """
    parsed = planned.parsed
    if not _is_ours(parsed):
        return
    past_notes.keep(memory, planned, form := form_of(planned), signature)
    named = past_notes.name_of(memory, parsed, signature), form
    first = memory.keyed(_names(memory, parsed, -1)[0], signature), form
    memory.tell(Formed(parsed.at, forms=[named], first=[] if is_signed(parsed) else [first]))


def recall(memory: Memory, parsed: Parsed, salt: int = 0) -> Known:
    layout = parsed.layout
    for turns_back, end in enumerate(islice(_turn_ends(layout), _TURNS_BACK)):
        if not salt and (form := _signed_over(memory, parsed, end + 1)):
            return Known([form], is_sure=not turns_back)
        for name in _names(memory, parsed, end):
            if forms := memory.forms.by_name.get(name ^ salt):
                return Known([*forms])
    first = next((at for at in layout.messages[1:] if layout.blocks[at].kind is Kind.THINKING), 0)
    form = _signed_over(memory, parsed, first) if first and not salt else None
    return Known([form] if form else [])


def has_seen_thinking(memory: Memory, parsed: Parsed) -> bool:
    """Whether the history's last thinking is from a reply that keepwarm knows of."""
    signatures = (_signature(parsed, end + 1) for end in _turn_ends(parsed.layout))
    return bool(_by_signature(memory, parsed, next(filter(None, signatures), "")))


def _by_signature(memory: Memory, parsed: Parsed, signature: str) -> tuple[Recipe, ...]:
    """The second name is the one under which 0.2.0 stored a form. A hash cannot be converted."""
    names = past_notes.name_of(memory, parsed, signature), memory.keyed(parsed.account, signature)
    return next(filter(None, map(memory.forms.by_name.get, names)), ())


def _signed_over(memory: Memory, parsed: Parsed, at: int) -> Recipe | None:
    """The form of the request whose reply began with block `at`, if that is thinking."""
    if (signature := _signature(parsed, at)) is None:
        return None
    name = memory.keyed(_names(memory, parsed, at - 1)[0], signature)
    if name in memory.forms.first:
        return memory.forms.first.put(name, memory.forms.first[name])
    forms = _by_signature(memory, parsed, signature)
    return forms[0] if len(forms) == 1 and forms[0].source == source_of(parsed) else None


def form_of(planned: Planned) -> Recipe:
    made = planned.form or planned.recipe or PLAIN
    return Recipe(
        made.messages if made.note_at else 0,
        hinted_cut=made.hinted_cut,
        moved=made.moved,
        note_at=made.note_at,
        sorted=made.sorted,
        cuts=made.cuts,
        behind=made.behind,
        drops=made.drops,
        more_notes=made.more_notes,
        source=source_of(planned.parsed),
    )


def has_form(recipe: Recipe) -> bool:
    return bool(recipe.hinted_cut) or is_stabilized(recipe)


def is_stabilized(form: Recipe) -> bool:
    return bool(form.sorted or form.cuts or form.moved or form.behind or form.drops)


def _is_ours(parsed: Parsed) -> bool:
    """Whether keepwarm, under some setting, could edit it in a way that thinking is bound to."""
    if not parsed.rules.binds_thinking or parsed.prompt is None or not parsed.dialect.takes_edits:
        return False
    if Flag.SIGNED in parsed.flags or parsed.left_to_proxy:
        return False
    return not parsed.in_thread and bool(parsed.layout.messages)


def is_signed(parsed: Parsed) -> bool:
    return _is_ours(parsed) and parsed.dialect.first_thinking(parsed.layout.request) is not None


def _names(memory: Memory, parsed: Parsed, end: int) -> tuple[int, int]:
    """For the request that ended at block `end`: by its text, and by its conversation.

    The second outlasts a caller that drops old thinking. Neither has the tools, which may shuffle.
    """
    last = parsed.layout.blocks[end]
    by_text = memory.keyed(parsed.account, parsed.hints.session, source_of(parsed), last.chain)
    return by_text, memory.keyed(parsed.conversation.id, last.item)


def _signature(parsed: Parsed, at: int) -> str | None:
    dialect, layout = parsed.dialect, parsed.layout
    is_thinking = layout.blocks[at].kind is Kind.THINKING
    return dialect.signature_of(dialect.part(layout.request, at)) if is_thinking else None


def source_of(parsed: Parsed) -> int:
    """A name for the caller's system text, as the model would read it."""
    digests = past_notes.shared_text(parsed, parsed.layout)
    return xxh3_64_intdigest(array("q", digests)) >> 1  # each of them is keyed


def _turn_ends(layout: Layout) -> Iterator[int]:
    """The blocks at which earlier requests ended, from the last back."""
    for later, index in pairwise(reversed(layout.messages)):
        if layout.blocks[later].role == "assistant" != layout.blocks[index].role:
            yield index
