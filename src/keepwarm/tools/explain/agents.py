"""Advice on expired entries for a coding agent's imported calls, which keepwarm cannot edit."""

from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal

from msgspec import json
from msgspec.structs import replace
from sqlalchemy import Double, case, cast, func, select

from keepwarm.accounting.miss import Cause
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.misses import latest
from keepwarm.ledger.schema import calls
from keepwarm.ledger.selection import Selection, within
from keepwarm.misses.problems import Problem
from keepwarm.providers.rules import Rules
from keepwarm.tools.importing.claude_code import AGENT

LATEST_CALLS = 100_000  # each row has to be read; what they save is scaled to the whole loss
_LIFETIME, _SECONDS = "1h", 3600
# By whether the calls are a sub-agent's.
_VARIABLES = {False: "CLAUDE_CODE_PROMPT_CACHE_TTL", True: "CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL"}
# A log hides an edit that is made during a pause. In public traces that is 4% of the tokens, each
# then written at 2 and not read at 0.1, so a gain under this share of the misses may be a loss.
_UNSEEN = 0.07
_HABIT = "Compact the session before a long break, or begin a new one after it."


def with_lifetime(
    problem: Problem, ledger: Ledger, selection: Selection, rules_of: Callable[[str], Rules]
) -> Problem:
    """An agent's expiry, with the variables that pay for themselves."""
    if problem.agent != AGENT or not problem.lost_usd:
        return problem
    net, lost = _net_savings(ledger, latest(ledger, selection, LATEST_CALLS), rules_of)
    paying = {_VARIABLES[sub]: usd for sub, usd in sorted(net.items()) if usd > 0}
    if not paying:
        why = (
            f"The {_LIFETIME} lifetime would cost more on every write, and save little or nothing."
        )
        why = why if net else "No lifetime would have prevented these misses."
        return replace(problem, fix=f"{why} {_HABIT}")
    names = " and ".join(f"{name}={_LIFETIME}" for name in paying)
    return replace(
        problem,
        fix=f"Set {names} in Claude Code's environment (from 2.1.242).",
        saves_usd=round(Decimal(sum(paying.values()) / lost) * problem.lost_usd, 6),
        environment=dict.fromkeys(paying, _LIFETIME),
    )


def _net_savings(
    ledger: Ledger, selection: Selection, rules_of: Callable[[str], Rules]
) -> tuple[dict[bool, float], float]:
    """For each variable that would prevent a miss; and all that expiry lost. In microdollars."""
    c = calls.c
    expired = c.miss_cause == Cause.EXPIRED.value
    # Of a miss's tokens, those that had changed as well would be written under any lifetime.
    readable = cast(c.shared_tokens - c.cache_read, Double)
    bridged = expired & (c.miss_gap <= _SECONDS) & (readable > 0)
    tokens = c.uncached + c.cache_read + c.cache_write
    price = cast(c.uncached_cost_micro - c.output_cost_micro, Double) / tokens
    rows = (
        select(
            c.model,
            c.conversation.startswith("agent-").label("sub_agent"),
            # Rows that wrote for both lifetimes are few, and are told apart by their split.
            case((c.cache_write_by_ttl.contains(_LIFETIME), c.cache_write_by_ttl)).label("split"),
            (price * c.cache_write).label("written"),
            case((bridged, price * readable), else_=0).label("rewritten"),
            case((bridged, c.miss_cost_micro * readable / c.miss_tokens), else_=0).label("bridged"),
            case((expired, c.miss_cost_micro), else_=0).label("lost"),
        )
        .where(c.account == AGENT, tokens > 0, *within(calls, selection))
        .where(expired | ((c.cache_write > 0) & c.cache_write_by_ttl.contains("5m")))
        .subquery()
    )
    keys, amounts = list(rows.c)[:3], list(rows.c)[3:]
    query = select(*keys, *map(func.sum, amounts)).group_by(*keys)
    saved, premium, lost = defaultdict[bool, float](float), defaultdict[bool, float](float), 0.0
    for model, sub_agent, split, *sums in ledger.fetch(query):
        written, rewritten, spared, expiry = (float(each or 0) for each in sums)
        lifetimes, lost = rules_of(model).lifetimes, lost + expiry
        if longer := next((each for each in lifetimes if each.name == _LIFETIME), None):
            by_lifetime = json.decode(split or "{}", type=dict[str, int])
            already = by_lifetime.get(_LIFETIME, 0) / (sum(by_lifetime.values()) or 1)
            dearer = max(0.0, written * (1 - already) - rewritten)
            saved[bool(sub_agent)] += spared
            premium[bool(sub_agent)] += dearer * (longer.write - lifetimes[0].write)
    net = {sub: usd - premium[sub] for sub, usd in saved.items() if usd}
    return {sub: usd if usd > _UNSEEN * saved[sub] else 0.0 for sub, usd in net.items()}, lost
