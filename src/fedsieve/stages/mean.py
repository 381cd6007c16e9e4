"""Federated averaging (McMahan et al., 2017)."""

from dataclasses import dataclass

from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Stage


@dataclass(frozen=True)
class Mean(Stage):
    """The mean of the deltas, weighted by example counts where they are given."""

    caps_counts = False

    def aggregate(self, context: Context, cohort: Cohort) -> Tensor:
        return cohort.mean()
