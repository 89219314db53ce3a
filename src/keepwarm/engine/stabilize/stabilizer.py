"""`stabilize = true`: tools by name, and lines that differ behind the text that does not."""

from collections.abc import Container
from datetime import UTC, datetime

from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.cache.layout import Layout
from keepwarm.engine import editing
from keepwarm.engine.editing import with_prompt
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize.drift import BY_USER, Seen
from keepwarm.engine.stabilize.loose_lines import Line, loose_lines
from keepwarm.engine.stabilize.opening_lines import Opening, opening_lines
from keepwarm.engine.stabilize.repairs import Note, Recipe, Repair
from keepwarm.engine.values import Planned
from keepwarm.formats import moving
from keepwarm.formats.base import MARKED, NotePlace
from keepwarm.formats.blocks import Kind, Request, format_path
from keepwarm.formats.document import Document
from keepwarm.formats.tool_order import sort_tools
from keepwarm.providers.rules import Control

# These tell the model that the lines are not the user's, and keepwarm that they were moved.
OPEN, CLOSE = "<system-context>\n", "\n</system-context>"
BEHIND = "the end of the system text"

Spans = dict[int, list[tuple[int, int]]]  # by block, where each line starts and stops

_MOST_BLOCKS = 16  # of the system text, that are looked at
_MOST_WATCHED = 24  # lines of one block
_LONGEST_NOTE = 2**16
_DAY = 86_400


def repair(memory: Memory, planned: Planned, *, learned: bool = True) -> Planned | None:
    """The repaired request, less the moved lines. None if keepwarm has stabilized it before.

    So the planner, the pings and diagnosis never see those lines. `add_note` puts them back.
    Unless `learned`, the repairs follow from the request alone.
    """
    return _Repairs(memory, planned, memory.drift.found if learned else ()).repair()


def repeat(memory: Memory, planned: Planned, recipe: Recipe) -> Planned:
    """In place of `repair`: do just what was done to an earlier try of this request."""
    return _Repairs(memory, planned).repeat(recipe)


def end_shared_text(planned: Planned) -> Planned:
    """Unless more is known, what is shared ends before the lines that were put behind it."""
    system, is_marked = planned.layout.system, planned.parsed.rules.control in MARKED
    has_moved = any(repair.detail == BEHIND for repair in planned.repairs)
    if has_moved and planned.stable is None and is_marked and len(system) > 1:
        return replace(planned, stable=system[-2])
    return planned


def add_note(planned: Planned) -> Planned:
    if (note := planned.note) is None:
        return planned
    document = moving.with_note(planned.parsed.dialect, planned.json, note.place, note.text)
    return replace(planned, document=document)


