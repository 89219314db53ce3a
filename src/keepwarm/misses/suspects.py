"""For `keepwarm explain` on a single request: finds text that is likely to differ in the next."""

import re
from bisect import bisect_right

from msgspec import Struct

from keepwarm.accounting.miss import Change
from keepwarm.formats.blocks import Kind
from keepwarm.misses.stamps import PROGRESS, VOLATILE
from keepwarm.misses.texts import Text

_BEFORE, _AFTER = 30, 20  # characters shown around a match


class Suspect(Struct, frozen=True, kw_only=True):
    """Text inside the cached part that may differ on the next call."""

    path: str
    offset: int
    kind: Change
    text: str
    tokens_after: int  # estimated, up to the end of the cached part


def suspects_in(text: Text) -> list[Suspect]:
    """In the tools and system prompt, and in any user text up to the caller's last marker."""
    layout, found = text.layout, list[Suspect]()
    marked = max((index for index, _ in text.request.markers), default=-1)
    end = max(marked, layout.messages.start - 1)
    patterns = (*VOLATILE.items(), (Change.COUNTER, PROGRESS))
    for index in range(end + 1):
        block = text.blocks[index]
        if index in layout.messages and (block.kind, block.role) != (Kind.TEXT, "user"):
            continue  # replies and results are written once
        content = text.text(index)
        breaks = [match.start() for match in re.finditer("\n", content + "\n")]
        by_line: dict[int, Suspect] = {}
        for kind, pattern in patterns:
            for match in pattern.finditer(content):
                line = bisect_right(breaks, match.start())
                start = max(breaks[line - 1] + 1 if line else 0, match.start() - _BEFORE)
                stop = min(breaks[line], match.end() + _AFTER)
                size = layout.tokens(index) - layout.tokens(index - 1)
                before = layout.tokens(index - 1) + size * match.start() // len(content)
                suspect = Suspect(
                    path=text.path(index),
                    offset=match.start(),
                    kind=kind,
                    text=content[start:stop],
                    tokens_after=layout.tokens(end) - before,
                )
                by_line.setdefault(line, suspect)
        found += (by_line[line] for line in sorted(by_line))
    return found
