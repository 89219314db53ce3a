"""Requests with made-up text, for traces that have only times and token counts.

The simulator bills text, and so stays a check on the planner that shares nothing with it.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from itertools import count, pairwise

from msgspec import Struct
from msgspec.json import encode

from keepwarm.simulator.requests import home_url, usual_dialect
from keepwarm.simulator.translate import MAX_TOKENS
from keepwarm.tools.replay.filler import prose
from keepwarm.tools.replay.traffic import Traffic

BYTES_PER_TOKEN = 4
ROUNDING = 128  # traces round `shared` down, so an end of block this near counts as the place
OPENING_QUESTION = 200  # tokens of a first request that are taken to be the user's
TOOLS = 4
SMALLEST_TOOL = 128  # bytes


class Counted(Struct, frozen=True):
    at: float
    conversation: Hashable
    model: str
    tokens: int
    shared: int  # the longest prefix that an earlier request had too
    output: int = 0


class Text:
    """What one request added, from token `start` to `end`. Later ones may share part of it.

    A place is a text and a token in it. `before` is the place that this text follows.
    """

    def __init__(self, before, end, reply=0, tools=False):
        self.before, self.tools = before, tools
        self.start, self.end = before[1] if before else 0, end
        self.reply_end = self.start + min(max(reply, 1), (end - self.start) // 2) if reply else 0
        self.cuts = sorted({end, self.reply_end} - {0, self.start})
        self.parts = []


class CountedRequest(Struct, frozen=True):
    """Its body is joined only when asked for, as a long trace would not fit in memory."""

    at: float
    writer: "RequestWriter"
    parts: list[tuple[str, bytes]]

    @property
    def url(self):
        return self.writer.url

    @property
    def body(self):
        ending = [] if self.parts[-1][0] == "user" else [("user", self.writer.text("user", "."))]
        return self.writer.body([*self.parts, *ending])


def traffic_from(calls, *, shrink=1, tools=0):
    """Blocks end wherever a later request stops sharing them.

    Every conversation opens with the same `tools` tokens of tools.
    """
    calls = sorted(calls, key=lambda call: call.at)
    forms = {model: Form(model, shrink) for model in {call.model for call in calls}}
    toolboxes = {model: (Text(None, tools, tools=True), tools) for model in forms}
    latest, ends = {}, []
    for call in calls:
        own = latest.get((call.model, call.conversation))
        earlier, reply = own or latest.get(call.model) or (None, 0)
        end = earlier and _cut(earlier, min(call.shared, call.tokens), call.tokens)
        if own is None and end is None and 0 < tools < call.tokens - 2 * OPENING_QUESTION:
            end = toolboxes[call.model]
        if not end or end[1] != call.tokens:
            end = Text(end, call.tokens, (reply or 1) if own else 0), call.tokens
        latest[call.model] = latest[call.model, call.conversation] = end, call.output
        ends.append(end)
    requests = [
        CountedRequest(call.at, forms[call.model].writer, forms[call.model].parts(end))
        for call, end in zip(calls, ends, strict=True)
    ]
    return Traffic(requests, BYTES_PER_TOKEN, shrink)


def _cut(place, shared, most):
    """The end of block nearest to `shared`, made if none is within `ROUNDING`."""
    if shared <= 0:
        return None
    text, end = place
    shared = min(shared, end)
    while text.before and shared <= text.start:
        text, end = text.before
    near = [(text, cut) for cut in text.cuts if cut <= min(end, most)]
    near += [text.before] if text.before else []
    # The end of a whole request comes first, since that is what a rounded count stands for.
    near = [place for place in near if abs(place[1] - shared) < ROUNDING]
    if near:
        return min(near, key=lambda p: (p[1] != p[0].end, abs(p[1] - shared)))
    text.cuts.insert(bisect_left(text.cuts, shared), shared)
    return text, shared


class Form:
    """Writes one model's texts."""

    def __init__(self, model, shrink):
        self.writer = RequestWriter(model)
        self._model, self._shrink, self._serials = model, shrink, count()
        self._chains = {}

    def parts(self, place):
        """Call in time order, so that what `place` builds on is written already."""
        text, end = place
        if place not in self._chains:
            before = self.parts(text.before) if text.before else []
            if not text.parts:
                self._write(text, before[-1][0] if before else "tools")
            self._chains[place] = before + text.parts[: text.cuts.index(end) + 1]
        return self._chains[place]

    def _write(self, text, last_role):
        opens = last_role == "tools" and not text.tools
        if opens and len(text.cuts) == 1 and text.end - text.start > 2 * OPENING_QUESTION:
            text.cuts.insert(0, text.end - OPENING_QUESTION)
        for start, end in pairwise([text.start, *text.cuts]):
            role = "user"
            if text.tools:
                role = "tools"
            elif opens and end < text.end:
                role = "system"
            elif last_role == "user" and end <= text.reply_end:
                role = "assistant"
            size = max(self._size(end) - self._size(start), 1)
            text.parts.append((role, self._json(role, size, next(self._serials))))

    def _size(self, tokens):
        return tokens * BYTES_PER_TOKEN // self._shrink

    def _json(self, role, size, serial):
        if role == "tools":
            tools = range(TOOLS if size >= TOOLS * SMALLEST_TOOL else 1)
            return b",".join(self._tool(size // len(tools), f"tool_{serial}_{n}") for n in tools)
        return self.writer.text(role, prose(size, (self._model, serial)))

    def _tool(self, size, name):
        description = prose(max(size - len(self.writer.tool(name, "")), 1), name)
        return self.writer.tool(name, description.replace("\n", " "))


class RequestWriter:
    """Writes one model's requests from parts that are encoded once, since most are sent again."""

    def __init__(self, model: str) -> None:
        self._dialect = dialect = usual_dialect(model)
        self.url = home_url(dialect, model)
        limit = "max_output_tokens" if dialect == "openai-responses" else "max_tokens"
        self._opening = encode({"model": model, limit: MAX_TOKENS})[:-1]

    def text(self, role: str, text: str) -> bytes:
        if role == "system" and self._dialect == "anthropic":
            return encode({"type": "text", "text": text})
        return encode({"role": role, "content": text})

    def tool(self, name: str, description: str) -> bytes:
        tool, schema = {"name": name, "description": description}, {"type": "object"}
        if self._dialect == "anthropic":
            return encode(tool | {"input_schema": schema})
        function = tool | {"parameters": schema}
        flat = self._dialect == "openai-responses"
        return encode({"type": "function", **(function if flat else {"function": function})})

    def body(self, parts: Sequence[tuple[str, bytes]]) -> bytes:
        """Each part has its role, which is "tools" for tools."""
        fields, at = [self._opening], 0
        for role in ("tools", "system") if self._dialect == "anthropic" else ("tools",):
            start = at
            while at < len(parts) and parts[at][0] == role:
                at += 1
            if at > start:
                fields.append(_listed(role, parts[start:at]))
        name = "input" if self._dialect == "openai-responses" else "messages"
        fields.append(_listed(name, parts[at:] or [("user", self.text("user", "."))]))
        return b",".join(fields) + b"}"


def _listed(name: str, parts: Sequence[tuple[str, bytes]]) -> bytes:
    return b'"%s":[%s]' % (name.encode(), b",".join([json for _, json in parts]))
