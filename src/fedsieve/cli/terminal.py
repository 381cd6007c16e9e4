"""What the commands share: tables, progress and errors."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Table

# Markup is off, so that names from users' files stay text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str) -> None:
    out.print(text, soft_wrap=True)


def complain(text: str) -> None:
    err.print(text, soft_wrap=True)


def show(rows: Sequence[Sequence[str]], names: int = 1) -> None:
    """Print a table whose first row is its heading, and whose first `names` columns are not numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for position, title in enumerate(rows[0]):
        table.add_column(title, justify="left" if position < names else "right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*row)
    out.print(table)


def progress_bar() -> progress.Progress:
    name = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    return progress.Progress(name, *columns, console=err)


@contextmanager
def as_command() -> Iterator[None]:
    """Let import paths find the user's modules here, and turn bad input into a message and exit code 2."""
    sys.path.append(".")
    try:
        yield
    except (ValueError, OSError) as error:
        complain(f"Error: {error}")
        raise typer.Exit(2) from None
