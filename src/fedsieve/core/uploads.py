"""Uploads in the forms that frameworks send, brought into the form of the model's state dict."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from fedsieve.core.layout import Layout

# How `numpy.savez` and Flower's `ArrayRecord` name the arrays of a list.
_POSITIONS = ("arr_{}", "{}")


def as_state_dict(layout: Layout, upload: Any) -> Any:
    """Tensors under the model's names, sharing the upload's memory. What does not fit stays, for the gate to name.

    Arrays may be NumPy's. They may be listed or numbered in state-dict order, or differ from the model's names by
    one prefix.
    """
    if isinstance(upload, list | tuple) and len(upload) == len(layout.by_name):
        upload = dict(zip(layout.names, upload, strict=True))
    if not isinstance(upload, Mapping):
        return upload
    keys = _keys(layout, set(upload))
    return {name: _tensor(upload[key]) for name, key in (keys or {key: key for key in upload}).items()}


def _keys(layout: Layout, keys: set[Any]) -> dict[str, str] | None:
    """The upload's key for each of the model's names, if they differ and can be matched."""
    names = layout.by_name.keys()
    if keys == names or len(keys) != len(names) or not all(isinstance(key, str) for key in keys):
        return None
    if prefix := _prefix(keys, names):
        return {name: prefix + name for name in names}
    if prefix := _prefix(names, keys):
        return {name: name.removeprefix(prefix) for name in names}
    for form in _POSITIONS:
        numbered = [form.format(position) for position in range(len(names))]
        if keys == set(numbered):
            return dict(zip(layout.names, numbered, strict=True))
    return None


def _prefix(longer: Collection[str], shorter: Collection[str]) -> str | None:
    """What turns each of `shorter` into one of `longer`. A common prefix keeps the alphabetical order."""
    prefix = min(longer).removesuffix(min(shorter))
    return prefix if all(prefix + name in longer for name in shorter) else None


def _tensor(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "buif" or value.dtype.itemsize > 8:
        return value
    return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "A", "W", "E"]))
