"""Finds the lines of a system prompt that can be moved without changing what it says.

A loose line holds a number, such as a time or an id, and makes sense anywhere. Opening lines are
the first few, which may differ by user or by call in any wording. `drift.py` learns which of these
lines really differ.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_64, xxh3_64_intdigest

from keepwarm.accounting.miss import Change
from keepwarm.formats.reader import HEAD_BYTES
from keepwarm.misses.stamps import VOLATILE

_MOST_LINES = 4000  # of one block
_LONGEST = 160
_MOST_SENTENCES = 4  # of one line
_MOST_OPENING = 6  # lines
_LONGEST_OPENING = 400  # characters of one. More is a passage, whose place may matter
_MARGIN_SEEN = 4096  # characters after an opening line

_CLOCK, _ID = VOLATILE[Change.CLOCK], VOLATILE[Change.UUID]
_DIGIT = re.compile(r"\d")
_VALUE = re.compile(rf"{_CLOCK.pattern}|(?<![\w-])[\w-]*\d[\w.,:+-]*")
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_OPENS = r"(?:[-*] )?[\[(<*]{0,2}(?:(?:for reference|for context|note)[,:] )?(?:the |your )?"
_SAYS_NOW = re.compile(
    _OPENS + r"(?:current[ _](?:\w+[ _])?(?:date|time)|today(?:['\u2019]s date)?(?: is|:)"
    r"|now:|(?:right )?now,? it is|it is (?:now|currently)|(?:date|time) (?:now|today))",
    re.IGNORECASE,
)
_NAMES_CALL = re.compile(
    _OPENS + r"(?:request|trace|correlation|call|run|session)[ _-]?id\b", re.IGNORECASE
)
_COUNTS_CALLS = re.compile(
    _OPENS + r"(?:this is |current )?(?:request|call|turn|iteration|attempt|nonce)"
    r"(?:[ _](?:number|count|counter|no\.))?\W{1,4}\w*\d",
    re.IGNORECASE,
)
_BARE_TIME = re.compile(_OPENS + r"(?:date|time|timestamp|datetime|now|generated)\b", re.IGNORECASE)
_TELLS_TIME = re.compile(
    r"the (?:date|time) is |it(?: is|['\u2019]s) (?:\d|\w+day\b)", re.IGNORECASE
)
_TELLING = ("time", "date", "today", "now", "it is", "it's", "it\u2019s", " id", "_id", "-id")
_SURROUNDINGS = re.compile(r"\W*(?:context|env|environment|runtime|system info)\W*", re.IGNORECASE)
# Not the stop of "a.m." or "Mon.", which the rest of the time follows.
_SENTENCE_END = re.compile(r"[.!?](?<!\.\w\.)(?<!(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\.) +(?=[A-Z])")
_SENTENCE = re.compile(r".*?(?:(?<!\b[A-Z])(?<!\b[MD][rs])(?<!\bMrs)[.!?] +|[\u3002\uff01\uff1f])")
_REFERS_BACK = re.compile(r"\b(?:it|this|that|these|then|above)\b", re.IGNORECASE)
_IN_A_FORMAT = re.compile(r"\([\w -]+ format\)")
_FIELD = re.compile(r"(?:[-*] )?\**[^\W\d][\w '/()-]{0,40}\**(?::\**| ?=) ?\S")
_ELEMENT = re.compile(r"<([\w-]+)>[^<>]*</\1>")
# Leans on its neighbours, holds a second sentence, or is data.
_BOUND = re.compile(
    r"\b(?:above|below|following|previous|next)\b|[:,;\\]$|[.!?] +[A-Z]|[{}|`]"
    r"|^(?:\d+[.)] |[#>\"']|(?:- )?(?:step|rule) \d+[:.)] |(?:user|assistant|human|q|a):)",
    re.IGNORECASE,
)
_LEANS = re.compile(
    r"\b(?:above|below|following)\b|[:,\\\uff1a]$|```|~~~"
    r"|^(?:\d+[.)] |#+ |[>|]|(?:- )?(?:step|rule) \d+[:.)] |(?:assistant|human|q|a):)",
    re.IGNORECASE,
)
_CONTINUES = re.compile(
    r"(?:he|she|they|his|her|their|unless|except|but|however|otherwise|then|first,|finally)(?!\w)",
    re.IGNORECASE,
)
_INTRODUCES = re.compile(
    r"\b(?:next|follows|here(?: is| are|'s)|begin|untrusted|examples?|quoted?|wrote|says|said)\b",
    re.IGNORECASE,
)
_ABOUT_USER = re.compile(
    r"#+ (?:current )?(?:context|session|role|identity|system|user|customer|account)"
    r"(?: (?:info|information|details|context|prompt))?:?"
    r"|(?:context|(?:session|user|customer|account) (?:info|information|details|context)):",
    re.IGNORECASE,
)
_NAMES_USER = re.compile(
    r"you(?: are|'re) (?:now )?(?:talking|speaking|chatting|helping|assisting|serving)\b"
    r"|(?:- )?(?:the )?(?:current )?(?:user|customer)(?:'s)?(?:[ _](?:name|id))?(?::| is) ",
    re.IGNORECASE,
)
_UNSTOPPED = re.compile(r"You are |[^\W\d]\S*(?: \S+){4}")  # a sentence without its stop
_UNDERLINE = re.compile(r"[=~-]{3}")
_STOPS = ".!?\u3002\uff01\uff1f\u061f\u0964"
_ADDRESS = re.compile(r"<[^<>@\s]+@[^<>\s]+>")
_SPEECH = re.compile(r"(?:user|assistant|human|q|a):", re.IGNORECASE)
_MARKS = re.compile(r'["\u201c`{|]')  # what follows may be quoted, or data
_EXAMPLE = re.compile(r"example|sample|template|format|e\.g\.|such as|like this", re.IGNORECASE)
_TAG = re.compile(r"<(/?)([\w-]++)[^<>]*+>")
_FENCE = re.compile(r'```+|~~~+|"""')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_DATA = re.compile(r"^[{\[]|[{\[]$|[{\[] *\"")


