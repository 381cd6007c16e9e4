"""The roles of a model's tensors, and their places in one flat vector."""

import copy
import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedsieve.core.adapters import peft_names

WRAPPER_PREFIXES = ("module.", "_orig_mod.")
TABLES = (nn.Embedding, nn.EmbeddingBag)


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
        names: Those under which it travels.
        source: Its first name in the model's own state dict.
        frozen: A parameter of a whole state dict that the model freezes while others train. Its span is empty.
        table: The weight of an embedding, whose rows stand for inputs.
        statistic: A normalisation layer's running mean or variance.
    """

    names: tuple[str, ...]
    role: Role
    shape: torch.Size
    dtype: torch.dtype
    span: slice
    frozen: bool
    statistic: bool
    table: bool
    source: str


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


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's live tensors by name."""
    state = model.state_dict(keep_vars=True)
    return {name: state[key] for name, key in unwrapped(state).items()}


def frozen_names(model: nn.Module) -> list[str]:
    """The names of the parameters that the model freezes while others train."""
    # A server may switch off all gradients, which says nothing about what clients train.
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return []
    tensors = tensors_of(model).items()
    return [name for name, tensor in tensors if isinstance(tensor, nn.Parameter) and not tensor.requires_grad]


def _slots(model: nn.Module, state: Mapping[str, Tensor]) -> list[Slot]:
    """All of the model's tensors in the order of their roles, as yet with no place."""
    if any(isinstance(module, torch.jit.ScriptModule) and module.state_dict() for module in model.modules()):
        raise ValueError(
            "TorchScript hides what the model's layers are. Pass the module that was scripted or traced: "
            "its state dict has the same keys."
        )
    norms = [module for module in model.modules() if isinstance(module, _NormBase)]
    variances = {id(norm.running_var) for norm in norms}
    statistics = variances | {id(norm.running_mean) for norm in norms}
    tables = {id(weight) for layer in model.modules() if isinstance(layer, TABLES) for weight in layer.parameters()}
    slots: dict[int, Slot] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_complex() or nn.parameter.is_lazy(tensor):
            raise ValueError(f"The model's {name!r} is not an initialised tensor of real numbers.")
        form = _role(tensor, variances), tensor.shape, tensor.dtype, slice(0, 0)
        slot = slots.get(id(tensor)) or Slot((), *form, False, id(tensor) in statistics, id(tensor) in tables, name)
        slots[id(tensor)] = replace(slot, names=(*slot.names, name))
    return sorted(slots.values(), key=lambda slot: slot.role)


class Layout:
    """The tensors that travel between server and clients: the whole state dict, or a `part` of it.

    Flattens them by name: parameters first, then float buffers, then running variances.

    Attributes:
        slots, by_name, values: All that travel, and how many numbers an upload holds.
        moving: Those that have a place in the vector. `trainable` has the parameters among them.
        matrices: The trainable weights that map inputs to outputs: linear layers, convolutions, embeddings.
        parameters, buffers, variances: Their spans in the vector; `buffers` includes the variances.
        names: The tensors' names, in the order of the state dict.
        partial: Whether some of the model's tensors stay at home.
        dtype: The vector's type, float32 or better.
    """

    def __init__(self, model: nn.Module) -> None:
        state = tensors_of(model)
        self._all, self._all_names = _slots(model, state), list(state)
        if not any(slot.role is Role.PARAMETER and slot.shape.numel() for slot in self._all):
            raise ValueError("The model has no floating-point parameters.")
        self._known = {name: slot for slot in self._all for name in slot.names}
        self._known |= {key: self._known[name] for key, name in peft_names(model, self._known).items()}
        self.device = next(model.parameters()).device
        self.dtype = torch.float64 if any(slot.dtype == torch.float64 for slot in self._all) else torch.float32
        self._arrange(self._all, self._all_names, frozen_names(model))

    def source_of(self, key: str) -> str | None:
        """The model's first name for the tensor that a key stands for, whether it travels or not."""
        return self._known[key].source if key in self._known else None

    def part(self, keys: Iterable[str], frozen: Collection[str]) -> "Layout":
        """The layout in which these keys travel. If they cover all parameters, the `frozen` ones stay as they are."""
        names, found = unwrapped(keys), dict[str, list[str]]()
        for name, key in names.items():
            if not (slot := self._known.get(key) or self._known.get(name)):
                nearest = difflib.get_close_matches(name, self._known, n=1, cutoff=0)[0]
                raise ValueError(f"it has {key!r}, which the model has not; the nearest is {nearest!r}")
            found.setdefault(slot.source, []).append(name)
        parameters = [slot for slot in self._all if slot.role is Role.PARAMETER]
        if not any(slot.source in found and slot.shape.numel() for slot in parameters):
            raise ValueError("it holds none of the model's parameters" if names else "it is empty")
        layout = copy.copy(self)
        slots = [replace(slot, names=tuple(sorted(found[slot.source]))) for slot in self._all if slot.source in found]
        # Who sends a part has chosen what trains, whatever the server's own model says.
        frozen = frozen if all(slot.source in found for slot in parameters) else ()
        if names.keys() == set(self._all_names):
            layout._arrange(self._all, self._all_names, frozen)
        else:
            layout._arrange(slots, list(names), frozen)
        return layout

    def _arrange(self, slots: list[Slot], names: list[str], frozen_sources: Collection[str]) -> None:
        self.slots: list[Slot] = []
        self.size, still = 0, set(frozen_sources)
        for slot in slots:
            start, frozen = self.size, slot.source in still
            self.size += 0 if frozen or slot.role is Role.FIXED else slot.shape.numel()
            self.slots.append(replace(slot, span=slice(start, self.size), frozen=frozen))
        self.frozen = [slot for slot in self.slots if slot.frozen]
        self.moving = [slot for slot in self.slots if slot.role is not Role.FIXED and not slot.frozen]
        self.trainable = [slot for slot in self.moving if slot.role is Role.PARAMETER]
        # Class tokens and position codes have a first axis of 1, and more axes than a layer with one output.
        shaped = (slot for slot in self.trainable if len(slot.shape) > 1 and slot.shape.numel())
        self.matrices = [slot for slot in shaped if slot.shape[0] > 1 or len(slot.shape) == 2]
        self.by_name = {name: slot for slot in self.slots for name in slot.names}
        self.names = names
        self.partial = len(slots) < len(self._all)
        self.values = sum(slot.shape.numel() for slot in self.by_name.values())
        self.parameters = slice(0, self._end(Role.PARAMETER))
        self.buffers = slice(self.parameters.stop, self.size)
        self.variances = slice(self._end(Role.BUFFER), self.size)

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
        """A new state dict with the keys, types, devices, and fixed and frozen tensors of `like`."""
        state = {}
        for name, key in unwrapped(like).items():
            slot, old = self.by_name[name], like[key]
            if slot.role is Role.FIXED or slot.frozen:
                state[key] = old.clone()
            else:
                largest = min(torch.finfo(old.dtype).max, torch.finfo(vector.dtype).max)
                state[key] = vector[slot.span].view(slot.shape).clamp(-largest, largest).to(old)
        return state

    def signature(self) -> dict[str, list[int]]:
        """The whole model's names and shapes, by which stored state recognises it."""
        return {name: list(slot.shape) for slot in self._all for name in slot.names}

    def contents(self) -> dict[str, list[str]]:
        """What travels, what of that is frozen, and what the vector holds, as state keeps it."""
        frozen, vector = ([slot.source for slot in slots] for slots in (self.frozen, self.moving))
        return {"keys": self.names, "frozen": frozen, "vector": vector}
