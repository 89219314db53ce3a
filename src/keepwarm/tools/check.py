"""The work of `keepwarm check`: is the prefix stable, and is the simulated hit rate high enough?"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from msgspec import Struct

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.accounting.record import Record
from keepwarm.errors import KeepwarmError
from keepwarm.formats.reader import Reader
from keepwarm.misses.stability import STAMPS, Finding, Place, Sender, Stability
from keepwarm.misses.texts import KEYED, Text, Unreadable
from keepwarm.providers.catalog import Catalog
from keepwarm.providers.rules import DialectName
from keepwarm.settings import Settings
from keepwarm.simulator.requests import home_url, with_limit, with_model
from keepwarm.tools.replay.play import Refused, Tick, changed, out_of_shadow, play
from keepwarm.tools.replay.traffic import TextRequest, Timetable, Traffic
from keepwarm.tools.request_files import NO_MODEL, SavedRequest, compact

SHOWN = 20  # places, and spans of each; JSON has them all


class NotChecked(KeepwarmError, AssertionError):
    """Nothing could be judged. To a test runner, that is a failure."""


class Verdict(Struct, frozen=True, kw_only=True):
    passed: bool
    simulated: bool = True
    requests: int
    compared: int  # those that had an earlier request to be held against
    breaks: list[Finding]
    hit_rate: float
    min_hit_rate: float | None
    misses: list[Finding]  # in the simulation, the largest first

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        if self.breaks:
            yield from self._breaks()
        elif self.compared:
            yield f"ok    No prefix broke ({self.compared:,} of {self.requests:,} compared)."
        rate = f"The simulated hit rate is {self.hit_rate:.1%}"
        if self.min_hit_rate is None:
            yield f"      {rate}."
        elif self.hit_rate >= self.min_hit_rate:
            yield f"ok    {rate}; {self.min_hit_rate:.1%} is required."
        else:
            yield f"FAIL  {rate}; {self.min_hit_rate:.1%} is required."
            yield from _listed(self.misses)
            if not self.misses:
                yield "  Nothing missed: the rest is new text, or is under the model's minimum."

    def _breaks(self) -> Iterator[str]:
        if changes := [each for each in self.breaks if each.against]:
            yield f"FAIL  The prefix changed in {len(changes):,} of {self.requests:,} requests."
            yield from _listed(changes)
        if stamps := [each for each in self.breaks if not each.against]:
            yield "FAIL  The prefix holds a clock or a request's id."
            yield from _listed(stamps)


class _Request(Struct, frozen=True):
    where: str
    sender: Sender
    at: float | None
    dialect: DialectName
    model: str
    url: str
    body: bytes


def check(
    entries: Iterable[tuple[str, SavedRequest]],
    settings: Settings,
    *,
    min_hit_rate: float | None = None,
    allow: Collection[str] = (),
    model: str | None = None,
    tick: Tick = lambda: None,
) -> Verdict:
    """Each entry comes with where it is. Raises `KeepwarmError` if nothing can be judged."""
    if min_hit_rate is not None and not 0 <= min_hit_rate <= 1:
        raise KeepwarmError("The least hit rate is a share from 0 to 1, such as 0.8.")
    if unknown := set(allow) - {*Cause, STAMPS}:
        known = ", ".join([*Cause, STAMPS])
        raise KeepwarmError(f"{min(unknown)!r} is no cause. These can be allowed: {known}.")
    settings = out_of_shadow(settings)
    catalog = Catalog(settings)
    requests = _model_calls(entries, model, catalog)
    timed = _in_order(requests)
    requests = [request for _, request in timed]
    traffic = Traffic([TextRequest(at, request.url, request.body) for at, request in timed])
    records: list[Record] = []
    try:
        outcome = play(traffic, changed(settings, keep_alive=False), tick, records.append)
    except Refused as refused:
        where = requests[refused.index].where
        raise KeepwarmError(f"{where}: the simulator refuses it: {refused.reason}") from None
    misses = [
        _finding(request.where, record.miss)
        for request, record in zip(requests, records, strict=True)
        if record.miss and record.miss.is_fault
    ]
    stability = _judged(requests, allow, catalog)
    breaks = stability.breaks()
    if not (stability.compared or breaks) and not min_hit_rate:
        raise NotChecked(
            "No request continues another or opens as another does, so there is nothing to check. "
            "Give two turns of a conversation, or two conversations."
        )
    return Verdict(
        passed=not breaks and outcome.hit_rate >= (min_hit_rate or 0),
        requests=len(requests),
        compared=stability.compared,
        breaks=breaks,
        hit_rate=outcome.hit_rate,
        min_hit_rate=min_hit_rate,
        misses=sorted(misses, key=lambda miss: -(miss.lost_tokens or 0)),
    )


def _model_calls(
    entries: Iterable[tuple[str, SavedRequest]], model: str | None, catalog: Catalog
) -> list[_Request]:
    requests, left_out = [], Counter[str]()
    for where, entry in entries:
        if entry.rejected:
            left_out["that the provider rejected"] += 1
        elif entry.dialect is None:
            left_out["that called no model"] += 1
        else:
            requests.append(_addressed(where, entry, model, catalog))
    if len(requests) < 2:
        notes = "".join(f" Left out: {count:,} {why}." for why, count in left_out.items())
        raise NotChecked(f"A check needs two or more model calls, and got {len(requests)}.{notes}")
    return requests


def _addressed(where: str, entry: SavedRequest, model: str | None, catalog: Catalog) -> _Request:
    """A test's own server stands for the model's maker. Nothing is sent to any URL."""
    dialect, model, url, request = entry.dialect, entry.model or model, entry.url, entry.request
    assert dialect is not None
    if not model:
        raise KeepwarmError(f"{where}: {NO_MODEL}")
    if not (url and "://" in url and entry.model) or catalog.endpoint(url, dialect).guessed:
        model = catalog.resolve(model)[0]
        url, request = home_url(dialect, model), with_model(request, dialect, model)
    body = compact(with_limit(request, dialect))
    sender = Sender(entry.account, entry.tenant, entry.session)
    return _Request(where, sender, entry.at, dialect, model, url, body)


def _in_order(requests: list[_Request]) -> list[tuple[float, _Request]]:
    """With their times. Unless all have times, none is trusted."""
    times = [request.at for request in requests if request.at is not None]
    if len(times) < len(requests):
        timetable = Timetable()
        times = [timetable.next(None) for _ in requests]
    return sorted(zip(times, requests, strict=True), key=lambda pair: pair[0])


def _judged(requests: list[_Request], allow: Collection[str], catalog: Catalog) -> Stability:
    stability, reader, now = Stability(allow), Reader(KEYED), time.time()
    for request in requests:
        dialect, model = request.dialect, catalog.model(request.model)
        rules = catalog.rules(catalog.endpoint(request.url, dialect), dialect, request.model)
        with suppress(Unreadable):
            text = Text(request.body, dialect, rules, model, reader)
            # A test's own clock need not be the one that its agent reads.
            times = (now,) if request.at is None else (now, request.at)
            stability.judge(text, request.where, request.sender, times)
    return stability


def _finding(where: str, miss: Miss) -> Finding:
    return Finding(
        request=where,
        cause=miss.cause.value,
        path=miss.path,
        offset=miss.offset,
        kind=miss.kind and miss.kind.value,
        lost_tokens=miss.lost_tokens,
        fix=miss.fix,
    )


def _listed(findings: list[Finding]) -> Iterator[str]:
    """The first of each cause and place, since one fault tends to show on every turn."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        stamp = None if finding.against else finding.now
        groups.setdefault((finding.cause, finding.path, stamp), []).append(finding)
    for first, *others in list(groups.values())[:SHOWN]:
        yield f"  {first.request}: {first.cause}{_place(first)}"
        if first.against:
            yield f"    against {first.against}"
        yield from _excerpt(first)
        further = _further_spans(first, others)
        for span in further[:SHOWN]:
            yield f"    and{_place(span)}"
            yield from _excerpt(span)
        if further[SHOWN:]:
            yield f"    And {len(further) - SHOWN:,} more spans."
        if others:
            yield f"    The same in {len(others):,} more."
        yield f"    {first.fix}"
    if len(groups) > SHOWN:
        yield f"  And in {len(groups) - SHOWN:,} more places."


def _further_spans(first: Finding, others: list[Finding]) -> list[Place]:
    """The first request's other spans, and what only later ones change, such as a slow clock."""
    spans = [each for each in first.spans if (each.path, each.offset) != (first.path, first.offset)]
    shown = list(first.spans)
    for other in others:
        if len(spans) <= SHOWN:
            new = [each for each in other.spans if not any(map(each.is_near, shown))]
            spans += new
            shown += new
    return spans


def _place(found: Finding | Place) -> str:
    place = f" at {found.path}" if found.path else ""
    place += f", character {found.offset:,}" if found.offset is not None else ""
    return place + (f" ({found.kind})" if found.kind not in (None, "other") else "")


def _excerpt(found: Finding | Place) -> Iterator[str]:
    if found.was is not None:
        yield f"    - {found.was!r}"
        yield f"    + {found.now!r}"
    elif found.now is not None:
        yield f"      {found.now!r}"
