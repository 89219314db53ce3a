"""Makes a ping of a request: the cheapest one that reads or writes the same cache entries."""

import re

from msgspec import Raw, json

from keepwarm.formats.base import Cheapest, Dialect
from keepwarm.formats.blocks import Kind, Request, Section
from keepwarm.formats.document import Document, Json, closed, opened
from keepwarm.formats.openai import SYSTEM_ROLES
from keepwarm.providers.rules import Control, Rules

STUB = "."

_SERVER_FIELDS = (
    *("mcp_servers", "container", "web_search_options", "search_parameters", "enable_search"),
    *("plugins", "data_sources", "prompt", "promptVariables"),  # a stored prompt has its own tools
)
# Each of these changes what the provider stores, spends a token, or does other work than replying.
_ONE_OFF = (
    "thread",
    "compaction",
    "fallback_credit_token",
    "continuationToken",
    "continuation_token",
)
# Nor has a ping any use for these, which decide what happens once the model has begun.
_AFTERWARDS = ("resumption", "fallbacks", "background", "background_options")
_PASSED_ON = "additionalModelRequestFields"
_SEARCHING_MODEL = re.compile(r"search|sonar|compound|:online")


def cheapest(dialect: Dialect, document: Document, profile: str, rules: Rules) -> Cheapest | None:
    """Unstreamed, unstored and with the least output. None if the output cannot be limited."""
    document = document.without("stream", "stream_options", *_ONE_OFF, *_AFTERWARDS)
    if isinstance(passed := opened(document.node(_PASSED_ON)), dict):
        kept = Document(passed).without(*_ONE_OFF, *_AFTERWARDS)
        document = document.set((_PASSED_ON,), Raw(kept.encode()))
    return dialect.cheapest(document, profile, rules)


def is_one_off(dialect: Dialect, document: Document) -> bool:
    """Whether it is a step that happens once, so that no later request is likely to repeat it."""
    paths = [path for field in _ONE_OFF for path in ((field,), (_PASSED_ON, field))]
    return dialect.redeems(document) is not None or any(document.get(*p) is not None for p in paths)


def runs_server_tools(dialect: Dialect, document: Document) -> bool:
    """Whether the provider might do more for this request than run the model."""
    if any(document.get(field) not in (None, False, []) for field in _SERVER_FIELDS):
        return True
    if _SEARCHING_MODEL.search(document.model() or ""):
        return True
    if b'"compact' in json.encode(document.node("context_management")):
        return True
    return dialect.has_server_tools(document)


def stubbed(
    dialect: Dialect, request: Request, document: Document, index: int, rules: Rules
) -> Document:
    """`document` less the sections after block `index`, where its entry does not rest on them."""
    section, last = request.run_of(index).section, request.runs[-1]
    if section is Section.MESSAGES or last.section is not Section.MESSAGES:
        return document
    # Turning citations on changes the system prompt, and it is done inside a message.
    citable = (Kind.DOCUMENT, Kind.TOOL_RESULT)
    if any(block.kind in citable for block in request.blocks[last.start :]) and re.search(
        rb'"citations"\s*:\s*\{', bytes(closed(document.node(*last.path)))
    ):
        return document
    unread = [run.path[0] for run in request.runs if run.section > section]
    document = document.without(*(key for key in unread if key != last.path[0]))
    if rules.control is not Control.REQUEST_MARKER:
        document = document.without("cache_control")  # it would mark the stub
    stub = dialect.message("user", STUB)
    if last.stretch and not last.bare:
        return document.splice(last.path, last.stretch.start, last.stretch.stop, [stub])
    return document.set(last.path, [stub])


def with_turn(dialect: Dialect, request: Json) -> Json:
    """A decoded request, with a stub for the user's turn that providers insist on."""
    key = dialect.turns_field
    turns = request.get(key) or []
    if isinstance(turns, list | tuple) and all(
        isinstance(turn, dict) and turn.get("role") in SYSTEM_ROLES for turn in turns
    ):
        return request | {key: [*turns, dialect.message("user", STUB)]}
    return request
