"""All that the engine remembers between calls. Every part of it is bounded."""

from keepwarm.accounting.record import Flag, Record
from keepwarm.bounded import Bounded
from keepwarm.dialects.history import Slicer
from keepwarm.dialects.reader import Keyed, Reader
from keepwarm.dialects.reply import Reply
from keepwarm.engine.draft import Draft
from keepwarm.engine.lineage import Lineage
from keepwarm.engine.routing import Shards
from keepwarm.engine.trust import Trust
from keepwarm.planning.fixed import FixedPlanner
from keepwarm.planning.forecast import Forecast, forecast
from keepwarm.planning.holdings import Holdings, live
from keepwarm.planning.layout import Layout
from keepwarm.planning.plan import Planner
from keepwarm.providers.rules import Control
from keepwarm.settings import Settings

_CALIBRATION_RATE = 0.3
_DISTORTING = frozenset((Flag.SERVER_TOOLS, Flag.CLAMPED))


class Memory:
    def __init__(self, settings: Settings, secret: bytes) -> None:
        self.settings = settings
        self.keyed = Keyed(secret)
        self.slicer = Slicer()
        self.reader = Reader(self.keyed)
        self.planner: Planner = FixedPlanner()
        self.holdings = Holdings()
        self.holdings_without_us = Holdings()
        self.lineage = Lineage()
        self.shards = Shards()
        self.trust = Trust()
        # By `Layout.cache`: reported tokens over estimated ones.
        self.scales: Bounded[int, float] = Bounded(4096)

    def accepted(self, draft: Draft) -> None:
        """The reply has begun, so the provider took the request and its entries can be read."""
        self.trust.accept(draft.target, draft.edits)
        if draft.rejected:
            self.trust.blame(draft.target, draft.conversation.id, draft.rejected, draft.at)
        layout = draft.layout
        if layout is None:
            return
        if draft.key:
            draft.conversation.key = draft.key
            self.shards.count(draft.key, draft.at)
        if layout.messages and not draft.stateful:
            tail = layout.blocks[-1].chain ^ draft.account
            self.lineage.advance(draft.conversation, draft.found_at, tail)
        if draft.expected is not None:
            _use(self.holdings, layout, draft.expected, draft.at)
        if draft.expected_without_us is not None:
            _use(self.holdings_without_us, layout, draft.expected_without_us, draft.at)

    def expect(self, draft: Draft, layout: Layout) -> None:
        """Foresee what the request will read, as it is and as the caller wrote it."""
        if draft.stateful:
            return
        written = self.holdings.along(layout)
        draft.shared = max(written, default=-1)
        draft.held = live(written, draft.at)
        draft.expected = forecast(layout, draft.held, draft.theirs, draft.plan)
        needs_marker = draft.rules.control is Control.MARKERS and not draft.theirs
        held = {} if needs_marker else live(self.holdings_without_us.along(layout), draft.at)
        draft.expected_without_us = forecast(layout, held, draft.theirs, draft.their_plan)

    def finished(self, draft: Draft, record: Record, reply: Reply) -> None:
        layout = draft.layout
        if layout is None:
            return
        if reply.id and draft.dialect.stores_replies:
            stored = draft.dialect.continues(layout.request.document)
            for name in filter(None, (reply.id, stored)):
                self.lineage.advance(draft.conversation, None, self.keyed(draft.account, name))
        if record.usage and not draft.stateful and not _DISTORTING.intersection(record.flags):
            self._calibrate(layout, record.usage.total_input)

    def _calibrate(self, layout: Layout, reported: int) -> None:
        # Short prompts are mostly overhead, and media sizes are guesses: neither teaches a rate.
        if layout.total < 200 or layout.blocks[-1].after_media:
            return
        ratio = min(max(layout.scale * reported / layout.total, 0.4), 2.5)
        known = self.scales.get(layout.cache, ratio)
        self.scales.put(layout.cache, known + _CALIBRATION_RATE * (ratio - known))


def _use(holdings: Holdings, layout: Layout, expected: Forecast, now: float) -> None:
    if expected.read >= 0:
        holdings.use(layout.ids[expected.read], layout.rules.lifetimes[0].seconds, now)
    for mark in expected.writes:
        holdings.use(layout.ids[mark.index], mark.lifetime.seconds, now)
