"""Explains files of requests. Every figure is simulated."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path

from msgspec.structs import replace

from keepwarm.accounting.miss import Cause
from keepwarm.accounting.record import Record
from keepwarm.formats import DIALECTS
from keepwarm.ledger.database import Touched
from keepwarm.ledger.misses import TEXT_CAUSES, Finding
from keepwarm.ledger.rows import place_of, to_row
from keepwarm.misses.problems import Occurrence, problems_in
from keepwarm.misses.suspects import suspects_in
from keepwarm.misses.templates import alike_as_one, find_templates
from keepwarm.misses.texts import Text, Unreadable, excerpt_of
from keepwarm.providers.catalog import Catalog, rules_for
from keepwarm.providers.rules import Control, Rules
from keepwarm.settings import Settings
from keepwarm.tools.explain.explanation import Explanation
from keepwarm.tools.recommending import recommend_for
from keepwarm.tools.replay.logs import LoggedRequest, RequestLog
from keepwarm.tools.replay.play import changed, play
from keepwarm.tools.replay.policies import PEERS, played
from keepwarm.tools.replay.sources import Stage, Trials, from_requests
from keepwarm.tools.replay.traffic import Traffic
from keepwarm.tools.request_files import BadFile, SavedRequest, read_requests

_PEER = "LiteLLM"  # it marks the system prompt and the last message


def explain_files(
    paths: Sequence[Path], model: str | None, settings: Settings, stage: Stage
) -> Explanation:
    """The problems are those of the requests as they were sent. Raises `KeepwarmError`."""
    entries = ((path, entry) for path in paths for entry in read_requests(path))
    first = list(islice(entries, 2))
    if len(first) == 1:
        return _one_request(*first[0], model, settings)
    log = RequestLog(model, settings, name_files=len(paths) > 1)
    for path, entry in chain(first, entries):
        log.add(path, entry)
    calls, notes = log.in_order(), log.notes()
    result = Explanation(source="files", simulated=True, calls=len(calls), notes=notes)
    result.models = sorted({call.model for call in calls})
    records: list[Record] = []
    traffic, tick = Traffic([call.request for call in calls]), stage("Diagnosing", len(calls))
    as_sent = changed(settings, prompt_cache="off", stabilize=False, keep_alive=False)
    play(traffic, as_sent, tick, records.append)
    trials = Trials(from_requests(calls, settings, notes=[]), stage)
    result.recommendation = recommend_for(trials, settings)
    result.costs = {"as_sent": trials.cost("As sent", None), "keepwarm": trials.fully_on(settings)}
    unfixable: set[int] = set()
    for template, members in find_templates(map(LoggedRequest.text, calls), records):
        markers_add = _markers_add([calls[at] for at in members])
        result.templates.append(replace(template, markers_add=markers_add))
        if template.fixed_tokens < template.minimum:
            unfixable.update(members)
    result.templates = alike_as_one(result.templates)
    result.rank(list(problems_in(_occurrences(calls, records, unfixable))))
    result.findings = list(_findings(records))
    unmarked = not any(record.usage and record.usage.cache_write for record in records)
    needs_markers = all(call.rules.control is Control.MARKERS for call in calls)
    if result.problems and unmarked and needs_markers:
        notes.append("As sent, nothing is cached: each fix needs keepwarm, or your own markers.")
    if len(calls) == 2 and not any(problem.excerpt for problem in result.problems):
        result.difference = excerpt_of(calls[0].text(), calls[1].text())
    return result


def _one_request(
    path: Path, entry: SavedRequest, model: str | None, settings: Settings
) -> Explanation:
    if entry.dialect is None:
        raise BadFile(path, entry.line, "is no model call")
    name = model or entry.model
    rules = rules_for(Catalog(settings).resolve(name)[0]) if name else Rules()
    try:
        text = Text(entry.body, entry.dialect, rules)
    except Unreadable as error:
        raise BadFile(path, entry.line, str(error)) from None
    result = Explanation(source="request", simulated=True, calls=1, suspects=suspects_in(text))
    if name:
        result.models = [name]
        if text.layout.total < rules.minimum:
            result.notes.append(
                f"The prompt is about {text.layout.total:,} tokens, and this model caches nothing "
                f"under {rules.minimum:,}."
            )
    if apart := DIALECTS[entry.dialect].uncached_bytes(text.request.document, rules):
        tokens = round(apart / rules.tokens.prose)
        result.findings.append(Finding(what="uncacheable", simulated=True, count=1, tokens=tokens))
    return result


def _markers_add(calls: list[LoggedRequest]) -> float | None:
    if calls[0].rules.control is not Control.MARKERS:
        return None
    return played(map(LoggedRequest.laid_out, calls), PEERS[_PEER]).share - 1


def _occurrences(
    calls: list[LoggedRequest], records: list[Record], unfixable: set[int]
) -> Iterator[Occurrence]:
    """`unfixable`: calls of a template that is too short to cache, which is reported instead."""
    by_id = {record.id: call for record, call in zip(records, calls, strict=True)}
    for index, (call, record) in enumerate(zip(calls, records, strict=True)):
        miss = record.miss
        if miss is None or (index in unfixable and miss.cause is Cause.SYSTEM_CHANGED):
            continue
        text, where, excerpt = call.text(), call.where, None
        if against := by_id.get(miss.against or ""):
            where += f", against {against.where}"
            if miss.cause in TEXT_CAUSES:
                excerpt = excerpt_of(against.text(), text, miss.spans)
        yield Occurrence(
            miss, call.model, place_of(miss), where, text.opening(), text.gist(), excerpt
        )


def _findings(records: list[Record]) -> Iterator[Finding]:
    """A write that was still live when the log ended may yet have been read."""
    touched, rows = Touched(), [to_row(record) for record in records]
    for row in rows:
        touched.add(row)
    unread = [
        write
        for write in touched.writes
        if write["expires_at"] < records[-1].at
        and touched.reads.get(write["entry"], -1) < write["at"]
    ]
    if unread:
        premiums = [write["premium_nano"] for write in unread]
        yield Finding(
            what="unread_writes",
            simulated=True,
            count=len(unread),
            tokens=sum(write["tokens"] for write in unread),
            usd=None if None in premiums else Decimal(sum(premiums)).scaleb(-9),
        )
    if apart := [record.uncacheable_tokens for record in records if record.uncacheable_tokens]:
        yield Finding(what="uncacheable", simulated=True, count=len(apart), tokens=sum(apart))
