"""Turns a Chat Completions request of text and tool calls into the same request in any dialect."""

from collections.abc import Callable, Iterable
from itertools import groupby
from urllib.parse import quote

from msgspec import DecodeError
from msgspec.json import decode

from keepwarm.simulator.prompt import Json, listed

MAX_TOKENS = 1024


def from_chat(request: Json, dialect: str, model: str) -> tuple[str, Json]:
    """The URL path and the body. Tool schemas are shared with `request`, not copied."""
    if dialect not in TRANSLATORS:
        raise ValueError(f"Unknown dialect {dialect!r}: use one of {', '.join(TRANSLATORS)}")
    path, translate = TRANSLATORS[dialect]
    limit = request.get("max_completion_tokens") or request.get("max_tokens") or MAX_TOKENS
    body = translate(request, limit)
    if "{model}" not in path:
        body = {"model": model, **body}
    filled = {key: value for key, value in body.items() if value}
    return path.format(model=quote(model, safe="")), filled


def _texts(message: Json) -> list[str]:
    parts = listed(message.get("content"))
    if any(part["type"] != "text" for part in parts):
        raise ValueError("Only text and tool calls can be translated")
    return [part["text"] for part in parts if part["text"]]


def _functions(request: Json) -> list[Json]:
    return [tool["function"] for tool in request.get("tools") or ()]


def _described(function: Json) -> Json:
    return {key: function[key] for key in ("name", "description") if function.get(key)}


def _schema(function: Json) -> Json:
    return function.get("parameters") or {"type": "object", "properties": {}}


def _arguments(text: str) -> Json:
    try:
        return decode(text or "{}", type=Json)
    except DecodeError:  # models do write broken JSON, which only Chat and Responses can carry
        return {"arguments": text}


def _turns(
    request: Json,
    text: Callable[[str], Json],
    call: Callable[[str, str, Json], Json],
    result: Callable[[str, str, str], Json],
) -> tuple[list[Json], list[tuple[str, list[Json]]]]:
    """The opening system blocks, and turns that alternate between user and assistant."""
    system: list[Json] = []
    blocks: list[tuple[str, Json]] = []
    names: dict[str, str] = {}
    for message in request["messages"]:
        role = message["role"]
        if role in ("system", "developer") and not blocks:
            system += map(text, _texts(message))
        elif role == "tool":
            call_id = message["tool_call_id"]
            blocks.append(("user", result(call_id, names[call_id], "".join(_texts(message)))))
        else:
            role = "assistant" if role == "assistant" else "user"
            blocks += ((role, text(piece)) for piece in _texts(message))
            for made in message.get("tool_calls") or ():
                name = names[made["id"]] = made["function"]["name"]
                arguments = _arguments(made["function"]["arguments"])
                blocks.append((role, call(made["id"], name, arguments)))
    runs: Iterable[tuple[str, Iterable[tuple[str, Json]]]] = groupby(blocks, lambda pair: pair[0])
    return system, [(role, [block for _, block in run]) for role, run in runs]


def _anthropic(request: Json, limit: int) -> Json:
    system, turns = _turns(
        request,
        lambda text: {"type": "text", "text": text},
        lambda id, name, input: {"type": "tool_use", "id": id, "name": name, "input": input},
        lambda id, _, text: {"type": "tool_result", "tool_use_id": id, "content": text},
    )
    return {
        "max_tokens": limit,
        "tools": [_described(f) | {"input_schema": _schema(f)} for f in _functions(request)],
        "system": system,
        "messages": [{"role": role, "content": blocks} for role, blocks in turns],
    }


def _converse(request: Json, limit: int) -> Json:
    system, turns = _turns(
        request,
        lambda text: {"text": text},
        lambda id, name, input: {"toolUse": {"toolUseId": id, "name": name, "input": input}},
        lambda id, _, text: {"toolResult": {"toolUseId": id, "content": [{"text": text}]}},
    )
    tools = [
        {"toolSpec": _described(f) | {"inputSchema": {"json": _schema(f)}}}
        for f in _functions(request)
    ]
    return {
        "inferenceConfig": {"maxTokens": limit},
        "toolConfig": tools and {"tools": tools},
        "system": system,
        "messages": [{"role": role, "content": blocks} for role, blocks in turns],
    }


def _gemini(request: Json, limit: int) -> Json:
    system, turns = _turns(
        request,
        lambda text: {"text": text},
        lambda _, name, args: {"functionCall": {"name": name, "args": args}},
        lambda _, name, text: {"functionResponse": {"name": name, "response": {"output": text}}},
    )
    functions = [_described(f) | {"parametersJsonSchema": _schema(f)} for f in _functions(request)]
    return {
        "generationConfig": {"maxOutputTokens": limit},
        "tools": functions and [{"functionDeclarations": functions}],
        "systemInstruction": system and {"parts": system},
        "contents": [
            {"role": "model" if role == "assistant" else role, "parts": parts}
            for role, parts in turns
        ],
    }


def _chat(request: Json, limit: int) -> Json:
    fields = ("role", "content", "tool_calls", "tool_call_id")
    return {
        "max_completion_tokens": limit,
        "tools": [dict(tool) for tool in request.get("tools") or ()],
        "messages": [{key: m[key] for key in fields if key in m} for m in request["messages"]],
    }


def _responses(request: Json, limit: int) -> Json:
    items: list[Json] = []
    for message in request["messages"]:
        text = "".join(_texts(message))
        if message["role"] == "tool":
            call_id = message["tool_call_id"]
            items.append({"type": "function_call_output", "call_id": call_id, "output": text})
        elif text:
            role = "developer" if message["role"] == "system" else message["role"]
            items.append({"role": role, "content": text})
        for call in message.get("tool_calls") or ():
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return {
        "max_output_tokens": limit,
        "tools": [{"type": "function", **function} for function in _functions(request)],
        "input": items,
    }


TRANSLATORS: dict[str, tuple[str, Callable[[Json, int], Json]]] = {
    "anthropic": ("/v1/messages", _anthropic),
    "converse": ("/model/{model}/converse", _converse),
    "openai-chat": ("/v1/chat/completions", _chat),
    "openai-responses": ("/v1/responses", _responses),
    "gemini": ("/v1/models/{model}:generateContent", _gemini),
}
