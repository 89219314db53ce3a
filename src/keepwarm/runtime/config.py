"""Loading the settings: the file, then the variables, then those given in code."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from keepwarm.errors import ConfigError
from keepwarm.providers.profiles import NAMED
from keepwarm.runtime.folders import config_path
from keepwarm.settings import (
    LIMITS,
    Budgets,
    ProxySettings,
    Settings,
    completed,
    is_complete,
    overlay,
)
from keepwarm.settings.table import BadSetting, Key, child, unpack

log = logging.getLogger("keepwarm")

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

PREFIX = "KEEPWARM_"
# Ours but no settings, and those that Kubernetes sets beside a service named keepwarm.
_NOT_SETTINGS = r"HOME|CONFIG|(\w+_)?(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_\w+)"
_OPEN_TABLES = ("PROVIDERS", "MODELS")  # whose keys the user chooses
_ALIKE = 0.8  # difflib's ratio; it lets one letter in five be wrong


def settings_in_force(given: Settings | None, base: Settings | None = None) -> Settings:
    """What was given in code, over `base` or else over the file and the variables.

    Settings that came from `load_settings` are whole, and get no other file under them.
    """
    if given is None:
        return base or load_settings()
    if not isinstance(given, Settings):
        raise ConfigError(f"settings must be a keepwarm.Settings, not a {type(given).__name__}.")
    if base is None and is_complete(given):
        return given
    return completed(overlay(base or load_settings(), given))


def load_settings(path: Path | None = None) -> Settings:
    """The file's settings under the environment's. Only a file that was named has to exist."""
    file, text = config_path(path), ""
    named = path or os.environ.get("KEEPWARM_CONFIG")
    # os.path.exists is also false where a service account may not look into the folder.
    if file is not None and (named or os.path.exists(file)):
        text = read_file(file)
    elif path:
        raise ConfigError(f"{path}: cannot be read: there is no such home folder")
    elif named:
        _warn_of_no_home(str(named))
    return _built(text, file, tuple(setting_variables(os.environ).items()))


@cache
def _warn_of_no_home(name: str) -> None:
    log.warning("KEEPWARM_CONFIG is %s, but there is no such home folder. No file is read.", name)


@lru_cache(8)  # a program may wrap a client for each request
def _built(text: str, file: Path | None, variables: tuple[tuple[str, str], ...]) -> Settings:
    return build_settings(text, file, dict(variables))


def read_file(file: Path) -> str:
    """The file's text, with its line endings and any byte order mark as they are."""
    try:
        return file.read_bytes().decode()
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: is not UTF-8 text; save it as UTF-8") from None


def build_settings(text: str, file: Path | None, environ: Mapping[str, str]) -> Settings:
    try:
        values = _parse(text.removeprefix("\ufeff")) if text else {}
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}: is not valid TOML: {error}") from None
    try:
        limits = Settings(**{name: values[name] for name in LIMITS if name in values})
    except BadSetting as error:
        raise ConfigError(f"{file}: {error}") from None
    variables: dict[Key, str] = {}
    for variable, value in setting_variables(environ).items():
        try:
            key = _key_of(variable, values)
            put(values, key, from_text(key, value))
        except BadSetting as error:
            meant = right_spelling(variable)
            problem = f"is no setting; did you mean {meant}?" if meant else error
            raise ConfigError(f"{variable}: {error if meant == variable else problem}") from None
        variables[key] = variable
    try:
        return completed(overlay(limits, Settings(**values)))
    except BadSetting as error:
        blamed = (name for key, name in variables.items() if _overlap(key, error.key))
        raise ConfigError(f"{next(blamed, file)}: {error}") from None


