"""Switches an edit off for a while, after a provider has rejected a request because of it.

This is kept apart for each endpoint, account and model, by `Layout.cache`.
"""

import logging
from collections.abc import Iterable

from msgspec import Struct

from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Lesson

log = logging.getLogger("keepwarm")

PAUSE_SECONDS = 3600
_REPEATS = 3  # conversations in a row, before an edit is off for the whole account
_EVERYONE = None

EditKinds = frozenset[str]


class Rejection(Struct, array_like=True, gc=False):
    """A request was turned down with an edit of keepwarm's, and accepted without."""

    at: float
    cache: int  # see `Layout.cache`
    conversation: str
    prompt: int  # see `Layout.prompt`
    edit: str
    widely: bool = False  # so were others, and it is off for the whole account
    fellows: list[str] = []  # the other edits that may have been the cause


class Rejected(Lesson, frozen=True):
    rejections: list[Rejection]


class Trust:
    def __init__(self) -> None:
        self._accepted: Bounded[int, EditKinds] = Bounded(1024)
        # By cache and edit: its rejections since it was last accepted, one for each conversation.
        self._strikes: Bounded[tuple[int, str], list[Rejection]] = Bounded(1024)
        # By cache, and then a conversation, a prompt or everyone: why each edit is off.
        self._paused: Bounded[tuple[int, str | int | None], dict[str, Rejection]] = Bounded(8192)

    def accept(self, cache: int, edits: EditKinds) -> None:
        accepted = self._accepted.get(cache, frozenset())
        if not edits <= accepted:
            self._accepted.put(cache, edits | accepted)
        for edit in edits if self._strikes else ():
            self._strikes.pop((cache, edit), None)

    def paused(self, cache: int, conversation: str, prompt: int, now: float) -> EditKinds:
        if not self._paused:
            return frozenset()
        recent = [
            rejection
            for scope in (conversation, prompt, _EVERYONE)
            for rejection in self._paused.get((cache, scope), {}).values()
            if rejection.at + PAUSE_SECONDS > now
        ]
        # An edit that was only suspected gets another try, once another is proven to be refused.
        accepted = self._accepted.get(cache, frozenset())
        proven = {each.edit for each in recent if accepted.issuperset(each.fellows)}
        return frozenset(each.edit for each in recent if proven.isdisjoint(each.fellows))

    def blame(
        self,
        cache: int,
        conversation: str,
        prompt: int,
        edits: EditKinds,
        now: float,
        provider: str,
        model: str,
    ) -> Rejected:
        """What to `learn` of a request that was rejected with `edits`, and accepted without.

        One edit is blamed, so that the others are kept. If it is innocent, a later request is
        rejected too, and the next is blamed. Markers come last, since they save the most.
        """
        suspects = edits - self._accepted.get(cache, frozenset()) or edits
        edit, *fellows = sorted(suspects, key=lambda kind: (kind.startswith("marker"), kind))
        rejection = Rejection(now, cache, conversation, prompt, edit, fellows=fellows)
        rejection.widely = len(self._others(rejection, edit)) + 1 >= _REPEATS
        _announce(provider, model, rejection)
        return Rejected(now, [rejection])

    def learn(self, rejections: Iterable[Rejection]) -> None:
        for rejection in rejections:
            cache, edit = rejection.cache, rejection.edit
            for suspect in edit, *rejection.fellows:
                others = self._others(rejection, suspect)[-_REPEATS:]
                self._strikes.put((cache, suspect), [*others, rejection])
            own = rejection.conversation, rejection.prompt
            for scope in (*own, _EVERYONE) if rejection.widely else own:
                paused = self._paused.put((cache, scope), self._paused.get((cache, scope), {}))
                if edit not in paused or paused[edit].at <= rejection.at:
                    paused[edit] = rejection

    def save(self) -> list[Rejection]:
        distinct = {id(each): each for paused in self._paused.values() for each in paused.values()}
        return sorted(distinct.values(), key=lambda rejection: rejection.at)

    def _others(self, rejection: Rejection, edit: str) -> list[Rejection]:
        """A first turn that is sent again begins a new conversation, so prompts must differ too."""
        return [
            other
            for other in self._strikes.get((rejection.cache, edit), ())
            if other.at > rejection.at - PAUSE_SECONDS
            and other.conversation != rejection.conversation
            and other.prompt != rejection.prompt
        ]


def _announce(provider: str, model: str, rejection: Rejection) -> None:
    log.warning(
        "%s rejected a request for %r with keepwarm's %s, and accepted it without. "
        "Its %s is switched off for an hour, for %s.",
        provider,
        model,
        ", ".join((rejection.edit, *rejection.fellows)),
        rejection.edit,
        "this account's calls to this model" if rejection.widely else "this conversation",
    )
