"""Anthropic Messages: direct, on Vertex and through Bedrock's InvokeModel."""

from collections.abc import Iterator

from msgspec.json import encode

from keepwarm.bounded import Bounded
from keepwarm.simulator.prompt import MEDIA_TOKENS, Block, Json, Prompt, Refusal, listed, without
from keepwarm.simulator.wire import markers
from keepwarm.simulator.wire.answer import THOUGHT, Answer, Request, words

COUNT_FIELD = "input_tokens"
WEB_TOOLS = ("web_search", "web_fetch")
BINDING_BETA = "thinking-binding-controls"

KEPT_REPLIES = 1000
FIXED_AT_CREATE = ("system", "tools", "cache_control")


def read(request: Request, prompt: Prompt) -> None:
    body = request.body
    _read_tools(body.get("tools") or [], prompt)
    system_settings = prompt.setting(body.get("speed"), output_format(body))
    for index, part in enumerate(listed(body.get("system") or None)):
        _read_block(prompt, "system", part, f"system.{index}")

    choice = {"type": "auto"} | (body.get("tool_choice") or {})
    if choice["type"] in ("any", "tool"):
        prompt.force(choice.get("name"))
    message_settings = prompt.open_messages(
        choice["type"],
        choice.get("name"),
        bool(choice.get("disable_parallel_tool_use")),
        *read_reasoning(request, prompt, body),
    )
    messages = body["messages"]
    if not messages:
        raise Refusal("messages: at least one message is required")
    _check_code_calls(messages)
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "system":
            _check_system_message(prompt, messages, index)
        for place, part in enumerate(listed(message["content"])):
            _read_block(prompt, role, part, f"messages.{index}.content.{place}")
            if part["type"] == "tool_addition":
                _load_tools(request, prompt, [part["tool"]])
            elif part["type"] == "tool_result":
                _load_tools(request, prompt, listed(part.get("content") or None))
            if part["type"] == "image":
                message_settings.label = "with images"
            elif part["type"] == "document" and (part.get("citations") or {}).get("enabled"):
                system_settings.label = "with citations"

    if request.route.aws and body.get("cache_control") is not None:
        raise Refusal("cache_control: Extra inputs are not permitted")
    markers.top_level(prompt, body.get("cache_control"))
    markers.check_all(prompt)
    if not request.route.counts:
        _read_max_tokens(request, prompt)


def output_format(fields: Json) -> object:
    return (fields.get("output_config") or {}).get("format") or fields.get("output_format")


def read_reasoning(request: Request, prompt: Prompt, fields: Json) -> tuple[object, object]:
    """Note whether Claude thinks; the settings that its cached messages depend on."""
    thinking = fields.get("thinking") or {}
    prompt.thinks = thinking.get("type") in ("enabled", "adaptive")
    if binding := thinking.get("block_binding"):
        betas = [request.headers.get("anthropic-beta", ""), *fields.get("anthropic_beta", ())]
        if not any(BINDING_BETA in beta for beta in betas):
            raise Refusal("thinking.block_binding: Extra inputs are not permitted")
        prompt.drops_unbound_thinking = binding.get("prefix_mismatch_behavior") == "drop_block"
    effort = (fields.get("output_config") or {}).get("effort")
    return without(thinking, "block_binding") if prompt.thinks else None, effort


def _load_tools(request: Request, prompt: Prompt, parts: list[Json]) -> None:
    """A deferred tool is paid for where it is referred to."""
    names = [p.get("tool_name") or p["name"] for p in parts if p["type"] == "tool_reference"]
    for tool in (request.body.get("tools") or ()) if names else ():
        if tool.get("defer_loading") and tool.get("name") in names:
            prompt.blocks[-1].tokens += len(encode(tool)) / prompt.rates.tools


def _read_tools(tools: list[Json], prompt: Prompt) -> None:
    web: list[Block] = []
    for index, tool in enumerate(tools):
        marker = tool.get("cache_control")
        if tool.get("defer_loading"):
            if marker is not None:
                raise Refusal(f"tools.{index}: a tool with defer_loading cannot have cache_control")
            continue
        block = prompt.tool(tool.get("name", ""), without(tool, "cache_control"))
        markers.cache_control(prompt, block, marker, f"tools.{index}")
        if (tool.get("type") or "").startswith(WEB_TOOLS):
            web.append(prompt.blocks.pop())
    # Switching these on or off keeps the entry for the other tools.
    prompt.blocks += web


def _read_block(prompt: Prompt, role: str, part: Json, path: str) -> None:
    kind = part["type"]
    if kind == "text":
        block = prompt.text(role, part["text"])
    elif kind == "tool_use":
        call = {"type": kind, "id": part["id"], "name": part["name"], "input": part["input"]}
        block = prompt.data("call", role, call)
    elif kind == "tool_result":
        block = _read_result(prompt, part, path)
    elif kind in ("thinking", "redacted_thinking"):
        block = prompt.thinking(part.get("thinking") or part.get("data"), part.get("signature"))
    elif kind == "document" and part["source"].get("type") in ("text", "content"):
        block = prompt.add("other", role, encode(without(part, "cache_control"), order="sorted"))
    elif kind in ("image", "document"):
        block = prompt.media(role, without(part, "cache_control"))
    else:
        block = prompt.data("other", role, dict(sorted(without(part, "cache_control").items())))
    if "cache_control" in part:
        markers.cache_control(prompt, block, part["cache_control"], path)


