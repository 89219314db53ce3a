"""The fields of a log's line that an import reads. The parser skips the rest, which is most of it.

No agent documents its log, so a field may hold any value until the code that uses it checks it.
"""

from typing import Any

from msgspec import UNSET, Struct

from keepwarm.tools.request_files import seconds

_LATEST = 6e10  # seconds: a later time is a count of milliseconds, or nonsense
_NoObject = str | float | bool | list[Any] | None


class ToolResult(Struct, rename="camel", gc=False):
    """Only the result of a sub-agent has these."""

    agent_id: Any = None
    usage: Any = None


class Progress(Struct, rename="camel", gc=False):
    type: Any = None
    hook_name: Any = None
    agent_id: Any = UNSET
    message: "Line | _NoObject" = None  # a line of that sub-agent


class Line(Struct, rename="camel", gc=False):
    type: Any = None
    timestamp: Any = None
    payload: Any = UNSET  # Codex's. All the fields below are Claude Code's.
    session_id: Any = UNSET
    agent_id: Any = None
    is_sidechain: Any = False
    uuid: Any = None
    parent_uuid: Any = ""  # None where a thread begins
    subtype: Any = None
    message: Any = None
    content: Any = None
    attachment: Any = None
    data: Progress | _NoObject = None
    tool_use_result: ToolResult | _NoObject = None
    is_api_error_message: Any = False
    is_compact_summary: Any = False
    version: Any = None
    entrypoint: Any = None
    effort: Any = None
    thinking_metadata: Any = None

    @property
    def at(self) -> float:
        """Raises ValueError if the line has no usable time."""
        at = seconds(self.timestamp)
        if at is None or not 0 < at < _LATEST:
            raise ValueError
        return at


def as_name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError
    return value
