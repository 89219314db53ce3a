"""What to do about each cause, as far as one miss can tell.

One miss cannot tell whether a dearer write or a ping pays, so none is urged here. The
recommendation prices those on the whole traffic.
"""

from keepwarm.accounting.miss import Cause, Change, Miss
from keepwarm.providers.rules import Control, Lifetime, Rules
from keepwarm.settings import Settings

_STABILIZE = ", or set stabilize = true"
MOVED = (
    "This message is taken out and sent again further on, so it and all after it are paid for on "
    "every turn. Leave it where it was first sent and append only what changed; or, if it seldom "
    "changes, put it before the history."
)
REBUILT = (
    "This one message is rebuilt between turns, which loses all that follows it. Keep it as first "
    "sent and put updates in the newest message, or refresh it only after a pause."
)
UNMARKABLE = (
    "This text is in a field that takes no marker, such as `instructions`, so no setting or hint "
    "gets it cached. Send it as the first message."
)
LEARNED = (
    "This prefix came back with no marker on it. keepwarm marks it once that is seen to pay, if "
    "it has a free slot."
)
TOO_LONG = "The pause was too long for any cache. Send such calls closer together, if you can."
_PRICED = "`keepwarm report` recommends the settings that pay."
_BY_KIND = {
    Cause.SYSTEM_CHANGED: {
        Change.CLOCK: f"Move the clock to the newest message{_STABILIZE}.",
        Change.UUID: f"Move the id to the newest message{_STABILIZE}.",
        Change.COUNTER: f"Move the number to the newest message{_STABILIZE}.",
        Change.REORDERING: "Build the system prompt in one order, such as sorted.",
    },
    Cause.TOOLS_CHANGED: {
        Change.REORDERING: "Write each tool's schema with its keys in one order.",
        Change.CLOCK: "Move the clock from the tool to the newest message.",
        Change.UUID: "Move the id from the tool to the newest message.",
    },
    Cause.HISTORY_CHANGED: {
        Change.CLOCK: "Stamp each message once, and keep that stamp in the history.",
        Change.UUID: "Make each id once, and keep it in the history.",
        Change.REORDERING: "Keep messages, and the keys in them, in the order that they were sent.",
        Change.TRIMMING: (
            "Leave old messages as they were sent. If you must trim, do it rarely and in large "
            "steps."
        ),
    },
}
_BY_CAUSE = {
    Cause.MODEL_CHANGED: (
        "Each model has its own cache. Keep a conversation on one, and give side tasks their own "
        "short prompts."
    ),
    Cause.TOOLS_CHANGED: (
        "Send the same tools on every turn. Add new ones as deferred tools, or when the cache is "
        "cold."
    ),
    Cause.TOOLS_REORDERED: f"Sort the tools by name{_STABILIZE}.",
    Cause.SYSTEM_CHANGED: (
        "Put the fixed text first, in a block of its own, and what varies after it or in the "
        "newest message."
    ),
    Cause.HISTORY_CHANGED: (
        "Only append. Send what has changed in a new message, and leave the earlier one as it was."
    ),
    Cause.SETTINGS_CHANGED: (
        "This setting is part of the cache's identity. Keep it the same on every turn."
    ),
    Cause.BEYOND_LOOKBACK: (
        "No marker was near enough to the last entry. Put one where the last request ended, or "
        "leave keepwarm a free slot."
    ),
    Cause.CONCURRENT: (
        "A parallel call was still writing this prefix. Set hold_parallel = true, or warm it first."
    ),
    Cause.ROUTE_CHANGED: (
        "Each key and endpoint can have its own cache. Keep a conversation on one of them, and "
        "spread the load by conversation. If these keys do share a cache, give them one `scope`."
    ),
    Cause.PROVIDER: (
        "The request was unchanged and in time. If this recurs behind a gateway, pin it to one "
        "upstream; `keepwarm probe` tests it."
    ),
    Cause.UNEXPLAINED: (
        "Too little is known of the earlier request, or of this model's cache, to name a cause. If "
        "this recurs, `keepwarm probe` tests the endpoint."
    ),
    Cause.COMPACTION: "A summary replaced the history. That is a choice, and needs no fix.",
}
_AGENTS_OWN = "The agent did this by itself, and none of its settings is known to prevent it."
_TOOLS_FIRST = "Connect MCP servers and plugins before a session begins, and leave them on."
_FOR_AGENTS = {
    Cause.MODEL_CHANGED: "Each model has its own cache. Switch models at the start of a session.",
    Cause.TOOLS_CHANGED: _TOOLS_FIRST,
    Cause.TOOLS_REORDERED: _TOOLS_FIRST,
    Cause.SYSTEM_CHANGED: (
        "Upgrade the agent, and change its instructions or output style, between sessions."
    ),
    Cause.SETTINGS_CHANGED: "Choose the effort, thinking and speed at the start of a session.",
    Cause.PROVIDER: "The provider lost an entry that was still due. Nothing on your side helps.",
    Cause.UNEXPLAINED: (
        "The log does not say why. With the agent under `keepwarm run`, its requests are compared "
        "and the cause is named."
    ),
    Cause.COMPACTION: _BY_CAUSE[Cause.COMPACTION],
}


