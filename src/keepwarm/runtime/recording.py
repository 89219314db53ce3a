"""Writing finished calls to the ledger that the settings name, and reading them back."""

import sys
from collections.abc import Callable, Iterable
from decimal import Context, localcontext
from pathlib import Path
from typing import TYPE_CHECKING

from keepwarm.accounting.record import Flag, Record
from keepwarm.errors import KeepwarmError
from keepwarm.forks import LEDGER_WORK
from keepwarm.ledger.faults import WarnOnce
from keepwarm.ledger.location import Database, Location, is_database, locate, lock_for
from keepwarm.ledger.rows import to_json, to_row
from keepwarm.ledger.writer import writer_for
from keepwarm.runtime.folders import data_dir
from keepwarm.settings import Settings

if TYPE_CHECKING:
    from keepwarm.ledger.totals import Totals

_PATIENCE = 1.0  # seconds that a caller may wait for the ledger, once for each background call
_warn = WarnOnce()


class Recorder:
    """With `capture`, it also keeps each call's request."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.ledger = locate(settings.ledger, folder)
        self.writer = writer_for(self.ledger, folder) if is_database(self.ledger) else None
        self._outputs: list[Callable[[Record], None]] = []
        self._closed = False
        if self.writer is not None:
            self._outputs.append(self.writer.put)
        if self.ledger == "stdout":
            self._outputs.append(print_row)
        if settings.capture:
            from keepwarm.ledger.captures import CaptureWriter, capture_folder

            self._outputs.append(CaptureWriter(capture_folder(folder)).put)

    def put(self, record: Record) -> None:
        """Once this returns, the call's row outlives the process."""
        for put in () if Flag.RECORDED_BY_PROXY in record.flags else self._outputs:
            put(record)
        if self._closed:
            self.close()

    def hold_place(self, record: Record) -> None:
        """Only in a database can a later row complete this one."""
        if self.writer is not None and Flag.RECORDED_BY_PROXY not in record.flags:
            self.writer.put(record)

    def find_pending(self, row_id: str) -> Record | None:
        """What another process, or an earlier one, knew of a background call as it began."""
        if self.writer is None or not is_database(self.ledger):
            return None
        self.writer.flush(_PATIENCE)
        with LEDGER_WORK:
            from keepwarm.ledger.database import Ledger

            ledger = Ledger(self.ledger, _PATIENCE)
        with lock_for(self.ledger):
            return ledger.beginning_of(row_id)

    def close(self) -> None:
        self._closed = True
        if self.writer is not None:
            self.writer.close()


def print_row(record: Record) -> None:
    """As JSON, in one write, so that lines from several processes do not interleave."""
    try:
        with LEDGER_WORK, localcontext(Context(prec=40)):
            sys.stdout.write(to_json({"keepwarm": 1, **to_row(record)}) + "\n")
            sys.stdout.flush()
    except Exception as error:
        _warn.skipped(error)


def ledger_to_read(settings: Settings, otherwise: str) -> Database:
    """With the rows that were waiting on this machine. `otherwise` ends the error for none."""
    if not is_database(ledger := locate(settings.ledger, data_dir())):
        raise KeepwarmError(f'With ledger = "{ledger}", {otherwise}')
    writer = writer_for(ledger, data_dir())
    writer.flush()  # it warns if it fails, and a role that may only read still has its report
    writer.resume()  # for a command that goes on reading, as the dashboard does
    return ledger


def totals_of(session: str, ledgers: Iterable[Location], folder: Path) -> "Totals":
    kept = [each.resolve() if isinstance(each, Path) else each for each in ledgers]
    databases = {str(each): each for each in kept if is_database(each)}
    if not databases:
        raise KeepwarmError(
            'Session totals are read from the ledger, and with ledger = "stdout" or "off" there '
            "is none to read. Add up the events from keepwarm.subscribe instead."
        )
    for database in databases.values():
        writer_for(database, folder).flush()  # this process may have recorded nothing itself
    with LEDGER_WORK:
        from keepwarm.ledger.database import Ledger
        from keepwarm.ledger.totals import Selection, summarize

        for database in databases.values():
            Ledger.at(database)  # loads its driver
    with lock_for(*databases.values()):
        return summarize(databases.values(), Selection(session=session), by="session").totals
