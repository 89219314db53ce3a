"""What `stabilize` did to a request, or why it did not."""

from typing import NamedTuple

from msgspec import Struct

from keepwarm.accounting.record import Flag
from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Lesson
from keepwarm.formats.base import NotePlace

_MOST_FORMS = 3  # of one prompt, that conversations may be signed over

Cuts = dict[int, list[int]]  # by block, the characters before which its text is cut, in order


class Recipe(Struct, array_like=True, omit_defaults=True):
    """A request's edits, as places in it, so that a retry or a signed turn gets the same."""

    messages: int  # how many it had
    marks: list[tuple[int, str]] = []  # block, and lifetime
    retimed: list[tuple[int, str]] = []
    compared_with: str | None = None  # if a diagnosis was asked for: the reply named, or ""
    hinted_cut: tuple[int, int] | None = None  # block, and character
    # By `stabilize`:
    moved: dict[int, list[tuple[int, int]]] = {}  # by block, where each line starts and stops
    note_at: str | None = None
    sorted: bool = False
    cuts: Cuts = {}
    behind: dict[int, list[tuple[int, int]]] = {}  # as `moved`, but to the end of the system text
    # For signed thinking:
    drops: bool = False  # the provider may drop what is bound to another prompt
    more_notes: bool = False  # it had earlier notes too, which only its worker holds
    source: int = 0  # names the caller's system text, which these are places in
    replaced: bool = False  # the caller's markers were taken out


class Note(Struct, frozen=True):
    """The lines that were taken out of the system text, to follow the last turn."""

    place: NotePlace
    text: str
    taken_from: tuple[int, int]  # the block and the character at which the first line stood


class PastNote(NamedTuple):
    turns: int  # how many of the caller's messages it follows
    place: NotePlace
    text: str


class PastNotes(NamedTuple):
    """What a request had, whose reply holds thinking."""

    notes: tuple[PastNote, ...]
    form: Recipe
    turns: int
    shared_text: tuple[int, ...]


class Formed(Lesson, frozen=True):
    """How a request was edited, under the names by which a later one will ask."""

    recipes: list[tuple[int, Recipe]] = []  # by its prompt, or by that and a token
    forms: list[tuple[int, Recipe]] = []  # see `forms.forms_of`
    first: list[tuple[int, Recipe]] = []  # see `forms.learn_signature`


class SavedForms(Struct):
    recipes: dict[int, Recipe] = {}
    by_name: dict[int, tuple[Recipe, ...]] = {}
    first: dict[int, Recipe] = {}


class Forms:
    def __init__(self) -> None:
        self.recipes: Bounded[int, Recipe] = Bounded(4096)
        self.by_name: Bounded[int, tuple[Recipe, ...]] = Bounded(15_000)
        self.first: Bounded[int, Recipe] = Bounded(20_000)
        self.past_notes: Bounded[int, PastNotes] = Bounded(10_000)  # has text: never saved

    def learn(self, lesson: Formed) -> None:
        self.recipes.put_all(lesson.recipes)
        self.first.put_all(lesson.first)
        for name, form in lesson.forms:
            twins = (other for other in self.by_name.get(name, ()) if other != form)
            self.by_name.put(name, (form, *twins)[:_MOST_FORMS])

    def save(self) -> SavedForms:
        return SavedForms(dict(self.recipes), dict(self.by_name), dict(self.first))

    def restore(self, saved: SavedForms) -> None:
        self.recipes.put_all(saved.recipes.items())
        self.by_name.put_all(saved.by_name.items())
        self.first.put_all(saved.first.items())


class Repair(Struct, frozen=True, omit_defaults=True):
    kind: Flag
    path: str = ""
    text: str = ""  # the moved line, or the line before the cut; never stored
    detail: str = ""

    def __str__(self) -> str:
        if self.kind is Flag.TOOLS_SORTED:
            return f"tools are sorted: {self.detail}"
        if self.kind is Flag.LINES_MOVED:
            return f'{self.path}: "{self.text}" moves to {self.detail}'
        if self.kind in (Flag.SYSTEM_SPLIT, Flag.MESSAGE_SPLIT):
            return f'{self.path} is split {self.detail}, after "{self.text}"'
        if self.kind is Flag.THINKING_DROPPED:
            return self.detail
        return f"stabilize stands down: {self.detail}"
