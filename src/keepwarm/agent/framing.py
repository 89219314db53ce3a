"""The fixed wording that a `Conversation` adds for the model, as in notes and summaries."""

import re
from collections.abc import Iterable
from html import escape

from keepwarm.agent.tools import CALL
from keepwarm.formats.turns import Tool, ToolUse, as_arguments, sendable

TAG = "agent-context"
SUMMARY_REQUEST = (
    "Summarise the conversation so far. The summary will replace it, so keep everything needed to "
    "carry on: goals, decisions, exact names, ids and numbers, what tools returned, and what is "
    "still to do. Leave out the system prompt. Call no tool, and reply with the summary alone."
)
CALL_IN_TEXT = (
    'To call a tool, write <tool_call>{"name": "NAME", "arguments": {...}}</tool_call> and stop. '
    "The result comes in the next message."
)
CALL_THROUGH = f"You can call these tools through {CALL.name}."
CALL_BY_NAME = "These definitions replace any earlier ones of the same name."

_IMITATION = re.compile(rf"<(?=[\s/]*+{TAG})", re.IGNORECASE)


def inert(text: str) -> str:
    """Text that can neither open nor close a note, and that can be sent as UTF-8."""
    return _IMITATION.sub("&lt;", sendable(text))


def note(kind: str, text: str, name: str = "") -> str:
    named = f' name="{escape(name)}"' if name else ""
    return f'<{TAG} kind="{kind}"{named}>\n{inert(text)}\n</{TAG}>'


def section(name: str, text: str) -> str:
    return f"## {name}\n{text}"


def bullets(entries: Iterable[str]) -> str:
    return "\n".join(f"- {entry}" for entry in entries)


def definitions(tools: Iterable[Tool], how: str) -> str:
    return "\n".join([how, *(tool.definition() for tool in tools)])


def calls_in(text: str) -> list[ToolUse]:
    """The calls that a model without native tools wrote into its reply."""
    calls = []
    for piece in text.split("<tool_call>")[1:]:
        fields = as_arguments(piece.partition("</tool_call>")[0]) or {}
        arguments = as_arguments(fields.get("arguments")) if "name" in fields else None
        calls.append(ToolUse("", str(fields.get("name", "")), arguments, in_text=True))
    return calls
