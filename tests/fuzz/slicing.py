"""Request slicing against the standard `json`, over bodies that extend and alter one another."""

import json

from msgspec import DecodeError

from keepwarm.formats.document import Document, Slicer, decoded

KEYS = [b'"messages"', b'"input"', b'"contents"', b'"a"', b'"m\\u0065ssages"', b'"x\\"messages"']
SCALARS = [
    b"1",
    b"12",
    b"-0.50",
    b"null",
    b"true",
    b'""',
    '"é"'.encode(),
    b'"\\"messages\\":[1,1]"',
]
SPACES = [b"", b"", b" ", b"\n  ", b"\t\r"]
SCRAPS = [b",", b"]", b"[", b"{", b"}", b'"', b":", b" ", b"\\", b'],"messages":[', b"1,"]
PAD = b'"pad":"' + b"y" * 20_000 + b'"'  # short bodies are not sliced
REFUSALS = (DecodeError, RecursionError, UnicodeDecodeError)  # what the engine expects


def value(draw, depth=2):
    kind = draw.below(4) if depth else 0
    if kind == 2:
        return b"[%b]" % b",".join(draw.several(3, lambda: value(draw, depth - 1)))
    if kind == 3:
        return b"{%b}" % b",".join(draw.several(2, lambda: field(draw, depth - 1)))
    return draw.pick(SCALARS)


def field(draw, depth=2):
    return draw.pick(KEYS) + b":" + value(draw, depth)


def slicing(draw):
    slicer, key, items = Slicer(), draw.pick(KEYS[:3]), []
    before, pad_first = draw.several(2, lambda: field(draw)), draw.one_in(2)
    edge, comma = draw.pick(SPACES), draw.pick(SPACES) + b"," + draw.pick(SPACES)
    for _ in range(5):
        items += draw.several(6, lambda: value(draw))
        if items and draw.one_in(5):
            items[draw.below(len(items))] = draw.pick(SPACES) + value(draw)
        if draw.one_in(8):
            del items[draw.below(len(items) + 1) :]
        listed = b"[" + edge + comma.join(items) + edge + b"]"
        if draw.one_in(5):
            listed = draw.damaged(listed, SCRAPS)
        fields = [*before, key + b":" + listed, *draw.several(1, lambda: field(draw))]
        if draw.one_in(8):
            fields.insert(
                draw.below(len(fields)), draw.pick([key + b":%b", b'"a":{"input":%b}']) % listed
            )
        fields.insert(0 if pad_first else len(fields), PAD)
        compare(b"{%b}" % b",".join(fields), slicer, draw)


def compare(body, slicer, draw):
    try:
        # Bytes that are not UTF-8 are carried over unread, for the provider to refuse.
        expected = json.loads(text := body.decode(errors="surrogateescape"))
    except ValueError:
        expected = None
    try:
        document = Document.parse(body, slicer)
    except REFUSALS:
        assert expected is None or not _is_strict(text, expected), "a good body was refused"
        return
    assert expected is not None, "a bad body was taken"
    _assert_same(document, expected)
    if not _is_strict(text, expected):
        return
    for key, items in expected.items():
        if isinstance(items, list) and items:
            at = draw.below(2 * len(items)) - len(items)
            assert [decoded(item) for item in document.items(key)[0]] == items
            assert document.get(key, at) == items[at]
            assert document.get(key, len(items)) is document.get(key, -len(items) - 1) is None
            changed = items.copy()
            changed[at] = {"new": at}
            edited = document.set((key, at), changed[at])
            _assert_same(edited, expected | {key: changed})
            changed[1:2] = [7, 8]
            _assert_same(edited.splice((key,), 1, 2, [7, 8]), expected | {key: changed})
    _assert_same(document, expected)


def _assert_same(document, expected):
    found = json.loads(document.encode().decode(errors="surrogateescape"))
    assert list(found.items()) == list(expected.items())


def _is_strict(text, parsed):
    """`json` also takes NaN, overflowing numbers and half a surrogate pair."""
    try:
        text.encode()
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return False
    return "\\ud" not in text.lower() and "NaN" not in text and "Infinity" not in text
