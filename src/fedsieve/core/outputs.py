"""The model's output, whatever its form, as a row of logits for each sample."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_PROBABILITY = 1e-30

Squash = Literal["softmax", "sigmoid"]


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output, which is a tensor, has `.logits`, or is a dict with "logits"."""
    return output if isinstance(output, Tensor) else output["logits"] if isinstance(output, Mapping) else output.logits


@dataclass(frozen=True)
class Outputs:
    """How to read what a model gives.

    Attributes:
        shape: That of one sample's output: (), (K,) or (T, V).
        squash: What the model ends in, if it gives probabilities. It is taken back.
        head: The layer that turns each position into its V values. It need only be given the last.
    """

    shape: tuple[int, ...] = ()
    squash: Squash | None = None
    head: str | None = None

    @property
    def width(self) -> int:
        """How many values the model gives for one prediction."""
        return self.shape[-1] if self.shape else 1

    @property
    def values(self) -> int:
        """How many are computed for one sample."""
        return self.width if self.head else math.prod(self.shape)

    def logits(self, output: Tensor, mask: Tensor | None) -> Tensor:
        """Logits, N x K. `mask` marks the positions of the input that are not padding."""
        if output.ndim == 3:
            output = at_last_position(output, mask)
        if self.squash:
            rest = (1 - output).clamp(min=torch.finfo(output.dtype).eps / 2).log() if self.squash == "sigmoid" else 0
            output = output.clamp(min=_LEAST_PROBABILITY).log() - rest
        output = output[:, None] if output.ndim == 1 else output
        return torch.cat([-output, output], dim=1) / 2 if output.shape[1] == 1 else output


def at_last_position(sequences: Tensor, mask: Tensor | None) -> Tensor:
    """Each sequence's entry before the padding. Counted from the end, as a learnt prompt adds positions in front."""
    padding = 0 if mask is None else (mask.flip(1) != 0).int().argmax(dim=1).clamp(max=sequences.shape[1] - 1)
    return sequences[torch.arange(len(sequences), device=sequences.device), -1 - padding]


def squash_of(outputs: Iterable[Tensor]) -> Squash | None:
    """What a model ends in, from its outputs under very different weights. Logits soon leave the unit interval."""
    sum_to_one = True
    for output in outputs:
        if ((output < 0) | (output > 1)).any():
            return None
        sum_to_one &= output.ndim > 1 and output.shape[-1] > 1 and not ((output.sum(dim=-1) - 1).abs() > 1e-3).any()
    return "softmax" if sum_to_one else "sigmoid"


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The usual loss for the server's labels: a class for each sample, or a row of 0 and 1 if several can apply."""
    criterion = functional.cross_entropy if labels.ndim == 1 else functional.binary_cross_entropy_with_logits
    return criterion(logits, labels)


def checked_labels(given: Any, samples: int, classes: int) -> Tensor:
    """A private copy of the caller's labels, as `loss` takes them."""
    labels = torch.as_tensor(given).detach()
    if labels.shape == (samples, classes) and ((labels == 0) | (labels == 1)).all():
        return labels.int().argmax(dim=1) if (labels.sum(dim=1) == 1).all() else labels.to(torch.float32, copy=True)
    if labels.shape not in ((samples,), (samples, 1)) or (labels != labels.long()).any():
        raise ValueError(
            f"labels must be one integer for each of the {samples} samples, or for each a row of {classes} zeros "
            f"and ones, but is {labels.dtype} of shape {tuple(labels.shape)}."
        )
    labels = labels.flatten().to(torch.int64, copy=True)
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(f"labels must lie in 0 to {classes - 1}, as the model has {classes} classes.")
    return labels
