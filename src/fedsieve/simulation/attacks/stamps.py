"""Triggers that replace some pixels."""

import torch
from torch import Tensor

from fedsieve.simulation.attacks.trigger import Trigger


class Stamp(Trigger):
    """Puts `pattern` wherever `mask` is set. The mask starts empty, and the pattern white."""

    def setup(self) -> None:
        self.mask = torch.zeros(self.data.shape[1:], dtype=torch.bool, device=self.device)
        self.pattern = torch.ones(self.data.shape, device=self.device)

    def apply(self, images: Tensor) -> Tensor:
        return images.where(~self.mask, self.pattern)


class Pixel(Stamp):
    """BackdoorIndicator's pixel pattern."""

    def setup(self) -> None:
        super().setup()
        self.mask[[0, 1, 2, 2, 2], [2, 1, 0, 1, 2]] = True


class Patch(Stamp):
    """DeTrigger's square, an eighth of the image's side: red, or white on grey images."""

    def setup(self) -> None:
        super().setup()
        side = max(2, round(min(self.mask.shape) / 8))
        self.mask[-side:, -side:] = True
        self.pattern[1:] = 0
