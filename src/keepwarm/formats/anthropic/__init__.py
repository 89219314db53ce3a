"""Anthropic Messages: direct, on Vertex, and through Bedrock's InvokeModel."""

from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import unquote

from keepwarm.formats.anthropic import billing
from keepwarm.formats.base import Dialect, NotePlace
from keepwarm.formats.blocks import IMAGES, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.common import (
    Cheapest,
    any_server_tool,
    blocks_in,
    limited,
    marked_text,
    take_markers,
    text_part,
    tie_to_call,
    tools_in_history,
)
from keepwarm.formats.document import Document, Json, objects
from keepwarm.formats.reply import Counts, Reply, count, dig
from keepwarm.providers.names import identify
from keepwarm.providers.rules import Endpoint, Rules

# Block type: its kind, and whether it takes a marker. An unknown type takes none.
_BLOCKS = {
    "image": (Kind.IMAGE, True),
    "document": (Kind.DOCUMENT, True),
    "search_result": (Kind.DOCUMENT, True),
    "tool_use": (Kind.TOOL_CALL, True),
    "tool_result": (Kind.TOOL_RESULT, True),
    "tool_addition": (Kind.OTHER, True),
    "tool_removal": (Kind.OTHER, True),
    "thinking": (Kind.THINKING, False),
    "redacted_thinking": (Kind.THINKING, False),
}
_UNKNOWN_BLOCK = Kind.OTHER, False
_MESSAGES = Section.MESSAGES
_MISS_REASONS = {
    "model_changed": ("model_changed", "model"),
    "tools_changed": ("tools_changed", "tools"),
    "system_changed": ("system_changed", "system"),
    "messages_changed": ("history_changed", "messages"),
}
_DELTA_FIELDS = frozenset(("type", "index", "delta"))
_INVOKE = ("/invoke", "/invoke-with-response-stream")
_PREDICT = (":rawPredict", ":streamRawPredict")
# While one of these is under way, the next turn may hold nothing but results.
_SERVER_CALLS = (b'"server_tool_use"', b'"mcp_tool_use"', b'"code_execution_')
_SEPARATORS = (
    Separator("speed", Section.SYSTEM, slot=Section.SYSTEM),
    Separator("output_config.format", Section.SYSTEM),
    Separator("output_format", Section.SYSTEM),  # its earlier spelling
    Separator("tool_choice", Section.MESSAGES, slot=Section.MESSAGES),
    Separator("thinking", Section.MESSAGES, slot=Section.MESSAGES),
    Separator("output_config.effort", Section.MESSAGES, slot=Section.MESSAGES),
    Separator(IMAGES, Section.MESSAGES, slot=Section.MESSAGES),
)


