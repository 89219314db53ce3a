"""What a miss cost: the price that was paid for its tokens, less the price of reading them."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial

from msgspec.structs import replace

from keepwarm.accounting.record import Record
from keepwarm.formats.reply import Usage


def pricer(record: Record, usage: Usage, tokens: int) -> Callable[[], Decimal | None]:
    """For `Miss.price`. It holds a copy of the record, so that the two form no cycle."""
    return partial(_loss, replace(record, miss=None, request=None, trace=None), usage, tokens)


def total(amounts: Iterable[Decimal | None]) -> Decimal | None:
    """Of those that are known. None if none is, since unpriced is not free."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known, Decimal(0)) if known else None


def input_cost(records: Iterable[Record], *, uncached: bool = False) -> Decimal | None:
    """None unless every call has a price."""
    cost = Decimal(0)
    for record in records:
        whole = record.uncached_cost if uncached else record.cost
        if whole is None or record.output_cost is None:
            return None
        cost += whole - record.output_cost
    return cost


def _loss(record: Record, usage: Usage, tokens: int) -> Decimal | None:
    paid, least = record.price_of(usage), record.price_of(had_it_hit(usage, tokens))
    return None if paid is None or least is None else paid - least


def had_it_hit(usage: Usage, lost_tokens: int) -> Usage:
    """Lost tokens come right after those read, so they were the first to be written."""
    left, written = lost_tokens, {}
    for lifetime, tokens in sorted(usage.cache_write_by_ttl.items(), key=_longest_first):
        if tokens > left:
            written[lifetime] = tokens - left
        left = max(0, left - tokens)
    uncached = max(0, usage.uncached - left)
    read = usage.total_input - uncached - sum(written.values())
    return Usage(
        uncached=uncached, cache_read=read, cache_write_by_ttl=written, output=usage.output
    )


def _longest_first(write: tuple[str, int]) -> tuple[bool, int]:
    return not write[0].endswith("h"), -len(write[0])
