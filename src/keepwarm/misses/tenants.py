"""For `keepwarm check`: guesses whether system prompts differ because each is another tenant's."""

import re
from collections import Counter

from keepwarm.accounting.miss import Change
from keepwarm.misses.diffs import TextDiff
from keepwarm.misses.stamps import TIME_OF_DAY

_FEW = 3  # more openings than this, with one conversation each, are made afresh for each
_VALUES = (Change.CLOCK, Change.UUID, Change.COUNTER)
_NAMES_TENANT = re.compile(
    r"\b(?:tenant|org|organi[sz]ation|company|brand|shop|store|workspace)(?![a-z])", re.IGNORECASE
)
_NAMES_USER = re.compile(
    r"\b(?:talking|speaking|chatting) (?:to|with)\b"
    r"|\b(?:user|customer)(?:['\u2019]s)?(?:[ _]?(?:name|id))?(?::| is) |\busername\b",
    re.IGNORECASE,
)


class Openings:
    """How each opening was used. It is known by the id of its prefix."""

    def __init__(self) -> None:
        self._requests: Counter[int] = Counter()
        self._conversations: Counter[int] = Counter()
        self._came_back: set[int] = set()
        self._last: int | None = None

    def count(self, opening: int, *, begins: bool) -> None:
        self._requests[opening] += 1
        if begins:
            if opening != self._last and self._conversations[opening]:
                self._came_back.add(opening)
            self._conversations[opening] += 1
            self._last = opening

    def is_a_tenants(self, opening: int, diffs: list[TextDiff], family: set[int]) -> bool:
        """`family` has the openings that are mostly like it, and `diffs` what sets it apart."""
        if any(diff.kind is Change.REORDERING or _is_clock(diff) for diff in diffs):
            return False
        if self._requests[opening] < 2 and not any(map(_names_tenant, diffs)):
            return False
        if family <= self._came_back:  # what drifts does not come back
            return True
        if all(map(_is_per_conversation, diffs)):
            return False
        return sum(self._conversations[each] < 2 for each in family) <= _FEW


def _is_per_conversation(diff: TextDiff) -> bool:
    is_value = diff.kind in _VALUES or _NAMES_USER.search(_as_it_is(diff))
    return bool(is_value) and not _names_tenant(diff)


def _is_clock(diff: TextDiff) -> bool:
    return diff.kind is Change.CLOCK and bool(TIME_OF_DAY.search(_as_it_is(diff)))


def _names_tenant(diff: TextDiff) -> bool:
    """The changed word follows one such as "tenant"."""
    lead, _, new = diff.sentence()
    return bool(_NAMES_TENANT.search(" ".join((lead + new[:1]).split()[-3:])))


def _as_it_is(diff: TextDiff) -> str:
    lead, _, new = diff.sentence()
    return lead + new
