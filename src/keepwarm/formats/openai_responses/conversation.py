"""Writes a `Conversation`'s requests for `client.responses.create`, and reads the replies."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keepwarm.errors import ConversationError
from keepwarm.formats.document import Json
from keepwarm.formats.reply import dig
from keepwarm.formats.turns import Head, Input, Tool, ToolUse, as_arguments, plain
from keepwarm.formats.writer import (
    Answer,
    Assembly,
    Earlier,
    Writer,
    as_blocks,
    cleaned,
    present,
    results_as_text,
    texts_in,
    texts_with_notes,
    tool_from,
)


class ResponsesAssembly(Assembly):
    def _take(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self.text += event["delta"]
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete":
                self._end(event["response"])
            case None if "output" in event:
                self._end(event)

    def _end(self, whole: Json) -> None:
        # Some hosts leave the output out of the last event.
        self._whole = whole | {"output": whole.get("output") or self._items}
        self.stop = dig(whole, "incomplete_details", "reason") or "completed"
        messages = [item for item in self._whole["output"] if item.get("type") == "message"]
        self.text = self.text or "".join(
            part.get("text", "") for message in messages for part in message["content"]
        )

    def text_reply(self) -> Json:
        content = [{"type": "output_text", "text": self.text, "annotations": []}]
        return {"output": [{"type": "message", "role": "assistant", "content": content}]}


class ResponsesWriter(Writer):
    name = "openai-responses"
    assembly = ResponsesAssembly
    reads_any_tool = True

    @property
    def adds_tools(self) -> bool:
        return self.rules.appended_tools

    @staticmethod
    def read_tool(given: Json) -> Tool | None:
        if given.get("type", "function") == "function":
            return tool_from(given, given.get("parameters"), "openai-responses")
        return None

    def request(self, head: Head, messages: list[Json]) -> Json:
        # Not `instructions`, which takes no marker and which newer models never cache.
        opening = [*_message("developer", head.system)]
        tools = present({"tools": [self._tool(tool) for tool in head.tools]})
        return {"model": self.model, **tools, "input": opening + messages}

    def _tool(self, tool: Tool) -> Json:
        if tool.schema is None:
            return tool.extras
        return {"type": "function", **self.spell(tool, "parameters"), "strict": tool.strict}

    def messages(self, turn: Input, head: Head, *, first: bool) -> Iterator[Json]:
        # An entry is written after a user's message or a result, so notes go before or inside.
        for call, text in results_as_text(turn):
            output = [*_texts([text]), *call.attachments] if call.attachments else text
            yield {"type": "function_call_output", "call_id": call.id, "output": output}
        if turn.tools:
            tools = [self._tool(tool) for tool in turn.tools]
            yield {"type": "additional_tools", "role": "developer", "tools": tools}
        if first:  # or they would join the opening developer run, which conversations share
            yield from _message("user", texts_with_notes(turn), turn.attachments)
        elif turn.texts:
            yield from _message("developer", [note.text for note in turn.notes])
            yield from _message("user", turn.texts, turn.attachments)

    def read_request(self, request: Mapping[str, Any]) -> tuple[list[str], list[Json], Any]:
        if request.get("previous_response_id") or request.get("conversation"):
            raise ConversationError("The provider keeps part of this history. Give all its items.")
        items = request["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        return texts_in(request.get("instructions")), plain(request.get("tools") or []), items

    def read_earlier(self, message: Any) -> Earlier:
        item = cleaned(message, "parsed_arguments")
        kind = item.get("type", "message")
        if kind.endswith(("_output", "_response")) or kind == "additional_tools":
            return Earlier(item, "user", answers=[item["call_id"]] if "call_id" in item else [])
        if kind != "message":
            calls = self.read({"output": [item]}).calls
            return Earlier(item, "assistant", calls=calls, thinks=kind == "reasoning")
        if item["role"] == "tool" or "tool_calls" in item:
            raise TypeError("tool calls and results must be items of their own")
        if item["role"] != "assistant":
            return Earlier.asking(item, as_blocks(item["content"]))
        if isinstance(item["content"], list):
            item["content"] = [cleaned(part, "parsed") for part in item["content"]]
        return Earlier(item, "assistant", texts_in(item["content"]))

    def read(self, reply: Json) -> Answer:
        items = [cleaned(item, "parsed_arguments") for item in reply["output"]]
        while items and items[-1]["type"] == "reasoning":
            items.pop()  # of a reply that was cut short; it is refused with nothing after it
        parts: list[Json] = []
        for item in items:
            if item["type"] == "message":
                item["content"] = [cleaned(part, "parsed") for part in item["content"]]
                parts += item["content"]
        text = "".join(part.get("text") or part.get("refusal", "") for part in parts)
        refused = any("refusal" in part for part in parts)
        whole = not refused and reply.get("status") in (None, "completed")
        calls = [
            ToolUse(item["call_id"], item["name"], as_arguments(item.get("arguments")))
            for item in items
            if item["type"] == "function_call"
        ]
        return Answer(items, text, calls, any(item["type"] == "reasoning" for item in items), whole)


def _message(role: str, texts: list[str], attachments: Sequence[Json] = ()) -> Iterator[Json]:
    if texts:
        yield {"role": role, "content": [*attachments, *_texts(texts)]}


def _texts(texts: list[str]) -> list[Json]:
    return [{"type": "input_text", "text": text} for text in texts]
