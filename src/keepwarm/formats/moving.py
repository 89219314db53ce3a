"""Taking text out of the system prompt, and putting a note at the end of a request."""

from typing import Any

from msgspec import Raw

from keepwarm.formats.base import Dialect, NotePlace
from keepwarm.formats.blocks import Request, Section
from keepwarm.formats.document import Document, History, Path, closed, decoded, is_string, opened
from keepwarm.providers.rules import Endpoint, Rules

_INSIDE = (NotePlace.TEXT, NotePlace.BLOCK)
_HEADER, _LONGEST_HEADER = "x-anthropic-billing-header:", 400


def keep_reading(request: Request) -> None:
    """Let an edited copy be read from where this reading of the history got to."""
    for run in request.runs:
        if isinstance(run.items, History) and run.items.checkpoint:
            run.items.resumed = run.items.checkpoint


def text_path(dialect: Dialect, request: Request, index: int) -> Path | None:
    """Where a text block's string is. None if it is written in a form that is not edited."""
    path = dialect.path(request, index)
    if isinstance(opened(request.document.node(*path)), dict):
        path = (*path, "text")
    return path if is_string(request.document.node(*path)) else None


def drop(document: Document, path: Path) -> Document:
    """Remove the block whose string is at `path`, its marker, and whatever that leaves empty."""
    holder, place = path[:-1], path[-1]
    if not holder:
        return document.without(str(place))
    if isinstance(place, int):
        items, stop = opened(document.node(*holder)), place + 1
        while stop < len(items) and "cachePoint" in opened(items[stop]):
            stop += 1
        if stop - place < len(items):
            return document.splice(holder, place, stop, [])
    return drop(document, holder)


def is_stripped(request: Request, endpoint: Endpoint) -> bool:
    """Whether the first system block is Claude Code's header, which Anthropic itself takes out."""
    if endpoint.profile != "anthropic" or not (system := request.span(Section.SYSTEM)):
        return False
    block = request.blocks[system.start]
    if block.size > _LONGEST_HEADER:
        return False
    return _HEADER.encode() in bytes(request.run_of(system.start).items[block.item])


def must_stay(line: str, endpoint: Endpoint) -> bool:
    """Anthropic looks for that header where it is, and it costs nothing there."""
    return endpoint.profile == "anthropic" and line.startswith(_HEADER)


def note_place(
    dialect: Dialect, request: Request, endpoint: Endpoint, rules: Rules
) -> NotePlace | None:
    """None where nothing may follow the last turn, such as an assistant's prefill."""
    if not request.span(Section.MESSAGES):
        return None
    run, last = request.runs[-1], request.blocks[-1]
    if last.role not in ("user", "tool", "system") or last.item != len(run.items) - 1:
        return None
    if run.bare and dialect.with_listed_turns(request.document) is request.document:
        return None
    return dialect.note_place(request, endpoint, rules)


def with_note(dialect: Dialect, document: Document, note_at: NotePlace, note: str) -> Document:
    """This is the last edit: the result is only fit to be encoded."""
    if note_at in _INSIDE:
        return _with_note_inside(dialect, document, note_at, note, -1)
    message = closed(dialect.note_message(document, note_at.name.lower(), note))
    # Joined to the last item, so that a long history need not be cut into its items.
    path = dialect.turns_field, -1
    return document.edit(path, lambda last: Raw(b",".join((closed(last), message))))


def with_note_after(
    dialect: Dialect, document: Document, note_at: NotePlace, note: str, turns: int
) -> Document:
    """As `with_note` left it when the request had only so many turns."""
    if note_at in _INSIDE:
        return _with_note_inside(dialect, document, note_at, note, turns - 1)
    message = dialect.note_message(document, note_at.name.lower(), note)
    return document.splice((dialect.turns_field,), turns, turns, [message])


def _with_note_inside(
    dialect: Dialect, document: Document, note_at: NotePlace, note: str, turn: int
) -> Document:
    path = dialect.turns_field, turn, dialect.content_field
    if note_at is NotePlace.TEXT:
        return document.edit(path, lambda text: f"{decoded(text)}\n\n{note}")

    def extended(content: Any) -> list[Any]:
        blocks = [dialect.text_block(content)] if is_string(content) else opened(content)
        return [*blocks, dialect.text_block(note)]

    return document.edit(path, extended)
