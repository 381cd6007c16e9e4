"""A data set held whole on the device, as bytes."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Images:
    """Labelled images. `pixels` is uint8, N x H x W x C."""

    pixels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Images":
        return Images(self.pixels[index], self.labels[index])

    def __add__(self, other: "Images") -> "Images":
        return Images(torch.cat([self.pixels, other.pixels]), torch.cat([self.labels, other.labels]))

    def to(self, device: torch.device) -> "Images":
        return Images(self.pixels.to(device), self.labels.to(device))

    def floats(self) -> Tensor:
        """N x C x H x W in [0, 1]: the space in which triggers work."""
        return self.pixels.permute(0, 3, 1, 2) / 255

    def draw(self, count: int | None, generator: torch.Generator) -> "Images":
        """Up to `count` of the images, in random order."""
        return self[torch.randperm(len(self), generator=generator)[:count]]

    def augmented(self, kind: str, generator: torch.Generator) -> "Images":
        """A random shift of up to an eighth of each image, and for "crop-flip" a random mirroring."""
        if kind == "none":
            return self
        count, height, width, _ = self.pixels.shape
        pad = max(1, min(height, width) // 8)
        padded = functional.pad(self.pixels, (0, 0, pad, pad, pad, pad))
        top, left = torch.randint(2 * pad + 1, (2, count), generator=generator)
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        pixels = windows[torch.arange(count), top, left].contiguous()
        if kind == "crop-flip":
            mirrored = torch.rand(count, generator=generator) < 0.5
            pixels[mirrored] = pixels[mirrored].flip(2)
        return Images(pixels, self.labels)


@dataclass(frozen=True)
class Dataset:
    train: Images
    test: Images
    classes: list[str]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        _, height, width, channels = self.train.pixels.shape
        return channels, height, width

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and deviation, over up to about 2,000 training images."""
        images = self.train[:: max(1, len(self.train) // 2000)].floats()
        deviation, mean = torch.std_mean(images, dim=(0, 2, 3), keepdim=True)
        return mean, deviation.clamp(min=1 / 255)

    def normalise(self, images: Tensor) -> Tensor:
        """From [0, 1] to the model's input space."""
        mean, deviation = self.moments
        return (images - mean).div_(deviation)

    def conform(self, images: Tensor) -> Tensor:
        """Give another data set's images, in [0, 1], the size and channels of this one's."""
        channels, height, width = self.shape
        if images.shape[1] != channels:
            images = images.mean(dim=1, keepdim=True).expand(-1, channels, -1, -1)
        return functional.interpolate(images, (height, width), mode="bilinear", antialias=True)
