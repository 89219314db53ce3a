"""Writes a `Conversation`'s requests for Bedrock's `client.converse`, and reads the replies."""

import json
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keepwarm.formats.document import Json
from keepwarm.formats.reply import dig
from keepwarm.formats.turns import (
    NO_REPLY,
    Exchange,
    Head,
    Input,
    Tool,
    ToolUse,
    as_arguments,
    plain,
)
from keepwarm.formats.writer import (
    Answer,
    Assembly,
    Earlier,
    Writer,
    extend,
    present,
    texts_in,
    texts_with_notes,
    tool_from,
)


class ConverseAssembly(Assembly):
    """An event's name is in a header that framing drops, so each is known by its fields."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}

    def _take(self, event: Json) -> None:
        if "output" in event:
            self._blocks = dict(enumerate(event["output"]["message"]["content"]))
            self.text = "".join(block.get("text", "") for block in self._blocks.values())
        if "contentBlockIndex" in event:
            block = self._blocks.setdefault(event["contentBlockIndex"], {})
            piece = event.get("start") or event.get("delta") or {}
            thought = piece.get("reasoningContent")
            if thought and "redactedContent" not in thought:
                piece = {"reasoningContent": {"reasoningText": thought}}
            extend(block, piece)
            self.text += piece.get("text", "")
            if not piece and isinstance(arguments := dig(block, "toolUse", "input") or "", str):
                block.get("toolUse", {})["input"] = json.loads(arguments or "{}")
        self._whole |= {k: event[k] for k in ("stopReason", "usage", "metrics") if k in event}
        self.stop = self._whole.get("stopReason")

    def reply(self) -> Json:
        return self._whole | self._saying([block for block in self._blocks.values() if block])

    def text_reply(self) -> Json:
        return self._saying([{"text": self.text}])

    @staticmethod
    def _saying(content: list[Json]) -> Json:
        return {"output": {"message": {"role": "assistant", "content": content}}}


class ConverseWriter(Writer):
    name = "converse"
    assembly = ConverseAssembly

    @staticmethod
    def read_tool(given: Json) -> Tool | None:
        if spec := given.get("toolSpec"):
            return tool_from(spec, spec["inputSchema"]["json"], "converse")
        if "inputSchema" in given:  # as an MCP server lists it
            return tool_from(given, given["inputSchema"], "mcp")
        return None

    def request(self, head: Head, messages: list[Json]) -> Json:
        tools = [
            {"toolSpec": self.spell(tool, "inputSchema") | {"inputSchema": {"json": tool.schema}}}
            if tool.schema
            else tool.extras
            for tool in head.tools
        ]
        optional = {
            "toolConfig": present({"tools": tools}),
            "system": [{"text": text} for text in head.system],
        }
        return {"modelId": self.model, **present(optional), "messages": messages}

    def render(self, head: Head, history: Sequence[Exchange]) -> Json:
        request = super().render(head, history)
        messages: list[Json] = []
        for message in request["messages"]:
            for block in message["content"]:
                _restore_bytes(block)
            # Roles have to alternate, and a given history may end with the user's turn.
            if messages and messages[-1]["role"] == message["role"] == "user":
                messages[-1]["content"] += message["content"]
            else:
                messages.append(message)
        return request | {"messages": messages}

    def messages(self, turn: Input, head: Head, *, first: bool) -> Iterator[Json]:
        content: list[Json] = [
            {
                "toolResult": {
                    "toolUseId": call.id,
                    "content": [{"text": call.result}, *call.attachments],
                }
                | ({"status": "error"} if call.error else {})
            }
            for call in turn.results
        ]
        content += turn.attachments
        content += ({"text": text} for text in texts_with_notes(turn))
        if content:
            yield {"role": "user", "content": content}

    def read_request(self, request: Mapping[str, Any]) -> tuple[list[str], list[Json], Any]:
        system, config = plain([request.get("system") or [], request.get("toolConfig") or {}])
        return texts_in(system), _unmarked(config.get("tools", [])), request["messages"]

    def read_earlier(self, message: Any) -> Earlier:
        blocks = _unmarked(message["content"])
        message = message | {"content": blocks}
        if message["role"] == "assistant":
            return Earlier.replying(self.read({"output": {"message": message}}))
        answers = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
        return Earlier.asking(message, blocks, answers)

    def read(self, reply: Json) -> Answer:
        blocks = [b for b in reply["output"]["message"]["content"] if b.get("text", "-").strip()]
        thinking = [block for block in blocks if "reasoningContent" in block]
        text = "".join(block.get("text", "") for block in blocks)
        calls = [
            ToolUse(use["toolUseId"], use["name"], as_arguments(use["input"]))
            for block in blocks
            if (use := block.get("toolUse")) and use.get("type") != "server_tool_use"
        ]
        if len(thinking) == len(blocks):
            blocks.append({"text": NO_REPLY})
        message = {"role": "assistant", "content": blocks}
        whole = reply.get("stopReason") in (None, "end_turn", "tool_use", "stop_sequence")
        return Answer([message], text, calls, bool(thinking), whole)


def _unmarked(blocks: list[Json]) -> list[Json]:
    if not all(isinstance(block, dict) and len(block) == 1 for block in blocks):
        raise TypeError("expected a list of blocks, each with one field")
    return [block for block in blocks if "cachePoint" not in block]


def _restore_bytes(block: Json) -> None:
    """They are kept as base64, which boto3 would encode a second time."""
    if "redactedContent" in (reasoning := block.get("reasoningContent", ())):
        reasoning["redactedContent"] = b64decode(reasoning["redactedContent"])
    for kind in "image", "document", "video", "audio":
        if "bytes" in (source := block.get(kind, {}).get("source", ())):
            source["bytes"] = b64decode(source["bytes"])
    for inner in block.get("toolResult", {}).get("content", ()):
        _restore_bytes(inner)
