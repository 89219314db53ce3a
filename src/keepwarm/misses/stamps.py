"""Recognises clocks, ids and counters in a prompt, by their form and by the words around them.

The words tell a clock from a fixed date. Comparing requests is not enough, because a quick test may
send all of its requests before the clock in them changes.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from keepwarm.accounting.miss import Change

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DATE = (
    r"\d{4}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?[/.]\d\d?[/.]\d{4}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}|\d\d?(?:st|nd|rd|th)? {_MONTH},? \d{{4}}"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?: ?[AaPp][Mm]\b)?"
_DAY_NAME = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? "

# In order: the digits of a clock or an id are no counter.
VOLATILE = {
    Change.UUID: re.compile(
        r"(?<![0-9a-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
        r"|(?=[0-9]{0,63}[a-f])(?=[a-f]{0,63}[0-9])[0-9a-f]{12,64})(?![0-9a-z])",
        re.IGNORECASE,
    ),
    Change.CLOCK: re.compile(
        rf"(?:{_DAY_NAME})?(?:{_DATE})(?:[T ,]{{1,2}}{_TIME})?|(?<![\d:]){_TIME}(?![\d:])"
        r"|(?<!\d)1[6-9]\d{8}(?:\d{3}|\.\d{1,9})?(?!\d)"  # seconds or milliseconds since 1970
    ),
}
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# Such as req_011CUk3Jd9sLqZ: a long run in which letters and digits keep taking turns.
_TOKEN = re.compile(r"(?<![^\W_])(?=[a-z0-9]{12})[a-z]*+(?:\d++[a-z]++){2}[a-z0-9]*", re.IGNORECASE)
TIME_OF_DAY = re.compile(r"\d:\d\d:\d\d|\d[T ]\d\d:\d\d")
PROGRESS = re.compile(
    r"\b(?:turn|step|iteration|attempt|round|remaining|used|left)[ :=#]{1,3}\d[\d,]{0,12}", re.I
)

_DAY = 86_400  # seconds; no time zone is further from another
_NEAR = 60  # characters of a sentence, either side of a value, that say what it is
_WEEKDAY = r"\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
_CLOCK = re.compile(
    VOLATILE[Change.CLOCK].pattern
    + r"|[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d(?: [A-Z]{3,4})? \d{4}"  # as ctime
    + r"|\d\d?\.? [^\W\d]{3,10} \d{4}|\d\d?-\d\d?-\d{4}|\d\d/\d\d/\d\d(?!\d)|20\d{6}T?\d{6}"
    + r"|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6} \d\d?(?!\d)"
    + rf"|{_WEEKDAY}(?!.{{0,12}}\d)"
)
_NAMED_ID = re.compile(
    r"\b(?:x-)?(?:(?:request|req|trace|correlation|call|run|session|conversation|invocation|span)"
    r"[ _-]?(?:uu)?id\b|nonce\b|request(?= ?#| number)(?: number)?"
    r"|(?:request|trace|run(?! [a-z]+-)|session)\b(?=\W{1,3}[\w-]{12}))"
    r"(?: is)?[\s:=#>*`\"'(\[]{1,5}(?!\d\d? [a-z])(?P<value>(?=[\w-]{0,40}\d)[\w-]+)",
    re.IGNORECASE,
)
_SAYS_NOW = re.compile(
    r"(?:current[ _-]?(?:(?:local|utc|system|server|iso)[ _-]?)?(?:date|time|day)"
    r"(?:[ /_&]{0,3}(?:and )?(?:date|time|stamp))?"
    r"|\btoday(?:['\u2019]s date| is)|\bthe (?:date|time)(?: and time)? (?:is|now|today)"
    r"|(?:^|[,:;(\[<])\W*(?:it(?: is|['\u2019]s)|(?:date |time |right )?(?:now|today)|currently)"
    r"|\b(?:system|server|local|utc)[ _](?:date|time)"
    r"|\b(?:conversation|session|chat|request)[ _](?:start|began|time|date)\w*(?: at| on| time)?"
    r"|\b(?:heute|aujourd.hui|hoy|hoje|oggi)(?: \w+){0,3}|\baktuelle\w? \w+|\w+ actu[ae]l(?:le)?"
    r"|сегодня|今天|今日|现在|現在|当前)"
    r"(?:\s*\([^()]{0,20}\)| (?:for|in) [\w /]{1,20}(?= is|:))?"
    r"(?:[时间日期時刻の付是は]|\W|\bis\b|\bit\b|\bnow\b"
    r"|\bcurrently\b|\bin UTC\b|\bthe\b|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*)*$",
    re.IGNORECASE,
)
_SAYS_DAY = re.compile(
    r"(?<!if )(?<!when )(?:\btoday(?:['\u2019]s date)?|\bcurrent (?:date|day))(?: is|:)\W*$",
    re.IGNORECASE,
)
_LABEL = re.compile(
    r"\W*(?:date|time|timestamp|date[ /_]?time|clock|(?:generated|rendered)(?: at| on)?)"
    r"(?: \(?UTC\)?)?\W*",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(
    r"example|\bsample|\be\.g\.|such as|\blike\b|for instance|\bsuppose|\bassum|\bpretend|\bif\b"
    r"|\bformat(?![)\w])|^\W*(?:user|assistant|human|q|a):",
    re.IGNORECASE,
)
_INTRODUCES = re.compile(r"example|\bsample|\be\.g\.|like this|for instance", re.IGNORECASE)
_IS_A_RULE = re.compile(r" (?:when|that|at the latest|or later)\b| ?(?:to|-|\u2013) ?\d\d?:")
_FIXED = re.compile(
    r"effective|updated|revis|version|\bv\d|policy|since|until|valid|expir|cut-?off|deadline"
    r"|publish|releas|founded|launch|\bdue\b|\bfrom\b|\bopen|\bclose|hours",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<!\.\w)[.!?] +(?=[A-Z\[(<])|\\n|\", \"")
_MOMENT = re.compile(r"\d{4}.*\d:\d\d|\d:\d\d:\d\d|^\d{8}T?\d\d")
_ON_THE_HOUR = re.compile(r"(?<![\d:])\d\d?:00(?::00)?(?![:\d]|[.,]\d)")
_ON_A_QUARTER = re.compile(r"(?<![\d:])\d\d?:(?:15|30|45)(?![:\d])")  # as a meeting is
_TAG = re.compile(r"<(/?)(?:\w+[_-])?(?:example|sample)s?\b[^<>]*>", re.IGNORECASE)


class Stamp(Struct, frozen=True, kw_only=True):
    offset: int
    kind: Change
    label: str  # the words before it
    value: str


class _Line(Struct, frozen=True):
    start: int
    text: str
    above: str  # the last line that was not blank
    is_first: bool  # of those with words
    is_quoted: bool  # in code or an example


def value_at(offset: int, *versions: str) -> Change | None:
    """The kind of value that every version of a text has at this place."""
    for kind, pattern in (*VOLATILE.items(), (Change.UUID, _TOKEN), (Change.COUNTER, _NUMBER)):
        found = (pattern.finditer(text) for text in versions)
        if all(any(each.start() <= offset <= each.end() for each in matches) for matches in found):
            return kind
    return None


def value_in(text: str) -> Change | None:
    """Whether it has an id or a clock anywhere."""
    return next((kind for kind, pattern in VOLATILE.items() if pattern.search(text)), None)


def stamps_in(content: str, times: Sequence[float], *, opens_prompt: bool) -> Iterator[Stamp]:
    """In one block. `times` are moments at which it may have been written."""
    days = [datetime.fromtimestamp(at + by, UTC) for at in times for by in (-_DAY, 0, _DAY)]
    for line in _lines(content):
        heads = line.is_first and opens_prompt
        for kind, start, stop in _values(line.text):
            label = _SENTENCE_END.split(line.text[max(0, start - _NEAR) : start])[-1]
            rest = _SENTENCE_END.split(line.text[stop : stop + _NEAR])[0]
            value, bare = line.text[start:stop], not any(map(str.isalnum, label))
            if bare and _SAYS_NOW.search(line.above[-_NEAR:]):
                label = f"{line.above[-_NEAR:]} {label}"
            quoted = line.is_quoted or _EXAMPLE.search(label)
            if kind is Change.UUID:
                tells = not quoted and (heads or not (bare or _is_logged(line.text, days)))
            elif not any(map(str.isdigit, value)):  # a weekday
                is_today = any(f"{day:%A}" == value for day in days)
                tells = is_today and not quoted and bool(_SAYS_DAY.search(label))
            else:
                recent = any(_is_on(day, value) for day in days)
                # In any language or place, nobody types today's date with the minute.
                tells = recent and _has_minutes(value) and not _FIXED.search(label)
                tells |= recent and not line.is_quoted and bool(_SAYS_DAY.search(label))
                tells |= not quoted and _tells_time(label, value, rest, heads, recent)
            if tells:
                yield Stamp(offset=line.start + start, kind=kind, label=label, value=value)


def _values(line: str) -> Iterator[tuple[Change, int, int]]:
    """Each time or call's id, with its start and stop."""
    found = [(Change.UUID, *match.span("value")) for match in _NAMED_ID.finditer(line)]
    if bare := VOLATILE[Change.UUID].match(line, len(line) - len(line.lstrip("[(<#* "))):
        found.append((Change.UUID, *bare.span()))
    found += [(Change.CLOCK, *match.span()) for match in _CLOCK.finditer(line)]
    done = 0
    for kind, start, stop in sorted(found, key=lambda each: each[1]):
        if start >= done:
            yield kind, start, stop
            done = stop


