"""Remembers how earlier requests were edited.

Three kinds of request must repeat the edits of an earlier one: a retry that redeems a token, a turn
with signed thinking, and a turn whose trims are deferred. Whatever holds text is never saved.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from keepwarm.bounded import Bounded, Weighed
from keepwarm.cache.tree import Lesson
from keepwarm.engine.edits import Deferral, Form, Note, Stored
from keepwarm.formats.trimming import Message

_MOST_FORMS = 3  # of one prompt, that conversations may be signed over
_HISTORY_BYTES = 64 * 2**20  # that `defer_trims` may hold


class HeldNotes(NamedTuple):
    """The notes of a request whose reply holds thinking, kept so the next turn can repeat them."""

    notes: tuple[Note, ...]
    form: Form
    turns: int  # how many messages the caller sent
    system: tuple[int, ...]  # names the system text, less the lines that were moved


class HeldHistory(NamedTuple):
    """A conversation's last request, for `defer_trims`."""

    name: int  # for all of its text
    conversation: str
    session: tuple[int, str | None]  # with its account and tenant
    messages: list[Message]  # as the program sent them
    deferral: Deferral | None  # as they went, if that differs


class Edited(Lesson, frozen=True):
    """How a request was edited, under the names by which a later one will ask."""

    tries: list[tuple[int, tuple[Stored, ...]]] = []  # by its prompt, or by that and a token
    forms: list[tuple[int, Form]] = []  # see `signed.forms_of`
    first_forms: list[tuple[int, Form]] = []  # see `signed.learn_signature`
    endings: list[tuple[int, int]] = []  # how a history ends, and its name: see `trims`


class SavedEdits(Struct):
    tries: dict[int, tuple[Stored, ...]] = {}
    forms: dict[int, tuple[Form, ...]] = {}
    first_forms: dict[int, Form] = {}
    endings: dict[int, int | None] = {}


class PastEdits:
    def __init__(self) -> None:
        self.tries: Bounded[int, tuple[Stored, ...]] = Bounded(4096)
        self.forms: Bounded[int, tuple[Form, ...]] = Bounded(15_000)
        self.first_forms: Bounded[int, Form] = Bounded(20_000)
        self.notes: Bounded[int, HeldNotes] = Bounded(10_000)  # has text: never saved
        self.histories: Weighed[int, HeldHistory] = Weighed(_HISTORY_BYTES)  # has text too
        self.endings: Bounded[int, int | None] = Bounded(30_000)  # None: several have had it

    def learn(self, lesson: Edited) -> None:
        self.tries.put_all(lesson.tries)
        self.first_forms.put_all(lesson.first_forms)
        self._learn_endings(lesson.endings)
        for name, form in lesson.forms:
            twins = (other for other in self.forms.get(name, ()) if other != form)
            self.forms.put(name, (form, *twins)[:_MOST_FORMS])

    def _learn_endings(self, endings: Iterable[tuple[int, int | None]]) -> None:
        for ending, name in endings:
            self.endings.put(ending, name if self.endings.get(ending, name) == name else None)

    def save(self) -> SavedEdits:
        tables = self.tries.saved(), self.forms.saved(), self.first_forms.saved()
        return SavedEdits(*tables, self.endings.saved())

    def restore(self, saved: SavedEdits) -> None:
        self.tries.put_all(saved.tries.items())
        self.forms.put_all(saved.forms.items())
        self.first_forms.put_all(saved.first_forms.items())
        self._learn_endings(saved.endings.items())
