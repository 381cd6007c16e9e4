"""The one training loop. Honest clients, attackers and the warm-up all use it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsieve.core import seeds
from fedsieve.core.replica import logits_of
from fedsieve.simulation.config import Training
from fedsieve.simulation.data.dataset import Dataset, Images

Weights = Mapping[str, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Job:
    """A piece of training.

    Attributes:
        seed: Fixes the batches, so that every defence's run sees the same ones.
        decay: The factor on the learning rate, given the share of the training that is done.
    """

    images: Images
    settings: Training
    seed: int
    decay: Callable[[float], float] = lambda _: 1.0


class Trainer:
    """Trains and runs one model on images in [0, 1]."""

    def __init__(self, model: nn.Module, data: Dataset, augment: str, precision: str) -> None:
        self.model = model
        self.data = data
        self.device = data.train.pixels.device
        self._augment = augment
        self._bfloat16 = precision == "bfloat16" or (precision == "auto" and _has_bfloat16(self.device))
        self._tensors = model.state_dict()

    def load(self, weights: Weights) -> None:
        torch._foreach_copy_(list(self._tensors.values()), [weights[name] for name in self._tensors])

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in self._tensors.items()}

    def logits(self, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bfloat16):
            return logits_of(self.model(self.data.normalise(images))).float()

    def cross_entropy(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(images), labels)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        self.model.eval()
        size = max(1, (1 << 19) // images[0].numel())
        return torch.cat([self.logits(batch).argmax(dim=1) for batch in images.split(size)])

    def batches(self, job: Job) -> Iterator[tuple[Tensor, Tensor]]:
        """Every epoch's shuffled, augmented batches."""
        generator = seeds.generator(job.seed, "batches")
        size = job.settings.batch_size
        for _ in range(job.settings.epochs):
            order = torch.randperm(len(job.images), generator=generator)
            # Augmenting many batches at once is faster; a bounded number keeps memory small.
            for chunk in order.split(16 * size):
                images = job.images[chunk].augmented(self._augment, generator)
                yield from zip(images.floats().split(size), images.labels.split(size), strict=True)

    def fit(self, weights: Weights, job: Job, loss: Loss | None = None) -> dict[str, Tensor]:
        """Train from `weights` with a fresh optimiser, and return the result."""
        self.load(weights)
        self.model.train()
        settings, loss = job.settings, loss or self.cross_entropy
        optimizer = _optimizer(self.model, settings)
        steps = settings.epochs * math.ceil(len(job.images) / settings.batch_size)
        with seeds.seeded_globals(self.device, job.seed):
            for step, (images, labels) in enumerate(self.batches(job)):
                if len(images) == 1:  # BatchNorm cannot train on one value; twins give the same gradient
                    images, labels = images.repeat(2, 1, 1, 1), labels.repeat(2)
                optimizer.param_groups[0]["lr"] = settings.lr * job.decay(step / steps)
                optimizer.zero_grad()
                loss(images, labels).backward()
                optimizer.step()
        return self.weights()


def _optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    parameters, decay = model.parameters(), settings.weight_decay
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, settings.lr, weight_decay=decay, fused=True)
    return torch.optim.SGD(parameters, settings.lr, settings.momentum, weight_decay=decay, fused=True)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
