"""Writes a `Conversation`'s requests for Gemini's `generate_content`, and reads the replies."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from keepwarm.errors import ConversationError
from keepwarm.formats.document import Json
from keepwarm.formats.reply import dig
from keepwarm.formats.turns import NO_REPLY, Head, Input, Tool, ToolUse, as_arguments, plain
from keepwarm.formats.writer import (
    Answer,
    Assembly,
    Earlier,
    Writer,
    cleaned,
    present,
    texts_in,
    texts_with_notes,
    tool_from,
)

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


class GeminiAssembly(Assembly):
    def _take(self, event: Json) -> None:
        self._whole |= event
        self.stop = dig(event, "promptFeedback", "blockReason") or self.stop
        for candidate in event.get("candidates", [])[:1]:
            self.stop = candidate.get("finishReason") or self.stop
            for part in dig(candidate, "content", "parts") or ():
                if not part.get("thought"):
                    self.text += part.get("text", "")
                last = self._items[-1] if self._items else {}
                # A part with a signature must go back as it came, joined to no other.
                if last.keys() == part.keys() and part.keys() - {"thought"} == {"text"}:
                    last["text"] += part["text"]
                elif part != {"text": ""}:
                    self._items.append(part)

    def reply(self) -> Json:
        candidate = {"content": {"role": "model", "parts": self._items}, "finishReason": self.stop}
        return self._whole | {"candidates": [candidate]}

    def text_reply(self) -> Json:
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": self.text}]}}]}


class GeminiWriter(Writer):
    name = "gemini"
    assembly = GeminiAssembly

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

    def read_request(self, request: Mapping[str, Any]) -> tuple[list[str], list[Json], Any]:
        config = _camel(plain(request.get("config") or {}))
        system = config.get("systemInstruction") or []
        pieces = system if isinstance(system, list) else [system]
        tools = [
            tool
            for group in map(_camel, config.get("tools", ()))
            for tool in group.pop("functionDeclarations", []) + [{k: group[k]} for k in group]
        ]
        texts = [text for piece in pieces for text in texts_in(_content(piece)["parts"])]
        return texts, tools, request["contents"]

    def read_earlier(self, message: Any) -> Earlier:
        message = _content(message)
        if message["role"] == "model":
            return Earlier.replying(self.read({"candidates": [{"content": message}]}))
        results = (part.get("functionResponse") for part in message["parts"])
        answers = [result.get("id") or result["name"] for result in results if result]
        return Earlier.asking(message, message["parts"], answers)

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
                calls.append(
                    ToolUse(call.get("id", ""), call["name"], as_arguments(call.get("args")))
                )
        text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
        thinks = any("thoughtSignature" in part for part in parts)
        message = {"role": "model", "parts": parts or [{"text": NO_REPLY}]}
        return Answer(
            [message], text, calls, thinks, candidate.get("finishReason", "STOP") == "STOP"
        )

    def metered(self, reply: Json) -> Json:
        return {"usageMetadata": _camel(_camel(reply).get("usageMetadata", {}))}


def _content(given: Any) -> Json:
    """The SDK also takes a text or a lone part in place of a message."""
    if isinstance(given, str) or given.keys().isdisjoint(("role", "parts")):
        given = {"parts": [given]}
    parts = [{"text": part} if isinstance(part, str) else _camel(part) for part in given["parts"]]
    calls = any("functionCall" in part for part in parts)
    return {"role": given.get("role") or ("model" if calls else "user"), "parts": parts}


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
