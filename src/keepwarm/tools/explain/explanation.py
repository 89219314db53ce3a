"""What `keepwarm explain` finds, as plain data."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct

from keepwarm.accounting.miss import Cause
from keepwarm.ledger.misses import Finding, dearest_first
from keepwarm.misses.loss import total
from keepwarm.misses.problems import Problem
from keepwarm.misses.suspects import Suspect
from keepwarm.misses.templates import Template
from keepwarm.misses.texts import Excerpt
from keepwarm.tools.replay.sources import Cost


class Advice(Struct, frozen=True):
    """What `stabilize` would save."""

    usd: Decimal | None
    share: float | None  # of the input cost with keepwarm; None for the ledger's estimate
    setting: Literal[True, "split"] = True  # the least that saves this much


class LosingMarker(Struct, frozen=True):
    """A marker of the caller's whose write premiums came to more than its reads saved."""

    place: str
    model: str
    calls: int
    lost_tokens: int  # that difference, in tokens of plain input
    lost_usd: Decimal | None  # over the calls that have a price


class Explanation(Struct, kw_only=True):
    source: Literal["ledger", "files", "request"]
    simulated: bool
    calls: int
    models: list[str] = []
    problems: list[Problem] = []  # dearest first
    lost_usd: Decimal | None = None  # the sum of the problems'
    unexplained_share: float | None = None  # of that
    compaction: list[Problem] = []  # a choice, so it is no part of the loss
    losing_markers: list[LosingMarker] = []  # dearest first
    findings: list[Finding] = []
    costs: dict[str, Cost] = {}  # "as_sent", "keepwarm", "split", "stabilize", "replace_markers"
    stabilize: Advice | None = None
    templates: list[Template] = []
    difference: Excerpt | None = None  # of a pair of requests, even if nothing was lost by it
    suspects: list[Suspect] = []
    notes: list[str] = []

    def rank(self, problems: list[Problem]) -> None:
        problems = sorted(problems, key=dearest_first)
        self.compaction = [each for each in problems if each.cause is Cause.COMPACTION]
        self.problems = [each for each in problems if each.cause is not Cause.COMPACTION]
        self.lost_usd = total(each.lost_usd for each in self.problems)
        unexplained = total(each.lost_usd for each in problems if each.cause is Cause.UNEXPLAINED)
        self.unexplained_share = (
            float((unexplained or 0) / self.lost_usd) if self.lost_usd else None
        )
