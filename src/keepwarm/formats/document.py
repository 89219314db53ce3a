"""A request's JSON, of which only the parts that are needed get decoded.

A node is either `Raw` bytes or a container of nodes. An edit returns a new document and copies
every untouched value byte for byte, so no number, escape or key order can change on the way.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec import DecodeError, Raw, Struct, json
from xxhash import xxh3_128

Json = dict[str, Any]
Path = tuple[str | int, ...]

_SHORT_BODY = 20_000  # below this, a plain parse is as quick
_UNSETTLED = 3  # callers move their own markers along the last few messages
_PROBE = 48
_MAX_CHECKPOINTS = 512
_MAX_ITEMS = 50_000  # over all checkpoints


class _Lists(Struct):
    """A long list of any other name is read too, only without this shortcut."""

    messages: list[Raw] = []
    input: list[Raw] = []
    contents: list[Raw] = []


_read_lists = json.Decoder(_Lists).decode
_read_object = json.Decoder(dict[str, Raw]).decode


class Checkpoint(Struct, eq=False):
    """A body up to the start of one item of its list."""

    key: str
    gap: int  # bytes between one item and the next
    starts: list[int]  # of each item, up to and including that one
    stop: int  # the last of those
    probe: bytes  # its last few bytes, which rule most other bodies out at once
    digest: int
    reading: Any = None  # whatever the reader made of the items before it

    @property
    def count(self) -> int:
        return len(self.starts) - 1


class History:
    """A request's long list of messages, as places in its bytes. It stands for a `list[Raw]`.

    Most requests repeat an earlier one and add a turn. One hash proves that, and then only the new
    end has to be parsed. An item is cut out only when someone asks for it.
    """

    def __init__(self, body: memoryview, starts: list[int], gap: int) -> None:
        self._body = body
        self._starts = starts  # with one more, where a further item would start
        self._gap = gap
        self._edits: dict[int, Raw] = {}
        self.resumed: Checkpoint | None = None
        self.checkpoint: Checkpoint | None = None

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Raw:
        index = range(len(self))[index]  # as in a list, -1 is the last
        if index in self._edits:
            return self._edits[index]
        return Raw(self._body[self._starts[index] : self._starts[index + 1] - self._gap])

    def __iter__(self) -> Iterator[Raw]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: int, item: Raw) -> None:
        self._edits[range(len(self))[index]] = item

    def cut(self, start: int, stop: int) -> Sequence[Raw | memoryview]:
        if self._edits:
            return [self[index] for index in range(start, stop)]
        body, gap = self._body, self._gap
        return [body[at : end - gap] for at, end in pairwise(self._starts[start : stop + 1])]

    def copy(self) -> "History":
        twin = History(self._body, self._starts, self._gap)
        twin._edits = self._edits.copy()
        twin.resumed, twin.checkpoint = self.resumed, self.checkpoint
        return twin

    def untouched(self, start: int, stop: int) -> bool:
        return not any(start <= index < stop for index in self._edits)

    def pieces(self) -> Iterator[bytes | memoryview | Raw]:
        yield b"["
        at = self._starts[0]
        for index in sorted(self._edits):
            yield self._body[at : self._starts[index]]
            yield self._edits[index]
            at = self._starts[index + 1] - self._gap
        yield self._body[at : self._starts[-1] - self._gap]
        yield b"]"


def cut(items: list[Raw] | History, start: int, stop: int) -> Sequence[Raw | memoryview]:
    """The bytes of a row of items."""
    return items.cut(start, stop) if isinstance(items, History) else items[start:stop]


class Slicer:
    def __init__(self) -> None:
        self._checkpoints: list[Checkpoint] = []  # the latest last
        self._items = 0

    def slice(self, body: bytes) -> dict[str, Any]:
        """A body's fields, undecoded, with its long list as a `History` where that can be done."""
        if len(body) < _SHORT_BODY:
            return _read_object(body)
        view = memoryview(body)
        known, hashed = self._recall(body, view)
        before = known.starts[:-1] if known else []
        rest = body[: known.starts[0]] + body[known.stop :] if known else body
        found = _locate(rest)
        if found is None or (known and (known.key, known.gap, known.starts[0]) != found[:3]):
            return _read_object(body)
        key, gap, start, lengths, root = found
        first = known.stop if known else start
        starts = [*before, *accumulate((length + gap for length in lengths), initial=first)]
        root[key] = history = History(view, starts, gap)
        history.resumed = history.checkpoint = known
        count = len(history) - _UNSETTLED
        if count > len(before):
            stop = starts[count]
            hashed.update(view[first if known else 0 : stop])
            probe = body[max(0, stop - _PROBE) : stop]
            history.checkpoint = Checkpoint(
                key, gap, starts[: count + 1], stop, probe, hashed.intdigest()
            )
        self._keep(history.checkpoint, known)
        return root

    def _recall(self, body: bytes, view: memoryview) -> tuple[Checkpoint | None, Any]:
        tries, size = 0, len(body)
        for known in reversed(self._checkpoints):
            if known.stop < size and body.endswith(known.probe, 0, known.stop):
                hashed = xxh3_128(view[: known.stop])
                if hashed.intdigest() == known.digest:
                    return known, hashed
                if (tries := tries + 1) > 3:  # by now a plain parse would have been quicker
                    break
        return None, xxh3_128()

    def _keep(self, new: Checkpoint | None, old: Checkpoint | None) -> None:
        kept = self._checkpoints
        if old is not None:
            kept.remove(old)
            self._items -= old.count
        if new is not None:
            kept.append(new)
            self._items += new.count
        while len(kept) > _MAX_CHECKPOINTS or (self._items > _MAX_ITEMS and len(kept) > 1):
            self._items -= kept.pop(0).count


