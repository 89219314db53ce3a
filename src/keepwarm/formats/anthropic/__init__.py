"""Anthropic Messages: direct, on Vertex, and through Bedrock's InvokeModel."""

from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import unquote

from msgspec.structs import replace

from keepwarm.formats.base import (
    Cheapest,
    Dialect,
    NotePlace,
    any_server_tool,
    blocks_in,
    limited,
    marked_text,
    take_markers,
    text_part,
    tie_to_call,
    tools_in_history,
)
from keepwarm.formats.blocks import IMAGES, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.document import Document, Json, objects
from keepwarm.formats.reply import Counts, Fee, Reply, by_lifetime, cost_in_event, count, dig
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

# In any other category, a refusal that comes before any output is free.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_OPENING_OUTPUT = 1  # the tokens that a stream reports before it has any content
_ANYWHERE = ("", "global", "not_available")
_SAMPLING = ("message", "fallback_message")
_RUNS_CODE = ("code_execution", "bash_code_execution", "text_editor_code_execution")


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
        _observe_charges(reply, event)
        observe_edits(reply, message)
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

    def counts(self, usage: Json, headers: Mapping[str, str]) -> Counts | None:
        counts = _counts(usage) or _invocation_counts(usage, headers)
        if counts is None:
            return None
        turns, used = objects(usage.get("iterations")), usage.get("server_tool_use") or {}
        counts.server_tools = len(turns) > 1 or any(used.values())
        if searches := count(used, "web_search_requests"):
            counts.fees[Fee.WEB_SEARCH] = searches
        # These inner turns are billed, but are left out of the top-level numbers.
        for turn in turns:
            if (inner := _counts(turn)) is None:
                continue
            if turn.get("type") == "compaction":
                _add(counts, inner)
            elif turn.get("type") == "advisor_message":
                _add_to(counts.other_models, str(turn.get("model")), inner)
        return counts

    def bill(
        self, reply: Reply, headers: Mapping[str, str], request: Document | None = None
    ) -> Counts | None:
        counts = super().bill(reply, headers, request)
        return counts and _as_billed(counts, reply, request)


def observe_edits(reply: Reply, message: Any) -> None:
    """Note what the server says that it left out of the prompt."""
    if edits := objects(dig(message, "context_management", "applied_edits")):
        cleared = (count(edit, "cleared_input_tokens") or 1 for edit in edits)
        reply.left_out["context_management"] = sum(cleared)
    changes = objects(dig(message, "input_transformations"))
    if dropped := sum(change.get("type") == "thinking_dropped" for change in changes):
        reply.left_out["input_transformations"] = dropped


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
    if name == "tool_result":
        match block.get("content"):
            case [{"type": "text", "text": str(text), **more}] if not any(more.values()):
                block["content"] = text  # the model reads one text block as the plain string
    part = Part(kind, block, index, role, markable, markers)
    return tie_to_call(part, block.get("tool_use_id") or block.get("id"), block.get("caller"))


# What a reply is billed: its inner turns, each model's attempt, and its refusals.
# https://platform.claude.com/docs/en/build-with-claude/refusals-and-fallback, 2026-12-31


def _observe_charges(reply: Reply, event: Json) -> None:
    for block in objects(event.get("content") or [event.get("content_block")]):
        reply.has_output = block.get("type") != "fallback"
        if not reply.has_output:
            category = dig(block, "trigger", "category")
            reply.declined[str(dig(block, "from", "model"))] = str(category or "")
            reply.describe(model=dig(block, "to", "model"))
        elif block.get("type") == "server_tool_use" and block.get("name") in _RUNS_CODE:
            reply.charge(Fee.CONTAINER)
    for turn in objects(reply.usage.get("iterations")):
        if turn.get("type") == "fallback_message":
            reply.describe(model=turn.get("model"))
    ending = event.get("delta") or event
    if dig(ending, "stop_reason") == "refusal":
        details = dig(ending, "stop_details") or event.get("stop_details")
        reply.refusal = str(dig(details, "category") or "")
    reply.cost = cost_in_event(event) or reply.cost


