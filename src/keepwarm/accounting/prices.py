"""Turns a usage into exact dollars, offline. An unknown price is None, never zero or a guess."""

from collections.abc import Callable, Hashable, Mapping
from datetime import UTC, datetime
from decimal import Context, Decimal, localcontext
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from keepwarm.accounting.price_overrides import (
    TABLE_DATE,
    fee_for,
    may_cost_more,
    residency_factor,
    tier_factor,
)
from keepwarm.formats.reply import MEDIA_KINDS, Usage
from keepwarm.providers.catalog import Catalog, rules_for
from keepwarm.providers.names import Model, identify
from keepwarm.providers.profiles import NAMED, Profile
from keepwarm.providers.rules import Rules
from keepwarm.settings import ModelSettings, Settings

if TYPE_CHECKING:
    from keepwarm.accounting.price_table import Steps

_EXACT = Context(prec=60)  # the host program's own decimal precision must not round a bill
_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand")
_SHORT_LIFETIMES = ("5m", "30m")  # what a provider's plain write price is for
_SLOT = 1800  # prices change only on the half hour
_VIRTUAL_BEFORE = datetime(2020, 1, 1, tzinfo=UTC).timestamp()
_LATEST = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


class PriceBook:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.models = settings.models  # all of the settings that a price depends on
        self._catalog = Catalog(settings)
        self._remembered = lru_cache(1024)(self._find_rates)

    def __reduce__(self) -> tuple[Callable[..., "PriceBook"], tuple[Settings]]:
        return PriceBook, (self._settings,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PriceBook) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(self._settings)

    def cost(
        self,
        usage: Usage,
        *,
        profile: str,
        model: str,
        served_model: str | None = None,
        service_tier: str | None = None,
        region: str | None = None,
        at: float,
        media: Mapping[str, int] | None = None,
        is_marked: bool = False,
    ) -> Decimal | None:
        """US dollars, or None if the model, the tier or any bucket in use has no price.

        `is_marked` says that the read is of an entry which a marker paid for. So does any write.
        """
        rates = self._rates(profile, model, served_model, service_tier, at // _SLOT, region)
        if not rates:
            return None
        size, total = usage.total_input, Decimal(0)
        buckets = {"input": usage.uncached, "read": usage.cache_read, "output": usage.output}
        if "marked_read" in rates and (is_marked or usage.cache_write):
            rates = rates | {"read": rates["marked_read"]}
        if media:
            _set_media_apart(buckets, media, rates)
        for bucket, tokens in (*buckets.items(), *usage.cache_write_by_ttl.items()):
            if tokens:
                if (rate := _rate(rates.get(bucket, ()), size)) is None:
                    return None
                total = _EXACT.fma(rate, tokens, total)
        return total.scaleb(-6, _EXACT)

    def fees(
        self, uses: Mapping[str, int], *, profile: str, model: str, served: str | None, at: float
    ) -> list[Decimal | None]:
        """US dollars for each kind of use, or None where it has no price."""
        from keepwarm.accounting.price_table import listed_fees

        target = self._catalog.resolve(model)[0]
        served = None if served == model else served
        listed = listed_fees(_profile(profile), target, served, _moment(at))
        with localcontext(_EXACT):
            found = (fee_for(*use, _model(target, served), listed) for use in uses.items())
            return [None if fee is None else fee.scaleb(-3) for fee in found]

    def is_least_rate(
        self, *, profile: str, model: str, served: str | None, region: str | None, at: float
    ) -> bool:
        """Whether a higher rate may apply, which neither the reply nor the settings rule out."""
        target, entries = self._catalog.resolve(model)
        if not may_cost_more(profile, target, _model(target, served), region, _moment(at)):
            return False
        entries = [*entries, *(self._catalog.resolve(served)[1] if served else ())]
        return not any(entry.prices.given() for entry in entries)

    def input_price(
        self, *, profile: str, model: str, at: float, tokens: int = 0
    ) -> Decimal | None:
        """US dollars for one uncached token, in a prompt of `tokens`."""
        rates = self._rates(profile, model, None, None, at // _SLOT)
        rate = _rate(rates.get("input", ()), tokens)
        return None if rate is None else rate.scaleb(-6, _EXACT)

    def dearest(self, model: str, at: float) -> tuple[Decimal, Decimal] | None:
        """US dollars for a token in and for one out, at the highest prices of a model's family."""
        from keepwarm.accounting.price_table import dearest_prices, edition

        family = identify(self._catalog.resolve(model)[0]).family
        found = dearest_prices(family, _moment(at // _SLOT * _SLOT), edition()) if family else None
        return found and (found[0].scaleb(-6, _EXACT), found[1].scaleb(-6, _EXACT))

    def _rates(self, *call: Hashable) -> dict[str, "Steps"]:
        """`_find_rates`, remembered for as long as the table stays the same."""
        from keepwarm.accounting.price_table import edition

        return self._remembered(edition(), *call)

    def _find_rates(
        self,
        edition: Hashable,
        profile_name: str,
        name: str,
        served: str | None,
        tier: str | None,
        slot: float,
        region: str | None = None,
    ) -> dict[str, "Steps"]:
        """USD per million, under "input", "read", "marked_read", "output" and each lifetime."""
        profile = _profile(profile_name)
        target, entries = self._catalog.resolve(name)
        if served == name:
            served = None  # an echo of an alias says nothing new
        elif served and not any(entry.prices.given() for entry in entries):
            entries = [*self._catalog.resolve(served)[1], *entries]
        tier = None if (tier or "").lower() in _STANDARD_TIERS else (tier or "").lower()
        own = _own_prices(entries)
        if region is not None:
            premium = residency_factor(profile.name, _model(target, served), region)
            anywhere = self._rates(profile_name, name, served, tier, slot)
            return {key: _times(steps, premium) for key, steps in anywhere.items()}
        if own and tier:
            # The user's prices are for the standard tier.
            if (share := tier_factor(profile.name, _model(target, served), tier)) is None:
                return {}
            standard = self._rates(profile_name, name, served, None, slot)
            return {key: _times(steps, share) for key, steps in standard.items()}

        with localcontext(_EXACT):
            listed: dict[str, Steps] = {}
            if profile.price_tables and not {"input", "output"} <= own.keys():
                from keepwarm.accounting.price_table import listed_prices

                listed = listed_prices(profile, target, served, tier, _moment(slot * _SLOT)) or {}
            given = [e.prices.multiplier for e in entries if e.prices.multiplier is not None]
            if given:
                listed = {key: _times(steps, given[-1]) for key, steps in listed.items()}
            if "input" in own:  # the list's cache prices were multiples of another input price
                listed = {"output": listed.get("output", ())}
            rates = listed | own
            if "input" not in rates:
                return {}
            # A listed model with no read price has no discount.
            rules, writes = _multiples(profile, target, served, entries)
            read = rules.automatic_read or rules.read
            rates.setdefault("read", _times(rates["input"], read if "input" in own else 1))
            if read != rules.read:
                rates["marked_read"] = _times(rates["input"], rules.read)
            if plain_write := rates.pop("write", None):
                rates = dict.fromkeys(_SHORT_LIFETIMES, plain_write) | rates
            return {key: _times(rates["input"], write) for key, write in writes.items()} | rates


def _profile(name: str) -> Profile:
    return NAMED.get(name, NAMED["openai-compatible"])


def _model(name: str, served: str | None) -> Model:
    """The one that the reply names, unless its name says nothing."""
    named = identify(served or name)
    return named if named.family else identify(name)


def _set_media_apart(
    buckets: dict[str, int], media: Mapping[str, int], rates: Mapping[str, "Steps"]
) -> None:
    """Move media tokens to buckets of their own, where the model has a price for those."""
    for kind in MEDIA_KINDS:
        read = min(media.get(f"read_{kind}", 0), buckets["read"])
        uncached = max(0, media.get(f"input_{kind}", 0) - read)
        parts = {"read": read, "input": uncached, "output": media.get(f"output_{kind}", 0)}
        for bucket, tokens in parts.items():
            if f"{bucket}_{kind}" in rates:
                buckets[f"{bucket}_{kind}"] = moved = min(tokens, buckets[bucket])
                buckets[bucket] -= moved


def _own_prices(entries: list[ModelSettings]) -> dict[str, "Steps"]:
    own: dict[str, Steps] = {}
    for entry in entries:
        given = entry.prices
        flat = {
            "input": given.input,
            "output": given.output,
            "read": given.cache_read,
            **given.cache_write,
        }
        own |= {key: ((-1, price),) for key, price in flat.items() if price is not None}
    return own


def _multiples(
    profile: Profile, name: str, served: str | None, entries: list[ModelSettings]
) -> tuple[Rules, dict[str, float]]:
    """The model's rules, and the write multiple of each lifetime that a reply might report."""
    if served and identify(name).family is None:
        name = served
    rules: Rules = rules_for(name, profile=profile.name)
    # A caller can buy a lifetime that keepwarm would not ask this provider for.
    makers = rules_for(name).lifetimes if identify(name).family in profile.families else ()
    for entry in entries:
        rules = replace(rules, **entry.rules.given())
    writes = dict.fromkeys(_SHORT_LIFETIMES, rules.lifetimes[0].write)
    writes |= {lifetime.name: lifetime.write for lifetime in (*makers, *rules.lifetimes)}
    return rules, writes


def _moment(at: float) -> datetime:
    if _VIRTUAL_BEFORE <= at < _LATEST:
        return datetime.fromtimestamp(at, UTC)
    return datetime.combine(TABLE_DATE, datetime.fromtimestamp(at % 86400, UTC).timetz())


def _times(steps: "Steps", multiple: float | Decimal) -> "Steps":
    return tuple((above, _EXACT.multiply(price, Decimal(str(multiple)))) for above, price in steps)


def _rate(steps: "Steps", size: int) -> Decimal | None:
    for above, price in reversed(steps):
        if size > above:
            return price
    return None