class Line(Struct, frozen=True, gc=False):
    block: int
    start: int
    stop: int  # after its line break; or, of a sentence within a line, where the next begins
    slot: int  # a hash of its shape and of the text before it, less the values that may change
    value: int
    certain: bool = False  # by its words and its place, it is made afresh for each call
    per_call: bool = False  # its words suggest so; other lines may merely differ by customer
    today: str | None = None  # the date that it claims to be today's

    def overlaps(self, other: "Line") -> bool:
        return self.block == other.block and self.start < other.stop and other.start < self.stop


class Opening(NamedTuple):
    lines: list[Line]
    is_long: bool  # enough text follows to be worth sharing between conversations


def loose_lines(text: str, block: int = 0) -> list[Line]:
    if not _DIGIT.search(text):
        return []
    rows = text.split("\n", _MOST_LINES)
    free = dict(_free_rows(rows))
    if not free:
        return []
    fixed = [at for at, row in enumerate(rows) if at not in free and row.strip()] or [len(rows)]
    # The opening words keep apart two programs whose prompts begin with the same kind of line.
    before = xxh3_64("".join(rows[fixed[0] : fixed[0] + 1]).encode()[:200])
    lines, start = [], 0
    for at, row in enumerate(rows):
        stop = min(start + len(row) + 1, len(text))
        done = 0
        for first, last in free.get(at, ()):
            said, whole = row[first:last].strip(), last - first == len(row)
            before.update((row[done:first] + _VALUE.sub("#", said)).encode())
            done = last
            now = bool(_SAYS_NOW.match(said) and _CLOCK.search(said))
            named = now or bool(_NAMES_CALL.match(said) and _ID.search(said))
            day = _DAY.search(said) if now else None
            lines.append(
                Line(
                    block,
                    start + first,
                    stop if whole else start + last,
                    before.intdigest(),
                    xxh3_64_intdigest(said.encode()),
                    certain=named and whole and not fixed[0] < at < fixed[-1],
                    per_call=_sounds_per_call(said),
                    today=day[0] if day else None,
                )
            )
        before.update(f"{row[done:]}\n".encode())
        start = stop
    return lines


def opening_lines(texts: Mapping[int, str]) -> Opening:
    """`texts` are the system blocks, by index."""
    spans = list(islice(_first_spans(texts), _MOST_OPENING + 1))
    if not spans:
        return Opening([], False)
    *head, (block, start, _) = spans
    rest = (text[start * (at == block) :][:HEAD_BYTES] for at, text in texts.items() if at >= block)
    following = "".join(rest)[:HEAD_BYTES]
    anchor, lines = xxh3_64_intdigest(following.encode()), []
    for place, (index, start, stop) in enumerate(head):
        earlier = "\n".join(text for at, text in texts.items() if at < index)
        if _can_leave(texts[index], start, stop, earlier):
            said = texts[index][start:stop].strip()
            value, per_call = xxh3_64_intdigest(said.encode()), _sounds_per_call(said)
            lines.append(Line(index, start, stop, anchor + place, value, per_call=per_call))
    return Opening(lines, len(following) == HEAD_BYTES)


