"""One neutral shape for tools and their calls, and the two fixed tools that reach the rest."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from keepwarm.errors import KeepwarmError

Json = dict[str, Any]


class ConversationError(KeepwarmError, ValueError):
    """A prompt or conversation was given something that it cannot use. Nothing has changed."""


class Tool(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str = ""
    schema: Json | None = None  # None: one of the provider's own tools, whole in `extras`
    strict: bool = False
    origin: str = ""  # the dialect that `extras` are sent to
    extras: Json = {}

    def definition(self) -> str:
        """The tool as a model reads it in text."""
        fields = {"name": self.name, "description": self.description, "parameters": self.schema}
        return as_text(fields)

    def search_text(self) -> str:
        parameters = (self.schema or {}).get("properties") or ()
        return " ".join([self.name, self.description, *parameters])


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: Json


SEARCH = Tool(
    "search_tools",
    "Find more tools. Use it when none of the tools that you know can do the job.",
    {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "What the tool should do."}},
        "required": ["query"],
    },
)
CALL = Tool(
    "call_tool",
    "Call a tool whose definition was given in the conversation instead of in this list.",
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name", "arguments"],
    },
)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(plain(value)).decode()


def plain(value: Any) -> Any:
    """A copy made of JSON's types, of an SDK's object too. Bytes become base64."""
    try:
        return msgspec.json.decode(_encode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConversationError(f"This cannot be written as JSON: {error}") from error


def sendable(text: str) -> str:
    """Without halves of surrogate pairs, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def _encode(value: Any) -> bytes | str:
    try:
        return msgspec.json.encode(value, enc_hook=_dump)
    except UnicodeError:
        fields = msgspec.to_builtins(value, enc_hook=_dump)
        return sendable(json.dumps(fields, ensure_ascii=False))


def _dump(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds an object of type {type(value).__name__}")
    return value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)


def as_arguments(value: Any) -> Json | None:
    """A call's arguments, which some dialects send as text. None: they are not an object."""
    if isinstance(value, str) and value.strip():
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return None
    elif not value or isinstance(value, str):
        return {}
    return value if isinstance(value, dict) else None
