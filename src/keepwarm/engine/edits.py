"""Every edit that keepwarm can make to a request, and `Planned`, which holds a list of them.

`deciding` chooses the list, and `editing.apply` makes the edits in order. After a rejection the
request is sent with a shorter list. `past_edits` keeps the lists that a later request must repeat.

To add an edit, subclass `Edit` and choose it in `deciding`. Add it to `Stored` if it holds no text.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import ClassVar, NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.cache.layout import Layout, Marking
from keepwarm.engine.stabilize.drift import Watched
from keepwarm.engine.stabilize.outlines import Outlined
from keepwarm.engine.trust import EditKinds
from keepwarm.engine.values import Parsed
from keepwarm.formats import rewriting
from keepwarm.formats.base import MARKED, REQUEST_MARKER_PATH, NotePlace
from keepwarm.formats.blocks import Block, Kind, Request, Section, format_path
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Reader
from keepwarm.formats.trimming import messages_of
from keepwarm.planning.decisions import Decision
from keepwarm.providers.rules import Control, Routing, Rules

# The kinds of edit, which `Trust` switches off one by one. These names are logged and stored.
SPLIT = "split of the system text"
MESSAGE_SPLIT = "split of a message"
TOOL_ORDER = "order of the tools"
OPENING = "opening line moved behind the system text"
TRIMS = "deferral of trims"
CACHE_KEY = "cache key"
SESSION_HEADER = "session header"
STREAM_USAGE = "request for stream usage"
DIAGNOSTICS = "request for cache diagnostics"
LONG_LIFETIME = "longer lifetime"
RETIMING = "new lifetime for the caller's marker"
REPLACING = "removal of the caller's markers"
EXPLICIT_MODE = "explicit mode"
REQUEST_MARKER = "marker on the request"

# These tell the model that the lines are not the user's, and keepwarm that they were moved.
OPEN, CLOSE = "<system-context>\n", "\n</system-context>"
DROPPED = (
    "Thinking may be signed over edits that keepwarm can no longer repeat, "
    "so the provider was allowed to drop it."
)

_ROLES = ("system", "user", "assistant", "tool")
_QUOTED = 60  # characters before a cut, in a preview

Cuts = dict[int, list[int]]  # by block, the characters before which its text is cut, in order
Spans = dict[int, list[tuple[int, int]]]  # by block, where each line starts and stops


def marker_on(block: Block) -> str:
    return f"marker on {_name_of(block)}"


def note_after(block: Block) -> str:
    return f"lines moved to after {_name_of(block)}"


def split_of(layout: Layout, index: int) -> str:
    return SPLIT if index in layout.system else MESSAGE_SPLIT


def _name_of(block: Block) -> str:
    # Any other role is the caller's own text, which must not be stored.
    return f"{block.role} {block.kind}" if block.role in _ROLES else block.kind


def last_asked(layout: Layout) -> int:
    """The last block, leaving out the reply so far that a retry may add."""
    asked = (at for at in reversed(layout.messages) if layout.blocks[at].role != "assistant")
    return next(asked, layout.messages.start)


class Repair(Struct, frozen=True, omit_defaults=True):
    """An edit, described for a preview. Its kind is also a flag of the call's record."""

    kind: Flag
    path: str = ""
    text: str = ""  # the moved line, or the line before the cut; never stored
    detail: str = ""

    def __str__(self) -> str:
        if self.kind is Flag.TOOLS_SORTED:
            return f"tools are sorted: {self.detail}"
        if self.kind is Flag.LINES_MOVED:
            return f'{self.path}: "{self.text}" moves to {self.detail}'
        if self.kind in (Flag.SYSTEM_SPLIT, Flag.MESSAGE_SPLIT):
            return f'{self.path} is split {self.detail}, after "{self.text}"'
        if self.kind in (Flag.THINKING_DROPPED, Flag.TRIMS_DEFERRED):
            return self.detail
        return f"stabilize stands down: {self.detail}"


class Note(Struct, frozen=True):
    """The lines that were taken out of the system text, to follow a turn."""

    place: NotePlace
    text: str
    turns: int  # how many of the caller's messages it follows
    taken_from: tuple[int, int]  # the block and the character at which the first line stood


