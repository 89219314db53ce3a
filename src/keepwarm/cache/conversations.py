"""Finds the conversation that a request belongs to, even where its history has been edited.

Only the messages count, so a conversation survives a new model or system prompt. `Conversation`
here is what keepwarm has noticed in the traffic, and is unrelated to `keepwarm.Conversation`.
"""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import filterfalse
from operator import attrgetter
from os import urandom

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.bounded import Bounded, Weighed
from keepwarm.cache.fingerprints import (
    ALIKE,
    BlockPrints,
    Fingerprint,
    Sections,
    Sent,
    are_alike,
)
from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import Lesson
from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Block, Kind, Section
from keepwarm.formats.reader import Keyed

_MAX_CONVERSATIONS, _MAX_FINGERPRINTS = 20_000, 5000
_MAX_BLOCKS, _MAX_BYTES = 60_000, 8 * 2**20  # of the requests that this process holds
_MAX_TWINS = 64
_ENDS = 3  # an edited request is found by any of its last few blocks
_MANY = 8  # conversations; a block that so many have ended with belongs to none of them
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
    draw: float | None = None  # in a rollout, keepwarm is on for it while the share is above this
    last: Fingerprint | None = None  # of its latest request

    @classmethod
    def new(cls, opening: int = 0) -> "Conversation":
        return cls(urandom(8).hex(), opening)


class Followed(Lesson, frozen=True):
    """A conversation has had another turn, or that turn has had its reply."""

    conversation: Conversation
    tails: list[int] = []  # where it now ends: a hash of its messages, or of a stored reply's id
    found_at: int | None = None  # the tail at which it ended before
    clues: list[int] = []  # hashes by which `latest` finds it; others may have them too
    sections: Sections = {}  # its tools and system text, if they are new


class SavedConversations(Struct):
    by_id: dict[str, Conversation] = {}
    tails: dict[int, tuple[str, ...]] = {}
    clues: dict[int, tuple[str, ...]] = {}
    sections: Sections = {}


