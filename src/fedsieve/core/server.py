"""What the server holds: the model, its own images and its secret seed."""

from functools import cached_property

import torch
from torch import Tensor, nn

from fedsieve.core import pace
from fedsieve.core.layout import Layout, Slot
from fedsieve.core.problems import Problems
from fedsieve.core.replica import Replica


class Server:
    """The checked inputs of a `Defense`, on the model's device.

    Attributes:
        lr: The share of the aggregated delta that the global model takes.
        replica: A copy of the model that any stage may load and run.
        bfloat16: Whether the hardware and the model can both work in it.
        classes: The number of logits, or 0 if there are no images to find it with.
    """

    def __init__(
        self, model: nn.Module, samples: Tensor | None, labels: Tensor | None, ood: Tensor | None, seed: int, lr: float
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.seed = seed
        self.bfloat16 = False
        self.lr = lr
        self.layout = Layout(model)
        self.replica = Replica(model, self.layout)
        self.classes = 0
        problems = Problems()
        with problems:
            self.samples = self._checked_images("samples", samples)
            self.labels = self._checked_labels(labels)
        with problems:
            self.ood = self._checked_images("ood", ood)
        problems.raise_any()
        if (held := self.held) is not None:
            pace.prefer_channels_last(self.replica.module, lambda: self.replica.predict(held[:2]))
            self.replica.attach()

    @property
    def held(self) -> Tensor | None:
        """The server's samples, or its out-of-distribution images if it has only those."""
        return self.samples if self.samples is not None else self.ood

    @cached_property
    def _distinct(self) -> int:
        """How many of the held images differ. Each of one flat colour is as good as none."""
        assert self.held is not None
        pixels = self.held.flatten(2)
        shown = pixels[(pixels != pixels[..., :1]).flatten(1).any(dim=1)] if pixels.shape[2] > 1 else pixels
        return len({hash(image.cpu().numpy().tobytes()) for image in shown})

    @cached_property
    def spare(self) -> Replica:
        """A second copy, for a stage that runs two sets of weights at once."""
        return self.new_replica()

    def new_replica(self) -> Replica:
        """A copy of the model that the caller may train or alter."""
        return self.replica.twin()

    def images(self, stage: str, at_least: int = 1) -> Tensor:
        """The held images, if they are enough for this stage."""
        if (images := self.held) is None:
            raise ValueError(f"{stage} needs images that the server holds: pass samples=, or ood= if unrelated.")
        if len(images) < at_least:
            raise ValueError(f"{stage} needs at least {at_least} samples, but got {len(images)}.")
        if self._distinct < max(at_least, min(2, len(images))):
            raise ValueError(
                f"{stage} cannot judge by these {len(images)} samples: all but {self._distinct} are blank or repeat "
                "another. Check how they were read and normalised."
            )
        return images

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value of each channel in the server's images, as C x 1 x 1."""
        images = self.images("Finding the input's range")
        return images.amin(dim=(0, 2, 3)).view(-1, 1, 1), images.amax(dim=(0, 2, 3)).view(-1, 1, 1)

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Images of uniform noise over that range."""
        like = self.images("Making noise")
        return torch.lerp(*self.bounds(), torch.rand(count, *like.shape[1:], generator=generator).to(like))

    def output_layer(self, weights: Tensor) -> Slot | None:
        """The weight whose row k moves logit k alone, if there is one and images to find it with. Loads `replica`."""
        slots = [slot for slot in self.layout.matrices if slot.shape[0] == self.classes]
        if not slots:
            return None
        model = self.replica.load(weights)
        with model.differentiable(tensors := [model.tensor(slot) for slot in slots]):
            logits = model(self.images("Finding the output layer")[:2])
            slopes = torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), tensors, materialize_grads=True)
        plain = [slot for slot, slope in zip(slots, slopes, strict=True) if slope[2:].norm() < 1e-3 * slope[:2].norm()]
        return plain[-1] if plain else None

    def _checked_images(self, name: str, given: Tensor | None) -> Tensor | None:
        if given is None:
            return None
        if not isinstance(given, Tensor):
            raise TypeError(f"{name} must be a tensor of images, not {type(given).__name__}.")
        if given.ndim != 4 or not given.numel():
            raise ValueError(f"{name} must be images of shape (N, C, H, W), but has shape {tuple(given.shape)}.")
        if not given.is_floating_point():
            raise ValueError(f"{name} must be floats, normalised as the model expects, but is {given.dtype}.")
        images = given.detach().to(self.layout.device, self.layout.dtype, copy=True).contiguous()
        if not images.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity.")
        try:
            logits = self.replica.predict(images[:2])
        except Exception as error:
            raise ValueError(f"The model gives no logits for {name} of shape {tuple(images.shape)}: {error}") from error
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise ValueError(f"The model must give two or more logits an image, not shape {tuple(logits.shape)}.")
        self.classes = logits.shape[1]
        self.replica.probabilities |= bool((logits >= 0).all() and ((logits.sum(dim=1) - 1).abs() < 1e-3).all())
        return images

    def _checked_labels(self, given: Tensor | None) -> Tensor | None:
        if given is None or self.samples is None:
            return None
        labels = torch.as_tensor(given)
        if labels.shape != self.samples.shape[:1] or labels.is_floating_point():
            raise ValueError(
                f"labels must be one integer for each of the {len(self.samples)} samples, "
                f"but is {labels.dtype} of shape {tuple(labels.shape)}."
            )
        if labels.min() < 0 or labels.max() >= self.classes:
            raise ValueError(f"labels must lie in 0 to {self.classes - 1}, as the model has {self.classes} logits.")
        return labels.to(self.layout.device, torch.int64, copy=True)
