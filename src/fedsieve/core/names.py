"""Choosing by name."""

import difflib
from collections.abc import Iterable


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is not among the choices, with the nearest one.

    >>> unknown("trigger", "pach", ["pixel", "patch"])
    "unknown trigger 'pach'; did you mean 'patch'? The choices are: pixel, patch."
    """
    options = list(choices)
    nearest = difflib.get_close_matches(str(name).lower(), options, n=1, cutoff=0)[0]
    return f"unknown {kind} {name!r}; did you mean {nearest!r}? The choices are: {', '.join(options)}."
