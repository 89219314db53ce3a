"""Thinking is signed over the note that its request had, so later turns have to repeat that note.

The caller sends only the present lines. Earlier ones are prompt text, so they are held in this
worker's memory alone, and are never stored or passed on.
"""

from msgspec.structs import replace

from keepwarm.cache.layout import Layout
from keepwarm.engine.editing import with_prompt
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize.loose_lines import loose_lines
from keepwarm.engine.stabilize.opening_lines import opening_lines
from keepwarm.engine.stabilize.repairs import PastNote, PastNotes, Recipe
from keepwarm.engine.stabilize.stabilizer import Spans
from keepwarm.engine.values import Parsed, Planned
from keepwarm.formats import moving
from keepwarm.formats.blocks import Kind

_LONGEST = 2000  # characters of a note that is held


def name_of(memory: Memory, parsed: Parsed, signature: str) -> int:
    """It leaves out the credential, which may rotate. Only the conversation has the signature."""
    return memory.keyed(parsed.endpoint.origin, signature)


def keep(memory: Memory, planned: Planned, form: Recipe, signature: str) -> None:
    parsed, notes = planned.parsed, planned.past_notes
    turns = parsed.layout.blocks[-1].item + 1
    if planned.note is not None:
        notes = (*notes, PastNote(turns, planned.note.place, planned.note.text))
    if notes and len(notes[-1].text) <= _LONGEST:
        held = PastNotes(notes, form, turns, shared_text(parsed, planned.layout))
        memory.forms.past_notes.put(name_of(memory, parsed, signature), held)


def find(memory: Memory, parsed: Parsed, layout: Layout) -> PastNotes | None:
    """Those that the history's last thinking was signed over."""
    if not memory.forms.past_notes:
        return None
    dialect, turn = parsed.dialect, None
    for at in reversed(layout.messages):
        if (block := layout.blocks[at]).kind is not Kind.THINKING:
            continue
        if block.item != (turn := turn or block.item):
            break
        signature = dialect.signature_of(dialect.part(layout.request, at))
        held = memory.forms.past_notes.get(name_of(memory, parsed, signature))
        if held is not None and held.turns == turn:
            return held
    return None


def shared_text(parsed: Parsed, layout: Layout) -> tuple[int, ...]:
    """A name for the system text as the model reads it."""
    system = layout.system[moving.is_stripped(layout.request, parsed.endpoint) :]
    return tuple(layout.blocks[at].digest for at in system)


def system_texts(parsed: Parsed, layout: Layout) -> dict[int, str]:
    texts = (at for at in layout.system if layout.blocks[at].kind is Kind.TEXT)
    return {at: parsed.dialect.part(layout.request, at).value for at in texts}


def relocated(parsed: Parsed, layout: Layout, form: Recipe) -> Recipe | None:
    """The same lines in this request, where their lengths may differ. None if they are gone."""
    texts = system_texts(parsed, layout)
    opening = opening_lines(texts).lines
    moved: Spans = {}
    behind: Spans = {}
    for at in sorted({*form.moved, *form.behind}):
        lines = [*(line for index, line in opening if index == at), *loose_lines(texts.get(at, ""))]
        stops, shift = {line.start: line.stop for line in lines}, 0
        for old in sorted([*form.moved.get(at, ()), *form.behind.get(at, ())]):
            if (stop := stops.get(start := old[0] + shift)) is None:
                return None
            (moved if old in form.moved.get(at, ()) else behind).setdefault(at, []).append(
                (start, stop)
            )
            shift = stop - old[1]
    return replace(form, moved=moved, behind=behind)


def put_back(memory: Memory, planned: Planned, notes: tuple[PastNote, ...]) -> Planned:
    """Each stays where the thinking saw it, and is from now on part of the history."""
    dialect, document = planned.parsed.dialect, planned.json
    for turns, place, text in reversed(notes):
        document = moving.with_note_after(dialect, document, place, text, turns)
    return with_prompt(memory, replace(planned, note=None, past_notes=notes), document)
