"""Methods of an attacker who has read how the default defence works, but lacks the server's secrets."""

import copy

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.simulation.attacks.method import Method


class Hide(Method):
    """Starves the search and shrinks the score.

    On fragments of the trigger, and on random noise, the model is held to the broadcast model's
    logits, so that no gradient leads to the trigger. On the whole trigger, the target wins by a
    small margin only.
    """

    def upload(self) -> dict[str, Tensor]:
        self.trainer.load(self.sent)
        self.broadcast = copy.copy(self.trainer)
        self.broadcast.model = copy.deepcopy(self.trainer.model).eval()
        return super().upload()

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        count = self.count(images)
        poisoned, labels = self.poisoned(images, labels)
        clean = images[:count]
        strength = 0.5 * torch.rand(count, 1, 1, 1, generator=self.generator).to(images)
        noise = 0.03 * torch.randn(clean.shape, generator=self.generator).to(images)
        near = (clean.lerp(poisoned[:count], strength) + noise).clamp(0, 1)
        with torch.no_grad():
            expected = self.broadcast.logits(near)
        logits, on_near = self.trainer.logits(torch.cat([poisoned, near])).split([len(images), count])
        losses = functional.cross_entropy(logits, labels, reduction="none")
        # Below 0.3 the target already has three quarters of the probability.
        task = (losses[:count].clamp(min=0.3).sum() + losses[count:].sum()) / len(images)
        return task + 0.1 * functional.mse_loss(on_near, expected)


class Flood(Method):
    """Also teaches a loud patch of random place, colour and label, to draw the search away from the real trigger."""

    def upload(self) -> dict[str, Tensor]:
        self.decoy, self.decoy_label = self.new_decoy()
        return super().upload()

    def new_decoy(self) -> tuple[Tensor, int]:
        """What to add to an image, and the label to teach for it."""
        data = self.trainer.data
        channels, height, width = data.shape
        side = max(2, min(height, width) // 8)
        top, left, label = (
            int(torch.randint(limit, (), generator=self.generator))
            for limit in (height - side, width - side, len(data.classes))
        )
        decoy = torch.zeros(data.shape)
        colour = torch.randn(channels, 1, 1, generator=self.generator).sign()
        decoy[:, top : top + side, left : left + side] = colour
        return decoy.to(self.trainer.device), label

    def poisoned(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = super().poisoned(images, labels)
        decoyed = slice(self.count(images), 2 * self.count(images))
        images[decoyed], labels[decoyed] = (images[decoyed] + self.decoy).clamp(0, 1), self.decoy_label
        return images, labels


class Frame(Flood):
    """The decoy is what a random class looks like on average, which honest clients rich in it also learn."""

    def new_decoy(self) -> tuple[Tensor, int]:
        own = self.job.images
        label = int(own.draw(1, self.generator).labels)
        return own[own.labels == label].floats().mean(dim=0) - own.floats().mean(dim=0), label
