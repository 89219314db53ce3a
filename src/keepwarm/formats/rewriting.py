"""The changes to a request's JSON that do more than add a marker, for every wire format.

`engine/edits.py` says when each is made. Every value that is not changed keeps its bytes.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from keepwarm.formats.base import HOLDERS, MARKERS, Dialect, NotePlace
from keepwarm.formats.blocks import Kind, Request, Section
from keepwarm.formats.document import (
    Document,
    History,
    Json,
    Path,
    closed,
    decoded,
    is_string,
    opened,
)
from keepwarm.providers.rules import Endpoint, Rules

_INSIDE = (NotePlace.TEXT, NotePlace.BLOCK)
_HEADER, _LONGEST_HEADER = "x-anthropic-billing-header:", 400
_TOOL_HOLDERS = ("function", "custom", "toolSpec")
_DECLARATIONS = ("functionDeclarations", "function_declarations")
_MARKER = "cache_control"
_POINT = "cachePoint"  # Converse's marker, which is a list element of its own
_MARKER_HOLDERS = (*HOLDERS, "tool_calls")
_BETA = "thinking-binding-controls-2026-08-01"
_BETA_HEADER, _BETA_FIELD = "anthropic-beta", "anthropic_beta"
_TAKE_BINDING = ("enabled", "adaptive")


def keep_reading(request: Request) -> None:
    """Let an edited copy be read from where this reading of the history got to."""
    for run in request.runs:
        if isinstance(run.items, History) and run.items.checkpoint:
            run.items.resumed = run.items.checkpoint


# Moving lines out of the system text, and into a note at the end of the request


def text_path(dialect: Dialect, request: Request, index: int) -> Path | None:
    """Where a text block's string is. None if it is written in a form that is not edited."""
    path = dialect.path(request, index)
    if isinstance(opened(request.document.node(*path)), dict):
        path = (*path, "text")
    return path if is_string(request.document.node(*path)) else None


def drop_block(document: Document, path: Path) -> Document:
    """Remove the block whose string is at `path`, its marker, and whatever that leaves empty."""
    holder, place = path[:-1], path[-1]
    if not holder:
        return document.without(str(place))
    if isinstance(place, int):
        items, stop = opened(document.node(*holder)), place + 1
        while stop < len(items) and _POINT in opened(items[stop]):
            stop += 1
        if stop - place < len(items):
            return document.splice(holder, place, stop, [])
    return drop_block(document, holder)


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


# Sorting the tools by name


def sort_tools(dialect: Dialect, document: Document) -> tuple[Document, list[str]]:
    """The document with its tools sorted, and their names. Itself, if they were in order.

    A caller's marker divides the tools into groups, each sorted alone, and still ends its group.
    """
    before, bare = document.items(*dialect.tools_path)
    if bare:
        return document, []
    tools = [_sorted_inside(tool) for tool in before] if dialect.groups_tools else list(before)
    group: list[int] = []
    for at, raw in enumerate(tools):
        fields = opened(raw)
        if _POINT in fields:
            _sort(tools, group)
        elif not _is_set(fields, "defer_loading"):  # outside the prefix, and takes no marker
            group.append(at)
            if _MARKER.encode() in bytes(raw) and (found := _without_marker(fields)):
                tools[at], holder, marker = found
                if _sort(tools, group):
                    tools[at] = _with_marker(tools[at], holder, marker)
                else:
                    tools[at] = raw
    _sort(tools, group)
    if tools == list(before):
        return document, []
    return document.set(dialect.tools_path, tools), [
        name for tool in tools for name in _names(tool)
    ]


def _sort(tools: list[Raw], group: list[int]) -> bool:
    """Sort the tools at those places, and empty the group. True if another one now ends it."""
    # A server tool with no name comes first, as not all of them can be marked.
    order = sorted(group, key=lambda at: (_names(tools[at]), bytes(tools[at])))
    for at, tool in zip(group, [tools[at] for at in order], strict=True):
        tools[at] = tool
    changed = order[-1:] != group[-1:]
    group.clear()
    return changed


def _names(tool: Raw) -> list[str]:
    fields = opened(tool)
    for key in (*_TOOL_HOLDERS, *_DECLARATIONS):
        if key in fields and isinstance(inner := opened(fields[key]), dict | list):
            listed = inner if isinstance(inner, list) else [fields[key]]
            return [name for each in listed for name in _names(each)]
    return [str(decoded(fields["name"]))] if "name" in fields else []


