"""The reader is written for speed. Here its blocks are worked out again in the plainest way.

Learned state is stored under these hashes, so they must never change.
"""

import json
import random
import re
from hashlib import blake2b

import msgspec
from xxhash import xxh3_128_digest

from keepwarm.formats import DIALECTS, dialect_for
from keepwarm.formats.base import take_markers
from keepwarm.formats.blocks import (
    _HIDDEN_TYPES,
    _MEDIA_KEYS,
    _MEDIA_TYPES,
    _UNREAD_KEYS,
    Block,
    Kind,
    Section,
)
from keepwarm.formats.document import Document, Slicer
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.providers.catalog import rules_for
from tests.support.data import recorded

SECRET = b"secret"
RULES = rules_for("claude-sonnet-4-6")


def keyed(data):
    digest = blake2b(data, key=blake2b(SECRET).digest(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def weight(value):
    """The bytes of text, and of media."""
    if isinstance(value, dict):
        if str(value.get("type")) in _MEDIA_TYPES or _MEDIA_KEYS & value.keys():
            encoded = msgspec.json.encode(value)
            inline = re.search(rb'base64|"bytes"|"data"', encoded[:300])
            return 0, min(len(encoded), 4000) if inline else 4000
        hides = str(value.get("type")) in _HIDDEN_TYPES or bool(value.get("encrypted_content"))
        text, media = weight([inner for key, inner in value.items() if key not in _UNREAD_KEYS])
        return text, media + 4 * hides
    if isinstance(value, list):
        return tuple(map(sum, zip((0, 0), *map(weight, value), strict=True)))
    return len(value.encode()) if isinstance(value, str) else 4 * (value is not None), 0


def plain_block(part, number, earlier, section):
    is_tool = section is Section.TOOLS
    value, last = part.value, earlier[-1] if earlier else None
    first = not is_tool and (last is None or last.item != number)
    fields = sorted(value.items()) if isinstance(value, dict) else value
    content = msgspec.json.encode((part.role, first, part.frame, fields))
    digest = head = gist = keyed(xxh3_128_digest(content))
    if is_tool or len(earlier) < 8:
        words = value[:400].split() if isinstance(value, str) else []
        opening = [word for word in words if not re.search(r"\d", word)][:10]
        head, gist = keyed(content[:1024]), keyed(repr((part.name or opening,)).encode())
    as_json = part.kind in (Kind.TOOL, Kind.TOOL_CALL)
    text, media = (len(msgspec.json.encode(value)), 0) if as_json else weight(value)
    media += 4 * (part.kind is Kind.THINKING)
    merged = last and last.kind is part.kind and part.kind in (Kind.TOOL_CALL, Kind.TOOL_RESULT)
    return Block(
        kind=part.kind,
        role=part.role,
        item=number,
        index=part.index,
        markable=part.markable,
        digest=digest,
        head=head,
        gist=gist,
        chain=keyed((last.chain if last else 0).to_bytes(8) + digest.to_bytes(8)),
        size=(last.size if last else 0) + text + media,
        position=(last.position if last else 0) + (not merged),
        opaque=bool(media) + (last.opaque if last else 0),
    )


def plain_reading(dialect, body):
    blocks, markers = [], []
    document = Document(msgspec.json.decode(body, type=dict[str, msgspec.Raw]))
    for run in dialect.runs(document, RULES):
        own, by_code = [], set()
        for number in range(len(run.items)) if run.stretch is None else run.stretch:
            for part in dialect.parts(run, json.loads(bytes(run.items[number]))):
                if part.by_code:
                    by_code.add(part.call)
                if part.by_code or (part.call is not None and part.call in by_code):
                    part.markable = False
                if part.kind is not None:
                    own.append(plain_block(part, number, own, run.section))
                markers += [(len(blocks) + len(own) - 1, ttl) for ttl in part.markers]
        blocks += own
    return blocks, markers


def assert_read_plainly(reader, slicer, dialect, body):
    request = reader.read(dialect, Document.parse(body, slicer), RULES)
    assert (request.blocks, request.markers) == plain_reading(dialect, body)


def test_recorded_requests_are_read_as_the_plain_way_reads_them():
    reader, slicer, seen = Reader(Keyed(SECRET)), Slicer(), set()
    for exchange in recorded():
        if dialect := dialect_for(exchange["url"].partition("?")[0]):
            assert_read_plainly(reader, slicer, dialect, json.dumps(exchange["request"]).encode())
            seen.add(dialect.name)
    assert seen >= {"anthropic", "converse", "gemini", "openai-chat", "openai-responses"}


def random_block(rng, depth=1):
    words = ["the", "café", "v2", '"quoted"', "\n", "a/b", "\\", "😀", " "]
    text = " ".join(rng.choices(words, k=rng.choice((0, 3, 600))))
    call = f"call{rng.randrange(6)}"
    inner = [random_block(rng, 0) for _ in range(rng.randrange(3))] if depth else text
    caller = {"caller": {"type": rng.choice(("direct", "code_execution"))}}
    block = rng.choice(
        [
            {"type": "text", "text": text},
            {"type": "tool_use", "id": call, "name": "read", "input": {"b": 1.5, "a": [text]}},
            {"type": "tool_use", "id": call, "name": "read", "input": {}} | caller,
            {"type": "tool_result", "tool_use_id": call, "content": text, "is_error": False},
            {"type": "tool_result", "tool_use_id": call, "content": inner},
            {"type": "image", "source": {"type": "base64", "data": "AAAA" * rng.randrange(2000)}},
            {"type": "thinking", "thinking": text, "signature": "signed"},
            {"type": "unheard_of", "value": None},
        ]
    )
    if rng.random() < 0.2:
        block["cache_control"] = rng.choice([None, {"type": "ephemeral"}, {"ttl": "1h"}])
    return block


def test_growing_and_edited_conversations_are_read_as_the_plain_way_reads_them():
    for seed in range(20):
        rng, messages = random.Random(seed), []
        reader, slicer = Reader(Keyed(SECRET), capacity=rng.choice((5, 1000))), Slicer()
        for _ in range(10):
            for role in ("user", "assistant") * rng.randint(1, 3):
                content = [random_block(rng) for _ in range(rng.randrange(4))]
                messages.append({"role": role, "content": rng.choice((content, content, "Go on"))})
            if rng.random() < 0.2:
                del messages[rng.randrange(len(messages))]
            request = {"system": "Be brief. " * 2000, "messages": messages}
            body = json.dumps(request, ensure_ascii=bool(seed % 2)).encode()
            assert_read_plainly(reader, slicer, DIALECTS["anthropic"], body)


def test_markers_are_taken_from_inner_blocks_first_and_never_from_arguments():
    def block(outer, inner):
        arguments = {"cache_control": {"ttl": "the user's own"}}
        return {**outer, "input": arguments, "content": [{"text": "a", **inner}, "b"]}

    marked = block({"cache_control": {"ttl": "1h"}}, {"prompt_cache_breakpoint": {}})
    assert take_markers(marked) == ("", "1h")
    assert marked == block({}, {})
    blank = block({"cache_control": None}, {})
    assert take_markers(blank) == ()
    assert blank == block({}, {})
