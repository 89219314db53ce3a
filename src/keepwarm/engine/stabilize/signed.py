"""Keeps a conversation in one form while its history holds thinking that is bound to the prefix.

A signed turn gets the form of the turn before, whatever the settings are by then. The provider is
the judge: if it rejects that form, the other likely ones are tried, and last of all it is allowed
to drop the thinking.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.engine import editing, retries
from keepwarm.engine.editing import with_prompt
from keepwarm.engine.memory import Memory
from keepwarm.engine.services import Services
from keepwarm.engine.stabilize import past_notes, splitting, stabilizer, stable_prefix
from keepwarm.engine.stabilize.forms import (
    DROPPED,
    IF_ON,
    PLAIN,
    form_of,
    has_form,
    has_seen_thinking,
    is_signed,
    is_stabilized,
    recall,
    source_of,
)
from keepwarm.engine.stabilize.opening_lines import opening_lines
from keepwarm.engine.stabilize.repairs import PastNote, Recipe, Repair
from keepwarm.engine.trust import Edits
from keepwarm.engine.values import Parsed, Planned
from keepwarm.formats import binding, moving
from keepwarm.providers.names import identify

STANDS_DOWN = "this model binds its thinking to the prompt, and could not be told to drop it"


def may_begin(parsed: Parsed) -> bool:
    """Whether the prompt may be edited in a request that has no form to keep."""
    dialect, request = parsed.dialect, parsed.layout.request
    if not parsed.rules.binds_thinking:
        return True
    if not dialect.may_think(request.document) and dialect.first_thinking(request) is None:
        return True
    return (
        _is_claude(parsed) and not parsed.in_thread and binding.can_drop(dialect, request.document)
    )


def stand_down(memory: Memory, planned: Planned) -> Planned:
    if planned.form is not None and is_stabilized(planned.form):
        return planned
    memory.notices.once(f"stabilize stands down: {STANDS_DOWN}.")
    return replace(planned, repairs=(Repair(Flag.STABILIZE_STOOD_DOWN, detail=STANDS_DOWN),))


def keep_form(
    services: Services, untouched: Planned, *, is_on: bool, imagined: bool = False
) -> Planned:
    """The request in the form that its thinking needs. It gets no `form` if any would do.

    `imagined` asks, for a projection, what the form would be had keepwarm been on.
    """
    memory, parsed = services.memory, untouched.parsed
    if not is_signed(parsed):
        return untouched
    if (noted := _with_past_notes(memory, untouched)) is not None:
        return noted
    known = recall(memory, parsed, IF_ON).forms if imagined else []
    if not (known := known or recall(memory, parsed).forms):
        form = _guess(services, untouched, services.settings.stabilize is True) if is_on else PLAIN
    elif (form := known[0]).source != source_of(parsed):
        # The system text has changed, so no form that is known would bring the thinking back.
        return let_drop(memory, untouched) if form.drops else untouched
    return _in_form(memory, untouched, form)


def next_form(services: Services, untouched: Planned, rejected: Planned) -> Planned | None:
    """After a rejection with nothing else to take back: a form that has not been tried."""
    memory, parsed = services.memory, rejected.parsed
    if not is_signed(parsed):
        return None
    tried = rejected.tried | {_look(rejected)}
    for form in _likely_forms(services, untouched):
        planned = _in_form(memory, untouched, form)
        if _look(planned) not in tried:
            return replace(planned, tried=tried)
    return None


def to_blame(rejected: Planned) -> Edits:
    """None of its edits, where the fault may be that its thinking was signed without them."""
    return frozenset() if rejected.form is None and is_signed(rejected.parsed) else rejected.edits


def repeat(memory: Memory, planned: Planned, recipe: Recipe) -> Planned:
    """Make the edits of `stabilize` again. A note is left for `stabilizer.add_note`."""
    return splitting.apply(memory, stabilizer.repeat(memory, planned, recipe), recipe.cuts)


def _likely_forms(services: Services, untouched: Planned) -> Iterator[Recipe]:
    memory, parsed, settings = services.memory, untouched.parsed, services.settings
    known = recall(memory, parsed)
    yield from (form for form in known.forms if form.source == source_of(parsed))
    is_sure = known.is_sure and not known.forms[0].more_notes
    if parsed.rewritten or not is_sure:  # in a history that was edited, the places may be wrong
        yield PLAIN
    if is_sure:
        return
    yield _guess(services, untouched, False)
    # A rejection must not be hidden where it is known to be the caller's own error. Of thinking
    # that keepwarm does not remember, that cannot be known: an earlier deploy may have edited it.
    is_on = parsed.editable and parsed.endpoint.rollout > 0
    was_ever_on = is_on or "stabilize" in settings.named()
    is_forgotten = was_ever_on and not has_seen_thinking(memory, parsed)
    if is_forgotten or parsed.account in memory.forms.by_name or any(map(has_form, known.forms)):
        yield _guess(services, untouched, True)
        yield _guess(services, untouched, True, learned=True)
        yield _guess(services, untouched, False, learned=True)
        yield from _first_line_behind(parsed)
        yield Recipe(0, drops=True)


def _first_line_behind(parsed: Parsed) -> list[Recipe]:
    """The commonest of the edits that are learned."""
    lines = opening_lines(past_notes.system_texts(parsed, parsed.layout)).lines
    return [Recipe(0, sorted=True, behind={at: [(n.start, n.stop)]}) for at, n in lines[:1]]


def _guess(services: Services, untouched: Planned, moves: bool, learned: bool = False) -> Recipe:
    """The form that the first signed turn would get. Unless `learned`, from the request alone."""
    memory, parsed = services.memory, untouched.parsed
    turn = parsed.dialect.first_thinking(untouched.layout.request) or 1
    planned = retries.set_aside(memory, replace(untouched, recipe=Recipe(turn)), turn)
    planned = stable_prefix.split(memory, planned, None)
    if moves and may_begin(parsed):
        planned = stabilizer.repair(memory, planned, learned=learned) or planned
    return form_of(splitting.split(memory, planned) if learned else planned)


def _look(planned: Planned) -> int:
    """Forms that differ can give the same request."""
    return hash(planned.json.encode())


def _in_form(memory: Memory, untouched: Planned, form: Recipe) -> Planned:
    planned = repeat(memory, stable_prefix.split(memory, untouched, form), form)
    if (note := planned.note) is not None:
        notes = (PastNote(form.messages, note.place, note.text),)
        planned = past_notes.put_back(memory, planned, notes)
    return _settled(memory, replace(planned, recipe=untouched.recipe), form)


def _with_past_notes(memory: Memory, untouched: Planned) -> Planned | None:
    """Where this worker holds the earlier notes, the moved lines are free to change."""
    parsed, layout = untouched.parsed, untouched.layout
    if (held := past_notes.find(memory, parsed, layout)) is None:
        return None
    planned = stable_prefix.split(memory, untouched, held.form)
    is_same = held.form.source == source_of(parsed)
    form = held.form if is_same else past_notes.relocated(parsed, planned.layout, held.form)
    if form is None:
        return None
    planned, notes = repeat(memory, planned, form), held.notes
    if not planned.note or past_notes.shared_text(parsed, planned.layout) != held.shared_text:
        return None
    if planned.note.text != notes[-1].text:
        place = moving.note_place(parsed.dialect, layout.request, parsed.endpoint, parsed.rules)
        if place is None:
            return None
        notes = (*notes, PastNote(layout.blocks[-1].item + 1, place, planned.note.text))
    turns, place, _ = notes[-1]
    form = replace(form, messages=turns, note_at=place.name, more_notes=len(notes) > 1)
    planned = past_notes.put_back(memory, replace(planned, recipe=untouched.recipe), notes)
    return _settled(memory, planned, form)


def _settled(memory: Memory, planned: Planned, form: Recipe) -> Planned:
    """With no `edits`, as these can never be taken back or switched off."""
    recipe = planned.recipe
    planned = stable_prefix.locate(let_drop(memory, planned) if form.drops else planned)
    planned = stabilizer.end_shared_text(planned)
    return replace(planned, form=form, recipe=recipe, edits=frozenset())


def let_drop(memory: Memory, planned: Planned) -> Planned:
    parsed, request = planned.parsed, planned.layout.request
    document, headers = binding.dropping(parsed.dialect, request, parsed.headers)
    planned = editing.noted(with_prompt(memory, planned, document), drops=True)
    repairs = (*planned.repairs, Repair(Flag.THINKING_DROPPED, detail=DROPPED))
    return replace(planned, headers={**planned.headers, **headers}, repairs=repairs)


def _is_claude(parsed: Parsed) -> bool:
    """By name, and in its own format: only there is it known how thinking is dropped."""
    return parsed.dialect.thinking_path is not None and identify(parsed.model).family == "claude"
