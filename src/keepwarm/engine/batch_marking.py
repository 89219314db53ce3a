"""Puts markers into the requests of a batch, where `planning/batches.py` has chosen them.

A large batch takes seconds, so the engine's lock is held only for look-ups.
"""

from contextlib import suppress
from math import inf

from msgspec import Raw

from keepwarm.cache.layout import Layout, Marker
from keepwarm.engine import editing
from keepwarm.engine.batch_starts import Stake
from keepwarm.engine.services import Services
from keepwarm.engine.values import Parsed
from keepwarm.formats.batches import LARGEST_BATCH, requests_in, with_requests
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Reader
from keepwarm.planning.balance import ALLOWANCE
from keepwarm.planning.batches import Member, plan_batch
from keepwarm.providers.rules import Control, Rules

_MOST_COMMAS = 1_000_000  # in a request: more than a model reads, and each value costs an object


class BatchMarker:
    def __init__(self, services: Services, parsed: Parsed) -> None:
        self._catalog, self._memory, self._parsed = services.catalog, services.memory, parsed
        self._reader = Reader(self._memory.keyed, capacity=2000)  # the shared one needs the lock
        self._members: dict[int, Member] = {}  # the requests that may be marked, by number
        self._rules: dict[int, Rules] = {}  # of their caches
        self._ours_alone = True

    def mark(self) -> tuple[bytes, Stake | None, bool]:
        """The body to send, its stake, and whether it has markers of keepwarm's and no others."""
        memory, parsed, body = self._memory, self._parsed, self._parsed.body
        for number, request in enumerate(requests := requests_in(body)):
            with suppress(Exception):  # the provider will say what is wrong; the rest can be marked
                self._add(number, bytes(request))
        if not self._members:
            return body, None, False
        # Of several models, the one with the fewest lifetimes speaks for all.
        rules, ttl = min(self._rules.values(), key=lambda r: len(r.lifetimes)), parsed.endpoint.ttl
        lifetimes = rules.lifetimes if ttl == "auto" else (rules.lifetime(ttl),)
        stake = Stake(
            cache=memory.keyed("batches", sorted(self._rules)),
            offered=[each.seconds for each in lifetimes],
            is_bet=bool(parsed.hints.cache) or ttl != "auto",
        )
        with memory.lock:
            learned = {n: memory.planner.application(stake.at(n.seconds)) for n in lifetimes}
            hit_rates, room = {n: learned[n].reliability for n in lifetimes}, self._room(stake)
        plan = plan_batch(self._members, rules, hit_rates, room)
        if plan.markers:
            written = (self._write(each, plan.markers.get(n)) for n, each in enumerate(requests))
            body = with_requests(body, requests, written)
        with memory.lock:  # another batch may have taken the room meanwhile
            if not plan.markers or len(body) > LARGEST_BATCH or plan.risk > self._room(stake):
                return parsed.body, stake, False
            stake.seconds, stake.risk = plan.lifetime.seconds, plan.risk
            stake.requests, stake.readable = len(requests), plan.readable / plan.tokens
            memory.batches.in_flight.add(stake)
        return body, stake, self._ours_alone

    def _room(self, stake: Stake) -> float:
        """What the balance can bear, with the allowance that this batch will earn."""
        memory, tokens = self._memory, sum(each.tokens for each in self._members.values())
        room = memory.planner.room(stake.payer, tokens // len(self._members), self._parsed.at)
        room -= sum(each.risk for each in memory.batches.in_flight if each.cache == stake.cache)
        return inf if stake.is_bet else max(0, room + ALLOWANCE * tokens)

    def _add(self, number: int, body: bytes) -> None:
        if len(body) > _MOST_COMMAS and body.count(b",") > _MOST_COMMAS:
            return
        dialect, document = self._parsed.dialect, Document.parse(body)
        layout = self._lay_out(document)
        self._ours_alone &= not layout.theirs.markers
        with self._memory.lock:
            paused = self._memory.trust.paused(layout.cache, "", layout.cache, self._parsed.at)
        # A thread has markers that are out of sight, and a retry must repeat its first try.
        is_bound = dialect.in_thread(document) or dialect.redeems(document)
        if layout.rules.control is Control.MARKERS and not (paused or is_bound):
            self._members[number], self._rules[layout.cache] = Member.of(layout), layout.rules

    def _write(self, request: Raw, markers: list[Marker] | None) -> bytes | None:
        if not markers:
            return None
        # Read again: to keep every request's blocks would take several times the batch's memory.
        layout = self._lay_out(document := Document.parse(bytes(request)))
        rules = layout.rules
        for marker in markers:
            ttl = None if marker.lifetime.name == rules.lifetimes[0].name else marker.lifetime.name
            document = self._parsed.dialect.mark(document, layout.request, marker.index, ttl, rules)
        return document.encode()

    def _lay_out(self, document: Document) -> Layout:
        parsed, dialect, keyed = self._parsed, self._parsed.dialect, self._memory.keyed
        model = self._catalog.model(document.model() or "")
        rules = self._catalog.rules(parsed.endpoint, dialect.name, model)
        request = self._reader.read(dialect, document, rules)
        return Layout(
            request,
            rules,
            keyed=keyed,
            cache=keyed(parsed.account, dialect.name, model),
            accepts=lambda block: dialect.accepts(block, rules),
            theirs=editing.marking_in(dialect, request, rules),
        )
