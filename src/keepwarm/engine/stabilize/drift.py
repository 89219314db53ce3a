"""What `stabilize` learns of system prompts: which lines change.

Each worker compares the prompts that it sees. It passes on keyed hashes alone.
"""

from collections.abc import Iterable

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Lesson
from keepwarm.engine.stabilize.loose_lines import Line
from keepwarm.engine.stabilize.opening_lines import Opening

BY_USER = 1  # makes a slot's name into the finding that it differs between conversations
_CHANGES_IN_A_ROW = 2  # one may be a new instruction, which belongs in the system text


class Seen(Struct):
    """What one request showed. It counts once the provider has accepted the request."""

    lines: list[tuple[int, Line]] = []  # each with its keyed slot
    opening: list[tuple[int, Line]] = []  # likewise, whatever they say


class Drifted(Lesson, frozen=True):
    slots: list[int]  # of the system lines that were found to change


class Drift:
    def __init__(self) -> None:
        self.found: Bounded[int, None] = Bounded(4096)  # slots that change
        # By account and block, so that a text which was seen before is not decoded.
        self.lines: Bounded[int, list[tuple[int, Line]]] = Bounded(256)
        self.openings: Bounded[int, Opening] = Bounded(256)  # by account and system text
        # Of opening lines, by slot and conversation: the last value, and its changes in a row.
        self._runs: Bounded[tuple[int, str], tuple[int, int]] = Bounded(20_000)
        self._values: Bounded[tuple[int, str], int] = Bounded(20_000)

    def learn(self, findings: Iterable[int]) -> None:
        for name in findings:
            self.found.put(name, None)

    def would_find(self, seen: Seen) -> bool:
        """Whether this request is the one that shows a line to differ by call."""
        new = (
            (slot, line) for slot, line in seen.lines if line.per_call and slot not in self.found
        )
        return any(self._values.get((slot, ""), line.value) != line.value for slot, line in new)

    def compare(self, seen: Seen, conversation: str) -> list[int]:
        """The findings that this request adds."""
        findings = []
        for slot, line in seen.lines:
            key = slot, "" if line.per_call else conversation
            if slot in self.found:
                self.found.move_to_end(slot)
            elif self._values.get(key, line.value) != line.value:
                findings.append(slot)
            self._values.put(key, line.value)
        for slot, line in seen.opening:
            findings += self._compare_opening(slot, line.value, conversation)
        return findings

    def _compare_opening(self, slot: int, value: int, conversation: str) -> list[int]:
        last, changes = self._runs.get((slot, conversation), (value, -1))
        if changes < 0:  # a new conversation, to compare with the one before
            name, differs = slot ^ BY_USER, self._values.get((slot, ""), value) != value
            self._values.put((slot, ""), value)
            changes = 0
        else:
            changes = changes + 1 if value != last else 0
            name, differs = slot, changes >= _CHANGES_IN_A_ROW
        self._runs.put((slot, conversation), (value, changes))
        if name in self.found:
            self.found.move_to_end(name)
        elif differs:
            return [name]
        return []
