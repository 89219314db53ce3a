"""Groups the misses that have one cause, place and kind of change into a problem with one fix."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

from msgspec import Struct

from keepwarm.accounting.miss import Cause, Change, Miss, Span
from keepwarm.misses.fixes import MOVED, REBUILT
from keepwarm.misses.loss import total
from keepwarm.misses.texts import Excerpt

_VAGUE = (Change.TRIMMING, Change.OTHER)  # one rebuilt text is now the one, now the other


class SiteLoss(Struct, frozen=True, kw_only=True):
    """The part of a problem that comes from one line of the program."""

    site: str
    framework: str | None
    calls: int
    lost_tokens: int
    lost_usd: Decimal | None  # over the calls that have a price
    remedy: str | None  # the framework's own, where one of its defaults causes such a loss


class Problem(Struct, frozen=True, kw_only=True):
    cause: Cause
    place: str | None
    kind: Change | None
    simulated: bool
    calls: int
    lost_tokens: int
    lost_usd: Decimal | None  # over the calls that have a price
    unpriced: int
    agent: str | None = None  # whose log they were imported from
    sites: tuple[SiteLoss, ...] = ()  # dearest first
    fix: str
    # Only where the fix is an agent's own variables, which no setting of keepwarm's replaces.
    environment: dict[str, str] = {}
    saves_usd: Decimal | None = None  # an estimate, net of what they cost
    # The rest is of one example.
    example: str  # where to find it
    path: str | None
    offset: int | None
    gap: float | None
    opening: str | None = None  # the prompt's first words
    excerpt: Excerpt | None = None
    spans: tuple[Span, ...] = ()


class Part(Struct, frozen=True, kw_only=True):
    """Those of a problem's misses that have one model and one fix."""

    model: str
    fix: str
    calls: int = 1
    lost_tokens: int
    lost_usd: Decimal | None
    unpriced: int = 0
    agent: str | None = None  # whose log they were imported from
    last_at: float = 0.0


def typical(parts: Sequence[Part]) -> Part:
    """The dearest of those whose fix would recover most dollars; or with no prices, most tokens."""
    usd, tokens = dict[str, Decimal](), Counter[str]()
    for part in parts:
        usd[part.fix] = usd.get(part.fix, Decimal(0)) + (part.lost_usd or 0)
        tokens[part.fix] += part.lost_tokens
    fix = max(usd, key=lambda fix: (usd[fix], tokens[fix]))
    fixed = (part for part in parts if part.fix == fix)
    return max(fixed, key=lambda part: (part.lost_usd or 0, part.lost_tokens))


class Occurrence(Struct, frozen=True):
    """One miss, with what its request's text adds."""

    miss: Miss
    model: str
    place: str | None
    where: str
    opening: str
    gist: int | None
    excerpt: Excerpt | None

    @property
    def part(self) -> Part:
        miss = self.miss
        return Part(
            model=self.model, fix=miss.fix, lost_tokens=miss.lost_tokens, lost_usd=miss.lost_usd
        )

    @property
    def moved(self) -> bool:
        shape = self.excerpt and self.excerpt.shape
        return self.miss.cause is Cause.HISTORY_CHANGED and shape == "moved"


def problems_in(cases: Iterable[Occurrence]) -> Iterator[Problem]:
    groups: dict[tuple[object, ...], list[Occurrence]] = defaultdict(list)
    for case in cases:
        miss = case.miss
        kind = None if case.moved or miss.kind in _VAGUE else miss.kind
        prompt = case.gist if miss.cause is Cause.BELOW_MINIMUM else None
        groups[miss.cause, case.place, kind, case.moved, prompt].append(case)
    return (_problem(part) for group in groups.values() for part in _by_culprit(group))


def _by_culprit(cases: list[Occurrence]) -> list[list[Occurrence]]:
    """A block that is behind most of a group is a problem of its own."""
    paths = [case.excerpt.path if case.excerpt else None for case in cases]
    [(culprit, count)] = Counter(paths).most_common(1)
    if culprit is None or not len(cases) / 2 < count < len(cases):
        return [cases]
    pairs = list(zip(cases, paths, strict=True))
    return [[case for case, path in pairs if (path == culprit) is own] for own in (True, False)]


def _problem(cases: list[Occurrence]) -> Problem:
    parts = [case.part for case in cases]
    worst = cases[parts.index(typical(parts))]
    miss, excerpt, fix = worst.miss, worst.excerpt, worst.miss.fix
    paths = {case.excerpt.path if case.excerpt else case.miss.path for case in cases}
    kinds = {case.miss.kind for case in cases}
    kind = miss.kind if len(kinds) == 1 else None
    place = worst.place
    if excerpt is not None:
        place = excerpt.path if len(paths) == 1 else excerpt.path.partition("[")[0]
        if worst.moved:
            fix, kind = MOVED, Change.REORDERING
        elif miss.cause is Cause.HISTORY_CHANGED and excerpt.shape == "edited":
            fix = REBUILT if miss.kind in _VAGUE and len(paths) == 1 < len(cases) else fix
    if miss.cause is Cause.BELOW_MINIMUM:
        fix = f"Only about {miss.lost_tokens:,} tokens repeat. {fix}"
    return Problem(
        cause=miss.cause,
        place=place,
        kind=kind,
        simulated=True,
        calls=len(cases),
        lost_tokens=sum(case.miss.lost_tokens for case in cases),
        lost_usd=total(case.miss.lost_usd for case in cases),
        unpriced=sum(case.miss.lost_usd is None for case in cases),
        fix=fix,
        example=worst.where,
        path=excerpt.path if excerpt else miss.path,
        offset=excerpt.offset if excerpt else miss.offset,
        gap=miss.gap,
        opening=worst.opening,
        excerpt=excerpt,
        spans=miss.spans,
    )
