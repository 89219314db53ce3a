"""Finds events in a Claude Code log that can explain a miss, such as a compaction or a login."""

import re
from collections.abc import Iterator

from keepwarm.formats.document import objects
from keepwarm.formats.reply import dig
from keepwarm.misses.causes import Sign
from keepwarm.tools.request_files import Json

# By a line's subtype, its attachment's type, its hook, its command or a kind of block in it.
_SIGNS = {
    "compact_boundary": Sign.COMPACTION,
    "microcompact_boundary": Sign.CLEARED,
    "SessionStart:resume": Sign.RESUME,
    "/resume": Sign.RESUME,
    "/exit": Sign.RESUME,
    "/login": Sign.LOGIN,
    "deferred_tools_delta": Sign.TOOLS,
    "tool_reference": Sign.TOOLS,
    "/mcp": Sign.TOOLS,
    "/reload-plugins": Sign.TOOLS,
    "image": Sign.IMAGE,
}
_COMMAND = re.compile(r"\s*<command-name>([^<]{1,40})<")
_EFFORT_SET = re.compile(r"\s*<local-command-stdout>Set (effort level|model to .* effort)")


def signs_in(row: Json) -> Iterator[Sign]:
    names = [row.get("subtype"), dig(row, "data", "hookName")]
    if isinstance(attachment := row.get("attachment"), dict):
        names += attachment.get("type"), attachment.get("hookName")
        if attachment.get("isInitial"):  # a list that each new process sends
            yield Sign.RESUME
    if row.get("type") == "user":
        message = row["message"]
        names += kinds_in(message)
        if "tool_result" not in names:
            yield Sign.REASONING
        for block in objects(message.get("content")):
            names += kinds_in(block)
    text = _text_of(row)
    if command := _COMMAND.match(text):
        names.append(command[1])
    if _EFFORT_SET.match(text):
        yield Sign.EFFORT
    if row.get("isCompactSummary"):
        yield Sign.COMPACTION
    yield from (_SIGNS[name] for name in names if isinstance(name, str) and name in _SIGNS)


def settings_in(row: Json, earlier: dict[Sign, object]) -> dict[Sign, object]:
    """`earlier` itself where nothing changed, so that calls share it."""
    thinking = row.get("thinkingMetadata")
    found = {
        Sign.VERSION: row.get("version"),
        Sign.RESUME: row.get("entrypoint"),
        Sign.EFFORT: row.get("effort"),
        Sign.THINKING: thinking | {"triggers": None} if isinstance(thinking, dict) else None,
    }
    settings = earlier | {sign: value for sign, value in found.items() if value is not None}
    return earlier if settings == earlier else settings


def _text_of(row: Json) -> str:
    """Commands and their output are logged as plain strings."""
    text = row.get("content") or dig(row, "message", "content")
    return text if isinstance(text, str) else ""


def kinds_in(message: Json) -> list[object]:
    content = message.get("content")
    return [block.get("type") for block in content] if isinstance(content, list) else []
