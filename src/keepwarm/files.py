"""Replaces a file in one step, so that no reader finds it half written."""

import os
import shutil
import tempfile
from pathlib import Path


def replace_file(path: Path, data: bytes, *, mode: int = 0o600, keep_mode: bool = False) -> None:
    """Whole or not at all. By default only its owner can read it. A symbolic link stays one."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".keepwarm-") as folder:
            draft = Path(folder, "draft")
            draft.touch(mode)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if keep_mode and target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:  # it would name the draft
        raise OSError(error.errno, error.strerror, str(path)) from None
