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


class Gemini(Format):
    name = "gemini"

    @staticmethod
    def read_tool(given: Json) -> Tool | None:
        schema = _camel(given).get("parametersJsonSchema")
        return tool_from(given, schema, "gemini") if schema else None

    def request(self, head: Head, messages: list[Json]) -> Json:
        functions = [
            cleaned(self.spell(tool, "parametersJsonSchema"), "strict")
            for tool in head.tools
            if tool.schema
        ]
        config = {
            "system_instruction": present({"parts": [{"text": text} for text in head.system]}),
            "tools": [{"functionDeclarations": functions}] if functions else [],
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


def _camel(fields: Json) -> Json:
    """The wire's names for the SDK's, one level deep: below that may lie a call's arguments."""
    return {re.sub("_(.)", lambda m: m[1].upper(), k): v for k, v in cleaned(fields).items()}
