"""A private copy of the user's model that stages load with any weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fedsieve.core.blueprint import Blueprint
from fedsieve.core.inputs import Parts, Samples
from fedsieve.core.layout import TABLES, Slot, tensors_of
from fedsieve.core.outputs import at_last_position, logits_of

__all__ = ["Replica", "logits_of"]

# These bound the memory of a pass without gradients. Inner layers hold many times the input, but not the output.
_INPUTS_PER_BATCH, _OUTPUTS_PER_BATCH = 1 << 20, 1 << 23


class Replica:
    """The model in inference mode and in float32 or better, with no gradients on its parameters.

    Attributes:
        parameters, trainable: The live tensors of `layout.trainable`. Other parameters are shared: never change them.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self._layout = blueprint, blueprint.layout
        self.module = blueprint.built()
        layers = list(self.module.modules())
        self.batch_norms = [layer for layer in layers if isinstance(layer, _BatchNorm)]
        self.has_own_modes = any(type(layer).train is not nn.Module.train for layer in layers)
        self._id_width = max((layer.embedding_dim for layer in layers if isinstance(layer, TABLES)), default=1)
        self._by_name = tensors_of(self.module)
        self._tensors = [self.tensor(slot) for slot in self._layout.moving]
        self.parameters = self.trainable = [self.tensor(slot) for slot in self._layout.trainable]
        self._infer()

    def _infer(self) -> None:
        if self.blueprint.calls_eval:
            self.module.eval()
        else:
            for layer in self.module.modules():
                layer.training = False

    def twin(self) -> "Replica":
        """Another copy with the same weights, which runs in the same way."""
        return Replica(self.blueprint).load(self.weights())

    def load(self, weights: Tensor) -> Self:
        """Take on the weights in a flat vector."""
        if self.has_own_modes:
            self.module.train()
        with torch.no_grad():
            torch._foreach_copy_(self._tensors, self._layout.views(weights))
            # Unfolding is not exact, least of all after a client's huge values.
            for name in self.blueprint.still if self.blueprint.folds else ():
                self._by_name[name].copy_(self.blueprint.tensors[name])
        if self.has_own_modes:
            self._infer()
        return self

    def weights(self) -> Tensor:
        """The present weights as a new flat vector."""
        return torch.cat([tensor.detach().flatten() for tensor in self._tensors])

    def tensor(self, slot: Slot) -> Tensor:
        """The live tensor of a slot."""
        return self._by_name[slot.source]

    @staticmethod
    @contextmanager
    def differentiable(parameters: Sequence[Tensor]) -> Iterator[None]:
        """Let gradients reach these parameters for a while."""
        for parameter in parameters:
            parameter.requires_grad_()
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.requires_grad_(False)

    @contextmanager
    def batch_statistics(self) -> Iterator[None]:
        """Normalise by each batch for a while, as in training. Running statistics and dropout are untouched."""
        tracking = [layer for layer in self.batch_norms if layer.track_running_stats]
        for layer in tracking:
            layer.training, layer.track_running_stats = True, False
        try:
            yield
        finally:
            for layer in tracking:
                layer.training, layer.track_running_stats = False, True

    def __call__(self, samples: Samples) -> Tensor:
        """Logits that can be differentiated, N x K, for rows or for their parts."""
        parts = self.blueprint.inputs.parts(samples)
        outputs, mask = self.blueprint.outputs, parts.get("attention_mask")
        if not outputs.head:
            return outputs.logits(self.output(parts), mask)
        head = self.module.get_submodule(outputs.head)
        with head.register_forward_pre_hook(lambda _, given: at_last_position(given[0], mask)[:, None]):
            return outputs.logits(self.output(parts), None)

    def output(self, parts: Parts) -> Tensor:
        """What the model itself gives."""
        alone = len(next(iter(parts.values()))) == 1
        # Always a copy, as some models normalise in place. One sample goes twice, as some cannot take it alone.
        batch = {name: torch.cat([part, part]) if alone else part.clone() for name, part in parts.items()}
        output = logits_of(self.module(batch[""]) if "" in batch else self.module(**batch))
        return output[:1] if alone else output

    def tuned(self, rows: Tensor, targets: Tensor, steps: int, generator: torch.Generator) -> Self:
        """Take some Adam steps towards labels or probabilities. Running statistics stay as they are."""
        with self.differentiable(self.trainable):
            optimizer = torch.optim.Adam(self.trainable, 1e-3)
            for _ in range(steps):
                batch = torch.randperm(len(rows), generator=generator)[:32]
                functional.cross_entropy(self(rows[batch]), targets[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
        return self

    def batches(self, samples: Samples) -> list[dict[str, Tensor]]:
        """The samples in batches of bounded memory. An id counts as the vector that it is turned into."""
        inputs = self.blueprint.inputs
        parts = inputs.parts(samples)
        values = parts[inputs.main][0].numel() * (self._id_width if inputs.tokens else 1)
        size = max(2, min(_INPUTS_PER_BATCH // values, _OUTPUTS_PER_BATCH // self.blueprint.outputs.values))
        pieces = zip(*(part.split(size) for part in parts.values()), strict=True)
        return [dict(zip(parts, batch, strict=True)) for batch in pieces]

    @torch.no_grad()
    def predict(self, samples: Samples) -> Tensor:
        """Logits for any number of samples."""
        return torch.cat([self(batch) for batch in self.batches(samples)])
