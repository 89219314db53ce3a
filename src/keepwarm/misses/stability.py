"""For `keepwarm check`: finds each request that changes what an earlier one sent.

A change counts even where it lost nothing, because the prompt was short or the cache was cold.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Cause, Change
from keepwarm.bounded import Bounded
from keepwarm.cache.conversations import closest
from keepwarm.cache.fingerprints import ALIKE
from keepwarm.misses.comparing import Difference
from keepwarm.misses.diffs import TextDiff
from keepwarm.misses.fixes import fix_for_change, without_stabilize
from keepwarm.misses.stamps import Stamp, stamps_in
from keepwarm.misses.tenants import Openings
from keepwarm.misses.texts import Text

STAMPS = "stamps"  # allows a clock or an id that was not seen to change
_CONVERSATIONS, _OPENINGS = 512, 16  # the latest, which a request may be compared with
_BEFORE, _AFTER = 24, 40  # characters shown around a change
_MUCH = 1024  # tokens that are worth saving whatever else a prompt holds
_NOT_SEEN = f"It did not change here, but will in use. If it never does, allow `{STAMPS}`."
_OR_A_TENANT = "If these are tenants' prompts, give each tenant its own dummy key, or name it."


class Place(Struct, frozen=True, kw_only=True):
    """Where a change is, with a little of the text around it."""

    path: str
    offset: int | None = None
    kind: Change
    was: str | None = None
    now: str | None = None

    def is_near(self, other: "Place") -> bool:
        """Likely the same place, in a request whose earlier values had other lengths."""
        apart = abs((self.offset or 0) - (other.offset or 0))
        return (self.path, self.kind) == (other.path, other.kind) and apart <= _BEFORE


class Finding(Struct, frozen=True, kw_only=True):
    request: str  # where it is
    against: str | None = None
    cause: str
    path: str | None
    offset: int | None = None
    kind: str | None = None
    was: str | None = None
    now: str | None = None
    lost_tokens: int | None = None
    fix: str
    spans: list[Place] = []  # every place in this request, and not the first alone


class Sender(Struct, frozen=True):
    """Whose a request is, as far as that is known."""

    account: str | None = None
    tenant: str | None = None
    session: str | None = None


class _Judged(Struct, frozen=True):
    where: str
    sender: Sender
    text: Text

    @property
    def owner(self) -> tuple[str | None, str | None]:
        return self.sender.account, self.sender.tenant

    @property
    def opening(self) -> int:
        layout = self.text.layout
        return layout.ids[layout.messages.start - 1] if layout.messages.start else 0


class _Break(Struct, frozen=True):
    finding: Finding
    diffs: list[TextDiff]
    opening: int = 0
    family: set[int] | None = None  # openings much like it, where it may yet prove a tenant's


class Stability:
    """Give it the requests in their order, and then ask for the breaks."""

    def __init__(self, allow: Collection[str] = ()) -> None:
        self.compared = 0
        self._allow = allow
        self._prefixes: set[int] = set()
        self._latest: Bounded[tuple[Sender, int], _Judged] = Bounded(_CONVERSATIONS)
        self._openings: Bounded[tuple[object, int], _Judged] = Bounded(_OPENINGS)
        self._use = Openings()
        self._families: dict[int, set[int]] = {}
        self._found: list[_Break] = []
        self._stamps: dict[tuple[str, str], tuple[Finding, str]] = {}  # by path and label

    def judge(self, text: Text, where: str, sender: Sender, times: Sequence[float]) -> None:
        """`times` are moments at which the request may have been written."""
        layout, request = text.layout, _Judged(where, sender, text)
        if not text.blocks:
            return
        if request.opening not in self._prefixes:
            self._note_stamps(request, times)
        if text.dialect.continues(text.request.document) is not None:
            return
        if earlier := self._predecessor(request):
            self._judge_turn(request, earlier)
        else:
            self._judge_opening(request)
        self._use.count(request.opening, begins=earlier is None)
        self._prefixes.update(layout.ids)
        if layout.previous_turn is not None:
            self._latest.pop((sender, layout.ids[layout.previous_turn]), None)
        self._latest.put((sender, layout.prompt), request)
        if layout.messages.start:
            self._openings.put((request.owner, request.opening), request)

    def breaks(self) -> list[Finding]:
        """The changes that were seen, and then the stamps that are not among them."""
        changes = [
            each
            for each in self._found
            if each.finding.cause not in self._allow
            and not (each.family and self._use.is_a_tenants(each.opening, each.diffs, each.family))
        ]
        sentences = [diff.sentence() for each in changes for diff in each.diffs]
        edited = {lead + rest for lead, old, new in sentences for rest in (old, new)}
        return [each.finding for each in changes] + [
            finding
            for finding, value in self._stamps.values()
            if finding.cause not in self._allow and not any(value in text for text in edited)
        ]

    def _note_stamps(self, request: _Judged, times: Sequence[float]) -> None:
        text, layout = request.text, request.text.layout
        for index in range(layout.messages.start):
            if STAMPS in self._allow or _is_own_block(text, index):
                continue
            for stamp in stamps_in(text.text(index), times, opens_prompt=index == text.start):
                key = text.path(index), stamp.label
                self._stamps.setdefault(key, (_stamped(stamp, index, request), stamp.value))

    def _predecessor(self, request: _Judged) -> _Judged | None:
        """A test has few conversations, so less proof is needed than among a service's calls."""
        text, sender = request.text, request.sender
        others = {o.text.sent: o for o in reversed(self._latest.values()) if o.sender == sender}
        # Of those that share as much, the shortest has the least that was dropped.
        candidates = sorted(others, key=lambda sent: sent.fingerprint.messages)
        least = ALIKE if sender.session is None else 0
        found = closest(candidates, text.layout, text.dialect, least_share=least, any_end=True)
        return others[found] if found else None

    def _judge_turn(self, request: _Judged, earlier: _Judged) -> None:
        self.compared += 1
        layout = request.text.layout
        assert layout.previous_turn is not None
        if layout.ids[layout.previous_turn] in self._prefixes:  # so too for a retry or a branch
            return
        if found := list(request.text.against(earlier.text).every(history=True)):
            self._found.append(_break(found, request, earlier))

    def _judge_opening(self, request: _Judged) -> None:
        """New conversations should open alike, unless they are another agent's or tenant's."""
        text, layout = request.text, request.text.layout
        end = layout.messages.start - 1
        if end < 0:
            return
        if request.opening in self._prefixes:
            self.compared += 1
            return
        others = [
            other
            for other in reversed(self._openings.values())
            if (other.text.model, other.owner) == (text.model, request.owner)
        ]
        if not others:
            return
        alike = [(text.against(other.text).repeated_opening(), other) for other in others]
        repeated, earlier = max(alike, key=lambda pair: pair[0])
        found = list(text.against(earlier.text).every(history=False))
        if not found or not repeated:
            return
        self.compared += repeated >= ALIKE * layout.tokens(end)
        if layout.ids[min(first := found[0].index, end)] in self._prefixes:
            return
        kept = layout.tokens(first - 1)
        lost, rest = repeated - kept, layout.tokens(end) - kept
        if lost >= _MUCH or (lost >= ALIKE * rest > 0 and not _is_own_block(text, first)):
            self._note_variant(found, request, earlier)

    def _note_variant(self, found: list[Difference], request: _Judged, earlier: _Judged) -> None:
        variant = _break(found, request, earlier)
        finding, family = variant.finding, None
        if request.sender.tenant is None:
            family = self._families.setdefault(earlier.opening, {earlier.opening})
            family.add(request.opening)
            self._families[request.opening] = family
            if found[0].kind is Change.OTHER:
                finding = replace(finding, fix=f"{finding.fix} {_OR_A_TENANT}")
        self._found.append(_Break(finding, variant.diffs, request.opening, family))


