"""A cache miss: why, where, and what it cost. It holds no prompt text."""

from collections.abc import Callable
from decimal import Decimal
from enum import StrEnum

from msgspec import Struct

from keepwarm.lazy import lazy


class Cause(StrEnum):
    EXPIRED = "expired"
    BELOW_MINIMUM = "below_minimum"
    MODEL_CHANGED = "model_changed"
    TOOLS_CHANGED = "tools_changed"
    TOOLS_REORDERED = "tools_reordered"
    SYSTEM_CHANGED = "system_changed"
    HISTORY_CHANGED = "history_changed"
    SETTINGS_CHANGED = "settings_changed"
    BEYOND_LOOKBACK = "beyond_lookback"
    NOT_MARKED = "not_marked"
    CONCURRENT = "concurrent"
    ROUTE_CHANGED = "route_changed"  # the conversation moved to another key or endpoint
    PROVIDER = "provider"  # every field and header that keepwarm saw was unchanged
    UNEXPLAINED = "unexplained"  # too little is known to name a cause
    COMPACTION = "compaction"  # the history was replaced by a summary: a choice, and no fault


class Change(StrEnum):
    """The kind of text that changed."""

    CLOCK = "clock"
    UUID = "uuid"
    COUNTER = "counter"
    REORDERING = "reordering"
    TRIMMING = "trimming"
    OTHER = "other"


class Span(Struct, frozen=True):
    """One stretch of a request that changed."""

    path: str
    offset: int | None = None  # in characters, as is `length`
    length: int | None = None
    kind: Change | None = None


class Miss(Struct, kw_only=True, dict=True):
    cause: Cause
    path: str | None = None  # in this request: what changed, or where the unread prefix ends
    offset: int | None = None  # in characters, of the first change in the text at `path`
    kind: Change | None = None
    lost_tokens: int  # sent before, and not read from the cache
    fix: str = ""
    against: str | None = None  # the id of the record that this request was compared with
    gap: float | None = None  # seconds since that prefix was last used
    spans: tuple[Span, ...] = ()  # all that changed, in the order that the model reads
    price: Callable[[], Decimal | None] | None = None

    @property
    def is_fault(self) -> bool:
        """A compaction has a price, but is not counted among misses."""
        return self.cause is not Cause.COMPACTION

    @lazy
    def lost_usd(self) -> Decimal | None:
        """What was paid for the lost tokens, less the price of reading them."""
        return None if self.price is None else self.price()

    def __repr__(self) -> str:
        return f"Miss({self.cause.value!r}, path={self.path!r}, lost_tokens={self.lost_tokens})"