class Deferral(Struct, frozen=True):
    """A history that has messages which the program has trimmed."""

    sent: tuple[Raw | int, ...]  # each is a held message, or the number of one of the program's
    source: int = 0  # the name of the `HeldHistory` that it extends
    spent: float = 0  # on carrying held messages, since a trim was last taken
    debt: float = 0  # what taking the trim would cost now


class Edit(Struct, frozen=True, tag=True, array_like=True):
    """Each method is given the request as the edits before this one have left it."""

    kind: ClassVar[str | None] = None  # unless it depends on the request
    is_visible: ClassVar[bool] = False  # to the model, so that thinking is signed over it
    needs_layout: ClassVar[bool] = False  # the prompt has to be laid out again after it

    def apply(self, to: Planned, reader: Reader) -> Planned:
        return to

    def kinds(self, to: Planned) -> set[str]:
        """What to blame if the provider rejects it."""
        return {self.kind} if self.kind else set()

    def describe(self, to: Planned) -> list[Repair]:
        return []

    def is_permanent(self, rules: Rules) -> bool:
        """Whether even a fallback keeps it."""
        return False


class Applied(NamedTuple):
    edit: Edit
    before: Layout
    kinds: set[str]  # none, if it changed nothing
    repairs: list[Repair]


# Edits to the prompt. They come first in a list, as the others name blocks of the result.


class PromptEdit(Edit, frozen=True):
    is_visible = needs_layout = True


class Cut(PromptEdit, frozen=True):
    """Make several text blocks of one, so that a marker can end the text that is shared."""

    cuts: Cuts
    is_hinted: bool = False  # by `stable_prefix`, and not by `stabilize`

    def apply(self, to: Planned, reader: Reader) -> Planned:
        document = to.json
        for index, pieces in reversed(self._pieces(to).items()):
            document = to.parsed.dialect.split(document, to.layout.request, index, pieces)
        return replace(to, document=document)

    def kinds(self, to: Planned) -> set[str]:
        return {split_of(to.layout, index) for index in self.cuts}

    def describe(self, to: Planned) -> list[Repair]:
        repairs = []
        for index, pieces in () if self.is_hinted else self._pieces(to).items():
            flag = Flag.SYSTEM_SPLIT if index in to.layout.system else Flag.MESSAGE_SPLIT
            line = pieces[-2].rstrip()[-_QUOTED:].rpartition("\n")[2]
            where = f"at character {self.cuts[index][-1]:,}"
            detail = where if len(pieces) == 2 else f"in {len(pieces):,}, the last time {where}"
            repairs.append(Repair(flag, _path(to, index), line, detail))
        return repairs

    def is_permanent(self, rules: Rules) -> bool:
        """A worker with no state expects that thinking was signed over the hint's cut."""
        return self.is_hinted and rules.binds_thinking

    def blocks(self, index: int) -> range:
        """The blocks that block `index` becomes."""
        start = index + sum(len(offsets) for at, offsets in self.cuts.items() if at < index)
        return range(start, start + len(self.cuts.get(index, ())) + 1)

    def _pieces(self, to: Planned) -> dict[int, list[str]]:
        """By block. Stored cuts may not fit a message that the caller has rewritten since."""
        dialect, layout, found = to.parsed.dialect, to.layout, {}
        for index in sorted(at for at in self.cuts if at < len(layout.blocks)):
            if self.is_hinted or dialect.can_split(layout.request, index, layout.rules):
                text = to.text(index)
                pieces = [text[a:b] for a, b in pairwise([0, *self.cuts[index], len(text)])]
                if all(piece and not piece.isspace() for piece in pieces):
                    found[index] = pieces
        return found


class SortTools(PromptEdit, frozen=True):
    """It is listed even where they are in order, since a later turn may shuffle them."""

    kind = TOOL_ORDER

    def apply(self, to: Planned, reader: Reader) -> Planned:
        return replace(to, document=rewriting.sort_tools(to.parsed.dialect, to.json)[0])

    def describe(self, to: Planned) -> list[Repair]:
        ordered, names = rewriting.sort_tools(to.parsed.dialect, to.json)
        return [] if ordered is to.json else [Repair(Flag.TOOLS_SORTED, detail=", ".join(names))]


