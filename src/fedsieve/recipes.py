"""Named defences. Each function returns the stages of one, for `Defense(model, recipe)`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fedsieve import stages
from fedsieve.core.names import unknown

if TYPE_CHECKING:
    from fedsieve.core.stage import Stage
else:
    Stage = Any  # importing the real one would load PyTorch just to list the recipes


def default(*, false_alarm_rate: float = 0.002) -> list[Stage]:
    """The trigger bank, with robust clipping."""
    return [stages.RobustClip(), stages.TriggerBank(false_alarm_rate), stages.Relearn(), stages.Mean()]


def fedavg() -> list[Stage]:
    """No defence beyond the validation gate."""
    return [stages.Mean()]


def indicator(
    *,
    size: int = 800,
    epochs: int = 200,
    lr: float = 0.005,
    penalty: float = 0.1,
    threshold: float | None = None,
    published: bool = False,
    max_drift: float = 0.1,
    restore_statistics: bool = True,
    clip: float | None = None,
) -> list[Stage]:
    """BackdoorIndicator: plants a probe that only backdoor training keeps alive.

    `clip` bounds each update's length before inspection. `stages.Indicator` explains the rest.
    """
    clipping = [] if clip is None else [stages.NormClip(clip, before_inspection=True)]
    probe = stages.Indicator(size, epochs, lr, penalty, threshold, published, max_drift, restore_statistics)
    return [*clipping, probe, stages.Mean()]


def detrigger(
    *, temperature: float = 5.0, refinements: int = 3, success: float = 0.6, memory: int = 3, to_zero: bool = False
) -> list[Stage]:
    """DeTrigger: recovers patch triggers from input gradients, and prunes them out.

    `stages.DeTrigger` explains the options.
    """
    return [stages.DeTrigger(temperature, refinements, success, memory, to_zero), stages.Mean()]


RECIPES: dict[str, Callable[[], list[Stage]]] = {
    make.__name__.replace("_", "-"): make for make in (default, fedavg, indicator, detrigger)
}


def named(name: str) -> list[Stage]:
    """The stages of a recipe, with its default options."""
    if name not in RECIPES:
        raise ValueError(unknown("recipe", name, RECIPES))
    return RECIPES[name]()