def _first_spans(texts: Mapping[int, str]) -> Iterator[tuple[int, int, int]]:
    """Each line's block, start and stop, up to the first long line and its first sentences."""
    for index, text in texts.items():
        start = 0
        while start < len(text):
            stop = text.find("\n", start) + 1 or len(text)
            if stop - start > _LONGEST_OPENING:
                while sentence := _SENTENCE.match(text, start, min(start + _LONGEST_OPENING, stop)):
                    yield index, start, sentence.end()
                    start = sentence.end()
                yield index, start, stop
                return
            if not text[start:stop].isspace():
                yield index, start, stop
            start = stop


def _can_leave(text: str, start: int, stop: int, earlier: str = "") -> bool:
    """Whether a line near the start, in any language, is prose that nothing around it leans on.

    `earlier` is the text of the blocks before. All that comes before the line must be plain too:
    there are too many ways to quote or head a passage to list them, and a customer's words that
    were moved out of their quotes would read as the program's own.
    """
    said, before = text[start:stop].strip(), f"{earlier}\n{text[:start]}"
    leads = [row.strip() for row in before.split("\n") if row.strip()]
    if not _is_plain(said) or _CONTINUES.match(said):
        return False
    if not all(_lets_go(row, said) for row in leads):
        return False
    ahead = text[stop : stop + _LONGEST]
    following = ahead.partition("\n")[0]
    if _CONTINUES.match(ahead.lstrip()) or ":" in before.rpartition("\n")[2]:
        return False
    if not text[start:stop].endswith("\n") and stop < len(text):  # a sentence of a long line
        return not _REFERS_BACK.match(following)
    margin = _margin(text[: stop + _MARGIN_SEEN].split("\n"))
    if following.strip() and _indent(following) > max(_indent(text[start:stop]), margin):
        return False
    if _FIELD.match(said):
        return True
    # Neither an underlined heading, nor the start or the end of a wrapped sentence.
    goes_on = said[-1].isalpha() and (following[:1].islower() or _UNDERLINE.match(following))
    is_rest = leads and leads[-1][-1].isalpha() and said[0].islower() and ":" not in said
    return not goes_on and not is_rest


def _is_plain(said: str) -> bool:
    is_markup = "<" in _ADDRESS.sub("", said) and not _ELEMENT.fullmatch(said)
    is_open = _nesting(said) or said.count('"') % 2 or said.count("\u201c") > said.count("\u201d")
    return not (_LEANS.search(said) or is_markup or is_open)


def _lets_go(lead: str, said: str) -> bool:
    """Whether `said` owes nothing to an earlier line. A few bare words may be a delimiter."""
    if _INTRODUCES.search(lead):
        return False
    if _ABOUT_USER.fullmatch(lead) or (lead[0] == "#" and _NAMES_USER.match(said)):
        return True
    is_sentence = lead[-1] in _STOPS or _UNSTOPPED.match(lead)
    return bool(is_sentence or _FIELD.match(lead) or _ELEMENT.fullmatch(lead)) and _is_plain(lead)


def _sounds_per_call(said: str) -> bool:
    return _describes_itself(said) or _is_bare_time(said)


def _describes_itself(said: str) -> bool:
    return bool(_SAYS_NOW.match(said) or _NAMES_CALL.match(said) or _COUNTS_CALLS.match(said))


def _is_bare_time(said: str) -> bool:
    worded = _BARE_TIME.match(said) or _TELLS_TIME.match(said)
    return bool(_CLOCK.match(said.lstrip("[(")) or (worded and _CLOCK.search(said)))


