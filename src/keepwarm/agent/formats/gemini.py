"""Gemini: `client.models.generate_content(**request)`."""

import re
from collections.abc import Iterator

from keepwarm.agent.formats.base import (
    Answer,
    Format,
    cleaned,
    present,
    texts_with_notes,
    tool_from,
)
from keepwarm.agent.framing import NO_REPLY
from keepwarm.agent.state import Call, Head, Input
from keepwarm.agent.tools import ConversationError, Json, Tool, as_arguments

_OWN_TOOLS = (
    "codeExecution",
    "computerUse",
    "enterpriseWebSearch",
    "exaAiSearch",
    "fileSearch",
    "googleMaps",
    "googleSearch",
    "googleSearchRetrieval",
    "mcpServers",
    "parallelAiSearch",
    "retrieval",
    "urlContext",
)


class Gemini(Format):
    name = "gemini"

    @staticmethod
    def read_tool(given: Json) -> Tool | None:
        fields = _camel(given)
        if own := next((name for name in _OWN_TOOLS if name in fields), None):
            return Tool(own, extras=fields)
        schema = fields.get("parametersJsonSchema")
        if fields.get("parameters", {}).get("type") == "OBJECT":
            schema = _json_schema(fields["parameters"])
        return tool_from(given, schema, "gemini") if schema else None

    def request(self, head: Head, messages: list[Json]) -> Json:
        functions = [
            cleaned(self.spell(tool, "parametersJsonSchema"), "strict")
            for tool in head.tools
            if tool.schema
        ]
        own = [tool.extras for tool in head.tools if tool.schema is None]
        config = {
            "system_instruction": present({"parts": [{"text": text} for text in head.system]}),
            "tools": [{"functionDeclarations": functions}] * bool(functions) + own,
        }
        return {"model": self.model, "config": present(config), "contents": messages}

    def messages(self, turn: Input, head: Head, *, first: bool) -> Iterator[Json]:
        parts: list[Json] = [
            {
                "functionResponse": present({"id": call.id, "name": call.name})
                | {"response": {"error" if call.error else "output": call.result}}
            }
            for call in turn.results
        ]
        parts += (block for call in turn.results for block in call.attachments)
        parts += turn.attachments
        parts += ({"text": text} for text in texts_with_notes(turn))
        if parts:
            yield {"role": "user", "parts": parts}

    def read(self, reply: Json) -> Answer:
        if reason := _camel(_camel(reply).get("promptFeedback", {})).get("blockReason"):
            raise ConversationError(
                f"Gemini blocked the prompt ({reason}). retract() takes back the message."
            )
        candidate = _camel(reply["candidates"][0])
        content = candidate.get("content") or {}
        parts = [p for p in map(_camel, content.get("parts") or ()) if any(p.values())]
        calls = []
        for part in parts:
            if "functionCall" in part:
                call = part["functionCall"] = _camel(part["functionCall"])
                calls.append(Call(call.get("id", ""), call["name"], as_arguments(call.get("args"))))
        text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
        thinks = any("thoughtSignature" in part for part in parts)
        message = {"role": "model", "parts": parts or [{"text": NO_REPLY}]}
        return Answer(
            [message], text, calls, thinks, candidate.get("finishReason", "STOP") == "STOP"
        )

    def metered(self, reply: Json) -> Json:
        return {"usageMetadata": _camel(_camel(reply).get("usageMetadata", {}))}


def _json_schema(schema: Json) -> Json:
    """From Gemini's own kind of schema, whose types are in capitals."""
    fields = _camel(schema)
    if "type" in fields:
        fields["type"] = fields["type"].lower()
        if fields.pop("nullable", False):
            fields["type"] = [fields["type"], "null"]
    if "items" in fields:
        fields["items"] = _json_schema(fields["items"])
    if "anyOf" in fields:
        fields["anyOf"] = [_json_schema(inner) for inner in fields["anyOf"]]
    if "properties" in fields:
        fields["properties"] = {k: _json_schema(v) for k, v in fields["properties"].items()}
    return fields


def _camel(fields: Json) -> Json:
    """The wire's names for the SDK's, one level deep: below that may lie a call's arguments."""
    return {re.sub("_(.)", lambda m: m[1].upper(), k): v for k, v in cleaned(fields).items()}
