"""What the server holds: the model, its own samples and its secret seed."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedsieve.core import inputs, outputs, pace, seeds
from fedsieve.core.blueprint import Blueprint
from fedsieve.core.front import SharedFront
from fedsieve.core.inputs import Inputs, Parts, Samples
from fedsieve.core.layout import Layout, Slot
from fedsieve.core.outputs import Outputs
from fedsieve.core.problems import Problems
from fedsieve.core.replica import Replica
from fedsieve.core.terms import Names, Terms

_SHAKES = 12  # a logit stays in the unit interval in at most a third of them


class Server:
    """The checked inputs of a `Defense`, on the model's device.

    Attributes:
        samples, ood: A row for each, which `inputs` can take apart.
        labels: A class for each sample, or a row of 0 and 1 if several can apply.
        lr: The share of the aggregated delta that the global model takes.
        bfloat16: Whether the hardware and the model can both work in it.
        classes: The number of logits that a replica gives, or 0 if there are no samples to find it with.
        sequential: The model predicts at every position, and a replica gives the last.
        terms: The user's names for things.
    """

    def __init__(
        self,
        model: nn.Module,
        samples: Samples | None,
        labels: Tensor | None,
        ood: Samples | None,
        seed: int,
        lr: float,
        columns: Names | None = None,
        classes: Names | None = None,
        tokenizer: Any = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.seed = seed
        self.bfloat16 = False
        self.lr = lr
        self.blueprint = Blueprint.of(model)
        self.classes = 0
        self.labels: Tensor | None = None
        problems = Problems()
        with problems:
            self.samples = self._rows("samples", samples)
            if self.samples is not None and labels is not None:
                self.labels = outputs.checked_labels(labels, len(self.samples), self.classes).to(self.layout.device)
        with problems:
            self.ood = self._rows("ood", ood)
        problems.raise_any()
        self.sequential = len(self.blueprint.outputs.shape) == 2
        self.terms = Terms(columns, classes, tokenizer, self.sequential)
        if (held := self.held) is not None:
            self.terms.check(main := self.inputs.parts(held)[self.inputs.main], self.classes)
            if main.ndim == 4:
                pace.prefer_channels_last(self.blueprint.module, lambda: Replica(self.blueprint).predict(held[:2]))

    @property
    def layout(self) -> Layout:
        return self.blueprint.layout

    @property
    def inputs(self) -> Inputs:
        return self.blueprint.inputs

    @property
    def held(self) -> Tensor | None:
        """The server's samples, or its out-of-distribution ones if it has only those."""
        return self.samples if self.samples is not None else self.ood

    @cached_property
    def replica(self) -> Replica:
        """A copy of the model that any stage may load and run."""
        return Replica(self.blueprint)

    @cached_property
    def spare(self) -> Replica:
        """A second copy, for a stage that runs two sets of weights at once."""
        return self.new_replica()

    def new_replica(self) -> Replica:
        """A copy of the model that the caller may train."""
        return self.replica.twin()

    def shared_front(self, samples: Samples | None = None) -> SharedFront:
        """A function from flat weights to these samples' logits, which runs the frozen front once. Loads `replica`.

        With none given they are the held samples, whose front is kept from round to round.
        """
        return self._held_front if samples is None else SharedFront(self.replica, samples)

    @cached_property
    def _held_front(self) -> SharedFront:
        # What is kept must not have seen the hooks that a stage puts on `replica`.
        replica = self.new_replica() if self.blueprint.shares_front else self.replica
        return SharedFront(replica, self.examples("Running the model"))

    def rebuild(self, **changes: Any) -> None:
        """Change the blueprint, and drop what was made from it."""
        self.blueprint = replace(self.blueprint, **changes)
        for made in ("replica", "spare", "_held_front"):
            vars(self).pop(made, None)

    def serving(self, layout: Layout, kept: Mapping[str, Tensor]) -> "Server":
        """The server for a round of this layout and these weights, from `Blueprint.without_base`. This one stays."""
        old, others = self.blueprint.others, self.blueprint.others_in(layout, kept)
        same = old.keys() == others.keys() and all(torch.equal(old[name], others[name]) for name in old)
        if same and layout.contents() == self.layout.contents():
            return self
        server = copy.copy(self)
        server.rebuild(layout=layout, others=others)
        return server

    @cached_property
    def _distinct(self) -> int:
        """How many of the held samples differ. An image of one flat colour is as good as none."""
        rows = self.held
        assert rows is not None
        if self.inputs.images and (pixels := rows.flatten(2)).shape[2] > 1:
            rows = rows[(pixels != pixels[..., :1]).flatten(1).any(dim=1)]
        return len({hash(row.cpu().numpy().tobytes()) for row in rows})

    def examples(self, stage: str, at_least: int = 1) -> Tensor:
        """The held rows, of any kind, if they are enough for this stage."""
        if (rows := self.held) is None:
            raise ValueError(f"{stage} needs inputs that the server holds: pass samples=, or ood= if unrelated.")
        if len(rows) < at_least:
            raise ValueError(f"{stage} needs at least {at_least} samples, but got {len(rows)}.")
        if self._distinct < max(at_least, min(2, len(rows))):
            raise ValueError(
                f"{stage} cannot judge by these {len(rows)} samples: all but {self._distinct} are blank or repeat "
                "another. Check how they were read and normalised."
            )
        return rows

    def images(self, stage: str, at_least: int = 1) -> Tensor:
        """The same, for a stage that works on images alone."""
        if self.held is not None and not self.inputs.images:
            raise ValueError(f"{stage} is only for images of shape (N, C, H, W), but the samples are {self.inputs}.")
        return self.examples(stage, at_least)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value of each channel in the server's images, as C x 1 x 1."""
        images = self.images("Finding the input's range")
        return images.amin(dim=(0, 2, 3)).view(-1, 1, 1), images.amax(dim=(0, 2, 3)).view(-1, 1, 1)

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Images of uniform noise over that range."""
        like = self.images("Making noise")
        return torch.lerp(*self.bounds(), torch.rand(count, *like.shape[1:], generator=generator).to(like))

    def output_layer(self, weights: Tensor) -> Slot | None:
        """The weight whose row k moves logit k alone, if one trains and samples can find it. Loads `replica`."""
        slots = [slot for slot in self.layout.matrices if slot.shape[0] == self.classes == self.blueprint.outputs.width]
        if not slots:
            return None
        model = self.replica.load(weights)
        with model.differentiable(tensors := [model.tensor(slot) for slot in slots]):
            logits = model(self.examples("Finding the output layer")[:2])
            slopes = torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), tensors, materialize_grads=True)
        plain = [slot for slot, slope in zip(slots, slopes, strict=True) if slope[2:].norm() < 1e-3 * slope[:2].norm()]
        return plain[-1] if plain else None

    def _rows(self, argument: str, given: Samples | None) -> Tensor | None:
        """The checked rows. The first that are given show what the model takes and gives."""
        if given is None:
            return None
        parts = inputs.checked(argument, given, self.layout.device, self.layout.dtype)
        form = Inputs.of(parts)
        if self.classes and not self.inputs.fit(form):
            raise ValueError(f"{argument} must have the form of the samples, {self.inputs}, but is {form}.")
        with seeds.seeded_globals(self.layout.device, "outputs"), torch.no_grad():
            model, some = Replica(self.blueprint), _telling(parts)
            try:
                output = model.output(some)
            except Exception as error:
                raise ValueError(
                    f"The model gives no logits for {argument}, which are {form}: {error}. "
                    "The first axis must count the samples, as in (N, C, H, W) or (N, T)."
                ) from error
            if not 1 <= output.ndim <= 3 or len(output) != len(some[form.main]) or not output.is_floating_point():
                raise ValueError(
                    "The model must give floats of shape (N, K), (N, 1), (N,) or (N, T, V), "
                    f"but for N = {len(some[form.main])} gives {output.dtype} of shape {tuple(output.shape)}."
                )
            if not self.classes:
                reading = Outputs(tuple(output.shape[1:]), outputs.squash_of(_shaken(model, some, output)))
                self.rebuild(inputs=form, outputs=reading)
                self.rebuild(outputs=_with_head(self.blueprint, some))
                self.classes = max(2, reading.width)
        return self.inputs.rows(parts)


def _telling(parts: Parts) -> Parts:
    """Two samples to try the model on. One has the largest id, which a wrong tokenizer puts beyond the table."""
    form = Inputs.of(parts)
    main = parts[form.main]
    first = int(main.reshape(len(main), -1).amax(dim=1).argmax()) if form.tokens else 0
    return {name: part[[first, (first + 1) % len(main)]] for name, part in parts.items()}


def _with_head(blueprint: Blueprint, parts: Parts) -> Outputs:
    """The outputs, with their head if it can be spared all positions but the last. A vocabulary makes it costly."""
    plain, layers = blueprint.outputs, blueprint.module.named_modules()
    heads = [name for name, layer in layers if isinstance(layer, nn.Linear) and layer.out_features == plain.width]
    if len(plain.shape) == 2 and heads:
        spared = replace(plain, head=heads[-1])
        with suppress(Exception):  # the layer may not take a batch of sequences, or not come last
            found, expected = (Replica(replace(blueprint, outputs=each))(parts) for each in (spared, plain))
            if expected.std(dim=0).any() and torch.allclose(found, expected, rtol=1e-3, atol=1e-4):
                return spared
    return plain


def _shaken(model: Replica, parts: Parts, output: Tensor) -> Iterator[Tensor]:
    """The model's output, then its outputs under random weights, which use it up."""
    yield output
    for _ in range(_SHAKES):
        for parameter in model.module.parameters():
            if parameter.is_floating_point():
                parameter.data = 2 * torch.randn_like(parameter) / max(1, parameter.shape[1:].numel()) ** 0.5
        yield model.output(parts)
