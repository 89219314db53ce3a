"""Repeats a conversation's edits while its history holds signed thinking.

Some models sign their thinking over the prompt before it, and reject a later request in which that
prompt differs. The edits that the model saw are the conversation's `Form`. A turn with signed
thinking gets the form of the turn before, whatever the settings are by then. If the provider
rejects that, other likely forms are tried, and last of all it is allowed to drop the thinking.

Thinking is also signed over the note in which `stabilize` moved lines to the end, and the caller
sends only today's values of those lines. So the worker holds earlier notes in memory. They are
prompt text, and are never saved or shared.
"""

from array import array
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from keepwarm.accounting.record import Flag
from keepwarm.cache.layout import Layout
from keepwarm.engine import stable_prefix
from keepwarm.engine.editing import apply, first_turns
from keepwarm.engine.edits import (
    DROPPED,
    Cut,
    Decline,
    DropThinking,
    Form,
    KeepNotes,
    MoveLines,
    Note,
    Planned,
    Stored,
)
from keepwarm.engine.memory import Memory
from keepwarm.engine.past_edits import Edited, HeldNotes
from keepwarm.engine.services import Services
from keepwarm.engine.stabilize import rearranging, splitting
from keepwarm.engine.values import Parsed
from keepwarm.formats import rewriting
from keepwarm.formats.blocks import Kind
from keepwarm.providers.names import identify

_CANNOT_DROP = "this model binds its thinking to the prompt, and could not be told to drop it"
_PLAIN, _DROP = Form(), DropThinking()
_TURNS_BACK = 4  # news of the last turns may still be on its way from another worker
_IF_ON = 1  # sets apart the form that a shadowed conversation would have had
_LONGEST_NOTE = 2000  # characters, of one that is held


class _Known(NamedTuple):
    forms: list[Form]  # the likeliest first
    is_sure: bool = False  # if the first is rejected, that is the caller's own error


def is_signed(parsed: Parsed) -> bool:
    return _is_ours(parsed) and parsed.dialect.first_thinking(parsed.layout.request) is not None


def _is_ours(parsed: Parsed) -> bool:
    """Whether keepwarm, under some setting, could edit it in a way that thinking is bound to."""
    if not parsed.rules.binds_thinking or parsed.prompt is None or not parsed.dialect.takes_edits:
        return False
    if Flag.SIGNED in parsed.flags or parsed.left_to_proxy:
        return False
    return not parsed.in_thread and bool(parsed.layout.messages)


def may_be_signed(parsed: Parsed) -> bool:
    """Whether its history or its reply can hold thinking that is bound to the prefix."""
    dialect, request = parsed.dialect, parsed.layout.request
    return parsed.rules.binds_thinking and (
        dialect.may_think(request.document) or dialect.first_thinking(request) is not None
    )


def may_begin(parsed: Parsed) -> bool:
    """Whether the prompt may be edited in a request that has no form to keep."""
    dialect, request = parsed.dialect, parsed.layout.request
    if not may_be_signed(parsed):
        return True
    # Only for Claude, by name and in its own format, is it known how thinking is dropped.
    is_claude = identify(parsed.model).family == "claude"
    return (
        is_claude
        and not parsed.in_thread
        and rewriting.can_drop_thinking(dialect, request.document)
    )


def decline(memory: Memory, planned: Planned) -> Planned:
    """Say why `stabilize` may not begin, unless the request's form shows that it already has."""
    kept = planned.form.edits if planned.form else ()
    if any(not (isinstance(edit, Cut) and edit.is_hinted) for edit in kept):
        return planned
    memory.notices.once(f"stabilize stands down: {_CANNOT_DROP}.")
    return apply(memory, planned, Decline(_CANNOT_DROP))


# Putting a request in its form


def keep_form(
    services: Services, untouched: Planned, *, is_on: bool, imagined: bool = False
) -> Planned:
    """The request in the form that its thinking needs. It gets no `form` if any would do.

    `imagined` asks, for a projection, what the form would be had keepwarm been on.
    """
    memory, parsed = services.memory, untouched.parsed
    if not is_signed(parsed):
        return untouched
    if (held := _held_notes(memory, parsed)) and (noted := _with_held(memory, untouched, held)):
        return noted
    known = _recall(memory, parsed, _IF_ON).forms if imagined else []
    if not (known := known or _recall(memory, parsed).forms):
        moves = services.settings.stabilize is True
        form = _guess(memory, untouched, moves=moves) if is_on else _PLAIN
    elif (form := known[0]).source != _source(parsed):
        # The system text has changed, so no form that is known would bring the thinking back.
        return apply(memory, untouched, _DROP) if _DROP in form.edits else untouched
    return _in_form(memory, untouched, form)


