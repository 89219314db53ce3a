"""Which of keepwarm's edits an endpoint has accepted, and which it has turned down."""

import logging

from keepwarm.bounded import Bounded

log = logging.getLogger("keepwarm")

PAUSE_SECONDS = 3600
_REPEATS = 3

Target = tuple[str, str, str]  # endpoint, dialect, model
Edits = frozenset[str]


class Trust:
    def __init__(self) -> None:
        self._accepted: Bounded[Target, Edits] = Bounded(1024)
        self._strikes: Bounded[tuple[Target, str], list[float]] = Bounded(1024)
        # By target and conversation, where None stands for all: when each edit may resume.
        self._paused: Bounded[tuple[Target, str | None], dict[str, float]] = Bounded(4096)

    def unproven(self, target: Target, edits: Edits) -> Edits:
        return edits - self._accepted.get(target, frozenset())

    def accept(self, target: Target, edits: Edits) -> None:
        if self.unproven(target, edits):
            self._accepted.put(target, edits | self._accepted.get(target, frozenset()))

    def paused(self, target: Target, conversation: str, now: float) -> Edits:
        return frozenset(
            edit
            for scope in (conversation, None)
            for edit, until in self._paused.get((target, scope), {}).items()
            if until > now
        )

    def blame(self, target: Target, name: str, conversation: str, edits: Edits, now: float) -> None:
        """A request was rejected with `edits`, and then accepted without them."""
        widened = False
        for edit in edits:
            recent = [
                at for at in self._strikes.get((target, edit), ()) if at > now - PAUSE_SECONDS
            ]
            self._strikes.put((target, edit), [*recent[-_REPEATS:], now])
            wide = len(recent) + 1 >= _REPEATS
            widened |= wide
            key = target, None if wide else conversation
            self._paused.put(key, self._paused.get(key, {}))[edit] = now + PAUSE_SECONDS
        log.warning(
            "%s rejected a request for %r with keepwarm's %s, and accepted it without. "
            "That is switched off for an hour, for %s.",
            name,
            target[2],
            ", ".join(sorted(edits)),
            "all calls to this model" if widened else "this conversation",
        )
