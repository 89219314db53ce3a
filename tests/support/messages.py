"""Anthropic Messages replies, ready to send, for upstreams that must cost next to nothing."""

import json


def _message(usage, content, stop_reason):
    return {
        "id": "msg_01",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-6",
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": usage,
    }


def _usage(prompt_tokens, output, inputs):
    written = min(prompt_tokens, 400)
    return {
        "input_tokens": 3,
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": prompt_tokens - written,
        "output_tokens": output,
        **(inputs or {}),
    }


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def delta(text):
    return event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


def whole(prompt_tokens, text, output, inputs=None):
    content = [{"type": "text", "text": text}]
    return json.dumps(_message(_usage(prompt_tokens, output, inputs), content, "end_turn")).encode()


def streamed(prompt_tokens, deltas, output, inputs=None):
    stop = {"stop_reason": "end_turn", "stop_sequence": None}
    return [
        event("message_start", message=_message(_usage(prompt_tokens, 1, inputs), [], None)),
        event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *deltas,
        event("content_block_stop", index=0),
        event("message_delta", delta=stop, usage={"output_tokens": output}),
        event("message_stop"),
    ]
