"""Each conversation's latest request, to compare the next one with. This stays in memory."""

from collections import OrderedDict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.cache.layout import Layout
from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Block, Kind, Request, Section
from keepwarm.misses.changes import ALIKE, shared_share

_MAX_REQUESTS, _MAX_BLOCKS = 5000, 60_000
_MAX_BODIES, _MAX_SYSTEM_TEXT = 8 * 2**20, 2 * 2**20  # bytes; characters
_ENDS = 3  # a request is found by any of its last few blocks
_END_OF_SYSTEM = 1000  # characters
_SAME_END = 8  # conversations remembered for each such block
_DIGEST = attrgetter("digest")


class SentRequest(Struct, kw_only=True, eq=False):
    record: str  # its id
    conversation: str
    at: float
    model: str
    dialect: Dialect
    blocks: list[Block]
    sections: tuple[range, range, range]  # tools, system, messages
    settings: dict[str, int]
    request: Request | None  # until newer ones need the room
    size: int
    key: str | None  # that routed it
    stateful: bool = False  # it showed only part of its prompt
    reply: str | None = None  # the provider's id for it
    tokens: int | None = None  # as reported
    cached: int | None = None  # read and written, where writes are reported
    # Where `stabilize` has moved or cut its system text: the digests of the caller's blocks.
    as_written: list[int] | None = None

    @property
    def messages(self) -> list[Block]:
        return self.blocks[self.sections[2].start :]


