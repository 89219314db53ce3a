"""Layouts with round lengths, for tests whose figures are worked out by hand."""

import json
from itertools import groupby

from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.formats import DIALECTS
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.providers.rules import Control, Lifetime, Rules

KEYED, DIALECT = Keyed(b"test"), DIALECTS["anthropic"]
SHORT, LONG, FREE = Lifetime("5m", 300, 1.25), Lifetime("1h", 3600, 2.0), Lifetime("5m", 300, 1.0)

MARKERS = Rules(control=Control.MARKERS, minimum=1000, lifetimes=(SHORT, LONG))
BREAKPOINTS = Rules(control=Control.BREAKPOINTS, minimum=1000, lifetimes=(SHORT, LONG))
AUTOMATIC = Rules(control=Control.AUTOMATIC, minimum=1000, step=250, read=0.5)
OPTIONAL = Rules(
    control=Control.OPTIONAL_MARKERS, minimum=1000, lifetimes=(SHORT,), automatic_read=0.2
)
REQUEST_MARKER = Rules(control=Control.REQUEST_MARKER, minimum=1000, lifetimes=(FREE, LONG))
NO_CACHE = Rules(control=Control.NONE)

_READER = Reader(KEYED)
_ROLES = {"call": "assistant", "result": "user", "image": "user"}


def lay(prompt, rules=MARKERS, theirs=None, *, unmarkable=(), cache=1, apart=0, **fields):
    """Each word of `prompt` is a block, as `kind:tokens` or `kind.text:tokens`.

    The kinds are tool, system, user, assistant, call, result and image, which is always 1,000
    tokens. Neighbours with one role make one message.
    """
    body = {"model": "model", "messages": [], **fields}
    for role, group in groupby(map(_block, prompt.split()), key=lambda pair: pair[0]):
        blocks = [block for _, block in group]
        if role in ("tool", "system"):
            body["tools" if role == "tool" else role] = blocks
        else:
            body["messages"].append({"role": role, "content": blocks})
    request = _READER.read(DIALECT, Document.parse(json.dumps(body).encode()), rules)
    refused = [request.blocks[index] for index in unmarkable]
    return Layout(
        request,
        rules,
        keyed=KEYED,
        cache=cache,
        accepts=lambda block: block not in refused,
        theirs=theirs or Marking(),
        apart=apart,
    )


def _block(word):
    label, _, tokens = word.partition(":")
    kind, _, text = label.partition(".")
    size, text = 4 * int(tokens or 0), text or kind
    if kind == "tool":
        block = _padded({"name": text}, "description", size)
    elif kind == "call":
        block = _padded({"type": "tool_use", "id": text, "input": {}}, "name", size)
    elif kind == "result":
        block = {"type": "tool_result", "tool_use_id": text, "content": "r" * size}
    elif kind == "image":
        block = {"type": "image", "source": {"type": "url", "url": text}}
    else:
        block = {"type": "text", "text": (f"{text} " * (size // len(text) + 1))[:size]}
    return _ROLES.get(kind, kind), block


def _padded(block, field, size):
    bare = json.dumps(block | {field: ""}, separators=(",", ":"))
    return block | {field: "x" * (size - len(bare))}


def marking(*short, long=(), **rest):
    """With five-minute markers on the blocks `short`, and one-hour markers on `long`."""
    lifetimes = dict.fromkeys(short, SHORT) | dict.fromkeys(long, LONG)
    return Marking(tuple(Marker(*each) for each in sorted(lifetimes.items())), **rest)


def entries(*short, long=(), is_free=False):
    """The same for entries, all last used at time 0."""
    markers = marking(*short, long=long).markers
    return {each.index: Entry(0, each.lifetime.seconds, is_free) for each in markers}
