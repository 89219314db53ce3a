"""The seam between the engine and a placement policy: a question, an answer, and the rules."""

from typing import Protocol

from msgspec import Struct

from keepwarm.planning.holdings import Held
from keepwarm.planning.layout import Layout, Mark
from keepwarm.providers.rules import Control, Lifetime


class Situation(Struct, kw_only=True):
    layout: Layout
    now: float
    theirs: list[Mark]  # the caller's markers, in order
    held: dict[int, Held] = {}  # by block index, in order: entries believed to be live
    lifetime: Lifetime | None = None  # fixed by the user or the caller; None leaves it open
    stable: int | None = None  # the block that a hint says ends the stable text

    @property
    def slots(self) -> int:
        """How many markers may be added."""
        rules = self.layout.rules
        implicit = rules.control is Control.BREAKPOINTS
        return max(0, rules.max_markers - len(self.theirs) - implicit)

    def legal(self, index: int, wanted: Lifetime) -> Lifetime:
        """The nearest lifetime that keeps longer ones ahead of shorter, beside the caller's."""
        for mark in self.theirs:
            if mark.index >= index and mark.lifetime.seconds > wanted.seconds:
                wanted = mark.lifetime  # free: the caller's marker pays for these tokens anyway
        for mark in self.theirs:
            if mark.index < index and mark.lifetime.seconds < wanted.seconds:
                wanted = mark.lifetime
        return wanted


class Upkeep(Struct, frozen=True):
    """An entry that is worth keeping warm."""

    mark: Mark
    pings: int  # in a row; one more would cost more than it is expected to save


def ping_interval(seconds: int) -> float:
    """How long after an entry's last use it is pinged."""
    return seconds - min(max(seconds / 30, 10), 60, seconds / 2)


class Plan(Struct, frozen=True, kw_only=True):
    marks: tuple[Mark, ...] = ()  # to add, in order
    lifetime: Lifetime | None = None  # for the whole request, where it is set that way
    explicit: bool = False  # turn the provider's own breakpoint off
    upkeep: Upkeep | None = None


class Planner(Protocol):
    def plan(self, situation: Situation) -> Plan:
        """Decide. This changes no state, so that preparing twice gives the same request."""
