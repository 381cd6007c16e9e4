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
        if isinstance(index, Tensor) and index.dtype == torch.int64:  # many times faster than indexing
            return Images(self.pixels.index_select(0, index.to(self.pixels.device)), self.labels[index])
        return Images(self.pixels[index], self.labels[index])

    def __add__(self, other: "Images") -> "Images":
        return Images(torch.cat([self.pixels, other.pixels]), torch.cat([self.labels, other.labels]))

    def to(self, device: torch.device) -> "Images":
        return Images(self.pixels.to(device), self.labels.to(device))

    def floats(self) -> Tensor:
        """N x C x H x W in [0, 1]: the space in which triggers work."""
        return self.pixels.float().mul_(1 / 255).permute(0, 3, 1, 2)

    def draw(self, count: int | None, generator: torch.Generator) -> "Images":
        """Up to `count` of the images, in random order."""
        return self[torch.randperm(len(self), generator=generator)[:count]]

    def resized(self, size: int) -> "Images":
        """The images at `size` pixels a side."""
        batches = (self[start : start + 256].floats() for start in range(0, len(self), 256))
        parts = (functional.interpolate(batch, size, mode="bilinear", antialias=True) for batch in batches)
        return Images(torch.cat([(255 * part).round().byte().permute(0, 2, 3, 1) for part in parts]), self.labels)

    def augmented(self, kind: str, generator: torch.Generator) -> "Images":
        """A random shift of up to an eighth of each image, and for "crop-flip" a random mirroring."""
        if kind == "none":
            return self
        count, height, width, channels = self.pixels.shape
        pad = max(1, min(height, width) // 8)
        top, left = torch.randint(2 * pad + 1, (2, count, 1), generator=generator)
        rows = top + torch.arange(height) + (height + 2 * pad) * torch.arange(count)[:, None]
        columns = left + torch.arange(width)
        if kind == "crop-flip":
            columns = columns.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1))
        values = (channels * columns[:, :, None] + torch.arange(channels)).view(count, 1, -1)

        padded = functional.pad(self.pixels.flatten(2), (pad * channels, pad * channels, pad, pad))
        strips = padded.flatten(0, 1).index_select(0, rows.flatten().to(padded.device)).view(count, height, -1)
        pixels = strips.gather(2, values.to(padded.device).expand(-1, height, -1))
        return Images(pixels.view(self.pixels.shape), self.labels)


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
        """Each channel's mean and deviation, over up to about 2,000 training images.

        Both are as large as an image, since broadcasting across a short last axis is slow.
        """
        images = self.train[:: max(1, len(self.train) // 2000)].floats()
        deviation, mean = torch.std_mean(images, dim=(0, 2, 3), keepdim=True)
        blank = torch.zeros_like(images[:1])
        return blank + mean, blank + deviation.clamp(min=1 / 255)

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
