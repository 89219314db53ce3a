"""The ledger that a command reads."""

from keepwarm.errors import KeepwarmError
from keepwarm.runtime.config import data_dir
from keepwarm.settings import Settings
from keepwarm.storage.courier import deliver_waiting
from keepwarm.storage.location import Database, is_database, locate


def ledger_to_read(settings: Settings, otherwise: str) -> Database:
    """With the rows that were waiting on this machine. `otherwise` ends the error for none."""
    if not is_database(ledger := locate(settings.ledger, data_dir())):
        raise KeepwarmError(f'With ledger = "{ledger}", {otherwise}')
    deliver_waiting(ledger, data_dir())
    return ledger