def _tells_time(label: str, value: str, rest: str, heads: bool, recent: bool) -> bool:
    """`heads`: it is on the prompt's first line. `recent`: its date is that of the request."""
    if _IS_A_RULE.match(rest):
        return False
    if _SAYS_NOW.search(label):
        # A story's clock is set to the hour of some other day.
        return heads or recent or not _ON_THE_HOUR.search(value)
    if _LABEL.fullmatch(label):  # further down, "Date:" may be that of an order or a policy
        return heads or recent or (_has_minutes(value) and not _ON_A_QUARTER.search(value))
    if not heads or _FIXED.search(label + rest):
        return False
    if any(map(str.isalnum, label)):  # one word, in a language that is not known here
        return bool(re.fullmatch(r"\W*\w+: ?", label)) and (recent or _has_minutes(value))
    return _has_minutes(value) or not rest.lstrip()[:1].isalpha()


def _is_logged(line: str, days: Sequence[datetime]) -> bool:
    """A line of some other day's log, whose ids are as fixed as the rest of it."""
    stamp = _CLOCK.match(line.lstrip("[ "))
    return bool(stamp and _has_minutes(stamp[0]) and not any(_is_on(d, stamp[0]) for d in days))


def _has_minutes(value: str) -> bool:
    """A date with a time that is not on the hour, or a count of seconds."""
    return bool(_MOMENT.search(value)) and not _ON_THE_HOUR.search(value)


