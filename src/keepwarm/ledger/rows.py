"""Flattens a `Record` into the ledger's fields, and checks them. This is where a call is priced."""

import json
import logging
from decimal import Decimal
from hashlib import blake2b
from operator import attrgetter
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.accounting.record import Budgeted, Flag, Record
from keepwarm.formats.reply import Usage

log = logging.getLogger("keepwarm")

# Stored as the Record has them. A new field goes here, in schema.py and in a migration.
COPIED = (
    *("id", "at", "kind", "provider", "profile", "dialect", "model", "served_model", "served_by"),
    *("service_tier", "account", "conversation", "session", "tenant", "status", "streamed"),
    *("partial", "simulated", "seconds", "flags", "markers", "raw_usage"),
    *("estimated_input", "estimated_read", "shared_tokens", "wrote", "reused", "label"),
    *("site", "framework", "step_savings"),
)
_copied = attrgetter(*COPIED)
TOKENS = ("uncached", "cache_read", "cache_write", "output")
_COSTS = ("cost", "uncached_cost", "baseline_cost", "output_cost", "projected_cost")
MONEY = (*_COSTS, "model_error", "checked_caching")
MISS_TEXT = ("miss_cause", "miss_place", "miss_path", "miss_kind", "miss_fix", "miss_against")
# Each is null where there is nothing to report, which keeps the row out of that finding's index.
NOTED = ("uncacheable_tokens", "shortened_tokens")
_FINDINGS = (
    *MISS_TEXT,
    "miss_offset",
    "miss_tokens",
    "miss_gap",
    "miss_spans",
    "miss_cost",
    *NOTED,
)
_UNKNOWN = dict.fromkeys((*TOKENS, "cache_write_by_ttl", *MONEY, *_FINDINGS, "write_premium"))

# No real call comes near these, and rows below them cannot overflow a 64-bit sum in practice.
MAX_TOKENS = 10**11
MAX_DOLLARS = 10**6
MAX_NAME = 256
IMPLAUSIBLE = "implausible"
_BUDGETED = "keepwarm_budgeted"  # in `raw_usage`

Row = dict[str, Any]


def to_row(record: Record) -> Row:
    copied = zip(COPIED, _copied(record), strict=True)
    row = {name: value and _checked(value) for name, value in copied}
    row |= _UNKNOWN | {"own_markers": to_builtins(record.own_markers)}
    row["uncacheable_tokens"] = _checked(record.uncacheable_tokens or None)
    if record.budgeted is not None:
        row["raw_usage"] = {**(record.raw_usage or {}), _BUDGETED: to_builtins(record.budgeted)}
    if record.usage is not None:
        counts = {name: getattr(record.usage, name) for name in TOKENS}
        if not all(0 <= count <= MAX_TOKENS for count in counts.values()):
            return row | {"flags": (*record.flags, IMPLAUSIBLE)}
        row |= counts | {"cache_write_by_ttl": record.usage.cache_write_by_ttl}
        if Flag.TTL_SHORTER in record.flags:
            row["shortened_tokens"] = record.usage.cache_write
    if record.miss is not None:
        row |= _miss_fields(record.miss)
    try:
        costs = {name: getattr(record, name) for name in _COSTS} | model_check(record)
        costs["miss_cost"] = record.miss.lost_usd if record.miss else None
        costs["write_premium"] = write_premium(record) if record.wrote else None
        if record.cost_is_floor:
            row["flags"] = (*record.flags, Flag.FLOOR)
    except Exception as error:
        log.debug("Pricing failed (%s), so the call is stored unpriced.", type(error).__name__)
        return row
    if all(cost.is_finite() and abs(cost) <= MAX_DOLLARS for cost in costs.values() if cost):
        return row | costs
    return row | {"flags": (*record.flags, IMPLAUSIBLE)}


def budgeted_in(raw_usage: str | None) -> Budgeted | None:
    """From a stored row's column. None where no budget applied, or the row is from before 0.3."""
    found = json.loads(raw_usage or "{}").get(_BUDGETED)
    return Budgeted(**found) if found else None


def place_of(miss: Miss) -> str | None:
    """As much of the path as tells one problem from another: not which message it struck."""
    if miss.cause in (Cause.SYSTEM_CHANGED, Cause.SETTINGS_CHANGED):
        return miss.path
    if miss.path and miss.cause in (Cause.HISTORY_CHANGED, Cause.TOOLS_CHANGED):
        return miss.path.partition("[")[0]
    return None


def write_premium(record: Record) -> Decimal | None:
    """What the call's writes cost above plain input."""
    if (usage := record.usage) is None:
        return None
    plain = Usage(
        uncached=usage.uncached + usage.cache_write,
        cache_read=usage.cache_read,
        output=usage.output,
    )
    paid, least = record.price_of(usage), record.price_of(plain)
    return None if paid is None or least is None else paid - least


def model_check(record: Record) -> Row:
    """How far the model was from the bill, and how much caching it expected.

    Neither has a sign, so that errors in opposite directions cannot cancel in a sum.
    """
    modelled, paid, uncached = record.modelled_cost, record.cost, record.uncached_cost
    if modelled is None or paid is None or uncached is None:
        return {}
    # With no caching a ping is never sent, so its distance from that would measure nothing.
    expected = abs(uncached - modelled) if record.kind == "call" else Decimal(0)
    return {"model_error": record.model_error, "checked_caching": expected}


def _miss_fields(miss: Miss) -> Row:
    fields = {
        "miss_cause": miss.cause.value,
        "miss_place": place_of(miss),
        "miss_path": miss.path,
        "miss_offset": miss.offset,
        "miss_kind": miss.kind and miss.kind.value,
        "miss_tokens": miss.lost_tokens,
        "miss_against": miss.against,
        "miss_gap": miss.gap,
    }
    spans = [to_builtins(replace(span, path=storable(span.path))) for span in miss.spans]
    checked = {name: _checked(value) for name, value in fields.items()}
    return checked | {"miss_fix": miss.fix, "miss_spans": spans or None}


def storable(name: str) -> str:
    """Text that any database takes and can index. Long names stay distinct."""
    if len(name) <= MAX_NAME and name.isprintable():  # so it has no NUL and no lone surrogate
        return name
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
    return _ENCODER.encode(value)


def _as_text(value: object) -> str:
    return format(value, "f") if isinstance(value, Decimal) else str(value)


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_as_text)
