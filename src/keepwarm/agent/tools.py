"""Reads a tool from a typed function or from any provider's format.

It also defines the two built-in tools, with which a model searches for other tools and calls them.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_type_hints

import msgspec

from keepwarm.errors import ConversationError
from keepwarm.formats import DIALECTS
from keepwarm.formats.document import Json
from keepwarm.formats.turns import Tool, plain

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
RESERVED = frozenset({SEARCH.name, CALL.name})

GivenTool = Mapping[str, Any] | Callable[..., Any]

_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)  # what every provider takes
_ARGUMENTS = "_Arguments"


def read_tool(given: GivenTool) -> Tool:
    tool = describe(given) if callable(given) else tool_in(given)
    if tool.name in RESERVED:
        raise ConversationError(f"The tool name {tool.name!r} is reserved; choose another.")
    return tool


def tool_in(given: Mapping[str, Any]) -> Tool:
    fields = plain(given)
    writers = [writer for dialect in DIALECTS.values() if (writer := dialect.writer())]
    writers.sort(key=lambda writer: writer.reads_any_tool)
    try:
        tool = next(filter(None, (writer.read_tool(fields) for writer in writers)), None)
        if tool is None:  # the provider's own, such as web search
            tool = Tool(fields.get("name") or fields["type"], extras=fields)
        tool = msgspec.convert(plain(tool), Tool)
    except (AttributeError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise ConversationError(
            f"A tool needs a name and a JSON schema, in a provider's shape: {given!r:.120}"
        ) from error
    return tool


def describe(function: Callable[..., Any]) -> Tool:
    """The schema follows from the annotations, and the description is the docstring."""
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(function) or not _NAME.fullmatch(name):
        raise ConversationError(
            f"{function!r:.120} cannot be a tool. Give a function or method whose name is at most "
            "64 ASCII letters, digits and underscores."
        )
    try:
        arguments = msgspec.defstruct(_ARGUMENTS, _fields(function), kw_only=True)
        nested: Json = {}
        hook = partial(_model_schema, nested)
        (_,), types = plain(msgspec.json.schema_components([arguments], schema_hook=hook))
        _define(types, nested)
    except (ConversationError, NameError, TypeError, ValueError) as error:
        raise ConversationError(
            f"The function {name!r} cannot be described as a tool: {error}. Use JSON's types, "
            "Literal, Enum, dataclasses, TypedDict or Pydantic models, or give the tool's schema "
            "as a dict."
        ) from error
    schema = types.pop(_ARGUMENTS)
    del schema["title"]
    return Tool(name, inspect.getdoc(function) or "", schema | ({"$defs": types} if types else {}))


def _model_schema(nested: Json, kind: Any) -> Json:
    """A Pydantic model's. The types that it refers to go in `nested`, for the tool's own root."""
    if not hasattr(kind, "model_json_schema"):
        raise NotImplementedError  # which msgspec reports, with the type's name
    try:
        schema: Json = kind.model_json_schema()
    except Exception as error:  # Pydantic is not imported, so its errors cannot be named
        raise TypeError(f"{kind.__name__} has no JSON schema") from error
    _define(nested, schema.pop("$defs", {}))
    return schema


def _define(types: Json, more: Json) -> None:
    for name, schema in more.items():
        if types.setdefault(name, schema) != schema:
            raise TypeError(f"it has two descriptions of a type named {name!r}")


def _fields(function: Callable[..., Any]) -> list[tuple[str, Any, Any]]:
    hints, fields = get_type_hints(function, include_extras=True), []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter {name!r} cannot be given by name")
        if name not in hints:
            raise TypeError(f"its parameter {name!r} has no annotation")
        is_required = parameter.default is parameter.empty
        default = msgspec.NODEFAULT if is_required else parameter.default
        if default and isinstance(default, list | dict | set):  # a Struct refuses such a default
            default = msgspec.field(default_factory=default.copy)
        fields.append((name, hints[name], default))
    return fields
