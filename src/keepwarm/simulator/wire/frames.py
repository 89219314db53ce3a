"""Framing: server-sent events, AWS event streams, and Bedrock's envelopes."""

import struct
from base64 import b64decode
from collections.abc import Iterable
from zlib import crc32

from msgspec.json import decode, encode
from msgspec.structs import replace

from keepwarm.simulator.prompt import Json
from keepwarm.simulator.route import Route
from keepwarm.simulator.wire.answer import Answer

SSE = "text/event-stream; charset=utf-8"
AWS = "application/vnd.amazon.eventstream"
AWS_STRING_HEADER = 7


def stream(route: Route, events: Iterable[Json], answer: Answer) -> tuple[str, list[bytes]]:
    """The content type and the chunks."""
    if route.dialect == "converse":
        return AWS, [_aws_event(name, value) for event in events for name, value in event.items()]
    if route.aws:
        *earlier, last = events
        last["amazon-bedrock-invocationMetrics"] = {
            "inputTokenCount": answer.bill.uncached,
            "outputTokenCount": answer.bill.output,
            "cacheReadInputTokenCount": answer.bill.cache_read,
            "cacheWriteInputTokenCount": answer.bill.cache_write,
        }
        # msgspec writes bytes as base64, which is what this field holds.
        return AWS, [_aws_event("chunk", {"bytes": encode(event)}) for event in (*earlier, last)]
    if route.dialect in ("anthropic", "openai-responses"):
        return SSE, [b"event: %s\ndata: %s\n\n" % (e["type"].encode(), encode(e)) for e in events]
    if route.dialect == "openai-chat":
        return SSE, [*(b"data: %s\n\n" % encode(event) for event in events), b"data: [DONE]\n\n"]
    if route.sse:
        return SSE, [b"data: %s\r\n\r\n" % encode(event) for event in events]
    items = [(b",\r\n" if index else b"[") + encode(event) for index, event in enumerate(events)]
    return "application/json", [*items, b"]"]


def counted_by_bedrock(route: Route, body: Json) -> tuple[Route, Json]:
    """The request inside a CountTokens call."""
    if "converse" in body["input"]:
        return route, body["input"]["converse"]
    inner = decode(b64decode(body["input"]["invokeModel"]["body"]))
    return replace(route, dialect="anthropic"), inner


def _aws_event(name: str, value: object) -> bytes:
    fields = {":event-type": name, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(key)])
        + key.encode()
        + struct.pack(">BH", AWS_STRING_HEADER, len(text))
        + text.encode()
        for key, text in fields.items()
    )
    payload = encode(value)
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", crc32(lengths)) + headers + payload
    return message + struct.pack(">I", crc32(message))
