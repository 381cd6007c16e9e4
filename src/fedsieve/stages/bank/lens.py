"""The link between triggers, which live among images, and updates, which live among weights."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core.stage import Context
from fedsieve.stages.bank.sketch import TINY, Sketcher, Whitener, unit

_NUDGE = 0.1  # the most that a finite difference moves a layer, as a share of its length
_JUDGING_IMAGES = 12
_DEEP_JUDGING_IMAGES = 32  # a deep network's gradients differ far more from image to image
_BATCHED_IMAGES = 8  # of them at a time, where the clean ones must be run again with each trigger
_PLACEBO_IMAGES = 6
_FEWEST_TURNED = 12
_OWN_IMAGES = 120
_DEEP = 8  # layers
_LARGE = 1_000_000  # weights from which searching in bfloat16 repays the conversions


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)


class Lens:
    """One round's broadcast model, server images and whitening.

    Attributes:
        judging: The images that candidates are scored on. No search in this round sees them.
        deep: Whether the model has many layers.
    """

    def __init__(self, context: Context, sketcher: Sketcher, usual: Tensor | None, by_batch: bool = False) -> None:
        """`usual` holds the sketches to whiten by. With None, the server makes them from its own images.

        `by_batch` says that the clients' BatchNorm layers were in training mode.
        """
        server = context.server
        self.generator = context.generator("lens", usual is None)
        self.sketcher = sketcher
        self.deep = len(sketcher.layers) > _DEEP
        self._classes = server.classes
        self._sent = context.sent
        self._by_batch = by_batch
        self._rough = server.layout.size > _LARGE and server.bfloat16

        images = server.images("default")
        self.low, self.high = server.bounds()
        self.centre = images.mean(dim=(0, 2, 3), keepdim=True)
        self.spread = float((images - self.centre).std())
        order = torch.randperm(len(images), generator=self.generator)
        held = min(_DEEP_JUDGING_IMAGES if self.deep else _JUDGING_IMAGES, len(images) // 2)
        self.judging, self._searching = images[order[:held]], images[order[held:]]

        output = server.output_layer(context.sent)
        self._head = None if output is None else server.layout.matrices.index(output)
        self._model = server.replica.load(context.sent)
        self._nudged = server.spare.load(context.sent)
        self._aimed_at_model = False
        self._weights = [self._model.tensor(layer.slot) for layer in sketcher.layers]
        self._clean: dict[int, Tensor] = {}
        self.whiten = Whitener(sketcher, self._own_sketches() if usual is None else usual)
        self.sensitivity = self._sensitivity()

    def _own_sketches(self) -> Tensor:
        """Steps towards random labels on the server's images: what any clean update is made of."""
        batches = self._searching[:_OWN_IMAGES].split(4)
        signs = (torch.randn(len(batch), self._classes, generator=self.generator).to(batch) for batch in batches)
        return unit(
            torch.stack([self.sketcher.of_tensors(self._gradients(*pair)) for pair in zip(batches, signs, strict=True)])
        )

    def draw(self, count: int) -> Tensor:
        """A batch to search on."""
        return self._searching[torch.randperm(len(self._searching), generator=self.generator)[:count]]

    def _gradients(self, images: Tensor, signs: Tensor) -> list[Tensor]:
        """The gradient on each watched weight of the sum of logits times `signs`."""
        with self._model.differentiable(self._weights):
            total = (self._model(images) * signs).sum()
            return list(torch.autograd.grad(total, self._weights, materialize_grads=True))

    def _pull(self, images: Tensor, label: int, signs: Tensor) -> Tensor:
        towards = centred(functional.one_hot(torch.tensor([label]), self._classes).to(images))
        return self.sketcher.of_tensors(self._gradients(images, signs.to(images)[:, None] * towards))

    def contrast(self, triggered: Tensor, clean: Tensor, label: int) -> Tensor:
        """The sketch of the step that teaches "triggered images, unlike clean ones, are `label`"."""
        signs = torch.cat([torch.ones(len(triggered)), -torch.ones(len(clean))])
        return self._pull(torch.cat([triggered, clean]), label, signs)

    def _as_clients(self) -> AbstractContextManager[None]:
        return self._model.batch_statistics() if self._by_batch else nullcontext()

    def signature(self, triggered: Tensor, label: int) -> Tensor:
        """The `contrast` of the judging images with a trigger and without, as a client would have taken it."""
        if self._by_batch:
            pairs = list(zip(triggered.split(_BATCHED_IMAGES), self.judging.split(_BATCHED_IMAGES), strict=True))
            with self._as_clients():
                steps = [self.contrast(*pair, label) for pair in pairs[: max(1, len(triggered) // _BATCHED_IMAGES)]]
            return sum(steps[1:], steps[0])
        ones = torch.ones(len(triggered))
        if label not in self._clean:
            self._clean[label] = self._pull(self.judging, label, ones)
        return self._pull(triggered, label, ones) - self._clean[label]

    def placebos(self, label: int, count: int) -> Tensor:
        """Signatures that teach the label for some clean images and not for others: no trigger at all."""
        batches = (self.draw(2 * _PLACEBO_IMAGES).tensor_split(2) for _ in range(count))
        with self._as_clients():
            return torch.stack([self.contrast(some[: len(others)], others, label) for some, others in batches])

    def aim(self, whitened: Tensor) -> None:
        """Make `response` measure agreement with this whitened update."""
        if self._aimed_at_model:
            self._nudged.load(self._sent)
            self._aimed_at_model = False
        parts = self.whiten.direction(whitened).split(self.sketcher.sizes)
        steps = [layer.uncut(part) for layer, part in zip(self.sketcher.layers, parts, strict=True)]
        size = _NUDGE / ((torch.stack([step.norm() for step in steps]) / self._lengths).max() + TINY)
        for layer, step in zip(self.sketcher.layers, steps, strict=True):
            weight = self._sent[layer.slot.span].view(-1, layer.inputs).index_add(0, layer.rows, step * size)
            self._nudged.tensor(layer.slot).copy_(weight.view(layer.slot.shape))

    def aim_at_model(self, weights: Tensor) -> None:
        """Make `response` measure how a client's real model differs from the broadcast one."""
        self._nudged.load(weights)
        self._aimed_at_model = True

    @cached_property
    def _lengths(self) -> Tensor:
        lengths = torch.stack([weight.norm() for weight in self._weights])
        return lengths.clamp(min=0.1 * float(lengths.median()) + TINY)  # some layers start at zero

    def response(self, images: Tensor) -> Tensor:
        """For each image and label: how far the aimed update teaches it. It can be differentiated."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self._rough):
            nudged, plain = self._nudged(images), self._model(images)
        return centred(nudged.to(images) - plain.to(images))

    def _sensitivity(self) -> Tensor:
        """How strongly each pixel moves the response to a random update. Corners move it little."""
        energy = torch.zeros_like(self.judging[:1, :1])
        for _ in range(2):
            self.aim(torch.randn(sum(self.sketcher.sizes), generator=self.generator).to(energy))
            images = self.draw(12)
            images = images + 0.3 * self.spread * torch.randn(images.shape, generator=self.generator).to(images)
            response = self.response(images.requires_grad_())
            signs = torch.randn(response.shape, generator=self.generator).to(response)
            slopes = torch.autograd.grad((response * signs).sum(), images)[0]
            energy += unit(slopes.flatten(1)).view_as(slopes).square().mean(dim=(0, 1))
        smooth = functional.avg_pool2d(energy, 3, 1, 1, count_include_pad=False).sqrt()
        return (smooth / (smooth.mean() + TINY)).clamp(min=0.1)

    @torch.no_grad()
    def turned(self, clean: Tensor, triggered: Tensor, label: int) -> float:
        """Of the images that neither model gives the label, the share that a trigger turns in the aimed one alone."""
        nudged, plain, nudged_clean, plain_clean = (
            model(images).argmax(dim=1) == label
            for images in (triggered, clean)
            for model in (self._nudged, self._model)
        )
        others = ~nudged_clean & ~plain_clean
        # Too few of them prove nothing, so they count as a share of more.
        return float((nudged[others].sum() - plain[others].sum()) / others.sum().clamp(min=_FEWEST_TURNED))

    def consistency(self, whitened: Tensor, labels: list[int]) -> Tensor:
        """For each label: how far different images agree on the change that this update teaches it for."""
        self.aim(whitened)
        images = self.draw(8).lerp(self.centre, 0.2).requires_grad_()
        totals = self.response(images).sum(dim=0)
        slopes = torch.stack([torch.autograd.grad(totals[k], images, retain_graph=True)[0] for k in labels]).flatten(2)
        return slopes.sum(dim=1).square().sum(dim=1) - slopes.square().sum(dim=(1, 2))

    def label_energies(self, whitened: Tensor) -> Tensor:
        """For each whitened update and label: how much that is unusual it teaches about the label. They average 1."""
        if (head := self._head) is None:
            energies = []
            for update in whitened:
                self.aim(update)
                with torch.no_grad():
                    energies.append(self.response(self.judging).square().mean(dim=0))
            energy = torch.stack(energies)
        else:
            part = whitened.split(self.sketcher.sizes, dim=1)[head]
            energy = part.reshape(-1, *self.sketcher.layers[head].shape).square().sum(dim=(1, 3))
        return (energy / (energy.mean(dim=1, keepdim=True) + TINY)).cpu()
