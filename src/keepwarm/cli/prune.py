"""`keepwarm prune`: delete calls from the ledger, by age or by tenant."""

import click

from keepwarm.cli.common import (
    confirm,
    current_settings,
    json_option,
    print_json,
    printable,
    when_option,
)
from keepwarm.cli.display import counted, moment, stages
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.location import is_database, locate
from keepwarm.ledger.pruning import Pruned, Pruning
from keepwarm.ledger.writer import writer_for
from keepwarm.runtime.archive import Archive
from keepwarm.runtime.folders import data_dir
from keepwarm.sharing.counters import SharedCounters
from keepwarm.tools.importing import kept


@click.command()
@when_option("--before", "Calls older than this: 90d, or an ISO date or time.")
@click.option("--tenant", metavar="NAME", help="This tenant's calls.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@json_option
def prune(before: float | None, tenant: str | None, yes: bool, as_json: bool) -> None:
    if before is None and tenant is None:
        raise KeepwarmError("Say which calls to delete: --before 90d, --tenant NAME, or both.")

    settings = current_settings()
    if not is_database(ledger := locate(settings.ledger, data_dir())):
        raise KeepwarmError(f'With ledger = "{ledger}", no ledger is kept to delete from.')
    pruning = Pruning(ledger, data_dir(), before=before, tenant=tenant)
    # Rows that wait on disk are deleted with the rest, and so cannot arrive afterwards.
    if not writer_for(ledger, data_dir()).flush():
        raise KeepwarmError(f"Nothing was deleted: rows that wait on disk cannot reach {ledger}.")
    total = pruning.count()
    if total and not yes:
        whose = "" if tenant is None else f" of tenant {tenant!r}"
        when = "" if before is None else f" made before {moment(before)} UTC"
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
        Archive(settings, data_dir()).forget_names(tenant, before)
        kept.forget(data_dir())
    if as_json:
        print_json(done)
    else:
        print(
            f"Deleted calls: {done.calls:,}. Entry names: {done.entries:,}. "
            f"Captures: {done.captures:,}."
        )
