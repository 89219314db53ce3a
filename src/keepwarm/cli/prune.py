"""`keepwarm prune`: delete calls from the ledger, by age or by tenant."""

import time
from typing import Annotated

import typer

from keepwarm.cli.common import ConfigOption, JsonOption, confirm, print_json, printable
from keepwarm.cli.report import parse_since
from keepwarm.errors import KeepwarmError


def prune(
    before: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Calls older than this: 90d, or an ISO date or time."),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="This tenant's calls.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Delete calls from the ledger, by age, by tenant, or by both at once."""
    if before is None and tenant is None:
        raise KeepwarmError("Say which calls to delete: --before 90d, --tenant NAME, or both.")
    end = None if before is None else parse_since(before, time.time(), option="--before")

    from keepwarm.cli.display import counted, moment, stages
    from keepwarm.ledger.location import is_database, locate
    from keepwarm.ledger.pruning import Pruned, Pruning
    from keepwarm.ledger.writer import writer_for
    from keepwarm.runtime.archive import Archive
    from keepwarm.runtime.config import load_settings
    from keepwarm.runtime.folders import data_dir
    from keepwarm.sharing.counters import SharedCounters
    from keepwarm.tools.importing import kept

    settings = load_settings(config)
    if not is_database(ledger := locate(settings.ledger, data_dir())):
        raise KeepwarmError(f'With ledger = "{ledger}", no ledger is kept to delete from.')
    pruning = Pruning(ledger, data_dir(), before=end, tenant=tenant)
    # Rows that wait on disk are deleted with the rest, and so cannot arrive afterwards.
    if not writer_for(ledger, data_dir()).flush():
        raise KeepwarmError(f"Nothing was deleted: rows that wait on disk cannot reach {ledger}.")
    total = pruning.count()
    if total and not yes:
        whose = "" if tenant is None else f" of tenant {tenant!r}"
        when = "" if end is None else f" made before {moment(end)} UTC"
        what = printable(f"{counted(total, 'call')}{whose}{when} from {ledger}")
        confirm(
            f"Delete {what}? This cannot be undone.",
            unasked=f"This would delete {what}. Add --yes to do it.",
            declined="Nothing was deleted.",
        )
    with stages() as stage:
        done = pruning.run(stage("Deleting", total)) if total else Pruned()
        pruning.scrub()
        SharedCounters(data_dir()).upgrade()
        Archive(settings, data_dir()).forget_names(tenant, end)
        kept.forget(data_dir())
    if as_json:
        print_json(done)
    else:
        print(
            f"Deleted calls: {done.calls:,}. Entry names: {done.entries:,}. "
            f"Captures: {done.captures:,}."
        )
