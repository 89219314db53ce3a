"""Figures and tables for a terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table


@contextmanager
def stages(*, hidden: bool = False) -> Iterator[Callable[[str, int | None], Callable[..., None]]]:
    """Start each stage with its name and size, and call the result after each step of it.

    The bar is on standard error, if that is a terminal, and is gone when the work is done.
    """
    console = Console(stderr=True)
    hidden = hidden or not console.is_terminal
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=hidden
    ) as progress:

        def stage(name: str, total: int | None) -> Callable[..., None]:
            for finished in progress.task_ids:
                progress.remove_task(finished)
            return partial(progress.advance, progress.add_task(name, total=total))

        yield stage


def plain_console(*, stderr: bool = False) -> Console:
    """One that reads no markup or emoji codes in the text that it is given."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def dollars(amount: Decimal | None) -> str:
    """Cents from a dollar up. Below that, enough places that a small amount is not shown as 0."""
    if amount is None:
        return "n/a"
    size = abs(amount)
    places = 2 if size >= 1 or not size else max(4, 1 - size.adjusted())
    return f"{'-' if amount < 0 else ''}${size:,.{places}f}"


def percent(share: float | Decimal | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def counted(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def moment(at: float, form: str = "%Y-%m-%d %H:%M") -> str:
    return format(datetime.fromtimestamp(at, UTC), form)


def figures(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Names in the first column, which folds when space is short, and figures in the rest."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    return table
