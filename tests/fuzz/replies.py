"""Replies: framing against the specification, codings against their encoders, and whole calls."""

import gzip
import json
import re
import sys
import zlib
from base64 import b64encode
from contextlib import suppress

import brotli

from keepwarm import Engine
from keepwarm.engine.faults import Notices
from keepwarm.engine.meter import Meter
from keepwarm.formats import DIALECTS
from keepwarm.formats.framing import DONE, AwsEvents, ServerSentEvents, decoder_for
from keepwarm.ledger.rows import to_row
from keepwarm.ledger.schema import to_columns

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ENCODERS = {
    "": bytes,
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "deflate": zlib.compress,
    "Deflate": lambda data: zlib.compress(data, wbits=-15),
    "zstd": zstd.compress,
    "br": lambda data: brotli.compress(data, quality=1),
}
ENDINGS = [b"\n", b"\r\n", b"\r"]
LINES = [b"", b"", b": ping", b"event: x", b'data: {"a":1}', b"data:[1,", b"data: 2]", b"data"]
SCRAPS = [b"\n", b"\r", b"\n\n", b"data:", b"{", b"}", b'"', b",", b"\0", b" ", b"\xff", b"[DONE]"]
USAGE = (
    b'{"prompt_tokens":90,"completion_tokens":5,"input_tokens":9,"output_tokens":5,"cost":1,'
    b'"prompt_tokens_details":{"cached_tokens":80},"cache_creation_input_tokens":7,'
    b'"cache_creation":{"ephemeral_1h_input_tokens":7},"cache_read_input_tokens":6,'
    b'"inputTokens":9,"outputTokens":2,"cacheDetails":[{"ttl":"1h","inputTokens":3}],'
    b'"iterations":[{"type":"message","model":"m","input_tokens":4}],"promptTokenCount":9,'
    b'"promptTokensDetails":[{"modality":"AUDIO","tokenCount":3}],"service_tier":"priority"}'
)
USAGE_ONLY = b'{"choices":[],"usage":%b}' % USAGE
EVENTS = [
    USAGE_ONLY,
    b'{"id":"a","model":"m","provider":"p","choices":[{"delta":{},"finish_reason":"stop"}]}',
    b'{"type":"message_start","message":{"id":"a","model":"m","usage":%b}}' % USAGE,
    b'{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":%b}' % USAGE,
    b'{"type":"response.completed","response":{"model":"m","usage":%b}}' % USAGE,
    b'{"modelVersion":"m","candidates":[{"finishReason":"STOP"}],"usageMetadata":%b}' % USAGE,
    b"[DONE]",
]
ODD = [b"null", b"-1", b"NaN", b"1e999", b"1e300", b"9" * 30, b"9007199254740991", b"true", b"[]"]
ODD += [b"{}", b"[1]", b'"\\ud800"', b'"\\u0000"', b'"5"', b"0.5", b"[" * 600 + b"]" * 600]
SCALAR = re.compile(rb'(?<=:)(\d+|"\w+"|\[\])')
URLS = [
    "https://api.anthropic.com/v1/messages",
    "https://api.openai.com/v1/chat/completions",
    "https://openrouter.ai/api/v1/chat/completions",
    "https://api.openai.com/v1/responses",
    "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-pro:generateContent",
    "https://bedrock-runtime.us-east-1.amazonaws.com/model/anthropic.claude-sonnet-4-6/converse",
]
ENGINE = Engine()  # it sends nothing: the addresses only choose a dialect


def events(draw):
    lines = draw.several(14, lambda: draw.pick(LINES) + draw.pick(ENDINGS))
    stream = draw.pick([b"", b"\xef\xbb\xbf"]) + b"".join(lines)
    if draw.one_in(3):
        stream = draw.damaged(stream, SCRAPS[:-2]).decode(errors="ignore").encode()
    frames = _frames(ServerSentEvents(), draw.pieces(stream))
    assert b"".join(frame.raw for frame in frames) == stream
    found = [frame.value for frame in frames if frame.value not in (None, DONE)]
    assert repr(found) == repr([value for value in _by_the_book(stream) if value is not None])


def _by_the_book(stream):
    """The HTML standard's algorithm, except that an unfinished last event counts."""
    data = []
    for line in [*re.split(r"\r\n|\r|\n", stream.decode("utf-8-sig")), ""]:
        name, _, rest = line.partition(":")
        if name == "data":
            data.append(rest.removeprefix(" "))
        elif not line:
            with suppress(ValueError):
                yield json.loads("\n".join(data), strict=False)
            data = []


