"""What a diagnosis starts from, apart from the bill."""

from msgspec import Struct

from keepwarm.cache.bill import Bill, Entry
from keepwarm.cache.layout import Layout
from keepwarm.formats.base import Dialect
from keepwarm.misses.fingerprints import Fingerprint
from keepwarm.misses.recent import SentRequest


class Earlier(Struct, frozen=True):
    """Requests that any worker has served, now or before a restart."""

    last: Fingerprint | None = None  # of this conversation
    rewritten: bool = False  # this one follows that without extending it
    sibling: Fingerprint | None = None  # on a first turn, the application's last
    in_session: Fingerprint | None = None  # and its last in the session that the caller named


class Case(Struct, kw_only=True):
    """What was known of a call when it was sent."""

    at: float
    layout: Layout
    dialect: Dialect
    model: str
    before: SentRequest | None  # the conversation's last request
    rewritten: bool  # this one follows it without extending it
    sibling: SentRequest | None  # on a first turn, the application's last request
    earlier: Earlier
    as_written: Layout | None  # by the caller, where `stabilize` has changed it
    moved: list[str]  # the lines that it took out of the system text
    served_model: str | None
    stateful: bool
    in_thread: bool
    marked: bool  # in a thread: a marker follows the turns that the provider holds
    shared: int  # the block that ends the longest prefix sent before, or -1
    shared_at: float | None  # when that was
    written: dict[int, Entry]  # entries along it, live or not, by block
    raced: int  # the deepest entry that another call finished while this one waited, or -1
    expected: Bill | None
    key: str | None  # that routed it
    key_is_ours: bool
    knows_model: bool  # so the rules of its cache are no guess
    providers_reason: tuple[str, str, int] | None  # cause, path and tokens, if it gave one
