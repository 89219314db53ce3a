"""The settings that follow from a probe."""

from typing import Any

from keepwarm.providers.rules import Control, Routing
from keepwarm.tools.probe.target import Target
from keepwarm.tools.probe.trials import Findings

_KEYED = (Routing.PREFIX_KEY, Routing.SESSION_KEY)


def tables_for(target: Target, found: Findings) -> dict[str, Any]:
    """As in a settings file. Rules are given only where the built-in ones would be wrong."""
    assumed, entry = target.rules, dict[str, Any](target.entry)
    rules: dict[str, Any] = {}
    model: dict[str, Any] = {}
    if found.caches is not None:
        entry["prompt_cache"] = "auto" if found.caches else "off"
    if found.markers == "work":
        if assumed.control is not Control.MARKERS:
            model["control"] = "markers"  # the gateway's other models may not take them
    elif (found.caches and assumed.control is Control.NONE) or (
        found.markers == "rejected" and assumed.control is Control.MARKERS
    ):
        rules["control"] = "automatic"
    if found.keys == "rejected" and assumed.routing in _KEYED:
        rules["routing"] = "none"
    elif found.keys == "work" and assumed.routing not in _KEYED:
        rules["routing"] = "prefix-key"
    if found.caches and found.read_tokens < assumed.minimum:
        model["minimum"] = found.read_tokens
    asks = found.stream_options == "accepted" and found.stream_usage != "none"
    if found.caches and found.stream_options and asks != assumed.asks_stream_usage:
        rules["asks_stream_usage"] = asks

    tables: dict[str, Any] = {}
    for outcome in found.checks.values():
        tables |= outcome.settings
        model |= outcome.rules
    tables["providers"] = {target.name: entry | ({"rules": rules} if rules else {})}
    if model:
        tables["models"] = {target.model: {"rules": model}}
    return tables


def summary(found: Findings) -> str:
    if found.caches:
        how = "with markers" if found.markers == "work" else "with a key"
        read = f"{found.read_tokens:,} of {found.prompt_tokens:,} tokens were read"
        return f"It caches {'unasked' if found.automatic else how}: {read}."
    if found.caches is None:
        return "It reports no cached tokens, so only its invoice can tell whether it caches."
    return (
        f"It cached nothing of a {found.prompt_tokens:,}-token prompt. "
        "If this model needs a longer one, try again with --tokens."
    )
