"""Files of requests, as people save them: one body, an array or JSON Lines, perhaps compressed."""

import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import urlsplit

from msgspec import Struct

from keepwarm.errors import KeepwarmError
from keepwarm.formats import (
    DIALECTS,
    OPENING_FIELDS,
    TURNS_FIELDS,
    dialect_for,
    infer_dialect,
    model_named,
)
from keepwarm.formats.document import Json as Json
from keepwarm.formats.reply import dig
from keepwarm.providers.rules import DialectName
from keepwarm.tools.numbers import require_finite, shown, whole_number

NO_MODEL = "names no model; give one with --model"
LONGEST_VALUE = 256 * 2**20  # characters
_MOST_OUTPUT = 2**31 - 1  # tokens; some programs write this for no limit
_CHUNK = 2**18
_LONGEST_LITERAL = 16  # a number, word or escape that the end of a chunk may have cut
LATEST = 10**11  # seconds; a larger time is in milliseconds
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined each bring their byte-order mark
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?")
_BODY_KEYS = ("request", "body", "params")
_TIME_KEYS = ("at", "recorded_at", "timestamp")


class BadFile(KeepwarmError):
    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(f"{path}{f', line {line}' if line else ''}: {problem}")
        self.line, self.problem = line, problem


class SavedRequest(Struct, frozen=True, kw_only=True):
    line: int  # where it begins, from 1
    request: Json
    dialect: DialectName | None  # None for a URL that is no model call
    url: str | None = None
    at: float | None = None  # seconds
    session: str | None = None
    tenant: str | None = None
    account: str | None = None  # any name for the key that it was sent with
    rejected: bool = False  # by the provider, as the file says

    @property
    def model(self) -> str | None:
        in_path = None
        if self.url and self.dialect:
            in_path = DIALECTS[self.dialect].model_in(urlsplit(self.url).path.rstrip("/"))
        return in_path or model_named(self.request)

    @property
    def body(self) -> bytes:
        return compact(self.request)


def compact(request: Json) -> bytes:
    text = json.dumps(request, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # half a surrogate pair stays an escape


def read_requests(path: Path) -> Iterator[SavedRequest]:
    """Each request in the file's order, one in memory at a time. Raises `BadFile`."""
    for line, row in read_objects(path):
        yield entry_from(path, line, row)


def read_objects(path: Path) -> Iterator[tuple[int, Json]]:
    """Each JSON object of a file or of its arrays, with the line on which it begins."""
    found = False
    with ExitStack() as stack:
        try:
            raw: Any = stack.enter_context(path.open("rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.open(raw))
            elif raw.peek(6).startswith(b"\xfd7zXZ"):
                raw = stack.enter_context(lzma.open(raw))
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            for line, value in _Scanner(path, stack.enter_context(text)).values():
                if not isinstance(value, dict):
                    raise BadFile(path, line, "is not a JSON object")
                found = True
                yield line, value
        except UnicodeError:
            raise BadFile(path, None, "is not UTF-8 text; save it as UTF-8") from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadFile(path, None, f"cannot be read: {reason}") from None
    if not found:
        raise BadFile(path, None, "holds no requests")


class _Scanner:
    def __init__(self, path: Path, text: TextIO) -> None:
        self._path, self._text = path, text
        self._buffer, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def values(self) -> Iterator[tuple[int, Any]]:
        while sign := self._peek():
            if sign != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._value()
                if (sign := self._peek()) not in (",", "]"):
                    raise BadFile(self._path, self._line, "is not valid JSON: expecting ',' or ']'")
                self._at += sign == ","
            self._at += 1

    def _peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> tuple[int, Any]:
        line = self._line
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos >= len(self._buffer) - _LONGEST_LITERAL
                stop = line + self._buffer.count("\n", self._at, error.pos)
                if (at_end or error.msg.startswith("Unterminated")) and self._fill():
                    continue
                where = f", on line {stop}" if stop != line else ""
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                raise BadFile(self._path, line, f"is not valid JSON: {reason}{where}") from None
            except (RecursionError, ValueError):
                problem = "is nested too deeply, or has too long a number"
                raise BadFile(self._path, line, problem) from None
            self._move(end)
            return line, value

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        left = self._buffer[self._at :]
        if len(left) > LONGEST_VALUE:
            raise BadFile(self._path, self._line, f"is longer than {LONGEST_VALUE >> 20} MB")
        more = self._text.read(max(_CHUNK, len(left)))  # doubling keeps a long value linear
        self._buffer, self._at = left + more, 0
        return bool(more)


def entry_from(path: Path, line: int, row: Json) -> SavedRequest:
    """A bare body, or a row that holds one beside its time, session and URL."""
    try:
        entry = _entry(line, row)
        if entry.dialect and not entry.rejected:
            require_finite(entry.request)
            _check_limits(entry.request, entry.dialect)
    except (TypeError, ValueError) as error:
        raise BadFile(path, line, str(error)) from None
    return entry


def _entry(line: int, row: Json) -> SavedRequest:
    request = next((row[key] for key in _BODY_KEYS if isinstance(row.get(key), dict)), None)
    is_prefix = request is None and row.keys() & OPENING_FIELDS  # as `warm` takes it
    if is_prefix or row.keys() & TURNS_FIELDS:
        return SavedRequest(line=line, request=row, dialect=infer_dialect(row))
    if request is None:
        fields = ", ".join(f'"{field}"' for field in sorted(TURNS_FIELDS))
        raise ValueError(f'is not a request: it has no {fields} or "request"')
    url, dialect = row.get("url"), row.get("dialect")
    if url is not None and not isinstance(url, str):
        raise ValueError('"url" is not text')
    if dialect not in (None, *DIALECTS):
        raise ValueError(f'"dialect" is not one of {", ".join(sorted(DIALECTS))}')
    if url:
        served = dialect_for(urlsplit(url).path.rstrip("/"))
        dialect = served.name if served else None
    return SavedRequest(
        line=line,
        request=request,
        dialect=dialect if url else dialect or infer_dialect(request),
        url=url or None,
        at=seconds(next((row[key] for key in _TIME_KEYS if key in row), None)),
        session=_name(row.get("session")),
        tenant=_name(row.get("tenant")),
        account=_name(row.get("account")),
        rejected=bool(re.fullmatch(r"[45]\d\d", str(row.get("status")))),
    )


def _name(value: object) -> str | None:
    return None if value is None else str(value)


def _check_limits(request: Json, dialect: DialectName) -> None:
    for field in DIALECTS[dialect].limit_fields:
        value = dig(request, *field.split("."))
        if value not in (None, -1):  # both stand for no limit, on some servers
            whole_number(field, value, 0, _MOST_OUTPUT)


def seconds(value: object) -> float | None:
    """A number of seconds, or an ISO time (UTC unless it has an offset). Raises ValueError."""
    if value is None:
        return None
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = float(value)
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            pass
        else:
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < LATEST:
        return float(value)
    raise ValueError(f"the time {shown(value)} is neither a number of seconds nor an ISO time")
