"""The ladder, an ordered list of optional settings, and what each would have saved on live calls.

Most steps edit text, which the ledger does not have, so they are priced while the text is at hand.
For each step, a spare engine in shadow has that step and all below it, and is given the same calls
on a background thread. A step's saving is the cost in the engine below it, less its own.

Calls share a cache, so one that was left out would look like a pause. The spare engines therefore
get an unbroken stretch of calls. A stretch ends once they have much to remember, or when the thread
falls behind, and the next begins with new engines.
"""

import atexit
import time
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from keepwarm.accounting.record import Flag, Record
from keepwarm.background import Routine, when_this_worker_ends
from keepwarm.bounded import Bounded, Weighed
from keepwarm.cache.conversations import Conversation
from keepwarm.engine.answering import Answered, projected_in
from keepwarm.engine.deciding import plan
from keepwarm.engine.diagnosing import Compared, accept
from keepwarm.engine.edits import Planned
from keepwarm.engine.faults import Notices
from keepwarm.engine.learning import learn_from_reply, learn_from_request
from keepwarm.engine.memory import Memory
from keepwarm.engine.parsing import is_subscription, read_prompt
from keepwarm.engine.services import Services
from keepwarm.engine.values import Parsed
from keepwarm.forks import ForkLock, in_each_child
from keepwarm.formats.base import MARKED
from keepwarm.formats.document import Document
from keepwarm.providers.rules import Control, Rules
from keepwarm.settings import Settings

# These three bound what each spare engine remembers.
STRETCH = 2000  # calls
MOST_PREFIXES = 5000  # a turn of a conversation adds a few, and a long new prompt about a hundred
_HISTORY_BYTES = 8 << 20  # for `defer_trims`
BACKLOG = 64 << 20  # bytes of requests in shadow that may wait for the thread
LEAST_BYTES = BACKLOG // STRETCH  # that a call counts for
WHEN_ON = 8  # a call that keepwarm edits counts for this many, so that fewer wait
SHARE = 0.02  # of one core, while calls keep coming
QUIET = 0.25  # seconds with no call, after which the thread works without resting
PATIENCE = 2.0  # seconds of work that a process which is ending gives to the backlog
_MOST_SETTINGS = 8  # in use at once, as each needs its own engines
_MOST_OPEN = 256  # calls that await their reply

_CACHES = frozenset(Control) - {Control.NONE}


class Step(Struct, frozen=True):
    setting: str
    value: object
    lets: str  # what keepwarm may then do
    controls: frozenset[Control] = _CACHES  # the kinds of cache on which it can help
    needs_markers: bool = False  # of the caller's own
    needs_text: bool = False
    needs_overlap: bool = False  # between calls, which no replay has

    @property
    def name(self) -> str:
        """As rows store it."""
        return self.setting if self.value is True else f"{self.setting}={self.value}"

    def can_help(self, rules: Rules, is_marked: bool) -> bool:
        return rules.control in self.controls and (is_marked or not self.needs_markers)


# The mildest first. The model cannot see those that need no text.
STEPS = (
    Step("prompt_cache_ttl", "auto", "choose each entry's lifetime"),
    Step("replace_markers", True, "move or remove your own cache markers", needs_markers=True),
    Step(
        "hold_parallel",
        True,
        "delay a call until a parallel one has cached the text that they share",
        needs_overlap=True,
    ),
    Step("keep_alive", True, "send small requests of its own, to keep the cache through a pause"),
    Step(
        "stabilize",
        "split",
        "cut long text into blocks that join to the same text",
        controls=frozenset(MARKED),
        needs_text=True,
    ),
    Step(
        "stabilize",
        True,
        "cut text, sort tools and move lines that change, which the model sees",
        needs_text=True,
    ),
    Step(
        "defer_trims",
        True,
        "go on sending, for a while, history that you have dropped, which the model sees",
        needs_text=True,
    ),
)


