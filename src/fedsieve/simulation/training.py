"""The one training loop. Honest clients, attackers and the warm-up all use it."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from fedsieve.core import pace, seeds
from fedsieve.core.replica import logits_of
from fedsieve.simulation import graphs
from fedsieve.simulation.config import Training
from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.models import tuning
from fedsieve.simulation.models.memo import Memo
from fedsieve.simulation.stepper import Loss, Stepper

Weights = Mapping[str, Tensor]
Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Job:
    """A piece of training.

    Attributes:
        images: The examples, of whatever kind.
        seed: Fixes the batches, so that every defence's run sees the same ones.
        decay: The factor on the learning rate, given the share of the training that is done.
    """

    images: Examples
    settings: Training
    seed: int
    decay: Callable[[float], float] = lambda _: 1.0

    def but(self, **settings: float | str) -> "Job":
        """The same job with some settings changed."""
        return Job(self.images, self.settings.model_copy(update=settings), self.seed, self.decay)


def _twice(batch: Tensor) -> Tensor:
    return batch.repeat(2, *[1] * (batch.ndim - 1))


class Trainer:
    """Trains and runs one model on `Examples.inputs`. Its weights are the tensors that travel.

    Attributes:
        staying: The frozen tensors of a partly tuned model, which its twins share.
        random: Whether the model draws from the global generator, as dropout does.
        graphs: Records plain training steps and replays them. Only on a GPU.
    """

    def __init__(self, model: nn.Module, data: Dataset, augment: str, precision: str) -> None:
        self.model = model
        self.data = data
        self.device = data.device
        self._augment = augment
        self._bfloat16 = precision == "bfloat16" or (precision == "auto" and pace.has_bfloat16(self.device))
        pair = _twice(data.train[:1].inputs())
        frozen = isinstance(model, tuning.Tuned) and model.tune == "head"
        self._memo = Memo() if frozen and self.device.type == "cpu" else None
        self._channels_last = pace.prefer_channels_last(model.eval(), torch.no_grad()(lambda: model(pair)))
        self._attach()
        try:
            with torch.no_grad():
                shape = tuple(self.logits(pair).shape[1:])
        except (RuntimeError, AttributeError, IndexError) as error:
            raise ValueError(f"The model gives no logits for {data.noun} of shape {data.shape}: {error}") from error
        wanted = (*data.train.labels.shape[1:], len(data.classes))
        if len(shape) != len(wanted) or shape[:-1] != wanted[:-1] or shape[-1] < wanted[-1]:
            raise ValueError(f"The model gives logits of shape {shape} for each of the {data.noun}, and not {wanted}.")
        # A token takes little memory, but much in a model, and next tokens' logits take more.
        self._values = max(math.prod(shape) // 16, pair[0].numel() * (1 if pair.is_floating_point() else 256))
        self.random = self._draws(pair)

    def _attach(self) -> None:
        self.staying = tuning.staying(self.model)
        self._tensors = {name: tensor for name, tensor in self.model.state_dict().items() if name not in self.staying}
        self.graphs = graphs.Graphs(self.model, self.cross_entropy) if self.device.type == "cuda" else None

    def _draws(self, images: Tensor) -> bool:
        weights, outputs = self.weights(), []
        for seed in range(2):
            with seeds.seeded_globals(self.device, seed), torch.no_grad():
                before = torch.get_rng_state()
                self.model.train()
                outputs.append(self.logits(images))
                drew = not torch.equal(before, torch.get_rng_state())
            self.load(weights)
        return drew or not torch.equal(*outputs)

    def twin(self) -> Self:
        """A trainer with its own copy of the model."""
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model, {id(tensor): tensor for tensor in self.staying.values()})
        twin._attach()
        return twin

    def load(self, weights: Weights) -> None:
        torch._foreach_copy_(list(self._tensors.values()), [weights[name] for name in self._tensors])

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in self._tensors.items()}

    def logits(self, inputs: Tensor) -> Tensor:
        inputs = self.data.normalise(inputs)
        inputs = inputs if self._channels_last else inputs.contiguous()
        with torch.autocast(self.device.type, torch.bfloat16, self._bfloat16, cache_enabled=self.device.type == "cpu"):
            if self._memo and isinstance(self.model, tuning.Tuned):
                return self.model.head(self._memo(self.model.features, inputs)).float()
            return logits_of(self.model(inputs)).float()

    @property
    def head(self) -> nn.Linear:
        """The model's last linear layer."""
        if not (layers := [module for module in self.model.modules() if isinstance(module, nn.Linear)]):
            raise ValueError("This attack or study needs a model that ends in a linear layer.")
        return layers[-1]

    def features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What the head is given, and the logits."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.logits(images)
        return seen[-1].float(), logits

    def cross_entropy(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The task's loss: the mean over examples or, for next tokens, over positions."""
        return functional.cross_entropy(self.logits(inputs).flatten(0, -2), labels.flatten())

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> Tensor:
        self.model.eval()
        size = max(1, (1 << (19 if self.device.type == "cpu" else 23)) // self._values)
        return torch.cat([self.logits(batch).argmax(dim=-1) for batch in inputs.split(size)])

    def batches(self, job: Job) -> Iterator[Batch]:
        """Every epoch's shuffled, augmented batches."""
        generator = seeds.generator(job.seed, "batches")
        size = job.settings.batch_size
        for _ in range(job.settings.epochs):
            order = torch.randperm(len(job.images), generator=generator)
            # Augmenting many batches at once is faster; a bounded number keeps memory small.
            for chunk in order.split(16 * size):
                part = job.images[chunk].augmented(self._augment, generator)
                for images, labels in zip(part.inputs().split(size), part.labels.split(size), strict=True):
                    # BatchNorm cannot train on one value; twins give the same gradient.
                    yield (images, labels) if len(images) > 1 else (_twice(images), _twice(labels))

    def fit(
        self,
        weights: Weights,
        job: Job,
        loss: Loss | None = None,
        step: Callable[[Optimizer], object] | None = None,
        edit: Callable[[Tensor, Tensor], Batch] | None = None,
    ) -> dict[str, Tensor]:
        """Train from `weights` with a fresh optimiser, and return the result.

        Args:
            loss: In place of the cross-entropy.
            step: In place of the optimiser's step, once the gradients are there.
            edit: Changes each batch first.
        """
        settings = job.settings
        steps = settings.epochs * math.ceil(len(job.images) / settings.batch_size)
        batches = self.batches(job) if edit is None else itertools.starmap(edit, self.batches(job))
        self.model.train()
        self.load(weights)
        advance: Callable[[Tensor, Tensor, float], None]
        if self.graphs and self.graphs.usable and not (loss or step or self.random):
            advance = self.graphs.fresh(settings)
            batches = graphs.read_ahead(batches)
        else:
            advance = Stepper(self.model, settings, loss or self.cross_entropy, step)
        # Clients that train side by side must leave the global generator alone.
        with seeds.seeded_globals(self.device, job.seed) if self.random or loss or edit else contextlib.nullcontext():
            for done, (images, labels) in enumerate(batches):
                advance(images, labels, settings.lr * job.decay(done / steps))
        return self.weights()
