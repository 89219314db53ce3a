"""Fixes the planner's verdict on pings, so that a test of their delivery needs no history."""

from keepwarm.planning import planner, search
from keepwarm.planning.balance import Balances


def insisting_on(pings, keep="messages"):
    """A stand-in for `search.cheapest`: fixed markers, and pings for the end of one section."""

    def cheapest(layout, entries, limits, _):
        index, marking = getattr(layout, keep).stop - 1, search.fixed(layout, entries, limits)
        interval = search.ping_interval((marking.lifetime or limits.lifetimes[0]).seconds)
        count = min(pings, int(limits.ping_for // interval))
        cost = layout.tokens(index) * layout.rules.read
        return marking, search.Pings(index, count, cost) if count else None

    return cheapest


def insist(monkeypatch, pings=3, keep="messages"):
    monkeypatch.setattr(search, "cheapest", insisting_on(pings, keep))
    monkeypatch.setattr(Balances, "room", lambda *_: 1e12)  # however little they save
    monkeypatch.setattr(planner, "SWITCH_MARGIN", 1e12)
