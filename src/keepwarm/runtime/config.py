"""Where settings and data live, and loading the settings from the file and the environment."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_origin

from keepwarm.errors import ConfigError
from keepwarm.providers.profiles import NAMED
from keepwarm.settings import Settings
from keepwarm.settings.table import BadSetting, Key, child, unpack

PREFIX = "KEEPWARM_"
# Ours but no settings, and those that Kubernetes sets beside a service named keepwarm.
_NOT_SETTINGS = r"HOME|CONFIG|(\w+_)?(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_\w+)"
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def config_path(path: Path | None = None) -> Path:
    """The settings file, which need not exist. The current folder is never searched."""
    if chosen := path or os.environ.get("KEEPWARM_CONFIG"):
        return Path(os.path.expanduser(chosen))
    from platformdirs import user_config_path

    return user_config_path("keepwarm", appauthor=False) / "keepwarm.toml"


def data_dir() -> Path:
    """The folder of the ledger and the secret, which need not exist."""
    if home := os.environ.get("KEEPWARM_HOME"):
        return Path(os.path.expanduser(home)).absolute()
    from platformdirs import user_data_path

    return user_data_path("keepwarm", appauthor=False)


def load_settings(path: Path | None = None) -> Settings:
    """The file's settings under the environment's. Only a file that was named has to exist."""
    file = config_path(path)
    named = path or os.environ.get("KEEPWARM_CONFIG")
    # os.path.exists is also false where a service account may not look into the folder.
    text = read_file(file) if named or os.path.exists(file) else ""
    return build_settings(text, file, os.environ)


def read_file(file: Path) -> str:
    """The file's text, with its line endings and any byte order mark as they are."""
    try:
        return file.read_bytes().decode()
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: is not UTF-8 text; save it as UTF-8") from None


def build_settings(text: str, file: Path, environ: Mapping[str, str]) -> Settings:
    try:
        values = _parse(text.removeprefix("\ufeff")) if text else {}
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}: is not valid TOML: {error}") from None
    variables: dict[Key, str] = {}
    for variable, value in setting_variables(environ).items():
        try:
            key = _key_of(variable, values)
            put(values, key, from_text(key, value))
        except BadSetting as error:
            raise ConfigError(f"{variable}: {error}") from None
        variables[key] = variable
    try:
        return Settings(**values)
    except BadSetting as error:
        blamed = (name for key, name in variables.items() if _overlap(key, error.key))
        raise ConfigError(f"{next(blamed, file)}: {error}") from None


def setting_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that hold settings. An empty one counts as unset."""
    return {
        name: environ[name].strip()
        for name in sorted(name for name in environ if name.startswith(PREFIX))
        if environ[name].strip() and not re.fullmatch(_NOT_SETTINGS, name.removeprefix(PREFIX))
    }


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
    if kind is bool:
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
