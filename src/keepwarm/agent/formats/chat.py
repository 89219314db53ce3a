"""OpenAI Chat Completions and its imitators: `client.chat.completions.create(**request)`."""

from collections.abc import Iterator

from keepwarm.agent.formats.base import (
    Answer,
    Format,
    cleaned,
    present,
    results_as_text,
    texts_with_notes,
    tool_from,
)
from keepwarm.agent.framing import GAP, NO_REPLY
from keepwarm.agent.state import Call, Head, Input
from keepwarm.agent.tools import Json, Tool, as_arguments
from keepwarm.providers.rules import Control

_THINKING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")


class Chat(Format):
    name = "openai-chat"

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
            Call(c["id"], c["function"]["name"], as_arguments(c["function"].get("arguments")))
            for c in made
        ]
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
        cut = reply["choices"][0].get("finish_reason") in ("length", "content_filter")
        return Answer([message], content, calls, bool(thinking), not (cut or given.get("refusal")))
