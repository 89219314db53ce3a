"""Puts markers into the requests of a batch. It holds the engine's lock only for look-ups."""

from typing import NamedTuple

from msgspec import Raw

from keepwarm.cache.layout import Layout, Marker
from keepwarm.engine import editing, edits
from keepwarm.engine.services import Services
from keepwarm.engine.trust import EditKinds
from keepwarm.formats.base import Dialect
from keepwarm.formats.batches import LARGEST_BATCH, requests_in, with_requests
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Reader
from keepwarm.planning.batches import Member, Terms, plan_batch
from keepwarm.providers.rules import Control, Endpoint, Rules

_MOST_COMMAS = 1_000_000  # in a request: more than a model reads, and each value costs an object


class Marked(NamedTuple):
    body: bytes
    ours_alone: bool  # the caller had set no marker, so nothing would have been cached


class _Cache(NamedTuple):
    """One model's, in this account."""

    name: int
    rules: Rules
    terms: Terms
    paused: EditKinds


class BatchMarker:
    def __init__(
        self, services: Services, dialect: Dialect, endpoint: Endpoint, account: int
    ) -> None:
        self._services, self._dialect = services, dialect
        self._endpoint, self._account = endpoint, account
        self._reader = Reader(services.memory.keyed, capacity=2000)  # the shared one needs the lock
        self._caches: dict[str, _Cache] = {}
        self._ours_alone = True

    def mark(self, body: bytes) -> Marked | None:
        """None if there is nothing to add, or no room for it."""
        requests = requests_in(body)
        plans = plan_batch([self._member(request) for request in requests])
        if not any(plans):
            return None
        body = with_requests(body, requests, map(self._write, requests, plans))
        return Marked(body, self._ours_alone) if len(body) <= LARGEST_BATCH else None

    def _member(self, request: Raw) -> Member | None:
        dialect, body = self._dialect, bytes(request)
        try:
            if len(body) > _MOST_COMMAS and body.count(b",") > _MOST_COMMAS:
                return None
            document = Document.parse(body)
            layout, cache = self._lay_out(document)
            theirs = layout.theirs.markers
            self._ours_alone &= not theirs
            # A thread has markers that are out of sight, and a retry must repeat its first try.
            is_bound = dialect.in_thread(document) or dialect.redeems(document)
            if is_bound or cache.rules.control is not Control.MARKERS:
                return None
            return Member.of(layout, theirs, cache.terms)
        except Exception:  # the provider will say what is wrong with it; the rest can be marked
            return None

    def _write(self, request: Raw, marks: list[Marker]) -> bytes | None:
        if not marks:
            return None
        # Read again: to keep every request's blocks would take several times the batch's memory.
        document = Document.parse(bytes(request))
        rules = self._cache_of(document).rules
        blocks = self._reader.read(self._dialect, document, rules)
        for mark in reversed(marks):
            ttl = None if mark.lifetime == rules.lifetimes[0] else mark.lifetime.name
            document = self._dialect.mark(document, blocks, mark.index, ttl, rules)
        return document.encode()

    def _lay_out(self, document: Document) -> tuple[Layout, _Cache]:
        dialect, cache = self._dialect, self._cache_of(document)
        rules, paused = cache.rules, cache.paused
        request = self._reader.read(dialect, document, rules)
        layout = Layout(
            request,
            rules,
            keyed=self._services.memory.keyed,
            cache=cache.name,
            accepts=lambda block: (
                dialect.accepts(block, rules) and not (paused and edits.marker_on(block) in paused)
            ),
            theirs=editing.marking_in(dialect, request, rules),
        )
        return layout, cache

    def _cache_of(self, document: Document) -> _Cache:
        asked = document.model() or ""
        if (cache := self._caches.get(asked)) is None:
            cache = self._caches[asked] = self._look_up(self._services.catalog.model(asked))
        return cache

    def _look_up(self, model: str) -> _Cache:
        """What single calls have shown of this cache holds for a batch too."""
        services, memory, endpoint = self._services, self._services.memory, self._endpoint
        rules = services.catalog.rules(endpoint, self._dialect.name, model)
        name, now = memory.keyed(self._account, self._dialect.name, model), services.clock()
        with memory.lock:
            paused = memory.trust.paused(name, "", name, now)
            short_billed = memory.planner.lifetimes(name).short_until > now
        lifetimes = rules.lifetimes
        if edits.LONG_LIFETIME in paused or (short_billed and endpoint.ttl == "auto"):
            lifetimes = lifetimes[:1]
        elif endpoint.ttl != "auto":
            lifetimes = (
                tuple(each for each in lifetimes if each.name == endpoint.ttl) or lifetimes[:1]
            )
        return _Cache(name, rules, Terms(lifetimes, rules.read, rules.max_markers), paused)
