"""The model's input, whatever its form, as one tensor with a row for each sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Parts = Mapping[str, Tensor]
Samples = Tensor | Parts

_LARGEST_EXACT = 2**53  # in float64


@dataclass(frozen=True)
class Inputs:
    """Turns rows into the parts that the model takes, and back.

    A plain tensor is the one part named "". One part is its own rows. Several lie flat, side by side, in a type
    that holds them all exactly.

    Attributes:
        shapes, dtypes: Those of each part, for one sample.
    """

    shapes: Mapping[str, torch.Size]
    dtypes: Mapping[str, torch.dtype]

    @classmethod
    def of(cls, parts: Parts) -> "Inputs":
        return cls({name: part.shape[1:] for name, part in parts.items()}, {n: p.dtype for n, p in parts.items()})

    @property
    def main(self) -> str:
        """The part that a trigger would change."""
        if "input_ids" in self.shapes:
            return "input_ids"
        return max(self.shapes, key=lambda name: self.dtypes[name].is_floating_point * self.shapes[name].numel())

    @property
    def tokens(self) -> bool:
        """Whether the main part holds ids."""
        return not self.dtypes[self.main].is_floating_point

    @property
    def images(self) -> bool:
        """Whether the rows are images."""
        return len(self.shapes) == 1 and len(self.shapes[self.main]) == 3 and not self.tokens

    def parts(self, rows: Samples) -> dict[str, Tensor]:
        """The parts of these rows. Gradients flow through those that are floats."""
        if isinstance(rows, Mapping):
            return dict(rows)
        if len(self.shapes) == 1:
            return {self.main: rows}
        pieces = zip(self.shapes, rows.split([shape.numel() for shape in self.shapes.values()], dim=1), strict=True)
        return {name: piece.reshape(len(rows), *self.shapes[name]).to(self.dtypes[name]) for name, piece in pieces}

    def rows(self, parts: Parts) -> Tensor:
        """The inverse of `parts`. If there are several, they must have the shapes of the server's samples."""
        if len(self.shapes) == 1:
            return parts[self.main]
        kinds = {dtype if dtype.is_floating_point else torch.int64 for dtype in self.dtypes.values()}
        dtype = kinds.pop() if len(kinds) == 1 else torch.float64
        return torch.cat([parts[n].reshape(len(parts[n]), s.numel()).to(dtype) for n, s in self.shapes.items()], dim=1)

    def fit(self, other: "Inputs") -> bool:
        """Whether the other's parts can be rows of these inputs."""
        if len(self.shapes) == 1:
            return self.shapes.keys() == other.shapes.keys() and self.tokens == other.tokens
        return self == other

    def __str__(self) -> str:
        shapes = {name: f"({', '.join(['N', *map(str, shape)])})" for name, shape in self.shapes.items()}
        kinds = {name: "floats" if dtype.is_floating_point else "integers" for name, dtype in self.dtypes.items()}
        return ", ".join(f"{name or kinds[name]} of shape {shape}" for name, shape in shapes.items())


def checked(argument: str, given: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """A private copy of the parts of a caller's argument, with its floats in `dtype`."""
    if not isinstance(given, Tensor | Mapping):
        raise TypeError(f"{argument} must be a tensor or a dict of tensors, not {type(given).__name__}.")
    if isinstance(given, Tensor):
        if not given.is_floating_point() and (given.ndim != 2 or given.dtype == torch.bool):
            raise ValueError(
                f"{argument} must be floats, normalised as the model expects, or token ids of shape (N, T), "
                f"but is {given.dtype} of shape {tuple(given.shape)}."
            )
        return {"": _part(argument, given, device, dtype)}
    if not given or not all(isinstance(name, str) and name for name in given):
        raise ValueError(f"The keys of {argument} must be the model's keyword arguments, but are {list(given)}.")
    parts = {name: _part(f"{argument}[{name!r}]", part, device, dtype) for name, part in given.items()}
    if len(set((lengths := {name: len(part) for name, part in parts.items()}).values())) > 1:
        raise ValueError(f"Each part of {argument} must have a row for each sample, but their lengths are {lengths}.")
    return parts


def _part(name: str, given: object, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(
            f"{name} must be a tensor, not {type(given).__name__}. "
            'Call a tokenizer with padding=True and return_tensors="pt".'
        )
    if not given.ndim or not given.numel() or given.is_complex() or given.layout != torch.strided:
        raise ValueError(
            f"{name} must be a dense tensor of real numbers with a row for each sample, "
            f"but is {given.dtype} of shape {tuple(given.shape)}."
        )
    part = given.detach().to(device, dtype if given.is_floating_point() else given.dtype, copy=True).contiguous()
    if not part.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity.")
    if not part.is_floating_point() and part.double().abs().max() >= _LARGEST_EXACT:
        raise ValueError(f"{name} holds integers beyond 2**53. Number the categories from 0.")
    return part