class _Repairs:
    """Each repair puts a new value in `_planned`."""

    def __init__(self, memory: Memory, planned: Planned, found: Container[int] = ()) -> None:
        self._memory, self._planned, self._found = memory, planned, found
        self._parsed, self._paused = planned.parsed, planned.paused
        self._seen = Seen()

    def repair(self) -> Planned | None:
        parsed, layout = self._parsed, self._planned.layout
        if parsed.rules.control is Control.NONE or parsed.hints.cache is False:
            return self._planned
        # In a thread, a note would stay in the history.
        whole = not (parsed.stateful or parsed.in_thread)
        lines = self._per_call_lines(layout) if whole else {}
        behind = self._opening_lines(layout, lines) if whole else {}
        if not lines and self._ends_with_note(layout):
            return None
        moving.keep_reading(layout.request)
        spans = {at: sorted((line.start, line.stop) for line in lines[at]) for at in sorted(lines)}
        note_at = self._note_place(layout) if lines else None
        self._rearrange(spans if note_at else {}, note_at, behind, sort=True)
        return replace(self._planned, seen=self._seen)

    def repeat(self, recipe: Recipe) -> Planned:
        note_at = NotePlace[recipe.note_at] if recipe.note_at else None
        moving.keep_reading(self._planned.layout.request)
        self._rearrange(recipe.moved, note_at, recipe.behind, sort=recipe.sorted)
        return self._planned

    def _rearrange(
        self, lines: Spans, note_at: NotePlace | None, behind: Spans, *, sort: bool
    ) -> None:
        layout = self._planned.layout
        document, taken = self._take_out(layout, lines, behind)
        to_note = [(place, said) for place, said, is_behind in taken if not is_behind]
        to_system = [(place, said) for place, said, is_behind in taken if is_behind]
        if to_note and note_at is not None:
            text, first = OPEN + "\n".join(said for _, said in to_note) + CLOSE, min(lines)
            note = Note(note_at, text, (first, lines[first][0][0]))
            self._planned = replace(self._planned, note=note)
            moved = (Repair(Flag.LINES_MOVED, *line, note_at.value) for line in to_note)
            edit = editing.note_after(layout.blocks[-1])
            self._did(edit, *moved, moved=lines, note_at=note_at.name)
        self._lay_out(self._sort(document) if sort else document)
        if to_system:
            self._lay_out(self._after_system("\n".join(said for _, said in to_system)))
            moved = (Repair(Flag.LINES_MOVED, *line, BEHIND) for line in to_system)
            self._did(editing.OPENING, *moved, behind=behind)

    def _lay_out(self, document: Document) -> None:
        if document is not self._planned.document:
            self._planned = with_prompt(self._memory, self._planned, document)

    def _did(self, edit: str | None, *repairs: Repair, **steps: object) -> None:
        planned = editing.noted(self._planned, **steps)
        edits = planned.edits | {edit} if edit else planned.edits
        self._planned = replace(planned, edits=edits, repairs=planned.repairs + repairs)

    def _sort(self, document: Document) -> Document:
        if editing.TOOL_ORDER in self._paused:
            return document
        ordered, names = sort_tools(self._parsed.dialect, document)
        if ordered is not document:
            self._did(editing.TOOL_ORDER, Repair(Flag.TOOLS_SORTED, detail=", ".join(names)))
        self._did(None, sorted=True)  # a later turn may have them in another order
        return ordered

    # Per-call lines

    def _per_call_lines(self, layout: Layout) -> dict[int, list[Line]]:
        parsed, drift, found = self._parsed, self._memory.drift, {}
        hinted = len(parsed.hints.stable_prefix or "") if self._planned.stable is not None else 0
        for index in self._texts(layout):
            key = layout.blocks[index].digest ^ parsed.account
            if (lines := drift.lines.get(key)) is None:
                lines = drift.lines.put(key, self._watched(self._text(layout.request, index)))
            if hinted > 0:
                lines = [(slot, line) for slot, line in lines if line.start >= hinted]
                hinted -= len(self._text(layout.request, index))
            self._seen.lines += lines
            if chosen := [
                line
                for slot, line in lines
                if line.certain or slot in self._found or _is_today(line, parsed.at)
            ]:
                found[index] = chosen
        return found

    def _watched(self, text: str) -> list[tuple[int, Line]]:
        lines = loose_lines(text)
        # Programs put what changes at one end or the other.
        lines.sort(key=lambda line: (not line.per_call, min(line.start, len(text) - line.stop)))
        kept = sorted(lines[:_MOST_WATCHED], key=lambda line: line.start)
        return [(self._memory.keyed(self._parsed.account, line.slot), line) for line in kept]

    def _opening_lines(self, layout: Layout, per_call: dict[int, list[Line]]) -> Spans:
        """Those that differ by user. Any that differ by call are added to `per_call`."""
        parsed, memory, texts = self._parsed, self._memory, self._texts(layout)
        if not texts or self._planned.stable is not None:
            return {}
        key = layout.blocks[texts[-1]].chain ^ parsed.account
        if (opening := memory.drift.openings.get(key)) is None:
            read = {at: self._text(layout.request, at) for at in texts}
            lines, is_long = opening_lines(read)
            lines = [
                (at, replace(line, slot=memory.keyed(parsed.account, line.slot)))
                for at, line in lines
                if not moving.must_stay(read[at][line.start : line.stop], parsed.endpoint)
            ]
            opening = memory.drift.openings.put(key, Opening(lines, is_long))
        # A conversation that is cached as it stands would lose more than it gained.
        is_cached = max(editing.held(memory, self._planned), default=-1) >= layout.messages.start
        may_move = opening.is_long and not is_cached and editing.OPENING not in self._paused
        if parsed.rules.control is Control.BREAKPOINTS:  # one has to end the shared text
            may_move = may_move and layout.blocks[texts[-1]].markable
        behind: Spans = {}
        for at, line in opening.lines:
            if any(
                line.start < each.stop and each.start < line.stop for each in per_call.get(at, ())
            ):
                continue
            self._seen.opening.append((line.slot, line))
            by_user = line.slot ^ BY_USER in self._found
            if line.slot in self._found or (by_user and line.per_call):
                per_call.setdefault(at, []).append(line)
            elif by_user and may_move:
                behind.setdefault(at, []).append((line.start, line.stop))
        return behind

    def _note_place(self, layout: Layout) -> NotePlace | None:
        parsed = self._parsed
        note_at = moving.note_place(parsed.dialect, layout.request, parsed.endpoint, parsed.rules)
        if note_at is None or not self._can_end_before_note(layout):
            self._did(
                None, Repair(Flag.STABILIZE_STOOD_DOWN, detail="no line can follow this last turn")
            )
            return None
        return None if editing.note_after(layout.blocks[-1]) in self._paused else note_at

    def _take_out(
        self, layout: Layout, lines: Spans, behind: Spans
    ) -> tuple[Document, list[tuple[str, str, bool]]]:
        """The request without them, and each one's place, text, and whether it is of `behind`."""
        dialect, request = self._parsed.dialect, layout.request
        document = request.document
        taken: list[tuple[str, str, bool]] = []
        emptied: list[int] = []
        for index in sorted({*lines, *behind}, reverse=True):
            if (path := moving.text_path(dialect, request, index)) is None:
                continue
            text, place = self._text(request, index), format_path(dialect.path(request, index))
            for start, stop in sorted(
                [*lines.get(index, ()), *behind.get(index, ())], reverse=True
            ):
                is_behind = (start, stop) in behind.get(index, ())
                taken.insert(0, (place, text[start:stop].rstrip(), is_behind))
                text = text[:start] + text[stop:]
            if text.strip():
                document = document.set(path, text)
            else:
                document = moving.drop(document, path)
                emptied.append(index)
        if not taken:
            return self._planned.json, []
        noted = not all(is_behind for *_, is_behind in taken)
        document = dialect.with_listed_turns(document) if noted else document
        return self._keep_markers(request, document, emptied, noted), taken

    def _after_system(self, text: str) -> Document:
        """In a block of its own where the one before can then take a marker."""
        parsed, layout = self._parsed, self._planned.layout
        last = max(at for at in layout.system if layout.blocks[at].kind is Kind.TEXT)
        path = moving.text_path(parsed.dialect, layout.request, last)
        if path is None or (parsed.rules.control in MARKED and layout.blocks[last].markable):
            return parsed.dialect.add_text(layout.request, last, text)
        return self._planned.json.set(path, f"{self._text(layout.request, last)}\n\n{text}")

    def _can_end_before_note(self, layout: Layout) -> bool:
        parsed, request = self._parsed, layout.request
        if parsed.rules.control is not Control.BREAKPOINTS:
            return True
        explicit = parsed.dialect.is_explicit(request.document)
        if explicit is not None:
            return explicit
        tail = len(layout.blocks) - 1
        others = sum(each.index != tail for each in self._planned.staying.markers)
        markable = layout.markable(tail) or request.runs[-1].bare
        return markable and others < parsed.rules.max_markers and not self._paused

    def _keep_markers(
        self, old: Request, document: Document, emptied: list[int], noted: bool
    ) -> Document:
        """A marker on a block that is gone, or that would land on a note, goes one block back."""
        dialect, rules = self._parsed.dialect, self._parsed.rules
        ends = [
            (index - sum(gone <= index for gone in emptied), ttl)
            for index, ttl in old.markers
            if index in emptied
        ]
        ttl = dialect.request_marker(document) if noted and rules.control in MARKED else None
        if ttl is not None:
            document = moving.without_request_marker(document)
            ends.append((len(old.blocks) - len(emptied) - 1, ttl))
        if not ends:
            return document
        request = self._memory.reader.read(dialect, document, rules)
        taken = {index for index, _ in request.markers}
        for end, ttl in reversed(ends):
            fit = (at for at in range(end, -1, -1) if dialect.accepts(request.blocks[at], rules))
            if (index := next(fit, None)) is not None and index not in taken:
                taken.add(index)
                document = dialect.mark(document, request, index, ttl or None, rules)
        return document

    def _ends_with_note(self, layout: Layout) -> bool:
        if len(layout.messages) < 2:
            return False
        before, last = layout.blocks[-2:]
        if last.kind is not Kind.TEXT or last.size - before.size > _LONGEST_NOTE:
            return False
        text = self._text(layout.request, len(layout.blocks) - 1)
        return text.startswith(OPEN) and text.endswith(CLOSE)

    def _texts(self, layout: Layout) -> list[int]:
        return [at for at in layout.system[:_MOST_BLOCKS] if layout.blocks[at].kind is Kind.TEXT]

    def _text(self, request: Request, index: int) -> str:
        value = self._parsed.dialect.part(request, index).value
        return value if isinstance(value, str) else ""


def _is_today(line: Line, now: float) -> bool:
    """In any time zone. A policy's fixed date, or an example's, is not."""
    return line.today is not None and any(
        datetime.fromtimestamp(now + shift, UTC).date().isoformat() == line.today
        for shift in (0, -_DAY, _DAY)
    )
