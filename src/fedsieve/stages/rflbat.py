"""RFLBAT (Wang et al., 2022)."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from fedsieve.core import geometry
from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Findings, Stage
from fedsieve.core.verdict import Decision, Verdict

_MOST_CLUSTERS = 9
_REFERENCE_SETS = 5


def central(points: np.ndarray, factor: float) -> np.ndarray:
    """Which points' summed distance to the others is under `factor` times the median one.

    >>> central(np.array([[0], [1], [2], [3], [100]]), 3).tolist()
    [True, True, True, True, False]
    """
    sums = cdist(points, points).sum(axis=1)
    return (sums < factor * np.median(sums)) | (sums == 0)


@dataclass(frozen=True)
class RFLBAT(Stage):
    """In two principal components: drops outliers, keeps the cluster whose members are least alike, drops again."""

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        if len(cohort) < 3:
            return {}
        gram = cohort.gram()
        powers, axes = torch.linalg.eigh(gram - gram.mean(dim=0) - gram.mean(dim=1, keepdim=True) + gram.mean())
        powers = powers.where(powers > 1e-12 * gram.trace(), 0)  # identical updates differ by rounding
        points = (axes[:, -2:] * powers[-2:].sqrt()).numpy()

        near = np.flatnonzero(central(points, 10))
        labels = _clusters(points[near], int(torch.randint(2**31, (), generator=context.generator())))
        similar = geometry.cosines(gram).numpy()
        clusters = [near[labels == label] for label in np.unique(labels)]
        chosen = min(clusters, key=lambda c: np.median(similar[np.ix_(c, c)].mean(axis=1)) if len(c) > 1 else 1)
        kept = chosen[central(points[chosen], 4)]
        outside = Verdict(Decision.REJECTED, f"It is not in the core of the most varied of {len(clusters)} clusters.")
        return {client: outside for position, client in enumerate(cohort) if position not in kept}


def _clusters(points: np.ndarray, seed: int) -> np.ndarray:
    """K-means, with the number of clusters that the gap statistic (Tibshirani et al., 2001) picks."""

    def fitted(data: np.ndarray, count: int) -> KMeans:
        return KMeans(count, n_init=1, random_state=seed).fit(data)

    scaled = ((points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-300)).round(9)
    references = np.random.default_rng(seed).random((_REFERENCE_SETS, *points.shape))
    best, last_gap = 1, -np.inf
    for count in range(1, min(_MOST_CLUSTERS, len(np.unique(scaled, axis=0)), len(points) - 1) + 1):
        expected = np.log([fitted(reference, count).inertia_ for reference in references])
        gap = expected.mean() - np.log(fitted(scaled, count).inertia_ + 1e-12)
        if last_gap >= gap - expected.std() * np.sqrt(1 + 1 / _REFERENCE_SETS):
            break
        best, last_gap = count, gap
    return fitted(points, best).labels_
