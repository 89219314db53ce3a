"""OpenAI Chat Completions, and the many hosts that copy it."""

from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import unquote

from keepwarm.formats.base import (
    FEW_TOKENS,
    MARKED,
    Cheapest,
    NotePlace,
    cache_control,
    limited,
    marked_text,
    take_markers,
    tie_to_call,
)
from keepwarm.formats.blocks import Block, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.document import Document, Json, Path, is_string, objects, opened
from keepwarm.formats.openai import (
    PLAIN_TEXT,
    SEPARATORS,
    SYSTEM_ROLES,
    OpenAIStyle,
    content_parts,
    is_claude,
    is_not_claude,
    message_runs,
    takes_late_system,
    tool_part,
)
from keepwarm.formats.reply import Counts, Fee, Reply, cost_in_event, dig
from keepwarm.providers.names import identify
from keepwarm.providers.rules import Endpoint, Rules

_TOOLS, _TOOL_CALL = Section.TOOLS, Kind.TOOL_CALL  # an enum is slow to give up a member
_THINKING = (b'"reasoning_details"', b'"thinking_blocks"', b'"signature"')
_SEPARATORS = (
    *SEPARATORS,
    Separator("reasoning_effort", Section.TOOLS, only=is_not_claude, slot=Section.MESSAGES),
    Separator("response_format", Section.SYSTEM, (PLAIN_TEXT,), slot=Section.MESSAGES),
    Separator("verbosity", Section.TOOLS, only=is_not_claude, slot=Section.MESSAGES),
    Separator("thinking", Section.MESSAGES, slot=Section.MESSAGES),
    Separator("reasoning", Section.TOOLS, only=is_not_claude, slot=Section.MESSAGES),
    Separator("tool_choice", Section.MESSAGES, ("auto",), only=is_claude),
    Separator("parallel_tool_calls", Section.MESSAGES, (True,), only=is_claude),
)


