"""All that the engine remembers between calls. Every part of it has a limit on its size.

Whatever other workers should know is written as a `Lesson`, so that an engine learns the same from
its own calls and from theirs. Each feature defines its own lessons and its part of a snapshot.
"""

from collections import deque
from threading import RLock
from typing import Protocol, assert_never
from weakref import WeakSet, WeakValueDictionary

from msgspec import DecodeError, Struct, field, msgpack
from msgspec.structs import asdict

from keepwarm.accounting.record import Record
from keepwarm.bounded import Bounded
from keepwarm.cache.conversations import Conversations, Followed, SavedConversations
from keepwarm.cache.layout import Layout, Marking
from keepwarm.engine.batch_starts import BatchNamed, BatchStart, BatchStarts, Pruned
from keepwarm.engine.faults import Notices
from keepwarm.engine.past_edits import Edited, PastEdits, SavedEdits
from keepwarm.engine.stabilize.drift import Drift, Drifted
from keepwarm.engine.stabilize.outlines import Outlined, Outlines, SavedOutlines
from keepwarm.engine.trust import Rejected, Rejection, Trust
from keepwarm.errors import KeepwarmError
from keepwarm.formats.document import Slicer
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.planning.decisions import Accepted, Billed, PerModel
from keepwarm.planning.places import Caller
from keepwarm.planning.planner import Planner, Saved

FORMAT = 2  # the first byte of each lesson and snapshot
# What damaged bytes can raise as they are decoded or migrated.
_DAMAGE = (DecodeError, ValueError, LookupError, TypeError, AttributeError)


AnyLesson = (
    Accepted
    | Billed
    | Followed
    | Rejected
    | Edited
    | Drifted
    | Outlined
    | BatchNamed
    | Pruned
    | PerModel
)
_read_lesson = msgpack.Decoder(AnyLesson).decode


class State(Struct):
    planner: Saved = field(default_factory=Saved)
    conversations: SavedConversations = field(default_factory=SavedConversations)
    rejections: list[Rejection] = []
    past_edits: SavedEdits = field(default_factory=SavedEdits)
    drift: list[int] = []
    outlines: SavedOutlines | None = None
    batches: dict[int, BatchStart] = {}
    untold: set[int] = set()  # hashes of the lessons that it holds, but had yet to pass on
    per_model: set[int] = set()  # see `PerModel`


_HOLDS_TABLES = State, Saved, SavedConversations, SavedEdits
_MAP = b"\xdf"  # in msgpack, this and a length begin a map
_encode_into = msgpack.Encoder().encode_into


class _Call(Protocol):
    @property
    def is_answered(self) -> bool: ...


class _Pinging(Protocol):
    def overtake(self, lesson: Accepted) -> None: ...


