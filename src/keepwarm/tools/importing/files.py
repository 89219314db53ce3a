"""Finds logs under one path and reads them line by line, so that a bad line costs only itself."""

import gzip
import json
import os
import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from xxhash import xxh3_64

from keepwarm.tools.importing.claude_code import ClaudeCodeLog
from keepwarm.tools.importing.codex import CodexLog
from keepwarm.tools.importing.lines import Line
from keepwarm.tools.request_files import LONGEST_VALUE, BadFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Complain = Callable[[BadFile], None]

_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst")
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstd.open}
_PLAIN = partial(open, buffering=1 << 18)  # a line is often longer than the usual buffer
_decode = msgspec.json.Decoder(Line).decode
_ARRAY = "is one JSON array, and a log has one object on each line; convert it with jq -c '.[]'"
_LOOKS_LIKE_A_LOG = re.compile(r"^rollout-|\.(jsonl|ndjson)\b|\.zst$", re.IGNORECASE)


def find_logs(path: Path, complain: Complain) -> list[Path]:
    """Links inside a folder are not followed, since they may lead out of it."""
    if not path.exists():
        raise BadFile(path, None, "does not exist")
    if not path.is_dir():
        return [path]
    logs = []
    for file in sorted(_walk(path, complain)):
        is_log = file.name.endswith(_SUFFIXES)
        if file.is_symlink():
            if is_log or file.is_dir():
                complain(BadFile(file, None, "is a link; import it by its own name"))
        elif is_log and file.is_file():
            logs.append(file)
        elif not file.is_dir() and _LOOKS_LIKE_A_LOG.search(file.name):
            complain(BadFile(file, None, "is not a .jsonl, .jsonl.gz or .jsonl.zst file"))
    return logs


def _walk(path: Path, complain: Complain) -> Iterator[Path]:
    """Codex moves a session that is archived to a folder beside the others."""
    archive = path.resolve().parent / "archived_sessions"
    beside = path.resolve().name == "sessions" and archive.is_dir() and not archive.is_symlink()
    for root in (path, archive) if beside else (path,):
        walk = os.walk(
            root, onerror=lambda error: complain(_unreadable(Path(error.filename), error))
        )
        yield from (Path(folder, name) for folder, inner, files in walk for name in inner + files)


class Reading(Struct):
    """What the first lines of a log have shown, and all that it takes to go on from there."""

    claude: ClaudeCodeLog = field(default_factory=ClaudeCodeLog)
    codex: CodexLog = field(default_factory=CodexLog)
    problems: list[tuple[int | None, str]] = []  # each with its line; the file is never quoted
    lines: int = 0
    digest: int = xxh3_64().intdigest()  # of those lines


def read_log(path: Path, reading: Reading) -> Reading:
    """Go on with an earlier `reading`, or start again if the log no longer begins as it did."""
    faults, digest, opening = list[str](), xxh3_64(), b""
    with closing(_lines(path, faults.append)) as lines:
        for line in islice(lines, reading.lines):
            digest.update(line)
        if digest.intdigest() != reading.digest:
            return read_log(path, Reading())
        problems = [each for each in reading.problems if each[0]]
        for line in lines:
            digest.update(line)
            reading.lines += 1
            opening = opening or line.removeprefix(BOM_UTF8).lstrip()[:1]
            if problem := _read_line(line, reading):
                problems.append((reading.lines, problem))
    if not (reading.claude.calls or reading.codex.calls or faults):
        faults.append(_ARRAY if opening == b"[" else "has no call with a token count")
    reading.problems = problems * (_ARRAY not in faults) + [(None, fault) for fault in faults]
    reading.digest = digest.intdigest()
    return reading


def _lines(path: Path, fault: Callable[[str], None]) -> Generator[bytes, None, None]:
    """In UTF-8, which is far quicker to split and parse as bytes than as text."""
    try:
        with _OPENERS.get(path.suffix, _PLAIN)(path, "rb") as raw:
            lines = iter(partial(raw.readline, LONGEST_VALUE), b"")
            if not (encoding := json.detect_encoding(raw.peek(4)[:4])).startswith("utf-8"):
                text = TextIOWrapper(raw, encoding, errors="replace")
                lines = map(str.encode, iter(partial(text.readline, LONGEST_VALUE), ""))
            for number, line in enumerate(lines, 1):
                if len(line) >= LONGEST_VALUE:
                    too_long = f"is over {LONGEST_VALUE >> 20} MB, so the file was read no further"
                    fault(f"line {number} {too_long}")
                    return
                yield from line.splitlines(keepends=True) if b"\r" in line else (line,)
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError):
        fault("is damaged or cut short, so it was read no further")
    except OSError as error:
        fault(_unreadable(path, error).problem)


def _read_line(raw: bytes, reading: Reading) -> str | None:
    """What is wrong with the line, if anything is."""
    try:
        line = _decode(raw)
    except (msgspec.DecodeError, ValueError, RecursionError):
        # The slower parser also takes half a character, which a log has where a text was cut.
        if not (content := raw.decode(errors="replace").lstrip("\ufeff").strip()):
            return None
        try:
            line = msgspec.convert(json.loads(content), Line)
        except msgspec.ValidationError:
            return "is not a JSON object"
        except (ValueError, RecursionError):
            return "is not valid JSON" if raw.endswith((b"\n", b"\r")) else "is cut short"
    try:
        (reading.claude if line.payload is msgspec.UNSET else reading.codex).read(line)
    except (AttributeError, LookupError, TypeError, msgspec.ValidationError, ValueError):
        return "lacks a usable id, model, time or token count"
    return None


def _unreadable(path: Path, error: OSError) -> BadFile:
    return BadFile(path, None, f"cannot be read: {error.strerror}")