def _as_billed(counts: Counts, reply: Reply, request: Document | None) -> Counts:
    region = reply.usage.get("inference_geo") or (request and request.get("inference_geo"))
    if isinstance(region, str) and region.lower() not in _ANYWHERE:
        counts.region = region.lower()
    if count(reply.usage, "server_tool_use.web_fetch_requests") or Fee.WEB_SEARCH in counts.fees:
        counts.fees.pop(Fee.CONTAINER, None)  # code runs free beside the web tools
    counts = _by_attempt(counts, reply)
    if reply.refusal is not None and identify(reply.model or "").family in ("claude", None):
        silent = counts.output <= _OPENING_OUTPUT and not reply.has_output
        counts.waived = silent and reply.refusal not in _BILLED_REFUSALS
    return counts


def _by_attempt(counts: Counts, reply: Reply) -> Counts:
    """After a fallback the top-level numbers are the last attempt's, and may be partly stale."""
    turns = objects(reply.usage.get("iterations"))
    counts.fell_back = bool(reply.declined) or any(t.get("type") == _SAMPLING[1] for t in turns)
    attempts = _attempts(turns, reply)
    if not counts.fell_back and len(attempts) < 2:
        return counts
    if reply.declined and len(attempts) < 2:
        counts.fees[Fee.OTHER.value] = len(reply.declined)  # attempts whose usage never came
    if not attempts:
        return counts
    served, last = attempts.popitem()
    reply.describe(model=served)
    categories = {identify(name).key: category for name, category in reply.declined.items()}
    in_order = iter(reply.declined.values())
    for model, attempt in attempts.items():
        # A block names the model as the caller did, which may be an alias.
        category = categories.get(identify(model).key, next(in_order, ""))
        if attempt.output or category in _BILLED_REFUSALS:
            _add_to(counts.other_models, model, attempt)
    return replace(
        counts,
        total_input=last.total_input,
        output=last.output,
        read=last.read,
        write=last.write,
        write_by_ttl=last.write_by_ttl,
        fell_back=True,
    )


def _attempts(turns: list[Json], reply: Reply) -> dict[str, Counts]:
    """By model, in order. A turn that names none ran on the model of the next one that does."""
    named, model = [], reply.model or ""
    for turn in reversed(turns):
        if turn.get("type") in (*_SAMPLING, "compaction") and (inner := _counts(turn)):
            model = str(turn.get("model") or model)
            named.append((model, inner))
    # Unless nothing else accounts for the model that declined.
    unnamed = turns and turns[0].get("type") == "message" and not turns[0].get("model")
    if unnamed and reply.declined and len(named) > 1 and len(dict(named)) == 1:
        named[-1] = next(iter(reply.declined)), named[-1][1]
    attempts: dict[str, Counts] = {}
    for model, inner in reversed(named):
        _add_to(attempts, model, inner)
    return attempts


def _add_to(by_model: dict[str, Counts], model: str, more: Counts) -> None:
    _add(by_model.setdefault(model, Counts(total_input=0)), more)


def _counts(usage: Any) -> Counts | None:
    counted = count(usage, "input_tokens")
    if counted is None:
        return None
    return Counts(
        total_input=counted,
        output=count(usage, "output_tokens") or 0,
        read=count(usage, "cache_read_input_tokens"),
        write=count(usage, "cache_creation_input_tokens") or 0,
        write_by_ttl=by_lifetime(usage.get("cache_creation"), "ephemeral_", "_input_tokens"),
    ).settled(is_gross=False)


def _invocation_counts(usage: dict[str, Any], headers: Mapping[str, str]) -> Counts | None:
    """Bedrock's own counts, for the other model families that InvokeModel serves."""

    def find(name: str, header: str) -> int | None:
        value = headers.get(f"x-amzn-bedrock-{header}-token-count", "")
        spellings = (f"{name}Tokens", f"{name}TokenCount", f"invocation_metrics.{name}TokenCount")
        return int(value) if value.isdecimal() else count(usage, *spellings)

    return _counts(
        {
            "input_tokens": find("input", "input"),
            "output_tokens": find("output", "output"),
            "cache_read_input_tokens": find("cacheReadInput", "cache-read-input"),
            "cache_creation_input_tokens": find("cacheWriteInput", "cache-write-input"),
        }
    )


def _add(total: Counts, more: Counts) -> None:
    total.total_input += more.total_input
    total.output += more.output
    total.read = (total.read or 0) + (more.read or 0)
    total.write += more.write
    for ttl, tokens in more.write_by_ttl.items():
        total.write_by_ttl[ttl] = total.write_by_ttl.get(ttl, 0) + tokens
