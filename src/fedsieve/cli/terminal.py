"""What the commands share: tables, progress and errors."""

import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Table

# Markup is off, so that names from users' files stay text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def _plain(text: str) -> str:
    """With control characters spelt out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def command_line() -> str:
    return shlex.join(["fedsieve", *sys.argv[1:]])


def say(text: str) -> None:
    out.print(_plain(text), soft_wrap=True)


def complain(text: str) -> None:
    err.print(_plain(text), soft_wrap=True)


def show(rows: Sequence[Sequence[str]], names: int = 1) -> None:
    """Print a table whose first row is its heading, and whose first `names` columns are not numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for position, title in enumerate(rows[0]):
        table.add_column(title, justify="left" if position < names else "right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(_plain, row))
    out.print(table)


def progress_bar() -> progress.Progress:
    name = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    return progress.Progress(name, *columns, console=err)


@contextmanager
def as_command(file: Path | None = None) -> Iterator[None]:
    """Let import paths find the user's modules here or beside `file`, and turn bad input into exit code 2."""
    sys.path += [".", str(file.parent)] if file else ["."]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
            yield
    except (ValueError, OSError) as error:
        complain(f"Error: {error}")
        raise typer.Exit(2) from None
    except Exception:  # Python's own exit code, 1, would read as a finding
        traceback.print_exc()
        raise typer.Exit(2) from None


@contextmanager
def interruptible(advice: str) -> Iterator[None]:
    """End on Ctrl-C with advice, not a traceback."""
    try:
        yield
    except KeyboardInterrupt:
        complain(f"Stopped. {advice}")
        sys.exit(130)


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(f"This needs {error.name}: pip install 'fedsieve[{name}]'.") from error
