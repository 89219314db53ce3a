"""Learns which lines of a system prompt change between calls or between conversations.

Each worker compares the prompts that it sees, and shares only keyed hashes of its findings.
"""

from collections.abc import Iterable

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Lesson
from keepwarm.engine.stabilize.lines import Line, Opening

BY_USER = 1  # makes a slot's name into the finding that it differs between conversations
_CHANGES_IN_A_ROW = 2  # one may be a new instruction, which belongs in the system text


class Watched(Struct, frozen=True):
    """One request's lines. They are compared once the provider has accepted it."""

    loose: list[Line] = []
    opening: list[Line] = []


class Drifted(Lesson, frozen=True):
    slots: list[int]  # of the system lines that were found to change


class Drift:
    def __init__(self) -> None:
        self.found: Bounded[int, None] = Bounded(4096)  # slots that change
        # By a text's account, hash and place, so that one which was seen before is not decoded.
        self.loose: Bounded[tuple[int, int], list[Line]] = Bounded(256)
        self.openings: Bounded[tuple[int, int], Opening] = Bounded(256)
        # Of opening lines, by slot and conversation: the last value, and its changes in a row.
        self._runs: Bounded[tuple[int, str], tuple[int, int]] = Bounded(20_000)
        self._values: Bounded[tuple[int, str], int] = Bounded(20_000)

    def learn(self, findings: Iterable[int]) -> None:
        for name in findings:
            self.found.put(name, None)

    def would_find(self, watched: Watched) -> bool:
        """Whether this request is the one that shows a line to differ by call."""
        new = (line for line in watched.loose if line.per_call and line.slot not in self.found)
        return any(self._values.get((line.slot, ""), line.value) != line.value for line in new)

    def compare(self, watched: Watched, conversation: str) -> list[int]:
        """The findings that this request adds."""
        findings = []
        for line in watched.loose:
            key = line.slot, "" if line.per_call else conversation
            findings += self._finding(line.slot, self._has_changed(key, line.value))
        for line in watched.opening:
            findings += self._compare_opening(line.slot, line.value, conversation)
        return findings

    def _compare_opening(self, slot: int, value: int, conversation: str) -> list[int]:
        if (run := self._runs.get((slot, conversation))) is None:
            # A new conversation is compared with the one before.
            self._runs.put((slot, conversation), (value, 0))
            return self._finding(slot ^ BY_USER, self._has_changed((slot, ""), value))
        last, changes = run
        changes = changes + 1 if value != last else 0
        self._runs.put((slot, conversation), (value, changes))
        return self._finding(slot, changes >= _CHANGES_IN_A_ROW)

    def _has_changed(self, key: tuple[int, str], value: int) -> bool:
        return self._values.get(key, value) != self._values.put(key, value)

    def _finding(self, name: int, differs: bool) -> list[int]:
        if name in self.found:
            self.found.move_to_end(name)
            return []
        return [name] if differs else []