class Conversations:
    def __init__(self, keyed: Keyed, saved: SavedConversations) -> None:
        self.prints = BlockPrints(keyed, saved.sections)
        self._by_id = Bounded(_MAX_CONVERSATIONS, saved.by_id)
        # Several chats can begin with the same words. They wait at one tail, and each next
        # turn that arrives takes one of them away.
        self._tails = Bounded(_MAX_CONVERSATIONS, saved.tails)
        self._clues = Bounded(_MAX_CONVERSATIONS, saved.clues)
        self._calls: Bounded[str, list[float]] = Bounded(4096)  # times in order, by routing key
        # Of a quiet conversation, the text is let go first, then the blocks, then the fingerprint.
        self._with_text: Weighed[str, Sent] = Weighed(_MAX_BYTES)
        self._with_blocks: Weighed[str, Sent] = Weighed(_MAX_BLOCKS)
        self._with_fingerprint: Weighed[str, Conversation] = Weighed(_MAX_FINGERPRINTS)
        for conversation in saved.by_id.values():
            self._count_fingerprint(conversation)

    def save(self) -> SavedConversations:
        tables = self._by_id.saved(), self._tails.saved(), self._clues.saved()
        return SavedConversations(*tables, self.prints.sections.saved())

    # Finding

    def find(
        self, layout: Layout, dialect: Dialect, owner: int
    ) -> tuple[Conversation, int | None, bool]:
        """The request's conversation, the tail that it extends, and whether it edits history."""
        blocks, turn, tails = layout.blocks, layout.previous_turn, self._tails
        opening = blocks[layout.messages.start - 1].chain if layout.messages.start else 0
        if turn is None:
            return Conversation.new(opening), None, False
        known = (at for at in reversed(layout.messages) if blocks[at].chain ^ owner in tails)
        depth = next(known, -1)
        tail = blocks[depth].chain ^ owner if depth >= 0 else None
        # A reply can only have answered something that was sent. So if the messages before the
        # last reply are new, and end much as an earlier request did, that request was edited.
        if depth < turn and (edited := self._edited(layout, dialect, owner, turn)):
            return edited, tail, True
        waiting = self._under(tails, tail)
        alike = [each for each in waiting if each.opening == opening]
        return (alike or waiting or [Conversation.new(opening)])[0], tail, False

    def holding(self, reply: int) -> Conversation | None:
        """The conversation of a reply that the provider has stored."""
        return next(reversed(self._under(self._tails, reply)), None)

    def last_of(self, conversation: Conversation) -> Sent | None:
        if (last := conversation.last) is None:
            return None
        here = self._with_blocks.get(conversation.id)
        if here is not None and here.fingerprint.record == last.record:
            return replace(here, fingerprint=last)
        return Sent(last, stand_in=here)

    def latest(self, clues: Iterable[int]) -> Sent | None:
        """The last request under the first of these names that has one."""
        for clue in clues:
            newest_first = reversed(self._under(self._clues, clue))
            requests = filter(None, map(self.last_of, newest_first))
            if (found := next(requests, None)) is not None:
                if not found.blocks:
                    found.stand_in = next((each for each in requests if each.blocks), None)
                return found
        return None

    def _edited(
        self, layout: Layout, dialect: Dialect, owner: int, turn: int
    ) -> Conversation | None:
        uses = Counter(map(attrgetter("digest"), layout.blocks[layout.messages.start :]))

        def is_common(name: int) -> bool:
            return uses[name ^ owner] > 1 or len(self._clues.get(name, ())) >= _MANY

        ends = ends_of(layout, owner, turn, 2 * _ENDS)
        found = {each.id: each for end in ends for each in self._under(self._clues, end)[::-1]}
        by_request = {sent: each for each in found.values() if (sent := self.last_of(each))}
        best = closest(by_request, layout, dialect, owner, is_common)
        return by_request[best] if best else None

    def _under(self, index: dict[int, tuple[str, ...]], name: int | None) -> list[Conversation]:
        ids = () if name is None else index.get(name, ())
        return [self._by_id[each] for each in ids if each in self._by_id]

    # Learning

    def hold(self, conversation: str, sent: Sent, size: int) -> None:
        """Keep a request that this process has served, to show what the next one changes."""
        blocks = max(len(sent.blocks), _MAX_BLOCKS // _MAX_FINGERPRINTS)  # so few are held
        self._with_blocks.put(conversation, sent, blocks)
        size = max(size, _MAX_BYTES // _MAX_FINGERPRINTS)
        for quiet in self._with_text.put(conversation, sent, size):
            quiet.request = None

    def learn(self, lesson: Followed) -> None:
        new, name = lesson.conversation, lesson.conversation.id
        known = self._by_id.put(name, self._by_id.get(name, new))
        if known.last is None or known.last.at <= lesson.at:  # workers hear in any order
            known.key, known.thread = new.key or known.key, new.thread or known.thread
            known.stored, known.last = new.stored, new.last or known.last
            known.draw = known.draw if new.draw is None else new.draw
            self._count_fingerprint(known)
        if (left := lesson.found_at) is not None and len(waiting := self._tails.get(left, ())) > 1:
            self._tails[left] = tuple(each for each in waiting if each != name)
        for tail in lesson.tails:
            self._tails.put(tail, _joined(self._tails.get(tail, ()), name, _MAX_TWINS))
        for clue in lesson.clues:
            self._clues.put(clue, _joined(self._clues.get(clue, ()), name, _MANY))
        for section in new.last.sections if new.last else ():
            if blocks := lesson.sections.get(section) or self.prints.sections.get(section):
                self.prints.sections.put(section, blocks)
        if new.key and lesson.clues:
            calls = self._calls.put(new.key, self._calls.get(new.key, []))
            insort(calls, lesson.at)
            del calls[: -2 * _CALLS_A_MINUTE]

    def _count_fingerprint(self, conversation: Conversation) -> None:
        if conversation.last is not None:
            for quiet in self._with_fingerprint.put(conversation.id, conversation):
                quiet.last = None

    # Routing

    def key_for(self, name: str, conversation: Conversation, now: float) -> str:
        """Spreads a hot prefix over several routing keys. Each conversation stays on one."""

        def has_room(key: str, most: int = _CALLS_A_MINUTE) -> bool:
            calls = self._calls.get(key, ())
            return len(calls) < most or calls[-most] <= now - 60

        # Moving costs the conversation a miss, so it stays until its key is well over.
        if (
            (key := conversation.key)
            and key.startswith(name)
            and has_room(key, 2 * _CALLS_A_MINUTE)
        ):
            return key
        keys = (f"{name}-{number}" for number in range(_MAX_KEYS))
        free = next(filter(has_room, keys), key)
        return free or f"{name}-{int(conversation.id, 16) % _MAX_KEYS}"


def _joined(names: tuple[str, ...], name: str, most: int) -> tuple[str, ...]:
    return (*(each for each in names if each != name), name)[-most:]


def ends_of(layout: Layout, owner: int, last: int, count: int = _ENDS) -> list[int]:
    """Hashes of `count` blocks, back from block `last`. The prompt's start counts as a block."""
    places = range(last, max(last - count, -2), -1)
    return [(layout.blocks[at].digest if at >= 0 else 0) ^ owner for at in places]


def trail_of(layout: Layout, tenant: int, last: int) -> int:
    """A name for the messages up to `last`, which is the same for every key and endpoint."""
    # A block that takes no marker may be a note that is gone on the next turn.
    is_passing = last > layout.messages.start and not layout.blocks[last].markable
    return layout.blocks[last - is_passing].chain ^ tenant


def closest(
    candidates: Iterable[Sent],
    layout: Layout,
    dialect: Dialect,
    owner: int = 0,
    is_common: Callable[[int], bool] = lambda _: False,
    *,
    least_share: float = ALIKE,
    any_end: bool = False,
) -> Sent | None:
    """The request with the most of the messages that this request's last reply answered.

    It must have `least_share` of them and, unless `any_end`, end much as they do. Text that many
    turns or conversations share, such as a closing instruction, is no evidence of either.
    """
    if (turn := layout.previous_turn) is None:
        return None
    names = [block.digest ^ owner for block in layout.blocks[layout.messages.start : turn + 1]]
    present, best, found = set(names), 0, None
    for sent in candidates:
        blocks, sketch = sent.section(Section.MESSAGES), sent.fingerprint.sketch
        ends = [block.digest ^ owner for block in blocks[-_ENDS:]] or sketch[-_ENDS:]
        end = next(filterfalse(is_common, reversed(ends)), None)
        is_edited = end not in present and _has_edited_end(sent, layout, dialect, turn)
        if not ((ends_alike := end in present or is_edited) or any_end):
            continue
        earlier = list(filterfalse(is_common, [each.digest ^ owner for each in blocks] or sketch))
        answered = list(filterfalse(is_common, names))
        kept = sum(name in present for name in earlier) + is_edited
        is_enough = kept > 0 and kept >= least_share * min(len(earlier), len(answered))
        if is_enough and kept + ends_alike > best:
            best, found = kept + ends_alike, sent
    return found


def _has_edited_end(sent: Sent, layout: Layout, dialect: Dialect, turn: int) -> bool:
    """Whether the message that was answered is another version of that request's last one."""
    old, new = sent.section(Section.MESSAGES), layout.blocks[layout.messages.start : turn + 1]
    if not old or (old[-1].role, old[-1].item) != (new[-1].role, new[-1].item):
        return False
    if len(new) < len(old) and old[len(new) - 1].chain == new[-1].chain:
        return True  # it has lost its last block
    if min(len(old), len(new)) > 2 and old[-2].digest == new[-2].digest:
        return True  # the reply before it is the same, and was given only once
    if old[-1].digest == new[-1].digest:
        return False  # it is the same text, which was passed over as one that many share
    was = sent.content(len(sent.blocks) - 1)
    return was is not None and are_alike(str(was), str(dialect.part(layout.request, turn).value))
