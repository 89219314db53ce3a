"""Writes a `Conversation`'s requests for `chat.completions.create`, and reads the replies."""

from collections.abc import Iterator, Mapping
from typing import Any

from keepwarm.formats.document import Json
from keepwarm.formats.turns import GAP, NO_REPLY, Head, Input, Tool, ToolUse, as_arguments, plain
from keepwarm.formats.writer import (
    Answer,
    Assembly,
    Earlier,
    Writer,
    as_blocks,
    cleaned,
    extend,
    present,
    results_as_text,
    texts_with_notes,
    tool_from,
)
from keepwarm.providers.rules import Control

_THINKING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")


class ChatAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {"role": "assistant", "content": None}

    def _take(self, event: Json) -> None:
        self._whole |= {name: value for name, value in event.items() if value is not None}
        for choice in (event.get("choices") or [])[:1]:
            delta = dict(choice.get("delta") or choice.get("message") or {})
            for name in ("tool_calls", "reasoning_details"):
                for piece in delta.pop(name, None) or ():
                    self._place(self._message.setdefault(name, []), piece)
            content = delta.get("content")
            parts = content if isinstance(content, list) else [{"text": content or ""}]
            self.text += "".join(part.get("text", "") for part in parts)
            if isinstance(content, list):  # Mistral's thinking, which need not be sent back
                delta["content"] = "".join(part.get("text", "") for part in parts)
            extend(self._message, delta)
            whole = "stop" if "message" in choice and "delta" not in choice else None
            self.stop = choice.get("finish_reason") or self.stop or whole

    @staticmethod
    def _place(items: list[Json], piece: Json) -> None:
        def continues(item: Json) -> bool:
            alike = all(piece.get(k) in (None, "", item.get(k)) for k in ("id", "type"))
            return alike and "index" in piece and item.get("index") == piece["index"]

        if (begun := next(filter(continues, reversed(items)), None)) is None:
            items.append(piece)
        else:
            extend(begun, piece)

    def reply(self) -> Json:
        for call in self._message.get("tool_calls", ()):
            call.pop("index", None)
        choice = {"index": 0, "message": self._message, "finish_reason": self.stop}
        return self._whole | {"object": "chat.completion", "choices": [choice]}

    def text_reply(self) -> Json:
        return {"choices": [{"message": {"role": "assistant", "content": self.text}}]}


class ChatWriter(Writer):
    name = "openai-chat"
    assembly = ChatAssembly

    @staticmethod
    def read_tool(given: Json) -> Tool | None:
        if function := given.get("function"):
            return tool_from(function, function.get("parameters"), "openai-chat")
        return None

    def request(self, head: Head, messages: list[Json]) -> Json:
        system: object = [{"type": "text", "text": text} for text in head.system]
        if self.rules.control in (Control.AUTOMATIC, Control.NONE):
            system = "".join(head.system)  # nothing to mark, and some servers take only a string
        if system:
            messages = [{"role": "system", "content": system}, *messages]
        tools = [
            {"type": "function", "function": self.spell(tool, "parameters")}
            if tool.schema
            else tool.extras
            for tool in head.tools
        ]
        return {"model": self.model, **present({"tools": tools}), "messages": messages}

    def messages(self, turn: Input, head: Head, *, first: bool) -> Iterator[Json]:
        for call, content in results_as_text(turn):
            yield {"role": "tool", "tool_call_id": call.id, "content": content}
        # A tool's message takes only text.
        if attached := [*(b for call in turn.results for b in call.attachments), *turn.attachments]:
            texts = [{"type": "text", "text": GAP.join(texts_with_notes(turn))}]
            yield {"role": "user", "content": attached + (texts if turn.texts else [])}
        elif turn.texts:
            yield {"role": "user", "content": GAP.join(texts_with_notes(turn))}

    def read_request(self, request: Mapping[str, Any]) -> tuple[list[str], list[Json], Any]:
        return [], plain(request.get("tools") or []), request["messages"]

    def read_earlier(self, message: Any) -> Earlier:
        blocks = as_blocks(message.get("content") or [])
        if any(block["type"] in ("tool_use", "tool_result") for block in blocks):
            raise TypeError("tool calls and results cannot be content parts")
        if message["role"] != "assistant":
            answers = [message["tool_call_id"]] if message["role"] == "tool" else []
            return Earlier.asking(message, blocks, answers)
        earlier = Earlier.replying(self.read({"choices": [{"message": message}]}))
        earlier.message |= present({key: message.get(key) for key in ("name", "function_call")})
        return earlier

    def read(self, reply: Json) -> Answer:
        given = reply["choices"][0]["message"]
        content = given.get("content") or given.get("refusal") or ""
        made: list[Json] = [
            cleaned(call, "index") | {"function": cleaned(call["function"], "parsed_arguments")}
            for call in given.get("tool_calls") or ()
        ]
        thinking = cleaned({key: given.get(key) for key in _THINKING})
        message = {"role": "assistant", "content": content or (None if made else NO_REPLY)}
        message |= thinking | present({"tool_calls": made})
        message |= present({"extra_content": given.get("extra_content")})
        calls = [
            ToolUse(c["id"], c["function"]["name"], as_arguments(c["function"].get("arguments")))
            for c in made
        ]
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
        cut = reply["choices"][0].get("finish_reason") in ("length", "content_filter")
        return Answer([message], content, calls, bool(thinking), not (cut or given.get("refusal")))
