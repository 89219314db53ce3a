"""The `stable_prefix` hint: finds where the hinted text ends in the system text, and cuts there."""

from msgspec.structs import replace

from keepwarm.engine.editing import offer
from keepwarm.engine.edits import Cut, Planned
from keepwarm.engine.memory import Memory
from keepwarm.formats.base import MARKED
from keepwarm.formats.blocks import Kind


def follow(memory: Memory, planned: Planned, *, may_cut: bool) -> Planned:
    """Unless it `may_cut`, the hint counts only if a block already ends there."""
    parsed, rules = planned.parsed, planned.parsed.rules
    if not parsed.hints.stable_prefix or (parsed.in_thread and parsed.stateful):
        return planned
    if (found := _locate(planned, parsed.hints.stable_prefix)) is None:
        if may_cut:
            memory.notices.once("The stable_prefix hint is no prefix of the system text: ignored.")
        return planned
    index, cut = found
    if cut and not may_cut:
        return planned
    planned = replace(planned, stable=index)
    if not cut or parsed.hints.cache is False or parsed.in_thread:
        return planned
    if rules.control in MARKED and parsed.dialect.accepts(planned.layout.blocks[index], rules):
        return offer(memory, planned, Cut({index: [cut]}, is_hinted=True))
    return planned


def _locate(planned: Planned, prefix: str) -> tuple[int, int] | None:
    """The block in which `prefix` ends, and the character to cut at. None: it is no prefix.

    That character is 0 where no cut is needed, or where one would leave a blank block, which
    providers refuse.
    """
    system = planned.layout.system
    parts = planned.parsed.dialect.parts_in(planned.layout.request, system)
    for index, part in zip(system, parts, strict=True):
        if part.kind is not Kind.TEXT:
            return None
        text: str = part.value
        if text.startswith(prefix):
            if not prefix.strip():
                return (index - 1, 0) if index > system.start else None
            return index, len(prefix) if text[len(prefix) :].strip() else 0
        if not prefix.startswith(text):
            return None
        prefix = prefix[len(text) :]
    return None