def aws_events(draw):
    sent = draw.several(4, lambda: draw.pick(EVENTS[:-1]))
    stream = b"".join(_aws_message(draw, event) for event in sent)
    frames = _frames(AwsEvents(), draw.pieces(stream))
    assert [frame.value for frame in frames] == list(map(json.loads, sent))


def codings(draw):
    name = draw.pick(list(ENCODERS))
    members = 1 + (name in ("gzip", "zstd") and draw.below(3))
    sizes = (1, 0, 50, 3000) if draw.below(8) else (2**20 - 1, 2**20, 2**20 + 1, 2**21)
    plain = [
        (draw.bytes(1) or b"a") * draw.pick(sizes) + draw.bytes(draw.below(3))
        for _ in range(members)
    ]
    decode = decoder_for(name)
    wire = b"".join(map(ENCODERS[name], plain))
    pieces = [piece for chunk in draw.pieces(wire) for piece in decode(chunk)]
    assert b"".join(pieces) == b"".join(plain)
    assert not name or max(map(len, pieces), default=0) <= 2**21


def metering(draw):
    """However a reply is split or compressed, the same is read and the same is passed on."""
    dialect, hide = draw.pick(list(DIALECTS.values())), draw.one_in(2)
    plain, coding = _reply(draw), draw.pick(list(ENCODERS))
    wire = ENCODERS[coding](plain)
    if plain and coding == "gzip" and draw.one_in(3):
        wire += draw.pick([b"\0" * 8, b"\r\n", b"junk"])  # which HTTP clients overlook
    whole, reply = _metered(dialect, "", hide, [plain])
    passed, other = _metered(dialect, coding, hide, draw.pieces(wire))
    assert repr(other) == repr(reply)
    assert passed == (whole if hide else wire)
    assert whole == plain or (b"data:" in plain and b'"usage"' in plain), "more was hidden"
    for _ in range(2):
        wire = draw.damaged(wire, SCRAPS)
    assert _metered(dialect, coding, False, draw.pieces(wire))[0] == wire


def calls(draw):
    """Whatever an upstream says, the call leaves a row that the ledger can hold."""
    request = b'{"model":"%b","stream":true,"messages":[]}' % draw.pick(
        [b"gpt-5", b"claude-sonnet-4-6"]
    )
    call = ENGINE.prepare(draw.pick(URLS), {"x-api-key": "dummy"}, request)
    call.start(200, {})
    for chunk in draw.pieces(_reply(draw)):
        call.feed(chunk)
    for name, cell in to_columns(to_row(call.finish())).items():
        if isinstance(cell, str):
            cell.encode()
        assert not isinstance(cell, int) or abs(cell) < 2**63, name


def _reply(draw):
    sent = [_odd(draw, draw.pick(EVENTS)) for _ in range(1 + draw.below(3))]
    form, end = draw.below(6), draw.pick(ENDINGS)
    if form == 3:
        reply = sent[0]
    elif form == 4:
        reply = b"[%b]" % b",".join(sent)
    elif form == 5:
        reply = b"".join(_aws_message(draw, event) for event in sent)
    else:
        reply = b"".join(b"data: " + event + end * 2 for event in sent)
    if draw.one_in(6):
        reply = draw.pick([b"\xef\xbb\xbf", b"\n", b" \n" * 50, b": wait\n\n"]) + reply
    return draw.damaged(reply, SCRAPS) if draw.one_in(4) else reply


def _odd(draw, event):
    for _ in range(draw.below(4)):
        if scalars := list(SCALAR.finditer(event)):
            start, stop = draw.pick(scalars).span()
            event = event[:start] + draw.pick(ODD) + event[stop:]
    return event


def _aws_message(draw, event):
    if draw.one_in(2):
        event = b'{"bytes":"%b"}' % b64encode(event)
    headers = draw.bytes(draw.below(9))
    lengths = (16 + len(headers) + len(event)).to_bytes(4) + len(headers).to_bytes(4)
    return lengths + bytes(4) + headers + event + bytes(4)


def _frames(framer, chunks):
    return [*(frame for chunk in chunks for frame in framer.feed(chunk)), *framer.close()]


def _metered(dialect, coding, hide, chunks):
    meter = Meter(dialect, {"content-encoding": coding}, hide, Notices())
    return b"".join([*map(meter.feed, chunks), meter.drain()]), meter.reply
