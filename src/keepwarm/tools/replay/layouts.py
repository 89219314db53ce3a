"""Turns rows into layouts that have lengths and hashes, but no text.

All the rows' prompts are first joined into one tree of prefixes, because a later row can show where
a block of an earlier prompt ended, or how long a prefix was. Each call's layout then keeps only a
few dozen blocks, so the work on a call does not grow with its history.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import count, islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.record import OwnMarkers
from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.formats.base import MARKED
from keepwarm.formats.blocks import Block, Kind
from keepwarm.formats.reader import Keyed
from keepwarm.planning.places import Caller
from keepwarm.providers.rules import Control, Rules
from keepwarm.tools.replay.rows import Row

LAST_BLOCKS = 32  # of a prompt, which is more than a provider looks back
LANDMARKS = 8  # besides those, it keeps so many first blocks, and so many of its deepest forks
ROUNDING = 128  # tokens; traces round `shared` down, so a block's end this near is the place
OPENING_QUESTION = 200  # tokens of a first request that are taken to be the user's
_ESTIMATE_ERROR = 0.25  # a reported length further than this from an estimate is of another prefix
_DRIFT = 0.01  # by so much can a provider count one prefix differently on the next turn
_KEYED, _NAMES = Keyed(b"replay"), count(1)


class TextlessLayout(Layout):
    """A layout with no request behind it. Each block's `size` is its prefix's length in tokens."""

    def __init__(self, blocks: list[Block], rules: Rules, cache: int = 0, apart: int = 0) -> None:
        self.blocks, self.rules, self.cache, self.apart = blocks, rules, cache, apart
        self.ids, self.last = [block.chain for block in blocks], len(blocks) - 1
        self.theirs = Marking()
        opening = [*takewhile(("tools", "system").__contains__, (each.role for each in blocks))]
        self.tools = range(opening.count("tools"))
        self.system = range(self.tools.stop, len(opening))
        self.messages = range(len(opening), len(blocks))

    def tokens(self, index: int) -> int:
        return self.blocks[index].size if index >= 0 else 0

    def is_cacheable(self, index: int) -> bool:
        return index >= 0 and self.blocks[index].size >= self.rules.minimum

    def markable(self, index: int) -> bool:
        rules, role = self.rules, self.blocks[index].role
        if rules.control is Control.BREAKPOINTS:
            return role in ("system", "user")
        return rules.control in MARKED and (rules.marks_tools or role != "tools")


def block_of(name: int, tokens: int, role: str, position: int = 0, message: int = 0) -> Block:
    return Block(Kind.OTHER, role, message, None, True, name, name, name, name, tokens, position, 0)


class Call(Struct, frozen=True):
    at: float
    layout: Layout  # with the caller's own marking
    sent: Marking = Marking()  # as it really went
    caller: Caller = Caller(0, 0, 0)
    conversation: str = ""
    read: int = -1  # the block that ended what it really read
    found: Entry | None = None  # at that block, if something outside the traffic had left it
    upkeep: bool = False  # a ping or a warming request, which each policy sends for itself

    def on(self, rules: Rules) -> "Call":
        """The same call to another model, less the markers that this one does not take."""
        layout = copy(self.layout)
        layout.rules = _by_position(rules)

        def moved(marking: Marking) -> Marking:
            taken = (each for each in marking.markers if layout.markable(each.index))
            markers = tuple(Marker(m.index, rules.lifetime(m.lifetime.name)) for m in taken)
            lifetime = marking.lifetime and rules.lifetime(marking.lifetime.name)
            return Marking(markers, lifetime, marking.explicit and bool(markers))

        layout.theirs = moved(layout.theirs)
        return replace(self, layout=layout, sent=moved(self.sent))


def calls_of(rows: Sequence[Row], rules: Rules) -> list[Call]:
    """The rows are one model's, in time order."""
    tree = _Tree(_by_position(rules))
    return [tree.call(branch) for branch in [*map(tree.add, rows)]]


def _by_position(rules: Rules) -> Rules:
    """Such a layout leaves blocks out, so a look-back has to go by their positions."""
    return replace(rules, merges_tool_runs=True)


