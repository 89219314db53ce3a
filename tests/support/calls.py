"""Small builders for driving the engine directly."""

import json

ANTHROPIC = "https://api.anthropic.com/v1/messages"
CHAT = "https://api.openai.com/v1/chat/completions"
RESPONSES = "https://api.openai.com/v1/responses"
CONVERSE = (
    "https://bedrock-runtime.us-east-1.amazonaws.com/model/us.anthropic.claude-sonnet-4-6/converse"
)
KEY = {"x-api-key": "dummy"}
SONNET = "claude-sonnet-4-6"
OK = {"type": "message", "usage": {}}


def text(tokens, topic="rules"):
    """Distinct text of about that many tokens, at four bytes each."""
    return (f"{topic} and more words. " * tokens)[: tokens * 4]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def claude(*messages, system=None, model=SONNET, **more):
    system = text(2000) if system is None else system
    messages = list(messages) or [user("Hello")]
    return {"model": model, "max_tokens": 16, "system": system, "messages": messages, **more}


def gpt(*messages, model="gpt-4o", system=None, **more):
    opening = {"role": "system", "content": text(2000) if system is None else system}
    return {"model": model, "messages": [opening, *(messages or [user("Hello")])], **more}


def prepare(engine, request, url=ANTHROPIC, headers=KEY):
    return engine.prepare(url, headers, json.dumps(request).encode())


def answer(call, reply=OK, status=200, headers=None):
    call.start(status, headers or {})
    call.feed(reply if isinstance(reply, bytes) else json.dumps(reply).encode())
    return call.finish()


def simulate(engine, simulator, request, url=ANTHROPIC, headers=KEY):
    """One whole call through the engine to the in-process simulator."""
    return send(prepare(engine, request, url, headers), simulator)


def send(call, simulator):
    reply = simulator.respond(call.url, call.headers, call.body)
    assert reply.status == 200, reply.body
    return answer(call, reply.body, reply.status, reply.headers)


def sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def markers(value, path=""):
    """Every marker in a request, as {path: lifetime}, in the order that the model reads."""
    if isinstance(value, bytes):
        body = json.loads(value)
        order = ["tools", "toolConfig", "system", "messages", "input"]
        value = {key: body[key] for key in [*order, *body] if key in body}
    found = {}
    if isinstance(value, list):
        for index, inner in enumerate(value):
            found |= markers(inner, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key in ("cache_control", "cachePoint", "prompt_cache_breakpoint"):
                if inner is not None:
                    found[path.lstrip(".")] = inner.get("ttl")
            else:
                found |= markers(inner, f"{path}.{key}")
    return found


def assert_same_meaning(sent, original, path="request"):
    """`sent` is `original` with nothing added but cache metadata, and nothing moved."""
    if isinstance(original, str) and isinstance(sent, list):
        (block,) = sent
        assert block.keys() - {"cache_control", "prompt_cache_breakpoint"} == {"type", "text"}
        assert block["text"] == original, path
    elif isinstance(original, dict):
        added = {"cache_control", "prompt_cache_breakpoint"}
        if path == "request":
            added |= {"prompt_cache_key", "prompt_cache_options", "stream_options"}
        elif path in ("request.stream_options", "request.prompt_cache_options"):
            added = {"include_usage", "mode", "ttl"}
        assert [key for key in sent if key in original] == list(original), path
        assert sent.keys() - original.keys() <= added, path
        for key, value in original.items():
            if not (key in added and not value):
                assert_same_meaning(sent[key], value, f"{path}.{key}")
    elif isinstance(original, list):
        left = list(sent)
        for index, value in enumerate(original):
            while _is_point(left[0]) and left[0] != value:
                left.pop(0)
            assert_same_meaning(left.pop(0), value, f"{path}[{index}]")
        assert all(map(_is_point, left)), path
    else:
        assert sent == original, path
        assert type(sent) is type(original), path


def _is_point(value):
    return isinstance(value, dict) and "cachePoint" in value
