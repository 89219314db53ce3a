"""Gemini generateContent, with its implicit cache."""

from collections.abc import Iterator

from msgspec.json import encode

from keepwarm.simulator.prompt import Json, Prompt, Refusal, without
from keepwarm.simulator.wire.answer import Answer, Request, words

COUNT_FIELD = "totalTokens"
MEDIA = {"inlineData", "inline_data", "fileData", "file_data"}


def read(request: Request, prompt: Prompt) -> None:
    body = request.body.get("generateContentRequest") or request.body
    if body.get("cachedContent"):
        raise Refusal("The simulator has no explicit Gemini caches: leave out cachedContent")
    if system := body.get("systemInstruction") or body.get("system_instruction"):
        _read_parts(prompt, "system", system)
    for tool in _many(body.get("tools")):
        functions = tool.get("functionDeclarations") or tool.get("function_declarations")
        for function in functions or [tool]:
            prompt.tool(function.get("name", ""), function)
    calling = (body.get("toolConfig") or {}).get("functionCallingConfig") or {}
    if calling.get("mode") == "ANY":
        prompt.force(next(iter(calling.get("allowedFunctionNames") or ()), None))
    prompt.open_messages()
    for index, content in enumerate(_many(body["contents"])):
        _read_parts(prompt, f"{index} {content.get('role') or 'user'}", content)


def _many(value: Json | list[Json] | None) -> list[Json]:
    """Google's JSON takes a lone object for a list of one."""
    return [value] if isinstance(value, dict) else value or []


def _read_parts(prompt: Prompt, label: str, content: Json) -> None:
    for part in _many(content.get("parts")):
        if part.get("text") is not None:
            prompt.text(label, part["text"])
        elif result := part.get("functionResponse"):
            prompt.add("result", f"{label} {result.get('name')}", encode(result.get("response")))
        elif MEDIA.isdisjoint(part):
            prompt.data("other", label, without(part, "thoughtSignature"))
        else:
            prompt.media(label, part)


def whole(request: Request, answer: Answer) -> Json:
    return _reply(request, answer, _parts(answer, answer.text), last=True)


def events(request: Request, answer: Answer) -> Iterator[Json]:
    *earlier, final = words(answer.text) or [""]
    for word in earlier:
        yield _reply(request, answer, [{"text": word}], last=False)
    yield _reply(request, answer, _parts(answer, final), last=True)


def _parts(answer: Answer, text: str) -> list[Json]:
    calls = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in answer.calls]
    return [{"text": text}, *calls] if text else [*calls]


def _reply(request: Request, answer: Answer, parts: list[Json], *, last: bool) -> Json:
    bill = answer.bill
    candidate: Json = {"content": {"role": "model", "parts": parts}, "index": 0}
    usage = {"promptTokenCount": bill.total_input, "totalTokenCount": bill.total_input}
    if last:
        candidate["finishReason"] = "STOP"
        usage["candidatesTokenCount"] = bill.output
        usage["totalTokenCount"] += bill.output
        if bill.cache_read:
            usage["cachedContentTokenCount"] = bill.cache_read
    return {
        "candidates": [candidate],
        "usageMetadata": usage,
        "modelVersion": request.model,
        "responseId": answer.id(""),
    }


def error(refusal: Refusal) -> Json:
    detail = {"code": refusal.status, "message": str(refusal), "status": "INVALID_ARGUMENT"}
    return {"error": detail}
