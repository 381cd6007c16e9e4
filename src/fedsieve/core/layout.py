"""The roles of a model's tensors, and their places in one flat vector."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

WRAPPER_PREFIXES = ("module.", "_orig_mod.")


class Role(IntEnum):
    """What a tensor is, in the order of the flat vector. Fixed tensors have no place in it."""

    PARAMETER = 0
    BUFFER = 1
    VARIANCE = 2
    FIXED = 3  # counters, and masks that hold infinities: the server's own copy always stays


@dataclass(frozen=True)
class Slot:
    """One tensor of the model. Tied tensors share a slot under several names.

    Attributes:
        frozen: A parameter that the model freezes while others train.
        statistic: A normalisation layer's running mean or variance.
    """

    names: tuple[str, ...]
    role: Role
    shape: torch.Size
    dtype: torch.dtype
    span: slice
    frozen: bool
    statistic: bool


def unwrapped(names: Iterable[str]) -> dict[str, str]:
    """Map each name, less the prefixes that DataParallel or torch.compile put on all of them, to itself."""
    table = {name: name for name in names}
    for prefix in WRAPPER_PREFIXES:
        if table and all(name.startswith(prefix) for name in table):
            inner = unwrapped(name.removeprefix(prefix) for name in table)
            return {short: prefix + name for short, name in inner.items()}
    return table


def _role(tensor: Tensor, variances: set[int]) -> Role:
    if not tensor.is_floating_point():
        return Role.FIXED
    if isinstance(tensor, nn.Parameter):
        return Role.PARAMETER
    if id(tensor) in variances:
        return Role.VARIANCE
    return Role.BUFFER if bool((tensor.abs() < 1e30).all()) else Role.FIXED


class Layout:
    """Flattens state dicts by name: parameters first, then float buffers, then running variances.

    Attributes:
        parameters, buffers, variances: Their spans in the vector; `buffers` includes the variances.
        names: The tensors' names, in the order of the state dict.
        dtype: The vector's type, float32 or better.
    """

    def __init__(self, model: nn.Module) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) and module.state_dict() for module in model.modules()):
            raise ValueError(
                "TorchScript hides what the model's layers are. Pass the module that was scripted or traced: "
                "its state dict has the same keys."
            )
        state = model.state_dict(keep_vars=True)
        norms = [module for module in model.modules() if isinstance(module, _NormBase)]
        variances = {id(norm.running_var) for norm in norms}
        statistics = variances | {id(norm.running_mean) for norm in norms}
        # A server may switch off all gradients, which says nothing about what clients train.
        some_train = any(parameter.requires_grad for parameter in model.parameters())
        tied: dict[int, tuple[Tensor, list[str]]] = {}
        for name, key in unwrapped(state).items():
            tensor = state[key]
            if not isinstance(tensor, Tensor) or tensor.is_complex() or nn.parameter.is_lazy(tensor):
                raise ValueError(f"The model's {key!r} is not an initialised tensor of real numbers.")
            tied.setdefault(id(tensor), (tensor, []))[1].append(name)

        self.slots: list[Slot] = []
        self.size = 0
        for tensor, names in sorted(tied.values(), key=lambda entry: _role(entry[0], variances)):
            role, start = _role(tensor, variances), self.size
            self.size += 0 if role is Role.FIXED else tensor.numel()
            frozen = role is Role.PARAMETER and some_train and not tensor.requires_grad
            form = tensor.shape, tensor.dtype, slice(start, self.size)
            self.slots.append(Slot(tuple(names), role, *form, frozen, id(tensor) in statistics))
        self.trainable = [slot for slot in self.slots if slot.role is Role.PARAMETER and not slot.frozen]
        self.frozen = [slot for slot in self.slots if slot.frozen]
        self.moving = [slot for slot in self.slots if slot.role is not Role.FIXED]
        # The weights that map inputs to several outputs: linear layers, convolutions, embeddings.
        self.matrices = [
            slot
            for slot in self.slots
            if slot.role is Role.PARAMETER and len(slot.shape) > 1 and slot.shape[0] > 1 and slot.shape.numel()
        ]
        self.by_name = {name: slot for slot in self.slots for name in slot.names}
        self.names = list(unwrapped(state))
        self.values = sum(slot.shape.numel() for slot in self.by_name.values())

        self.parameters = slice(0, self._end(Role.PARAMETER))
        self.buffers = slice(self.parameters.stop, self.size)
        self.variances = slice(self._end(Role.BUFFER), self.size)
        if not self.parameters.stop:
            raise ValueError("The model has no floating-point parameters.")
        self.device = next(model.parameters()).device
        self.dtype = torch.float64 if any(slot.dtype == torch.float64 for slot in self.slots) else torch.float32

    def _end(self, role: Role) -> int:
        return max((slot.span.stop for slot in self.slots if slot.role <= role), default=0)

    def tensors(self, state: Mapping[str, Tensor]) -> list[Tensor]:
        """The tensors of a checked state dict that have a place in the vector, in its order."""
        keys = unwrapped(state)
        return [state[keys[slot.names[0]]] for slot in self.moving]

    def views(self, vector: Tensor) -> list[Tensor]:
        """The vector's parts, shaped like the tensors of `moving`."""
        return [vector[slot.span].view(slot.shape) for slot in self.moving]

    def flatten(self, state: Mapping[str, Tensor]) -> Tensor:
        """A new vector that holds a checked state dict."""
        vector = torch.empty(self.size, dtype=self.dtype, device=self.device)
        for view, tensor in zip(self.views(vector), self.tensors(state), strict=True):
            view.copy_(tensor.detach())
        return vector

    def unflatten(self, vector: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A new state dict with the keys, types, devices and fixed tensors of `like`."""
        state = {}
        for name, key in unwrapped(like).items():
            slot, old = self.by_name[name], like[key]
            if slot.role is Role.FIXED:
                state[key] = old.clone()
            else:
                largest = min(torch.finfo(old.dtype).max, torch.finfo(vector.dtype).max)
                state[key] = vector[slot.span].view(slot.shape).clamp(-largest, largest).to(old)
        return state

    def refrozen(self, vector: Tensor, original: Tensor | None = None) -> Tensor:
        """The vector, with its frozen parameters put back to those of `original`, or for a delta to zero."""
        for slot in self.frozen:
            vector[slot.span] = 0 if original is None else original[slot.span]
        return vector

    def signature(self) -> dict[str, list[int]]:
        """Names and shapes, by which stored state recognises its model."""
        return {name: list(slot.shape) for name, slot in self.by_name.items()}
