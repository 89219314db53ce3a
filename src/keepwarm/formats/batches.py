"""Anthropic's Message Batches, and OpenAI's batches with their output files."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from io import BytesIO
from typing import Any, NamedTuple

from msgspec import DecodeError, Raw, Struct, json

from keepwarm.formats.document import Json, objects
from keepwarm.formats.reply import dig
from keepwarm.providers.rules import DialectName

LARGEST_BATCH = 256 * 10**6  # bytes that Anthropic takes
SERVICE_TIER = "batch"
_LONGEST_LINE = 2**26
_OPENING = 4096  # bytes within which a file shows whether it may hold results
_UNREADABLE = (DecodeError, RecursionError, UnicodeDecodeError)


class Action(Enum):
    CREATE = auto()  # with all of its requests in the body; with no body, this lists batches
    LOOK = auto()  # at batches' states; or start one, from a file that was uploaded earlier
    RESULTS = auto()
    FILE = auto()  # which may hold results, or anything else


class BatchRoute(NamedTuple):
    action: Action
    dialect: DialectName
    name: str | None  # of the batch or file, where the path has it

    @property
    def links_to_results(self) -> bool:
        """Whether the reply may say where they are to be fetched."""
        return self.dialect == "anthropic" and self.action is not Action.RESULTS


_ROUTES = tuple(
    (re.compile(pattern + "/?$"), action, dialect)
    for pattern, action, dialect in (
        (r"/messages/batches()", Action.CREATE, "anthropic"),
        (r"/messages/batches/([^/]+)/results", Action.RESULTS, "anthropic"),
        (r"/messages/batches/([^/]+)", Action.LOOK, "anthropic"),
        (r"/batches(?:/([^/]+))?", Action.LOOK, "openai-chat"),
        (r"/files/([^/]+)/content", Action.FILE, "openai-chat"),
    )
)


def batch_route(path: str) -> BatchRoute | None:
    if "/batches" in path or "/files/" in path:
        for pattern, action, dialect in _ROUTES:
            if found := pattern.search(path):
                return BatchRoute(action, dialect, found[1] or None)
    return None


def creates_batch(method: str, path: str) -> bool:
    route = batch_route(path) if method == "POST" else None
    return route is not None and route.name is None


# Creating one


class _Request(Struct, gc=False):
    params: Raw


class _Creation(Struct):
    requests: list[_Request]


def requests_in(body: bytes) -> list[Raw]:
    """Each request's body, as a view of the batch's. Empty if that is no batch."""
    try:
        return [request.params for request in json.decode(body, type=_Creation).requests]
    except _UNREADABLE:
        return []


class _Limits(Struct, gc=False):
    model: str = ""
    max_tokens: int = 0


def limits_in(body: bytes) -> tuple[str, int]:
    """The model, if all requests name the same one, and the sum of their limits on output."""
    try:
        limits = [json.decode(request, type=_Limits) for request in requests_in(body)]
    except _UNREADABLE:
        return "", 0
    models = {each.model for each in limits}
    return models.pop() if len(models) == 1 else "", sum(each.max_tokens for each in limits)


def with_requests(body: bytes, old: Iterable[Raw], new: Iterable[bytes | None]) -> bytes:
    """`body` with new requests in place of the old. None keeps one, and no other byte changes."""
    view, written = memoryview(body), BytesIO()
    copied = end = 0
    for before, after in zip(old, new, strict=True):
        start = body.index(memoryview(before), end)
        end = start + len(before)
        if after is not None:
            written.write(view[copied:start])
            written.write(after)
            copied = end
    written.write(view[copied:])
    return written.getvalue()


# Its state


class State(NamedTuple):
    name: str
    output_file: str | None
    is_listed: bool  # among others


def states_in(body: bytes) -> list[State]:
    """Of the batch that a reply describes, or of those that it lists."""
    reply = _object(body)
    return [
        State(name, str(batch.get("output_file_id") or "") or None, batch is not reply)
        for batch in objects(reply.get("data", [reply]))
        if isinstance(name := batch.get("id"), str)
    ]


_RESULTS_URL = re.compile(
    rb'("results_url"\s*:\s*")https?://[^"?\\]*?(/v1/messages/batches/[\w-]+/results")'
)


def with_results_at(body: bytes, base: str) -> bytes:
    """A reply about batches, with each link to results under `base` and not the provider's URL."""
    inner = json.encode(base)[1:-1]
    return _RESULTS_URL.sub(lambda found: found[1] + inner + found[2], body)


