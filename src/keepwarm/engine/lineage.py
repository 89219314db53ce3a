"""Follows conversations: a request that extends an earlier one's messages belongs with it."""

from os import urandom

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.planning.layout import Layout

_MAX_TWINS = 64


class Conversation(Struct, array_like=True, gc=False):
    id: str
    opening: int = 0  # a hash of the tools and system text that it began with
    key: str | None = None  # its prompt_cache_key
    stored: tuple[int, ...] = ()  # prefixes of the prompt that the provider keeps for it

    @classmethod
    def new(cls, opening: int = 0) -> "Conversation":
        return cls(urandom(8).hex(), opening)


class Lineage:
    """Looks at messages alone, so a conversation survives a new model or system prompt."""

    def __init__(self, capacity: int = 20_000) -> None:
        # Several chats can begin with the same words. They wait at one tail, and each next
        # turn that arrives takes one of them away.
        self.tails: Bounded[int, tuple[Conversation, ...]] = Bounded(capacity)

    def find(self, layout: Layout, account: int) -> tuple[Conversation, int | None, int]:
        """The request's conversation, the tail at which it was found, and that block's index."""
        blocks, tails = layout.blocks, self.tails
        opening = blocks[layout.messages.start - 1].chain if layout.messages.start else 0
        replied = layout.previous_turn is not None
        for index in reversed(layout.messages if replied else ()):
            if waiting := tails.get(tail := blocks[index].chain ^ account):
                found = next((c for c in waiting if c.opening == opening), waiting[0])
                return found, tail, index
        return Conversation.new(opening), None, -1

    def at(self, tail: int) -> Conversation | None:
        waiting = self.tails.get(tail)
        return waiting[0] if waiting else None

    def advance(self, conversation: Conversation, found_at: int | None, tail: int) -> None:
        if found_at is not None and len(waiting := self.tails.get(found_at, ())) > 1:
            self.tails[found_at] = tuple(c for c in waiting if c.id != conversation.id)
        twins = [c for c in self.tails.get(tail, ()) if c.id != conversation.id]
        self.tails.put(tail, (*twins[-_MAX_TWINS:], conversation))
