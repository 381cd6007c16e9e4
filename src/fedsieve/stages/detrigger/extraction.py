"""Recovering a patch for every label from a model's input gradients (the paper's section 5.2)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core.replica import Replica
from fedsieve.core.server import Server

_VALUES_PER_BATCH = 1 << 19
_IMAGES_PER_STEP = 8
_LARGEST_MASK = 0.03  # of the image; a larger patch turns any model
_TINY = 1e-30


@dataclass(frozen=True)
class Stamp:
    """Pixels to replace, and the label that this should bring. `mask` is 1 x H x W, `pattern` C x H x W."""

    label: int
    mask: Tensor
    pattern: Tensor
    variation: float

    def apply(self, images: Tensor) -> Tensor:
        return images.where(~self.mask, self.pattern)


def total_variation(maps: Tensor) -> Tensor:
    """The sum of absolute differences between vertical and horizontal neighbours, for each map.

    >>> block = torch.zeros(8, 8)
    >>> block[2:6, 2:6] = 1
    >>> total_variation(block)
    tensor(16.)
    """
    return maps.diff(dim=-1).abs().sum(dim=(-2, -1)) + maps.diff(dim=-2).abs().sum(dim=(-2, -1))


def min_max(maps: Tensor) -> Tensor:
    """Each map scaled to [0, 1]. A constant map becomes 0."""
    low, high = maps.amin(dim=(-2, -1), keepdim=True), maps.amax(dim=(-2, -1), keepdim=True)
    return (maps - low) / (high - low).clamp(min=_TINY)


def _smoothed(maps: Tensor) -> Tensor:
    return functional.avg_pool2d(maps, 3, 1, 1, count_include_pad=False)


class Extractor:
    """Finds, in any model of one round, the patch that it has learnt beyond the broadcast model."""

    def __init__(self, server: Server, broadcast: Replica, temperature: float, refinements: int) -> None:
        self._broadcast = broadcast
        self._images = images = server.images("detrigger")
        self._labels = torch.arange(server.classes, device=images.device)
        self._temperature = temperature
        self._refinements = refinements
        self._low, self._high = server.bounds()
        # Gradients are faint at the borders, where patches usually sit, so each pixel gets its own scale.
        some = images[:32].clone().requires_grad_()
        slopes = torch.autograd.grad(self._pull(broadcast, some, self._labels.repeat(16)[: len(some)]), some)[0]
        scale = _smoothed(slopes.square().mean(dim=(0, 1), keepdim=True)).sqrt()
        self._scale = scale.clamp(min=0.1 * float(scale.mean()) + _TINY) / (scale.mean() + _TINY)

    def _pull(self, model: Replica, images: Tensor, labels: Tensor) -> Tensor:
        return -functional.cross_entropy(model(images) / self._temperature, labels, reduction="sum")

    def stamps(self, model: Replica, generator: torch.Generator) -> list[Stamp]:
        """One stamp for each label, with the total variation of the gradient map that gave it."""
        at_once = max(1, _VALUES_PER_BATCH // self._images[:_IMAGES_PER_STEP].numel())
        return [stamp for labels in self._labels.split(at_once) for stamp in self._refine(model, labels, generator)]

    def _refine(self, model: Replica, labels: Tensor, generator: torch.Generator) -> list[Stamp]:
        pushes = self._images.new_zeros(len(labels), *self._images.shape[1:])
        masks, patterns = torch.zeros_like(pushes[:, :1], dtype=torch.bool), pushes
        most = max(4, round(_LARGEST_MASK * masks[0].numel()))
        for _ in range(self._refinements + 1):
            stamped = self._blotched(generator).where(~masks[:, None], patterns[:, None]).requires_grad_()
            batch, wanted = stamped.flatten(0, 1), labels.repeat_interleave(stamped.shape[1])
            # The filter: only what the client added to the broadcast model's pull towards the label.
            added = self._pull(model, batch, wanted) - self._pull(self._broadcast, batch, wanted)
            push = _smoothed(torch.autograd.grad(added, stamped)[0].nan_to_num(0, 0, 0).mean(dim=1) / self._scale**1.5)
            pushes = pushes + push / push.flatten(1).norm(dim=1).clamp(min=_TINY).view(-1, 1, 1, 1)
            strength = min_max(_smoothed(pushes.square().sum(dim=1, keepdim=True)))
            weakest = strength.flatten(1).topk(min(most, masks[0].numel())).values[:, -1].view(-1, 1, 1, 1)
            masks, patterns = (strength > 0.5) & (strength >= weakest), torch.where(pushes > 0, self._high, self._low)
        variations = total_variation(strength[:, 0]).tolist()
        return [Stamp(*parts) for parts in zip(labels.tolist(), masks, patterns, variations, strict=True)]

    def _blotched(self, generator: torch.Generator) -> Tensor:
        """Some images under random blotches, which wake the units that only a patch excites."""
        images = self._images[torch.randperm(len(self._images), generator=generator)[:_IMAGES_PER_STEP]]
        blotches = torch.randn(*images.shape[:2], 8, 8, generator=generator).to(images)
        noise = functional.interpolate(blotches, images.shape[2:]) * (self._high - self._low) / 4
        return (images + noise).clamp(self._low, self._high)

    def picture(self, stamp: Stamp) -> Tensor:
        """The stamp's change to a plain mid-range image."""
        return (stamp.pattern - (self._low + self._high) / 2) * stamp.mask