def rungs(
    settings: Settings, wanted: Callable[[Step], bool] = lambda step: True
) -> Iterator[tuple[Step, Settings]]:
    """Each step that `settings` have yet to take, and those settings with all steps up to it."""
    for step in filter(wanted, STEPS):
        now = getattr(settings, step.setting)
        if now != step.value and now is not True:
            settings = Settings(**asdict(settings) | {step.setting: step.value})
            yield step, settings


def switches(settings: Settings) -> list[str]:
    """The settings that keep keepwarm from being fully on."""
    shadowed = [name for name, it in settings.providers.items() if it.prompt_cache == "shadow"]
    return [
        *["prompt_cache"] * (settings.prompt_cache != "auto"),
        *["rollout"] * (settings.rollout < 1),
        *(f"providers.{name}.prompt_cache" for name in shadowed),
    ]


class _Unheard(Notices):
    def once(self, message: str) -> None:
        """A spare engine's warnings are about requests that nobody sends."""


class _Clock(Struct):
    """The time of what an engine is hearing. A closure would keep the engine past its stretch."""

    now: float = 0

    def __call__(self) -> float:
        return self.now


class _Spare:
    """One engine, in shadow."""

    def __init__(self, step: Step | None, settings: Settings, first: Memory | None) -> None:
        self.step, self.memory, self._clock = step, Memory(b"spare"), _Clock()
        self.memory.notices = _Unheard()
        self.memory.past_edits.histories = Weighed(_HISTORY_BYTES)
        if first is not None:  # so that a prompt is read only once
            self.memory.reader = first.reader
        self._services = Services(settings, self._clock, self.memory, None)
        self._open: Bounded[str, tuple[Planned, Compared | None]] = Bounded(_MOST_OPEN)

    def begin(self, parsed: Parsed, document: Document) -> None:
        self._clock.now, services = parsed.at, self._services
        ttl = services.catalog.endpoint(parsed.url, parsed.dialect.name).ttl
        parsed = replace(parsed, endpoint=replace(parsed.endpoint, rollout=0.0, ttl=ttl))
        planned = plan(services, read_prompt(self.memory, parsed, document))
        if planned.decision is not None:
            self._open.put(parsed.id, (planned, None))

    def accept(self, call: str, at: float) -> None:
        if call in self._open:
            self._clock.now, (planned, _) = at, self._open[call]
            self._open[call] = planned, (compared := accept(self._services, planned))
            learn_from_request(self._services, planned, compared)

    def finish(self, call: str, answered: Answered, real: Record) -> float | None:
        """What the call's input would have cost, pings included. None if it did not hear it."""
        planned, compared = self._open.pop(call, (None, None))
        if planned is None or compared is None or real.baseline is None:
            return None
        if Flag.SERVER_TOOLS in real.flags:  # its usage counts turns that no engine saw
            return None
        answered = replace(answered, planned=planned, compared=compared)
        record, billed = projected_in(self._services, answered, real, real.baseline)
        learn_from_reply(self.memory, answered, record, billed)
        self.memory.take_lessons()  # no other worker wants them
        price = record.price_of(record.projected and replace(record.projected, output=0))
        return None if price is None else float(price + (record.projected_ping_cost or 0))


# What `Services.overhear` is told: a call begins, is accepted at some time, and is finished.
Heard = Parsed | tuple[str, float] | tuple[Answered, Record]
Store = Callable[[Record], None]


