"""Labelled examples of any kind."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

IGNORED = -100  # the label of a position that no loss or measure counts, as in PyTorch's cross-entropy


@dataclass(frozen=True)
class Examples:
    """Rows of a table, series or token ids, as the model takes them.

    Attributes:
        labels: One for each example or, for next-token data, for each position.
        groups: A number for each example's speaker, subject or site, if clients are split by these.
    """

    values: Tensor
    labels: Tensor
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> Self:
        if isinstance(index, Tensor) and index.dtype == torch.int64:  # many times faster than indexing
            values = self.values.index_select(0, index.to(self.values.device))
        else:
            values = self.values[index]
        return type(self)(values, self.labels[index], None if self.groups is None else self.groups[index])

    def __add__(self, other: Self) -> Self:
        return type(self)(torch.cat([self.values, other.values]), torch.cat([self.labels, other.labels]))

    def to(self, device: torch.device) -> Self:
        groups = None if self.groups is None else self.groups.to(device)
        return type(self)(self.values.to(device), self.labels.to(device), groups)

    def inputs(self) -> Tensor:
        """The examples in the space in which triggers work."""
        return self.values

    def floats(self) -> Tensor:
        """`inputs`, under the name by which code for images knows it."""
        return self.inputs()

    def strata(self) -> Tensor:
        """The class by which each example is shared out. Running text has only one."""
        return self.labels if self.labels.ndim == 1 else self.labels.new_zeros(len(self))

    def draw(self, count: int | None, generator: torch.Generator) -> Self:
        """Up to `count` of the examples, in random order."""
        return self[torch.randperm(len(self), generator=generator)[:count]]

    def augmented(self, kind: str, generator: torch.Generator) -> Self:
        """Only images are augmented."""
        return self
