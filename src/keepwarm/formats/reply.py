"""What a reply says about itself, gathered event by event."""

from decimal import Decimal
from typing import Any

from msgspec import Struct

from keepwarm.formats.usage import Usage

_STANDARD_TIERS = ("", "auto", "default", "standard", "on_demand", "unspecified")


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
    # The prompt's size, if its input count holds the cached tokens and the reply cannot tell.
    total_if_gross: int | None = None
    waived: bool = False  # a refusal whose tokens are reported, but not billed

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
        value = value.get(key) if isinstance(value, dict) else None
    return value


def count(usage: Any, *spellings: str) -> int | None:
    """A count under its dotted spellings. They are one fact, so they are never added."""
    most = None
    for spelling in spellings:
        value = dig(usage, *spelling.split("."))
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
