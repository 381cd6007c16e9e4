"""How readers say what they skipped or had to choose."""

import warnings
from collections.abc import Callable, Sequence

Tell = Callable[[str], None]
_MOST_NAMED = 10


class DataWarning(UserWarning):
    """A part of a data set was left out, or could be read in more than one way."""


def warn(note: str) -> None:
    warnings.warn(note, DataWarning, stacklevel=2)


def listed(names: Sequence[object]) -> str:
    """The first names in quotes, which keep control characters from the terminal, and how many others there are."""
    shown = ", ".join(repr(str(name)) for name in names[:_MOST_NAMED])
    return shown if len(names) <= _MOST_NAMED else f"{shown} and {len(names) - _MOST_NAMED:,} more"
