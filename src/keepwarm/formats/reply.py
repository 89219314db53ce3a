"""What a reply reports, gathered event by event, and its usage in terms common to all providers."""

from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from enum import StrEnum
from typing import Any

from msgspec import Struct

MEDIA_KINDS = ("audio", "image", "video")


_STANDARD_TIERS = ("", "auto", "default", "standard", "on_demand", "unspecified")

_MOST_DOLLARS = 10**6
_COST_FIELDS = (
    ("cost",),  # OpenRouter, Vercel, LiteLLM's streams
    ("cost", "total_cost"),  # Perplexity
    ("cost_usd_total",),  # LLM Gateway
)

# The headers by which gateways say that a reply came from their own cache of responses.
_REPLAY_HEADERS = frozenset(
    (
        "cf-aig-cache-status",  # Cloudflare's header glossary
        "x-portkey-cache-status",  # Portkey's response schema
        "x-bifrost-cache-hit",  # Bifrost 2.4
        "x-llmgateway-cache",  # LLM Gateway's source
        "x-openrouter-cache-status",  # as OpenRouter's clients read it
    )
)
_HITS = ("hit", "semantic hit", "true")


class Fee(StrEnum):
    """What a provider charges for apart from a model's tokens."""

    WEB_SEARCH = "web_search"
    WEB_SEARCH_PREVIEW = "web_search_preview"  # OpenAI's older tool
    FILE_SEARCH = "file_search"
    MAPS = "maps"
    CONTAINER = "container"  # that code ran in; billed by time or by session
    IMAGE_GENERATION = "image_generation"
    CACHE_STORAGE = "cache_storage"  # of an explicit cache that the call read
    OTHER = "other"


class Usage(Struct, frozen=True, kw_only=True):
    """The tokens that a call was billed for. No token is counted twice.

    `uncached` is the input at the plain price, and `cache_read` the input read from the cache.
    `cache_write_by_ttl` maps each lifetime, such as `"5m"`, to the input written for that long.
    `output` includes reasoning.
    """

    uncached: int = 0
    cache_read: int = 0
    # Keyed by lifetime ("5m", "1h", ...), with no zero entries.
    cache_write_by_ttl: dict[str, int] = {}
    output: int = 0

    @property
    def cache_write(self) -> int:
        """The input that was written to the cache, for any lifetime."""
        return sum(self.cache_write_by_ttl.values())

    @property
    def total_input(self) -> int:
        """All of the input: uncached, read and written."""
        return self.uncached + self.cache_read + self.cache_write

    @property
    def hit_rate(self) -> float:
        """The share of the input that was read from the cache."""
        total = self.total_input
        return self.cache_read / total if total else 0.0

    def without_cache(self) -> "Usage":
        """The same call, had nothing been read or written."""
        return Usage(uncached=self.total_input, output=self.output)


class Reply(Struct):
    usage: dict[str, Any] = {}  # as the provider spells it
    id: str | None = None
    model: str | None = None
    served_by: str | None = None
    service_tier: str | None = None
    complete: bool = False  # the event that carries the final usage has come
    ended: bool = False  # nothing that matters follows, so the caller may act on the reply
    stopped: bool = False  # the model has finished, though usage may yet follow
    refused: bool | None = None  # an error came before any work; None until either has come
    background: bool | None = None  # whether it was run in the background, if it says
    running: bool = False  # the provider is still at work on it, so its usage is not final
    several: bool = False  # it has more than one candidate, and each stops by itself
    server_tools: bool = False
    tokens: tuple[str, ...] = ()  # that a retry may redeem
    signature: str | None = None  # of its first thinking
    miss_reason: tuple[str, str, int] | None = None  # the provider's: cause, path and tokens
    left_out: dict[str, int] = {}  # how much of the prompt, by the field that says so
    fees: dict[str, int] = {}  # uses that the reply shows outside its usage, by `Fee`
    cost: Decimal | None = None  # that a gateway states outside the usage, in US dollars
    has_output: bool = False  # from the model that had the last word
    refusal: str | None = None  # its category, or "" if the refusal names none
    # The models that declined and were replaced by the server, each with its category.
    declined: dict[str, str] = {}

    def merge(self, usage: Any) -> None:
        """Streams repeat and revise their counts: the last value of a field wins."""
        if isinstance(usage, dict):
            _merge(self.usage, usage)

    def charge(self, fee: str, uses: int = 1) -> None:
        """Streams repeat themselves, so this is the number of uses so far, and not of new ones."""
        if uses > self.fees.get(fee, 0):
            self.fees[fee] = uses

    def sign(self, signature: Any) -> None:
        if signature and isinstance(signature, str) and self.signature is None:
            self.signature = signature

    def describe(self, *, id: Any = None, model: Any = None, tier: Any = None) -> None:
        if id and isinstance(id, str):
            self.id = id
        if model and isinstance(model, str):
            self.model = model
        if isinstance(tier, str):
            self.service_tier = tier_named(tier)


