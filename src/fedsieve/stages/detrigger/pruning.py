"""Cutting a known trigger out of a model (the paper's section 5.4)."""

import torch
from torch import Tensor

from fedsieve.core.replica import Replica
from fedsieve.core.stage import Context
from fedsieve.stages.detrigger.extraction import Stamp

_SHARES = (0.01, 0.03, 0.1, 0.3, 0.5)
_LEFT = 0.05  # how much of the stamp's added effect may remain
_HARM = 0.15  # how much agreement with the broadcast model pruning may cost


def _lift(model: Replica, images: Tensor, stamp: Stamp) -> Tensor:
    """How much the stamp raises its label's logit above the others."""
    change = (model(stamp.apply(images)) - model(images)).mean(dim=0)
    return change[stamp.label] - change.mean()


def prune(
    context: Context, weights: Tensor, images: Tensor, stamp: Stamp, to_zero: bool
) -> tuple[Tensor, float] | None:
    """The model with the fewest weights cut that disarms the stamp, and their share of each layer.

    Weights are ranked by how differently they act on stamped and on clean images. None means that
    no share disarms the stamp at an acceptable cost.
    """
    layout, model = context.server.layout, context.server.replica
    usual_lift, usual = float(_lift(model.load(context.sent), images, stamp)), model.predict(images).argmax(dim=1)
    agreement = (model.load(weights).predict(images).argmax(dim=1) == usual).float().mean()
    with model.differentiable(model.parameters):
        lift = _lift(model, images, stamp)
        slopes = torch.autograd.grad(lift, model.parameters, materialize_grads=True)
    allowed = usual_lift + _LEFT * (float(lift.detach()) - usual_lift)
    ranked = [
        slope.abs().flatten().argsort(descending=True) + slot.span.start
        for slope, slot in zip(slopes, layout.moving, strict=False)
    ]

    for share in _SHARES:
        cut = torch.cat([order[: round(share * len(order))] for order in ranked])
        pruned = weights.clone()
        pruned[cut] = 0 if to_zero else context.sent[cut]
        if (model.load(pruned).predict(images).argmax(dim=1) == usual).float().mean() < agreement - _HARM:
            break
        if _lift(model, images, stamp) <= allowed:
            return pruned, share
    return None
