"""Finds events in a Claude Code log that can explain a miss, such as a compaction or a login."""

import re

from keepwarm.formats.document import objects
from keepwarm.formats.reply import dig
from keepwarm.misses.causes import Sign
from keepwarm.tools.importing.lines import Line, Progress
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


def signs_in(line: Line) -> set[Sign]:
    signs, names = set(), [line.subtype]
    if isinstance(line.data, Progress):
        names.append(line.data.hook_name)
    if isinstance(attachment := line.attachment, dict):
        names += attachment.get("type"), attachment.get("hookName")
        if attachment.get("isInitial"):  # a list that each new process sends
            signs.add(Sign.RESUME)
    if line.type == "user":
        names += kinds_in(line.message)
        if "tool_result" not in names:
            signs.add(Sign.REASONING)
        for block in objects(line.message.get("content")):
            names += kinds_in(block)
    # Commands and their output are logged as plain strings.
    if isinstance(text := line.content or dig(line.message, "content"), str):
        if command := _COMMAND.match(text):
            names.append(command[1])
        if _EFFORT_SET.match(text):
            signs.add(Sign.EFFORT)
    if line.is_compact_summary:
        signs.add(Sign.COMPACTION)
    for name in names:
        if isinstance(name, str) and name in _SIGNS:
            signs.add(_SIGNS[name])
    return signs


def settings_in(line: Line, settings: dict[Sign, object]) -> dict[Sign, object]:
    """The earlier `settings` are copied and never changed, since calls share them."""
    for field, sign in _SETTINGS:
        if (value := getattr(line, field)) is not None and value != settings.get(sign):
            settings = settings | {sign: value}
    if isinstance(line.thinking_metadata, dict):
        settings = settings | {Sign.THINKING: line.thinking_metadata | {"triggers": None}}
    return settings


def kinds_in(message: Json) -> list[object]:
    content = message.get("content")
    return [block.get("type") for block in content] if isinstance(content, list) else []
