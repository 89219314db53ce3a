"""Turns a document into blocks, decoding only the items that it has not seen in this place."""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b
from itertools import filterfalse, islice
from typing import Any

from msgspec import Struct
from msgspec.json import decode, encode
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from keepwarm.bounded import Bounded
from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import (
    IMAGES,
    Block,
    Kind,
    Part,
    Request,
    Run,
    Section,
    Separator,
    weigh,
)
from keepwarm.formats.document import Document, History, closed, cut, opened
from keepwarm.providers.rules import Rules

HEAD_BYTES = 1024
_OPENING_BLOCKS = 8  # only so many blocks of a run get a head and a gist of their own
_GIST_WORDS = 10
_MOST_WORD_LENGTH = 40
_UNSIGNED = 2**64 - 1
_DIGIT = re.compile(r"\d")
_MERGED = (Kind.TOOL_CALL, Kind.TOOL_RESULT)
# An enum is slow to give up a member.
_TOOLS, _IMAGE = Section.TOOLS, Kind.IMAGE
_NO_BLOCK = Block(Kind.OTHER, "", 0, None, False, 0, 0, 0, 0, 0, 0, 0)  # before a run's first
_pack_pair = struct.Struct(">QQ").pack
_from_bytes = int.from_bytes

# A request's options are its URL, its headers, and every field that is not part of the prompt.
_MOST_OPTIONS, _LONGEST_NAME = 64, 80
_GROUPS = ("onfig", "Fields", "_options")  # how the name of a field that holds options ends
# These differ on every call by design, and are not compared.
_PER_CALL_FIELDS = frozenset(("previous_response_id", "previous_interaction_id"))
_PER_CALL_HEADER = re.compile(
    r"x-(stainless|keepwarm|datadog|b3|amz-(date|content))|amz-sdk-|content-(length|md5|digest)"
    r"|(date|digest|baggage|b3|signature(-input)?)$|.*(trace|idempotency|(request|correlation)-?id)"
)
# No host is known to keep a cache for each value of these.
_HARMLESS = re.compile(
    r"(.*\.)?(max\w*tokens|temperature|top_?[pk]|seed|n|candidate_?count|stop\w*|\w*penalty"
    r"|\w*logprobs|logit_bias|stream|store|background|include\w*|thread|diagnostics"
    r"|comparison_response_id)"
    r"|(accept.*|connection|cookie|user-agent|authorization|.*(api-key|-token)) header",
    re.IGNORECASE,
)


class Keyed:
    """Keyed hashes, which can be stored and shared without giving a prompt away."""

    def __init__(self, secret: bytes) -> None:
        self._blank = blake2b(key=blake2b(secret).digest(), digest_size=8)

    def of_bytes(self, data: bytes) -> int:
        state = self._blank.copy()
        state.update(data)
        return _from_bytes(state.digest()) >> 1  # 63 bits fit every store's integer

    def __call__(self, *values: object) -> int:
        return self.of_bytes(repr(values).encode())


class _Notes(Struct, frozen=True):
    """What few items have."""

    markers: list[tuple[int, str]] = []  # the caller's: place in the run, and lifetime
    marked: list[int] = []  # the items that hold them
    code_calls: set[str] = set()  # the ids of tool calls that were made by code execution

    def add(self, more: "_Notes") -> None:
        self.markers.extend(more.markers)
        self.marked.extend(more.marked)
        self.code_calls.update(more.code_calls)


class _Item(Struct, frozen=True, gc=False):
    """An item's blocks, and the state of its run once they are read."""

    blocks: tuple[Block, ...] = ()
    last: Block = _NO_BLOCK
    count: int = 0
    images: bool = False
    notes: _Notes | None = None  # of this item alone


class _Reading(Struct, frozen=True):
    """How far a run had been read at a checkpoint."""

    seed: int
    key: int
    item: _Item
    blocks: list[Block]
    notes: _Notes


