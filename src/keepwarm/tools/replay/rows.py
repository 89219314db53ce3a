"""Calls that are known without their text: rows of the ledger, and of timing traces."""

from decimal import Decimal
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Struct, json

from keepwarm.accounting.record import OwnMarkers
from keepwarm.ledger.location import Database
from keepwarm.tools.numbers import number, shown, whole_number
from keepwarm.tools.request_files import LATEST, NO_MODEL, BadFile, Json

LARGEST_PROMPT = 20_000_000  # tokens
DAY = 86_400
_SHARED_ERROR = 0.03  # of the ledger's estimate of a shared prefix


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


def read_ledger(location: Database, since: float | None, *only: Any) -> list[Row]:
    """In time order, pings included. `only` are further conditions on the rows."""
    from sqlalchemy import select

    from keepwarm.formats.other import OTHER
    from keepwarm.ledger.database import Ledger
    from keepwarm.ledger.schema import MONEY_PARTS, calls, to_dollars

    row = calls.c
    total = row.uncached + row.cache_read + row.cache_write
    names = (row.kind, row.account, row.conversation, row.model)
    counts = (total, row.cache_read, row.output, row.shared_tokens, row.estimated_input)
    texts = (row.cache_write_by_ttl, row.flags, row.markers, row.own_markers)
    money = (
        row[f"{name}_{part}"] - row[f"output_cost_{part}"]
        for name in ("cost", "uncached_cost")
        for part in MONEY_PARTS
    )
    query = select(row.at, *names, *counts, *texts, *money)
    query = query.where(total.between(1, LARGEST_PROMPT), row.at >= (since or 0), *only)
    query = query.where(row.dialect.is_distinct_from(OTHER.name))  # embeddings are never cached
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
        calls = [_timed(f"requests[{index}]", call) for index, call in enumerate(requests)]
    except ValueError as error:
        raise BadFile(path, line, f"is not a timing trace: {error}") from None
    if not (name and isinstance(name, str)):
        raise BadFile(path, line, NO_MODEL)
    start = day * DAY if any(at < DAY for at, *_ in calls) else 0
    return [Row(start + call[0], str(day), name, *call[1:]) for call in calls]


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
