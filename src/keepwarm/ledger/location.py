"""What the `ledger` setting means."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from os.path import expanduser
from pathlib import Path
from typing import Literal, TypeGuard

from keepwarm.errors import ConfigError
from keepwarm.forks import LEDGER_WORK
from keepwarm.settings import MEANT_A_DATABASE

_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://", re.I)
# Stricter than libpq, which would take a part of a mistyped password for a host, and quote it.
_PARTS = re.compile(
    r"(?:(?P<user>[^:@/?]*)(?::[^@/?]*)?@)?"
    r"(?P<hosts>(?:(?:\[[^\]@/?]+\]|[^\[:,@/?]*)(?::[0-9]+)?(?:,|(?=[/?]|$)))+)"
    r"(?P<name>/[^@?]*)?(?:\?(?P<options>[^@]*))?"
)
_UNESCAPED = re.compile(r"\s|%(?![0-9a-fA-F]{2})|%00")
_PLACING = ("host=", "hostaddr=", "port=", "dbname=", "user=", "service=", "options=")


class PostgresUrl:
    """Prints as the database that it names, with no password. `reveal` is for the driver alone."""

    __slots__ = ("_left_out", "_shown", "_url")

    def __init__(self, url: str) -> None:
        rest = _SCHEME.sub("", url.strip(), count=1)
        if _UNESCAPED.search(rest) or not (parts := _PARTS.fullmatch(rest)):
            raise ConfigError(
                "ledger must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE. In a name or "
                "a password, write @ as %40, / as %2F, ? as %3F, % as %25 and a space as %20."
            )
        self._url = f"postgresql://{rest}"
        user = f"{parts['user']}@" if parts["user"] else ""
        options = [
            each for each in (parts["options"] or "").split("&") if each.startswith(_PLACING)
        ]
        query = f"?{'&'.join(options)}" if options else ""
        self._shown = f"postgresql://{user}{parts['hosts']}{parts['name'] or ''}{query}"
        named = {
            "PGHOST": parts["hosts"] or "host=" in query,
            "PGPORT": re.search(r":[0-9]+$", parts["hosts"]) or "port=" in query,
            "PGDATABASE": (parts["name"] or "").strip("/") or "dbname=" in query,
        }
        self._left_out = [name for name, given in named.items() if not given]
        if "PGDATABASE" in self._left_out:
            self._left_out += ["PGSERVICE", "PGUSER"]  # each can name the database

    def reveal(self) -> str:
        return self._url

    def identity(self) -> str:
        """What tells this database from another, with the parts that libpq's variables fill in."""
        filled = (f" {name}={os.environ[name]}" for name in self._left_out if name in os.environ)
        return self._shown + "".join(filled)

    def __str__(self) -> str:
        return self._shown

    def __repr__(self) -> str:
        return f"PostgresUrl({self._shown!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PostgresUrl) and other._url == self._url

    def __hash__(self) -> int:
        return hash(self._url)


Database = Path | PostgresUrl
Location = Database | Literal["stdout", "off"]


def is_database(location: Location) -> TypeGuard[Database]:
    """Whether rows are kept there, to be read back."""
    return not isinstance(location, str)


def locate(setting: str | None, folder: Path) -> Location:
    """A relative path starts at the data folder, so that every process finds the same file."""
    if setting == "stdout":
        return "stdout"
    if setting == "off":
        return "off"
    if setting and _SCHEME.match(setting.strip()):
        return PostgresUrl(setting)
    name = (setting or "ledger.db").removeprefix("sqlite:///")
    if MEANT_A_DATABASE.search(name.strip()) or name in ("", ":memory:"):
        # The value is not repeated: a database URL can hold a password.
        raise ConfigError(
            'ledger must be "stdout", "off", a file path, or a sqlite:///FILE or postgresql:// URL.'
        )
    return (folder / expanduser(name)).absolute()


def lock_for(*databases: Database) -> AbstractContextManager[object]:
    """To hold while they are in use. A fork must wait for an open file, but not for a server."""
    return LEDGER_WORK if any(isinstance(each, Path) for each in databases) else nullcontext()