def _sorted_inside(tool: Raw) -> Raw:
    fields = opened(tool)
    for key in _DECLARATIONS:
        if _is_set(fields, key) and isinstance(declared := opened(fields[key]), list):
            ordered = sorted(declared, key=_names)
            return tool if ordered == declared else closed(fields | {key: ordered})
    return tool


def _is_set(fields: dict[str, Any], key: str) -> bool:
    return key in fields and bool(decoded(fields[key]))


def _without_marker(fields: dict[str, Any]) -> tuple[Raw, str | None, Raw] | None:
    """A tool less its marker, the field that held that, and the marker."""
    if _is_set(fields, _MARKER):
        marker = fields.pop(_MARKER)
        return closed(fields), None, marker
    inner = opened(fields.get("function"))
    if isinstance(inner, dict) and _is_set(inner, _MARKER):
        marker = inner.pop(_MARKER)
        return closed(fields | {"function": inner}), "function", marker
    return None


def _with_marker(tool: Raw, holder: str | None, marker: Raw) -> Raw:
    fields = opened(tool)
    if holder in fields:
        return closed(fields | {holder: opened(fields[holder]) | {_MARKER: marker}})
    return closed(fields | {_MARKER: marker})


# Taking the caller's markers out


def without_block_markers(request: Request) -> Document:
    """Only the items that have one are opened, from the last, so that no place shifts."""
    document = request.document
    for path in reversed(request.marked):
        node, place = document.node(*path), path[-1]
        if isinstance(place, str) or not _is_point(node):
            document = document.set(path, unmarked(node))
        elif len(opened(document.node(*path[:-1]))) > 1:
            document = document.splice(path[:-1], place, place + 1, [])
    return document


def unmarked(node: Any) -> Any:
    box = opened(node)
    if isinstance(box, list):
        kept = [each for each in box if not _is_point(each)] or box  # an empty list is refused
        return closed([unmarked(each) for each in kept])
    if not isinstance(box, dict):
        return node
    fields = {
        key: unmarked(value) if key in _MARKER_HOLDERS else value
        for key, value in box.items()
        if not (key in MARKERS and isinstance(opened(value), dict))
    }
    return closed(fields)


def _is_point(node: Any) -> bool:
    box = opened(node)
    return isinstance(box, dict) and box.keys() == {_POINT}


# Letting the provider drop thinking that was signed over another prompt


def can_drop_thinking(dialect: Dialect, document: Document) -> bool:
    """Whether this request could ask the provider to drop such thinking, and not refuse it."""
    path = dialect.thinking_path
    return path is not None and document.get(*path, "type") in (None, *_TAKE_BINDING)


def dropping_thinking(
    dialect: Dialect, request: Request, headers: Mapping[str, str]
) -> tuple[Document, dict[str, str]]:
    """The request, changed to let the provider drop that thinking, and the headers it needs."""
    document, path = request.document, dialect.thinking_path
    if path is None:
        return document, {}
    if not can_drop_thinking(
        dialect, document
    ):  # there is no field for it, but none of it need be sent
        return _without_thinking(dialect, request), {}
    option: Json = document.get(*path) or {"type": "adaptive"}  # as these models think unasked
    binding = (option.get("block_binding") or {}) | {"prefix_mismatch_behavior": "drop_block"}
    document = document.set(path, option | {"block_binding": binding})
    if path[:-1] or str(document.get("anthropic_version")).startswith("bedrock"):
        listed = (*path[:-1], _BETA_FIELD)
        return document.set(listed, [*dict.fromkeys([*(document.get(*listed) or ()), _BETA])]), {}
    name = next((name for name in headers if name.lower() == _BETA_HEADER), _BETA_HEADER)
    theirs = headers.get(name, "")
    return document, {} if _BETA in theirs else {name: f"{theirs},{_BETA}".lstrip(",")}


def _without_thinking(dialect: Dialect, request: Request) -> Document:
    document = request.document
    for index in reversed(range(len(request.blocks))):
        if request.blocks[index].kind is Kind.THINKING:
            path = dialect.path(request, index)
            if len(document.get(*path[:-1])) == 1:  # a message cannot be left empty
                path = path[:-2]
            document = document.splice(path[:-1], int(path[-1]), int(path[-1]) + 1, [])
    return document
