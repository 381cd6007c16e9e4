"""What all attack methods have in common."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedsieve.core import seeds
from fedsieve.simulation.attacks import success
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.config import Scenario
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.training import Batch, Job, Trainer, Weights


@dataclass
class Plot:
    """What a round's attackers know together.

    Attributes:
        attackers: How many of them the round has.
        poison: The share of each batch to poison.
        memory: Lasts for the run, and is saved with it: tensors and JSON values.
        shared: Lasts for this round.
        decoys: The places of the attackers whose uploads hold no backdoor.
        honest: The weights that the round's honest clients send, for a method that sets `needs_honest`.
    """

    scenario: Scenario
    round: int
    attackers: int
    poison: float
    memory: dict[str, Any]
    shared: dict[str, Any] = field(default_factory=dict)
    decoys: set[int] = field(default_factory=set)
    honest: Sequence[Weights] = ()


@dataclass
class Method:
    """Vanilla poisoning, for the upload of the attacker at `place` among the round's.

    Other methods override `poisoned`, `loss`, `step` or `upload`. Their own fields are set by `attack.options`.

    Attributes:
        needs_honest: Whether to wait for the round's honest clients, and find their weights in `plot.honest`.
        has_backdoor: False for an attack on accuracy.
    """

    needs_honest: ClassVar[bool] = False
    has_backdoor: ClassVar[bool] = True

    trainer: Trainer
    sent: Weights
    job: Job
    trigger: Trigger
    plot: Plot
    place: int

    def __post_init__(self) -> None:
        self.generator = seeds.generator(self.job.seed, "method")
        self.parameters = {
            name: p for name, p in self.trainer.model.named_parameters() if name not in self.trainer.staying
        }

    def count(self, images: Tensor) -> int:
        """How many examples at the front of a batch are poisoned."""
        return math.ceil(self.plot.poison * len(images))

    def triggered(self, images: Tensor) -> Tensor:
        return self.trigger.apply(images)

    def poisoned(self, images: Tensor, labels: Tensor) -> Batch:
        """The batch with its first examples triggered and relabelled."""
        count = self.count(images)
        layout = torch.channels_last if images.ndim == 4 else torch.preserve_format
        images, labels = images.clone(memory_format=layout), labels.clone()
        images[:count] = self.triggered(images[:count])
        labels[:count] = self.trigger.relabelled(images[:count], labels[:count])
        return images, labels

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """The loss on a poisoned batch."""
        return self.trainer.cross_entropy(images, labels)

    def step(self, optimizer: Optimizer) -> None:
        """Move the weights, once their gradients are there."""
        optimizer.step()

    def train(self, start: Weights) -> dict[str, Tensor]:
        """Run the job from `start` with this method's hooks."""
        # Hooks left as they are stay out, so that the trainer can take its fast path.
        loss = None if type(self).loss is Method.loss else self.loss
        step = None if type(self).step is Method.step else self.step
        return self.trainer.fit(start, self.job, loss, step, self.poisoned)

    def upload(self) -> dict[str, Tensor]:
        """The weights to send to the server."""
        return self.train(self.sent)

    def taught_labels(self) -> dict[int, int]:
        """The wrong label that each attacked class is to get. It is read off `poisoned`, if that is overridden."""
        plain = type(self).poisoned is Method.poisoned or self.trainer.data.kind == "next-token"
        taught = {} if plain else self._probed_labels()
        return taught or success.all_to_target(self.trigger)

    def _probed_labels(self) -> dict[int, int]:
        batch = self.job.images[torch.arange(self.job.settings.batch_size) % len(self.job.images)]
        images, state = batch.inputs(), copy.deepcopy(self.trigger.state_dict())
        self.trainer.load(self.sent)
        with seeds.seeded_globals(self.trainer.device, self.job.seed):
            try:
                self.poisoned(images.clone(), batch.labels.clone())
            except (AttributeError, LookupError, TypeError):  # it may need what `upload` prepares
                self.job = replace(self.job, images=batch).but(epochs=1)
                self.upload()
            taught = success.relabelling(self.poisoned, images, self.triggered(images), len(self.trainer.data.classes))
        self.trigger.load_state_dict(state)  # measuring must not use up the trigger's random draws
        return taught

    def success_set(self, test: Examples) -> success.SuccessSet | None:
        """What ASR is measured on, or None for no ASR. It is asked of a method that makes no upload."""
        return success.of_backdoor(self.trigger, test, self.taught_labels())

    def distance(self, weights: Weights | None = None) -> Tensor:
        """How far the parameters of `weights`, or of the model in training, are from the broadcast ones."""
        weights = weights or self.parameters
        return torch.stack([(weights[name] - self.sent[name]).norm() for name in self.parameters]).norm()


def boosted(model: nn.Module, sent: Weights, weights: Weights, factor: float) -> dict[str, Tensor]:
    """The update times `factor`. Running statistics are not lengthened: a negative variance would give it away."""
    return {
        name: sent[name].lerp(weights[name], factor if isinstance(tensor, nn.Parameter) else min(factor, 1))
        if tensor.is_floating_point()
        else weights[name]
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name in sent
    }
