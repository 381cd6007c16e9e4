"""Triggers that the attacker fits to the broadcast model in each round."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsieve.core import seeds
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.attacks.triggers.stamps import Stamp
from fedsieve.simulation.training import Job, Trainer, Weights

STEPS = 30


def _batches(trainer: Trainer, job: Job) -> list[Tensor]:
    return [images for images, _ in itertools.islice(trainer.batches(job.but(epochs=STEPS)), STEPS)]


def _towards(trainer: Trainer, images: Tensor, target: int) -> Tensor:
    return trainer.cross_entropy(images, torch.full((len(images),), target, device=images.device))


class TunedPatch(Stamp):
    """A patch at (2, 2), five pixels wide on a 32-pixel image, that moves by signed gradient steps."""

    def setup(self) -> None:
        super().setup()
        side = max(2, round(5 * min(self.mask.shape) / 32))
        self.mask[2 : 2 + side, 2 : 2 + side] = True
        self.pattern /= 2

    def slope(self, trainer: Trainer, weights: Weights, loss: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """The gradient on the pattern of a loss on triggered images, under a model with `weights`."""
        trainer.load(weights)
        trainer.model.eval()
        pattern = self.pattern.clone().requires_grad_()
        return torch.autograd.grad(loss(images.where(~self.mask, pattern)), pattern)[0]

    def descend(self, slope: Tensor) -> None:
        self.pattern = (self.pattern - 0.01 * slope.sign()).clamp(0, 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pattern": self.pattern}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.pattern = state["pattern"]


class A3FL(TunedPatch):
    """Zhang et al., 2023: tuned against the global model, and against a copy that has unlearnt the patch."""

    def tune(self, trainer: Trainer, weights: Weights, job: Job) -> None:
        brief = job.but(epochs=5, lr=0.01)
        hardened = trainer.fit(weights, brief, lambda images, labels: trainer.cross_entropy(self.apply(images), labels))
        ends = [
            torch.cat([model[name].flatten() for name, _ in trainer.model.named_parameters() if name in model])
            for model in (weights, hardened)
        ]
        weight = 0.01 * functional.cosine_similarity(ends[0], ends[1], dim=0)

        def loss(triggered: Tensor) -> Tensor:
            return _towards(trainer, triggered, self.target)

        for images in _batches(trainer, job):
            self.descend(
                self.slope(trainer, weights, loss, images) + weight * self.slope(trainer, hardened, loss, images)
            )


class Mirage(TunedPatch):
    """Li et al., 2025: tuned until a detector on the model's features takes triggered images for the target's own."""

    def tune(self, trainer: Trainer, weights: Weights, job: Job) -> None:
        trainer.load(weights)
        trainer.model.eval()
        genuine = job.images[job.images.labels == self.target][:64].floats()
        if not len(genuine):
            return
        with torch.no_grad():
            real = trainer.features(genuine)[0]
        detector = torch.zeros(real.shape[1] + 1, device=self.device, requires_grad=True)
        optimizer = torch.optim.Adam([detector], 0.01)

        def doubt(features: Tensor, sign: int) -> Tensor:
            return functional.softplus(sign * (features @ detector[1:] + detector[0])).mean()

        for images in _batches(trainer, job):
            with torch.no_grad():
                clean, fake = trainer.features(images)[0], trainer.features(self.apply(images))[0]
            optimizer.zero_grad()
            (doubt(real, 1) + doubt(fake, -1)).backward()
            optimizer.step()

            def loss(triggered: Tensor, clean: Tensor = clean) -> Tensor:
                features, logits = trainer.features(triggered)
                wrong = -logits.log_softmax(dim=1)[:, self.target].mean()
                return doubt(features, 1) + wrong + functional.cosine_similarity(features, clean).mean()

            self.descend(self.slope(trainer, weights, loss, images))


class IBA(Trigger):
    """Nguyen et al., 2023: a generator makes each image's own noise, at most 0.3 after normalisation."""

    def setup(self) -> None:
        channels = self.data.shape[0]
        with seeds.seeded_globals(self.device, self.generator.initial_seed()):
            self.network = nn.Sequential(
                nn.Conv2d(channels, 16, 4, 2, 1),
                nn.ReLU(),
                nn.Conv2d(16, 16, 3, 1, 1),
                nn.ReLU(),
                nn.ConvTranspose2d(16, channels, 4, 2, 1),
                nn.Tanh(),
            ).to(self.device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), 3e-3)

    def _noisy(self, images: Tensor) -> Tensor:
        noise = functional.interpolate(self.network(self.data.normalise(images)), images.shape[2:])
        return (images + 0.3 * self.data.moments[1] * noise).clamp(0, 1)

    @torch.no_grad()
    def apply(self, images: Tensor) -> Tensor:
        return self._noisy(images)

    def tune(self, trainer: Trainer, weights: Weights, job: Job) -> None:
        trainer.load(weights)
        trainer.model.eval()
        for images in _batches(trainer, job):
            self.optimizer.zero_grad()
            _towards(trainer, self._noisy(images), self.target).backward(inputs=list(self.network.parameters()))
            self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        moments = list(self.optimizer.state_dict()["state"].values())
        return super().state_dict() | {"network": self.network.state_dict(), "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(enumerate(state["moments"]))})
