"""Bedrock Converse: `client.converse(**request)`."""

from base64 import b64decode
from collections.abc import Iterator, Sequence

from keepwarm.agent.formats.base import Answer, Format, present, texts_with_notes, tool_from
from keepwarm.agent.framing import NO_REPLY
from keepwarm.agent.state import Call, Exchange, Head, Input
from keepwarm.agent.tools import Json, Tool, as_arguments


class Converse(Format):
    name = "converse"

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
        for message in request["messages"]:
            for block in message["content"]:
                _restore_bytes(block)
        return request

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

    def read(self, reply: Json) -> Answer:
        blocks = [b for b in reply["output"]["message"]["content"] if b.get("text", "-").strip()]
        thinking = [block for block in blocks if "reasoningContent" in block]
        text = "".join(block.get("text", "") for block in blocks)
        calls = [
            Call(use["toolUseId"], use["name"], as_arguments(use["input"]))
            for block in blocks
            if (use := block.get("toolUse")) and use.get("type") != "server_tool_use"
        ]
        if len(thinking) == len(blocks):
            blocks.append({"text": NO_REPLY})
        message = {"role": "assistant", "content": blocks}
        whole = reply.get("stopReason") in (None, "end_turn", "tool_use", "stop_sequence")
        return Answer([message], text, calls, bool(thinking), whole)


def _restore_bytes(block: Json) -> None:
    """They are kept as base64, which boto3 would encode a second time."""
    if "redactedContent" in (reasoning := block.get("reasoningContent", ())):
        reasoning["redactedContent"] = b64decode(reasoning["redactedContent"])
    for kind in "image", "document", "video", "audio":
        if "bytes" in (source := block.get(kind, {}).get("source", ())):
            source["bytes"] = b64decode(source["bytes"])
    for inner in block.get("toolResult", {}).get("content", ()):
        _restore_bytes(inner)
