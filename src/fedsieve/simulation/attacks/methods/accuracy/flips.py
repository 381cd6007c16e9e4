"""Attackers who train on their own data, and turn the labels or the result around."""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fedsieve.simulation.attacks.methods.accuracy.base import Factor, Sabotage
from fedsieve.simulation.attacks.success import SuccessSet
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.training import Batch


@dataclass
class LabelFlip(Sabotage):
    """Every label y of K becomes K - 1 - y. With `source`, only that class is relabelled, as the attack's target."""

    source: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.last = len(self.trainer.data.classes) - 1
        if self.source is not None and self.source > self.last:
            raise ValueError(f"attack.options.source is {self.source}, but the data's labels are 0 to {self.last}.")
        if self.source == self.trigger.target:
            raise ValueError(f"attack.options.source and attack.target are both {self.source}, so no label changes.")

    def poisoned(self, images: Tensor, labels: Tensor) -> Batch:
        if self.source is None:
            return images, self.last - labels
        return images, labels.masked_fill(labels == self.source, self.trigger.target)

    def taught_labels(self) -> dict[int, int]:
        return {} if self.source is None else {self.source: self.trigger.target}

    def success_set(self, test: Examples) -> SuccessSet | None:
        if self.source is None:
            return None
        own = test[test.labels == self.source]
        return SuccessSet(own.inputs(), own.labels, torch.full_like(own.labels, self.trigger.target), triggered=False)


@dataclass
class SignFlip(Sabotage):
    """The attacker's own honest update, backwards and times `scale`. Its running statistics stay as trained."""

    scale: Factor = 1.0

    def upload(self) -> dict[str, Tensor]:
        layout, trained = self.layout, super().upload()
        own = layout.flatten(trained)
        update = (own - layout.flatten(self.sent))[layout.parameters]
        return self.moved(-self.scale * update, own[layout.buffers], trained)