class MoveLines(PromptEdit, frozen=True):
    """Take lines out of the system text, and put them behind the text that stays the same.

    Those for the note wait in `Planned.note`, so the planner, pings and diagnosis never see them.
    """

    to_end: Spans  # of the system text
    to_note: Spans = {}
    place: NotePlace | None = None  # of the note

    def apply(self, to: Planned, reader: Reader) -> Planned:
        dialect, rules, note = to.parsed.dialect, to.parsed.rules, None
        document, emptied = self._take_out(to)
        if (noted := [line for _, line in _lines(to, self.to_note)]) and self.place:
            own, first = to.parsed.layout, min(self.to_note)
            turns, text = own.blocks[last_asked(own)].item + 1, OPEN + "\n".join(noted) + CLOSE
            note = Note(self.place, text, turns, (first, self.to_note[first][0][0]))
            document = dialect.with_listed_turns(document)
        document = _keep_markers(to, reader, document, emptied, has_note=note is not None)
        if behind := [line for _, line in _lines(to, self.to_end)]:
            document = _after_system(to, reader.read(dialect, document, rules), "\n".join(behind))
        return replace(to, document=document, note=note)

    def kinds(self, to: Planned) -> set[str]:
        kinds = {note_after(to.layout.blocks[last_asked(to.layout)])} if self.to_note else set()
        return kinds | {OPENING} if self.to_end else kinds

    def describe(self, to: Planned) -> list[Repair]:
        goals = (self.to_note, str(self.place)), (self.to_end, "the end of the system text")
        return [
            Repair(Flag.LINES_MOVED, _path(to, index), line, goal)
            for spans, goal in goals
            for index, line in _lines(to, spans)
        ]

    def _take_out(self, to: Planned) -> tuple[Document, list[int]]:
        """The request without the lines, and the blocks that this leaves out altogether."""
        document, emptied = to.json, []
        for index in sorted({*self.to_note, *self.to_end}, reverse=True):
            if (path := rewriting.text_path(to.parsed.dialect, to.layout.request, index)) is None:
                continue
            text, spans = to.text(index), self.to_note.get(index, []) + self.to_end.get(index, [])
            for start, stop in sorted(spans, reverse=True):
                text = text[:start] + text[stop:]
            if text.strip():
                document = document.set(path, text)
            else:
                document = rewriting.drop_block(document, path)
                emptied.append(index)
        return document, emptied


def _path(to: Planned, index: int) -> str:
    return format_path(to.parsed.dialect.path(to.layout.request, index))


def _lines(to: Planned, spans: Spans) -> list[tuple[int, str]]:
    """Each line that can be moved, with its block."""
    movable = (at for at in spans if rewriting.text_path(to.parsed.dialect, to.layout.request, at))
    return [(at, to.text(at)[a:b].rstrip()) for at in sorted(movable) for a, b in sorted(spans[at])]


def _keep_markers(
    to: Planned, reader: Reader, document: Document, emptied: list[int], *, has_note: bool
) -> Document:
    """A marker on a block that is gone, or that would land on a note, goes one block back."""
    dialect, rules = to.parsed.dialect, to.parsed.rules
    ends = [
        (index - sum(gone <= index for gone in emptied), ttl)
        for index, ttl in to.layout.request.markers
        if index in emptied
    ]
    ttl = dialect.request_marker(document) if has_note and rules.control in MARKED else None
    if ttl is not None:
        document = document.without(*REQUEST_MARKER_PATH)
        ends.append((last_asked(to.layout) - len(emptied), ttl))
    if not ends:
        return document
    request = reader.read(dialect, document, rules)
    taken = {index for index, _ in request.markers}
    for end, ttl in reversed(ends):
        fit = (at for at in range(end, -1, -1) if dialect.accepts(request.blocks[at], rules))
        if (index := next(fit, None)) is not None and index not in taken:
            taken.add(index)
            document = dialect.mark(document, request, index, ttl or None, rules)
    return document