@dataclass(eq=False, slots=True)
class _Prefix:
    parent: "_Prefix | None"  # None for the empty prefix
    tokens: int
    role: str  # of its last block
    position: int | None = None  # as the provider counts when it looks back, if that is known
    is_counted: bool = False  # `tokens` is the provider's own count
    is_end: bool = False  # of a whole request
    lifetime: str | None = None  # that it was last cached for
    children: int = 0
    # These are settled once the tree is whole.
    block: Block | None = None
    landmarks: tuple["_Prefix", ...] = ()

    def __iter__(self) -> Iterator["_Prefix"]:
        """Itself and the prefixes in it, the longest first."""
        prefix = self
        while prefix.parent is not None:
            yield prefix
            prefix = prefix.parent

    def extend(self, tokens: int, role: str, position: int | None = None) -> "_Prefix":
        self.children += 1
        return _Prefix(self, tokens, role, position)

    def near(self, tokens: int, slack: float) -> list["_Prefix"]:
        """Those in it that have about this length, the nearest first."""
        longer = takewhile(lambda each: each.tokens >= tokens - slack, self)
        near = (each for each in longer if each.tokens <= tokens + slack)
        return sorted(near, key=lambda each: abs(each.tokens - tokens))

    def cut(self, tokens: int) -> "_Prefix":
        """The one in it that has this length. A block is cut in two, if need be."""
        *_, child = self, *takewhile(lambda each: each.tokens >= tokens, self)
        if child.tokens <= tokens or tokens <= 0:
            return child
        child.parent = _Prefix(child.parent, tokens, child.role, children=1)
        return child.parent

    def could_be(self, tokens: int) -> bool:
        return abs(self.tokens - tokens) <= tokens * (
            _DRIFT if self.is_counted else _ESTIMATE_ERROR
        )

    def count(self, tokens: int) -> None:
        """The first count stands, so that a prefix has one length in all calls."""
        if not self.is_counted:
            self.tokens, self.is_counted = tokens, True
            for shorter in takewhile(lambda each: each.tokens > tokens, islice(self, 1, None)):
                shorter.tokens = tokens

    def settle(self) -> Block:
        """Its block. The shorter prefixes in it are settled first."""
        for each in reversed([*takewhile(lambda each: each.block is None, self)]):
            parent = each.parent
            assert parent is not None
            before = parent.block or block_of(0, 0, "")
            position = before.position + 1 if each.position is None else each.position
            message = before.item + (each.role != before.role)
            each.tokens = max(each.tokens, before.size)
            each.block = block_of(next(_NAMES), each.tokens, each.role, position, message)
            each.landmarks = kept = parent.landmarks
            if len(kept) < LANDMARKS or each.children > 1:
                each.landmarks = (*kept[:LANDMARKS], *kept[LANDMARKS:][1 - LANDMARKS :], each)
        assert self.block is not None
        return self.block


_Marks = list[tuple[_Prefix, str]]  # each with its lifetime


class _Branch(Struct, frozen=True):
    row: Row
    end: _Prefix
    read: _Prefix | None
    own: _Marks
    sent: _Marks
    asked: OwnMarkers  # for the whole request


