"""Named defences. Each function returns the stages of one, for `Defense(model, recipe)`."""

from collections.abc import Callable

from fedsieve.core.names import unknown
from fedsieve import stages, Stage


def default() -> list[Stage]:
    return [stages.RobustClip(), stages.Mean()]


def fedavg() -> list[Stage]:
    """No defence beyond the validation gate."""
    return [stages.Mean()]


RECIPES: dict[str, Callable[[], list[Stage]]] = {"default": default, "fedavg": fedavg}


def named(name: str) -> list[Stage]:
    """The stages of a recipe, with its default options."""
    if name not in RECIPES:
        raise ValueError(unknown("recipe", name, RECIPES))
    return RECIPES[name]()
