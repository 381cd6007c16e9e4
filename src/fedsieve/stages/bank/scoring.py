"""From raw responses to a score that means the same for every candidate."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

FEWEST = 5
_GAP = 0.002  # how unlikely a response must be, given those below it, to end the null
_FIT_SPREAD = 0.3  # how much honest updates differ in how well a search fits them


def deviations(responses: Tensor, usable: Tensor) -> tuple[Tensor, int]:
    """One candidate's responses in deviations from the honest ones, and how many those are.

    The honest ones are taken to be the lowest third of the `usable`, and all above them up to the
    first wide gap. So up to two thirds may be poisoned without becoming the norm.
    """
    values = np.sort(responses[usable].numpy())
    if len(values) < FEWEST:
        return torch.zeros_like(responses), FEWEST
    size = len(values)
    counts = np.arange(1, size + 1)
    means = values.cumsum() / counts
    spreads = np.sqrt(np.maximum((values**2).cumsum() - counts * means**2, 0) / np.maximum(counts - 1, 1))
    spreads = np.maximum(spreads * np.sqrt(1 + 1 / counts), 1e-5)
    for count in range(max(FEWEST - 1, size // 3), size):
        if values[count] - means[count - 1] > -special.stdtrit(count - 1, _GAP) * spreads[count - 1]:
            size = count
            break
    return (responses - means[size - 1]) / spreads[size - 1], size


def scores(deviations: Tensor, size: int, likeness: Tensor, usual_fit: float) -> Tensor:
    """Standard normal scores, after allowing for what the search itself put into the candidate.

    A candidate answers to the updates that it was fitted to, honest or not, and to others in
    proportion to their `likeness` (a cosine) to those. Only the excess counts.
    """
    likeness = likeness.clamp(0, 1)
    spread = (1 - likeness**2 + (likeness * _FIT_SPREAD * usual_fit) ** 2).sqrt()
    excess = (deviations - likeness * usual_fit) / spread
    # A null of few updates has an uncertain deviation: Student's t.
    tail = special.stdtr(size - 1, -excess.abs().numpy())
    return torch.from_numpy(-special.ndtri(np.maximum(tail, 1e-300))) * excess.sign()


def threshold(false_alarm_rate: float, candidates: int) -> float:
    """The score that an honest update passes on any of the candidates at about this rate."""
    return float(-special.ndtri(false_alarm_rate / candidates))
