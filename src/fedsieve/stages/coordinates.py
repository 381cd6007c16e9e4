"""The coordinate-wise median and trimmed mean (Yin et al., 2018). Both ignore example counts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Stage, require


@dataclass(frozen=True)
class Median(Stage):
    """Each coordinate's middle value, or the mean of its two middle values."""

    caps_counts = False

    def aggregate(self, context: Context, cohort: Cohort) -> Tensor:
        return _inner_mean(context, cohort, (len(cohort) - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean(Stage):
    """Each coordinate's mean, less ⌊share · n⌋ values at each end."""

    caps_counts = False

    share: float = 0.2

    def __post_init__(self) -> None:
        require(0 <= self.share < 0.5, "share", self.share, "at least 0 and under 0.5")

    def aggregate(self, context: Context, cohort: Cohort) -> Tensor:
        return _inner_mean(context, cohort, int(self.share * len(cohort)))


def _inner_mean(context: Context, cohort: Cohort, cut: int) -> Tensor:
    delta = torch.empty_like(context.sent)
    for span, block in cohort.blocks():
        if block.is_cpu:  # NumPy transposes and sorts several times faster than PyTorch
            columns = torch.from_numpy(block.numpy().T.copy())
            columns.numpy().sort()
        else:
            columns = block.T.sort().values
        delta[span] = columns[:, cut : len(cohort) - cut].mean(dim=1)
    return delta
