"""Bedrock Converse, where a marker is a list element of its own."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar
from urllib.parse import unquote

from keepwarm.formats.anthropic import claude_note_place, observe_edits
from keepwarm.formats.base import (
    Cheapest,
    Dialect,
    NotePlace,
    any_server_tool,
    blocks_in,
    lifetime_of,
    limited,
    text_part,
    tie_to_call,
    tool_types,
)
from keepwarm.formats.blocks import IMAGES, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.document import Document, Json, Path, objects
from keepwarm.formats.reply import Counts, Fee, Reply, count, dig
from keepwarm.providers.rules import Endpoint, Rules

_BLOCKS = {
    "toolSpec": (Kind.TOOL, True),
    "systemTool": (Kind.TOOL, False),
    "image": (Kind.IMAGE, True),
    "toolUse": (Kind.TOOL_CALL, True),
    "toolResult": (Kind.TOOL_RESULT, True),
    "reasoningContent": (Kind.THINKING, False),
}
_SIGNATURE = ("reasoningContent", "reasoningText", "signature")
_CLAUDE = "additionalModelRequestFields"  # holds fields of Claude's own format
_SEPARATORS = (
    Separator("outputConfig.textFormat", Section.SYSTEM),
    Separator(f"{_CLAUDE}.output_config.format", Section.SYSTEM),
    Separator(
        "toolConfig.toolChoice",
        Section.SYSTEM,
        only=lambda rules: rules.tool_choice_precedes_system,
        slot=Section.MESSAGES,
    ),
    Separator(f"{_CLAUDE}.thinking", Section.MESSAGES, slot=Section.MESSAGES),
    Separator(f"{_CLAUDE}.output_config.effort", Section.MESSAGES, slot=Section.MESSAGES),
    Separator("outputConfig.effort", Section.MESSAGES),
    Separator(IMAGES, Section.MESSAGES, slot=Section.MESSAGES),
)


class Converse(Dialect):
    name = "converse"
    separators = _SEPARATORS
    text_type = None
    limit_fields = ("inferenceConfig.maxTokens",)
    takes_edits = probes_markers = True
    tools_path = ("toolConfig", "tools")
    writer_name = "ConverseWriter"
    thinking_path = ("additionalModelRequestFields", "thinking")
    url_path = "/model/{}/converse"
    streamed_paths: ClassVar = {"/converse-stream": "/converse"}
    error_names: ClassVar = {
        400: "ValidationException",
        401: "AccessDeniedException",
        402: "ServiceQuotaExceededException",
        403: "AccessDeniedException",
        404: "ResourceNotFoundException",
        500: "ServiceUnavailableException",
    }

    def serves(self, path: str) -> bool:
        return path.endswith(("/converse", "/converse-stream")) and "/model/" in path

    def recognises(self, request: Json) -> bool:
        untyped = any("type" not in block for block in blocks_in(request))
        return untyped or bool(request.keys() & {"inferenceConfig", "toolConfig", "modelId"})

    def model_in(self, path: str) -> str | None:
        return unquote(path.partition("/model/")[2].rpartition("/")[0])

    def parts(self, run: Run, item: Any) -> Iterator[Part]:
        if run.section is Section.MESSAGES:
            for index, block in enumerate(item["content"]):
                yield _part(block, index, str(item.get("role")))
        else:
            yield _part(item, None, "system" if run.section is Section.SYSTEM else "")

    def signature_of(self, thinking: Part) -> str:
        return str(dig(thinking.value, *_SIGNATURE))

    def has_server_tools(self, document: Document) -> bool:
        if any("systemTool" in tool for tool in document.get(*self.tools_path) or ()):
            return True
        return any_server_tool(tool_types(document, "additionalModelRequestFields", "tools"))

    def mark(
        self, document: Document, request: Request, index: int, ttl: str | None, rules: Rules
    ) -> Document:
        document, holder, place = self._listed(document, request, index)
        point = {"type": "default", "ttl": ttl} if ttl else {"type": "default"}
        return document.splice(holder, place + 1, place + 1, [{"cachePoint": point}])

    def marker_path(self, request: Request, index: int) -> Path:
        *holder, place = self.path(request, index)
        return (*holder, int(place) + 1, "cachePoint")

    def note_place(self, request: Request, endpoint: Endpoint, rules: Rules) -> NotePlace | None:
        return claude_note_place(request, rules)

    def cheapest(self, document: Document, profile: str, rules: Rules) -> Cheapest:
        if isinstance(guardrail := document.get("guardrailConfig"), dict):
            guardrail.pop("streamProcessingMode", None)
            document = document.set(("guardrailConfig",), guardrail)
        thinking = document.get("additionalModelRequestFields", "thinking")
        return limited(document, ("inferenceConfig", "maxTokens"), 1, thinking)

    def probe(self, system: str, turns: list[Json], marked: bool) -> Json:
        point = {"cachePoint": {"type": "default"}}
        return {"system": [{"text": system}, *[point] * marked], "messages": turns}

    def usual_provider(self, model: str) -> str | None:
        return "bedrock"

    def refusal(self, status: int, code: str, message: str) -> tuple[dict[str, str], Json]:
        return {"x-amzn-errortype": self._error_name(status)}, {"message": message}

    def is_opening(self, event: dict[str, Any]) -> bool:
        return "role" in event

    def observe(self, reply: Reply, event: dict[str, Any]) -> None:
        reply.merge(event.get("usage"))
        if passed_on := event.get("additionalModelResponseFields"):
            observe_edits(reply, passed_on)
        reply.sign(dig(event, "delta", "reasoningContent", "signature"))
        for block in objects(dig(event, "output", "message", "content")):
            reply.sign(dig(block, *_SIGNATURE))
        reply.describe(
            model=dig(event, "trace", "promptRouter", "invokedModelId"),
            tier=dig(event, "serviceTier", "type"),
        )
        blocks = objects(dig(event, "output", "message", "content") or [event.get("start")])
        if any(dig(block, "toolUse", "name") == "nova_grounding" for block in blocks):
            reply.charge(Fee.WEB_SEARCH)
        if dig(event, "performanceConfig", "latency") == "optimized":
            reply.service_tier = "optimized"
        if "usage" in event:
            reply.complete = reply.ended = True

    def counts(self, usage: dict[str, Any], headers: Mapping[str, str]) -> Counts | None:
        counted = count(usage, "inputTokens")
        if counted is None:
            return None
        # Converse leaves a count out when it is zero.
        return Counts(
            total_input=counted,
            output=count(usage, "outputTokens") or 0,
            read=count(usage, "cacheReadInputTokens", "cacheReadInputTokenCount") or 0,
            write=count(usage, "cacheWriteInputTokens", "cacheWriteInputTokenCount") or 0,
            write_by_ttl={
                str(detail["ttl"]): count(detail, "inputTokens") or 0
                for detail in usage.get("cacheDetails") or ()
            },
        ).settled(is_gross=False, total=count(usage, "totalTokens"))


def _part(block: dict[str, Any], index: int | None, role: str) -> Part:
    if (ttl := lifetime_of(block.get("cachePoint"))) is not None:
        return Part(None, markers=(ttl,))
    if "text" in block:
        return text_part(block["text"], index, role)
    if "document" in block:
        # Bedrock refuses a cache point after any other format.
        return Part(Kind.DOCUMENT, block, index, role, dig(block, "document", "format") == "pdf")
    kind, markable = _BLOCKS.get(next(iter(block), ""), (Kind.OTHER, False))
    part = Part(kind, block, index, role, markable, name=str(dig(block, "toolSpec", "name") or ""))
    use = block.get("toolUse") or block.get("toolResult")
    return tie_to_call(part, dig(use, "toolUseId"), dig(use, "caller"))
