"""Finds events in a Claude Code log that can explain a miss, such as a compaction or a login."""

import re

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
_SETTINGS = ("version", Sign.VERSION), ("entrypoint", Sign.RESUME), ("effort", Sign.EFFORT)
_COMMAND = re.compile(r"\s*<command-name>([^<]{1,40})<")
_EFFORT_SET = re.compile(r"\s*<local-command-stdout>Set (effort level|model to .* effort)")


def signs_in(row: Json) -> list[Sign]:
    signs, names = [], [row.get("subtype"), dig(row, "data", "hookName")]
    if isinstance(attachment := row.get("attachment"), dict):
        names += attachment.get("type"), attachment.get("hookName")
        if attachment.get("isInitial"):  # a list that each new process sends
            signs.append(Sign.RESUME)
    if row.get("type") == "user":
        message = row["message"]
        names += kinds_in(message)
        if "tool_result" not in names:
            signs.append(Sign.REASONING)
        for block in objects(message.get("content")):
            names += kinds_in(block)
    # Commands and their output are logged as plain strings.
    if isinstance(text := row.get("content") or dig(row, "message", "content"), str):
        if command := _COMMAND.match(text):
            names.append(command[1])
        if _EFFORT_SET.match(text):
            signs.append(Sign.EFFORT)
    if row.get("isCompactSummary"):
        signs.append(Sign.COMPACTION)
    return signs + [_SIGNS[name] for name in names if isinstance(name, str) and name in _SIGNS]


def settings_in(row: Json, settings: dict[Sign, object]) -> dict[Sign, object]:
    """The earlier `settings` are copied and never changed, since calls share them."""
    for field, sign in _SETTINGS:
        if (value := row.get(field)) is not None and value != settings.get(sign):
            settings = settings | {sign: value}
    if isinstance(thinking := row.get("thinkingMetadata"), dict):
        settings = settings | {Sign.THINKING: thinking | {"triggers": None}}
    return settings


def kinds_in(message: Json) -> list[object]:
    content = message.get("content")
    return [block.get("type") for block in content] if isinstance(content, list) else []
