"""`rollout`: chooses the conversations that keepwarm edits. The rest run in shadow."""

from itertools import dropwhile, takewhile

from keepwarm.engine.memory import Memory
from keepwarm.engine.values import Parsed


def is_on(memory: Memory, parsed: Parsed) -> bool:
    """A conversation keeps its draw, so a larger share includes every smaller one."""
    share = parsed.endpoint.rollout
    return share == 1 or (share > 0 and draw(memory, parsed) < share)


def draw(memory: Memory, parsed: Parsed) -> float:
    """From 0 to 1. It follows from the request, unless the start of that has been rewritten."""
    if parsed.hints.session:
        return drawn(memory, ascii(parsed.hints.session))
    if (known := parsed.conversation.draw) is not None:
        return known
    layout = parsed.layout
    blocks = (layout.blocks[at] for at in layout.messages)
    from_user = dropwhile(lambda block: block.role == "assistant", blocks)
    turn = list(takewhile(lambda block: block.role != "assistant", from_user))
    # A block that takes no marker may be a note that is gone on the next turn.
    opening = [block.digest for block in turn if block.markable] or [b.digest for b in turn[:1]]
    return drawn(memory, opening)


def drawn(memory: Memory, name: object) -> float:
    return memory.keyed("rollout", name) / 2**63
