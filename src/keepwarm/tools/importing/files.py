"""Finds logs under one path and reads them line by line, so that a bad line costs only itself."""

import gzip
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import msgspec

from keepwarm.tools.importing.claude_code import ClaudeCodeLog
from keepwarm.tools.importing.codex import CodexLog
from keepwarm.tools.importing.logged import Logged
from keepwarm.tools.request_files import LONGEST_VALUE, BadFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Complain = Callable[[BadFile], None]

_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst")
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstd.open}
_PLAIN = partial(open, buffering=1 << 18)  # a line is often longer than the usual buffer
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


def read_log(path: Path, complain: Complain) -> list[Logged]:
    """Its calls, in the file's order. No complaint quotes the file."""
    claude, codex, problems, opening = ClaudeCodeLog(), CodexLog(), list[BadFile](), ""
    try:
        with _OPENERS.get(path.suffix, _PLAIN)(path, "rb") as raw:
            text = TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="replace")
            for number, line in enumerate(iter(partial(text.readline, LONGEST_VALUE), ""), 1):
                opening = opening or line.lstrip()[:1]
                if len(line) == LONGEST_VALUE:
                    too_long = f"is over {LONGEST_VALUE >> 20} MB, so the file was read no further"
                    problems.append(BadFile(path, None, f"line {number} {too_long}"))
                    break
                if problem := _read_line(line, claude, codex):
                    problems.append(BadFile(path, number, problem))
        if not (claude.calls or codex.calls):
            empty = BadFile(path, None, "has no call with a token count")
            problems = [BadFile(path, None, _ARRAY)] if opening == "[" else [*problems, empty]
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError):
        problems.append(BadFile(path, None, "is damaged or cut short, so it was read no further"))
    except OSError as error:
        problems.append(_unreadable(path, error))
    for each in problems:
        complain(each)
    return claude.calls + codex.calls


def _read_line(line: str, claude: ClaudeCodeLog, codex: CodexLog) -> str | None:
    try:
        row = msgspec.json.decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        # The slower parser also takes half a character, which a log has where a text was cut.
        if not (content := line.lstrip("\ufeff").strip()):
            return None
        try:
            row = json.loads(content)
        except (ValueError, RecursionError):
            return "is not valid JSON" if line.endswith("\n") else "is cut short"
    if not isinstance(row, dict):
        return "is not a JSON object"
    try:
        (codex if "payload" in row else claude).read(row)
    except (AttributeError, LookupError, TypeError, msgspec.ValidationError, ValueError):
        return "lacks a usable id, model, time or token count"
    return None


def _unreadable(path: Path, error: OSError) -> BadFile:
    return BadFile(path, None, f"cannot be read: {error.strerror}")
