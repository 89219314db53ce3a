"""Converts learned state of format 1, which releases 0.1.0 and 0.2.0 wrote, into today's.

Format 1 is read as plain lists and dicts, and encoded again in today's format. The result is then
decoded and checked like any other state. Conversations, edits and rejections carry over exactly,
and the planner's counts approximately. Token rates and balances begin again.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

from msgspec import msgpack

from keepwarm.cache.bill import Entry
from keepwarm.cache.conversations import Conversation, Followed, SavedConversations
from keepwarm.cache.fingerprints import Fingerprint
from keepwarm.cache.tree import Lesson, Node, World, keep
from keepwarm.engine import edits
from keepwarm.engine.batch_starts import BatchNamed, Pruned
from keepwarm.engine.edits import Form, Stored
from keepwarm.engine.past_edits import Edited, SavedEdits
from keepwarm.engine.stabilize.drift import Drifted
from keepwarm.engine.stabilize.outlines import Outlined
from keepwarm.engine.trust import Rejected
from keepwarm.formats.base import NotePlace
from keepwarm.planning.decisions import Accepted, Billed, PerModel
from keepwarm.planning.estimator import AGES, COUNTS_KEPT, Cell
from keepwarm.planning.places import PREFIX_KINDS, Caller, PrefixKind, Visit, usual_contexts
from keepwarm.planning.planner import Lifetimes, Saved

_Old = dict[str, Any]

_RECIPE = ["messages", "marks", "retimed", "compared_with", "hinted_cut", "moved", "note_at"]
_RECIPE += ["sorted", "cut", "cuts", "behind", "drops", "more_notes", "source", "replaced"]
_FINGERPRINT = ["record", "conversation", "at", "ended", "dialect", "model", "served_model", "key"]
_FINGERPRINT += ["reply", "settings", "sections", "messages", "tail", "sketch", "size", "history"]
_FINGERPRINT += ["tokens", "cached", "is_exact", "seconds"]
# The leader's rivals were not followed. They start from the real cache, and so start level.
_WORLDS = {
    "": (World.REAL, World.FIXED, World.LEARNED),
    "_without_us": (World.OWN,),
    "_if_on": (World.PROJECTED,),
}
# The time until a prefix came back was counted in buckets, with these upper edges in seconds.
_GAPS = [2, 5, 15, 40, 100, 200, 300, 420, 590, 880, 1170, 1460, 1800, 2400, 3600, 5400, 7200]
_GAPS += [10_800, 21_600, 43_200, 604_800]
# Evidence was kept by group. From its highest bits down, a group's key held the tools, the opening
# words, a family that said where the prefix ends, and a variant. Variant 0 summed the others.
_FAMILY_SHIFT, _APPLICATION_SHIFT = 4, 10
_FIRST_IN_MESSAGES, _LAST_BLOCK, _KNOWN_HEAD, _PREVIOUS_TURN, _HISTORY = 16, 24, 40, 42, 43
_APPENDED = (3, 4, 7, 8)  # the variants of a new prefix whose request extends an earlier one


def snapshot(data: bytes) -> bytes:
    old = msgpack.decode(data)
    applications, _, sent, odds, gaps, *_ = old["experience"]
    short_billed = old.get("short_billed", {}).items()
    planner = Saved(
        nodes=_nodes(old, sent),
        rows=_rows(set(applications), odds, gaps),
        lifetimes={cache: Lifetimes(short_until=until) for cache, until in short_billed},
    )
    past_edits = SavedEdits(
        {name: _edits(recipe) for name, recipe in old.get("recipes", {}).items()},
        {name: tuple(map(_form, each)) for name, each in old.get("forms", {}).items()},
        {name: _form(recipe) for name, recipe in old.get("first_forms", {}).items()},
    )
    is_first_release = "batches" not in old
    state = {
        "planner": planner,
        "conversations": _conversations(old),
        "rejections": old.get("rejections", []),
        "past_edits": past_edits,
        "drift": old.get("drift", []),
        "outlines": old.get("partings"),
        "batches": old.get("batches", {}),
        "untold": old["untold"],
        "per_model": {_caller(each).opening for each in applications if is_first_release},
    }
    return msgpack.encode(state)


def lessons(data: bytes) -> list[bytes]:
    """One lesson of format 1 could hold what several do now."""
    old = msgpack.decode(data)
    return [msgpack.encode(each) for each in (*_for_planner(old), *_for_features(old))]


def _for_features(old: _Old) -> Iterator[Lesson]:
    at, get = old["at"], old.get
    if old.keys() & {"tail", "standing"}:
        conversation = Conversation(
            old["conversation"], get("opening", 0), get("key"), get("stored", ()), get("thread")
        )
        conversation.draw, tails = get("standing", [None])[0], list(filter(None, [get("tail")]))
        yield Followed(at, conversation, tails, get("found_at"), get("sketch", [])[-1:])
    if "fingerprint" in old:
        conversation = Conversation(old["fingerprint"][1], last=_fingerprint(old["fingerprint"]))
        yield Followed(at, conversation, [], None, get("found_by", []), get("sections", {}))
    if "rejections" in old:
        yield Rejected(at, old["rejections"])
    if old.keys() & {"recipe", "forms", "first_form"}:
        yield Edited(
            at,
            [(name, _edits(recipe)) for name, recipe in filter(None, [get("recipe")])],
            [(name, _form(recipe)) for name, recipe in get("forms", [])],
            [(name, _form(recipe)) for name, recipe in filter(None, [get("first_form")])],
        )
    if "drift" in old:
        yield Drifted(at, old["drift"])
    if old.keys() & {"cuts", "texts", "endings"}:
        yield Outlined(at, get("cuts", []), get("texts", []), get("endings", []))
    if "batch" in old:
        yield BatchNamed(at, *old["batch"])
    if "pruned" in old:
        yield Pruned(at, *old["pruned"])


def _conversations(old: _Old) -> SavedConversations:
    """Format 1 had a copy of a conversation at each of its tails, and its other facts apart."""
    prints = old.get("fingerprints") or {}
    clues: dict[int, tuple[str, ...]]
    clues = {name: (each,) for name, each in prints.get("by_name", {}).items()}
    saved = SavedConversations({}, {}, clues, prints.get("sections", {}))
    for tail, waiting in old["tails"].items():
        saved.tails[tail] = tuple(name for name, *_ in waiting)
        saved.by_id |= {each[0]: Conversation(*each) for each in waiting}
    for name, (draw, *_) in old.get("standings", {}).items():
        saved.by_id.setdefault(name, Conversation(name)).draw = draw
    for name, values in prints.get("latest", {}).items():
        last = saved.by_id.setdefault(name, Conversation(name)).last = _fingerprint(values)
        clues |= dict.fromkeys(last.sketch[-1:], (name,))
    return saved


def _fingerprint(values: list[Any]) -> Fingerprint:
    fields = dict(zip(_FINGERPRINT, values, strict=True))
    kept = {name: fields[name] for name in Fingerprint.__struct_fields__ if name in fields}
    return Fingerprint(**kept, repaired=fields["sections"])


def _edits(recipe: list[Any]) -> tuple[Stored, ...]:
    """A recipe had one field for each edit. They are listed in the order in which it made them."""
    get, found = dict(zip(_RECIPE, recipe, strict=False)).get, list[Stored]()
    if get("drops"):
        found.append(edits.DropThinking())
    if cut := get("hinted_cut"):
        found.append(edits.Cut({cut[0]: [cut[1]]}, is_hinted=True))
    if get("moved") or get("behind"):
        place = NotePlace[name] if (name := get("note_at")) else None
        found.append(edits.MoveLines(get("behind", {}), get("moved", {}), place))
    if get("sorted"):
        found.append(edits.SortTools())
    if cuts := {cut[0]: [cut[1]]} if (cut := get("cut")) else get("cuts"):
        found.append(edits.Cut(cuts))
    if get("replaced"):
        found.append(edits.Unmark())
    if get("marks") or get("retimed"):
        found.append(edits.Mark(get("marks", []), get("retimed", [])))
    if (reply := get("compared_with")) is not None:
        found.append(edits.AskDiagnosis(reply or None))
    return tuple(found)


def _form(recipe: list[Any]) -> Form:
    get = dict(zip(_RECIPE, recipe, strict=False)).get
    return Form(_edits(recipe), get("source", 0), recipe[0], get("more_notes", False))


def _for_planner(old: _Old) -> Iterator[Lesson]:
    at, get = old["at"], old.get
    caller = _caller(get("any_model") or get("app", 0))
    visits = {prefix: Visit(prefix, False) for prefix in (*get("passed", ()), *get("fresh", ()))}
    for prefix, group, *_ in get("trials", ()):
        if kind := _kind(group):
            contexts = usual_contexts(caller, kind)
            visits[prefix] = Visit(prefix, False, contexts, is_end=_family(group) == _LAST_BLOCK)
    entries: dict[World, list[tuple[int, Entry]]] = {}
    for suffix, worlds in _WORLDS.items():
        held, is_free = get(f"holds{suffix}", ()), not get(f"marked{suffix}")
        for (prefix, seconds), world in product(held, worlds):
            entries.setdefault(world, []).append((prefix, Entry(at, seconds, is_free)))
    if "trials" in old and "any_model" not in old:
        yield PerModel(at, caller.opening)
    if visits or entries:
        yield Accepted(at, caller, entries, old["conversation"], list(visits.values()))
    if "shortened" in old:
        shortened = [(prefix, Entry(at, seconds)) for prefix, seconds in old["shortened"]]
        yield Billed(at, Caller(old["short_billed"], 0, 0), shortened=shortened)


def _nodes(old: _Old, sent: dict[int, list[Any]]) -> dict[int, Node]:
    nodes = {prefix: Node(0, at, visits) for prefix, (at, visits, *_) in sent.items()}
    for suffix, worlds in _WORLDS.items():
        for prefix, (at, seconds, is_marked) in old.get(f"holdings{suffix}", {}).items():
            node = nodes.setdefault(prefix, Node(0, at))
            for world in worlds:
                keep(node, world, Entry(at, seconds, is_free=not is_marked))
    return dict(sorted(nodes.items(), key=lambda named: named[1].at))


def _rows(
    applications: set[int], odds: dict[int, list[Any]], gaps: dict[int, list[Any]]
) -> dict[int, list[Cell]]:
    """A life table from two records: how many prefixes came back, and how soon those did."""
    counts: defaultdict[tuple[int, PrefixKind], list[tuple[float, float]]] = defaultdict(list)
    for group, (_, _, returns, waits, *_) in odds.items():
        application = group >> _APPLICATION_SHIFT << _APPLICATION_SHIFT
        if application in applications and (kind := _kind(group)):
            counts[application, kind].append((returns, waits))
    rows: defaultdict[int, list[Cell]] = defaultdict(lambda: [Cell() for _ in AGES])
    for application, kind in product(applications, PREFIX_KINDS):
        # Format 1 told kinds apart in other ways, so one with no record takes its neighbours'.
        alike = (other for other in PREFIX_KINDS if other.in_head == kind.in_head)
        found = counts[application, kind] or [n for k in alike for n in counts[application, k]]
        timed = gaps.get(application | (not kind.in_head) << _FAMILY_SHIFT)
        for context in usual_contexts(_caller(application), kind) if found else ():
            returns, waits = map(sum, zip(*found, strict=True))
            _add(rows[context], returns, waits, timed[2] if timed else [])
    return dict(rows)


def _add(row: list[Cell], returns: float, waits: float, gaps: list[float]) -> None:
    kept = 1 / max(1, waits * (1 - COUNTS_KEPT))  # no more than a context remembers today
    waiting, by_age = waits * kept, defaultdict[int, float](float)
    for seconds, count in zip(_GAPS, gaps, strict=False):
        by_age[bisect_left(list(AGES), seconds)] += returns * kept * count / (sum(gaps) or 1)
    for age, cell in enumerate(row):
        cell.returns += by_age[age]
        cell.waited += waiting
        waiting -= by_age[age]


def _caller(application: int) -> Caller:
    """Its cache was not stored."""
    return Caller.named(0, tools=application, words=application)


def _family(group: int) -> int:
    return group % (1 << _APPLICATION_SHIFT) >> _FAMILY_SHIFT


def _kind(group: int) -> PrefixKind | None:
    family, variant = _family(group), group % (1 << _FAMILY_SHIFT)
    if not variant or family >= _HISTORY:
        return None
    if family >= _KNOWN_HEAD:
        return PrefixKind(True, family == _KNOWN_HEAD, family == _PREVIOUS_TURN)
    return PrefixKind(False, family < _FIRST_IN_MESSAGES, variant in _APPENDED)
