"""Builds the requests that keepwarm sends by itself: pings, and those that warm a cache."""

from urllib.parse import urlsplit

from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.cache.bill import Entry
from keepwarm.cache.tree import World
from keepwarm.engine.edits import CACHE_KEY, AskUsage, Mark, Planned
from keepwarm.engine.values import Parsed
from keepwarm.errors import KeepwarmError
from keepwarm.formats import pings
from keepwarm.formats.base import FEW_TOKENS
from keepwarm.formats.document import Document
from keepwarm.formats.reply import Usage
from keepwarm.planning.decisions import Decision, Option
from keepwarm.providers.rules import Control

# These describe one request, and a repeat of them could be answered from a gateway's store.
_ONE_OFF_HEADERS = ("content-length", "idempotency-key", "x-client-request-id", "x-request-id")
_STUB_TOKENS = 16


def can_ping(parsed: Parsed, document: Document) -> bool:
    dialect = parsed.dialect
    if parsed.subscription or parsed.relayed or pings.is_one_off(dialect, document):
        return False
    cheap = pings.cheapest(dialect, document, parsed.endpoint.profile, parsed.rules)
    # The planner prices a read. A ping that may think at length could cost many times that.
    if cheap is None or cheap.output > FEW_TOKENS:
        return False
    return not pings.runs_server_tools(dialect, document)


def ping_for(
    planned: Planned, decision: Decision, headers: dict[str, str]
) -> tuple[Planned, Usage] | None:
    """The request that renews the entry which the planner chose, and its usage if that is found."""
    parsed, layout, real = planned.parsed, planned.layout, decision.real
    assert real.pings is not None
    index, theirs = real.pings.index, {marker.index for marker in layout.theirs.markers}
    markers = tuple(m for m in real.marking.markers if m.index <= index or m.index in theirs)
    parsed = replace(parsed, kind="ping", before=None, trace=None)
    ping = replace(planned, parsed=parsed, flags=(), rejected=frozenset())
    mark = Mark.of(layout, replace(real.marking, markers=markers))
    marked = mark.write(planned, layout.request.document)
    if planned.key and CACHE_KEY in planned.kinds:
        marked = parsed.dialect.set_key(marked, planned.key)
    short = pings.stubbed(parsed.dialect, layout.request, marked, index, parsed.rules)
    tokens, rates = layout.tokens(index), parsed.rules.tokens
    after = _STUB_TOKENS + rates.framing + (rates.tool_overhead if layout.tools else 0)
    usage = Usage(cache_read=tokens, uncached=layout.total - tokens if short is marked else after)
    # To the model of the cache, a ping is a shorter layout that finds its entries.
    kept = {at: seconds for at, seconds in real.bill.kept.items() if at <= index}
    layout = layout.counted(layout.counts, layout.scale, usage.uncached)
    layout.last = index
    marking = replace(real.marking, markers=tuple(m for m in markers if m.index <= index))
    entries = {at: Entry(parsed.at, kept[at], real.bill.is_free) for at in kept}
    option = Option.of(layout, marking, entries, parsed.at)
    decision = Decision(decision.question, [], {World.REAL: option}, option, shared=index)
    ping = replace(ping, prompt=layout, ours=marking, decision=decision)
    cheap = _cheapest(ping, headers, short)
    return (cheap, replace(usage, output=cheap.parsed.output_limit or 0)) if cheap else None


def warming_for(planned: Planned | None, headers: dict[str, str]) -> Planned:
    if planned is None or planned.prompt is None:
        raise KeepwarmError("This is no model request that keepwarm can read.")
    if planned.parsed.endpoint.rollout == 0:
        raise KeepwarmError("In shadow, keepwarm sends nothing of its own, so it cannot warm.")
    parsed = planned.parsed
    if not parsed.dialect.editable(urlsplit(parsed.url).path.rstrip("/")):
        raise KeepwarmError("A request to this path cannot be warmed.")
    if Flag.SIGNED in parsed.flags:
        raise KeepwarmError("A request that is already signed cannot be warmed.")
    if parsed.rules.control is Control.MARKERS and not (
        parsed.editable or planned.layout.theirs.markers
    ):
        raise KeepwarmError('Warming needs a marker, and prompt_cache is "off" for this provider.')
    warming = _cheapest(planned, headers, planned.json)
    if warming is None or parsed.stateful:
        raise KeepwarmError("Only a request that holds its whole prompt can be warmed.")
    if warming.parsed.output_limit and pings.runs_server_tools(parsed.dialect, planned.json):
        raise KeepwarmError("This request was not sent, as warming it could run a server tool.")
    return warming


def _cheapest(planned: Planned, headers: dict[str, str], document: Document) -> Planned | None:
    parsed = planned.parsed
    cheap = pings.cheapest(parsed.dialect, document, parsed.endpoint.profile, parsed.rules)
    if cheap is None:
        return None
    kept = {
        name: "application/json" if name.lower() == "accept" else value
        for name, value in headers.items()
        if name.lower() not in _ONE_OFF_HEADERS
    }
    url = parsed.dialect.unstreamed(parsed.url)
    return replace(
        planned,
        parsed=replace(parsed, url=url, headers=kept, output_limit=cheap.output),
        document=cheap.document,
        applied=tuple(each for each in planned.applied if each.edit != AskUsage()),
    )
