"""Anthropic Messages: `client.messages.create(**request)`."""

from collections.abc import Iterator

from keepwarm.agent.formats.base import Answer, Format, cleaned, present, tool_from
from keepwarm.agent.framing import NO_REPLY
from keepwarm.agent.state import Call, Head, Input
from keepwarm.agent.tools import Json, Tool, as_arguments

# For each way to add a tool, the betas that it needs.
_CHANGES = "mid-conversation-tool-changes-2026-07-01"
_BETAS = {"tool_reference": [_CHANGES], "tool_definition": [_CHANGES, "inline-tools-2026-09-15"]}


class Anthropic(Format):
    name = "anthropic"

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

    def read(self, reply: Json) -> Answer:
        blocks = [
            cleaned(block, "parsed_output")
            for block in reply["content"]
            if block["type"] != "text" or block["text"].strip()
        ]
        thinking = [b for b in blocks if b["type"] in ("thinking", "redacted_thinking")]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [
            Call(block["id"], block["name"], as_arguments(block["input"]))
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


def _result(call: Call) -> Json:
    content: object = call.result
    if call.attachments:
        content = [*_texts([str(call.result)]), *call.attachments]
    elif call.by_reference:
        content = [{"type": "tool_reference", "tool_name": tool.name} for tool in call.found]
    block = {"type": "tool_result", "tool_use_id": call.id, "content": content}
    return block | present({"is_error": call.error})