class Memory:
    """Use it under `lock`, except for `snapshot`."""

    def __init__(self, secret: bytes) -> None:
        self.lock = RLock()
        self.notices = Notices()
        self.keyed = Keyed(secret)
        self.slicer = Slicer()
        self.reader = Reader(self.keyed)
        # A real call under any settings ends the pings that it has overtaken.
        self.pinging: WeakSet[_Pinging] = WeakSet()
        self.latest: WeakValueDictionary[str, _Call] = WeakValueDictionary()  # by conversation
        self.marked: Bounded[int, Marking] = Bounded(1024)  # how each recent prompt was marked
        self.begun: Bounded[str, Record] = Bounded(10_000)  # background calls, by row: never saved
        # A snapshot adds to these three, since to lose any of them could fail a call or its bill.
        self.trust, self.past_edits, self.batches = Trust(), PastEdits(), BatchStarts(self.keyed)
        self._outbox: deque[bytes] = deque(maxlen=16_384)
        self._start_from(State())

    def _start_from(self, state: State) -> None:
        self.planner = Planner(state.planner)
        self.conversations = Conversations(self.keyed, state.conversations)
        self.drift, self.outlines = Drift(), Outlines(state.outlines)
        self.drift.learn(state.drift)
        self.trust.learn(state.rejections)
        self.past_edits.restore(state.past_edits)
        self.batches.by_name.put_all(state.batches.items())
        self._known_lessons = state.untold
        self._per_model = state.per_model

    def _absorb(self, lesson: AnyLesson, *, is_mine: bool) -> None:
        match lesson:
            case Accepted():
                self.planner.learn_accepted(lesson, is_mine=is_mine)
                for keep_alive in self.pinging if lesson.conversation else ():
                    keep_alive.overtake(lesson)
            case Billed():
                self.planner.learn_billed(lesson)
            case Followed():
                self.conversations.learn(lesson)
            case Rejected():
                self.trust.learn(lesson.rejections)
            case Edited():
                self.past_edits.learn(lesson)
            case Drifted():
                self.drift.learn(lesson.slots)
            case Outlined():
                self.outlines.learn(lesson)
            case BatchNamed():
                self.batches.by_name.put(lesson.name, lesson.start)
            case Pruned():
                self.batches.forget_names(lesson)
            case PerModel():
                self._per_model.add(lesson.opening)
            case _:
                assert_never(lesson)

    def caller_of(self, layout: Layout, account: int) -> Caller:
        caller = Caller.of(layout, account, self.keyed)
        old = Caller.of(layout, layout.cache, self.keyed) if self._per_model else caller
        if old.opening in self._per_model:
            self._per_model.remove(old.opening)
            self.planner.rename(old, caller)
        return caller

    def has_moved_on(self, conversation: str) -> bool:
        """Whether its next request is on its way."""
        latest = self.latest.get(conversation)
        return latest is not None and not latest.is_answered

    def after_fork(self) -> None:
        self.lock = RLock()
        self.planner = Planner(self.planner.save())  # its calls and pings are the parent's

    # Passing it on

    def tell(self, lesson: AnyLesson) -> None:
        self._absorb(lesson, is_mine=True)
        self._outbox.append(bytes([FORMAT]) + msgpack.encode(lesson))

    def take_lessons(self) -> list[bytes]:
        lessons = list(self._outbox)
        self._outbox.clear()
        return lessons

    def learn(self, data: bytes) -> None:
        if self._known_lessons and self.keyed.of_bytes(data) in self._known_lessons:
            return
        try:
            lessons = list(map(_read_lesson, _lessons_in(data)))
        except _DAMAGE:
            return
        for lesson in lessons:
            self._absorb(lesson, is_mine=False)

    def snapshot(self) -> bytes:
        """Call this without the lock, so that calls go on meanwhile.

        Their conversations, edits and cache entries may get into the result, and be heard again
        from the log, which changes nothing. What is counted must not, and is copied under the lock.
        """
        with self.lock:
            untold = list(self._outbox)
            state = State(
                planner=self.planner.save(),
                rejections=self.trust.save(),
                drift=list(self.drift.found),
                outlines=self.outlines.save(),
                batches=self.batches.by_name.saved(),
                per_model=self._per_model.copy(),
            )
        state.conversations, state.past_edits = self.conversations.save(), self.past_edits.save()
        state.untold = set(map(self.keyed.of_bytes, untold))
        _write(state, data := bytearray([FORMAT]))
        return bytes(data)

    def restore(self, data: bytes) -> None:
        try:
            self._start_from(msgpack.decode(_state_in(data), type=State))
        except _DAMAGE:
            raise KeepwarmError("The learned state is damaged.") from None


def _write(value: object, data: bytearray) -> None:
    """Add its msgpack, an item at a time: one long call to the encoder would stop every thread."""
    if isinstance(value, _HOLDS_TABLES):
        value = asdict(value)
    if type(value) is not dict:
        _encode_into(value, data, -1)
        return
    data += _MAP + len(value).to_bytes(4)
    for key, item in value.items():
        _encode_into(key, data, -1)
        _write(item, data)


def _lessons_in(data: bytes) -> list[bytes]:
    if data[:1] == b"\x01":
        from keepwarm.engine import migrations

        return migrations.lessons(data[1:])
    return [data[1:]] if data[:1] == bytes([FORMAT]) else []


def _state_in(data: bytes) -> bytes:
    if data[:1] == b"\x01":
        from keepwarm.engine import migrations

        return migrations.snapshot(data[1:])
    if data[:1] != bytes([FORMAT]):
        raise KeepwarmError("This is not learned state, or a newer keepwarm wrote it.")
    return data[1:]
