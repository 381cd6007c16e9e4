"""The validation gate. Each check returns a clause that names the fault, or None."""

import math
import reprlib
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fedsieve.core.layout import Layout, Role, Slot, unwrapped
from fedsieve.core.uploads import as_state_dict

# Far beyond any trained weight, and small enough that sums of squares fit in float32.
LARGEST_VALUE = 1e12
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_quoted = reprlib.Repr()
_quoted.maxstring = 200


def upload_fault(layout: Layout, uploads: Mapping[Any, object], client: object) -> str | None:
    """What keeps a client's upload from being loaded, or from being a state dict of this model."""
    try:
        # Reading every value here keeps a lazy state dict's errors from ending the round.
        state = as_state_dict(layout, uploads[client])
    except Exception as error:
        # The message may quote the client, so it is cut short and its control characters are escaped.
        return repr(str(error)[:300])[1:-1].replace("\\'", "'") or type(error).__name__
    if isinstance(state, list | tuple):
        whole = "the broadcast" if layout.partial else "the model's state dict"
        return f"it is a {type(state).__name__} of {len(state)}, but {whole} has {len(layout.by_name)}"
    return weights_fault(layout, state)


def form_fault(state: object) -> str | None:
    """What keeps `state` from being a state dict of any model."""
    if not isinstance(state, Mapping):
        return f"it is a {type(state).__name__}, not a state dict"
    if not all(isinstance(key, str) for key in state):
        return "it has a key that is not a string"
    return None


def weights_fault(layout: Layout, state: Any) -> str | None:
    """What keeps `state` from holding exactly the tensors that travel."""
    if fault := form_fault(state):
        return fault
    keys = unwrapped(state)
    extra = sorted(keys[name] for name in keys.keys() - layout.by_name.keys())
    if missing := [name for name in layout.by_name if name not in keys]:
        return f"it lacks {_listed(missing)}; it has {_listed(extra or list(state)) or 'no keys'}"
    if extra:
        return f"it has {_listed(extra)}, which the {'broadcast' if layout.partial else 'model'} has not"
    for slot in layout.slots:
        tensors = [state[keys[name]] for name in slot.names]
        for name, tensor in zip(slot.names, tensors, strict=True):
            if fault := _tensor_fault(slot, tensor):
                return f"{name!r} {fault}"
        if slot.role is not Role.FIXED and not all(torch.equal(t.to(tensors[0]), tensors[0]) for t in tensors[1:]):
            return f"the tied tensors {_listed(list(slot.names))} differ"
    return None


def layout_of(model: Layout, weights: Mapping[str, Tensor], frozen: Collection[str]) -> Layout:
    """The layout in which global weights travel. Raises ValueError, with such a clause, if they do not fit."""
    if fault := form_fault(weights) or weights_fault(layout := model.part(weights, frozen), weights):
        raise ValueError(fault)
    return layout


def moved_frozen(layout: Layout, upload: object, sent: Mapping[str, Tensor]) -> str | None:
    """A frozen parameter that a valid upload moves by more than rounding. `sent` has them by the model's names."""
    state = as_state_dict(layout, upload)
    keys = unwrapped(state)
    tensors = ((slot, state[keys[slot.names[0]]]) for slot in layout.frozen)
    return next((slot.names[0] for slot, own in tensors if not torch.equal(own, sent[slot.source].to(own))), None)


def count_fault(count: object) -> str | None:
    """What keeps `count` from being a number of examples."""
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item()
    if isinstance(count, bool) or not isinstance(count, Real):
        return "its example count is missing or not a number"
    if count <= 0 or not count < 1e300:
        return "its example count is not a positive, finite number"
    return None


def _listed(names: list[str]) -> str:
    shown = ", ".join(_quoted.repr(name) for name in names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def _tensor_fault(slot: Slot, tensor: object) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return "is not a plain dense tensor"
    if tensor.shape != slot.shape:
        return f"has shape {_quoted.repr(tuple(tensor.shape))}, not {tuple(slot.shape)}"
    if tensor.dtype not in _FLOATS and (slot.dtype.is_floating_point or tensor.is_complex()):
        return f"has type {tensor.dtype}, not {slot.dtype}"
    is_mask = slot.role is Role.FIXED and slot.dtype.is_floating_point
    if is_mask or tensor.dtype not in _FLOATS or not tensor.numel():
        return None
    low, high = (float(end) for end in torch.aminmax(tensor.detach()))
    if not (math.isfinite(low) and math.isfinite(high)):
        return "holds NaN or infinity"
    limit = min(LARGEST_VALUE, torch.finfo(slot.dtype).max) if slot.dtype.is_floating_point else LARGEST_VALUE
    if max(-low, high) > limit:
        return f"holds a value of size {max(-low, high):.3g}, beyond the limit of {limit:.3g}"
    if slot.role is Role.VARIANCE and low < 0:
        return "holds a negative running variance; a likely cause is a difference sent in place of a model"
    return None