class Reader:
    def __init__(self, keyed: Keyed, capacity: int = 8000) -> None:
        self._keyed = keyed
        self._capacity = capacity
        # Two generations make an LRU with no bookkeeping on a hit. They turn over only between
        # requests, so even a conversation longer than `capacity` is never decoded twice.
        self._young: dict[int, _Item] = {}
        self._old: dict[int, _Item] = {}
        self._options: Bounded[int, dict[str, int]] = Bounded(256)  # most requests repeat theirs

    def read(self, dialect: Dialect, document: Document, rules: Rules) -> Request:
        if len(self._young) > self._capacity:
            self._old, self._young = self._young, {}
        request = Request(document, [], [], [], {})
        request.forbids_storing = dialect.forbids_storing(document)
        has_images = False
        for run in dialect.runs(document, rules):
            run.start = len(request.blocks)
            notes = _Notes()
            end = self._read_run(dialect, run, request.blocks, notes)
            request.markers += [(run.start + index, ttl) for index, ttl in notes.markers]
            request.marked += [run.path if run.bare else (*run.path, at) for at in notes.marked]
            if end.count:
                request.runs.append(run)
            has_images |= end.images and run.section is Section.MESSAGES
        for separator in dialect.separators:
            self._separate(request, separator, rules, has_images)
        return request

    def options(self, request: Request, url: str, headers: Mapping[str, str]) -> dict[str, int]:
        """A short keyed hash of each, by name."""
        found = [("URL", url), *_fields_beside(request)]
        for header, value in headers.items():
            # An AWS signature covers the body and the time, so it never repeats.
            if (name := _option_name(header)) and not value.startswith("AWS4-"):
                found.append((name, value))
        if (hashes := self._options.get(key := hash(tuple(found)))) is None:
            first = found[:_MOST_OPTIONS]
            hashes = {name[:_LONGEST_NAME]: self._keyed(value) >> 32 for name, value in first}
            self._options.put(key, hashes)
        return hashes

    def _separate(self, request: Request, row: Separator, rules: Rules, has_images: bool) -> None:
        """Hash the field, and name it on the first run that its change would lose."""
        section = row.section if row.only is None or row.only(rules) else row.slot
        if section is None:
            return
        name = row.field
        if name == IMAGES:
            if has_images:
                request.settings[name] = 1
        elif (value := request.document.get(*name.split("."))) not in (None, *row.defaults):
            request.settings[name] = self._keyed.of_bytes(encode(value, order="sorted"))
        first = next((run for run in request.runs if run.section >= section), None)
        for run in request.runs:
            if run is first:
                run.separators += (name,)
            if run.section is row.slot or (run is first and name in request.settings):
                run.settings += (name,)

    def _read_run(self, dialect: Dialect, run: Run, blocks: list[Block], notes: _Notes) -> _Item:
        items, young, old, item = run.items, self._young, self._old, _Item()
        stretch = range(len(items)) if run.stretch is None else run.stretch
        start, checkpoint = stretch.start, None
        key = seed = hash((dialect.name, run.section, run.path, start)) & _UNSIGNED
        if isinstance(items, History) and run.section is Section.MESSAGES:
            known = items.resumed
            reading: _Reading | None = known.reading if known else None
            if known and reading and reading.seed == seed and items.untouched(start, known.count):
                start, key, item = known.count, reading.key, reading.item
                blocks += reading.blocks
                notes.add(reading.notes)
            if items.checkpoint and items.untouched(stretch.start, items.checkpoint.count):
                checkpoint = items.checkpoint
        settled = checkpoint.count if checkpoint else None
        for number, raw in enumerate(cut(items, start, stretch.stop), start):
            if checkpoint and number == settled:
                checkpoint.reading = _Reading(seed, key, item, blocks[run.start :], _Notes())
                checkpoint.reading.notes.add(notes)
            # Seeding with the last key makes each key stand for the whole run so far.
            key = xxh3_64_intdigest(raw, key)
            item = young[key] = (
                young.get(key)
                or old.get(key)
                or self._read_item(dialect.parts(run, decode(raw)), run, number, item, notes)
            )
            blocks += item.blocks
            if item.notes is not None:
                notes.add(item.notes)
        return item

    def _read_item(
        self, parts: Iterable[Part], run: Run, number: int, before: _Item, earlier: _Notes
    ) -> _Item:
        """Every block of a new conversation passes here, and each call in the loop shows."""
        last, count, images, notes = before.last, before.count, before.images, None
        blocks: list[Block] = []
        of_bytes, is_tools = self._keyed.of_bytes, run.section is _TOOLS
        for part in parts:
            kind, value = part.kind, part.value
            if part.markers or part.by_code or notes or earlier.code_calls:
                notes = _noted(part, count - (kind is None), notes or _Notes(), earlier)
            if kind is None:
                continue
            # Providers parse a block's own fields, but render schemas and arguments as written.
            fields = sorted(value.items()) if type(value) is dict else value
            content = encode((part.role, not (blocks or is_tools), part.frame, fields))
            digest = head = gist = of_bytes(xxh3_128_digest(content))
            if count < _OPENING_BLOCKS or is_tools:
                head, gist = of_bytes(content[:HEAD_BYTES]), self._keyed(part.name or _gist(value))
            text, media = weigh(part)
            last = Block(
                kind,
                part.role,
                number,
                part.index,
                part.markable,
                digest,
                head,
                gist,
                of_bytes(_pack_pair(last.chain, digest)),
                last.size + text + media,
                last.position + (kind is not last.kind or kind not in _MERGED),
                last.opaque + (media > 0),
            )
            blocks.append(last)
            count += 1
            images = images or kind is _IMAGE
        if notes and notes.markers:
            notes.marked.append(number)
        noted = notes and (notes.markers or notes.code_calls)
        return _Item(tuple(blocks), last, count, images, notes if noted else None)


def _fields_beside(request: Request) -> Iterator[tuple[str, str | bytes]]:
    """The fields that hold no part of the prompt, with dots in the names of inner ones."""
    prompt = {run.path for run in request.runs}
    fields = request.document.node().items()
    pending: list[tuple[tuple[str, ...], Any]] = [((name,), node) for name, node in fields]
    for path, node in pending:  # it grows by what each group holds
        if path in prompt or path[-1] in _PER_CALL_FIELDS:
            continue
        if path[-1].endswith(_GROUPS) and isinstance(group := opened(node), dict):
            pending += (((*path, name), inner) for name, inner in group.items())
        else:
            yield ".".join(path), bytes(closed(node))


@lru_cache(maxsize=256)
def _option_name(header: str) -> str | None:
    return None if _PER_CALL_HEADER.match(header.lower()) else f"{header.lower()} header"


def is_harmless(option: str) -> bool:
    return _HARMLESS.fullmatch(option) is not None


def _noted(part: Part, place: int, notes: _Notes, earlier: _Notes) -> _Notes:
    """Add the part's markers, and its call if code made that, to the `notes` of its item."""
    notes.markers.extend((place, ttl) for ttl in part.markers)
    if part.by_code and part.call is not None:
        notes.code_calls.add(part.call)
    # The model reads neither such a call nor its result, and a marker there is refused.
    if part.by_code or part.call in earlier.code_calls or part.call in notes.code_calls:
        part.markable = False
    return notes


def _gist(value: Any) -> list[str]:
    if not isinstance(value, str):
        return []
    words = filterfalse(_DIGIT.search, value[: _GIST_WORDS * _MOST_WORD_LENGTH].split())
    return list(islice(words, _GIST_WORDS))
