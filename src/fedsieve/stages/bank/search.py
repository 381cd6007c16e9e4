"""Fitting a trigger to an update."""

import torch
from torch import Tensor

from fedsieve.spaces.base import Trigger
from fedsieve.stages.bank.lens import Lens

DISCOUNT = 1.5  # 1 would be the exact gradient of the cosine; more keeps the search from stalling


def search(lens: Lens, label: int, trigger: Trigger, target: Tensor | None, resumed: bool = False) -> Trigger:
    """Raise the cosine between a whitened target and the trigger's signature.

    With no target, raise the trigger's gain in the model that the lens is aimed at.
    A `resumed` search takes only the later half of the steps.
    """
    space = lens.space
    if target is not None:
        beyond = lens.beyond_clean(label, trigger.wide)
        target = beyond(target)
    for count, step in enumerate(range(space.steps // 2 * resumed, space.steps)):
        rows = lens.draw()
        if target is not None and not step:
            lens.aim(target)
        elif target is not None and count % 2 == 0:
            # What the trigger explains already is discounted, or the search would only lengthen its signature.
            signature, factors = lens.signature(trigger, label, rows)
            signature = beyond(signature)
            lens.aim(target - DISCOUNT * (target @ signature) * signature, factors)
        with torch.enable_grad():
            trigger = space.improved(trigger, rows, lambda some: lens.response(some)[:, label], step / space.steps)
    return trigger