def from_text(key: Key, text: str) -> Any:
    """What typed text means for a key. Text that fits nothing is left for validation to refuse."""
    kind: Any = Settings
    for depth, name in enumerate(key):
        try:
            kind = unpack(child(kind, name))[0]
        except BadSetting as error:
            raise BadSetting(key[: depth + 1], error.problem) from None
    if kind is str or get_origin(kind) is Literal:
        return text
    if bool in (kind, *get_args(kind)):
        return _BOOLEANS.get(text.lower(), text)
    try:
        (value,) = _parse(f"value = {text}").values()
    except ValueError:
        return text
    return value


def put(table: Any, key: Key, value: Any) -> None:
    for depth, name in enumerate(key[:-1], 1):
        if name not in table:
            # In one step: tomlkit can hand back a new table that is not part of its document.
            for inner in reversed(key[depth:]):
                value = {inner: value}
            table[name] = value
            return
        table = table[name]
        if not isinstance(table, dict):
            raise BadSetting(key[:depth], "holds a value where a table belongs")
    table[key[-1]] = value


def _parse(text: str) -> dict[str, Any]:
    import tomllib  # slow to import, and most programs have no settings file

    return tomllib.loads(text)


def _key_of(variable: str, values: dict[str, Any]) -> Key:
    """KEEPWARM_PROVIDERS__MY_GATEWAY__SCOPE is providers.my-gateway.scope, if that one exists."""
    key = variable.removeprefix(PREFIX).lower().split("__")
    if len(key) > 1 and key[0] in ("providers", "models"):
        table = values.get(key[0])
        names = [
            *(table if isinstance(table, dict) else ()),
            *(NAMED if key[0] == "providers" else ()),
        ]
        key[1] = next((n for n in names if re.sub(r"\W", "_", n.lower()) == key[1]), key[1])
    return tuple(key)


def _overlap(one: Key, other: Key) -> bool:
    return all(a == b for a, b in zip(one, other, strict=False))


# Which KEEPWARM_* variables hold settings, which are slips, and which are someone else's.


def setting_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that hold settings, or were meant to. An empty one counts as unset."""
    names = sorted(name for name in environ if name.startswith(PREFIX) and _is_ours(name))
    return {name: value for name in names if (value := environ.get(name, "").strip())}


def right_spelling(variable: str) -> str | None:
    """The variable that this one is a near miss of."""
    name = variable.removeprefix(PREFIX).upper()
    table, _, rest = name.partition("__")
    if rest and table not in _OPEN_TABLES and (meant := _closest(table, list(_OPEN_TABLES))):
        return f"{PREFIX}{meant}__{rest}"
    spellings = {_loosely(each): each for each in _spellings()}
    # A budget is the setting that must least of all be dropped without a word.
    spellings |= {each.upper(): f"BUDGETS__{each.upper()}" for each in Budgets.__annotations__}
    spellings["BUDGETS"] = "BUDGETS__DAY_USD"
    if meant := _closest(_loosely(name), list(spellings)):
        return PREFIX + spellings[meant]
    if entry := re.fullmatch(r"PROVIDERS?_+(\w+?)_+(BASE_URL|PROFILE|SCOPE|PROMPT_CACHE\w*)", name):
        return f"{PREFIX}PROVIDERS__{entry[1]}__{entry[2]}"
    return None


@lru_cache(256)
def _is_ours(variable: str) -> bool:
    name = variable.removeprefix(PREFIX)
    if re.fullmatch(_NOT_SETTINGS, name):
        return False
    known = name.lower().partition("__")[0] in Settings.__annotations__
    return known or right_spelling(variable) is not None


def _spellings() -> Iterator[str]:
    yield from ("HOME", "CONFIG")
    tables = {"budgets": Budgets, "proxy": ProxySettings}
    for name in Settings.__annotations__:
        if name in tables:
            yield from (f"{name}__{key}".upper() for key in tables[name].__annotations__)
        elif name.upper() not in _OPEN_TABLES:
            yield name.upper()


def _loosely(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _closest(name: str, choices: list[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(name, choices, n=1, cutoff=_ALIKE)), None)
