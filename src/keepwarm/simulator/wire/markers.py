"""Which cache markers a provider takes, whichever wire format carries them."""

import re
from itertools import pairwise

from keepwarm.providers.rules import Control, Lifetime
from keepwarm.simulator.prompt import Block, Json, Prompt, Refusal
from keepwarm.simulator.wire.answer import Request

TAKES_BLOCK_MARKERS = (Control.MARKERS, Control.OPTIONAL_MARKERS)
OPENAI_HOSTS = ("openai", "azure")
LONGEST_KEY = 64
# Stated here apart from the profiles, so that a mistake in those is refused.
NO_BREAKPOINTS = re.compile(r"audio|realtime|transcribe|tts|image|-search|gpt-oss|^codex-")
AZURE_RETAINS = re.compile(
    r"gpt-(4\.1|5(\.[1-5])?(-codex(-max|-mini)?)?|5\.1-chat(-latest)?|5\.5-pro)(-[\d-]{10})?"
)
RETAINED = Lifetime("24h", 1800, 1.0)  # the usual time, of at most 24 hours


def cache_control(prompt: Prompt, block: Block, marker: Json | None, path: str) -> None:
    if marker is not None and prompt.rules.control in TAKES_BLOCK_MARKERS:
        _check_type(marker, f"{path}.cache_control")
        place(prompt, block, marker.get("ttl"), f"{path}.cache_control")


def place(prompt: Prompt, block: Block, ttl: object, path: str) -> None:
    if block.kind == "thinking":
        raise Refusal(f"{path}: a thinking block cannot be marked for caching")
    if _is_blank(block):
        raise Refusal(f"{path}: cannot be set for empty text blocks")
    prompt.mark(block, prompt.lifetime_named(ttl, path))


def top_level(prompt: Prompt, marker: Json | None) -> None:
    """A marker on the request goes to the last block that can take one."""
    if marker is None or prompt.rules.control not in (*TAKES_BLOCK_MARKERS, Control.REQUEST_MARKER):
        return
    _check_type(marker, "cache_control")
    lifetime = prompt.lifetime_named(marker.get("ttl"), "cache_control")
    for block in reversed(prompt.blocks):
        if block.kind in ("setting", "thinking") or _is_blank(block):
            continue
        if block.marker is None:
            prompt.mark(block, lifetime)
        elif block.marker != lifetime:
            raise Refusal("cache_control: its ttl differs from that of the last block's marker")
        return


def check_all(prompt: Prompt) -> None:
    limit, found = prompt.rules.max_markers, len(prompt.markers)
    if found > limit:
        raise Refusal(
            f"A maximum of {limit} blocks with cache_control may be provided. Found {found}."
        )
    for first, second in pairwise(prompt.markers):
        if second.seconds > first.seconds:
            raise Refusal(
                f"a ttl={second.name!r} cache_control block must not come after a "
                f"ttl={first.name!r} one. Blocks are read in the order tools, system, messages."
            )


def openai_options(request: Request, prompt: Prompt) -> None:
    """Read the top-level cache fields that Chat and Responses share."""
    body, rules = request.body, prompt.rules
    if body.get("stream_options") is not None and not request.streams:
        raise Refusal("The 'stream_options' parameter is only allowed when 'stream' is enabled.")
    key = body.get("prompt_cache_key")
    if key is not None and len(key) > LONGEST_KEY:
        raise Refusal(
            f"Invalid 'prompt_cache_key': string too long. Expected a string with maximum length "
            f"{LONGEST_KEY}, but got a string with length {len(key)} instead."
        )
    tier = body.get("service_tier")
    # Elsewhere the key only picks a route to a provider, whose cache does not see it.
    sees_key = request.profile in (*OPENAI_HOSTS, "bedrock")
    prompt.setting(key if sees_key else None, None if tier in ("auto", "default") else tier)
    is_older = rules.control is not Control.BREAKPOINTS
    if request.profile == "azure" and is_older and body.get("prompt_cache_retention") == "24h":
        if not AZURE_RETAINS.fullmatch(request.model):
            raise Refusal("prompt_cache_retention is not supported on this model")
        prompt.lifetime = RETAINED
    elif is_older:
        prompt.lifetime = rules.lifetime(body.get("prompt_cache_retention"))

    options = body.get("prompt_cache_options")
    if options is None or not _has_breakpoints(request, prompt, "prompt_cache_options"):
        if options and len(rules.lifetimes) > 1 and request.profile == "kimi":
            prompt.lifetime = prompt.lifetime_named(options.get("ttl"), "prompt_cache_options")
        return
    if options.get("mode") not in (None, "implicit", "explicit"):
        raise Refusal("Invalid 'prompt_cache_options.mode': expected 'implicit' or 'explicit'.")
    prompt.explicit = options.get("mode") == "explicit"
    prompt.lifetime = prompt.lifetime_named(options.get("ttl"), "prompt_cache_options")
    prompt.warms_only = bool(options.get("prewarm"))
    if "prewarm" in options and request.route.dialect != "openai-responses":
        raise Refusal("Unknown parameter: 'prompt_cache_options.prewarm'.")


def openai_schema(prompt: Prompt, output_format: Json | None) -> None:
    """It follows the tools, and comes before the system or developer text."""
    prompt.setting(None if output_format == {"type": "text"} else output_format)


def breakpoint_on(
    request: Request, prompt: Prompt, block: Block | None, holder: Json, path: str
) -> None:
    """Take the breakpoint of `holder`, if it has one. `block` is None where none is allowed."""
    marker = holder.get("prompt_cache_breakpoint")
    if marker is None:
        return
    path = f"{path}.prompt_cache_breakpoint"
    if not _has_breakpoints(request, prompt, path):
        return
    if block is None:
        raise Refusal(f"Unknown parameter: '{path}'.")
    if marker.get("mode") != "explicit":
        raise Refusal(f"Invalid '{path}.mode': expected 'explicit'.")
    prompt.mark(block, prompt.lifetime_named(marker.get("ttl") or prompt.lifetime.name, path))


def end_turns(turns: list[tuple[str, Block | None]]) -> None:
    """Flag where OpenAI may break unasked, given each message's role and last block."""
    opening = True
    for (role, block), (following, _) in pairwise([*turns, ("", None)]):
        opening = opening and role in ("system", "developer")
        ends_opening = opening and following not in ("system", "developer")
        if block and (role == "user" or ends_opening or (role == "tool" and following != "tool")):
            block.ends_turn = True


def _has_breakpoints(request: Request, prompt: Prompt, path: str) -> bool:
    on_bedrock = request.profile == "bedrock"
    wrong_api = on_bedrock and request.route.dialect != "openai-responses"
    refuses = wrong_api or NO_BREAKPOINTS.search(request.model)
    if prompt.rules.control is Control.BREAKPOINTS and not refuses:
        return True
    if request.profile in OPENAI_HOSTS or on_bedrock:
        raise Refusal(f"Unsupported parameter: '{path}' is not supported with this model.")
    return False


def _check_type(marker: Json, path: str) -> None:
    if marker.get("type") != "ephemeral":
        raise Refusal(f"{path}.type: Input should be 'ephemeral'")


def _is_blank(block: Block) -> bool:
    return block.kind == "text" and not block.content
