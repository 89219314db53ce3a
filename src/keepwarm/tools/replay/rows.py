"""Calls that are known without their text: rows of the ledger, and of timing traces."""

from collections import Counter
from decimal import Decimal
from pathlib import Path

from msgspec import DecodeError, Struct, json
from sqlalchemy import ColumnElement, func, literal_column, select

from keepwarm.accounting.record import OwnMarkers
from keepwarm.formats.other import OTHER
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.schema import MONEY_PARTS, Trait, calls, to_dollars
from keepwarm.ledger.selection import Selection, within
from keepwarm.ledger.totals import whole_sum
from keepwarm.tools.numbers import number, shown, whole_number
from keepwarm.tools.request_files import LATEST, NO_MODEL, BadFile, Json

LARGEST_PROMPT = 20_000_000  # tokens
DAY = 86_400
_SHARED_ERROR = 0.03  # of the ledger's estimate of a shared prefix

_TOKENS = calls.c.uncached + calls.c.cache_read + calls.c.cache_write
# Embeddings are never cached.
_WITH_PROMPT = _TOKENS.between(1, LARGEST_PROMPT), calls.c.dialect.is_distinct_from(OTHER.name)
_NOT_BATCHED = calls.c.traits.bitwise_and(int(Trait.BATCH)) == 0
_IS_CALL = calls.c.kind == literal_column("'call'")  # written out, so that its index is used


class Row(Struct, frozen=True):
    at: float
    conversation: str
    model: str
    tokens: int
    shared: int  # the longest prefix that an earlier request had too
    output: int = 0

    # The ledger knows more.
    account: str = ""
    kind: str = "call"
    read: int = 0
    shared_error: int = 0  # the tokens by which `shared` may be out
    written: dict[str, int] = {}  # by lifetime
    flags: list[str] = []
    edited: bool = False  # keepwarm added a marker
    markers: OwnMarkers | None = None
    paid: Decimal | None = None  # for the input; None if it has no price
    uncached: Decimal = Decimal(0)  # the same with no caching


def read_latest(
    location: Database, most: int, *only: ColumnElement[bool]
) -> tuple[list[Row], bool]:
    """The latest conversations, with up to `most` calls; and whether any call is left out.

    They are whole, since one that lacked its start would seem to begin with a miss. They are the
    latest, and not spread out, since calls share a cache, and thinner traffic would lose it.
    """
    row, fetch = calls.c, Ledger.at(location).fetch
    played = (*_WITH_PROMPT, _NOT_BATCHED, _IS_CALL, *only)
    newest = select(row.conversation, row.at).where(*played).order_by(row.at.desc())
    if len(latest := fetch(newest.limit(most + 1))) <= most:
        return read_ledger(location, *only), False
    names = list(dict.fromkeys(name or "" for name, _ in latest))
    sizes = select(row.conversation, func.count()).where(*played, *_among(names))
    size = Counter({name or "": count for name, count in fetch(sizes.group_by(row.conversation))})
    chosen, room = [], most
    for name in names:
        # One that does not fit loses its start, but only if the sample would be small without it.
        if size[name] > room and room < most / 2:
            break
        chosen.append(name)
        room -= size[name]
    times = select(row.at).where(*played, *_among(chosen)).order_by(row.at.desc())
    since = min((at for (at,) in fetch(times.limit(most))), default=0)
    return read_ledger(location, *_among(chosen), row.at >= since, *only), True


def _among(conversations: list[str]) -> list[ColumnElement[bool]]:
    return within(calls, Selection(among=("conversation", tuple(conversations))))


def billed_in(location: Database, *only: ColumnElement[bool]) -> tuple[int, Decimal]:
    """How many priced calls could be replayed, and what their input cost, pings included."""
    row = calls.c
    parts = [row[f"cost_{part}"] - row[f"output_cost_{part}"] for part in MONEY_PARTS]
    query = select(func.count(parts[0]).filter(_IS_CALL), *map(whole_sum, parts))
    [(count, *paid)] = Ledger.at(location).fetch(query.where(*_WITH_PROMPT, _NOT_BATCHED, *only))
    return count, to_dollars(*paid)


def read_ledger(location: Database, *only: ColumnElement[bool]) -> list[Row]:
    """In time order, pings included. `only` are further conditions on the rows."""
    row = calls.c
    names = (row.kind, row.account, row.conversation, row.model)
    counts = (_TOKENS, row.cache_read, row.output, row.shared_tokens, row.estimated_input)
    texts = (row.cache_write_by_ttl, row.flags, row.markers, row.own_markers)
    money = (
        row[f"{name}_{part}"] - row[f"output_cost_{part}"]
        for name in ("cost", "uncached_cost")
        for part in MONEY_PARTS
    )
    query = select(row.at, *names, *counts, *texts, *money).where(*_WITH_PROMPT, *only)
    found = []
    # Not by id, which is random: calls made at one moment stay in the order they were stored.
    for values in Ledger.at(location).fetch(query.order_by(row.at)):
        at, kind, account, chat, model, size, read, output, shared, estimate = values[:10]
        (written, flags, added, own), amounts = values[10:14], values[14:]
        priced, shared = None not in amounts, (shared or 0) * size // (estimate or size)
        call = Row(
            # What was read was shared, even if a restart had made the engine forget it.
            *(at, chat, model, size, max(shared, read), output, account, kind, read),
            shared_error=int(shared * _SHARED_ERROR) if shared > read else 0,
            written=json.decode(written or "{}"),
            flags=json.decode(flags or "[]"),
            edited=added not in (None, "[]"),
            markers=_markers(own),
            paid=to_dollars(*amounts[:2]) if priced else None,
            uncached=to_dollars(*amounts[2:]) if priced and kind == "call" else Decimal(0),
        )
        found.append(call)
    return found


def _markers(stored: str | None) -> OwnMarkers | None:
    try:
        markers = json.decode(stored or "null", type=OwnMarkers | None)
    except DecodeError:
        return None
    return markers if markers and markers.prefixes and markers.prefixes[-1][1] > 0 else None


def read_trace(path: Path, line: int, trace: Json, model: str | None, day: int) -> list[Row]:
    """One session. If it counts time from 0, it is played on that day."""
    name, requests = model or trace.get("model"), trace["requests"]
    try:
        if not isinstance(requests, list):
            raise ValueError(f"requests is {shown(requests)}, and not a list")
        timed = [_timed(f"requests[{index}]", call) for index, call in enumerate(requests)]
    except ValueError as error:
        raise BadFile(path, line, f"is not a timing trace: {error}") from None
    if not (name and isinstance(name, str)):
        raise BadFile(path, line, NO_MODEL)
    start = day * DAY if any(at < DAY for at, *_ in timed) else 0
    return [Row(start + call[0], str(day), name, *call[1:]) for call in timed]


def _timed(where: str, call: object) -> tuple[float, int, int, int]:
    if not isinstance(call, dict):
        raise ValueError(f"{where} is {shown(call)}, and not an object")
    for field in "at", "input_tokens", "shared_tokens":
        if field not in call:
            raise ValueError(f"{where} has no {field}")

    def tokens(field: str, least: int = 0) -> int:
        return whole_number(f"{where}.{field}", call.get(field, 0), least, LARGEST_PROMPT)

    at = number(f"{where}.at", call["at"], 0, LATEST)
    return at, tokens("input_tokens", 1), tokens("shared_tokens"), tokens("output_tokens")
