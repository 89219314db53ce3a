"""Losses that a framework's own defaults cause, and what to change in that framework."""

from typing import NamedTuple

from keepwarm.accounting.miss import Cause, Change

_REWRITES = (None, Change.TRIMMING, Change.OTHER)  # and not a clock, which is the program's own


class Remedy(NamedTuple):
    framework: str  # as a record names it
    cause: Cause
    source: str  # the release and the file that it was checked against
    text: str


REMEDIES = (
    Remedy(
        "Strands",
        Cause.HISTORY_CHANGED,
        "strands-agents 1.70.0, agent/conversation_manager/sliding_window_conversation_manager.py",
        "By default an Agent keeps only its last 40 messages, so each later turn drops the oldest "
        'and loses the cache. Pass context_manager={"strategies": ["overflow_protection"]} to '
        "Agent, which then drops messages only when the model's context is full. That is cheaper "
        "until a conversation is about ten times as long as the window.",
    ),
    Remedy(
        "LlamaIndex",
        Cause.SYSTEM_CHANGED,
        "llama-index-core 0.14.26, chat_engine/utils.py",
        "A chat engine puts the retrieved text ahead of your system_prompt, so rules there are "
        "never cached. If you pass system_prompt, remove it, and pass your rules followed by "
        "{context_str} as context_template (context_prompt in condense_plus_context mode). The two "
        'still share one block, so for Claude also set stabilize = "split", with '
        'prompt_cache = "auto".',
    ),
    Remedy(
        "smolagents",
        Cause.HISTORY_CHANGED,
        "smolagents 1.26.0, vision_web_browser.py",
        "Its save_screenshot step callback clears observations_images from older steps, which "
        "loses the cache from that step on. If you use it or a copy of it, keep the old "
        "screenshots, or clear them all together every ten steps or so.",
    ),
)


def remedy_for(framework: str | None, cause: Cause, kind: Change | None) -> str | None:
    for remedy in REMEDIES:
        if (remedy.framework, remedy.cause) == (framework, cause) and kind in _REWRITES:
            return remedy.text
    return None
