"""Signs that an update is meant to harm, each measured against the rest of its cohort.

An update is its position in the cohort. A sign that honest clients also show now and then only lowers its weight.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core import geometry
from fedsieve.core.terms import Terms
from fedsieve.stages.guard.yardstick import Yardstick

LEAST_WEIGHT = 0.05
_SCRAMBLED = (0.03, 0.08, 0.15)
_MERGED = (0.2, 0.5, 0.9)
_OPPOSED = (0.02, 0.09, 0.2)
_FEWEST = 3  # updates among which one can stand out
_FADE = 0.6  # of the evidence against a pair of classes, a round
_HABIT = 4  # how much that evidence sharpens the next look at the pair
_LONG = 2  # median lengths
_COPY = 0.995  # a cosine
_BY_CHANCE, _RELATED = 4, 20  # deviations of the cosine of two random vectors


@dataclass(frozen=True)
class Sign:
    """What an update shows, and the share of its weight that this leaves it. With none, it is refused."""

    update: int
    weight: float
    reason: str


def _left(score: float, limits: tuple[float, float, float]) -> float:
    """The weight for a score, given where it begins to fall, where it is least, and where it refuses."""
    start, least, refusal = limits
    return 0 if score >= refusal else LEAST_WEIGHT ** min(max((score - start) / (least - start), 0), 1)


def scrambling(yardstick: Yardstick) -> Iterator[Sign]:
    """Models that have learnt false labels for many classes."""
    shares = yardstick.scrambled()
    usual = 2 * float(shares.median()) + yardstick.usual_loss**2 / 2
    for update, share in enumerate(shares.tolist()):
        reason = f"Its model confuses the classes of {share:.0%} of all pairs of the server's samples"
        yield Sign(update, _left((share - usual) * yardstick.coverage**2, _SCRAMBLED), reason)


def merging(yardstick: Yardstick, evidence: dict[str, float], classes: list[int], terms: Terms) -> Iterator[Sign]:
    """Models that have learnt one class as another, as others have in this round or lately. Updates `evidence`."""
    closed, moved, columns = yardstick.merged()
    pairs = [(classes[first], classes[second]) for first, second in columns]
    names = [f"{first} as {second}" for first, second in pairs]
    earlier = closed.new_tensor([evidence.get(name, 0) for name in names])
    evidence.clear()
    if not pairs or len(closed) < _FEWEST:
        return
    scores = closed * moved
    highest = scores.topk(2, dim=0).values
    latest = earlier.lerp(highest.mean(dim=0), 1 - _FADE).tolist()
    evidence.update({name: value for name, value in zip(names, latest, strict=True) if value > 0.01})
    # An honest client does this now and then, but alone, and each time to other classes.
    worst = (
        (closed * moved.maximum(earlier) * (1 + _HABIT * earlier)).minimum(2 * highest[1].maximum(earlier)).max(dim=1)
    )
    for update, (score, pair) in enumerate(zip(worst.values.tolist(), worst.indices.tolist(), strict=True)):
        reason = "It teaches the model that {} is {}".format(*(terms.label(label, "class") for label in pairs[pair]))
        yield Sign(update, _left(score - yardstick.usual_loss, _MERGED), reason)


class Directions:
    """How a cohort's updates lie to each other. `deltas` has the same few coordinates of each."""

    def __init__(self, deltas: Tensor) -> None:
        sizes = deltas.count_nonzero(dim=1)
        self._moving = (sizes > 0).nonzero().flatten().tolist()
        deltas, self._chance = deltas[self._moving].double(), sizes[self._moving].rsqrt()
        self._lengths = deltas.norm(dim=1)
        by_value, by_sign = (geometry.cosines(rows @ rows.T) for rows in (deltas, deltas.sign()))
        self._same = by_value > _COPY
        self._by_value, self._by_sign = (cosines.masked_fill(self._same, torch.nan) for cosines in (by_value, by_sign))

    def copying(self) -> Iterator[Sign]:
        """A minority of copies counts as one update."""
        for update, count in zip(self._moving, self._same.sum(dim=1).tolist(), strict=True):
            if 1 < count <= len(self._moving) / 2:
                yield Sign(update, 1 / count, f"It is one of {count} all but identical uploads")

    def noise(self) -> Iterator[Sign]:
        """Updates that are unrelated to all others, in a cohort whose members are clearly related."""
        if len(self._moving) < _FEWEST:
            return
        relation = self._by_sign.abs().maximum(self._by_value.abs()).nan_to_num(0).amax(dim=1) / self._chance
        if 3 * (relation > _RELATED).sum() >= len(relation):
            for at in (relation < _BY_CHANCE).nonzero().flatten().tolist():
                yield Sign(self._moving[at], 0, "It has no more in common with any other update than random noise has")

    def long_bloc(self) -> list[int]:
        """The long updates, if they are over a third. So many agree with each other, and no longer seem opposed."""
        long = (self._lengths > _LONG * self._lengths.median()).nonzero().flatten().tolist() if self._moving else []
        return [self._moving[at] for at in long] if 3 * len(long) > len(self._moving) else []

    def opposing(self) -> Iterator[Sign]:
        """Updates that cancel the others' work. An honest site with other data can do so too."""
        if len(self._moving) < _FEWEST:
            return
        # By sign, a client who alone holds a class is not opposed for the few large weights of that class.
        agreement = self._by_sign.nanquantile(0.5, dim=1).nan_to_num(0)
        usual, lengths = float(agreement.median()), self._lengths / self._lengths.median()
        # One alone may be such a site, and is only weighed down.
        floor = LEAST_WEIGHT if (-agreement - self._chance >= _OPPOSED[-1]).sum() == 1 else 0
        columns = (column.tolist() for column in (agreement, self._chance, lengths))
        for update, own, margin, length in zip(self._moving, *columns, strict=True):
            reason = f"It steps against the other updates in {(1 - own) / 2:.0%} of the weights"
            yield Sign(update, max(_left(-own - margin, _OPPOSED), floor), reason)
            if length > _LONG and own < usual / 2 - margin:
                yield Sign(update, length**-2, f"It is {length:.1f} times as long as most, and agrees with them little")
