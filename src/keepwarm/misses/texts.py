"""A request whose whole text is at hand, and an excerpt of where two of them differ."""

import json
import re
import string
from collections.abc import Sequence
from itertools import islice

from msgspec import MsgspecError, Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Change, Span
from keepwarm.cache.fingerprints import BlockPrints, Sent, are_alike, shared_length
from keepwarm.cache.layout import Layout, Marking
from keepwarm.errors import KeepwarmError
from keepwarm.formats import DIALECTS
from keepwarm.formats.blocks import Kind, Section, format_path
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.misses.comparing import Comparison, Difference, Shape
from keepwarm.misses.diffs import MOST_SPANS, TextDiff, first_difference
from keepwarm.providers.rules import DialectName, Rules

_LEAD, _SHOWN = 60, 160  # characters
_BASE64 = string.ascii_letters + string.digits + "+/="
_LONG = 200  # characters; so much base64 in a row is a file, and not a word or an id
_ENCODED = re.compile(f"[{_BASE64}]{{{_LONG},}}")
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
        self.layout = Layout(
            self.request,
            rules,
            keyed=KEYED,
            cache=KEYED(0, model),
            accepts=lambda _: False,
            theirs=Marking(),
        )
        self.sent = Sent.of(self.layout, self.dialect, KEYED(model))

    def against(self, earlier: "Text") -> Comparison:
        return Comparison(earlier.sent, self.sent, self.layout, BlockPrints(KEYED, {}))

    def path(self, index: int) -> str:
        return format_path(self.dialect.path(self.request, index))

    def text(self, index: int) -> str:
        value = self.sent.content(index)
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
    each = (found for section in Section for found in new.against(old).within(section))
    places = list(islice(each, 4 * MOST_SPANS))
    if not places or places[0].index >= min(len(old.blocks), len(new.blocks)):
        return None
    named = {(span.path, span.offset) for span in spans or ()}
    kept = [each for each in places if not named or (each.path, each.offset) in named]
    first, *others = kept or places[:1]
    found = _first_excerpt(old, new, first, bool(others)) if first is places[0] else _excerpt(first)
    return replace(found, others=tuple(map(_excerpt, others[:MOST_SPANS])))


def _around(diff: TextDiff) -> tuple[str, str, str]:
    """What to show of a change. A file's base64 tells a reader nothing, so it is left out."""
    parts = lead, was, now = diff.around(_LEAD + _LONG, _SHOWN + _LONG)
    if _ENCODED.match(was) or _ENCODED.match(now):
        parts = lead.rstrip(_BASE64), was, now
    lead, was, now = (_ENCODED.sub("[encoded data]", part) for part in parts)
    return lead[-_LEAD:], was[:_SHOWN], now[:_SHOWN]


def _excerpt(found: Difference, moved_to: str | None = None) -> Excerpt:
    lead, was, now = _around(found.diff) if found.diff else ("", "", "")
    return Excerpt(
        path=found.path,
        offset=found.offset,
        kind=found.kind or Change.OTHER,
        shape=found.shape,
        moved_to=moved_to,
        lead=lead,
        old=was,
        new=now,
    )


def _first_excerpt(old: Text, new: Text, found: Difference, has_others: bool) -> Excerpt:
    """Up to here the blocks of both have the same indexes, so the old one's fate can be told."""
    at, shape, moved_to = found.index, found.shape, None
    before, after = old.text(at), new.text(at)
    if old.blocks[at].kind is Kind.TEXT and are_alike(before, after):
        shape = "edited"
    elif shape != "inserted" and (moved_to := _moved_to(old, new, at)):
        shape = "moved"
    elif shape == "moved":
        shape = "removed"
    diff = first_difference(old.sent.content(at), new.sent.content(at))
    kind = found.diff.kind if found.diff and has_others else diff.kind
    offset, kind = (diff.offset, kind) if shape == "edited" else (None, Change.OTHER)
    if offset is None:  # no one string differs, so the whole blocks are shown
        same = shared_length(before, after) if shape == "edited" else 0
        diff = TextDiff(kind, after, same, len(after), before[same:])
    found = replace(found, path=new.path(at), offset=offset, kind=kind, shape=shape, diff=diff)
    return _excerpt(found, moved_to)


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
        same = next((i for i in fresh if are_alike(before, new.text(i))), None)
    return None if same is None else new.path(same)
