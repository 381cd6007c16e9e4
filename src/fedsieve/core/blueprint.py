"""The server's one copy of the user's model, from which replicas are made that share all that does not train."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedsieve.core.inputs import Inputs
from fedsieve.core.layout import Layout, tensors_of, unwrapped
from fedsieve.core.outputs import Outputs


@dataclass(frozen=True)
class Blueprint:
    """A model, and how to run it.

    Attributes:
        module: In float32 or better, as it was at construction. It is never run or loaded.
        folds: Its `train` and `eval` compute, as when they fold adapters into frozen weights, so none can be shared.
        calls_eval: False sets inference mode past the layers' own `train` methods, in which some fold
            or cache their weights, out of any gradient's reach.
        shares_front: A recording of the pass gives what the model does, so its frozen front need not run again.
        others: The frozen parameters for which the global weights have other values than the model.
    """

    module: nn.Module
    layout: Layout
    folds: bool
    inputs: Inputs = field(default_factory=lambda: Inputs.of({"": torch.empty(0)}))
    outputs: Outputs = field(default_factory=Outputs)
    calls_eval: bool = True
    shares_front: bool = False
    others: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module) -> "Blueprint":
        layout = Layout(model)
        module = _copied(model, {})
        # Backward hooks serve the clients' training.
        for layer in module.modules():
            layer._backward_hooks.clear()
            layer._backward_pre_hooks.clear()
        module.to(layout.dtype)
        module.requires_grad_(False)
        module.zero_grad()
        module.train()
        return cls(module, layout, _folds(module))

    @cached_property
    def _own(self) -> dict[str, Tensor]:
        return tensors_of(self.module)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The values that replicas begin with, by the model's names. Read only."""
        return {**self._own, **self.others}

    @cached_property
    def still(self) -> list[str]:
        """A name for each parameter that is frozen or stays at home."""
        names = {id(tensor): name for name, tensor in reversed(self._own.items()) if isinstance(tensor, nn.Parameter)}
        moving = {slot.source for slot in self.layout.moving}
        return [name for name in names.values() if name not in moving]

    def built(self) -> nn.Module:
        """A new module. Its buffers are its own, as training mode changes them."""
        values = {id(self._own[name]): self.tensors[name] for name in self.still}
        return _copied(self.module, {key: value.clone() if self.folds else value for key, value in values.items()})

    def without_base(self, layout: Layout, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A copy of global weights to keep. A frozen parameter that is the model's leaves only its type and device."""
        kept = {}
        for name, key in unwrapped(weights).items():
            slot, tensor = layout.by_name[name], weights[key].detach()
            base, wide = self._own[slot.source], torch.promote_types(tensor.dtype, layout.dtype)
            known = slot.frozen and torch.equal(tensor.to(base.device, wide), base.to(wide))
            kept[key] = tensor.new_empty(0) if known else tensor.clone()
        return kept

    def with_base(self, kept: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `without_base`. Read only."""
        slots = {key: self.layout.by_name[name] for name, key in unwrapped(kept).items()}
        left_out = (key for key, slot in slots.items() if slot.frozen and not kept[key].numel())
        return {**kept, **{key: self._own[slots[key].source].to(kept[key]).contiguous() for key in left_out}}

    def others_in(self, layout: Layout, kept: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The frozen parameters that `without_base` had to keep."""
        pairs = ((layout.by_name[name], kept[key]) for name, key in unwrapped(kept).items())
        return {slot.source: t.to(layout.device, layout.dtype) for slot, t in pairs if slot.frozen and t.numel()}


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take tensors that belong to a graph, such as pruned weights and kept activations."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copied(model: nn.Module, shared: Mapping[int, Tensor]) -> nn.Module:
    """A deep copy, in which the parameters of these ids use the memory of these tensors."""
    try:
        with _Detaching():
            return copy.deepcopy(model, {key: nn.Parameter(value.detach(), False) for key, value in shared.items()})
    except Exception as error:
        raise ValueError(
            f"The model cannot be copied ({error}). Pass one that holds no open file, lock or connection."
        ) from error


class _TouchError(Exception):
    pass


class _Untouchable(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Reading an attribute is harmless, and transformers asks for the device.
        uses_tensors = any(isinstance(argument, Tensor) for argument in tree_leaves((args, kwargs)))
        if uses_tensors and getattr(func, "__name__", "") != "__get__":
            raise _TouchError
        return func(*args, **(kwargs or {}))


def _folds(model: nn.Module) -> bool:
    """Whether a change of mode would touch any tensor. It is stopped before it does."""
    shell = _copied(model, {id(parameter): parameter for parameter in model.parameters()})
    try:
        with _Untouchable():
            shell.eval()
            shell.train()
    except _TouchError:
        return True
    return False
