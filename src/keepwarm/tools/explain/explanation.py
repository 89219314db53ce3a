"""What `keepwarm explain` finds, as plain data."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Cause
from keepwarm.ledger.misses import Finding, dearest_first
from keepwarm.misses.fixes import without_stabilize
from keepwarm.misses.loss import total
from keepwarm.misses.problems import Problem
from keepwarm.misses.suspects import Suspect
from keepwarm.misses.templates import Template
from keepwarm.misses.texts import Excerpt
from keepwarm.tools.recommending import Recommendation
from keepwarm.tools.replay.sources import Cost


class Explanation(Struct, kw_only=True):
    recommendation: Recommendation = Recommendation()
    source: Literal["ledger", "files", "request"]
    simulated: bool
    calls: int
    models: list[str] = []
    problems: list[Problem] = []  # dearest first
    lost_usd: Decimal | None = None  # the sum of the problems'
    unexplained_share: float | None = None  # of that
    compaction: list[Problem] = []  # a choice, so it is no part of the loss
    findings: list[Finding] = []
    costs: dict[str, Cost] = {}  # of files: "as_sent" and "keepwarm"
    templates: list[Template] = []
    difference: Excerpt | None = None  # of a pair of requests, even if nothing was lost by it
    suspects: list[Suspect] = []
    notes: list[str] = []

    def rank(self, problems: list[Problem]) -> None:
        """Call it once the recommendation is set, since no fix may contradict that."""
        if self.recommendation.settings.get("stabilize") is not True:
            problems = [replace(each, fix=without_stabilize(each.fix)) for each in problems]
        problems = sorted(problems, key=dearest_first)
        self.compaction = [each for each in problems if each.cause is Cause.COMPACTION]
        self.problems = [each for each in problems if each.cause is not Cause.COMPACTION]
        self.lost_usd = total(each.lost_usd for each in self.problems)
        unexplained = total(each.lost_usd for each in problems if each.cause is Cause.UNEXPLAINED)
        self.unexplained_share = (
            float((unexplained or 0) / self.lost_usd) if self.lost_usd else None
        )