def next_form(services: Services, untouched: Planned, rejected: Planned) -> Planned | None:
    """After a rejection with nothing else to take back: a form that has not been tried."""
    if not is_signed(rejected.parsed):
        return None
    tried = rejected.tried | {hash(rejected.json.encode())}
    for form in _likely_forms(services, untouched):
        planned = _in_form(services.memory, untouched, form)
        if hash(planned.json.encode()) not in tried:  # forms that differ can give the same request
            return replace(planned, tried=tried)
    return None


def _likely_forms(services: Services, untouched: Planned) -> Iterator[Form]:
    memory, parsed = services.memory, untouched.parsed
    known = _recall(memory, parsed)
    yield from (form for form in known.forms if form.source == _source(parsed))
    is_sure = known.is_sure and not known.forms[0].more_notes
    if parsed.rewritten or not is_sure:  # in a history that was edited, the places may be wrong
        yield _PLAIN
    if is_sure:
        return
    yield _guess(memory, untouched, moves=False)
    # A rejection must not be hidden where it is known to be the caller's own error. Of thinking
    # that keepwarm does not remember, that cannot be known: an earlier deploy may have edited it.
    is_on = parsed.editable and parsed.endpoint.rollout > 0
    was_ever_on = is_on or "stabilize" in services.settings.named()
    signatures = (_signature(parsed, end + 1) for end in _turn_ends(parsed.layout))
    is_forgotten = not _by_signature(memory, parsed, next(filter(None, signatures), ""))
    has_edited = parsed.account in memory.past_edits.forms or any(f.edits for f in known.forms)
    if (was_ever_on and is_forgotten) or has_edited:
        yield _guess(memory, untouched, moves=True)
        yield _guess(memory, untouched, moves=True, learned=True)
        yield _guess(memory, untouched, moves=False, learned=True)
        yield Form(rearranging.commonest_edits(untouched))
        yield Form((_DROP,))


def _guess(memory: Memory, untouched: Planned, *, moves: bool, learned: bool = False) -> Form:
    """The form that the first signed turn would get. Unless `learned`, from the request alone."""
    parsed = untouched.parsed
    turns = parsed.dialect.first_thinking(parsed.layout.request) or 1
    planned = stable_prefix.follow(memory, first_turns(memory, untouched, turns), may_cut=True)
    if moves and may_begin(parsed):
        planned = rearranging.rearrange(memory, planned, learned=learned) or planned
    form = form_of(splitting.split(memory, planned) if learned else planned)
    return replace(form, turns=turns) if planned.note else form


def _in_form(memory: Memory, untouched: Planned, form: Form) -> Planned:
    planned = apply(memory, untouched, *(edit for edit in form.edits if edit != _DROP))
    notes = (replace(planned.note, turns=form.turns),) if planned.note else ()
    return _settled(memory, planned, form, notes)


def _with_held(memory: Memory, planned: Planned, held: HeldNotes) -> Planned | None:
    """Where this worker holds the earlier notes, the moved lines are free to change."""
    parsed, edits, notes = planned.parsed, list[Stored](), held.notes
    for edit in held.form.edits:
        if isinstance(edit, MoveLines) and held.form.source != _source(parsed):
            if (relocated := rearranging.relocated(planned, edit)) is None:
                return None
            edit = relocated
        edits.append(edit)
        planned = planned if edit == _DROP else apply(memory, planned, edit)
    if planned.note is None or _system_name(parsed, planned.layout) != held.system:
        return None
    if planned.note.text != notes[-1].text:
        request = parsed.layout.request
        place = rewriting.note_place(parsed.dialect, request, parsed.endpoint, parsed.rules)
        if place is None:
            return None
        notes = (*notes, replace(planned.note, place=place))
    form = replace(held.form, edits=tuple(edits), more_notes=len(notes) > 1)
    return _settled(memory, planned, form, notes)


def _settled(memory: Memory, planned: Planned, form: Form, notes: tuple[Note, ...]) -> Planned:
    """Thinking is dropped last, since that can take out messages which the other edits count."""
    if notes:
        planned = apply(memory, planned, KeepNotes(notes))
    if _DROP in form.edits:
        planned = apply(memory, planned, _DROP)
    return replace(planned, form=form)


# Remembering forms


def form_of(planned: Planned) -> Form:
    source = _source(planned.parsed)
    if planned.form is not None:
        return replace(planned.form, source=source)
    edits = tuple(edit for edit in planned.repeated if edit.is_visible)
    return Form(edits, source, planned.note.turns if planned.note else 0)


def forms_of(memory: Memory, planned: Planned) -> list[tuple[int, Form]]:
    """What the next turn has to know of an accepted request, by name."""
    parsed = planned.parsed
    if not _is_ours(parsed):
        return []
    names, form = _names(memory, parsed, -1), form_of(planned)
    forms = [(name, form) for name in names]
    if form.edits:  # this outlasts the forms of the account's older conversations
        forms.append((parsed.account, _PLAIN))
    if _DROP in form.edits:
        memory.notices.once(DROPPED)
    if planned.projected_form is not None:
        forms += [(name ^ _IF_ON, planned.projected_form) for name in names]
    return forms


