"""Reading genai-prices' table: the bundled one, or a newer one that the process has fetched.

Importing this module loads the table, which is slow.
"""

from collections.abc import Hashable, Iterator
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from genai_prices import types
from genai_prices.data_snapshot import get_snapshot

from keepwarm.accounting.price_overrides import (
    SAME_PRICE,
    has_peak_hours,
    listed_as_of,
    listed_tier,
    peak_factor,
    regional_factor,
    tier_factor,
)
from keepwarm.formats.reply import MEDIA_KINDS, Fee
from keepwarm.providers.names import Model, identify
from keepwarm.providers.profiles import HOMES, PROFILES, Profile

# Prices by the prompt's size: (tokens above which it holds, USD per million), smallest first.
Steps = tuple[tuple[int, Decimal], ...]
Listing = tuple[str, types.ModelInfo]

get_snapshot()  # now, since a child that is forked during a later import would hang

_FIELDS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "read": "cache_read_mtok",
    "write": "cache_write_mtok",
    "1h": "cache_write_1h_mtok",
    **{f"input_{kind}": f"input_{kind}_mtok" for kind in MEDIA_KINDS},
    **{f"read_{kind}": f"cache_{kind}_read_mtok" for kind in MEDIA_KINDS},
    **{f"output_{kind}": f"output_{kind}_mtok" for kind in MEDIA_KINDS},
}
_FEES = {Fee.WEB_SEARCH: "web_searches_kcount", Fee.FILE_SEARCH: "storage_searches_kcount"}
_CLOSED_FAMILIES = ("claude", "gpt", "o", "gemini")


def edition() -> Hashable:
    """Tells the table in force from earlier ones, for whatever remembers a price."""
    snapshot = get_snapshot()
    return id(snapshot), snapshot.timestamp


def listed_prices(
    profile: Profile, name: str, served: str | None, tier: str | None, when: datetime
) -> dict[str, Steps] | None:
    """The table's prices under the keys of `_FIELDS`, or None if it has none for this call."""
    if (listing := _listing(profile, name, served)) is None:
        return None
    table, info = listing
    when = listed_as_of(profile.name, info.id, when)
    factor = regional_factor(profile.name, identify(info.id), when)
    if has_peak_hours(table, info.id):
        factor *= peak_factor(when)
        when = when.replace(hour=12)  # off-peak, where the table's dated prices are right
    prices = vars(info.get_prices(when))
    if tier is not None:
        variant = listed_tier(profile.name, tier)
        if listed := _tier_prices(info, variant, when) if _is_own(profile, table) else {}:
            if (read := prices.get("cache_read_mtok")) is not None:
                # The table's comments say that such a batch reads at the standard rate. In other
                # tiers a read is discounted, but by how much is unknown.
                listed.setdefault("cache_read_mtok", read if variant == "batch" else ())
            prices = listed
        elif share := (
            tier_factor(profile.name, identify(info.id), tier)
            or _first_premium(profile, listing, tier, when)
        ):
            factor *= share
        else:
            return None
    if prices.get("input_mtok") is None:
        return None
    found = ((key, prices.get(field)) for key, field in _FIELDS.items())
    return {key: _steps(price, factor) for key, price in found if price is not None}


def listed_fees(
    profile: Profile, name: str, served: str | None, when: datetime
) -> dict[str, Decimal]:
    """US dollars per thousand uses, by `Fee`. They are the same in every tier and region."""
    listing = _listing(profile, name, served)
    if listing is None or not _is_own(profile, listing[0]):
        return {}
    prices = vars(listing[1].get_prices(when))
    return {fee: prices[field] for fee, field in _FEES.items() if prices.get(field) is not None}


@lru_cache(64)
def dearest_prices(family: str, when: datetime, _: Hashable) -> tuple[Decimal, Decimal] | None:
    """The highest input and output prices that any model of a family has, for an `edition`."""
    tables = PROFILES[HOMES[family]].price_tables if family in HOMES else ()
    models = (info for _, info in _listings(tables or ("openrouter",)))
    listed = [vars(info.get_prices(when)) for info in models if identify(info.id).family == family]

    def highest(field: str) -> Decimal:
        steps = (step for prices in listed for step in _steps(prices.get(field) or (), Decimal(1)))
        return max((price for _, price in steps), default=Decimal(0))

    return (highest("input_mtok"), highest("output_mtok")) if listed else None


