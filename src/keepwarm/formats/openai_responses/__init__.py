"""OpenAI Responses."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from keepwarm.formats.base import (
    FEW_TOKENS,
    Cheapest,
    NotePlace,
    any_server_tool,
    limited,
    take_markers,
    text_part,
    tie_to_call,
    tools_in_history,
)
from keepwarm.formats.blocks import Block, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.document import Document, Json, Path, closed, is_string, objects
from keepwarm.formats.openai import (
    PLAIN_TEXT,
    SEPARATORS,
    SYSTEM_ROLES,
    OpenAIStyle,
    content_parts,
    message_runs,
    takes_late_system,
    tool_part,
)
from keepwarm.formats.reply import Fee, Reply, cost_in_event, count, dig
from keepwarm.providers.rules import Control, Endpoint, Rules

_SEPARATORS = (
    *SEPARATORS,
    Separator("reasoning.effort", Section.TOOLS, slot=Section.MESSAGES),
    Separator("text.format", Section.SYSTEM, (PLAIN_TEXT,), slot=Section.MESSAGES),
    Separator("text.verbosity", Section.TOOLS, slot=Section.MESSAGES),
)
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_MISS_REASONS = {
    "model_changed": ("model_changed", "model"),
    "tools_changed": ("tools_changed", "tools"),
    "input_changed": ("history_changed", "input"),
    "context_compacted": ("compaction", "input"),
    "prompt_cache_key_changed": ("settings_changed", "prompt_cache_key"),
    "text_format_changed": ("settings_changed", "text.format"),
    "reasoning_effort_changed": ("settings_changed", "reasoning.effort"),
    "verbosity_changed": ("settings_changed", "text.verbosity"),
    "service_tier_changed": ("settings_changed", "service_tier"),
}
_FEES = {
    "web_search_call": Fee.WEB_SEARCH,
    "file_search_call": Fee.FILE_SEARCH,
    "code_interpreter_call": Fee.CONTAINER,
    "image_generation_call": Fee.IMAGE_GENERATION,
}
_OPENING = ("response.created", "response.queued", "response.in_progress", "keepalive")
_TERMINAL = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class OpenAIResponses(OpenAIStyle):
    name = "openai-responses"
    separators = _SEPARATORS
    text_type = "input_text"
    limit_fields = ("max_output_tokens",)
    input_name = "input"
    output_name = "output"
    turns_field = "input"
    writer_name = "ResponsesWriter"
    url_path = "/responses"
    stored_path = re.compile(r"/responses/(?!(?:compact|input_tokens)(?:/|$))([^/]+)(?:/cancel)?$")

    def serves(self, path: str) -> bool:
        return path.endswith(("/responses", "/responses/compact"))

    def editable(self, path: str) -> bool:
        return not path.endswith("/compact")

    def recognises(self, request: Json) -> bool:
        return "input" in request or ("instructions" in request and "messages" not in request)

    def runs(self, document: Document, rules: Rules) -> list[Run]:
        runs = [Run(Section.TOOLS, ("tools",), *document.items("tools"))]
        if rules.caches_instructions:
            runs.append(Run(Section.SYSTEM, ("instructions",), *document.items("instructions")))
        return runs + message_runs(document, "input")

    def parts(self, run: Run, item: Any) -> Iterator[Part]:
        if run.section is Section.TOOLS:
            yield tool_part(item)
        elif isinstance(item, str):
            part = text_part(item, None, "system" if run.section is Section.SYSTEM else "user")
            part.markable = False  # `instructions`, or a bare `input`, has no parts to mark
            yield part
        else:
            for part in self._item_parts(item):
                yield tie_to_call(part, item.get("call_id"), item.get("caller"))

    def _item_parts(self, item: dict[str, Any]) -> list[Part]:
        name = item.get("type") or "message"
        if name == "message" and "role" in item:
            role = "system" if item["role"] in SYSTEM_ROLES else str(item["role"])
            parts = content_parts(item.get("content"), role, self.text_type)
            for part in parts:
                part.markable &= role != "assistant"
            return parts or [Part(Kind.OTHER, role=role)]
        if name in _OUTPUTS and (parts := content_parts(item.get("output"), "tool", "input_text")):
            parts[0].frame = item.get("call_id")
            return parts
        kind = Kind.THINKING if name == "reasoning" else Kind.OTHER
        role = "tool" if str(name).endswith("_output") else str(item.get("role", "assistant"))
        markers = take_markers(item)
        return [Part(Kind.TOOL_CALL if name in _CALLS else kind, item, None, role, False, markers)]

    def accepts(self, block: Block, rules: Rules) -> bool:
        return rules.control is Control.BREAKPOINTS and super().accepts(block, rules)

    def can_split(self, request: Request, index: int, rules: Rules) -> bool:
        if _is_bare_input(request, index):
            return rules.control is Control.BREAKPOINTS
        return super().can_split(request, index, rules)

    def split(
        self, document: Document, request: Request, index: int, pieces: list[str]
    ) -> Document:
        if not _is_bare_input(request, index):
            return super().split(document, request, index, pieces)
        content = list(map(self.text_block, pieces))
        return document.set(("input",), [{"type": "message", "role": "user", "content": content}])

    def continues(self, document: Document) -> str | None:
        conversation = document.get("conversation")
        found = document.get("previous_response_id") or dig(conversation, "id") or conversation
        return str(found) if found else None

    def stores_reply(self, document: Document) -> bool:
        return True

    def content_path(self, run: Run, block: Block) -> Path | None:
        if run.section is Section.TOOLS or run.bare:
            return None
        return (*run.item_path(block), "output" if block.role == "tool" else "content")

    def ask_diagnosis(self, document: Document, previous: str | None) -> Document:
        field = "prompt_cache_options", "comparison_response_id"
        return document.set(field, previous) if previous and not document.get(*field) else document

    def uncached_bytes(self, document: Document, rules: Rules) -> int:
        return 0 if rules.caches_instructions else len(str(document.get("instructions") or ""))

    def has_server_tools(self, document: Document) -> bool:
        later = tools_in_history(document, "input", b'"additional_tools"', b'"tool_search_output"')
        return super().has_server_tools(document) or any_server_tool(t.get("type") for t in later)

    def note_place(self, request: Request, endpoint: Endpoint, rules: Rules) -> NotePlace | None:
        if takes_late_system(endpoint):
            return NotePlace.SYSTEM
        last = request.blocks[-1]
        is_message = last.role == "user" and last.kind is not Kind.OTHER
        return NotePlace.BLOCK if is_message else NotePlace.USER

    def note_message(self, document: Document, role: str, note: str) -> Json:
        role = "developer" if role == "system" else role
        return super().note_message(document, role, note) | {"type": "message"}

    def with_listed_turns(self, document: Document) -> Document:
        if not is_string(text := document.node("input")):
            return document
        return document.set(("input",), [{"type": "message", "role": "user", "content": text}])

    def cheapest(self, document: Document, profile: str, rules: Rules) -> Cheapest | None:
        if document.get("conversation"):
            return None  # whatever is sent is added to it
        if b'"compaction_trigger"' in bytes(closed(document.node("input"))):
            return None
        document = document.set(("store",), False)
        cheap = limited(document, ("max_output_tokens",), FEW_TOKENS)
        if profile == "openai" and rules.control is Control.BREAKPOINTS:
            return Cheapest(cheap.document.set(("prompt_cache_options", "prewarm"), True), 0)
        return cheap

    def probe(self, system: str, turns: list[Json], marked: bool) -> Json:
        return {"input": [self.message("system", system), *turns], "store": False}

    def is_opening(self, event: dict[str, Any]) -> bool:
        return event.get("type") in _OPENING

    def observe(self, reply: Reply, event: dict[str, Any]) -> None:
        name = event.get("type")
        response = event.get("response") if name else event
        if not isinstance(response, dict):
            return
        reply.merge(response.get("usage"))
        reply.describe(
            id=response.get("id"), model=response.get("model"), tier=response.get("service_tier")
        )
        reply.background = reply.background or response.get("background") is True
        reply.running = response.get("status") in ("queued", "in_progress")
        diagnosis = response.get("prompt_cache_diagnostics")
        if found := _MISS_REASONS.get(str(dig(diagnosis, "reason"))):
            reply.miss_reason = (*found, count(diagnosis, "cache_missed_tokens") or 0)
        reply.cost = cost_in_event(response) or reply.cost
        if response.get("usage"):
            reply.fees = fees_in(response)
        if name in _TERMINAL:
            reply.complete = reply.ended = True
        # The client runs every tool whose call has a `call_id`; the server ran the others.
        reply.server_tools |= any(
            str(dig(item, "type")).endswith("_call") and not dig(item, "call_id")
            for item in response.get("output") or ()
        )


def fees_in(response: Json) -> dict[str, int]:
    uses = Counter[str]()
    for item in objects(response.get("output")):
        fee = _FEES.get(str(item.get("type")))
        if dig(item, "environment", "type") == "container_reference":  # a hosted shell
            fee = Fee.CONTAINER
        reads_a_page = dig(item, "action", "type") in ("open_page", "find_in_page", "find")
        if fee and not reads_a_page and item.get("status") != "failed":
            uses[fee] += 1
    if (billable := count(response, "tool_usage.web_search.num_requests")) is not None:
        uses[Fee.WEB_SEARCH] = billable
    if count(response, "tool_usage.image_gen.total_tokens"):
        uses[Fee.IMAGE_GENERATION] = uses[Fee.IMAGE_GENERATION] or 1
    tools = [str(tool.get("type")) for tool in objects(response.get("tools"))]
    if any(tool.startswith("web_search_preview") for tool in tools):
        uses[Fee.WEB_SEARCH_PREVIEW] = uses.pop(Fee.WEB_SEARCH, 0)
    return dict(uses)


def _is_bare_input(request: Request, index: int) -> bool:
    return request.blocks[index].role == "user" and is_string(request.document.node("input"))
