"""Figures and tables for a terminal."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table


def progress_bars() -> Progress:
    """On standard error, if that is a terminal, and gone when the work is done."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def plain_console() -> Console:
    """One that reads no markup or emoji codes in the text that it is given."""
    return Console(markup=False, emoji=False, highlight=False)


def dollars(amount: Decimal | None) -> str:
    """Cents from a dollar up. Below that, enough places that a small amount is not shown as 0."""
    if amount is None:
        return "n/a"
    size = abs(amount)
    places = 2 if size >= 1 or not size else max(4, 1 - size.adjusted())
    return f"{'-' if amount < 0 else ''}${size:,.{places}f}"


def percent(share: float | Decimal | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def figures(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Names in the first column, which folds when space is short, and figures in the rest."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    return table