class OpenAIChat(OpenAIStyle):
    name = "openai-chat"
    separators = _SEPARATORS
    limit_fields = ("max_completion_tokens", "max_tokens")
    choices_fields = ("n",)
    input_name = "prompt"
    output_name = "completion"
    probes_markers = True
    writer_name = "ChatWriter"
    url_path = "/chat/completions"
    usage_option: ClassVar = {"stream_options": {"include_usage": True}}

    def serves(self, path: str) -> bool:
        return path.endswith("/chat/completions")

    def recognises(self, request: Json) -> bool:
        roles = [message.get("role") for message in objects(request.get("messages"))]
        return (
            "max_completion_tokens" in request
            or any("function" in tool for tool in objects(request.get("tools")))
            or any(role in ("tool", "developer") for role in roles)
            or roles[:1] == ["system"]
        )

    def model_in(self, path: str) -> str | None:
        """Azure's older paths name a deployment, which overrides the body's `model`."""
        return unquote(path.partition("/openai/deployments/")[2].partition("/")[0]) or None

    def runs(self, document: Document, rules: Rules) -> list[Run]:
        tools = Run(Section.TOOLS, ("tools",), *document.items("tools"))
        return [tools, *message_runs(document, "messages")]

    def parts(self, run: Run, item: Any) -> list[Part]:
        if run.section is _TOOLS:
            return [tool_part(item)]
        role = str(item.pop("role", ""))
        role = "system" if role in SYSTEM_ROLES else role
        parts = content_parts(item.pop("content", None), role, self.text_type)
        if role == "function":  # the older form of a result takes no list of parts
            role = "tool"
            for part in parts:
                part.role, part.markable = role, False
        for part in parts if role == "tool" else ():
            tie_to_call(part, item.get("tool_call_id"))
        for call in item.pop("tool_calls", None) or ():
            part = Part(_TOOL_CALL, call, None, role, False, take_markers(call))
            parts.append(tie_to_call(part, dig(call, "id"), dig(call, "caller")))
        parts = parts or [Part(Kind.OTHER, role=role)]
        if item:  # it has other fields, as few messages do
            parts[-1].markers += take_markers(item)  # some gateways take a marker on the message
            frame = [field for field in item.items() if field[1] is not None]
            parts[0].frame = sorted(frame) or None
        return parts

    def mark(
        self, document: Document, request: Request, index: int, ttl: str | None, rules: Rules
    ) -> Document:
        block = request.blocks[index]
        # An assistant's message may go on with tool calls, which its marker would take in.
        is_plain = block.kind is Kind.TEXT and block.index is None and block.role != "assistant"
        if rules.marks_messages and is_plain:
            return document.set(("messages", block.item, "cache_control"), cache_control(ttl))
        return super().mark(document, request, index, ttl, rules)

    def can_split(self, request: Request, index: int, rules: Rules) -> bool:
        """Annotations cite by offsets into the message's text."""
        if not super().can_split(request, index, rules):
            return False
        block = request.blocks[index]
        cites = "messages", block.item, "annotations"
        return block.role != "assistant" or not request.document.get(*cites)

    def content_path(self, run: Run, block: Block) -> Path | None:
        return None if run.section is Section.TOOLS else (*run.item_path(block), "content")

    def may_think(self, document: Document) -> bool:
        asked = document.get("reasoning") or document.get("reasoning_effort")
        return super().may_think(document) or bool(asked)

    def first_thinking(self, request: Request) -> int | None:
        messages, _ = request.document.items("messages")
        for number in dict.fromkeys(b.item for b in request.blocks if b.role == "assistant"):
            message = bytes(messages[number])
            if any(sign in message for sign in _THINKING):
                return number
        return None

    def ask_usage(self, document: Document) -> Document:
        if document.get("stream") is not True or document.get("stream_options", "include_usage"):
            return document
        return document.set(("stream_options", "include_usage"), True)

    def note_place(self, request: Request, endpoint: Endpoint, rules: Rules) -> NotePlace | None:
        if takes_late_system(endpoint):
            return NotePlace.SYSTEM
        last = request.blocks[-1]
        message = opened(request.runs[-1].items[last.item])
        if rules.control in MARKED:
            # A gateway would stretch a result's marker, or a message's, over a further part.
            stretched = last.role == "tool" or "cache_control" in message
            return NotePlace.USER if stretched else NotePlace.BLOCK
        if is_string(message.get("content")):
            return NotePlace.TEXT
        return NotePlace.BLOCK if last.index is not None else None

    def note_message(self, document: Document, role: str, note: str) -> Json:
        newer = role == "system" and document.get("messages", 0, "role") == "developer"
        return self.message("developer" if newer else role, note)

    def cheapest(self, document: Document, profile: str, rules: Rules) -> Cheapest:
        newer = "max_completion_tokens" in document or (
            profile in ("openai", "azure") and document.get("max_tokens") is None
        )
        if document.get("store"):
            document = document.without("metadata").set(("store",), False)
        document = document.without("n", "prediction", "max_tokens")
        field, least = ("max_completion_tokens", FEW_TOKENS) if newer else ("max_tokens", 1)
        return limited(document, (field,), least, document.get("thinking"))

    def probe(self, system: str, turns: list[Json], marked: bool) -> Json:
        opening = {"role": "system", "content": marked_text(system) if marked else system}
        return {"messages": [opening, *turns]}

    def with_limit(self, body: Json, model: str, tokens: int) -> Json:
        is_openai = identify(model).family in ("gpt", "o")
        return body | {"max_completion_tokens" if is_openai else "max_tokens": tokens}

    def observe(self, reply: Reply, event: dict[str, Any]) -> None:
        choices = event.get("choices") or ()
        usage = event.get("usage") or dig(event, "x_groq", "usage")
        for choice in choices:  # Kimi puts it in a stream's last choice
            usage = usage or choice.get("usage")
        reply.merge(usage)
        if usage or "cost" in event:
            reply.cost = cost_in_event(event) or reply.cost
        reply.describe(id=event.get("id"), model=event.get("model"), tier=event.get("service_tier"))
        if isinstance(provider := event.get("provider"), str):
            reply.served_by = provider
        reply.stopped |= any(choice.get("finish_reason") for choice in choices)
        reply.complete |= reply.stopped and bool(usage)
        reply.ended |= reply.stopped and self.is_usage_only(event)

    def bill(
        self, reply: Reply, headers: Mapping[str, str], request: Document | None = None
    ) -> Counts | None:
        """OpenAI's search models search for every call, and the reply does not say so."""
        asked = request is not None and request.get("web_search_options") is not None
        if identify(reply.model or "").family == "gpt" and (asked or "-search" in str(reply.model)):
            reply.charge(Fee.WEB_SEARCH)
        return super().bill(reply, headers, request)

    def is_opening(self, event: dict[str, Any]) -> bool:
        deltas = [choice.get("delta") or choice for choice in event.get("choices") or ()]
        return not any(value for each in deltas for name, value in each.items() if name != "role")

    def is_last_before_usage(self, event: dict[str, Any]) -> bool:
        choices = event.get("choices")
        return isinstance(choices, list) and any(dig(each, "finish_reason") for each in choices)

    def is_usage_only(self, event: dict[str, Any]) -> bool:
        return bool(event.get("usage")) and not event.get("choices") and "error" not in event