class Counts(Struct, kw_only=True):
    """A provider's numbers under common names, before they are made disjoint."""

    total_input: int  # cached tokens included
    output: int = 0
    read: int | None = None  # None: not reported
    write: int = 0
    write_by_ttl: dict[str, int] = {}  # may cover only some of `write`
    server_tools: bool = False  # the numbers sum several inner turns
    cost: Decimal | None = None  # the provider's own figure, in US dollars
    media: dict[str, int] = {}  # see `Record.media`
    other_models: dict[str, "Counts"] = {}  # inner turns that another model ran
    fees: dict[str, int] = {}  # see `Record.fees`
    region: str | None = None  # see `Record.region`
    service_tier: str | None = None
    fell_back: bool = False  # the server had another model answer than the one asked for
    doubt: int = 0  # to add to `total_input`, should the host count cached tokens the other way
    marked_read: bool = False  # what was read is an entry that a marker had paid for
    waived: bool = False  # a refusal whose tokens are reported, but not billed

    def settled(self, *, is_gross: bool, total: int | None = None) -> "Counts":
        """Make `total_input` of the reply's input count, which may lack the cached tokens.

        `is_gross` says that the format's count holds them. The reply's `total` of input and output
        can prove that this host counts the other way. It cannot prove the usual way, since a host
        may have added it up by the format's rule.
        """
        cached = (self.read or 0) + self.write
        gross, net = self.total_input, self.total_input + cached
        usual, other = (gross, net) if is_gross else (net, gross)
        if other < cached:
            other = usual
        elif total == other + self.output:
            usual = other
        self.total_input, self.doubt = usual, other - usual
        return self

    @property
    def impossible(self) -> bool:
        return (self.read or 0) + self.write > self.total_input

    def usage(self, assumed_ttl: str) -> Usage:
        """The total stands as reported; reads, and then writes, are clamped to it."""
        read = min(self.read or 0, self.total_input)
        left = write = min(self.write, self.total_input - read)
        by_ttl: dict[str, int] = {}
        for ttl, tokens in (*self.write_by_ttl.items(), (assumed_ttl, write)):
            if taken := min(tokens, left):
                by_ttl[ttl] = by_ttl.get(ttl, 0) + taken
                left -= taken
        return Usage(
            uncached=self.total_input - read - write,
            cache_read=read,
            cache_write_by_ttl=by_ttl,
            output=self.output,
        )


def is_error(event: dict[str, Any]) -> bool:
    """In any format. Bedrock's exceptions have nothing but a message."""
    if event.get("type") == "error" or event.get("error") or dig(event, "response", "error"):
        return True
    return isinstance(event.get("message") or event.get("Message"), str)


def tier_named(name: str) -> str | None:
    name = name.lower().removeprefix("traffic_type_").removeprefix("service_tier_")
    return None if name in _STANDARD_TIERS else name


def dig(value: Any, *path: str) -> Any:
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def count(usage: Any, *spellings: str) -> int | None:
    """A count under its dotted spellings. They are one fact, so they are never added."""
    most = None
    for spelling in spellings if isinstance(usage, dict) else ():
        value = dig(usage, *spelling.split(".")) if "." in spelling else usage.get(spelling)
        if type(value) in (int, float) and (most or 0) <= value < 2**53:
            most = int(value)
    return most


def by_lifetime(split: Any, prefix: str, suffix: str) -> dict[str, int]:
    """`{"ttl_30m_tokens": 5}` as `{"30m": 5}`."""
    if not isinstance(split, dict):
        return {}
    return {
        key.removeprefix(prefix).removesuffix(suffix): tokens
        for key in split
        if key.startswith(prefix) and (tokens := count(split, key))
    }


def _merge(into: dict[str, Any], new: dict[str, Any]) -> None:
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        elif value is not None:
            into[key] = value


def is_replayed(headers: Mapping[str, str]) -> bool:
    """Whether a gateway sent an earlier reply again, usage and all, and called no provider."""
    if headers.get("x-litellm-cache-key"):  # LiteLLM 1.108 names the entry only when it was hit
        return True
    return any(headers[name].lower() in _HITS for name in _REPLAY_HEADERS.intersection(headers))


def stated_cost(reply: Reply, headers: Mapping[str, str]) -> Decimal | None:
    """The charge that a gateway or a provider states, which any wire format may carry."""
    cost = _cost_in_usage(reply.usage)
    if cost is None:
        cost = reply.cost
    if cost is None and reply.service_tier != "batch":  # its results share the headers
        cost = _cost_in_headers(headers)
    return cost


def _cost_in_usage(usage: dict[str, Any]) -> Decimal | None:
    # Azure passes xAI's field on, always as zero.
    if ticks := count(usage, "cost_in_usd_ticks"):
        return Decimal(f"{ticks}e-10")
    currency = usage.get("currency") or dig(usage, "cost", "currency") or "USD"
    if str(currency).upper() != "USD":
        return None
    stated = (_dollars(dig(usage, *path)) for path in _COST_FIELDS)
    cost = next((each for each in stated if each is not None), None)
    if cost is None or not usage.get("is_byok"):
        return cost
    # With the caller's own key, that was only the gateway's fee.
    upstream = _dollars(dig(usage, "cost_details", "upstream_inference_cost"))
    return None if upstream is None else cost + upstream


def cost_in_event(event: dict[str, Any]) -> Decimal | None:
    """Venice's and Vercel's. Each says zero where it is paid some other way."""
    stated = dig(event, "cost", "usd") or dig(event, "provider_metadata", "gateway", "cost")
    return _dollars(stated) or None


def _cost_in_headers(headers: Mapping[str, str]) -> Decimal | None:
    """LiteLLM's. It says zero for a model that it cannot price, and ahead of a stream."""
    return _dollars(headers.get("x-litellm-response-cost")) or None


def _dollars(value: object) -> Decimal | None:
    if type(value) not in (int, float, str):
        return None
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        return None
    # A string could name an exponent that takes minutes to write out.
    sound = amount.is_finite() and 0 <= amount < _MOST_DOLLARS and abs(amount.adjusted()) < 30
    return amount if sound else None
