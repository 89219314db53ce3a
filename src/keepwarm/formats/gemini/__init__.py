"""Gemini generateContent. Its implicit cache takes no marker, so only `stabilize` edits it."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar
from urllib.parse import unquote

from msgspec import json

from keepwarm.formats.base import Cheapest, Dialect, NotePlace, limited
from keepwarm.formats.blocks import Block, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.document import Document, Json, Path, objects, opened
from keepwarm.formats.reply import MEDIA_KINDS, Counts, Fee, Reply, count, dig
from keepwarm.providers.rules import Endpoint, Rules

# The API takes every field in camel case and in snake case.
_KINDS = {
    "functionCall": Kind.TOOL_CALL,
    "function_call": Kind.TOOL_CALL,
    "functionResponse": Kind.TOOL_RESULT,
    "function_response": Kind.TOOL_RESULT,
    "inlineData": Kind.DOCUMENT,
    "inline_data": Kind.DOCUMENT,
    "fileData": Kind.DOCUMENT,
    "file_data": Kind.DOCUMENT,
}
_DETAILS = {
    "input": "promptTokensDetails",
    "read": "cacheTokensDetails",
    "output": "candidatesTokensDetails",
}
_SEPARATORS = (
    Separator("toolConfig", Section.MESSAGES, slot=Section.MESSAGES),
    Separator("tool_config", Section.MESSAGES, slot=Section.MESSAGES),
)


def _in_config(*names: str) -> tuple[str, ...]:
    return tuple(
        f"{at}.{name}" for at in ("generationConfig", "generation_config") for name in names
    )


class Gemini(Dialect):
    name = "gemini"
    separators = _SEPARATORS
    text_type = None
    limit_fields = _in_config("maxOutputTokens", "max_output_tokens")
    choices_fields = _in_config("candidateCount", "candidate_count")
    takes_edits = groups_tools = offers_tokens = True
    system_fields = ("system_instruction", "systemInstruction")
    turns_field = "contents"
    content_field = "parts"
    writer_name = "GeminiWriter"
    tier_header = "x-gemini-service-tier"
    url_path = "/v1beta/models/{}:generateContent"
    streamed_paths: ClassVar = {":streamGenerateContent": ":generateContent"}
    error_names: ClassVar = {
        400: "INVALID_ARGUMENT",
        401: "UNAUTHENTICATED",
        402: "RESOURCE_EXHAUSTED",
        403: "PERMISSION_DENIED",
        404: "NOT_FOUND",
        500: "UNAVAILABLE",
    }

    def serves(self, path: str) -> bool:
        return path.endswith((":generateContent", ":streamGenerateContent"))

    def recognises(self, request: Json) -> bool:
        return bool(request.keys() & {"contents", "systemInstruction"})

    def model_in(self, path: str) -> str | None:
        return unquote(path.rpartition("/")[2].rpartition(":")[0])

    def parts(self, run: Run, item: Any) -> Iterator[Part]:
        if run.section is Section.TOOLS:
            declared = item.pop("functionDeclarations", None) or item.pop(
                "function_declarations", ()
            )
            for index, tool in enumerate(declared or ()):
                yield Part(Kind.TOOL, tool, index, name=str(tool.get("name")))
            if item:
                yield Part(Kind.TOOL, item, name=str(next(iter(item))))
            return
        role = "assistant" if item.get("role") == "model" else "user"
        role = "system" if run.section is Section.SYSTEM else role
        parts = item.get("parts") or []
        for index, part in enumerate(parts if isinstance(parts, list) else [parts]):
            if part.get("thought") and "text" in part:
                yield Part(Kind.THINKING, part, index, role)
            elif "text" in part:
                yield Part(Kind.TEXT, part["text"], index, role)
            else:
                kind = next((_KINDS[key] for key in part if key in _KINDS), Kind.OTHER)
                yield Part(kind, part, index, role)

    def continues(self, document: Document) -> str | None:
        found = document.get("cachedContent") or document.get("cached_content")
        return str(found) if found else None

    def content_path(self, run: Run, block: Block) -> Path | None:
        holder = "functionDeclarations" if run.section is Section.TOOLS else "parts"
        return (*run.item_path(block), holder)

    def has_server_tools(self, document: Document) -> bool:
        declared = {"functionDeclarations", "function_declarations"}
        return any(json.decode(tool).keys() - declared for tool in document.items("tools")[0])

    def note_place(self, request: Request, endpoint: Endpoint, rules: Rules) -> NotePlace | None:
        listed = isinstance(opened(request.document.node("contents", -1, "parts")), list)
        is_result = request.blocks[-1].kind is Kind.TOOL_RESULT
        return NotePlace.BLOCK if listed and not is_result else NotePlace.USER

    def cheapest(self, document: Document, profile: str, rules: Rules) -> Cheapest:
        key = "generation_config" if "generation_config" in document else "generationConfig"
        dropped = ("max_output_tokens", "candidateCount", "candidate_count")
        config = {name: v for name, v in (document.get(key) or {}).items() if name not in dropped}
        return limited(document.set((key,), config), (key, "maxOutputTokens"), 1)

    def probe(self, system: str, turns: list[Json], marked: bool) -> Json:
        return {"systemInstruction": {"parts": [{"text": system}]}, "contents": turns}

    def message(self, role: str, text: str) -> Json:
        return super().message("model" if role == "assistant" else role, text)

    def body_from(self, arguments: Json) -> Json:
        body = {name: value for name, value in arguments.items() if name != "model"}
        if isinstance(body.get("config"), dict):
            for name, value in body.pop("config").items():
                body[name.replace("system_instruction", "systemInstruction")] = value
        return body

    def streamed(self, url: str, body: Json) -> tuple[str, Json]:
        return super().streamed(url, body)[0] + "?alt=sse", body

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def usual_provider(self, model: str) -> str | None:
        return "gemini"

    def refusal(self, status: int, code: str, message: str) -> tuple[dict[str, str], Json]:
        error = {"code": status, "message": message, "status": self._error_name(status)}
        return {}, {"error": error}

    def observe(self, reply: Reply, event: dict[str, Any]) -> None:
        reply.merge(event.get("usageMetadata"))
        traffic = str(reply.usage.get("trafficType", "")).removeprefix("ON_DEMAND_")
        reply.describe(
            id=event.get("responseId"),
            model=event.get("modelVersion"),
            tier=reply.usage.get("serviceTier") or traffic,
        )
        candidates = event.get("candidates") or ()
        for candidate in candidates:
            if grounding := candidate.get("groundingMetadata"):
                _note_grounding(reply, grounding)
        stopped = any(one.get("finishReason") for one in candidates)
        reply.several |= any(one.get("index") for one in candidates)
        counted = dig(event, "usageMetadata", "candidatesTokenCount") is not None
        reply.ended |= stopped and counted and not reply.several
        reply.complete |= stopped or bool(dig(event, "promptFeedback", "blockReason"))

    def bill(
        self, reply: Reply, headers: Mapping[str, str], request: Document | None = None
    ) -> Counts | None:
        if request is not None and self.continues(request):
            reply.charge(Fee.CACHE_STORAGE)
        return super().bill(reply, headers, request)

    def counts(self, usage: dict[str, Any], headers: Mapping[str, str]) -> Counts | None:
        prompt = count(usage, "promptTokenCount")
        if prompt is None:
            return None
        # Gemini leaves a count out when it is zero. What its own tools fetch is billed as input.
        fetched = count(usage, "toolUsePromptTokenCount") or 0
        output = (
            count(usage, name) or 0 for name in ("candidatesTokenCount", "thoughtsTokenCount")
        )
        return Counts(
            total_input=prompt + fetched,
            output=sum(output),
            read=count(usage, "cachedContentTokenCount") or 0,
            server_tools=bool(fetched),
            media=media_in(usage, _DETAILS, "tokenCount"),
        ).settled(is_gross=True, total=count(usage, "totalTokenCount"))


def _note_grounding(reply: Reply, grounding: Json) -> None:
    """Google bills the queries that are distinct and not empty."""
    sources = {kind for chunk in objects(grounding.get("groundingChunks")) for kind in chunk}
    queries = sum(
        len(set(filter(None, grounding.get(name) or ())))
        for name in ("webSearchQueries", "imageSearchQueries")
    )
    if "maps" in sources or grounding.get("googleMapsWidgetContextToken"):
        reply.charge(Fee.MAPS)
    if "web" in sources or "maps" not in sources:  # Maps lists its queries in the same place
        reply.charge(Fee.WEB_SEARCH, queries or int("web" in sources))
    if grounding.get("retrievalQueries"):
        reply.charge(Fee.OTHER)


def media_in(usage: Json, details: dict[str, str], tokens_field: str) -> dict[str, int]:
    """`details` names, for each bucket, the field that lists its tokens by modality."""
    return {
        f"{bucket}_{kind}": tokens
        for bucket, name in details.items()
        for detail in usage.get(name) or ()
        if (kind := str(dig(detail, "modality")).lower()) in MEDIA_KINDS
        and (tokens := count(detail, tokens_field))
    }
