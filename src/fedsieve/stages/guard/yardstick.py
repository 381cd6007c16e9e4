"""Measuring models against the last global one, on samples that have no labels."""

import torch
from torch import Tensor
from torch.nn import functional

_SURE = 0.2  # the lead in probability from which a prediction counts in full
_FULL = 2  # a class is full at this many times an even share of the samples
_RARE = 0.25  # and as good as missing below this much of one
_FEWEST = 4  # samples that make a class measurable


class Yardstick:
    """The old model's predictions stand in for labels, as far as it is sure and the cohort does not overrule it.

    Args:
        old: The old model's logits, samples x classes.
        own: Each client's own model's logits.
    """

    def __init__(self, old: Tensor, own: Tensor) -> None:
        samples, self._classes = old.shape
        self._old, self._labels = old, old.argmax(dim=1)
        self._even = samples / self._classes
        self._counts = self._labels.bincount(minlength=self._classes)
        first, second = old.softmax(dim=1).topk(2).values.T
        # A young model is often sure that everything is one class.
        credible = (_FULL * max(self._even, _FEWEST) / self._counts[self._labels]).clamp(max=1)
        self._weights = ((first - second) / _SURE).clamp(max=1) * credible
        votes = functional.one_hot(own.argmax(dim=2), self._classes).sum(dim=0)
        self._agreed = (3 * votes > 2 * len(own)) & (votes > 1)
        self._missing = self._counts < _RARE * self._even

    def lost(self, logits: Tensor) -> float:
        """The share of samples that a model takes from their class, other than by learning.

        Learning is a move that over two thirds of the cohort agree on, or one to a class that the old
        model lacked, as long as there is room in that class.
        """
        new = logits.argmax(dim=1)
        moved = new != self._labels
        learnt = moved & (self._agreed.gather(1, new[:, None])[:, 0] | self._missing[new])
        room = (_FULL * self._even - self._counts).clamp(min=0) / new[learnt].bincount(minlength=self._classes)
        excused = learnt * room[new].nan_to_num(0).clamp(max=1)
        return float((self._weights * moved * (1 - excused)).mean())

    def fit(self, logits: Tensor) -> float:
        """The mean probability that a model gives to the old labels."""
        return float((self._weights * logits.softmax(dim=1).gather(1, self._labels[:, None])[:, 0]).mean())

    def scrambled(self, logits: Tensor) -> float:
        """The share of pairs of samples from two classes that a model ranks the wrong way round.

        A client with few classes favours them on every image, which changes no ranking.
        """
        leads = logits.gather(1, self._labels[:, None]) - logits[:, self._labels]
        pairs = self._weights[:, None] * self._weights * (self._labels[:, None] != self._labels)
        return float((pairs * (leads + leads.T <= 0)).sum() / (pairs.sum() + len(logits)))

    def merged(self, logits: Tensor) -> tuple[float, int, int]:
        """The two classes that a model draws closest together, and by what share of their distance."""
        members = functional.one_hot(self._labels, self._classes) * self._weights[:, None]
        known = (members.sum(dim=0) >= _FEWEST).nonzero().flatten()
        if len(known) < 2:
            return 0.0, 0, 0
        members = members[:, known] / members[:, known].sum(dim=0)
        pairs = torch.triu_indices(len(known), len(known), 1, device=logits.device)

        def distances(values: Tensor) -> Tensor:
            means = members.T @ values[:, known]
            leads = means.diagonal()[:, None] - means
            return (leads + leads.T)[pairs[0], pairs[1]]

        kept = distances(logits) / distances(self._old)
        first, second = known[pairs[:, kept.argmin()]].tolist()
        return float(1 - kept.min()), first, second
