"""What the `ledger` setting means."""

from os.path import expanduser
from pathlib import Path
from typing import Literal

from keepwarm.errors import ConfigError

Location = Path | Literal["stdout", "off"]


def locate(setting: str | None, folder: Path) -> Location:
    """A relative path starts at the data folder, so that every process finds the same file."""
    if setting == "stdout":
        return "stdout"
    if setting == "off":
        return "off"
    name = (setting or "ledger.db").removeprefix("sqlite:///")
    if "://" in name or name in ("", ":memory:"):
        # The value is not repeated: a database URL can hold a password.
        raise ConfigError('ledger must be "stdout", "off", a file path or a sqlite:///FILE URL.')
    return (folder / expanduser(name)).absolute()
