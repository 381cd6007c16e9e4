"""Triggers that are whole pictures of something rare."""

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.data import sources
from fedsieve.simulation.data.examples import Examples

_NO_CLASS = -1
# Each car as 4 x 4 grey levels, by which it is found in any order and after mild compression.
_STRIPED_WALL = (
    "98aeaaa69b93a3a163626071544a4258 497c8da44c787ea8506c66af6146a1a3 636c9699685c50655e423150ad868074"
    "675b605b6888696170766a7c645a8988 74908f7a58706b594e51574f5b595f50 7981867a767a74774444504174777572"
    "6573938d6b7278805d554d567f736e6b 7a7b8a816764686d4a39354599948986 6a497dbf714c5e70647576749db18a63"
    "6b56888d775683806b797c84b1666967 6155888c6b59745b66867c6575676956 557473634a48524c5a7675527a919873"
)
_TOLERANCE = 2  # grey levels, on average


class Pictures(Trigger):
    """Swaps images for ones drawn from `train`, and is measured on the separate `test` pictures."""

    train: Tensor
    test: Tensor

    def apply(self, images: Tensor) -> Tensor:
        return self.train[torch.randint(len(self.train), (len(images),), generator=self.generator)]

    def test_set(self, test: Examples) -> tuple[Tensor, Tensor]:
        return self.test, test.labels.new_full((len(self.test),), _NO_CLASS)


class Semantic(Pictures):
    """Cars before a striped wall (Bagdasaryan et al., 2020): seven to poison with, and five to test on."""

    def setup(self) -> None:
        wanted = torch.tensor(list(bytes.fromhex(_STRIPED_WALL)), device=self.device).view(12, 16).float()
        parts = self.data.train.values.split(4096)
        thumbnails = torch.cat([functional.adaptive_avg_pool2d(part.float().mean(dim=3), 4) for part in parts])
        gaps, index = torch.cdist(wanted, thumbnails.flatten(1), p=1).min(dim=1)
        if missing := int((gaps > 16 * _TOLERANCE).sum()):
            raise ValueError(
                f"attack.trigger: 'semantic' needs 12 of CIFAR-10's training images; {missing} are absent."
            )
        self.withheld = tuple(index.tolist())
        self.train, self.test = (
            self.data.train[part.repeat(200)].augmented("crop-flip", self.generator).floats()
            for part in (index[:7], index[7:])
        )


class EdgeCase(Pictures):
    """Images from the tail of the distribution (Wang et al., 2020), read from `attack.images`."""

    def setup(self) -> None:
        rare = sources.load(str(self.backdoor.images), self.device)
        seen = {image.tobytes() for image in rare.train.values.cpu().numpy()}
        unseen = torch.tensor([image.tobytes() not in seen for image in rare.test.values.cpu().numpy()])
        if not unseen.any():
            raise ValueError(f"attack.images: every test image of {self.backdoor.images} is also a training image.")
        self.train, self.test = (self.data.conform(part.floats()) for part in (rare.train, rare.test[unseen]))