class _Ladder:
    """The spare engines for one set of settings. The first has just those."""

    def __init__(self, settings: Settings) -> None:
        self._switches, self._first = switches(settings), _Spare(None, settings, None)
        self._above = [_Spare(*rung, self._first.memory) for rung in rungs(settings)]

    @property
    def is_full(self) -> bool:
        return len(self._first.memory.planner.tree.nodes) >= MOST_PREFIXES

    def hear(self, heard: Heard, store: Store) -> Iterator[None]:
        """It pauses after each engine, so that the program is never kept waiting for long."""
        match heard:
            case Parsed():
                yield from self._begin(heard)
            case (str(call), float(at)):
                for spare in self._first, *self._above:
                    spare.accept(call, at)
                    yield
            case (Answered() as answered, Record() as record):
                yield from self._finish(answered, record, store)

    def _begin(self, parsed: Parsed) -> Iterator[None]:
        if parsed.prompt is None or not parsed.editable or parsed.stateful or parsed.relayed:
            return
        theirs = parsed.layout.theirs
        is_marked = bool(theirs.markers or theirs.lifetime)
        helping = [s for s in self._above if s.step and s.step.can_help(parsed.rules, is_marked)]
        if not helping:
            return
        document = Document.parse(parsed.body)
        headers = {name.lower(): value for name, value in parsed.headers.items()}
        parsed = replace(
            parsed,
            document=document,
            conversation=Conversation.new(),
            subscription=is_subscription(parsed.url, headers),
        )
        for spare in self._first, *helping:
            spare.begin(parsed, document)
            yield

    def _finish(self, answered: Answered, record: Record, store: Store) -> Iterator[None]:
        call, savings = answered.planned.parsed.id, dict.fromkeys(self._switches, 0.0)
        below = self._first.finish(call, answered, record)
        for spare in self._above:
            assert spare.step is not None
            cost, savings[spare.step.name] = spare.finish(call, answered, record), 0.0
            if below is not None and cost is not None:
                savings[spare.step.name], below = round(below - cost, 9), cost
            yield
        if record.projected is not None and Flag.RECORDED_BY_PROXY not in record.flags:
            store(replace(record, step_savings=savings))


class Pricer:
    """Works through what this process's engines have heard."""

    def __init__(self) -> None:
        self._routine = Routine("ladder", self._step, every=QUIET)
        self._lock, self._notices = ForkLock(), Notices()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._heard: deque[tuple[Settings, Store, Heard, int]] = deque()
        self._heard_at, self._calls = 0.0, 0
        self._ladders: Bounded[tuple[Settings, Store], _Ladder] = Bounded(_MOST_SETTINGS)
        self._work: Iterator[None] = iter(())
        self._room = BACKLOG

    def overhear(self, settings: Settings, store: Store, heard: Heard) -> None:
        """Queue an event, while there is room. This is all that a call waits for."""
        self._heard_at, weight = time.monotonic(), 0
        if self._room > 0:
            if isinstance(heard, Parsed):
                weight = max(len(heard.body), LEAST_BYTES) * (1 if heard.projects else WHEN_ON)
            self._room -= weight
            self._heard.append((settings, store, heard, weight))
            self._routine.use()

    def flush(self, timeout: float = PATIENCE) -> None:
        """Price the calls that wait, with at most so many seconds of this thread's own work."""
        deadline = time.thread_time() + timeout
        while self._advance() and time.thread_time() < deadline:
            pass

    def end_stretch(self) -> None:
        """Flush, and let go of the spare engines and the thread."""
        self._room = 0
        self.flush()
        self._routine.stop()

    def _step(self) -> float | None:
        when_this_worker_ends(self.flush)
        began = time.thread_time()
        if not self._advance():
            return None
        if time.monotonic() - self._heard_at > QUIET:
            return 0
        return min((time.thread_time() - began) / SHARE, 1)

    def _advance(self) -> bool:
        """Do one engine's work on one event. False if none is left."""
        with self._lock:
            try:
                next(self._work)
                return True
            except StopIteration:
                pass
            except Exception as error:
                self._notices.fault("Other settings were not priced for a call", error)
            if self._heard:
                self._work = self._hear(*self._heard.popleft())
                return True
            if self._room <= 0:
                self.start_afresh()
            return False

    def _hear(self, settings: Settings, store: Store, heard: Heard, weight: int) -> Iterator[None]:
        self._calls += isinstance(heard, Parsed)
        ladder = self._ladders.get((settings, store)) or _Ladder(settings)
        if self._room > 0:  # else something went unheard, so the stretch is over
            self._room = 0 if self._calls >= STRETCH or ladder.is_full else self._room + weight
        yield from self._ladders.put((settings, store), ladder).hear(heard, store)


pricer = Pricer()
atexit.register(pricer.flush)
in_each_child(pricer.start_afresh)
