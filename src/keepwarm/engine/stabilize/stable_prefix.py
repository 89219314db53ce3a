"""The `stable_prefix` hint: find where it ends in the system text, and split there."""

from msgspec.structs import replace

from keepwarm.engine import editing
from keepwarm.engine.editing import with_prompt
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize.repairs import Recipe
from keepwarm.engine.values import Planned
from keepwarm.formats.base import MARKED, Dialect
from keepwarm.formats.blocks import Kind, Request, Section


def split(memory: Memory, planned: Planned, first_try: Recipe | None) -> Planned:
    parsed, rules, request = planned.parsed, planned.parsed.rules, planned.layout.request
    if first_try is not None:
        return _cut(memory, planned, *first_try.hinted_cut) if first_try.hinted_cut else planned
    if not parsed.hints.stable_prefix or (parsed.in_thread and parsed.stateful):
        return planned
    if (found := _locate(parsed.dialect, request, parsed.hints.stable_prefix)) is None:
        memory.notices.once("The stable_prefix hint is no prefix of the system text: ignored.")
        return planned
    index, first, second = found
    planned = replace(planned, stable=index)
    markable = rules.control in MARKED and parsed.dialect.accepts(request.blocks[index], rules)
    useless = parsed.hints.cache is False or parsed.in_thread or editing.SPLIT in planned.paused
    if second and markable and not useless:
        return _cut(memory, planned, index, len(first))
    return planned


def locate(planned: Planned) -> Planned:
    """For a request that may not be cut any further: the hint counts if a block ends there."""
    parsed, request = planned.parsed, planned.layout.request
    prefix = parsed.hints.stable_prefix
    found = _locate(parsed.dialect, request, prefix) if prefix else None
    return replace(planned, stable=found[0]) if found and not found[2] else planned


def _cut(memory: Memory, planned: Planned, index: int, at: int) -> Planned:
    dialect, request = planned.parsed.dialect, planned.layout.request
    text = dialect.part(request, index).value
    document = dialect.split(request.document, request, index, [text[:at], text[at:]])
    planned = with_prompt(memory, planned, document)
    planned = replace(planned, edits=planned.edits | {editing.SPLIT})
    return editing.noted(planned, hinted_cut=(index, at))


def _locate(dialect: Dialect, request: Request, prefix: str) -> tuple[int, str, str] | None:
    """The block in which `prefix` ends, and its text before and after. None: it is no prefix.

    The second text is empty where no split is needed, or where one would leave a blank
    block, which providers refuse.
    """
    system = request.span(Section.SYSTEM)
    for index, part in zip(system, dialect.parts_in(request, system), strict=True):
        if part.kind is not Kind.TEXT:
            return None
        text: str = part.value
        if text.startswith(prefix):
            rest = text[len(prefix) :]
            if not prefix.strip():
                return (index - 1, "", "") if index > system.start else None
            return index, prefix, rest if rest.strip() else ""
        if not prefix.startswith(text):
            return None
        prefix = prefix[len(text) :]
    return None