class RecentRequests:
    def __init__(self) -> None:
        self._latest: OrderedDict[str, SentRequest] = OrderedDict()
        self._whole: OrderedDict[str, SentRequest] = OrderedDict()
        self._blocks = self._bytes = self._characters = 0
        self._by_end: Bounded[int, tuple[str, ...]] = Bounded(4 * _MAX_REQUESTS)
        self._by_application: Bounded[int, str] = Bounded(4096)
        self._system_texts: OrderedDict[int, str] = OrderedDict()

    def of(self, conversation: str) -> SentRequest | None:
        return self._latest.get(conversation)

    def sibling(self, sent: SentRequest, account: int, app: int) -> SentRequest | None:
        """The application's last request. It may be the opening words that vary, so ends count."""
        name = self._by_application.get(app) or self._by_application.get(self._end(sent, account))
        return self._latest.get(name or "")

    def _end(self, sent: SentRequest, account: int) -> int:
        return hash((account, sent.model, ending)) if (ending := self.ending(sent)) else 0

    def ending(self, sent: SentRequest) -> str | None:
        """Of its system text, if that is long."""
        system = sent.sections[1]
        text = self.content(sent, system[-1]) if system else None
        if not isinstance(text, str) or len(text) <= _END_OF_SYSTEM:
            return None
        return text[-_END_OF_SYSTEM:]

    def content(self, sent: SentRequest, index: int) -> Any:
        """A block's content, or None if it has been let go."""
        text = self._system_texts.get(sent.blocks[index].digest)
        if text is not None or sent.request is None:
            return text
        return sent.dialect.part(sent.request, index).value

    def system_contents(self, sent: SentRequest) -> list[Any]:
        """The `content` of each system block."""
        system = sent.sections[1]
        texts = [self._system_texts.get(sent.blocks[index].digest) for index in system]
        if None not in texts or sent.request is None:
            return texts
        return [part.value for part in sent.dialect.parts_in(sent.request, system)]

    def system_as_written(self, sent: SentRequest) -> list[Any]:
        """The same, before `stabilize` changed it."""
        if sent.as_written is None:
            return self.system_contents(sent)
        return list(map(self._system_texts.get, sent.as_written))

    def keep(self, sent: SentRequest, account: int, owner: int, app: int | None) -> None:
        self._drop(sent.conversation)
        self._latest[sent.conversation] = self._whole[sent.conversation] = sent
        self._blocks += len(sent.blocks)
        self._bytes += sent.size
        if messages := sent.sections[2]:
            ends = [sent.blocks[at].digest for at in messages[-_ENDS:]]
            for end in (*ends, _all_but(sent.blocks, messages[-1])):
                others = (c for c in self._by_end.get(end ^ owner, ()) if c != sent.conversation)
                self._by_end.put(end ^ owner, (sent.conversation, *others)[:_SAME_END])
        if sent.request is not None:
            self.keep_system_text(sent.request, sent.dialect)
        for name in () if app is None else filter(None, (app, self._end(sent, account))):
            self._by_application.put(name, sent.conversation)
        while self._bytes > _MAX_BODIES and len(self._whole) > 1:
            self._let_go(next(iter(self._whole)))
        while len(self._latest) > (1 if self._blocks > _MAX_BLOCKS else _MAX_REQUESTS):
            self._drop(next(iter(self._latest)))

    def rewritten(self, layout: Layout, dialect: Dialect, owner: int) -> SentRequest | None:
        """The request that this one follows, though it does not extend it.

        A reply can only have answered something that was sent. So if the messages before the
        last reply are new, and end much as an earlier request did, that request was edited.
        """
        turn, blocks = layout.previous_turn, layout.blocks
        if turn is None:
            return None
        answered = blocks[layout.messages.start : turn + 1]
        ends = [*map(_DIGEST, answered[-2 * _ENDS :]), _all_but(blocks, turn)]
        names = dict.fromkeys(c for end in ends for c in self._by_end.get(end ^ owner, ()))
        return self.closest(filter(None, map(self._latest.get, names)), layout, dialect)

    def closest(
        self,
        candidates: Iterable[SentRequest],
        layout: Layout,
        dialect: Dialect,
        *,
        least_share: float = ALIKE,
        any_end: bool = False,
    ) -> SentRequest | None:
        """The one with the most of the messages that this request's last reply answered.

        It must have `least_share` of them and, unless `any_end`, end much as they do.
        """
        if (turn := layout.previous_turn) is None:
            return None
        answered = layout.blocks[layout.messages.start : turn + 1]
        digests, end = set(map(_DIGEST, answered)), answered[-1]
        best, found = 0.0, None
        for sent in candidates:
            if not (earlier := sent.messages):
                continue
            ends_alike: float = earlier[-1].digest in digests
            near_in_length = abs(len(earlier) - len(answered)) <= _ENDS
            if not (ends_alike or near_in_length or any_end):
                continue
            kept = sum(map(digests.__contains__, map(_DIGEST, earlier)))
            if not ends_alike and near_in_length:
                # Either it lost its last block, or that block was itself edited.
                lost_its_end = 0 < kept == len(answered) and end.role == earlier[-1].role
                lost_its_end &= end.item == earlier[-1].item
                ends_alike = lost_its_end or self._likeness(sent, layout, dialect, turn)
                kept += ends_alike >= ALIKE
            enough = kept and kept >= least_share * min(len(earlier), len(answered))
            if enough and (any_end or ends_alike >= ALIKE) and kept + ends_alike > best:
                best, found = kept + ends_alike, sent
        return found

    def _likeness(self, sent: SentRequest, layout: Layout, dialect: Dialect, turn: int) -> float:
        last, block = sent.blocks[-1], layout.blocks[turn]
        if (last.kind, last.role, last.item) != (block.kind, block.role, block.item):
            return 0.0
        if len(sent.sections[2]) > 2 and sent.blocks[-2].digest == layout.blocks[turn - 1].digest:
            return ALIKE  # the reply before it is the same, and was given only once
        if (old := self.content(sent, len(sent.blocks) - 1)) is None:
            return 0.0
        old, new = str(old), str(dialect.part(layout.request, turn).value)
        return max(shared_share(old, new), shared_share(new, old))

    def keep_system_text(self, request: Request, dialect: Dialect) -> list[int]:
        """Apart from the bodies, since many conversations share it and it changes most."""
        texts, system = self._system_texts, request.span(Section.SYSTEM)
        digests = [request.blocks[index].digest for index in system]
        if not all(map(texts.__contains__, digests)):
            for index, part in zip(system, dialect.parts_in(request, system), strict=True):
                digest = request.blocks[index].digest
                if digest not in texts and part.kind is Kind.TEXT and isinstance(part.value, str):
                    texts[digest] = part.value
                    self._characters += len(part.value) + 100
        for digest in filter(texts.__contains__, digests):
            texts.move_to_end(digest)
        while self._characters > _MAX_SYSTEM_TEXT:
            self._characters -= len(texts.popitem(last=False)[1]) + 100
        return digests

    def _let_go(self, conversation: str) -> None:
        if (sent := self._whole.pop(conversation, None)) is not None:
            self._bytes -= sent.size
            sent.request = None

    def _drop(self, conversation: str) -> None:
        """A call in flight may still be compared with it, so its body is left alone."""
        if (sent := self._latest.pop(conversation, None)) is not None:
            self._blocks -= len(sent.blocks)
            if self._whole.pop(conversation, None) is not None:
                self._bytes -= sent.size


def _all_but(blocks: list[Block], last: int) -> int:
    """A name for what comes just before a block."""
    return ~blocks[last - 1].chain if last else -1
