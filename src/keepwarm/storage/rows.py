"""A Record as the ledger's flat, checked fields. Reading a cost here prices the call."""

import json
import logging
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from keepwarm.accounting.record import Record

log = logging.getLogger("keepwarm")

# Stored as the Record has them. A new field goes here, in schema.py and in a migration.
COPIED = (
    *("id", "at", "kind", "provider", "profile", "dialect", "model", "served_model", "served_by"),
    *("service_tier", "account", "conversation", "session", "tenant", "status", "streamed"),
    *("partial", "simulated", "seconds", "flags", "markers", "raw_usage"),
    *("estimated_input", "estimated_read", "shared_tokens"),
)
TOKENS = ("uncached", "cache_read", "cache_write", "output")
MONEY = ("cost", "uncached_cost", "baseline_cost", "output_cost")

# No real call comes near these, and rows below them cannot overflow a 64-bit sum in practice.
MAX_TOKENS = 10**11
MAX_DOLLARS = 10**6
MAX_NAME = 256
IMPLAUSIBLE = "implausible"

Row = dict[str, Any]


def to_row(record: Record) -> Row:
    row = {name: _checked(getattr(record, name)) for name in COPIED}
    row |= dict.fromkeys((*TOKENS, "cache_write_by_ttl", *MONEY))
    if record.usage is not None:
        counts = {name: getattr(record.usage, name) for name in TOKENS}
        if not all(0 <= count <= MAX_TOKENS for count in counts.values()):
            return row | {"flags": (*record.flags, IMPLAUSIBLE)}
        row |= counts | {"cache_write_by_ttl": record.usage.cache_write_by_ttl}
    try:
        costs = {name: getattr(record, name) for name in MONEY}
    except Exception as error:
        log.debug("Pricing failed (%s), so the call is stored unpriced.", type(error).__name__)
        return row
    if all(cost.is_finite() and abs(cost) <= MAX_DOLLARS for cost in costs.values() if cost):
        return row | costs
    return row | {"flags": (*record.flags, IMPLAUSIBLE)}


def storable(name: str) -> str:
    """Text that any database takes and can index. Long names stay distinct."""
    name = name.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
    if len(name) <= MAX_NAME:
        return name
    return f"{name[: MAX_NAME - 17]}~{blake2b(name.encode(), digest_size=8).hexdigest()}"


def _checked(value: object) -> object:
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, int) and abs(value) > MAX_TOKENS:
        return None
    return value


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_as_text)


def _as_text(value: object) -> str:
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def print_rows(rows: Sequence[Row], skip: Callable[[Exception], None]) -> None:
    """One write a line, so that lines from several processes do not interleave."""
    for row in rows:
        try:
            line = to_json({"keepwarm": 1, **row})
        except (TypeError, ValueError, RecursionError) as error:
            skip(error)
        else:
            sys.stdout.write(line + "\n")
            sys.stdout.flush()
