"""The best markers for a request, by dynamic programming over the places worth a look."""

from collections.abc import Mapping, Sequence

from keepwarm.planning.holdings import Held
from keepwarm.planning.layout import Layout, Mark
from keepwarm.planning.survey import Place
from keepwarm.planning.worth import Prospect, prospect

_TIE_BREAK = 1e-3  # tokens, in favour of fewer markers and shorter lifetimes


class Cuts:
    """Prices the stretch of a prompt between two markers, against sending it uncached."""

    def __init__(
        self,
        layout: Layout,
        places: Sequence[Place],
        tiers: Sequence[int],
        ping_for: float,
    ) -> None:
        """`tiers` are the indexes of the lifetimes that keepwarm may choose from."""
        lifetimes = layout.rules.lifetimes
        self.layout, self.places, self.lifetimes = layout, places, lifetimes
        self.read = read = layout.rules.read
        self.prospects: list[list[Prospect]] = [
            [
                prospect(place, each, read, ping_for, wary=tier > tiers[0])
                for tier, each in enumerate(lifetimes)
            ]
            for place in places
        ]
        # Both begin with the empty prefix. `_spared` is what one read of a prefix saves, against
        # the cheapest way to serve each of its stretches from cold.
        self.tokens = [0, *(place.trial.tokens for place in places)]
        self._spared = [0.0]
        for at, prospects in enumerate(self.prospects):
            usual = min(1.0, *(prospects[tier].cost for tier in tiers))
            size = self.tokens[at + 1] - self.tokens[at]
            self._spared.append(self._spared[-1] + size * (usual - read))
        self._held = [0] * len(lifetimes)

    def hold(self, held: dict[int, Held]) -> None:
        """Tokens are free to mark for a lifetime only if they are already held that long."""
        self._held = [
            self.layout.tokens(
                next((at for at in reversed(held) if held[at].seconds >= lifetime.seconds), -1)
            )
            for lifetime in self.lifetimes
        ]

    def gain(self, start: int, end: int, tier: int) -> float:
        """From a marker on place `end`, the one before it being on place `start`, or -1."""
        low, high = self.tokens[start + 1], self.tokens[end + 1]
        read = min(max(self._held[tier] - low, 0), high - low)
        now = read * (1 - self.read) + (high - low - read) * (1 - self.lifetimes[tier].write)
        future = self.prospects[end][tier]
        spared = self._spared[end + 1] - self._spared[start + 1]
        return now + future.reads * spared - future.upkeep * (high - low)

    def best(
        self,
        slots: int,
        given: Mapping[int, Sequence[int]],
        tiers: Sequence[int],
        anchor: int | None,
    ) -> tuple[float, list[Mark]] | None:
        """The gain and all the markers, or None if these terms cannot be met.

        `given` are the blocks that are marked in any case, with the tiers that each may have.
        The first marker at or after `anchor` has to find an entry there.
        """
        layout, places = self.layout, self.places
        # By last place marked, its tier and the slots used: the gain and the markers so far.
        longest = len(self.lifetimes) - 1
        states: dict[tuple[int, int, int], tuple[float, tuple[tuple[int, int], ...]]]
        states = {(-1, longest, 0): (0.0, ())}
        for end, place in enumerate(places):
            index, forced = place.index, place.index in given
            reaches = anchor is None or index < anchor or layout.reaches(index, anchor)
            added: dict[tuple[int, int, int], tuple[float, tuple[tuple[int, int], ...]]] = {}
            for (start, ceiling, used), (gain, marks) in states.items():
                found = anchor is not None and start >= 0 and places[start].index >= anchor
                if (used == slots and not forced) or not (reaches or found):
                    continue
                for tier in given.get(index, tiers):
                    if tier <= ceiling:
                        total = gain + self.gain(start, end, tier) - _TIE_BREAK * (1 + tier)
                        key = end, tier, used + (not forced)
                        if key not in added or total > added[key][0]:
                            added[key] = total, (*marks, (index, tier))
            states = added if forced else states | added
        if not states:
            return None
        gain, marks = max(states.values(), key=lambda state: state[0])
        return gain, [Mark(index, self.lifetimes[tier]) for index, tier in marks]

    def future(self, mark: Mark) -> Prospect:
        at = next(at for at, place in enumerate(self.places) if place.index == mark.index)
        return self.prospects[at][self.lifetimes.index(mark.lifetime)]