class _Tree:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._root = rules, _Prefix(None, 0, "")
        self._named: dict[tuple[int, int | None], _Prefix] = {}  # by name and routing key
        # The end of the latest request, and its output: by account, and by conversation in that.
        self._latest: dict[tuple[str, ...], tuple[_Prefix, int]] = {}

    def add(self, row: Row) -> _Branch:
        branch = self._by_names(row, row.markers) if row.markers else self._by_counts(row)
        for prefix, lifetime in branch.sent:
            prefix.lifetime = lifetime
        if row.kind == "call":
            branch.end.is_end = True
            for key in (row.account,), (row.account, row.conversation):
                self._latest[key] = branch.end, row.output
        return branch

    def _by_names(self, row: Row, stored: OwnMarkers) -> _Branch:
        """The row names some of its prefixes, with estimates of their lengths."""
        key = stored.key if self._rules.key_separates else None
        known = [self._named.get((name, key)) for name, *_ in stored.prefixes]
        shared = max((at for at, prefix in enumerate(known) if prefix), default=-1)
        end, whole = known[shared] or self._root, stored.prefixes[-1][1]
        # The estimates of what is new are stretched to fit between the shared part and the total.
        start, estimated = end.tokens, stored.prefixes[shared][1] if shared >= 0 else 0
        stretch = max(whole - start, 0) / max(whole - estimated, 1)
        by_estimate: dict[int, _Prefix] = {}
        for at, (name, tokens, role, position) in enumerate(stored.prefixes):
            if at > shared:
                end = end.extend(start + round((tokens - estimated) * stretch), role, position)
            prefix = end if at >= shared else known[at] or end.cut(min(tokens, start))
            by_estimate[tokens] = self._named[name, key] = prefix
        went = stored.sent or stored
        own, sent = (
            [(by_estimate[tokens], name) for tokens, name in each.marks if tokens in by_estimate]
            for each in (stored, went)
        )
        # Reads and writes end at entries, so the bill gives the true lengths of two prefixes.
        cached = [prefix for prefix, _ in sent]
        cached += [end] if self._rules.control is Control.BREAKPOINTS and not went.explicit else []
        written_to = cached.pop() if row.written and cached else None
        if written_to and written_to.could_be(tokens := row.read + sum(row.written.values())):
            written_to.count(tokens)
        end.count(whole)
        earlier = [each for each in known if each and (each.lifetime or each.is_end or not sent)]
        entries = (each for each in (*earlier, *cached) if each.could_be(row.read))
        read = min(entries, key=lambda each: abs(each.tokens - row.read), default=None)
        if row.read:
            (read := read or end.cut(row.read)).count(row.read)
        return _Branch(row, end, read, own, sent, stored)

    def _by_counts(self, row: Row) -> _Branch:
        """It shares its start with its conversation's latest request, or else its account's.

        Whatever was read or written is put down to the caller's markers, and none to keepwarm's.
        """
        follows = self._latest.get((row.account, row.conversation))
        earlier, reply = follows or self._latest.get((row.account,), (self._root, 0))
        end, slack = self._root, max(ROUNDING, row.shared_error)
        if (shared := min(row.shared, row.tokens, earlier.tokens)) > 0:
            near = [each for each in earlier.near(shared, slack) if each.tokens <= row.tokens]
            # The end of a whole request comes first, since that is what a rounded count stands for.
            end = min(near, key=lambda each: not each.is_end) if near else earlier.cut(shared)
        new = row.tokens - end.tokens
        if end is self._root and new > 2 * OPENING_QUESTION:
            end = end.extend(row.tokens - OPENING_QUESTION, "system")
        elif follows and end.role == "user" and new > 1:
            end = end.extend(end.tokens + min(max(reply, 1), new // 2), "assistant")
        end = end.extend(row.tokens, "user") if new else end
        near = end.near(row.read, row.read * _DRIFT + self._rules.step - 1) if row.read else []
        is_marked = self._rules.control in (Control.MARKERS, Control.BREAKPOINTS)
        read = next((each for each in near if each.lifetime or not is_marked), None)
        read = read or (end.cut(row.read) if row.read else None)
        if not is_marked:
            return _Branch(row, end, read, [], [], OwnMarkers())
        marks, cached = [], row.read
        for name in sorted(row.written, key=lambda name: -self._rules.lifetime(name).seconds):
            cached += row.written[name]
            marks.append((end.cut(cached), name))
        if read:
            marks.insert(0, (read, marks[0][1] if marks else read.lifetime or ""))
        is_explicit = bool(marks) and row.tokens - cached > ROUNDING
        return _Branch(row, end, read, marks, marks, OwnMarkers(explicit=is_explicit))

    def call(self, branch: _Branch) -> Call:
        """Only once every row has been added."""
        row, end, rules = branch.row, branch.end, self._rules
        last = end.settle()
        named = [prefix for prefix, _ in (*branch.own, *branch.sent)]
        kept = {*end.landmarks, *islice(end, LAST_BLOCKS), *named, branch.read or end}
        # Names are given out from the shortest prefix on, so they sort a branch.
        blocks = sorted((each.block or each.settle() for each in kept), key=lambda b: b.chain)
        blocks = [*(b for b in blocks if b.size <= last.size and b is not last), last]
        cache = _KEYED(row.account)
        layout = TextlessLayout(blocks, rules, cache, apart=max(row.tokens - last.size, 0))
        places = {name: index for index, name in enumerate(layout.ids)}

        def index(prefix: _Prefix) -> int:
            return places.get(prefix.settle().chain, layout.last)

        def marking(marks: _Marks, asked: OwnMarkers) -> Marking:
            by_index = sorted({index(prefix): name for prefix, name in marks}.items())
            markers = tuple(Marker(at, rules.lifetime(name)) for at, name in by_index)
            lifetime = rules.lifetime(asked.lifetime) if asked.lifetime else None
            return Marking(markers, lifetime, asked.explicit)

        layout.theirs, names = marking(branch.own, branch.asked), branch.asked.caller
        return Call(
            at=row.at,
            layout=layout,
            sent=marking(branch.sent, branch.asked.sent or branch.asked),
            caller=Caller(cache, *names) if names else Caller.of(layout, cache, _KEYED),
            conversation=f"{row.account} {row.conversation}",
            read=index(branch.read) if branch.read else -1,
            upkeep=row.kind != "call",
        )
