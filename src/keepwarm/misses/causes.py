"""The one table of a miss's causes, for live calls, `keepwarm check` and imported logs.

Each of those collects the signs that it can see. The rows are in order of precedence, so the first
row whose sign was seen names the cause.
"""

from collections.abc import Iterable
from enum import IntEnum

from keepwarm.accounting.miss import Cause

_AT_A_BREAK = "at the start of a session, or after a break, when the cache is cold anyway."


class Sign(IntEnum):
    """A row is a cause, then the place to show and the fix, where it has its own."""

    cause: Cause
    place: str | None
    fix: str | None

    def __new__(cls, cause: Cause, place: str | None = None, fix: str | None = None) -> "Sign":
        rank = len(cls.__members__) + 1
        sign = int.__new__(cls, rank)
        sign._value_, sign.cause, sign.place, sign.fix = rank, cause, place, fix
        return sign

    # A change costs nothing that could have been saved, if it was meant or the cache was cold.
    COMPACTION = Cause.COMPACTION
    COLD = Cause.EXPIRED

    # Changes that lose the cache however long it lasts. Comparing two requests shows these.
    ROUTE = Cause.ROUTE_CHANGED
    MODEL = Cause.MODEL_CHANGED, "model"
    SETTING_DIFFERS = Cause.SETTINGS_CHANGED
    TOOLS_DIFFER = Cause.TOOLS_CHANGED
    TOOLS_REORDERED = Cause.TOOLS_REORDERED
    SYSTEM_DIFFERS = Cause.SYSTEM_CHANGED
    HISTORY_DIFFERS = Cause.HISTORY_CHANGED
    STABILIZED = (
        Cause.SYSTEM_CHANGED,
        None,
        "stabilize has just moved or cut this text, to cache what does not change. That costs one "
        "miss, and needs no change from you.",
    )
    # An agent's log shows these.
    LOGIN = Cause.SETTINGS_CHANGED, "login", f"Each account has its own cache. Log in {_AT_A_BREAK}"
    TIER = Cause.SETTINGS_CHANGED, "speed", f"Turn fast mode on or off {_AT_A_BREAK}"
    EFFORT = Cause.SETTINGS_CHANGED, "effort", f"Change the effort {_AT_A_BREAK}"
    THINKING = Cause.SETTINGS_CHANGED, "thinking mode", f"Change the thinking mode {_AT_A_BREAK}"
    VERSION = (
        Cause.SYSTEM_CHANGED,
        "an upgraded agent",
        f"A new version of the agent brings another prompt. Upgrade {_AT_A_BREAK}",
    )

    # The cache's own rules.
    CONCURRENT = Cause.CONCURRENT
    TOO_SHORT = Cause.BELOW_MINIMUM
    MARKERS_IGNORED = (
        Cause.NOT_MARKED,
        None,
        "Cache markers have been sent, and the bills do not show them working. A gateway may strip "
        "them, or the host may ignore them. `keepwarm probe` tests the endpoint.",
    )
    LAPSED = Cause.EXPIRED
    OUT_OF_REACH = Cause.BEYOND_LOOKBACK
    UNMARKED = Cause.NOT_MARKED

    # Events that lose the messages from some point on.
    EDITED_BY_SERVER = (
        Cause.HISTORY_CHANGED,
        None,
        "The provider says that it left out part of the history, which loses all that follows. "
        "If you ask it to clear old content, have it clear more at once and less often.",
    )
    REWIND = (
        Cause.HISTORY_CHANGED,
        "a rewind",
        "The session went back to a point that was no longer cached. Rewind soon, or not far.",
    )
    CLEARED = (
        Cause.HISTORY_CHANGED,
        "cleared tool results",
        "The agent cleared old tool results to make room. Compact sooner, or start a new session.",
    )
    REASONING = (
        Cause.HISTORY_CHANGED,
        "dropped reasoning",
        "This model drops a turn's reasoning when you next speak, so the rest of that turn is paid "
        "for again. Only a model that keeps its reasoning avoids that.",
    )

    # These often leave the cache whole, so they count only where nothing else explains a loss.
    RESUME = (
        Cause.SYSTEM_CHANGED,
        "a resumed session",
        "The agent builds its prompt anew when a session is resumed or forked. Leave a long "
        "session open, or compact it first.",
    )
    TOOLS = Cause.TOOLS_CHANGED, "tools"
    IMAGE = (
        Cause.SETTINGS_CHANGED,
        "first image",
        "A session's first image loses its cached messages. Add it early, or use a sub-agent.",
    )
    KEY_MOVED = (
        Cause.SETTINGS_CHANGED,
        None,
        "keepwarm moved this conversation to another cache key, since its own had more calls than "
        "one machine takes. That costs one miss, and needs no change from you.",
    )
    KEY_DIFFERS = Cause.SETTINGS_CHANGED
    SERVED_BY_ANOTHER = Cause.MODEL_CHANGED, "model"
    OPTION_DIFFERS = (
        Cause.SETTINGS_CHANGED,
        None,
        "The prompt was unchanged, but this differed from the request before. A host may keep a "
        "cache for each of its values, so keep it the same on every turn.",
    )

    # Only the counts are left to go by.
    EDITED = (
        Cause.HISTORY_CHANGED,
        "earlier messages",
        "The agent changed or removed earlier messages, and its log does not say why. If this "
        "recurs, upgrade it, and check its hooks and any relay.",
    )
    COMPACTED_BY_SERVER = Cause.COMPACTION
    HARMLESS_OPTION_DIFFERS = (
        Cause.UNEXPLAINED,
        None,
        "The prompt was unchanged. This differed from the request before, though that should not "
        "lose the cache. If the miss recurs, `keepwarm probe` tests the endpoint.",
    )
    TOO_LITTLE_KNOWN = Cause.UNEXPLAINED
    UNCHANGED = Cause.PROVIDER


def first_row(signs: Iterable[Sign]) -> Sign:
    return min(signs, default=Sign.TOO_LITTLE_KNOWN)


def shown(signs: dict[Sign, object]) -> set[Sign]:
    """Those whose condition holds."""
    return {sign for sign, holds in signs.items() if holds}