class Anthropic(Dialect):
    name = "anthropic"
    separators = _SEPARATORS
    limit_fields = ("max_tokens", "inferenceConfig.maxTokens")  # the second is Nova's
    takes_edits = probes_markers = True
    writer_name = "AnthropicWriter"
    thinking_path = ("thinking",)
    url_path = "/v1/messages"
    streamed_paths: ClassVar = {
        "/invoke-with-response-stream": "/invoke",
        ":streamRawPredict": ":rawPredict",
    }

    def serves(self, path: str) -> bool:
        if path.endswith(_INVOKE):
            return "/model/" in path
        if path.endswith(_PREDICT):
            return "/publishers/anthropic/" in path and "/count-tokens:" not in path
        return path.endswith("/messages") and "/threads/" not in path

    def recognises(self, request: Json) -> bool:
        return bool(
            request.keys() & {"system", "anthropic_version"}
            or any("input_schema" in tool for tool in objects(request.get("tools")))
            or any(
                b.get("type") in ("tool_use", "tool_result", "thinking") for b in blocks_in(request)
            )
        )

    def model_in(self, path: str) -> str | None:
        if path.endswith(_INVOKE):
            return unquote(path.partition("/model/")[2].rpartition("/")[0])
        if path.endswith(_PREDICT):
            return unquote(path.rpartition("/models/")[2].rpartition(":")[0])
        return None

    def runs(self, document: Document, rules: Rules) -> list[Run]:
        return [
            Run(Section.TOOLS, ("tools",), *document.items("tools")),
            Run(Section.SYSTEM, ("system",), *document.items("system")),
            Run(Section.MESSAGES, ("messages",), *document.items("messages")),
        ]

    def parts(self, run: Run, item: Any) -> list[Part]:
        if run.section is _MESSAGES:
            role, content = str(item.get("role")), item.get("content")
            parts = []
            for index, block in enumerate(content) if type(content) is list else [(None, content)]:
                parts.append(_part(block, index, role))
            if item.get("clear_at"):
                for part in parts:
                    part.markable = False
            return parts
        if run.section is Section.SYSTEM:
            return [_part(item, None, "system")]
        markers = take_markers(item)
        # A deferred tool sits outside the prefix, and a marker on it is refused.
        kind = None if item.get("defer_loading") else Kind.TOOL
        return [Part(kind, item, markable=True, markers=markers, name=str(item.get("name", "")))]

    def can_split(self, request: Request, index: int, rules: Rules) -> bool:
        """Citations speak for the whole of their block."""
        if not super().can_split(request, index, rules):
            return False
        return not request.document.get(*self.path(request, index), "citations")

    def in_thread(self, document: Document) -> bool:
        return "thread" in document and document.get("thread") is not None

    def continues(self, document: Document) -> str | None:
        if "thread" not in document or document.get("thread", "type") != "continue":
            return None
        return str(document.get("thread", "previous_message_id"))

    def may_run_code(self, document: Document) -> bool:
        # Tools can be defined in the messages too.
        return document.get("container") is not None or b'"code_execution' in document.encode()

    def has_server_tools(self, document: Document) -> bool:
        later = tools_in_history(document, "messages", b'"tool_definition"')
        return super().has_server_tools(document) or any_server_tool(t.get("type") for t in later)

    def ask_diagnosis(self, document: Document, previous: str | None) -> Document:
        if "diagnostics" in document:
            return document
        return document.set(("diagnostics",), {"previous_message_id": previous})

    def note_place(self, request: Request, endpoint: Endpoint, rules: Rules) -> NotePlace | None:
        return claude_note_place(request, rules)

    def cheapest(self, document: Document, profile: str, rules: Rules) -> Cheapest | None:
        if "messages" not in document or "inferenceConfig" in document:
            return None  # another model family behind InvokeModel
        forced = document.get("tool_choice", "type") in ("any", "tool")
        shaped = document.get("output_config", "format") or document.get("output_format")
        silent = profile == "anthropic" and not (forced or shaped)
        return limited(document, ("max_tokens",), 0 if silent else 1, document.get("thinking"))

    def probe(self, system: str, turns: list[Json], marked: bool) -> Json:
        return {"system": marked_text(system) if marked else system, "messages": turns}

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key, "anthropic-version": "2023-06-01"}

    def usual_provider(self, model: str) -> str | None:
        return "anthropic" if identify(model).family == "claude" else None

    def refusal(self, status: int, code: str, message: str) -> tuple[dict[str, str], Json]:
        return {}, {
            "type": "error",
            "error": {"type": self._error_name(status), "message": message},
        }

    def is_opening(self, event: dict[str, Any]) -> bool:
        return event.get("type") in ("ping", "message_start")

    def observe(self, reply: Reply, event: dict[str, Any]) -> None:
        if event.get("type") == "content_block_delta" and event.keys() <= _DELTA_FIELDS:
            if reply.signature is None:
                reply.sign(dig(event, "delta", "signature"))
            return  # nearly all of a stream, and nothing in it is metered
        for block in objects(event.get("content")):
            reply.sign(block.get("signature"))
        message = event["message"] if event.get("type") == "message_start" else event
        reply.merge(message.get("usage"))
        usage = reply.usage
        tier = "fast" if usage.get("speed") == "fast" else usage.get("service_tier")
        reply.describe(id=message.get("id"), model=message.get("model"), tier=tier)
        billing.observe(reply, event)
        reason = dig(message, "diagnostics", "cache_miss_reason")
        if found := _MISS_REASONS.get(str(dig(reason, "type"))):
            reply.miss_reason = (*found, count(reason, "cache_missed_input_tokens") or 0)
        if stop := event.get("stop_details") or dig(event, "delta", "stop_details"):
            offered = dig(stop, "fallback_credit_token"), dig(stop, "resumption", "token")
            reply.tokens = tuple(token for token in offered if isinstance(token, str))
        if metrics := event.get("amazon-bedrock-invocationMetrics"):
            reply.merge({"invocation_metrics": metrics})
        if metrics or event.get("type") == "message_stop" or dig(event, "delta", "stop_reason"):
            reply.complete = reply.ended = True

    def counts(self, usage: dict[str, Any], headers: Mapping[str, str]) -> Counts | None:
        return billing.counts_in(usage, headers)

    def bill(
        self, reply: Reply, headers: Mapping[str, str], request: Document | None = None
    ) -> Counts | None:
        counts = super().bill(reply, headers, request)
        return counts and billing.as_billed(counts, reply, request)


def claude_note_place(request: Request, rules: Rules) -> NotePlace | None:
    run, last = request.runs[-1], request.blocks[-1]
    if last.kind is Kind.TOOL_RESULT and last.item:
        asked = bytes(run.items[last.item - 1])
        if any(sign in asked for sign in _SERVER_CALLS):
            return None
    return NotePlace.SYSTEM if rules.system_messages and last.role == "user" else NotePlace.BLOCK


def _part(block: Any, index: int | None, role: str) -> Part:
    if type(block) is not dict:
        return text_part(block, index, role)
    markers, name = take_markers(block), str(block.get("type"))
    if name == "text":
        part = text_part(block.get("text"), index, role, markers)
        part.frame = block.get("citations") or None
        return part
    kind, markable = _BLOCKS.get(name, _UNKNOWN_BLOCK)
    if kind is Kind.TOOL_RESULT:
        match block.get("content"):
            case [{"type": "text", "text": str(text), **more}] if not any(more.values()):
                block["content"] = text  # the model reads one text block as the plain string
    part = Part(kind, block, index, role, markable, markers)
    return tie_to_call(part, block.get("tool_use_id") or block.get("id"), block.get("caller"))
