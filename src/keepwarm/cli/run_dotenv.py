"""The variables that a command may load from a file later. Loaders keep one that is already set.

Only names are taken, so a cloned repository can keep a call from the proxy but not steer it. Nor
does the order of the files matter: the command's own loader chooses among them.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dotenv.parser import parse_stream

_SEARCHED_FOR = (".env", ".env.local", ".flaskenv", ".gemini/.env")  # also above, and at home
_ONLY_HERE = (".env[._-]*", "*.env", ".dev.vars")
_NEVER_LOADED = re.compile(r"[._-](example|sample|template|tmpl|dist|bak|backup|old|swp)\b|~$")


def dotenv_names(folder: Path, command: Sequence[str] = ()) -> dict[str, Path]:
    """Each name that is given a value, and the nearest file that does so."""
    found: dict[str, Path] = {}
    for file in filter(os.path.isfile, _files(folder, command)):
        with suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as text:
            for line in parse_stream(text):
                if line.key and line.value:
                    found.setdefault(line.key.upper(), file)  # pydantic-settings ignores case
    return found


def _files(folder: Path, command: Sequence[str]) -> Iterator[Path]:
    for option, following in zip(command, [*command[1:], ""], strict=False):
        name, _, value = option.partition("=")
        if name in ("--env-file", "--env-file-if-exists"):  # Node, Bun, Deno, uv and uvicorn
            yield folder / (value or following)
    for pattern in _ONLY_HERE:
        with suppress(OSError):
            files = sorted(folder.glob(pattern))
            yield from (file for file in files if not _NEVER_LOADED.search(file.name))
    places = [folder, *folder.parents]
    with suppress(RuntimeError):  # there may be no home folder
        places.append(Path.home())
    yield from (place / name for place in places for name in _SEARCHED_FOR)
