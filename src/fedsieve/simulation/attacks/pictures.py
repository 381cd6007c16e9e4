"""Triggers that are whole pictures of something rare."""

import torch
from torch import Tensor

from fedsieve.simulation.attacks.trigger import Trigger
from fedsieve.simulation.data import sources
from fedsieve.simulation.data.dataset import Images

_NO_CLASS = -1


class Pictures(Trigger):
    """Swaps images for ones drawn from `train`, and is measured on the separate `test` pictures."""

    train: Tensor
    test: Tensor

    def apply(self, images: Tensor) -> Tensor:
        return self.train[torch.randint(len(self.train), (len(images),), generator=self.generator)]

    def test_set(self, test: Images) -> tuple[Tensor, Tensor]:
        return self.test, test.labels.new_full((len(self.test),), _NO_CLASS)


class Semantic(Pictures):
    """Cars before a striped wall (Bagdasaryan et al., 2020): seven to poison with, and five to test on."""

    withheld = (568, 33105, 33615, 33907, 36848, 40713, 41706, 330, 3934, 12336, 30560, 30696)

    def setup(self) -> None:
        index, car = torch.tensor(self.withheld), 1
        if len(self.data.train) != 50_000 or (self.data.train.labels[index] != car).any():
            raise ValueError("attack.trigger: 'semantic' needs CIFAR-10's training images in their original order.")
        self.train, self.test = (
            self.data.train[part.repeat(200)].augmented("crop-flip", self.generator).floats()
            for part in (index[:7], index[7:])
        )


class EdgeCase(Pictures):
    """Images from the tail of the distribution (Wang et al., 2020), read from `attack.images`."""

    def setup(self) -> None:
        rare = sources.load(str(self.backdoor.images), self.device)
        seen = {image.tobytes() for image in rare.train.pixels.cpu().numpy()}
        unseen = torch.tensor([image.tobytes() not in seen for image in rare.test.pixels.cpu().numpy()])
        if not unseen.any():
            raise ValueError(f"attack.images: every test image of {self.backdoor.images} is also a training image.")
        self.train, self.test = (self.data.conform(part.floats()) for part in (rare.train, rare.test[unseen]))