# Its results


class Result(NamedTuple):
    """A request that succeeded. No other is billed."""

    name: str  # the same however it is fetched, and unlike any other result's
    dialect: DialectName
    body: Json  # as a single call's reply would be


class Results:
    """Reads a file of results as it passes, and keeps only its unfinished line."""

    def __init__(self, route: BatchRoute) -> None:
        self._route = route
        self._line = bytearray()
        self._is_results = route.action is Action.RESULTS
        self._skips = False  # the rest of the current line
        self._may_be_cut = False  # the current line may lack its start or its end
        self.is_other_file = False
        self.unread = 0  # lines that were too long or not understood

    def may_begin_midway(self) -> None:
        self._may_be_cut = True

    def feed(self, data: bytes) -> Iterator[Result]:
        start = 0
        while start < len(data) and not self.is_other_file:
            end = data.find(b"\n", start)
            if not self._skips:
                self._line += data[start : len(data) if end < 0 else end]
                self._check()
            if end < 0:
                return
            yield from self._end_line()
            start = end + 1

    def end(self) -> Iterator[Result]:
        """The last line may have no newline, or the reader may have stopped inside it."""
        self._may_be_cut = True
        return self._end_line()

    def _end_line(self) -> Iterator[Result]:
        may_be_cut, self._may_be_cut = self._may_be_cut, False
        line, self._line, self._skips = self._line, bytearray(), False
        if not line or line.isspace():
            return
        entry = _object(line)
        if "custom_id" in entry and (self._is_results or _is_output(entry)):
            self._is_results = True
            yield from filter(None, [self._result(entry)])
        elif not may_be_cut:
            self.unread += self._is_results
            self.is_other_file = not self._is_results

    def _check(self) -> None:
        line = self._line
        if not (self._is_results or self._may_be_cut) and len(line) >= _OPENING:
            opening = line[:_OPENING].lstrip()
            named = b'"custom_id"' in opening or b'"response"' in opening
            self.is_other_file = not (opening.startswith(b"{") and named)
        if len(line) > _LONGEST_LINE or self.is_other_file:
            self.unread += self._is_results
            self._line, self._skips = bytearray(), True

    def _result(self, entry: Json) -> Result | None:
        dialect = self._route.dialect
        if self._route.action is Action.RESULTS:
            succeeded = dig(entry, "result", "type") == "succeeded"
            body = dig(entry, "result", "message")
            name = self._route.name, entry["custom_id"]
        else:
            succeeded = dig(entry, "response", "status_code") == 200
            body = dig(entry, "response", "body")
            given = entry.get("id") or dig(entry, "response", "request_id")
            name = given or self._route.name, entry["custom_id"]
            if dig(body, "usage", "input_tokens") is not None:
                dialect = "openai-responses"
        if not succeeded or not isinstance(body, dict):
            return None
        return Result(json.encode(name).decode(), dialect, body)


def _is_output(entry: Json) -> bool:
    """A failed request's line has an error, and no response."""
    has_status = isinstance(dig(entry, "response", "status_code"), int)
    return has_status or (entry.get("response", 0) is None and "error" in entry)


def _object(text: bytes | bytearray) -> Json:
    try:
        value: Any = json.decode(text)
    except _UNREADABLE:
        return {}
    return value if isinstance(value, dict) else {}