def learn_signature(memory: Memory, planned: Planned, signature: str) -> None:
    """The reply holds thinking. Equal requests can have had different forms, and this tells which.

    A conversation has one first form, so that is kept apart, and outlasts those of its turns.
    """
    parsed = planned.parsed
    if not _is_ours(parsed):
        return
    name, form = _signature_name(memory, parsed, signature), form_of(planned)
    kept = (edit.notes for edit in planned.edits if isinstance(edit, KeepNotes))
    notes = (planned.note,) if planned.note else next(kept, ())
    if notes and len(notes[-1].text) <= _LONGEST_NOTE:
        turns, system = parsed.layout.blocks[-1].item + 1, _system_name(parsed, planned.layout)
        memory.past_edits.notes.put(name, HeldNotes(notes, form, turns, system))
    first = memory.keyed(_names(memory, parsed, -1)[0], signature), form
    first_forms = [] if is_signed(parsed) else [first]
    memory.tell(Edited(parsed.at, forms=[(name, form)], first_forms=first_forms))


def _recall(memory: Memory, parsed: Parsed, salt: int = 0) -> _Known:
    layout = parsed.layout
    for turns_back, end in enumerate(islice(_turn_ends(layout), _TURNS_BACK)):
        if not salt and (form := _signed_over(memory, parsed, end + 1)):
            return _Known([form], is_sure=not turns_back)
        for name in _names(memory, parsed, end):
            if forms := memory.past_edits.forms.get(name ^ salt):
                return _Known([*forms])
    first = next((at for at in layout.messages[1:] if layout.blocks[at].kind is Kind.THINKING), 0)
    form = _signed_over(memory, parsed, first) if first and not salt else None
    return _Known([form] if form else [])


def _signed_over(memory: Memory, parsed: Parsed, at: int) -> Form | None:
    """The form of the request whose reply began with block `at`, if that is thinking."""
    if (signature := _signature(parsed, at)) is None:
        return None
    name = memory.keyed(_names(memory, parsed, at - 1)[0], signature)
    if name in (first_forms := memory.past_edits.first_forms):
        return first_forms.put(name, first_forms[name])
    forms = _by_signature(memory, parsed, signature)
    return forms[0] if len(forms) == 1 and forms[0].source == _source(parsed) else None


def _by_signature(memory: Memory, parsed: Parsed, signature: str) -> tuple[Form, ...]:
    """The second name is the one under which 0.2.0 stored a form. A hash cannot be converted."""
    names = _signature_name(memory, parsed, signature), memory.keyed(parsed.account, signature)
    return next(filter(None, map(memory.past_edits.forms.get, names)), ())


def _held_notes(memory: Memory, parsed: Parsed) -> HeldNotes | None:
    """The notes that the history's last thinking was signed over."""
    layout, notes, turn = parsed.layout, memory.past_edits.notes, None
    for at in reversed(layout.messages) if notes else ():
        if (signature := _signature(parsed, at)) is None:
            continue
        if layout.blocks[at].item != (turn := turn or layout.blocks[at].item):
            break
        held = notes.get(_signature_name(memory, parsed, signature))
        if held is not None and held.turns == turn:
            return held
    return None


def _names(memory: Memory, parsed: Parsed, end: int) -> tuple[int, int]:
    """For the request that ended at block `end`: by its text, and by its conversation.

    The second outlasts a caller that drops old thinking. Neither has the tools, which may shuffle.
    """
    last = parsed.layout.blocks[end]
    by_text = memory.keyed(parsed.account, parsed.hints.session, _source(parsed), last.chain)
    return by_text, memory.keyed(parsed.conversation.id, last.item)


def _signature(parsed: Parsed, at: int) -> str | None:
    dialect, layout = parsed.dialect, parsed.layout
    is_thinking = layout.blocks[at].kind is Kind.THINKING
    return dialect.signature_of(dialect.part(layout.request, at)) if is_thinking else None


def _signature_name(memory: Memory, parsed: Parsed, signature: str) -> int:
    """It leaves out the credential, which may rotate. Only the conversation has the signature."""
    return memory.keyed(parsed.endpoint.origin, signature)


def _system_name(parsed: Parsed, layout: Layout) -> tuple[int, ...]:
    """A name for the system text as the model reads it."""
    system = layout.system[rewriting.is_stripped(layout.request, parsed.endpoint) :]
    return tuple(layout.blocks[at].digest for at in system)


def _source(parsed: Parsed) -> int:
    """The caller's own system text has this name. It is made of digests, which are keyed."""
    return xxh3_64_intdigest(array("q", _system_name(parsed, parsed.layout))) >> 1


def _turn_ends(layout: Layout) -> Iterator[int]:
    """The blocks at which earlier requests ended, from the last back."""
    for later, index in pairwise(reversed(layout.messages)):
        if layout.blocks[later].role == "assistant" != layout.blocks[index].role:
            yield index