def _after_system(to: Planned, request: Request, text: str) -> Document:
    """In a block of its own where the one before can then take a marker."""
    dialect = to.parsed.dialect
    last = max(at for at in request.span(Section.SYSTEM) if request.blocks[at].kind is Kind.TEXT)
    path = rewriting.text_path(dialect, request, last)
    if path is None or (to.parsed.rules.control in MARKED and request.blocks[last].markable):
        return dialect.add_text(request, last, text)
    return request.document.set(path, f"{dialect.part(request, last).value}\n\n{text}")


class DeferTrims(PromptEdit, frozen=True):
    """Send the history that is cached, in place of the program's trimmed one."""

    deferral: Deferral
    kind = TRIMS

    def apply(self, to: Planned, reader: Reader) -> Planned:
        own = messages_of(to.layout.request)
        sent = [own[each].raw if isinstance(each, int) else each for each in self.deferral.sent]
        document = to.json.splice(own[0].run.path, own[0].item, own[-1].item + 1, sent)
        return replace(to, document=document, deferral=self.deferral)

    def describe(self, to: Planned) -> list[Repair]:
        held = sum(isinstance(each, Raw) for each in self.deferral.sent)
        detail = f"trims are deferred: {held:,} of the messages go as they were first sent"
        return [Repair(Flag.TRIMS_DEFERRED, detail=detail)]


class KeepNotes(PromptEdit, frozen=True):
    """In signed history, each note stays where the thinking saw it."""

    notes: tuple[Note, ...]

    def apply(self, to: Planned, reader: Reader) -> Planned:
        dialect, document = to.parsed.dialect, to.json
        for note in reversed(self.notes):
            document = rewriting.with_note_after(
                dialect, document, note.place, note.text, note.turns
            )
        return replace(to, document=document, note=None)


class DropThinking(PromptEdit, frozen=True):
    """Let the provider drop thinking that is bound to another prompt."""

    def apply(self, to: Planned, reader: Reader) -> Planned:
        parsed = to.parsed
        document, headers = rewriting.dropping_thinking(
            parsed.dialect, to.layout.request, parsed.headers
        )
        return replace(to, document=document, headers={**to.headers, **headers})

    def describe(self, to: Planned) -> list[Repair]:
        return [Repair(Flag.THINKING_DROPPED, detail=DROPPED)]

    def is_permanent(self, rules: Rules) -> bool:
        return True


class Decline(Edit, frozen=True):
    """Stands in for an edit of `stabilize` that cannot be made, to say why."""

    reason: str

    def describe(self, to: Planned) -> list[Repair]:
        return [Repair(Flag.STABILIZE_STOOD_DOWN, detail=self.reason)]


class Unmark(Edit, frozen=True):
    """Take the caller's markers out. The blocks stay as they are."""

    kind = REPLACING
    needs_layout = True

    def apply(self, to: Planned, reader: Reader) -> Planned:
        parsed, document = to.parsed, rewriting.without_block_markers(to.layout.request)
        if not parsed.in_thread:  # there, the request's marker has to be the same on every turn
            document = parsed.dialect.unmark_request(document, parsed.rules)
        return replace(to, document=document)


# Cache metadata, and last of all the note


