"""A request whose whole text is at hand, and an excerpt of where two of them differ."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import MsgspecError, Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Change, Span
from keepwarm.cache.layout import Layout, Marking
from keepwarm.errors import KeepwarmError
from keepwarm.formats import DIALECTS
from keepwarm.formats.blocks import Kind, format_path
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.misses.changes import ALIKE, first_difference, shared_length, shared_share
from keepwarm.misses.comparing import Comparison, Shape
from keepwarm.misses.edits import MOST_SPANS
from keepwarm.misses.recent import RecentRequests, SentRequest
from keepwarm.providers.rules import DialectName, Rules

_LEAD, _SHOWN = 60, 160  # characters
KEYED = Keyed(b"")  # these hashes are never stored, so they need no secret
_SUBSTANTIAL = 200  # characters; "Ok." recurs without having moved
_SEARCHED = 12  # blocks at the end of a request, where text that is sent anew each turn goes


class Unreadable(KeepwarmError):
    pass


class Excerpt(Struct, frozen=True, kw_only=True):
    """The first place where two requests differ. The text is the user's own, unescaped."""

    path: str
    offset: int | None
    kind: Change
    shape: Shape
    moved_to: str | None = None
    lead: str  # what both have just before it
    old: str
    new: str
    others: tuple["Excerpt", ...] = ()  # each further place


class Text:
    def __init__(
        self,
        body: bytes,
        dialect: DialectName,
        rules: Rules,
        model: str = "",
        reader: Reader | None = None,
    ) -> None:
        """Requests that share a `reader` share the blocks that they have in common."""
        self.dialect, self.model = DIALECTS[dialect], model
        try:
            self.request = (reader or Reader(KEYED)).read(self.dialect, Document.parse(body), rules)
        except (MsgspecError, AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise Unreadable(f"is not a request in the {dialect} dialect") from None
        self.blocks = self.request.blocks
        self.layout = layout = Layout(
            self.request,
            rules,
            keyed=KEYED,
            cache=KEYED(0, model),
            accepts=lambda _: False,
            theirs=Marking(),
        )
        self.sent = SentRequest(
            record="",
            conversation="",
            at=0.0,
            model=model,
            dialect=self.dialect,
            blocks=self.blocks,
            sections=(layout.tools, layout.system, layout.messages),
            settings=self.request.settings,
            request=self.request,
            size=len(body),
            key=None,
        )

    def against(self, earlier: "Text") -> Comparison:
        return Comparison(RecentRequests(), earlier.sent, self.layout, self.dialect, self.model)

    def path(self, index: int) -> str:
        return format_path(self.dialect.path(self.request, index))

    def value(self, index: int) -> Any:
        return self.dialect.part(self.request, index).value

    def text(self, index: int) -> str:
        value = self.value(index)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @property
    def start(self) -> int:
        """The first block after the tools."""
        return self.layout.tools.stop

    def gist(self) -> int | None:
        """Alike for prompts that open with the same words, whatever their digits."""
        return self.blocks[self.start].gist if self.start < len(self.blocks) else None

    def opening(self) -> str:
        return self.text(self.start)[:_LEAD] if self.start < len(self.blocks) else ""


def excerpt_of(old: Text, new: Text, spans: Sequence[Span] | None = None) -> Excerpt | None:
    """None if one request only extends the other.

    A miss's `spans` leave out what cost nothing, such as a line that `stabilize` moved.
    """
    if (first := _first_excerpt(old, new)) is None:
        return None
    places = list(islice(_each_place(old, new), 4 * MOST_SPANS))
    if spans:
        named = {(span.path, span.offset) for span in spans}
        kept = [each for each in places if (each.path, each.offset) in named]
        if kept and kept[0] is not places[0] and places[0].path == first.path:
            first = kept[0]
        places = kept
    if places and places[0].path == first.path:
        place = places.pop(0)
        first = replace(first, kind=place.kind) if places and first.shape == "edited" else first
    return replace(first, others=tuple(places[:MOST_SPANS]))


def _each_place(old: Text, new: Text) -> Iterator[Excerpt]:
    for change in new.against(old).every(history=True):
        edit, lead, was, now = change.edit, "", "", ""
        if not change.is_of_text:
            continue
        if edit is not None and edit.offset is not None:
            lead, was, now = edit.around(_LEAD, _SHOWN)
        yield Excerpt(
            path=change.path,
            offset=change.offset,
            kind=change.kind or Change.OTHER,
            shape=change.shape,
            lead=lead,
            old=was,
            new=now,
        )


def _first_excerpt(old: Text, new: Text) -> Excerpt | None:
    divergence = new.against(old).first_block()
    if divergence is None or (at := divergence.index) >= min(len(old.blocks), len(new.blocks)):
        return None
    before, after = old.text(at), new.text(at)
    shape, moved_to = divergence.shape, None
    if old.blocks[at].kind is Kind.TEXT and _alike(before, after):
        shape = "edited"
    elif shape != "inserted" and (moved_to := _moved_to(old, new, at)):
        shape = "moved"
    elif shape == "moved":
        shape = "removed"
    found = first_difference(old.value(at), new.value(at))
    offset, kind = (found.offset, found.kind) if shape == "edited" else (None, Change.OTHER)
    if offset is not None:
        before, after = found.old, found.new
    cut = shared_length(before, after) if shape == "edited" else 0
    return Excerpt(
        path=new.path(at),
        offset=offset,
        kind=kind,
        shape=shape,
        moved_to=moved_to,
        lead=after[max(0, cut - _LEAD) : cut],
        old=before[cut : cut + _SHOWN],
        new=after[cut : cut + _SHOWN],
    )


def _moved_to(old: Text, new: Text, at: int) -> str | None:
    """The later place of the old block, or of an edited copy of it."""
    before, block = old.text(at), old.blocks[at]
    if block.kind is not Kind.TOOL and len(before) < _SUBSTANTIAL:
        return None
    later = range(at + 1, len(new.blocks))
    same = next((i for i in later if new.blocks[i].digest == block.digest), None)
    if same is None and block.kind is Kind.TEXT:
        known = {each.digest for each in old.blocks}
        fresh = (i for i in later[-_SEARCHED:] if new.blocks[i].digest not in known)
        same = next((i for i in fresh if _alike(before, new.text(i))), None)
    return None if same is None else new.path(same)


def _alike(one: str, other: str) -> bool:
    return shared_share(*sorted((one, other), key=len)) >= ALIKE