def _is_own_block(text: Text, index: int) -> bool:
    """The last of several system blocks, where text that varies belongs."""
    return text.layout.system.start < index == text.layout.messages.start - 1


def _break(found: list[Difference], request: _Judged, earlier: _Judged) -> _Break:
    first, place = found[0], _place(found[0])
    changes = [each for each in found if each.section is not None]
    finding = Finding(
        request=request.where,
        against=earlier.where,
        cause=first.sign.cause.value,
        path=first.path,
        offset=first.offset,
        kind=first.kind and first.kind.value,
        was=place.was,
        now=place.now,
        fix=_fix(first.sign.cause, first.kind),
        spans=list(map(_place, changes)),
    )
    return _Break(finding, [each.diff or TextDiff(each.kind or Change.OTHER) for each in changes])


def _place(found: Difference) -> Place:
    was = now = None
    if found.diff is not None and found.offset is not None:
        lead, old, new = found.diff.around(_BEFORE, _AFTER)
        was, now = lead + old, lead + new
    kind = found.kind or Change.OTHER
    return Place(path=found.path, offset=found.offset, kind=kind, was=was, now=now)


def _stamped(stamp: Stamp, index: int, request: _Judged) -> Finding:
    cause = Cause.TOOLS_CHANGED if index < request.text.start else Cause.SYSTEM_CHANGED
    return Finding(
        request=request.where,
        cause=cause.value,
        path=request.text.path(index),
        offset=stamp.offset,
        kind=stamp.kind.value,
        now=stamp.label + stamp.value,
        fix=f"{_fix(cause, stamp.kind)} {_NOT_SEEN}",
    )


def _fix(cause: Cause, kind: Change | None) -> str:
    # The check judges requests as they were built, so `stabilize` would not satisfy it.
    return without_stabilize(fix_for_change(cause, kind))
