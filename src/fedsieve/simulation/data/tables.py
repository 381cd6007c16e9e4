"""Tables as a model's input: numeric columns standardised, and categorical ones one-hot."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsieve.core.names import unknown
from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.notes import listed, warn
from fedsieve.simulation.data.sheets import Sheet

_MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class Column:
    """How a column is encoded: one-hot if it has `categories`, or else less `mean`, over `deviation`."""

    name: str
    categories: tuple[str, ...] = ()
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def fitted(cls, name: str, cells: np.ndarray) -> "Column":
        if cells.dtype != object:
            known = cells[~np.isnan(cells)]
            if np.isinf(known).any():
                raise ValueError(f"column {name!r} holds an infinite number")
            if not len(known):
                return cls(name)
            return cls(name, mean=float(known.mean()), deviation=float(known.std()) if np.ptp(known) else 1.0)
        if len(categories := sorted(set(cells) - {""})) > _MOST_CATEGORIES:
            raise ValueError(
                f"column {name!r} has {len(categories):,} different words, too many for categories. "
                "Name it in data.text if it is the text to learn from, or else list it in data.ignore"
            )
        return cls(name, tuple(categories) or ("",))

    @property
    def features(self) -> list[str]:
        """The names of the model's inputs that it becomes."""
        return [f"{self.name}={category}" for category in self.categories] or [self.name]

    def encoded(self, cells: np.ndarray) -> Tensor:
        """An empty cell, or a category that training never saw, gives zeros."""
        if self.categories:
            places = {category: place for place, category in enumerate(self.categories)}
            codes = torch.tensor([places.get(cell, -1) for cell in cells])
            return (codes[:, None] == torch.arange(len(places))).float()
        return torch.from_numpy((cells - self.mean) / self.deviation).float().nan_to_num()[:, None]


@dataclass(frozen=True, kw_only=True)
class Table(Dataset):
    columns: list[Column]

    def names(self) -> dict[str, Any]:
        return super().names() | {"columns": [name for column in self.columns for name in column.features]}

    def find(self, name: str) -> tuple[Column, slice]:
        """A column, and its place among the model's inputs."""
        start = 0
        for column in self.columns:
            if column.name.lower() == name.lower():
                return column, slice(start, start + len(column.features))
            start += len(column.features)
        raise ValueError(unknown("column", name, [column.name for column in self.columns]))


def encoded(train: Sheet, test: Sheet) -> tuple[list[Column], Tensor, Tensor]:
    """The columns as the training rows define them, and both splits' inputs."""
    if not train:
        raise ValueError("it has no column to learn from")
    for name, cells in train.items():
        if name not in test or test[name].dtype != cells.dtype:
            raise ValueError(
                f"the test file has no column {name!r} of {'words' if cells.dtype == object else 'numbers'}"
            )
    gaps = {name: _empty(cells) + _empty(test[name]) for name, cells in train.items()}
    if gappy := [name for name, count in gaps.items() if count]:
        warn(f"{sum(gaps.values()):,} empty cells in {listed(gappy)} count as the column's mean, or as no category.")
    columns = [Column.fitted(name, cells) for name, cells in train.items()]
    inputs = [torch.cat([column.encoded(part[column.name]) for column in columns], dim=1) for part in (train, test)]
    return columns, inputs[0], inputs[1]


def _empty(cells: np.ndarray) -> int:
    return int((cells == "" if cells.dtype == object else np.isnan(cells)).sum())
