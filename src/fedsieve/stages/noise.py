"""Gaussian noise on the global model (Sun et al., 2019; Nguyen et al., 2022)."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Findings, Stage, require


@dataclass(frozen=True)
class Noise(Stage):
    """Adds noise to the parameters, unless no client changed them.

    Attributes:
        relative: Multiply `deviation` by the median length of all valid updates, as FLAME does.
    """

    deviation: float
    relative: bool = False

    def __post_init__(self) -> None:
        require(self.deviation >= 0, "noise", self.deviation, "0 or more")

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        context.state["unit"] = statistics.median(map(cohort.norm, cohort)) if self.relative else 1.0
        return {}

    def finalize(self, context: Context, cohort: Cohort, weights: Tensor) -> Tensor:
        if any(map(cohort.norm, cohort)):
            parameters = weights[context.server.layout.parameters]
            noise = torch.randn(len(parameters), generator=context.generator()).to(weights)
            parameters.add_(noise, alpha=self.deviation * context.state["unit"])
        return weights
