"""`keepwarm estimate`: what caching a fixed prefix is worth, from its size and the call rate."""

from decimal import Decimal
from math import exp, floor

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.planning.pings import ping_interval
from keepwarm.providers.rules import Control, Lifetime, Rules
from keepwarm.tools.replay.policies import token_prices

DAY = 86_400
WORTH_THE_WORK = Decimal(20)  # dollars in 30 days, for a lever that means changing the program


class Load(Struct, frozen=True, kw_only=True):
    fixed: int  # tokens
    variable: int
    calls_per_day: float
    days: int
    price: Decimal  # US dollars per million input tokens

    @property
    def calls(self) -> float:
        return self.calls_per_day * self.days

    @property
    def gap(self) -> float:
        return DAY / self.calls_per_day

    def usd(self, fixed_units: float) -> Decimal:
        """The bill, when the fixed part is paid for this many times over."""
        tokens = self.fixed * fixed_units + self.variable * self.calls
        return round(Decimal(f"{tokens:.3f}") * self.price / 1_000_000, 6)


class Tier(Struct, frozen=True):
    lifetime: str
    reads_to_break_even: int | None  # None: a read costs as much as plain input
    usd: Decimal  # calls evenly spaced
    usd_at_random: Decimal  # calls arriving at random, at the same rate
    usd_changing_hourly: Decimal  # evenly spaced, with a fixed part that changes every hour


class Lever(Struct, frozen=True):
    action: str
    saves_usd: Decimal
    is_a_setting: bool = False


class Estimate(Struct, frozen=True, kw_only=True):
    load: Load
    uncached_usd: Decimal
    cached_usd: Decimal
    lifetime: str | None  # None: caching does not pay, or is not possible
    tiers: list[Tier]  # none if the fixed part cannot be cached
    levers: list[Lever]  # savings on top of `cached_usd`, the largest first
    next_lever: Lever | None


def estimate(load: Load, rules: Rules, idle_limit: float) -> Estimate:
    cached, lifetime = _cheapest(load, rules)
    levers = [
        Lever(action, cached - _cheapest(smaller, rules)[0])
        for action, smaller in (
            ("Halve the variable part", replace(load, variable=load.variable // 2)),
            ("Halve the fixed part", replace(load, fixed=load.fixed // 2)),
            (
                "Move half of the variable part into the fixed part",
                replace(
                    load, fixed=load.fixed + load.variable // 2, variable=-(-load.variable // 2)
                ),
            ),
        )
    ]
    if load.gap <= idle_limit and rules.control in (Control.MARKERS, Control.BREAKPOINTS):
        for each in _lifetimes(load, rules):
            pings = load.gap // ping_interval(each.seconds) * load.calls
            write, read = token_prices(rules, each)
            cost = load.usd(write * min(load.calls, 1) + read * (max(load.calls - 1, 0) + pings))
            levers.append(Lever(f"Set keep_alive = true ({each.name})", cached - cost, True))
    levers = sorted((x for x in levers if x.saves_usd > 0), key=lambda lever: -lever.saves_usd)
    worth = WORTH_THE_WORK * load.days / 30
    free = [lever for lever in levers if lever.is_a_setting]
    return Estimate(
        load=load,
        uncached_usd=load.usd(load.calls),
        cached_usd=cached,
        lifetime=lifetime,
        tiers=[_tier(load, rules, each) for each in _lifetimes(load, rules)],
        levers=levers,
        next_lever=next(iter(free or [x for x in levers if x.saves_usd >= worth]), None),
    )


def _lifetimes(load: Load, rules: Rules) -> tuple[Lifetime, ...]:
    return (
        rules.lifetimes if rules.control is not Control.NONE and load.fixed >= rules.minimum else ()
    )


def _cheapest(load: Load, rules: Rules) -> tuple[Decimal, str | None]:
    costs: list[tuple[Decimal, str | None]] = [(load.usd(load.calls), None)]
    costs += ((_tier(load, rules, each).usd, each.name) for each in _lifetimes(load, rules))
    return min(costs, key=lambda cost: cost[0])


def _tier(load: Load, rules: Rules, lifetime: Lifetime) -> Tier:
    even = 1 if load.gap < lifetime.seconds else load.calls
    random = 1 + max(load.calls - 1, 0) * exp(-lifetime.seconds / load.gap)
    write, read = token_prices(rules, lifetime)
    writes = (min(count, load.calls) for count in (even, random, max(even, 24 * load.days)))
    costs = (load.usd(count * write + (load.calls - count) * read) for count in writes)
    reads = None
    if read < 1:
        reads = floor((write - 1) / (1 - read)) + 1 if write > 1 else 0
    return Tier(lifetime.name, reads, *costs)