class Mark(Edit, frozen=True):
    """What a marking adds to the caller's own. Lifetimes are given by name."""

    added: list[tuple[int, str]] = []  # block, and lifetime
    retimed: list[tuple[int, str]] = []  # all of the caller's markers, or none
    lifetime: str | None = None  # for the whole request
    explicit: bool = False

    @classmethod
    def of(cls, layout: Layout, marking: Marking) -> Mark:
        rules, theirs = layout.rules, layout.theirs
        taken = {marker.index for marker in theirs.markers}
        kept = tuple(marker for marker in marking.markers if marker.index in taken)
        # A breakpoint has the request's lifetime, and so asks for none of its own.
        inherited = marking.lifetime if rules.control is Control.BREAKPOINTS else None
        added = [
            (each.index, (rules.lifetimes[0] if each.lifetime == inherited else each.lifetime).name)
            for each in marking.markers
            if each.index not in taken
        ]
        retimed = [(each.index, each.lifetime.name) for each in kept if kept != theirs.markers]
        lifetime = marking.lifetime.name if marking.lifetime and not theirs.lifetime else None
        return cls(added, retimed, lifetime, marking.explicit and not theirs.explicit)

    def apply(self, to: Planned, reader: Reader) -> Planned:
        return replace(to, document=self.write(to, to.json))

    def write(self, to: Planned, document: Document) -> Document:
        dialect, rules, request = to.parsed.dialect, to.parsed.rules, to.layout.request
        on_blocks = {index for index, _ in request.markers}
        for index, name in self.retimed:
            path = dialect.marker_path(request, index) if index in on_blocks else None
            on_blocks.discard(index)  # a second marker at this block is the request's
            document = dialect.retime(document, path or REQUEST_MARKER_PATH, name)
        for index, name in reversed(self.added):
            document = dialect.mark(document, request, index, _ttl(name, rules), rules)
        ttl = _ttl(self.lifetime, rules)
        if rules.control is not Control.REQUEST_MARKER:
            return dialect.set_options(document, ttl=ttl, explicit=self.explicit)
        return dialect.mark_request(document, ttl) if self.lifetime else document

    def kinds(self, to: Planned) -> set[str]:
        rules, lifetimes = to.parsed.rules, [self.lifetime, *(name for _, name in self.added)]
        is_on_request = rules.control is Control.REQUEST_MARKER
        used = {
            LONG_LIFETIME: any(_ttl(name, rules) for name in lifetimes),
            RETIMING: self.retimed,
            EXPLICIT_MODE: self.explicit and not is_on_request,
            REQUEST_MARKER: self.lifetime and is_on_request,
        }
        markers = {marker_on(to.layout.blocks[index]) for index, _ in self.added}
        return markers | {kind for kind in used if used[kind]}


def _ttl(name: str | None, rules: Rules) -> str | None:
    """The lifetime to ask for. None for the one that the provider gives unasked."""
    lifetime = rules.lifetime(name)
    return None if lifetime == rules.lifetimes[0] else lifetime.name


class AddRoutingKey(Edit, frozen=True):
    """Add a key that steers calls with a common prefix to the machine that holds it."""

    key: str

    def apply(self, to: Planned, reader: Reader) -> Planned:
        parsed = to.parsed
        if (header := self._header(parsed.rules)) is None:
            return replace(to, document=parsed.dialect.set_key(to.json, self.key))
        theirs = {header.lower(), *parsed.rules.other_session_headers}
        if theirs.intersection(map(str.lower, parsed.headers)):
            return to
        if parsed.dialect.has_session(to.json):
            return to
        return replace(to, headers={**to.headers, header: self.key})

    def kinds(self, to: Planned) -> set[str]:
        return {SESSION_HEADER if self._header(to.parsed.rules) else CACHE_KEY}

    def _header(self, rules: Rules) -> str | None:
        return rules.session_header if rules.routing is Routing.SESSION_HEADER else None


class AskDiagnosis(Edit, frozen=True):
    reply: str | None  # the one to compare with; None on a first turn
    kind = DIAGNOSTICS

    def apply(self, to: Planned, reader: Reader) -> Planned:
        return replace(to, document=to.parsed.dialect.ask_diagnosis(to.json, self.reply))


class AskUsage(Edit, frozen=True):
    kind = STREAM_USAGE

    def apply(self, to: Planned, reader: Reader) -> Planned:
        return replace(to, document=to.parsed.dialect.ask_usage(to.json))


class AddNote(Edit, frozen=True):
    note: Note
    is_visible = True

    def apply(self, to: Planned, reader: Reader) -> Planned:
        dialect, note = to.parsed.dialect, self.note
        if last_asked(to.layout) == to.layout.last:
            return replace(
                to, document=rewriting.with_note(dialect, to.json, note.place, note.text)
            )
        document = rewriting.with_note_after(dialect, to.json, note.place, note.text, note.turns)
        return replace(to, document=document)


