"""Bedrock Converse."""

from collections.abc import Iterator

from msgspec.json import encode

from keepwarm.simulator.prompt import MEDIA_TOKENS, Json, Prompt, Refusal
from keepwarm.simulator.wire import markers
from keepwarm.simulator.wire.answer import THOUGHT, Answer, Request, words
from keepwarm.simulator.wire.anthropic import output_format, read_reasoning

COUNT_FIELD = "inputTokens"
MEDIA = {"image", "document", "video", "audio"}
TEXT_FORMATS = ("txt", "md", "csv", "html")
BASE64_YIELD = 3 / 4


def read(request: Request, prompt: Prompt) -> None:
    body = request.body
    config = body.get("toolConfig") or {}
    for index, tool in enumerate(config.get("tools") or ()):
        if "cachePoint" not in tool:
            prompt.tool(tool.get("toolSpec", {}).get("name", ""), tool)
        elif prompt.rules.marks_tools:
            _read_point(prompt, tool["cachePoint"], f"toolConfig.tools.{index}")
        else:
            raise Refusal(f"toolConfig.tools.{index}: extraneous key [cachePoint] is not permitted")
    choice = config.get("toolChoice") or {"auto": {}}
    if "auto" not in choice:
        prompt.force(choice.get("tool", {}).get("name"))
    if "nova" in request.model:  # in recordings, Nova loses its system entry with this too
        prompt.setting(choice)
    fields, output = body.get("additionalModelRequestFields") or {}, body.get("outputConfig") or {}
    prompt.setting(output.get("textFormat") or output_format(fields))
    _read_content(prompt, "system", body.get("system") or [], "system")

    thinking, effort = read_reasoning(request, prompt, fields)
    settings = prompt.open_messages(choice, thinking, output.get("effort") or effort)
    for index, message in enumerate(body["messages"]):
        _read_content(prompt, message["role"], message["content"], f"messages.{index}.content")
        if any("image" in part for part in message["content"]):
            settings.label = "with images"
    markers.check_all(prompt)
    if (body.get("inferenceConfig") or {}).get("maxTokens", 1) < 1:
        raise Refusal("inferenceConfig.maxTokens: must be 1 or more")


def _read_content(prompt: Prompt, role: str, content: list[Json], path: str) -> None:
    for index, part in enumerate(content):
        if "text" in part:
            prompt.text(role, part["text"])
        elif "cachePoint" in part:
            document = content[index - 1].get("document") if index else None
            if document and document.get("format") != "pdf":
                raise Refusal(f"{path}.{index}: a cachePoint cannot follow a non-PDF document")
            _read_point(prompt, part["cachePoint"], f"{path}.{index}")
        elif "toolUse" in part:
            prompt.data("call", role, dict(sorted(part["toolUse"].items())))
        elif "toolResult" in part:
            _read_result(prompt, part["toolResult"], f"{path}.{index}")
        elif "reasoningContent" in part:
            reasoning = part["reasoningContent"].get("reasoningText", {})
            prompt.thinking(reasoning.get("text"), reasoning.get("signature"))
        elif MEDIA.isdisjoint(part):
            prompt.data("other", role, part)
        else:
            block, document = prompt.media(role, part), part.get("document", {})
            if document.get("format") in TEXT_FORMATS:
                block.tokens = len(block.content) * BASE64_YIELD / prompt.rates.prose


def _read_result(prompt: Prompt, result: Json, path: str) -> None:
    parts = result["content"]
    if any("cachePoint" in part for part in parts):
        raise Refusal(f"{path}.toolResult.content: extraneous key [cachePoint] is not permitted")
    pieces = [part["text"].encode() if "text" in part else encode(part) for part in parts]
    tokens = sum(
        len(piece) / prompt.rates.prose if MEDIA.isdisjoint(part) else MEDIA_TOKENS
        for part, piece in zip(parts, pieces, strict=True)
    )
    label = f"result {result['toolUseId']} {result.get('status')}"
    prompt.add("result", label, b"\0".join(pieces), tokens)


def _read_point(prompt: Prompt, point: Json, path: str) -> None:
    path = f"{path}.cachePoint"
    if prompt.rules.control not in markers.TAKES_BLOCK_MARKERS:
        raise Refusal(f"{path}: this model does not support prompt caching")
    if point.get("type") != "default":
        raise Refusal(f"{path}.type: must be 'default'")
    block = prompt.last()
    if block is None:
        raise Refusal(f"{path}: there is nothing available to cache")
    markers.place(prompt, block, point.get("ttl"), path)


def whole(request: Request, answer: Answer) -> Json:
    content: list[Json] = []
    if answer.signature:
        reasoning = {"text": THOUGHT, "signature": answer.signature}
        content.append({"reasoningContent": {"reasoningText": reasoning}})
    if answer.text:
        content.append({"text": answer.text})
    for call_id, call in answer.calls_with_ids("tooluse_"):
        content.append(
            {"toolUse": {"toolUseId": call_id, "name": call.name, "input": call.arguments}}
        )
    bill = answer.bill
    usage: Json = {
        "inputTokens": bill.uncached,
        "outputTokens": bill.output,
        "totalTokens": bill.total_input + bill.output,
        "cacheReadInputTokens": bill.cache_read,
        "cacheWriteInputTokens": bill.cache_write,
    }
    if bill.cache_write_by_ttl:
        usage["cacheDetails"] = [
            {"ttl": ttl, "inputTokens": tokens} for ttl, tokens in bill.cache_write_by_ttl.items()
        ]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": "tool_use" if answer.calls else "end_turn",
        "usage": usage,
        "metrics": {"latencyMs": 0},
    }


def events(request: Request, answer: Answer) -> Iterator[Json]:
    reply = whole(request, answer)
    yield {"messageStart": {"role": "assistant"}}
    for index, block in enumerate(reply["output"]["message"]["content"]):
        at = {"contentBlockIndex": index}
        deltas: list[Json]
        if call := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            yield {"contentBlockStart": at | {"start": start}}
            deltas = [{"toolUse": {"input": encode(call["input"]).decode()}}]
        elif "text" in block:
            deltas = [{"text": word} for word in words(block["text"])]
        else:
            reasoning = block["reasoningContent"]["reasoningText"]
            deltas = [{"reasoningContent": {key: value}} for key, value in reasoning.items()]
        for delta in deltas:
            yield {"contentBlockDelta": at | {"delta": delta}}
        yield {"contentBlockStop": at}
    yield {"messageStop": {"stopReason": reply["stopReason"]}}
    yield {"metadata": {"usage": reply["usage"], "metrics": reply["metrics"]}}


def error(refusal: Refusal) -> Json:
    return {"message": str(refusal)}
