"""Turns the ledger's misses into problems, each with the fix that would recover most dollars."""

from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from keepwarm.accounting.miss import Cause
from keepwarm.ledger import captures, misses
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.totals import Selection
from keepwarm.misses.loss import total
from keepwarm.misses.problems import Part, Problem, typical
from keepwarm.misses.texts import Excerpt, Text, Unreadable, excerpt_of
from keepwarm.providers.catalog import Catalog, rules_for
from keepwarm.providers.rules import Rules
from keepwarm.settings import Settings
from keepwarm.tools.explain.agents import with_lifetime
from keepwarm.tools.request_files import compact


def problems_of(
    ledger: Ledger,
    selection: Selection,
    loss: misses.Loss,
    settings: Settings,
    captured: Path | None = None,
) -> list[Problem]:
    """Dearest first: one for each agent's logs, and one for calls that keepwarm saw."""
    catalog = Catalog(settings)
    rules_of = cache(lambda model: rules_for(catalog.resolve(model)[0]))
    by_agent: dict[str | None, list[Part]] = defaultdict(list)
    for part in misses.parts_of(ledger, selection, loss):
        by_agent[part.agent].append(part)
    problems = []
    for agent, parts in by_agent.items():
        if (problem := _problem(ledger, selection, loss, parts, captured)) is None:
            continue
        if agent and loss.cause is Cause.EXPIRED:
            problem = with_lifetime(problem, ledger, selection, rules_of)
        problems.append(problem)
    return sorted(problems, key=misses.dearest_first)


def _problem(
    ledger: Ledger,
    selection: Selection,
    loss: misses.Loss,
    parts: list[Part],
    captured: Path | None,
) -> Problem | None:
    """None if its rows were deleted meanwhile."""
    worst = typical(parts)
    narrowed = replace(loss, last_at=worst.last_at, last_model=worst.model)
    if (example := misses.latest_example(ledger, selection, narrowed)) is None:
        return None
    when = f"{datetime.fromtimestamp(worst.last_at, UTC):%Y-%m-%d %H:%M} UTC"
    has_text = loss.cause in misses.TEXT_CAUSES
    return Problem(
        cause=loss.cause,
        place=loss.place,
        kind=loss.kind,
        simulated=loss.simulated,
        calls=sum(part.calls for part in parts),
        lost_tokens=sum(part.lost_tokens for part in parts),
        lost_usd=total(part.lost_usd for part in parts),
        unpriced=sum(part.unpriced for part in parts),
        agent=worst.agent,
        sites=() if worst.agent else tuple(misses.sites_of(ledger, selection, loss)),
        fix=worst.fix,
        example=f"{when}, session {example.session}",
        path=example.path,
        offset=example.offset,
        gap=example.gap,
        spans=example.spans,
        excerpt=_excerpt(example, captured) if captured and has_text else None,
    )


def _excerpt(example: misses.Example, captured: Path) -> Excerpt | None:
    rows = [captures.load(captured, name) for name in (example.against, example.id)]
    with suppress(Unreadable, KeyError):
        texts = [Text(compact(row["request"]), row["dialect"], Rules()) for row in rows if row]
        if len(texts) == 2:
            return excerpt_of(texts[0], texts[1], example.spans)
    return None
