"""Writes the ledger's rows as CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import re
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from msgspec.structs import astuple

from keepwarm.cli.common import printable
from keepwarm.cli.display import stages
from keepwarm.ledger.location import Database
from keepwarm.ledger.selection import Selection
from keepwarm.ledger.views import Call, count_rows, each_call

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"
# In many countries a spreadsheet splits a line at semicolons, so a cell can also start after one.
_FORMULA = re.compile(rf'^(?=[\t\r\n]|\s*{_SIGN})|(?<=;)(?=[\s"]*{_SIGN})')


def export(ledger: Database, selection: Selection) -> None:
    """To standard output. Excel takes a file for UTF-8 only if it starts with a byte order mark."""
    total = count_rows(ledger, selection)  # first, so that a bad ledger prints nothing
    terminal = sys.stdout.isatty()
    writer = csv.writer(codecs.getwriter("utf-8" if terminal else "utf-8-sig")(sys.stdout.buffer))
    writer.writerow(Call.__struct_fields__)
    at = Call.__struct_fields__.index("at")
    with stages(hidden=terminal) as stage:
        advance = stage("Exporting", total)
        for call in each_call(ledger, selection):
            cells = [_cell(value) for value in astuple(call)]
            cells[at] = (_EPOCH + timedelta(seconds=call.at)).isoformat(timespec="microseconds")
            writer.writerow([printable(str(cell)) for cell in cells] if terminal else cells)
            advance()
    sys.stdout.buffer.flush()


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub("'", value)
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else value
