"""Measuring models against the last global one, on samples that have no labels."""

import math
import statistics

import torch
from torch import Tensor
from torch.nn import functional

_SURE = 0.2  # the lead in probability from which a prediction counts in full
_FULL = 2  # a class is full at this many times an even share of the samples
_FEWEST = 3  # sure samples that make a class known
_TAUGHT = 0.25  # of an even share of the samples
_CLEAR, _LEAST_CLOSED = 6, 0.12  # a gap is clearly closed by this many of the cohort's spreads, and this share more


def information(logits: Tensor) -> tuple[float, float]:
    """How much a model's outputs say about the sample, and how evenly they use the classes; both from 0 to 1."""
    probabilities = logits.softmax(dim=1)
    overall, single = (torch.special.entr(p).sum(dim=-1).mean() for p in (probabilities.mean(dim=0), probabilities))
    most = math.log(logits.shape[1])
    return float(overall - single) / most, float(overall) / most


class Yardstick:
    """The old model's predictions stand in for labels, as far as it is sure and the cohort does not overrule it.

    Args:
        old: The old model's logits, samples x classes.
        own: Each client's own model's logits.

    Attributes:
        coverage: The share of classes that the old model knows.
        own_losses: What each client's own model has `lost`.
        usual_loss: Their median. It grows with how much the clients' data differ.
    """

    def __init__(self, old: Tensor, own: Tensor) -> None:
        samples, self._classes = old.shape
        self._old, self._own, self._labels = old, own, old.argmax(dim=1)
        self._even = samples / self._classes
        self._counts = self._labels.bincount(minlength=self._classes)
        first, second = old.softmax(dim=1).topk(2).values.T
        # A young model is often sure that everything is one of a few classes.
        credible = (_FULL * max(self._even, _FEWEST) / self._counts[self._labels]).clamp(max=1)
        self._weights = ((first - second) / _SURE).clamp(max=1) * credible
        self._members = functional.one_hot(self._labels, self._classes) * self._weights[:, None]
        self._missing = self._members.sum(dim=0) < min(_FEWEST, self._even / 2)
        self.coverage = 1 - float(self._missing.float().mean())
        self._given = own.argmax(dim=2, keepdim=True) == torch.arange(self._classes, device=own.device)
        votes = self._given.sum(dim=0)
        self._agreed = (3 * votes > 2 * len(own)) & (votes > 1)
        self.own_losses = [self.lost(logits) for logits in own]
        self.usual_loss = statistics.median_low(self.own_losses)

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

    def keepers(self) -> Tensor:
        """Which clients teach a class that is not full, and that the rest of the cohort forgets."""
        old, own = self._old.softmax(dim=1).sum(dim=0), self._own.softmax(dim=2).sum(dim=1)
        teaching = own > old + _TAUGHT * self._even
        few = teaching.sum(dim=0) <= max(1, len(own) // 5)
        rare = few & (own.median(dim=0).values < old) & (old < _FULL * self._even)
        return (teaching & rare).any(dim=1)

    def scrambled(self) -> Tensor:
        """For each client, the share of pairs of samples from two classes that it ranks the wrong way round.

        A client with few classes favours them on every image, which changes no ranking.
        """
        pairs = self._weights[:, None] * self._weights * (self._labels[:, None] != self._labels)
        leads = (logits.gather(1, self._labels[:, None]) - logits[:, self._labels] for logits in self._own)
        return torch.stack([(pairs * (lead + lead.T <= 0)).sum() for lead in leads]) / (pairs.sum() + len(pairs))

    def merged(self) -> tuple[Tensor, Tensor, list[tuple[int, int]]]:
        """For each client and pair of classes, from 0 to 1 and beyond the cohort's median: how clearly it closes the
        gap between them, and the share of the first's samples that it moves to the second. Then the pairs.

        A client that only lacks a class leaves the gap, and one that is rich in a class takes from several.
        """
        known = (self._counts >= _FEWEST).nonzero().flatten()
        if len(known) < 2:
            return self._old[:0], self._old[:0], []
        sizes = self._members[:, known].sum(dim=0)
        means = (self._members[:, known] / sizes.clamp(min=1e-9)).T

        def gaps(logits: Tensor) -> Tensor:
            by_class = means @ logits[..., known]
            leads = by_class.diagonal(dim1=-2, dim2=-1)[..., None] - by_class
            return leads + leads.mT

        first, second = (~torch.eye(len(known), dtype=torch.bool, device=known.device)).nonzero().T
        closed = (1 - gaps(self._own) / gaps(self._old)).nan_to_num(0, 0, 0)[:, first, second]
        moved = means @ self._given[..., known].to(means)
        closed, moved = (values - values.median(dim=0).values for values in (closed, moved))
        moved.diagonal(dim1=1, dim2=2).zero_()
        moved = (moved - moved.topk(2, dim=1).values[:, 1:]).clamp(min=0)[:, first, second]
        spread = closed.abs().median(dim=0).values
        clearly = (closed / (_CLEAR * (spread + spread.median()) + _LEAST_CLOSED)).clamp(0, 1)
        measured = (sizes / (2 * _FEWEST)).clamp(max=1)
        pairs = list(zip(known[first].tolist(), known[second].tolist(), strict=True))
        return clearly * measured[first] * measured[second], moved, pairs
