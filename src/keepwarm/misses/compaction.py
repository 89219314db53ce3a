"""Tells a history that a summary has replaced from one that was trimmed, or from a new one."""

import re

from keepwarm.cache.layout import Layout
from keepwarm.formats.blocks import Kind
from keepwarm.misses.case import Case
from keepwarm.misses.fingerprints import Fingerprint, bytes_through

MOST_LEFT = 0.6  # of a history, after a compaction
_TURN = 2  # blocks: a reply, and what answers it
_SUMMARY = re.compile(r"summar(?:y|i[sz]ed)|compact(?:ed|ion)", re.IGNORECASE)
_OPENING_BLOCKS, _OPENING = 3, 400  # and characters of each, in which a summary says it is one


def replaced_part(case: Case, index: int) -> bool:
    """Much is gone from block `index` on, and new text stands for it. With none, it was trimmed."""
    layout, last, before = case.layout, case.earlier.last, case.before
    turn = layout.previous_turn
    if last is None or turn is None or turn + 1 - layout.messages.start > last.messages - _TURN:
        return False
    if not _is_shorter(layout, turn, last):
        return False
    if before is None or before.record != last.record:
        return _says_so(case)
    sent = {block.digest for block in before.messages}
    return any(
        b.kind is Kind.TEXT and b.digest not in sent for b in layout.blocks[index : turn + 1]
    )


def replaced_all(case: Case, last: Fingerprint) -> bool:
    """With nothing kept, only its own words tell a summary from the session's next topic."""
    if not case.layout.messages or last.messages <= _TURN:
        return False
    return _is_shorter(case.layout, case.layout.messages[-1], last) and _says_so(case)


def _is_shorter(layout: Layout, end: int, last: Fingerprint) -> bool:
    history = bytes_through(layout, end) - bytes_through(layout, layout.messages.start - 1)
    return history <= last.history * MOST_LEFT


def _says_so(case: Case) -> bool:
    parts = case.dialect.parts_in(case.layout.request, case.layout.messages[:_OPENING_BLOCKS])
    texts = (part.value for part in parts if isinstance(part.value, str))
    return any(_SUMMARY.search(text, 0, _OPENING) for text in texts)
