"""Attackers who see the round's honest updates, and compute their own from them.

The papers' formulas are applied to updates. Deviations are taken off: that looks the same, and does more harm.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import torch
from pydantic import FiniteFloat
from torch import Tensor
from torch.nn import functional

from fedsieve.simulation.attacks.methods.accuracy.base import Factor, Forgery


def _deviation(honest: Tensor) -> Tensor:
    return honest.std(dim=0, correction=min(1, len(honest) - 1))


@dataclass
class Noise(Forgery):
    """Gaussian noise, each attacker's own, `length` times as long as the median honest update."""

    length: Factor = 10.0

    def forged(self, honest: Tensor) -> Tensor:
        noise = torch.randn(honest.shape[1], generator=self.generator).to(honest)
        return self.length * honest.norm(dim=1).quantile(0.5) * noise / noise.norm()


def alie_z(clients: int, attackers: int) -> float:
    """The deviation beyond which enough honest values lie to give the attackers a majority.

    >>> round(alie_z(50, 24), 2)
    1.75
    """
    supporters = max(1, clients // 2 + 1 - attackers)
    return NormalDist().inv_cdf(max(0.5, 1 - supporters / clients))


@dataclass
class ALIE(Forgery):
    """A Little Is Enough (Baruch et al., 2019): the honest mean, moved by `z` deviations in every coordinate."""

    z: FiniteFloat | None = None

    def forged(self, honest: Tensor) -> Tensor:
        z = alie_z(self.plot.scenario.federation.per_round, self.plot.attackers) if self.z is None else self.z
        return honest.mean(dim=0) - z * _deviation(honest)


@dataclass
class IPM(Forgery):
    """Inner product manipulation (Xie et al., 2019): the honest mean, backwards and times `epsilon`."""

    epsilon: Factor = 10.0

    def forged(self, honest: Tensor) -> Tensor:
        return -self.epsilon * honest.mean(dim=0)


@dataclass
class MinMax(Forgery):
    """Shejwalkar and Houmansadr, 2021: the honest mean, moved along `perturbation`.

    It goes as far as it can while no honest update is farther from it than the farthest two are from each other.
    """

    perturbation: Literal["std", "unit", "sign"] = "std"

    def forged(self, honest: Tensor) -> Tensor:
        mean = honest.mean(dim=0)
        towards = {"std": -_deviation(honest), "unit": -mean, "sign": -mean.sign()}[self.perturbation]
        direction, offsets = functional.normalize(towards, dim=0), honest - mean
        diameter = torch.cdist(offsets, offsets).max()
        # Where the ray leaves the ball of that radius around each honest update.
        along = offsets @ direction
        exits = along + (along.square() + diameter.square() - offsets.square().sum(dim=1)).clamp(min=0).sqrt()
        return mean + exits.min() * direction
