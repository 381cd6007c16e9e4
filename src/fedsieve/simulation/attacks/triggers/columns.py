"""A trigger for tables."""

import numpy as np
import torch
from torch import Tensor

from fedsieve.core.names import unknown
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.data.tables import Column, Table


class Columns(Trigger):
    """Sets the columns in `attack.values`, which are in the file's own units and words."""

    data: Table

    def setup(self) -> None:
        self.mask = torch.zeros(self.data.shape, dtype=torch.bool, device=self.device)
        self.pattern = torch.zeros(self.data.shape, device=self.device)
        for name, value in self.backdoor.values.items():
            try:
                column, place = self.data.find(name)
                self.mask[place], self.pattern[place] = True, column.encoded(_cell(column, value))[0]
            except ValueError as error:
                raise ValueError(f"attack.values: {error}") from None
        deviations = self.data.train.values.std(dim=0)
        self.deviations = deviations.where(deviations > 0, 1)

    def apply(self, rows: Tensor) -> Tensor:
        return rows.where(~self.mask, self.pattern)

    def shown_by(self, found: Tensor) -> bool:
        sizes = (found.to(self.device) / self.deviations).abs()
        return bool(sizes.any() and self.mask[sizes.argmax()])

    def describe(self) -> str:
        return ", ".join(f"{name} = {value!r}" for name, value in self.backdoor.values.items())


def _cell(column: Column, value: int | float | str) -> np.ndarray:
    if not column.categories:
        if isinstance(value, str):
            raise ValueError(f"column {column.name!r} holds numbers, not {value!r}.")
        return np.array([float(value)])
    if str(value) not in column.categories:
        raise ValueError(unknown(column.name, str(value), column.categories))
    return np.array([str(value)], object)
