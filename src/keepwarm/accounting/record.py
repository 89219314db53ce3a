"""The record of one finished call, and the events that carry it to subscribers.

A record holds no credential. It holds the prompt only if `capture` is on.
"""

from collections.abc import Callable
from decimal import Decimal
from enum import StrEnum
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Miss
from keepwarm.accounting.price_overrides import is_dearer_tier
from keepwarm.accounting.prices import PriceBook
from keepwarm.formats.reply import Counts, Usage
from keepwarm.lazy import lazy
from keepwarm.providers.names import identify


class Flag(StrEnum):
    """Reasons to read a record with care."""

    CLAMPED = "clamped"  # more cached than prompt tokens were reported
    CACHE_UNREPORTED = "cache_unreported"  # the usage has no cache fields: reads are unknown
    TTL_ASSUMED = "ttl_assumed"  # writes came with no full split by lifetime
    IMPORTED = "imported"  # from an agent's log; keepwarm was not in its path
    TTL_SHORTER = "ttl_shorter"  # writes were billed for a shorter lifetime than was asked for
    SERVER_TOOLS = "server_tools"  # usage sums inner turns, so it is not the prompt's size
    MODEL_FALLBACK = "model_fallback"  # the provider had `served_model` answer instead
    UNBILLED = "unbilled"  # a refusal before any output: its tokens are reported, but free
    REPLAYED = "replayed"  # from a gateway's cache of responses, so it used no tokens
    INPUT_INFERRED = "input_inferred"  # the host seems to count cached tokens the unusual way
    MARKED_READ = "marked_read"  # from an entry that a marker paid for, which Qwen reads for less
    FLOOR = "floor"  # in the ledger alone, since it takes prices to tell: see `cost_is_floor`
    FALLBACK = "fallback"  # sent again without keepwarm's metadata, after a rejection
    EDITS_OFF = "edits_off"  # an edit was withheld, because it was rejected earlier
    TOOLS_SORTED = "tools_sorted"  # by `stabilize`, as are the next three
    LINES_MOVED = "lines_moved"
    SYSTEM_SPLIT = "system_split"
    MESSAGE_SPLIT = "message_split"
    STABILIZE_STOOD_DOWN = "stabilize_stood_down"  # for signed thinking, or a turn with no room
    TRIMS_DEFERRED = "trims_deferred"  # it had history that the program had dropped
    STOOD_DOWN_UNREAD = "stood_down_unread"  # it went as it came: see `StandDown` for all three
    STOOD_DOWN_LOSSES = "stood_down_losses"
    STOOD_DOWN_RISK = "stood_down_risk"
    THINKING_DROPPED = "thinking_dropped"  # the provider was allowed to, as edits were lost
    ESTIMATED = "budget_estimated"  # its usage never came whole, so the budgets count an estimate
    PRICE_ASSUMED = "budget_price_assumed"  # its model has no price, so the budgets assumed one
    RELAYED = "relayed"  # it went to a keepwarm proxy, which did the planning
    RECORDED_BY_PROXY = "recorded_by_proxy"  # so it gets no second row
    SHADOW = "shadow"  # it went as the caller wrote it, and keepwarm's saving is projected
    SIGNED = "signed"  # the body was already signed, so it was only metered
    BACKGROUND = "background"  # it ran on at the provider, and a later request may have read it
    PENDING = "pending"  # no request has read that call's usage yet
    BATCH = "batch"  # one result of a batch
    UNMETERED = "unmetered"  # keepwarm cannot read what a call to this endpoint costs
    UNREAD = "unread"  # the request could not be parsed, so it was only metered


class OwnMarkers(Struct, frozen=True, omit_defaults=True):
    """The caller's own caching, so that a replay can repeat it."""

    marks: tuple[tuple[int, str], ...] = ()  # the tokens up to each, and its lifetime
    lifetime: str | None = None  # asked for the whole request
    explicit: bool = False  # the provider's own breakpoint is off
    key: int | None = None  # a keyed hash of the routing key, which keeps caches apart
    sent: "OwnMarkers | None" = None  # the four above as they went, if keepwarm changed them
    # Where a few blocks end: the prefix's keyed name, its tokens, the block's role, and how many
    # look-back positions of messages it has. Equal names show what two calls shared.
    prefixes: tuple[tuple[int, int, str, int], ...] = ()
    caller: tuple[int, int] | None = None  # keyed names of its tools, and of its application


class Budgeted(Struct, frozen=True):
    """What the budgets counted for a call. With `Flag.ESTIMATED`, it is an estimate."""

    at: float  # when it was counted, which decides the day
    tokens: int
    picodollars: int


