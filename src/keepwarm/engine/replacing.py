"""`replace_markers`: the caller's markers are taken out, and the planner puts its own in."""

from msgspec.structs import replace

from keepwarm.engine import editing
from keepwarm.engine.editing import with_prompt
from keepwarm.engine.memory import Memory
from keepwarm.engine.values import Parsed, Planned
from keepwarm.formats import moving, unmarking
from keepwarm.formats.base import MARKED
from keepwarm.formats.blocks import Request
from keepwarm.formats.document import Document
from keepwarm.providers.rules import Control


def applies(planned: Planned) -> bool:
    """Only where keepwarm can place markers of its own instead, or none is wanted."""
    parsed, layout = planned.parsed, planned.layout
    if parsed.hints.cache is False:
        return planned.paused.isdisjoint((editing.REPLACING, editing.EXPLICIT_MODE))
    # Their markers are known to be accepted, and the planner cannot see what the provider keeps.
    if planned.paused or parsed.stateful or parsed.in_thread:
        return False
    if parsed.dialect.only_warms(planned.json):  # to write them is all that it is for
        return False
    if parsed.rules.control is Control.REQUEST_MARKER:
        return layout.theirs.lifetime is not None
    can_mark = layout.markable_before(len(layout.blocks)) is not None
    return bool(layout.theirs.markers) and parsed.rules.control in MARKED and can_mark


def take_out(memory: Memory, planned: Planned) -> Planned:
    """The blocks stay as they are, so the places in `Planned.replaced` hold for the result."""
    layout = planned.layout
    document = _unmarked(planned.parsed, layout.request)
    planned = editing.noted(replace(planned, replaced=layout.theirs), replaced=True)
    if document is layout.request.document:
        return planned
    return with_prompt(memory, editing.edited(planned, editing.REPLACING, document), document)


def likewise(memory: Memory, planned: Planned, whole: Request) -> Request:
    """A retry's `whole` request, less its markers if the part that was planned has lost its own."""
    if planned.replaced is None:
        return whole
    parsed = planned.parsed
    return memory.reader.read(parsed.dialect, _unmarked(parsed, whole), parsed.rules)


def _unmarked(parsed: Parsed, request: Request) -> Document:
    moving.keep_reading(request)
    document = unmarking.without_block_markers(request)
    # The marker on a thread's request has to be the same on every turn.
    return document if parsed.in_thread else parsed.dialect.unmark_request(document, parsed.rules)