def _is_on(day: datetime, value: str) -> bool:
    numbers = [int(digits) for digits in re.findall(r"\d{1,13}", value)]
    if numbers[0] > 10**9:  # seconds or milliseconds since 1970
        return abs(int(str(numbers[0])[:10]) - day.timestamp()) < _DAY
    named = f"{day:%b}" in value and {day.year, day.day} <= set(numbers)
    is_short = bool(re.match(r"\d\d/\d\d/\d\d(?!\d)", value))
    year = day.year % 100 if is_short else day.year
    return named or sorted(numbers[:3]) == sorted((year, day.month, day.day))


def _lines(content: str) -> Iterator[_Line]:
    """Those with a digit or a weekday."""
    start, above, is_first = 0, "", True
    fenced = tagged = section = listed = False
    for text in content.split("\n"):
        said = text.strip()
        tags = _TAG.findall(said)
        if said.startswith(("```", "~~~")):
            fenced ^= said.count(said[:3]) % 2 == 1
        elif said.startswith("#") and not fenced:
            section, listed = bool(_INTRODUCES.search(said)), False
        elif not said:
            listed &= above.endswith(":")  # an introduction reaches over a gap, to one paragraph
        if re.search(rf"\d|{_WEEKDAY}", said):
            yield _Line(start, text, above, is_first, any((fenced, tagged, tags, section, listed)))
        tagged = not tags[-1] if tags else tagged
        listed |= said.rstrip("*").endswith(":") and bool(_INTRODUCES.search(said[-_NEAR:]))
        is_first &= bool(re.fullmatch(r"<[\w-]+>|\W*", said))
        start, above = start + len(text) + 1, said or above