class Record(Struct, kw_only=True, dict=True):
    """What is known about one finished call.

    `usage` is a `Usage`, or `None` if the provider reported none. `miss` is `None`, or has the
    `cause`, `path`, `lost_tokens`, `lost_usd` and `fix` of a cache miss. `site` is the line of your
    program that made the call, if that is known. Costs are in US dollars.
    """

    id: str
    at: float  # when the call began, by the engine's clock
    kind: Literal["call", "ping", "warm"] = "call"
    provider: str = ""  # `Endpoint.name`
    profile: str = ""
    dialect: str | None = None  # None for a path that is no model call; such is never stored
    model: str = ""  # as asked for, after the user's aliases
    served_model: str | None = None  # as the reply names it
    served_by: str | None = None  # the upstream that a gateway chose
    service_tier: str | None = None  # "flex", "priority", "fast", ... when not the standard one
    region: str | None = None  # "us", "eu", ... when the call was kept to one
    account: str = ""  # a keyed hash of endpoint and credential
    conversation: str = ""  # an id shared by calls that extend one another
    session: str = ""  # the user's name for it, else `conversation`
    tenant: str | None = None
    label: str | None = None  # the user's name for a feature or a release
    site: str | None = None  # where the program made the call, as "shop/search.py:41"
    framework: str | None = None  # the one that it went through from there
    status: int | None = None  # None when no reply began
    streamed: bool = False
    partial: bool = False  # the reply was cut short, so its usage may be too low
    simulated: bool = False  # the reply came from keepwarm's simulator
    flags: tuple[str, ...] = ()
    seconds: float = 0.0
    usage: Usage | None = None  # None when the provider reported none
    raw_usage: dict[str, Any] | None = None
    # Inner turns that another model ran, as an advisor or in an attempt that it declined.
    # `cost` includes them.
    other_models: dict[str, Usage] = {}
    # The tokens of `usage` that are not text, such as "input_audio" (reads included),
    # "read_audio" and "output_image". Many models price them apart.
    media: dict[str, int] = {}
    fees: dict[str, int] = {}  # the uses that are charged apart from tokens, by `Fee`
    reported_cost: Decimal | None = None  # where the provider states its own charge
    budgeted: Budgeted | None = None  # None where no budget applied
    # The usage with keepwarm off for all traffic, and on for all. One that is not the bill is
    # modelled. `projected` is None with `prompt_cache = "off"`.
    baseline: Usage | None = None
    projected: Usage | None = None
    projected_otherwise: Usage | None = None  # where a prefix is too near the minimum to tell
    # Of the pings that the account's last calls would have had.
    projected_ping_cost: Decimal | None = None
    modelled: Usage | None = None  # what the same model makes of the request that really went
    own_markers: OwnMarkers | None = None  # None where the prompt was not read
    # Dollars, by each step of the ladder that its settings had yet to take. Only the ledger gets
    # them, later and in a second copy of the record.
    step_savings: dict[str, float] | None = None
    estimated_input: int = 0  # before the call
    estimated_read: int = 0
    shared_tokens: int = 0  # the longest prefix that an earlier call had too, estimated
    markers: tuple[str, ...] = ()  # those that keepwarm added, as "system[0] 5m"
    miss: Miss | None = None
    wrote: dict[str, int] = {}  # by each entry's keyed name, the tokens written for it
    reused: tuple[str, ...] = ()  # the names of the last few entries inside what was read
    uncacheable_tokens: int = 0  # estimated, in parts that this provider never caches
    trace: object = None  # the caller's tracing context, until its span is made
    request: bytes | None = None  # the caller's body, with `capture` alone
    prices: PriceBook | None = None

    def enter(self, counts: Counts, assumed_ttl: str) -> Usage:
        """Take what `Dialect.bill` found. Writes of no stated lifetime get `assumed_ttl`."""
        self.usage = counts.usage(assumed_ttl)
        others = counts.other_models.items()
        self.other_models = {name: more.usage(assumed_ttl) for name, more in others}
        self.media, self.fees, self.reported_cost = counts.media, counts.fees, counts.cost
        self.service_tier, self.region = counts.service_tier, counts.region
        flags = {
            Flag.CLAMPED: counts.impossible,
            Flag.CACHE_UNREPORTED: counts.read is None,
            Flag.SERVER_TOOLS: counts.server_tools,
            Flag.MODEL_FALLBACK: counts.fell_back,
            Flag.UNBILLED: counts.waived,
            Flag.MARKED_READ: counts.marked_read,
        }
        self.flags += tuple(flag for flag, raised in flags.items() if raised)
        return self.usage

    # Pricing loads a large table, so it waits until someone asks: off the request's path.
    @lazy
    def cost(self) -> Decimal | None:
        """What the call cost, or `None` if the usage is unreported or the model has no price."""
        if self.reported_cost is not None:
            return self.reported_cost
        tokens = self._token_cost
        return None if tokens is None else sum(filter(None, self._extras), tokens)

    @lazy
    def _token_cost(self) -> Decimal | None:
        return self.price_of(self.usage)

    @lazy
    def cost_is_floor(self) -> bool:
        """Whether the invoice may have more than `cost`, for a fee or a rate with no price."""
        if self.prices is None or self.cost is None or self.reported_cost is not None:
            return False
        if None in self._extras:
            return True
        if Flag.UNBILLED in self.flags:
            return False
        if self.service_tier and self._price_in(self.service_tier, self.usage, None) is None:
            return True
        return self.prices.is_least_rate(
            profile=self.profile,
            model=self._billed_model,
            served=self.served_model,
            region=self.region,
            at=self.at,
        )

    @lazy
    def _extras(self) -> list[Decimal | None]:
        """What is charged besides `usage`."""
        extras = [self.price_of(usage, model) for model, usage in self.other_models.items()]
        if self.fees and self.prices is not None:
            extras += self.prices.fees(
                self.fees,
                profile=self.profile,
                model=self._billed_model,
                served=self.served_model,
                at=self.at,
            )
        return extras

    @property
    def _billed_model(self) -> str:
        """After a fallback, the user's prices for the model that was asked do not apply."""
        return (Flag.MODEL_FALLBACK in self.flags and self.served_model) or self.model

    @lazy
    def uncached_cost(self) -> Decimal | None:
        """What the program's own request would have cost with no caching. For a ping it is 0."""
        own = self.baseline or self.usage
        cost = self._instead(own and own.without_cache())
        for model, usage in self.other_models.items() if self.kind == "call" else ():
            plain, paid = self.price_of(usage.without_cache(), model), self.price_of(usage, model)
            if cost is not None and plain is not None and paid is not None:
                cost += plain - paid
        return cost

    @lazy
    def baseline_cost(self) -> Decimal | None:
        """What the call would have cost without keepwarm. In shadow mode this is the bill."""
        return self._instead(self.baseline)

    @lazy
    def projected_cost(self) -> Decimal | None:
        """What the call would have cost with keepwarm fully on, including any pings."""
        cost = self._repriced(self.projected)
        return None if cost is None else cost + (self.projected_ping_cost or 0)

    @lazy
    def modelled_cost(self) -> Decimal | None:
        """Its distance from `cost` shows how far the two figures above can be trusted."""
        return self._repriced(self.modelled)

    @lazy
    def model_error(self) -> Decimal | None:
        """That distance, and what the projection could not tell."""
        if self.modelled_cost is None or self.cost is None:
            return None
        one, other = self._repriced(self.projected), self._repriced(self.projected_otherwise)
        doubt = 0 if one is None or other is None else abs(one - other)
        return abs(self.modelled_cost - self.cost) + doubt

    @lazy
    def output_cost(self) -> Decimal | None:
        """The part of `cost` that paid for output."""
        if self.usage is None:
            return None
        whole = self._token_cost
        inputs = self.price_of(replace(self.usage, output=0))
        return None if whole is None or inputs is None else whole - inputs

    def _instead(self, usage: Usage | None) -> Decimal | None:
        return self._repriced(usage) if self.kind == "call" or self.cost is None else Decimal(0)

    def _repriced(self, usage: Usage | None) -> Decimal | None:
        if self.cost is None or usage is None:
            return None
        if usage == self.usage:
            return self.cost
        # As a difference, so that fees inside a provider's own figure never count as a loss.
        other, actual = self.price_of(usage), self._token_cost
        return None if other is None or actual is None else self.cost + other - actual

    def price_of(self, usage: Usage | None, other_model: str | None = None) -> Decimal | None:
        """Of tokens alone. A dearer tier with no price of its own gets the standard one."""
        if usage is not None and other_model is None and Flag.UNBILLED in self.flags:
            return Decimal(0)
        tier = self.service_tier
        price = self._price_in(tier, usage, other_model)
        if price is None and tier:
            model = identify(other_model or self.served_model or self.model)
            if is_dearer_tier(model, tier):
                return self._price_in(None, usage, other_model)
        return price

    def _is_billed_input(self, usage: Usage) -> bool:
        return self.usage is not None and replace(usage, output=self.usage.output) == self.usage

    def _price_in(
        self, tier: str | None, usage: Usage | None, other_model: str | None
    ) -> Decimal | None:
        if usage is None or self.prices is None:
            return None
        return self.prices.cost(
            usage,
            profile=self.profile,
            model=other_model or self._billed_model,
            served_model=None if other_model else self.served_model,
            service_tier=tier,
            region=self.region,
            at=self.at,
            media={} if other_model else self.media,
            is_marked=Flag.MARKED_READ in self.flags and self._is_billed_input(usage),
        )


class TokenUsage(Struct, frozen=True):
    """The event for each row of the ledger. Its `type` is `"token_usage"`.

    It has the call's `record`, and that record's `usage` and `cost`.
    """

    type: ClassVar[str] = "token_usage"
    record: Record

    @property
    def usage(self) -> Usage | None:
        return self.record.usage

    @property
    def cost(self) -> Decimal | None:
        return self.record.cost


class LedgerReconciled(Struct, frozen=True):
    """The event that follows `TokenUsage` when the provider reported usage.

    Its `type` is `"ledger_reconciled"`. `estimated_input` and `estimated_read` are the tokens that
    keepwarm expected before the call, and `usage` is what the provider reported after it.
    """

    type: ClassVar[str] = "ledger_reconciled"
    record: Record
    usage: Usage
    estimated_input: int
    estimated_read: int

    @property
    def error(self) -> int:
        """The input tokens that were reported, minus those that were estimated."""
        return self.usage.total_input - self.estimated_input


Event = TokenUsage | LedgerReconciled
Subscriber = Callable[[Event], object]
