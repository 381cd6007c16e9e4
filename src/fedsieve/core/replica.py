"""A private copy of the user's model that stages load with any weights."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fedsieve.core.layout import Layout, Role, Slot

# Bounds the memory of a pass without gradients, whatever the image size.
_VALUES_PER_BATCH = 1 << 20
_LEAST_PROBABILITY = 1e-30


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output, which is a tensor, has `.logits`, or is a dict with "logits"."""
    return output if isinstance(output, Tensor) else output["logits"] if isinstance(output, Mapping) else output.logits


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take tensors that belong to a graph, such as pruned weights and kept activations."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copied(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy that takes no gradients, less the backward hooks that serve the clients' training."""
    try:
        with _Detaching():
            module = copy.deepcopy(model)
    except Exception as error:
        raise ValueError(
            f"The model cannot be copied ({error}). Pass one that holds no open file, lock or connection."
        ) from error
    for layer in module.modules():
        layer._backward_hooks.clear()
        layer._backward_pre_hooks.clear()
    module.to(dtype)
    module.requires_grad_(False)
    module.zero_grad()
    return module


class Replica:
    """The model in inference mode and in float32 or better, with no gradients on its parameters.

    Attributes:
        probabilities: The model ends in a softmax, which calls take back.
        calls_eval: False sets inference mode past the layers' own `train` methods, in which some fold
            or cache their weights, out of any gradient's reach.
    """

    def __init__(self, model: nn.Module, layout: Layout, probabilities: bool = False, calls_eval: bool = True) -> None:
        self.module = copied(model, layout.dtype)
        self.probabilities = probabilities
        self.calls_eval = calls_eval
        self._layout = layout
        self.batch_norms = [module for module in self.module.modules() if isinstance(module, _BatchNorm)]
        self.has_own_modes = any(type(layer).train is not nn.Module.train for layer in self.module.modules())
        self.module.train()
        self.attach()
        self._infer()

    def attach(self) -> None:
        """Find the module's tensors, which moving it may replace."""
        self._tensors = self._layout.tensors(self.module.state_dict(keep_vars=True))
        pairs = list(zip(self._layout.moving, self._tensors, strict=True))
        self._by_name = {slot.names[0]: tensor for slot, tensor in pairs}
        self.parameters = [tensor for slot, tensor in pairs if slot.role is Role.PARAMETER]
        self.trainable = [self.tensor(slot) for slot in self._layout.trainable]

    def _infer(self) -> None:
        if self.calls_eval:
            self.module.eval()
        else:
            for layer in self.module.modules():
                layer.training = False

    def twin(self) -> "Replica":
        """Another copy that runs in the same way."""
        return Replica(self.module, self._layout, self.probabilities, self.calls_eval)

    def load(self, weights: Tensor) -> Self:
        """Take on the weights in a flat vector."""
        if self.has_own_modes:
            self.module.train()
        with torch.no_grad():
            torch._foreach_copy_(self._tensors, self._layout.views(weights))
        if self.has_own_modes:
            self._infer()
        return self

    def weights(self) -> Tensor:
        """The present weights as a new flat vector."""
        return torch.cat([tensor.detach().flatten() for tensor in self._tensors])

    def tensor(self, slot: Slot) -> Tensor:
        """The live tensor of a slot."""
        return self._by_name[slot.names[0]]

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

    def __call__(self, images: Tensor) -> Tensor:
        """Logits that can be differentiated."""
        # Always a copy, as some models normalise in place. One image goes twice, as some cannot take it alone.
        batch = images.clone() if len(images) > 1 else torch.cat([images, images])
        outputs = logits_of(self.module(batch))
        return self.as_logits(outputs if len(images) > 1 else outputs[:1])

    def as_logits(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(min=_LEAST_PROBABILITY).log() if self.probabilities else outputs

    def tuned(self, images: Tensor, targets: Tensor, steps: int, generator: torch.Generator) -> Self:
        """Take some Adam steps towards labels or probabilities. Running statistics stay as they are."""
        with self.differentiable(self.trainable):
            optimizer = torch.optim.Adam(self.trainable, 1e-3)
            for _ in range(steps):
                batch = torch.randperm(len(images), generator=generator)[:32]
                functional.cross_entropy(self(images[batch]), targets[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
        return self

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Logits for any number of images."""
        size = max(1, _VALUES_PER_BATCH // images[0].numel())
        return torch.cat([self(batch) for batch in images.split(size)])