def _read_result(prompt: Prompt, part: Json, path: str) -> Block:
    label = f"result {part['tool_use_id']} {bool(part.get('is_error'))}"
    content = part.get("content") or ""
    if isinstance(content, str):
        return prompt.add("result", label, content.encode())
    block = prompt.add("result", label, b"")
    pieces = []
    for index, inner in enumerate(content):
        if inner["type"] == "text":
            piece = inner["text"].encode()
        else:
            piece = encode(without(inner, "cache_control"), order="sorted")
        is_media = inner["type"] in ("image", "document")
        block.tokens += MEDIA_TOKENS if is_media else len(piece) / prompt.rates.prose
        pieces.append(piece)
        markers.cache_control(prompt, block, inner.get("cache_control"), f"{path}.content.{index}")
    block.content = b"\0".join(pieces)
    return block


def _check_code_calls(messages: list[Json]) -> None:
    parts = [part for message in messages for part in listed(message["content"])]
    made_by_code = {
        part["id"]
        for part in parts
        if part["type"] == "tool_use"
        and (part.get("caller") or {}).get("type", "").startswith("code_execution")
    }
    for part in parts if made_by_code else ():
        if part.get("cache_control") and part.get("tool_use_id", part.get("id")) in made_by_code:
            raise Refusal("A call made by code execution, or its result, cannot have cache_control")


def _check_system_message(prompt: Prompt, messages: list[Json], index: int) -> None:
    path, message = f"messages.{index}", messages[index]
    if not prompt.rules.system_messages:
        raise Refusal(f"{path}: this model does not take the role 'system' in messages")
    before = next((m for m in reversed(messages[:index]) if m["role"] != "system"), None)
    after = next((m for m in messages[index:] if m["role"] != "system"), None)
    follows_input = before is not None and (
        before["role"] == "user" or listed(before["content"])[-1]["type"].endswith("_tool_result")
    )
    if not follows_input or (after is not None and after["role"] != "assistant"):
        raise Refusal(
            f"{path}: a system message must follow a user turn, and either come before an "
            "assistant turn or end the list"
        )
    marked = any(part.get("cache_control") for part in listed(message["content"]))
    if marked and message.get("clear_at") == "next_user_message":
        raise Refusal(f"{path}: a system message with clear_at cannot have cache_control")


def _read_max_tokens(request: Request, prompt: Prompt) -> None:
    body = request.body
    if body.get("max_tokens") is None or body["max_tokens"] < 0:
        raise Refusal("max_tokens: a number of 0 or more is required")
    prompt.warms_only = body["max_tokens"] == 0
    conflicts = {
        "stream": request.streams,
        "thinking.type 'enabled'": (body.get("thinking") or {}).get("type") == "enabled",
        "output_config.format": output_format(body),
        "a forced tool_choice": (body.get("tool_choice") or {}).get("type") in ("any", "tool"),
    }
    for name, present in conflicts.items():
        if present and prompt.warms_only:
            raise Refusal(f"max_tokens: 0 cannot be used with {name}")


def whole(request: Request, answer: Answer) -> Json:
    content: list[Json] = []
    if answer.signature:
        content.append({"type": "thinking", "thinking": THOUGHT, "signature": answer.signature})
    if answer.text:
        content.append({"type": "text", "text": answer.text})
    for call_id, call in answer.calls_with_ids("toolu_"):
        content.append(
            {"type": "tool_use", "id": call_id, "name": call.name, "input": call.arguments}
        )
    stop = "max_tokens" if request.body["max_tokens"] == 0 else "end_turn"
    return {
        "id": answer.id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": content,
        "stop_reason": "tool_use" if answer.calls else stop,
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.bill.uncached,
            "cache_creation_input_tokens": answer.bill.cache_write,
            "cache_read_input_tokens": answer.bill.cache_read,
            "cache_creation": {
                f"ephemeral_{ttl}_input_tokens": answer.written(ttl) for ttl in ("5m", "1h")
            },
            "output_tokens": answer.bill.output,
        },
    }


def events(request: Request, answer: Answer) -> Iterator[Json]:
    message = whole(request, answer)
    usage = message["usage"]
    opening = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | opening}
    for index, block in enumerate(message["content"]):
        empty, deltas = _split(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": message["stop_reason"], "stop_sequence": None},
        "usage": without(usage, "cache_creation"),
    }
    yield {"type": "message_stop"}


def _split(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a streamed block starts without, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": w} for w in words(block["text"])]
    if block["type"] == "thinking":
        return {"thinking": "", "signature": ""}, [
            {"type": "thinking_delta", "thinking": block["thinking"]},
            {"type": "signature_delta", "signature": block["signature"]},
        ]
    arguments = encode(block["input"]).decode()
    return {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]


def error(refusal: Refusal) -> Json:
    return {"type": "error", "error": {"type": "invalid_request_error", "message": str(refusal)}}


class Threads:
    """Message threads, where a request names a reply and sends only what follows it."""

    def __init__(self) -> None:
        self._held: Bounded[tuple[object, str], Json] = Bounded(KEPT_REPLIES)

    def whole(self, account: object, body: Json) -> Json:
        """The request as it would be with no thread."""
        thread = body.get("thread") or {}
        if thread.get("type") != "continue":
            return body
        held = self._held.get((account, thread["previous_message_id"]))
        if held is None:
            raise Refusal("thread.previous_message_id: no such thread", 404)
        messages = [*held["messages"], *body["messages"]]
        return without(body, *FIXED_AT_CREATE) | held | {"messages": messages}

    def keep(self, account: object, body: Json, reply: Json) -> None:
        """Markers stay on the system text and the tools, but not on messages."""
        messages = [
            message | {"content": [without(b, "cache_control") for b in listed(message["content"])]}
            for message in body["messages"]
        ]
        messages.append({"role": "assistant", "content": reply["content"]})
        fixed = {field: body[field] for field in FIXED_AT_CREATE if field in body}
        self._held.put((account, reply["id"]), fixed | {"messages": messages})