def fix_for(miss: Miss, rules: Rules, settings: Settings, *, editing: bool, markable: bool) -> str:
    """`editing`: keepwarm may add to this request. `markable`: what it repeats takes a marker."""
    if not markable and miss.cause in (Cause.EXPIRED, Cause.NOT_MARKED):
        return UNMARKABLE
    if miss.cause is Cause.EXPIRED:
        return _for_expiry(miss.gap or 0.0, rules, settings.keep_alive)
    if miss.cause is Cause.BELOW_MINIMUM:
        return (
            f"This model caches nothing under {rules.minimum:,} tokens. "
            "Put all the fixed text first, or use a model with a lower minimum."
        )
    if miss.cause is Cause.NOT_MARKED:
        if not editing:
            return (
                'Nothing marked this prefix. Set prompt_cache = "auto" with the whole rollout, '
                "or mark it yourself."
            )
        return LEARNED
    fix = fix_for_change(miss.cause, miss.kind)
    return without_stabilize(fix) if settings.stabilize is True else fix


def fix_for_change(cause: Cause, kind: Change | None) -> str:
    return _BY_KIND.get(cause, {}).get(kind or Change.OTHER) or _BY_CAUSE[cause]


def without_stabilize(fix: str) -> str:
    """For where `stabilize` is on already, or is known not to help."""
    return fix.replace(_STABILIZE, "")


def fix_for_agent(miss: Miss, rules: Rules, lasted: int) -> str:
    """For a coding agent's logged call, which no setting of keepwarm's reaches."""
    if miss.cause is not Cause.EXPIRED:
        return _FOR_AGENTS.get(miss.cause, _AGENTS_OWN)
    fix = f"Answer within {lasted // 60} minutes, or compact the session before a longer break."
    longer = outlasting(miss.gap, rules)
    if longer is None:
        return fix
    if rules.control is Control.MARKERS:  # Claude Code has a variable for it
        return f"{fix} {_would_have_lasted(longer)}"
    return f"{fix} The {longer.name} lifetime would have lasted; `keepwarm replay` says if it pays."


def outlasting(gap: float | None, rules: Rules) -> Lifetime | None:
    """The shortest lifetime that can be asked for and is longer than this pause."""
    return next((each for each in rules.lifetimes[1:] if each.seconds > (gap or 0)), None)


def _would_have_lasted(longer: Lifetime) -> str:
    return f"The {longer.name} lifetime would have lasted, at a premium on every write. {_PRICED}"


def _for_expiry(gap: float, rules: Rules, pinging: bool) -> str:
    if longer := outlasting(gap, rules):
        return _would_have_lasted(longer)
    if not pinging and gap < 4 * rules.lifetimes[-1].seconds:
        return f"The pause outlasted every lifetime. keep_alive = true can bridge it. {_PRICED}"
    return TOO_LONG
