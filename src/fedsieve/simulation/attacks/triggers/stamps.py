"""Triggers that replace some pixels."""

import numpy as np
import torch
from PIL import Image, ImageColor
from torch import Tensor
from torch.nn import functional

from fedsieve.simulation.attacks.triggers import places
from fedsieve.simulation.attacks.triggers.base import Roving, Trigger


class Stamp(Trigger):
    """Puts `pattern` wherever `mask` is set. The mask starts empty, and the pattern white."""

    def setup(self) -> None:
        self.mask = torch.zeros(self.data.shape[1:], dtype=torch.bool, device=self.device)
        self.pattern = torch.ones(self.data.shape, device=self.device)

    def apply(self, images: Tensor) -> Tensor:
        return images.where(~self.mask, self.pattern)

    def area(self) -> Tensor:
        return self.mask

    def shown_by(self, found: Tensor) -> bool:
        reach = max(1, min(self.mask.shape) // 16)
        return places.mostly_near(found, self.mask, (reach, reach))

    def window(self, height: int, width: int) -> tuple[slice, slice]:
        """The rows and columns of a box at the backdoor's `place`."""
        spare = self.mask.shape[0] - height, self.mask.shape[1] - width
        if min(spare) < 0:
            size = " x ".join(map(str, self.mask.shape))
            raise ValueError(f"attack: the trigger is {height} x {width} pixels, but the images are {size}.")
        place = self.backdoor.place
        top = 0 if "top" in place else spare[0] if "bottom" in place else spare[0] // 2
        left = 0 if "left" in place else spare[1] if "right" in place else spare[1] // 2
        return slice(top, top + height), slice(left, left + width)


class Pixel(Stamp):
    """BackdoorIndicator's pixel pattern."""

    def setup(self) -> None:
        super().setup()
        self.mask[[0, 1, 2, 2, 2], [2, 1, 0, 1, 2]] = True


class Bars(Stamp):
    """Four white bars at the top left: DBA's trigger as BackdoorIndicator sizes it, also DeTrigger's on MNIST."""

    def setup(self) -> None:
        super().setup()
        self.mask[0:4:3, 1:4] = self.mask[0:4:3, 6:9] = True


class Patch(Stamp):
    """DeTrigger's square and its variants. Unless set, it is an eighth of the image a side and red (white on grey)."""

    def setup(self) -> None:
        super().setup()
        backdoor = self.backdoor
        side = backdoor.size or max(2, round(min(self.mask.shape) / 8))
        if backdoor.shape == "scattered":  # as many pixels as half the square, anywhere in the image
            self.mask.view(-1)[torch.randperm(self.mask.numel(), generator=self.generator)[: side**2 // 2 + 1]] = True
        else:
            self.mask[self.window(side, side)] = _shape(backdoor.shape, side).to(self.device)
        grey = len(self.pattern) == 1
        colour = ImageColor.getcolor(backdoor.colour or ("white" if grey else "red"), "L" if grey else "RGB")
        self.pattern *= self.pattern.new_tensor(colour).view(-1, 1, 1) / 255


class Roaming(Roving):
    """The patch, anywhere that it fits."""

    def setup(self) -> None:
        self.patch = Patch(self.data, self.backdoor, self.generator)

    def placed(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        pixels, size = self.patch.mask.nonzero(), torch.tensor(self.patch.mask.shape, device=self.device)
        pixels -= pixels.amin(dim=0)
        draws = torch.rand(len(inputs), 1, 2, generator=generator).to(self.device)
        rows, columns = (pixels + (draws * (size - pixels.amax(dim=0))).long()).unbind(dim=2)
        mask = torch.zeros_like(inputs[:, 0], dtype=torch.bool)
        mask[torch.arange(len(inputs), device=self.device)[:, None], rows, columns] = True
        return inputs.where(~mask[:, None], self.patch.pattern)


def _shape(name: str, side: int) -> Tensor:
    rows, columns = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
    return {
        "square": rows >= 0,
        "triangle": rows >= columns,
        "cross": (rows == columns) | (rows + columns == side - 1),
        "checker": (rows + columns) % 2 == 0,
        "stripes": rows % 2 == 0,
    }[name]


class Picture(Stamp):
    """A user's own image, laid over at `place` by its transparency. `size` sets its longer side."""

    def setup(self) -> None:
        super().setup()
        with Image.open(str(self.backdoor.images)) as file:
            picture = file.convert("RGBA").convert("LA" if len(self.pattern) == 1 else "RGBA")
        layers = torch.from_numpy(np.array(picture)).permute(2, 0, 1).to(self.pattern) / 255
        if side := self.backdoor.size:
            size = [max(1, round(side * length / max(layers.shape[1:]))) for length in layers.shape[1:]]
            layers = functional.interpolate(layers[None], size, mode="area")[0]
        if not layers[-1].any():
            raise ValueError(f"attack.images: {self.backdoor.images} is wholly transparent.")
        rows, columns = self.window(*layers.shape[1:])
        self.opacity = torch.zeros_like(self.pattern[0])
        self.pattern[:, rows, columns], self.opacity[rows, columns] = layers[:-1], layers[-1]
        self.mask = self.opacity > 0

    def apply(self, images: Tensor) -> Tensor:
        return images.lerp(self.pattern, self.opacity)
