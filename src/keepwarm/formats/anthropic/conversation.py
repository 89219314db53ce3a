"""Writes a `Conversation`'s requests for `client.messages.create`, and reads the replies."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from keepwarm.formats.document import Json
from keepwarm.formats.turns import NO_REPLY, Head, Input, Tool, ToolUse, as_arguments, plain
from keepwarm.formats.writer import (
    Answer,
    Assembly,
    Earlier,
    Writer,
    as_blocks,
    cleaned,
    extend,
    present,
    texts_in,
    tool_from,
)

# For each way to add a tool, the betas that it needs.
_CHANGES = "mid-conversation-tool-changes-2026-07-01"
_BETAS = {"tool_reference": [_CHANGES], "tool_definition": [_CHANGES, "inline-tools-2026-09-15"]}


class AnthropicAssembly(Assembly):
    _arguments = ""  # of the tool call that is under way

    def _take(self, event: Json) -> None:
        whole = self._whole
        match event.get("type"):
            case "message":
                whole.update(event)
                self.text = "".join(block.get("text", "") for block in event["content"])
                self.stop = event["stop_reason"]
            case "message_start":
                whole.update(event["message"], content=event["message"].get("content") or [])
            case "content_block_start":
                whole["content"].append(event["content_block"])
                self.text += event["content_block"].get("text", "")
            case "content_block_delta":
                block, delta = whole["content"][event["index"]], dict(event["delta"])
                del delta["type"]
                self._arguments += delta.pop("partial_json", "")
                if "citation" in delta:
                    delta["citations"] = [delta.pop("citation")]
                extend(block, delta)
                self.text += delta.get("text", "")
            case "content_block_stop" if self._arguments:
                whole["content"][event["index"]]["input"] = json.loads(self._arguments)
                self._arguments = ""
            case "message_delta":
                counts = {k: v for k, v in event.get("usage", {}).items() if v is not None}
                whole.update(event["delta"], usage=whole.get("usage", {}) | counts)
                self.stop = whole.get("stop_reason")

    def text_reply(self) -> Json:
        content = [{"type": "text", "text": self.text}]
        return {"type": "message", "role": "assistant", "content": content}


class AnthropicWriter(Writer):
    name = "anthropic"
    assembly = AnthropicAssembly

    @property
    def adds_tools(self) -> bool:
        return self.rules.system_messages and self.rules.deferred_tools

    @property
    def defers_tools(self) -> bool:
        return self.rules.deferred_tools

    @staticmethod
    def read_tool(given: Json) -> Tool | None:
        if "input_schema" in given:
            return tool_from(given, given["input_schema"], "anthropic")
        return None

    def request(self, head: Head, messages: list[Json]) -> Json:
        tools = [self.spell(tool, "input_schema") for tool in head.tools]
        tools += (self.spell(t, "input_schema") | {"defer_loading": True} for t in head.deferred)
        betas = {
            beta
            for message in messages
            for block in message["content"]
            if message["role"] == "system" and block["type"] == "tool_addition"
            for beta in _BETAS[block["tool"]["type"]]
        }
        headers = present({"anthropic-beta": ",".join(sorted(betas))})
        optional = {"tools": tools, "system": _texts(head.system), "extra_headers": headers}
        return {"model": self.model, **present(optional), "messages": messages}

    def messages(self, turn: Input, head: Head, *, first: bool) -> Iterator[Json]:
        notes = _texts([note.text for note in turn.notes])
        system = [self._addition(tool, head) for tool in turn.tools]
        if self.rules.system_messages:
            notes, system = [], notes + system
        if content := [*map(_result, turn.results), *notes, *turn.attachments, *_texts(turn.texts)]:
            yield {"role": "user", "content": content}
        if system:
            yield {"role": "system", "content": system}

    def _addition(self, tool: Tool, head: Head) -> Json:
        added: Json = {"type": "tool_reference", "name": tool.name}
        if tool not in head.deferred:
            added = {"type": "tool_definition", "definition": self.spell(tool, "input_schema")}
        return {"type": "tool_addition", "tool": added}

    def read_request(self, request: Mapping[str, Any]) -> tuple[list[str], list[Json], Any]:
        system, tools = plain([request.get("system") or [], request.get("tools") or []])
        return texts_in(system), tools, request["messages"]

    def read_earlier(self, message: Any) -> Earlier:
        role, blocks = message["role"], as_blocks(message["content"])
        if role == "tool" or "tool_calls" in message:
            raise TypeError("tool calls and results must be content blocks")
        if role == "assistant":
            return Earlier.replying(self.read({"content": blocks}))
        answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        return Earlier.asking(message | {"content": blocks}, blocks, answers)

    def read(self, reply: Json) -> Answer:
        blocks = [
            cleaned(block, "parsed_output")
            for block in reply["content"]
            if block["type"] != "text" or block["text"].strip()
        ]
        thinking = [b for b in blocks if b["type"] in ("thinking", "redacted_thinking")]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [
            ToolUse(block["id"], block["name"], as_arguments(block["input"]))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        if len(thinking) == len(blocks):
            blocks += _texts([NO_REPLY])
        stop, message = reply.get("stop_reason"), {"role": "assistant", "content": blocks}
        whole = stop not in ("max_tokens", "model_context_window_exceeded", "refusal")
        return Answer([message], text, calls, bool(thinking), whole, stop == "pause_turn")


def _texts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def _result(call: ToolUse) -> Json:
    content: object = call.result
    if call.attachments:
        content = [*_texts([str(call.result)]), *call.attachments]
    elif call.by_reference:
        content = [{"type": "tool_reference", "tool_name": tool.name} for tool in call.found]
    block = {"type": "tool_result", "tool_use_id": call.id, "content": content}
    return block | present({"is_error": call.error})