def _free_rows(rows: list[str]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Rows with a number that are in no code, data or example, and the spans that stand alone."""
    margin = _margin(rows)
    fence, depth, lead, section, last = "", 0, "", "", ""
    tags: list[str] = []
    for at, row in enumerate(rows[:_MOST_LINES]):
        said = row.strip()
        if fence:
            closes = said.startswith(fence) or (fence == '"""' and fence in said)
            fence = "" if closes else fence
        elif ("``" in said or "~~" in said or '""' in said) and len(
            found := _FENCE.findall(said)
        ) % 2:
            fence = found[-1]
        elif depth or (("{" in said or "[" in said) and _opens_data(said)):
            depth = max(0, depth + _nesting(said))
        elif not said:
            lead = lead if last == lead else ""  # it reaches over a gap, to one paragraph
        elif said[0] == "<" and (tag := _TAG.fullmatch(said)):
            if not tag[1] and not said.endswith("/>"):
                tags.append(tag[2])
            elif tag[2] in tags:
                del tags[tags.index(tag[2]) :]
        elif said[0] == "#" or said[-1] == ":":
            lead, section = said, said if said[0] == "#" else section
        elif _DIGIT.search(said) and _indent(row) <= margin:
            whole = len(said) <= _LONGEST and _stands_alone(rows, at, margin)
            if spans := [(0, len(row))] if whole else _clock_sentences(rows, at):
                around = [lead[-200:], section[:200], *tags[-8:]]
                owners = [*tags[-8:], lead] if lead and lead[0] != "#" else tags[-8:]
                if spans := [(a, b) for a, b in spans if _is_free(row[:b], a, around, owners)]:
                    yield at, spans
        last = said or last


def _is_free(row: str, start: int, around: list[str], owners: list[str]) -> bool:
    near, said = _IN_A_FORMAT.sub("", row[max(0, start - _LONGEST) :]), row[start:].strip()
    if _EXAMPLE.search(" ".join([*around, near])):
        return False
    if not owners or _describes_itself(said):
        return True
    # "Date: ..." under "Your order:" is the order's date, and in <env> it is today's.
    return _is_bare_time(said) and all(map(_SURROUNDINGS.fullmatch, owners))


def _clock_sentences(rows: list[str], at: int) -> list[tuple[int, int]]:
    """Of a line with several sentences, those that only tell the time or name the call."""
    row, lower = rows[at], rows[at].lower()
    if not any(word in lower for word in _TELLING):  # far quicker than the patterns
        return []
    starts = [_indent(row), *(found.end() for found in _SENTENCE_END.finditer(row))]
    if len(starts) < 2 or not row[starts[0]].isalpha() or _SPEECH.match(row, starts[0]):
        return []
    goes_on = "".join(rows[at + 1 : at + 2])[:1].islower()
    spans: list[tuple[int, int]] = []
    for start, stop in pairwise([*starts, len(row.rstrip())]):
        if stop - start > _LONGEST or not _DIGIT.search(said := row[start:stop].strip()):
            continue
        tells = (_SAYS_NOW.match(said) or _TELLS_TIME.match(said)) and _CLOCK.search(said)
        if (
            (tells or _NAMES_CALL.match(said))
            and (said[-1] in ".!" or not goes_on)
            and not (_BOUND.search(said) or "<" in said)
            and not _MARKS.search(row, max(0, start - _LONGEST), stop)
            and not _REFERS_BACK.search(row[stop : stop + _LONGEST].partition(". ")[0])
        ):
            spans.append((start, stop))
            if len(spans) == _MOST_SENTENCES:
                break
    return spans


def _opens_data(said: str) -> bool:
    return bool(_DATA.search(said)) and _nesting(said) > 0


def _nesting(said: str) -> int:
    bare = _STRING.sub("", said)
    return bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")


def _indent(row: str) -> int:
    return len(row) - len(row.lstrip())


def _margin(rows: list[str]) -> int:
    """A string in indented code has it on every row but the first."""
    return min((_indent(row) for row in rows[1:] if row.strip()), default=0)


def _stands_alone(rows: list[str], at: int, margin: int) -> bool:
    said = rows[at].strip()
    if said.count("`") == 2 and said[-1] == "`" and _describes_itself(said):
        said = said.replace("`", "")  # only its value is set as code
    if _BOUND.search(said) or ("<" in said and not _ELEMENT.fullmatch(said)):
        return False
    following = rows[at + 1] if at + 1 < len(rows) else ""
    after = following.strip()
    if after and _indent(following) > margin:
        return False
    named = _sounds_per_call(said)
    if _FIELD.match(said):
        return named or len(said.split()) <= 8
    # A sentence, which must not be a piece of a wrapped one.
    before = rows[at - 1].strip() if at else ""
    begins = not before or before[-1] in ".!?:>" or before[0] in "#-*" or not said[0].islower()
    ends = not after[:1].islower() or said[-1] in ".!])>" or said[-1].isdigit()
    return begins and ends and (named or (said[-1] == "." and len(said.split()) <= 10))