def _locate(body: bytes) -> tuple[str, int, int, list[int], dict[str, Any]] | None:
    """The long list's key, gap, start and item lengths, and the body's other fields.

    msgspec does not say where a slice lies. The places are worked out from the lengths, and then
    proved: each item is where it should be, and without them the list is empty.
    """
    try:
        lists = _read_lists(body)
        key = max(lists.__struct_fields__, key=lambda name: len(getattr(lists, name)))
        items: list[Raw] = getattr(lists, key)
        if len(items) < 2:
            return None
        start = body.index(b"[", body.index(f'"{key}":'.encode())) + 1
        start = body.index(memoryview(items[0])[:1], start)
        first_end = start + len(items[0])
        between = body[first_end : body.index(memoryview(items[1])[:1], first_end)]
        if not body.startswith(joined := between.join(items), start):
            return None
        root = _read_object(body[:start] + body[start + len(joined) :])
        if between.strip() != b"," or bytes(root.get(key, b""))[1:].strip() != b"]":
            return None
    except (DecodeError, ValueError):
        return None
    return key, len(between), start, list(map(len, items)), root


_LISTS = (list, History)
_OPENERS: dict[int, json.Decoder[Any]] = {
    ord("{"): json.Decoder(dict[str, Raw]),
    ord("["): json.Decoder(list[Raw]),
}


def opened(node: Any) -> Any:
    """One level of `node` as a dict or list of its own; a scalar comes back as it is."""
    if not isinstance(node, Raw):
        return node.copy() if isinstance(node, (dict, list, History)) else node
    opener = _OPENERS.get(memoryview(node)[0])
    return opener.decode(node) if opener else node


def closed(node: Any) -> Raw:
    if isinstance(node, History):
        return Raw(b"".join(node.pieces()))
    return node if isinstance(node, Raw) else Raw(json.encode(node))


def decoded(node: Any) -> Any:
    return json.decode(closed(node))


def is_string(node: Any) -> bool:
    return isinstance(node, Raw) and memoryview(node)[0] == ord('"')


def objects(value: object) -> list[Json]:
    """The objects in a decoded value that ought to be a list of them."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


class Document:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    @classmethod
    def parse(cls, body: bytes, slicer: Slicer | None = None) -> "Document":
        return cls((slicer or Slicer()).slice(body))

    def encode(self) -> bytes:
        pieces: list[Any] = []
        for key, node in self._root.items():
            pieces += (b"," if pieces else b"{", json.encode(key), b":")
            pieces += node.pieces() if isinstance(node, History) else (closed(node),)
        return b"".join([*(pieces or [b"{"]), b"}"])

    def __contains__(self, key: str) -> bool:
        return key in self._root

    def node(self, *path: str | int) -> Any:
        """The undecoded node at `path`, or None."""
        node: Any = self._root
        for step in path:
            box = opened(node) if isinstance(node, Raw) else node
            if isinstance(box, dict):
                node = box.get(step)
            elif isinstance(box, _LISTS) and isinstance(step, int):
                node = box[step] if -len(box) <= step < len(box) else None
            else:
                return None
        return node

    def get(self, *path: str | int) -> Any:
        """The decoded value at `path`, or None."""
        if path and path[0] not in self._root:  # as for most fields that are asked about
            return None
        node = self.node(*path)
        return None if node is None else decoded(node)

    def model(self) -> str | None:
        model = self.get("model")
        return model if isinstance(model, str) else None

    def items(self, *path: str) -> tuple[list[Raw] | History, bool]:
        """The list at `path`, and whether it was written bare: as its one item alone."""
        node = self.node(*path)
        if isinstance(node, Raw):
            box = opened(node)
            if not isinstance(box, list):
                return ([] if memoryview(node)[0] == ord("n") else [node]), True
            node = box
            if len(path) == 1:
                self._root[path[0]] = box  # an edit then need not slice the long list again
        return node or [], False

    def edit(self, path: Path, change: Callable[[Any], Any]) -> "Document":
        """A copy with the node at `path` (None if absent) replaced by `change(node)`."""
        return Document(_rewrite(self._root, path, change))

    def set(self, path: Path, value: object) -> "Document":
        return self.edit(path, lambda _: value)

    def without(self, *keys: str) -> "Document":
        return Document({key: node for key, node in self._root.items() if key not in keys})

    def splice(self, path: Path, start: int, stop: int, values: list[Any]) -> "Document":
        """A copy with `[start:stop]` of the list at `path` replaced."""

        def change(node: Any) -> list[Raw]:
            items: list[Raw] = list(opened(node))
            items[start:stop] = map(closed, values)
            return items

        return self.edit(path, change)


def _rewrite(node: Any, path: Path, change: Callable[[Any], Any]) -> Any:
    box = opened(node)
    step = path[0]
    if isinstance(step, str) and not isinstance(box, dict):
        if box is not None and decoded(box) is not None:
            raise TypeError("not an object")
        box = {}
    child = box.get(step) if isinstance(step, str) else box[step]
    new = _rewrite(child, path[1:], change) if path[1:] else change(child)
    # Whatever was sliced stays sliced, and all else is closed again.
    box[step] = new if isinstance(child, _LISTS) else closed(new)
    return box