# Lists that a later request has to repeat

# These hold places and no text, so they can be saved and passed to other workers. Their names and
# the order of their fields are part of the saved format.
Stored = Cut | SortTools | MoveLines | DropThinking | Unmark | Mark | AskDiagnosis


class Form(Struct, frozen=True, array_like=True):
    """The edits that a request's thinking is signed over: those that the model could see."""

    edits: tuple[Stored, ...] = ()
    source: int = 0  # names the caller's system text, which the edits are places in
    turns: int = 0  # how many of the caller's messages its note follows, if it has one
    more_notes: bool = False  # it had later notes too, which only its worker holds


class Planned(Struct, frozen=True, kw_only=True):
    """The request to send, and the list of edits that made it from the caller's."""

    parsed: Parsed
    applied: tuple[Applied, ...] = ()
    document: Document | None
    headers: Mapping[str, str] = {}  # to add
    prompt: Layout | None  # as edited, less markers of ours and the note; None if unread
    note: Note | None = None  # the lines that `stabilize` moved to the end
    deferral: Deferral | None = None  # in shadow: the one that it would have had
    stable: int | None = None  # the block in which the `stable_prefix` hint ends
    flags: tuple[Flag, ...] = ()

    decision: Decision | None = None  # what it should read and write, in every world
    ours: Marking | None = None  # None where the marking is left to the caller

    paused: EditKinds = frozenset()  # those that are switched off
    rejected: EditKinds = frozenset()  # on a second try: those that the first had
    form: Form | None = None  # what its thinking is signed over
    projected_form: Form | None = None  # in shadow: the form that it would have had
    tried: frozenset[int] = frozenset()  # the forms that were rejected before this try

    # What `stabilize` learns, once the provider has accepted the request.
    watched: Watched | None = None
    outlined: Outlined | None = None

    @property
    def layout(self) -> Layout:
        """The prompt, for the steps that only a request which was read goes through."""
        assert self.prompt is not None
        return self.prompt

    @property
    def json(self) -> Document:
        """The document, for those same steps."""
        assert self.document is not None
        return self.document

    @property
    def marking(self) -> Marking:
        return self.ours or self.layout.theirs

    def text(self, index: int) -> str:
        """Of one block of the prompt. Empty, if that is not text."""
        value = self.parsed.dialect.part(self.layout.request, index).value
        return value if isinstance(value, str) else ""

    # What follows from the list

    @property
    def edits(self) -> list[Edit]:
        return [each.edit for each in self.applied]

    def is_fixed(self, edit: Edit) -> bool:
        """Whether the edit can be neither taken back nor switched off."""
        return edit.is_visible if self.form else edit.is_permanent(self.parsed.rules)

    @property
    def kinds(self) -> EditKinds:
        """Of the edits that can be taken back."""
        optional = (each for each in self.applied if each.kinds and not self.is_fixed(each.edit))
        return frozenset(kind for each in optional for kind in each.kinds)

    @property
    def repairs(self) -> tuple[Repair, ...]:
        return tuple(repair for each in self.applied for repair in each.repairs)

    @property
    def repeated(self) -> tuple[Stored, ...]:
        """What a retry has to repeat. A signed form is left out, as the retry finds that itself."""
        edits = (edit for edit in self.edits if not (self.form and edit.is_visible))
        return tuple(edit for edit in edits if isinstance(edit, Stored))

    @property
    def key(self) -> str | None:
        """The routing key that keepwarm added."""
        added = (each.edit for each in self.applied if each.kinds)
        return next((edit.key for edit in added if isinstance(edit, AddRoutingKey)), None)

    @property
    def replaced(self) -> Marking | None:
        """The caller's marking, if it was taken out."""
        return next((e.before.theirs for e in self.applied if isinstance(e.edit, Unmark)), None)

    @property
    def shared_end(self) -> int | None:
        """The block that ends the text which is known to be shared."""
        system, has_moved = self.layout.system, any(OPENING in e.kinds for e in self.applied)
        if self.stable is None and has_moved and self.parsed.rules.control in MARKED:
            return system[-2] if len(system) > 1 else None
        return self.stable
