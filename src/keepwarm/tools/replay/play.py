"""Traffic sent to the simulator on a virtual clock, through the real engine or as it is."""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from keepwarm.accounting.record import Flag, Record
from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.engine.faults import Notices
from keepwarm.engine.memory import Memory
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Budgets, Settings
from keepwarm.simulator import Reply, Simulator, VirtualClock
from keepwarm.tools.replay.traffic import Traffic

HEADERS = {"x-api-key": "dummy", "content-type": "application/json"}

Tick = Callable[[], object]


class Outcome(Struct):
    """Input, in tokens. Pings add to `units` alone."""

    tokens: int = 0
    read: int = 0
    units: float = 0.0  # the cost, in tokens of plain input
    pings: int = 0
    deferred: int = 0  # those of `tokens` that the program had trimmed

    @property
    def share(self) -> float:
        """The cost, as a share of what the program's own requests cost with no caching."""
        return self.units / (self.tokens - self.deferred) if self.tokens else 1.0

    @property
    def hit_rate(self) -> float:
        return self.read / self.tokens if self.tokens else 0.0

    def add(self, tokens: int, read: int, units: float) -> None:
        self.tokens += tokens
        self.read += read
        self.units += units

    def add_ping(self, units: float) -> None:
        self.pings += 1
        self.units += units


class Refused(KeepwarmError):
    def __init__(self, index: int, reply: Reply) -> None:
        self.index, self.reason = index, reply.body.decode()
        super().__init__(f"The simulated provider refused request {index + 1}: {self.reason}")


class _FaultsOnly(Notices):
    def __init__(self) -> None:
        self._aloud = Notices()

    def once(self, message: str) -> None:
        """A warning about played calls would read as one about the user's real calls."""

    def fault(self, consequence: str, error: BaseException) -> None:
        self._aloud.fault(consequence, error)


def changed(settings: Settings, **values: object) -> Settings:
    return Settings(**asdict(settings) | values)


def out_of_shadow(settings: Settings) -> Settings:
    """Offline, nothing is at risk: a shadow or a rollout stands for keepwarm fully on."""
    providers = {
        name: replace(entry, prompt_cache="auto") if entry.prompt_cache == "shadow" else entry
        for name, entry in settings.providers.items()
    }
    mode = "off" if settings.prompt_cache == "off" else "auto"
    return changed(settings, prompt_cache=mode, rollout=1.0, providers=providers)


def send(call: Call, simulator: Simulator) -> tuple[Reply, Record]:
    """The whole call, with its fallback if it is rejected."""
    reply = simulator.respond(call.url, call.headers, call.body)
    call.start(reply.status, reply.headers)
    if second := call.fallback():
        return send(second, simulator)
    for chunk in reply.chunks:
        call.feed(chunk)
    return reply, call.finish()


def pings_before(end: float, engine: Engine, clock: VirtualClock) -> Iterator[Call]:
    """Moves the clock to each in turn."""
    while engine.settings.keep_alive and (due := engine.next_ping_at()) is not None and due < end:
        clock.set(max(due, clock()))
        yield from (pings := engine.due_pings())
        if not pings and engine.next_ping_at() == due:
            break


def play(
    traffic: Traffic,
    settings: Settings | None,
    tick: Tick = lambda: None,
    keep: Callable[[Record], object] = lambda record: None,
) -> Outcome:
    """With no settings, keepwarm is left out. The engine starts with nothing learned.

    `keep` is given the record of each request, and not of pings.
    """
    clock = VirtualClock()
    offset = clock() - (traffic.requests[0].at if traffic.requests else 0)
    simulator = Simulator(clock, bytes_per_token=traffic.bytes_per_token)
    outcome = Outcome()
    engine = None
    if settings is not None:
        cap = settings.keep_alive_daily_usd / traffic.shrink
        # A budget would refuse calls that the traffic shows were made.
        settings = changed(settings, keep_alive_daily_usd=cap, budgets=Budgets(), capture=False)
        memory = Memory(b"keepwarm")
        memory.notices = _FaultsOnly()
        engine = Engine(settings, clock, memory=memory)

    def ping_until(end: float) -> None:
        for ping in pings_before(end, engine, clock) if engine else ():
            bill = send(ping, simulator)[0].bill
            outcome.add_ping(bill.units if bill else 0.0)

    for index, request in enumerate(traffic):
        ping_until(request.at + offset)
        clock.set(request.at + offset)
        if engine is None:
            reply = simulator.respond(request.url, HEADERS, request.body)
        else:
            call = engine.prepare(request.url, HEADERS, request.body)
            reply, record = send(call, simulator)
            keep(record)
            if Flag.TRIMS_DEFERRED in record.flags and reply.bill:
                counter = Simulator(clock, bytes_per_token=traffic.bytes_per_token)
                own = counter.respond(request.url, HEADERS, request.body).bill or reply.bill
                outcome.deferred += reply.bill.total_input - own.total_input
        if (bill := reply.bill) is None:
            raise Refused(index, reply)
        outcome.add(bill.total_input, bill.cache_read, bill.units)
        tick()
    ping_until(float("inf"))  # those after the last turn are wasted, and paid for
    return outcome
