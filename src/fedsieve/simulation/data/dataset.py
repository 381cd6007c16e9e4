"""A data set held whole on the device. Images stay bytes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.simulation.data.examples import Examples


class Images(Examples):
    """Labelled images, whose `values` are uint8, N x H x W x C."""

    @property
    def pixels(self) -> Tensor:
        return self.values

    def inputs(self) -> Tensor:
        """N x C x H x W in [0, 1]: the space in which triggers work."""
        return self.pixels.float().mul_(1 / 255).permute(0, 3, 1, 2)

    def augmented(self, kind: str, generator: torch.Generator) -> Self:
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
        return type(self)(pixels.view(self.pixels.shape), self.labels)


def resized(images: Examples, size: int) -> Images:
    """The images at `size` pixels a side."""
    batches = (images[start : start + 256].inputs() for start in range(0, len(images), 256))
    parts = (functional.interpolate(batch, size, mode="bilinear", antialias=True) for batch in batches)
    pixels = torch.cat([(255 * part).round().byte().permute(0, 2, 3, 1) for part in parts])
    return Images(pixels, images.labels, images.groups)


@dataclass(frozen=True)
class Dataset:
    """Both splits, the names of the labels, and one of `catalog.KINDS`."""

    train: Examples
    test: Examples
    classes: list[str]
    kind: str = "images"

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of one input. For an image: channels, height and width."""
        return tuple(self.train[:1].inputs().shape[1:])

    @property
    def device(self) -> torch.device:
        return self.train.values.device

    @property
    def noun(self) -> str:
        """What messages call the examples."""
        return "images" if self.kind == "images" else "examples"

    def names(self) -> dict[str, Any]:
        """The arguments with which a defence gives its reasons in the data's own terms."""
        return {} if self.kind == "images" else {"classes": self.classes}

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and deviation, over up to about 2,000 training images.

        Both are as large as an image, since broadcasting across a short last axis is slow.
        """
        images = self.train[:: max(1, len(self.train) // 2000)].inputs()
        deviation, mean = torch.std_mean(images, dim=(0, 2, 3), keepdim=True)
        blank = torch.zeros_like(images[:1])
        return blank + mean, blank + deviation.clamp(min=1 / 255)

    def normalise(self, inputs: Tensor) -> Tensor:
        """Images from [0, 1] to the model's input space. Other kinds are held in it."""
        if self.kind != "images":
            return inputs
        mean, deviation = self.moments
        return (inputs - mean).div_(deviation)

    def conform(self, images: Tensor) -> Tensor:
        """Give another data set's images, in [0, 1], the size and channels of this one's."""
        channels, height, width = self.shape
        if images.shape[1] != channels:
            images = images.mean(dim=1, keepdim=True).expand(-1, channels, -1, -1)
        return functional.interpolate(images, (height, width), mode="bilinear", antialias=True)
