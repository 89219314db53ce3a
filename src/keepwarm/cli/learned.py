"""`keepwarm learned`: save what was learned to a file, and check such a file."""

from pathlib import Path

import click

from keepwarm.cli.common import current_settings, json_option, print_json, printable
from keepwarm.errors import KeepwarmError
from keepwarm.files import replace_file
from keepwarm.runtime.archive import Archive, lack_for_redis
from keepwarm.runtime.folders import data_dir
from keepwarm.sharing.learned import is_learned_file, pack

learned = click.Group("learned")


@learned.command()
@click.argument("file", type=Path)
@json_option
def save(file: Path, as_json: bool) -> None:
    """Write what has been learned to FILE. It holds no prompt, key or secret."""

    settings, folder = current_settings(), data_dir()
    if file.is_dir():
        raise KeepwarmError(f"{file} is a folder; name a file in it.")
    if not file.absolute().parent.is_dir():
        raise KeepwarmError(f"Cannot save to {file}: there is no folder {file.parent}.")
    if file.exists() and not is_learned_file(file):
        raise KeepwarmError(f"{file} exists and is not a learned file; choose another name.")
    if settings.shared_state not in ("auto", "off") and (lack := lack_for_redis(settings)):
        raise KeepwarmError(lack)
    archive = Archive(settings, folder)
    if archive.store is None:
        why = 'shared_state is "off"' if settings.shared_state == "off" else "it is not writable"
        raise KeepwarmError(f"Nothing learned is kept in {folder}: {why}.")
    try:
        snapshot = archive.for_shipping()
    finally:
        archive.store.close()
    if not snapshot.accounts:
        place = archive.link.name if archive.link else folder
        raise KeepwarmError(
            f"Nothing has been learned in {place} under this secret. Run your program first, "
            "with the same KEEPWARM_HOME and KEEPWARM_SECRET as this command."
        )
    data = pack(snapshot)
    replace_file(file, data, mode=0o666)  # a function's host reads it as another user
    secret = "the same secret" if settings.secret else f"the text in {folder / 'secret'}"
    needs = [
        "KEEPWARM_LEARNED_FILE set to its path",
        f"KEEPWARM_SECRET set to {secret}",
        "the same scope" if settings.scope else "the same API key, or scope if a provider has one",
    ]
    if as_json:
        accounts = len(snapshot.accounts)
        print_json({"path": file, "bytes": len(data), "accounts": accounts, "needs": needs})
        return
    click.echo(printable(f"Saved {len(data):,} bytes to {file}. Where it is used, it needs:"))
    for need in needs:
        click.echo(printable(f"  - {need}"))


@learned.command()
@click.argument("file", type=Path)
@json_option
def check(file: Path, as_json: bool) -> None:
    """Fail unless FILE can be read with the secret now in force."""

    archive = Archive(current_settings(), data_dir())
    snapshot = archive.load(file, archive.new_engine())
    if as_json:
        print_json({"path": file, "usable": True, "accounts": len(snapshot.accounts)})
    else:
        click.echo(printable(f"{file} is whole, and was saved under this secret."))
