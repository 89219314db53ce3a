"""`keepwarm config`: show, validate and set settings."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
import msgspec
import tomlkit

from keepwarm.cli.common import config_file, current_settings, print_json
from keepwarm.errors import ConfigError
from keepwarm.files import replace_file
from keepwarm.runtime.config import (
    build_settings,
    from_text,
    put,
    read_file,
    setting_variables,
)
from keepwarm.runtime.folders import config_path
from keepwarm.settings.table import Key, Table, dotted


def _inherit(context: click.Context, _: click.Parameter, as_json: bool) -> bool:
    """Let `--json` stand before the subcommand as well as after it."""
    return as_json or bool(context.parent and context.parent.params.get("as_json"))


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.", callback=_inherit)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def config(context: click.Context, as_json: bool) -> None:
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


@config.command()
@json_option
def show(as_json: bool) -> None:
    """Print the settings in force, with secrets masked."""
    values = _plain(current_settings())
    if as_json:
        print_json(values)
        return
    if file := config_path(config_file()):
        click.echo(f"# {file}" if os.path.exists(file) else f"# {file} (does not exist)")
    for variable in setting_variables(os.environ):
        click.echo(f"# and {variable}")
    click.echo(tomlkit.dumps(values), nl=False)


@config.command()
@json_option
def validate(as_json: bool) -> None:
    """Check the file and the KEEPWARM_* variables."""
    current_settings()
    found = "there is no home folder, and so no file"
    if file := config_path(config_file()):
        found = str(file) if os.path.exists(file) else f"there is no file at {file}"
    _say(as_json, f"The settings are valid ({found}).", valid=True, path=file and str(file))


@config.command()
@json_option
def path(as_json: bool) -> None:
    """Print where the settings file is."""
    file = _file()
    _say(as_json, str(file), path=str(file), exists=os.path.exists(file))


# So that "-5" reaches validation as a value, and is not taken for an option.
@config.command(
    "set",
    short_help="Change one setting in the file.",
    context_settings={"ignore_unknown_options": True},
)
@click.argument("key")
@click.argument("value")
@json_option
def set_value(key: str, value: str, as_json: bool) -> None:
    """Change one setting in the file, keeping its comments and other keys.

    KEY is a name such as budgets.day_usd or 'models."a.b".model'.
    """
    file, parts = _file(), _parse_key(key)
    text = _edit(read_file(file) if os.path.exists(file) else "", file, parts, value)
    try:
        build_settings(text, file, {})
    except ConfigError:
        # The file may rely on a variable, say for a base_url. One that hides this key is left out.
        own = "KEEPWARM_" + "__".join(parts).upper()
        others = {k: v for k, v in os.environ.items() if not _shadows(k, own)}
        build_settings(text, file, others)
    try:
        file.resolve().parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, text.encode(), keep_mode=True)
    except OSError as error:
        raise ConfigError(f"{file}: cannot be written: {error.strerror}") from None
    _say(as_json, f"Set {dotted(parts)} in {file}", key=dotted(parts), path=str(file))


def _file() -> Path:
    if (file := config_path(config_file())) is None:
        raise ConfigError("There is no home folder. Name a settings file with KEEPWARM_CONFIG.")
    return file


def _shadows(variable: str, own: str) -> bool:
    own = "".join(char if char.isalnum() else "_" for char in own)
    return f"{own}__".startswith(f"{variable}__") or variable.startswith(f"{own}__")


def _say(as_json: bool, text: str, **fields: Any) -> None:
    if as_json:
        print_json(fields)
    else:
        click.echo(text)


def _plain(value: Any) -> Any:
    if isinstance(value, Table):
        fields = {name: _plain(value.shown(name)) for name in value.given()}
        return {name: item for name, item in fields.items() if item != {}}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return msgspec.to_builtins(value)


def _parse_key(key: str) -> Key:
    def walk(table: Any) -> Iterator[str]:
        while isinstance(table, dict):
            ((name, table),) = table.items()
            yield name

    try:
        return tuple(walk(tomllib.loads(f"{key} = 0")))
    except ValueError:
        raise ConfigError(
            f"{key!r} is not a key; join names with dots, and put double quotes around one "
            "that has a dot, colon or slash of its own"
        ) from None


def _edit(text: str, file: Path, key: Key, value: str) -> str:
    body = text.removeprefix("\ufeff")
    try:
        document = tomlkit.parse(body)
        wanted = tomllib.loads(body)
    except ValueError as error:
        raise ConfigError(f"{file}: is not valid TOML: {error}") from None
    if value != value.encode(errors="replace").decode():
        raise ConfigError(f"{dotted(key)}: the value is not UTF-8 text")
    typed = from_text(key, value)
    put(wanted, key, typed)
    put(document, key, typed)
    # tomlkit can misplace a new table among dotted keys, where one more such line does the job.
    line = f"{dotted(key)} = {tomlkit.item(typed).as_string()}\n"
    drafts = document.as_string(), line + body
    edited = next((draft for draft in drafts if _means(draft, wanted)), None)
    if edited is None:
        raise ConfigError(f"{file}: {dotted(key)} cannot be set in this layout; edit the file")
    if "\r\n" in body and "\n" not in body.replace("\r\n", ""):  # tomlkit ends new lines with LF
        edited = edited.replace("\r\n", "\n").replace("\n", "\r\n")
    return text.removesuffix(body) + edited


def _means(text: str, values: dict[str, Any]) -> bool:
    encode = msgspec.json.Encoder(order="sorted").encode  # so that nan equals itself
    try:
        return encode(tomllib.loads(text)) == encode(values)
    except ValueError:
        return False
