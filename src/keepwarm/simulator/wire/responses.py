"""OpenAI Responses."""

from collections.abc import Iterator

from keepwarm.providers.rules import Control
from keepwarm.simulator.prompt import Block, Json, Prompt, Refusal, listed, without
from keepwarm.simulator.wire import chat, markers
from keepwarm.simulator.wire.answer import Answer, Request, words

COUNT_FIELD = "input_tokens"
MARKER = "prompt_cache_breakpoint"
FEWEST_OUTPUT_TOKENS = 16

error = chat.error


def read(request: Request, prompt: Prompt) -> None:
    body = request.body
    markers.openai_options(request, prompt)
    limit = body.get("max_output_tokens")
    if limit is not None and limit < FEWEST_OUTPUT_TOKENS and request.profile == "openai":
        raise Refusal(f"Invalid 'max_output_tokens': expected {FEWEST_OUTPUT_TOKENS} or more.")
    effort, text = (body.get("reasoning") or {}).get("effort"), body.get("text") or {}
    prompt.setting(effort, text.get("verbosity"), body.get("parallel_tool_calls") is False)
    for index, tool in enumerate(body.get("tools") or ()):
        markers.breakpoint_on(request, prompt, None, tool, f"tools[{index}]")
        if not tool.get("defer_loading"):
            prompt.tool(tool.get("name", ""), tool)
    markers.openai_schema(prompt, text.get("format"))
    choice = body.get("tool_choice")
    if choice == "required" or (isinstance(choice, dict) and "name" in choice):
        prompt.force(None if choice == "required" else choice["name"])

    turns: list[tuple[str, Block | None]] = []
    if instructions := body.get("instructions"):
        block = prompt.text("instructions", instructions)
        if prompt.rules.caches_instructions:
            turns.append(("developer", block))
        else:
            prompt.trailing += prompt.blocks.pop().tokens
    # Stored history is not kept here, but a request that continues it is a different prompt.
    prompt.open_messages(body.get("previous_response_id"), body.get("conversation"))
    items = body.get("input") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    turns += (_read_item(request, prompt, item, index) for index, item in enumerate(items))
    if prompt.rules.control is Control.BREAKPOINTS:
        markers.end_turns(turns)
    else:
        markers.top_level(prompt, body.get("cache_control"))


def _read_item(
    request: Request, prompt: Prompt, item: Json, index: int
) -> tuple[str, Block | None]:
    path, kind = f"input[{index}]", item.get("type") or "message"
    markers.breakpoint_on(request, prompt, None, item, path)
    if kind == "message":
        role, field = item["role"], "content"
    elif kind in ("function_call_output", "custom_tool_call_output"):
        role, field = "tool", "output"
    else:
        for tool in item.get("tools") or ():
            markers.breakpoint_on(request, prompt, None, tool, f"{path}.tools")
        fields = dict(sorted(without(item, "id", "status").items()))
        return kind, prompt.data("other", kind, fields)

    label = f"{index} {role} {item.get('call_id')}"
    block = None
    for place, part in enumerate(listed(item[field], "input_text")):
        if "text" in part:
            block = prompt.text(label, part["text"])
        else:
            block = prompt.media(label, without(part, MARKER))
        if role == "assistant" and part["type"] == "input_text" and item[field] != part["text"]:
            raise Refusal(f"Invalid '{path}.content[{place}]': an assistant takes 'output_text'.")
        if MARKER in part:
            allowed = block if part["type"].startswith("input_") else None
            markers.breakpoint_on(request, prompt, allowed, part, f"{path}.{field}[{place}]")
    return role, block


def whole(request: Request, answer: Answer) -> Json:
    output: list[Json] = []
    if answer.text:
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
        output.append(
            {"type": "message", "id": answer.id("msg_"), "role": "assistant", "content": [part]}
        )
    for call_id, call in answer.calls_with_ids("call_"):
        output.append(
            {
                "type": "function_call",
                "id": f"fc_{call_id}",
                "call_id": call_id,
                "name": call.name,
                "arguments": call.arguments_json,
            }
        )
    bill, body = answer.bill, request.body
    details: Json = {"cached_tokens": bill.cache_read, "cache_write_tokens": bill.cache_write}
    if answer.rules.control is Control.BREAKPOINTS:
        details["cache_write_tokens_details"] = {
            f"ttl_{ttl}_tokens": answer.written(ttl) for ttl in ("30m", "12h")
        }
    return {
        "id": answer.id("resp_"),
        "object": "response",
        "created_at": int(answer.bill.at),
        "status": "completed",
        "error": None,
        "incomplete_details": None,
        "model": request.model,
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": body.get("parallel_tool_calls", True),
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": bill.total_input,
            "input_tokens_details": details,
            "output_tokens": bill.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": bill.total_input + bill.output,
        },
    }


def events(request: Request, answer: Answer) -> Iterator[Json]:
    for number, (name, fields) in enumerate(_steps(whole(request, answer))):
        yield {"type": f"response.{name}", "sequence_number": number, **fields}


def _steps(response: Json) -> Iterator[tuple[str, Json]]:
    started: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": started}
    yield "in_progress", {"response": started}
    for index, item in enumerate(response["output"]):
        empty: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
        opened = item | empty | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": opened}
        at: Json = {"item_id": item["id"], "output_index": index}
        if item["type"] == "message":
            part, at = item["content"][0], at | {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            for word in words(part["text"]):
                yield "output_text.delta", at | {"delta": word, "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        else:
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.done", at | done
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}
