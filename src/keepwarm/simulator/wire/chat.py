"""OpenAI Chat Completions, and the gateways that put other models behind it."""

from collections.abc import Iterator

from keepwarm.providers.rules import Control
from keepwarm.simulator.prompt import Block, Json, Prompt, Refusal, listed, without
from keepwarm.simulator.wire import markers
from keepwarm.simulator.wire.answer import Answer, Request, words

COUNT_FIELD = "input_tokens"
# These send a stream's usage unasked, on the last chunk that has choices.
ALWAYS_STREAM_USAGE = ("openrouter", "deepseek", "mistral", "glm")


def read(request: Request, prompt: Prompt) -> None:
    body = request.body
    markers.openai_options(request, prompt)
    if 0 in (body.get("max_tokens"), body.get("max_completion_tokens")):
        raise Refusal("Invalid 'max_tokens': integer below minimum value. Expected a value >= 1.")
    # Claude keeps its tools and system text when these change; other models keep nothing.
    settings = [body.get(key) for key in ("reasoning_effort", "reasoning", "thinking")]
    settings.append(body.get("parallel_tool_calls") is False)
    is_claude = prompt.rules.control is Control.MARKERS
    if not is_claude:
        prompt.setting(settings, body.get("verbosity"))
    for index, tool in enumerate(body.get("tools") or ()):
        name = tool.get("function", {}).get("name", "")
        block = prompt.tool(name, without(tool, "cache_control"))
        markers.cache_control(prompt, block, tool.get("cache_control"), f"tools.{index}")
        markers.breakpoint_on(request, prompt, None, tool, f"tools[{index}]")
    markers.openai_schema(prompt, body.get("response_format"))
    choice = body.get("tool_choice") or "auto"
    if choice == "required":
        prompt.force(None)
    elif isinstance(choice, dict) and "function" in choice:
        prompt.force(choice["function"]["name"])

    if not body["messages"]:
        raise Refusal("Invalid 'messages': empty array.")
    turns: list[tuple[str, Block | None]] = []
    opened = False
    for index, message in enumerate(body["messages"]):
        if not opened and message["role"] not in ("system", "developer"):
            prompt.open_messages([choice, settings] if is_claude else None)
            opened = True
        turns.append((message["role"], _read_message(request, prompt, message, index)))
    if prompt.rules.control is Control.BREAKPOINTS:
        markers.end_turns(turns)
    else:
        markers.top_level(prompt, body.get("cache_control"))
        markers.check_all(prompt)


def _read_message(request: Request, prompt: Prompt, message: Json, index: int) -> Block | None:
    role, path = message["role"], f"messages[{index}]"
    label = f"{index} {role} {message.get('tool_call_id')}"
    block = None
    for place, part in enumerate(listed(message.get("content"))):
        if part["type"] == "text":
            block = prompt.text(label, part["text"])
        else:
            block = prompt.media(label, without(part, "cache_control", "prompt_cache_breakpoint"))
        if len(part) > 2:  # more than a type and its content
            where = f"{path}.content[{place}]"
            markers.cache_control(prompt, block, part.get("cache_control"), where)
            allowed = None if part["type"] == "refusal" else block
            markers.breakpoint_on(request, prompt, allowed, part, where)
        if role == "tool":
            block.kind = "result"
    for call in message.get("tool_calls") or ():
        block = prompt.data("call", label, without(call, "cache_control"))
        markers.cache_control(prompt, block, call.get("cache_control"), f"{path}.tool_calls")
        markers.breakpoint_on(request, prompt, None, call, f"{path}.tool_calls")
    if block:
        markers.cache_control(prompt, block, message.get("cache_control"), path)
    markers.breakpoint_on(request, prompt, None, message, path)
    return block


def whole(request: Request, answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text or None, "refusal": None}
    if answer.calls:
        message["tool_calls"] = _calls(answer)
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish(answer)}
    envelope = _envelope(request, answer, "chat.completion")
    return envelope | {"choices": [choice], "usage": _usage(request, answer)}


def events(request: Request, answer: Answer) -> Iterator[Json]:
    asked = (request.body.get("stream_options") or {}).get("include_usage")
    envelope = _envelope(request, answer, "chat.completion.chunk")
    if asked:
        envelope["usage"] = None

    def chunk(delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return envelope | {"choices": [choice]}

    yield chunk({"role": "assistant", "content": "" if answer.text else None, "refusal": None})
    for word in words(answer.text):
        yield chunk({"content": word})
    for index, call in enumerate(_calls(answer)):
        function = call["function"]
        opening = call | {"index": index, "function": function | {"arguments": ""}}
        yield chunk({"tool_calls": [opening]})
        yield chunk({"tool_calls": [{"index": index, "function": without(function, "name")}]})
    if request.route.profile in ALWAYS_STREAM_USAGE:
        yield chunk({}, _finish(answer)) | {"usage": _usage(request, answer)}
        return
    yield chunk({}, _finish(answer))
    if asked:
        yield envelope | {"choices": [], "usage": _usage(request, answer)}


def _envelope(request: Request, answer: Answer, kind: str) -> Json:
    return {
        "id": answer.id("chatcmpl-"),
        "object": kind,
        "created": int(answer.bill.at),
        "model": request.model,
    }


def _finish(answer: Answer) -> str:
    return "tool_calls" if answer.calls else "stop"


def _calls(answer: Answer) -> list[Json]:
    return [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments_json},
        }
        for call_id, call in answer.calls_with_ids("call_")
    ]


def _usage(request: Request, answer: Answer) -> Json:
    bill = answer.bill
    details = {"cached_tokens": bill.cache_read}
    if bill.cache_write or answer.rules.control in (Control.MARKERS, Control.BREAKPOINTS):
        field = "cache_creation_input_tokens" if request.profile == "qwen" else "cache_write_tokens"
        details[field] = bill.cache_write
    usage: Json = {
        "prompt_tokens": bill.total_input,
        "completion_tokens": bill.output,
        "total_tokens": bill.total_input + bill.output,
        "prompt_tokens_details": details,
    }
    if request.profile == "deepseek":
        usage["prompt_cache_hit_tokens"] = bill.cache_read
        usage["prompt_cache_miss_tokens"] = bill.uncached
    return usage


def error(refusal: Refusal) -> Json:
    detail = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": None}
    return {"error": detail}
