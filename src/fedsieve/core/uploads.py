"""Uploads in the forms that frameworks send, brought into the form of the model's state dict."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsieve.core.layout import Layout

# How `numpy.savez` and Flower's `ArrayRecord` name the arrays of a list.
_POSITIONS = ("arr_{}", "{}")


class Completed(dict[str, Tensor]):
    """A whole state dict that was filled out from an adapter. In a round in which a part travels, that counts."""

    def __init__(self, whole: Mapping[str, Tensor], adapter: Mapping[str, Tensor]) -> None:
        super().__init__(whole)
        self.adapter = adapter


def as_state_dict(layout: Layout, upload: Any) -> Any:
    """Tensors under the model's names, sharing the upload's memory. What does not fit stays, for the gate to name.

    Arrays may be NumPy's. They may be listed or numbered in state-dict order, or differ from the model's names by
    one prefix. A part may have peft's names for the model's, or the reverse.
    """
    if layout.partial and isinstance(upload, Completed):
        upload = upload.adapter
    if isinstance(upload, list | tuple) and len(upload) == len(layout.by_name):
        upload = dict(zip(layout.names, upload, strict=True))
    if not isinstance(upload, Mapping):
        return upload
    keys = _keys(layout, set(upload))
    return {name: _tensor(upload[key]) for name, key in (keys or {key: key for key in upload}).items()}


def _keys(layout: Layout, keys: set[Any]) -> dict[str, str] | None:
    """The upload's key for each of the model's names, if they differ and can be matched."""
    names = layout.by_name.keys()
    if keys == names or not all(isinstance(key, str) for key in keys):
        return None
    if layout.partial and (synonyms := _synonyms(layout, keys)):
        return synonyms
    if len(keys) != len(names):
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


def _synonyms(layout: Layout, keys: set[str]) -> dict[str, str] | None:
    """The same, if the keys are other names for just the tensors that travel."""
    sources = {layout.source_of(key): key for key in keys}
    if len(sources) < len(keys) or sources.keys() != {slot.source for slot in layout.slots}:
        return None
    return {name: sources[slot.source] for name, slot in layout.by_name.items()}


def _prefix(longer: Collection[str], shorter: Collection[str]) -> str | None:
    """What turns each of `shorter` into one of `longer`. A common prefix keeps the alphabetical order."""
    prefix = min(longer).removesuffix(min(shorter))
    return prefix if all(prefix + name in longer for name in shorter) else None


def _tensor(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "buif" or value.dtype.itemsize > 8:
        return value
    return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "A", "W", "E"]))
