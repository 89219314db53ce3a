"""A retry that redeems a token has to carry the first try's prompt, and so its edits too."""

from typing import NamedTuple

from keepwarm.engine.edits import Stored, last_asked
from keepwarm.engine.memory import Memory
from keepwarm.engine.values import Parsed


class FirstTry(NamedTuple):
    edits: tuple[Stored, ...] | None  # None if a machine that shares nothing made it
    turns: int  # how many messages it most likely had. A retry can add the reply so far


def first_try(memory: Memory, parsed: Parsed, token: str) -> FirstTry | None:
    """Equal prompts can have had different edits, so it is first looked up with its token."""
    layout, tries = parsed.layout, memory.past_edits.tries
    if not layout.messages:
        return None
    asked, redeemed = last_asked(layout), memory.keyed(parsed.account, token)
    prompts = [parsed.prompt_name(end) for end in range(layout.last, asked - 1, -1)]
    names = [*(prompt ^ redeemed for prompt in prompts), *prompts]
    edits = next((tries[name] for name in names if name in tries), None)
    return FirstTry(edits, layout.blocks[asked].item + 1)
