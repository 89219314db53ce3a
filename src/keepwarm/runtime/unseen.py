"""Warns once of each kind of call that keepwarm cannot meter, and leaves a note for `report`."""

import logging
import math
from contextlib import suppress
from functools import lru_cache

from keepwarm.ledger.journal import short_hash
from keepwarm.runtime.folders import data_dir

_FOLDER = "unseen"  # a file for each note, whose time is when a process last gave that warning


@lru_cache(256)
def warn_unseen(calls: str, way_round: str = "Point the client at `keepwarm serve`.") -> None:
    note = f"keepwarm cannot meter {calls}. {way_round}"
    logging.getLogger("keepwarm").warning("%s", note)
    with suppress(OSError):
        data_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := data_dir() / _FOLDER).mkdir(exist_ok=True)
        (folder / short_hash(note)).write_text(note, "utf-8", "replace")


def unseen_since(since: float | None) -> dict[str, float]:
    """This machine's notes, each with the time when it was last given."""
    notes = {}
    with suppress(OSError):
        for file in sorted((data_dir() / _FOLDER).iterdir()):
            if (at := file.stat().st_mtime) >= (since or -math.inf):
                notes[file.read_text("utf-8", "replace")] = at
    return notes
