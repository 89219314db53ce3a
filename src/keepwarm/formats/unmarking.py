"""Takes the caller's markers out of a request. Every other value keeps its bytes."""

from typing import Any

from keepwarm.formats.base import HOLDERS, MARKERS
from keepwarm.formats.blocks import Request
from keepwarm.formats.document import Document, closed, opened

_POINT = "cachePoint"  # Converse's marker, which is a list element of its own
_HOLDERS = (*HOLDERS, "tool_calls")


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
        key: unmarked(value) if key in _HOLDERS else value
        for key, value in box.items()
        if not (key in MARKERS and isinstance(opened(value), dict))
    }
    return closed(fields)


def _is_point(node: Any) -> bool:
    box = opened(node)
    return isinstance(box, dict) and box.keys() == {_POINT}
