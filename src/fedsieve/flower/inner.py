"""What we rely on in the wrapped strategy: which ones can be wrapped, and where their optimisers keep state."""

from typing import Any

import numpy as np
import torch
from flwr.serverapp import strategy as flower

from fedsieve.core.stage import Stage
from fedsieve.defense import Defense

_OPTIMISERS = (flower.FedAvgM, flower.FedAdam, flower.FedYogi, flower.FedAdagrad)
_OWN_RULES = (
    *(flower.FedMedian, flower.FedTrimmedAvg, flower.MultiKrum, flower.Bulyan),
    *(flower.QFedAvg, flower.FedXgbBagging, flower.FedXgbCyclic),
)
_MOMENTS = ("m_t", "v_t", "momentum_vector")


def checked(strategy: object, defense: Defense) -> flower.FedAvg:
    """The strategy, unless it cannot be right together with this defence."""
    name = type(strategy).__name__
    if not isinstance(defense, Defense):
        raise TypeError(f"defense must be a fedsieve.Defense, not {type(defense).__name__}.")
    if "DifferentialPrivacy" in name:
        raise ValueError(f"{name} sets its noise by the number of updates, which a defence changes.")
    if not isinstance(strategy, flower.FedAvg):
        raise TypeError(
            f"strategy must be FedAvg, FedProx or a server optimiser of flwr.serverapp.strategy, not this {name}. "
            "Flower's legacy API is not supported, nor its secure aggregation, which hides single updates."
        )
    if isinstance(strategy, _OWN_RULES):
        raise ValueError(
            f"{name} has its own rule for combining updates, and would see only the defence's aggregate. "
            "Wrap FedAvg, and choose the rule as the recipe: Defense(model, 'median'), for example."
        )
    if isinstance(strategy, _OPTIMISERS) and getattr(strategy, "server_opt", True):
        if defense.server_lr != 1:
            raise ValueError(f"{name} sets the server's step itself, so server_lr must be 1, not {defense.server_lr}.")
        if planting := [type(stage).__name__ for stage in defense.stages if type(stage).prepare is not Stage.prepare]:
            raise ValueError(f"{planting[0]} alters the broadcast, which {name} would take for part of its step.")
    if any(slot.dtype == torch.bfloat16 for slot in defense.layout.moving):
        raise ValueError("Flower cannot carry bfloat16: give the defence a float32 or float16 model.")
    return strategy


def moments(strategy: flower.FedAvg) -> dict[str, Any]:
    """A server optimiser's state, as tensors."""
    found = {name: value for name in _MOMENTS if (value := getattr(strategy, name, None))}
    return _converted(found, lambda array: torch.from_numpy(np.array(array)))


def restore_moments(strategy: flower.FedAvg, stored: dict[str, Any]) -> None:
    for name, value in _converted(stored, lambda tensor: tensor.cpu().numpy()).items():
        setattr(strategy, name, value)


def _converted(tree: Any, convert: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _converted(value, convert) for key, value in tree.items()}
    return [convert(value) for value in tree] if isinstance(tree, list) else convert(tree)
