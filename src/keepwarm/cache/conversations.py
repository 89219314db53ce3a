"""Follows conversations: a request that extends an earlier one's messages belongs with it."""

from collections import deque
from os import urandom

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import Lesson
from keepwarm.formats.blocks import Block, Kind

_MAX_CONVERSATIONS = 20_000
_MAX_TWINS = 64
_SKETCHED = 4  # blocks from each end of the messages
_CALLS_A_MINUTE = 15  # beyond about this, OpenAI spills one key's calls onto cold machines
_MAX_KEYS = 256  # for one prefix


class Thread(Struct, frozen=True, array_like=True):
    """What the provider holds of a message thread, that limits its later markers."""

    markers: tuple[str, ...]  # the lifetimes of those on its tools and system text
    automatic: bool  # it has a marker on the request, which follows its tail
    runs_code: bool  # so any tool result may answer a call made by code
    marked_tokens: int = 0  # up to the last of those markers

    def accepts(self, block: Block) -> bool:
        """The call that a result answers is on the server, so who made it cannot be seen."""
        return not (block.kind is Kind.TOOL_RESULT and self.runs_code)


class Conversation(Struct, array_like=True, gc=False):
    id: str
    opening: int = 0  # a hash of the tools and system text that it began with
    key: str | None = None  # its prompt_cache_key
    stored: tuple[int, ...] = ()  # prefixes of the prompt that the provider keeps for it
    thread: Thread | None = None

    @classmethod
    def new(cls, opening: int = 0) -> "Conversation":
        return cls(urandom(8).hex(), opening)


class Followed(Lesson, frozen=True):
    """A conversation has had another turn."""

    conversation: Conversation
    tail: int | None = None  # where it now ends
    found_at: int | None = None  # where it ended before
    sketch: list[int] = []  # see `Conversations.resembling`
    draw: float | None = None  # in a rollout, keepwarm is on for it while the share is above this


class SavedConversations(Struct):
    tails: dict[int, tuple[Conversation, ...]] = {}
    draws: dict[str, float] = {}


class Conversations:
    """Looks at messages alone, so a conversation survives a new model or system prompt."""

    def __init__(self, saved: SavedConversations) -> None:
        # Several chats can begin with the same words. They wait at one tail, and each next
        # turn that arrives takes one of them away.
        self.tails = Bounded(_MAX_CONVERSATIONS, saved.tails)
        self.draws = Bounded(_MAX_CONVERSATIONS, saved.draws)
        self._sketches: Bounded[int, tuple[str, list[int]]] = Bounded(_MAX_CONVERSATIONS // 4)
        self._calls: Bounded[str, deque[float]] = Bounded(4096)  # their times, by routing key

    def save(self) -> SavedConversations:
        return SavedConversations(dict(self.tails), dict(self.draws))

    def learn(self, lesson: Followed, *, is_mine: bool) -> None:
        conversation = lesson.conversation
        if lesson.tail is not None:
            self.advance(conversation, lesson.found_at, lesson.tail)
        if lesson.draw is not None:
            self.draws.put(conversation.id, lesson.draw)
        if not is_mine:  # its own requests, an engine has in full
            self.hear_of(conversation.id, lesson.sketch)
        if conversation.key and lesson.sketch:
            calls = self._calls.get(conversation.key) or deque(maxlen=2 * _CALLS_A_MINUTE)
            self._calls.put(conversation.key, calls).append(lesson.at)

    def key_for(self, name: str, conversation: Conversation, now: float) -> str:
        """Spreads a hot prefix over several routing keys. Each conversation stays on one."""

        def load(key: str) -> int:
            return sum(at > now - 60 for at in self._calls.get(key, ()))

        # Moving costs the conversation a miss, so it stays until its key is well over.
        if (key := conversation.key) and key.startswith(name) and load(key) < 2 * _CALLS_A_MINUTE:
            return key
        keys = (f"{name}-{number}" for number in range(_MAX_KEYS))
        free = next((each for each in keys if load(each) < _CALLS_A_MINUTE), key)
        return free or f"{name}-{int(conversation.id, 16) % _MAX_KEYS}"

    def find(self, layout: Layout, owner: int) -> tuple[Conversation, int | None, int]:
        """The request's conversation, the tail at which it was found, and that block's index."""
        blocks, tails = layout.blocks, self.tails
        opening = blocks[layout.messages.start - 1].chain if layout.messages.start else 0
        replied = layout.previous_turn is not None
        for index in reversed(layout.messages if replied else ()):
            if waiting := tails.get(tail := blocks[index].chain ^ owner):
                found = next((c for c in waiting if c.opening == opening), waiting[0])
                return found, tail, index
        return Conversation.new(opening), None, -1

    def hear_of(self, conversation: str, sketched: list[int]) -> None:
        if sketched:
            self._sketches.put(sketched[-1], (conversation, sketched))

    def resembling(self, layout: Layout, owner: int) -> str | None:
        """A conversation that another worker served last, and whose history was edited since."""
        for conversation, sketched in filter(None, map(self._sketches.get, _ends(layout, owner))):
            if resembles(sketched, layout, owner):
                return conversation
        return None

    def at(self, tail: int) -> Conversation | None:
        waiting = self.tails.get(tail)
        return waiting[-1] if waiting else None

    def advance(self, conversation: Conversation, found_at: int | None, tail: int) -> None:
        if found_at is not None and len(waiting := self.tails.get(found_at, ())) > 1:
            self.tails[found_at] = tuple(c for c in waiting if c.id != conversation.id)
        twins = [c for c in self.tails.get(tail, ()) if c.id != conversation.id]
        self.tails.put(tail, (*twins[-_MAX_TWINS:], conversation))


def sketch(layout: Layout, owner: int) -> list[int]:
    places = sorted({*layout.messages[:_SKETCHED], *layout.messages[-_SKETCHED:]})
    return [layout.blocks[at].digest ^ owner for at in places]


def resembles(sketched: list[int], layout: Layout, owner: int) -> bool:
    """That request's last message is among the last ones answered, and most of the rest is there.

    Of a long history, the whole end will do: a summary may have replaced the start.
    """
    if not sketched or sketched[-1] not in _ends(layout, owner):
        return False
    known, answered = set(sketched), layout.blocks[layout.messages.start : _answered(layout).stop]
    kept = len(known.intersection(block.digest ^ owner for block in answered))
    return 2 * kept > len(known) or kept >= _SKETCHED


def _answered(layout: Layout) -> range:
    turn = layout.previous_turn
    return range(0) if turn is None else range(layout.messages.start, turn + 1)


def _ends(layout: Layout, owner: int) -> list[int]:
    return [layout.blocks[at].digest ^ owner for at in _answered(layout)[: -2 * _SKETCHED - 1 : -1]]
