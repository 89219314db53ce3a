"""Tells whether one history is another with old material trimmed away, and nothing else changed.

Three things count as a trim: whole turns dropped, an observation replaced by something much
shorter, and an image removed. An observation is a tool's result, or a page sent as user text.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby, zip_longest
from operator import attrgetter
from typing import NamedTuple

from msgspec import Raw, json

from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Kind, Part, Request, Run, Section, weigh

_SHORTER = 4  # times: what is less short than this may be a rewording
_PAGE = 1000  # bytes: a user's text that is shorter is something that they said
_PLACEHOLDER = 200  # bytes of text that may stand in for an image


class Message(NamedTuple):
    """One item of a request's history."""

    name: tuple[int, ...]  # the digests of its blocks, which leave markers out
    kinds: set[Kind]
    role: str
    turn: int  # how many replies have begun, up to and including this message
    size: int
    run: Run
    item: int

    @property
    def raw(self) -> Raw:
        return self.run.items[self.item]


class Trim(NamedTuple):
    kept: dict[int, int]  # the place of each unchanged message, before and after
    turns: int  # how many turns lost something


def messages_of(request: Request) -> list[Message]:
    run, messages, turn, size, role = request.runs[-1], [], 0, 0, ""
    blocks = request.blocks[request.span(Section.MESSAGES).start :]
    for item, (*its,) in groupby(blocks, attrgetter("item")):
        turn += its[0].role == "assistant" != role
        name, role = tuple(block.digest for block in its), its[0].role
        kinds = {block.kind for block in its}
        messages.append(Message(name, kinds, role, turn, its[-1].size - size, run, item))
        size = its[-1].size
    return messages


def trim_between(dialect: Dialect, old: Sequence[Message], new: Sequence[Message]) -> Trim | None:
    """None if they differ in any other way.

    A shorter message must stand just where the longer one did. If messages beside it are gone
    too, it may be their summary.
    """
    kept: dict[int, int] = {}
    trimmed: list[Message] = []
    names = [each.name for each in old], [each.name for each in new]
    for change, start, stop, new_start, new_stop in SequenceMatcher(None, *names).get_opcodes():
        was, now = old[start:stop], new[new_start:new_stop]
        if change == "equal":
            kept.update(zip(range(start, stop), range(new_start, new_stop), strict=True))
            continue
        if not now:
            is_trim = _may_drop(dialect, was, is_oldest=start == 0)
        else:
            pairs = zip(was, now, strict=False)
            is_trim = len(was) == len(now) and all(_is_shortened(dialect, *each) for each in pairs)
        if not is_trim:
            return None
        trimmed += was
    return Trim(kept, len({each.turn for each in trimmed if each.role != "assistant"}))


def _may_drop(dialect: Dialect, messages: Sequence[Message], *, is_oldest: bool) -> bool:
    """A window that counts messages may begin in the middle of a turn."""
    roles = {each.role for each in messages}
    # Instructions are never held back, nor items of other kinds, which may define tools.
    if not roles <= {"user", "assistant", "tool"} or any(Kind.OTHER in m.kinds for m in messages):
        return False
    if is_oldest or ("assistant" in roles and len(roles) > 1):
        return True
    # Some formats give each screenshot a message of its own, with a caption.
    return roles == {"user"} and all(any(map(_is_image, _parts(dialect, m))) for m in messages)


def _is_shortened(dialect: Dialect, old: Message, new: Message) -> bool:
    if old.name == new.name:  # the matcher passes over some that many turns repeat
        return True
    if old.role != new.role or old.role not in ("user", "tool"):
        return False
    if old.turn == 0:  # an observation follows a reply; this may be another person's opening
        return False
    was, added = _parts(dialect, old), _parts(dialect, new)
    if {part.call for part in was} - {None} != {part.call for part in added} - {None}:
        return False
    gone = []
    for part in was:
        if (same := next((each for each in added if each.value == part.value), None)) is None:
            gone.append(part)
        else:
            added.remove(same)
    pairs = zip_longest(sorted(gone, key=_is_image), added)
    return bool(gone) and all(part and _stands_for(part, stub) for part, stub in pairs)


def _stands_for(part: Part, stub: Part | None) -> bool:
    text, media = weigh(part)
    stub_text, stub_media = weigh(stub) if stub else (0, 0)
    is_result = part.kind is Kind.TOOL_RESULT or part.role == "tool"
    if media and (is_result or _is_image(part)) and 2 * stub_media <= media:
        return stub_text <= text + _PLACEHOLDER
    is_observation = is_result or (part.kind is Kind.TEXT and text >= _PAGE)
    return is_observation and not stub_media and _SHORTER * stub_text <= text


def _is_image(part: Part) -> bool:
    """Gemini tells an image from a document only by its media type."""
    is_file = part.kind is Kind.DOCUMENT
    return part.kind is Kind.IMAGE or (is_file and b'"image/' in json.encode(part.value))


def _parts(dialect: Dialect, message: Message) -> list[Part]:
    parts = dialect.parts(message.run, json.decode(message.raw))
    return [part for part in parts if part.kind is not None]
