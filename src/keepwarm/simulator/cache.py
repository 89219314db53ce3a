"""The simulated cache: its entries, how far back it looks, and what each token is billed as.

A prompt is only a list of positions here, so traffic without text can be billed as well.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from msgspec import Struct

from keepwarm.providers.rules import Lifetime, Rules

SMALLEST_SWEEP = 4096
# OpenAI searches the first and the latest breakpoints, and some earlier ends of turns.
FIRST_BREAKPOINTS, LATEST_BREAKPOINTS, EARLIER_TURNS = 2, 50, 20


class Position(Struct, gc=False):
    """The end of a block."""

    prefix: Hashable  # equal only if the account, the model and all that came before are equal
    tokens: int  # from the start of the prompt
    marker: Lifetime | None = None
    continues: bool = False  # counts as one look-back position with the block before it
    ends_turn: bool = False  # OpenAI may put its implicit breakpoint here


class Charge(Struct, frozen=True):
    """Input tokens, in buckets that never overlap."""

    uncached: int
    read: int = 0
    written: dict[Lifetime, int] = {}

    @property
    def write(self) -> int:
        return sum(self.written.values())

    @property
    def total(self) -> int:
        return self.uncached + self.read + self.write

    def units(self, read_price: float) -> float:
        """The cost, in tokens of plain input."""
        writes = sum(tokens * lifetime.write for lifetime, tokens in self.written.items())
        return self.uncached + self.read * read_price + writes


class Visit(Struct, frozen=True):
    """One request, as the cache sees it."""

    positions: Sequence[Position]
    rules: Rules
    now: float
    latency: float = 0.0  # what it writes is readable after this long
    trailing: int = 0  # tokens after the last position, which are never cached

    @property
    def total(self) -> int:
        return self.trailing + (self.positions[-1].tokens if self.positions else 0)


class _Entry(Struct, gc=False):
    seconds: int
    readable_at: float
    expires_at: float


class Cache:
    """Each public method bills one visit under one way of caching. Not thread-safe."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._sweep_at = SMALLEST_SWEEP

    def __len__(self) -> int:
        return len(self._entries)

    def markers(self, visit: Visit) -> Charge:
        """Claude: entries are written at markers, and found a short way back from one."""
        marks = _marks(visit)
        return self._settle(visit, (at for mark in marks for at in _look_back(visit, mark)), marks)

    def read_only(self, visit: Visit) -> Charge:
        """Any entry can be found, and none is written."""
        return self._settle(visit, range(len(visit.positions)), {})

    def breakpoints(self, visit: Visit, implicit: Lifetime | None) -> Charge:
        """OpenAI from GPT-5.6. `implicit` is None in explicit mode."""
        marks = _marks(visit)
        searched = [*list(marks)[:FIRST_BREAKPOINTS], *list(marks)[-LATEST_BREAKPOINTS:]]
        slots = visit.rules.max_markers - (implicit is not None)
        writes = dict(list(marks.items())[-slots:])
        turns = [at for at, position in enumerate(visit.positions) if position.ends_turn]
        if implicit and turns:
            searched += [turns[0], *turns[-EARLIER_TURNS - 1 :]]
            asked = writes.get(turns[-1], implicit)
            writes[turns[-1]] = max(asked, implicit, key=lambda lifetime: lifetime.seconds)
        return self._settle(visit, searched, writes)

    def automatic(self, visit: Visit, lifetime: Lifetime) -> Charge:
        """Every prefix is kept, and the longest one found is read in whole steps."""
        rules = visit.rules
        kept = [position for position in visit.positions if position.tokens >= rules.minimum]
        found = next((p.tokens for p in reversed(kept) if self._live(p, visit.now)), 0)
        read = found - found % rules.step
        if read < rules.minimum:
            read = 0
        self._keep(visit, kept, lifetime.seconds)
        write = kept[-1].tokens - read if kept and lifetime.write > 1 else 0
        return Charge(visit.total - read - write, read, {lifetime: write} if write else {})

    def evict(self, visit: Visit, lifetime_share: float) -> None:
        """Drop the visit's entries that have gone unused for this share of their lifetime."""
        for position in visit.positions:
            entry = self._entries.get(position.prefix)
            if entry and entry.expires_at <= visit.now + entry.seconds * (1 - lifetime_share):
                del self._entries[position.prefix]

    def _settle(self, visit: Visit, searched: Iterable[int], writes: dict[int, Lifetime]) -> Charge:
        positions, now = visit.positions, visit.now
        live = {at: entry for at in searched if (entry := self._live(positions[at], now))}
        hit = max(live, default=None)
        read = 0 if hit is None else positions[hit].tokens
        writes = {at: life for at, life in writes.items() if _long_enough(visit, at)}
        ends = {lifetime: positions[at].tokens for at, lifetime in sorted(writes.items())}

        # Only tokens past the hit are written, each at the longest lifetime asked of it.
        written: dict[Lifetime, int] = {}
        covered = read
        for lifetime in sorted(ends, key=lambda lifetime: -lifetime.seconds):
            if ends[lifetime] > covered:
                written[lifetime] = ends[lifetime] - covered
                covered = ends[lifetime]

        # A live entry is renewed for the lifetime that it has, whatever its marker asks.
        # A new entry rests on the one that was hit, and lasts no longer than that one.
        for at, entry in live.items():
            if at == hit or at in writes:
                entry.expires_at = now + entry.seconds
        for at in writes.keys() - live.keys():
            asked = writes[at].seconds
            seconds = asked if hit is None else min(asked, live[hit].seconds)
            self._keep(visit, [positions[at]], seconds)
        return Charge(visit.total - covered, read, written)

    def _live(self, position: Position, now: float) -> _Entry | None:
        entry = self._entries.get(position.prefix)
        return entry if entry and entry.readable_at <= now < entry.expires_at else None

    def _keep(self, visit: Visit, positions: Iterable[Position], seconds: int) -> None:
        now, entries = visit.now, self._entries
        for position in positions:
            entry = entries.get(position.prefix)
            if entry is None or entry.expires_at <= now:
                entries[position.prefix] = _Entry(seconds, now + visit.latency, now + seconds)
            else:
                entry.seconds = max(entry.seconds, seconds)
                entry.expires_at = now + entry.seconds
        # Sweeping only when the table has doubled keeps the cost per entry constant.
        if len(entries) >= self._sweep_at:
            self._entries = {key: entry for key, entry in entries.items() if entry.expires_at > now}
            self._sweep_at = max(SMALLEST_SWEEP, 2 * len(self._entries))


def _marks(visit: Visit) -> dict[int, Lifetime]:
    return {at: p.marker for at, p in enumerate(visit.positions) if p.marker is not None}


def _long_enough(visit: Visit, at: int) -> bool:
    return visit.positions[at].tokens >= visit.rules.minimum


def _look_back(visit: Visit, mark: int) -> Iterator[int]:
    left = visit.rules.lookback
    for at in range(mark, -1, -1):
        yield at
        left -= not visit.positions[at].continues
        if left <= 0:
            return