def _listings(tables: tuple[str, ...]) -> list[Listing]:
    models = {provider.id: provider.models for provider in get_snapshot().providers}
    return [(table, info) for table in tables for info in models.get(table, ())]


def _listing(profile: Profile, name: str, served: str | None) -> Listing | None:
    for candidate in _billed_names(profile, name, served):
        closed = identify(candidate).family in _CLOSED_FAMILIES
        if profile.is_gateway and not closed:
            continue
        if listing := _find(profile.price_tables, candidate.lower(), edition()):
            return listing
    return None


def _is_own(profile: Profile, table: str) -> bool:
    """Another provider's tiers and fees say nothing about a reseller's."""
    return table == profile.price_tables[0] or profile.is_gateway


def _billed_names(profile: Profile, name: str, served: str | None) -> Iterator[str]:
    # Only the request shows Bedrock's region, or a variant such as OpenRouter's ":free".
    if not served or profile.name == "bedrock" or (profile.name == "openrouter" and ":" in name):
        yield name
        return
    yield served
    # If the reply names some other model, the one asked for is not what was billed.
    reply = identify(served)
    if reply.family is None or reply.key == identify(name).key:
        yield name


@lru_cache(1024)
def _find(tables: tuple[str, ...], name: str, edition: Hashable) -> Listing | None:
    model, listings = identify(name), _listings(tables)
    on_bedrock = tables == ("aws",)
    for spelling in (name,) if on_bedrock else (name, model.bare):
        for table, info in listings:
            if info.is_match(spelling) and _is_same_model(info, spelling, model):
                return table, info
    # Claude's snapshots share a price, so any spelling will do, but not any Bedrock region.
    if model.family == "claude" and not name.startswith("us-gov."):
        for table, info in listings:
            same_region = info.id.startswith("global.") == name.startswith("global.")
            if identify(info.id).key == model.key and (same_region or not on_bedrock):
                return table, info
    if model.key in SAME_PRICE and "anthropic" in tables:
        return _find(("anthropic",), SAME_PRICE[model.key], edition)
    return None


def _is_same_model(info: types.ModelInfo, spelling: str, model: Model) -> bool:
    """The table matches by prefix and substring, which takes "opus-4-10" for "opus-4-1"."""
    names = {info.id.lower(), *_names_in(info.match)}
    return spelling in names or any(identify(name).key == model.key for name in names)


def _names_in(clause: Any) -> Iterator[str]:
    for kind, value in vars(clause).items():
        if isinstance(value, list):
            for inner in value:
                yield from _names_in(inner)
        elif kind != "regex":
            yield value.lower()


def _tier_prices(info: types.ModelInfo, tier: str, when: datetime) -> dict[str, Any]:
    """Only what the tier itself lists: the table would fill the gaps with standard prices."""
    prices: dict[str, Any] = {}
    for variant in reversed(info.price_variants or ()):
        active = variant.constraint is None or variant.constraint.active(when)
        if active and list(variant.when.values()) == [tier]:
            prices |= {k: v for k, v in vars(variant.prices).items() if v is not None}
    return prices


def _first_premium(profile: Profile, listing: Listing, tier: str, when: datetime) -> Decimal | None:
    """The table dates a tier from the day that it was checked, though priority was sold before.

    Until then it is priced at the multiple of the standard rates that it had on that day.
    """
    table, info = listing
    if table != "openai" or not _is_own(profile, table) or tier not in ("priority", "fast"):
        return None
    days = [
        variant.constraint.start_date
        for variant in info.price_variants or ()
        if list(variant.when.values()) == [tier]
        and isinstance(variant.constraint, types.StartDateConstraint)
    ]
    if not days or when.date() >= min(days):
        return None
    then = datetime.combine(min(days), when.timetz())
    rates = _tier_prices(info, tier, then), vars(info.get_prices(then))
    dear, usual = (_steps(each.get("input_mtok") or (), Decimal(1)) for each in rates)
    return dear[0][1] / usual[0][1] if dear and usual else None


def _steps(price: Decimal | types.TieredPrices | tuple[()], factor: Decimal) -> Steps:
    if isinstance(price, types.TieredPrices):
        return ((-1, price.base * factor), *((t.start, t.price * factor) for t in price.tiers))
    return () if isinstance(price, tuple) else ((-1, price * factor),)
