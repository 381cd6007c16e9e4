"""How an attacker trains."""

import math

import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.simulation.attacks.trigger import Trigger
from fedsieve.simulation.training import Job, Trainer, Weights


class Method:
    """Vanilla poisoning, for one upload. Other methods override `loss`, or `upload` as a whole."""

    def __init__(self, trainer: Trainer, sent: Weights, job: Job, trigger: Trigger, poison: float) -> None:
        self.trainer = trainer
        self.sent = sent
        self.job = job
        self.trigger = trigger
        self.poison = poison
        self.generator = seeds.generator(job.seed, "method")

    def count(self, images: Tensor) -> int:
        """How many images at the front of a batch are poisoned."""
        return math.ceil(self.poison * len(images))

    def poisoned(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The batch with its first images triggered and relabelled."""
        count = self.count(images)
        images, labels = images.clone(memory_format=torch.channels_last), labels.clone()
        images[:count], labels[:count] = self.trigger.apply(images[:count]), self.trigger.target
        return images, labels

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """The loss on a clean batch of the attacker's."""
        return self.trainer.cross_entropy(*self.poisoned(images, labels))

    def upload(self) -> dict[str, Tensor]:
        """The weights to send to the server."""
        return self.trainer.fit(self.sent, self.job, self.loss)
