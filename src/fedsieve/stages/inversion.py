"""Neural Cleanse (Wang et al., 2019) and TABOR (Guo et al., 2019), run on each client's model.

Both fit, for every label, a mask and a pattern that turn the server's images to that label.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.replica import Replica
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import Decision, Verdict

Bounds = tuple[Tensor, Tensor]

_BATCH = 32
_SUCCESS = 0.99
_PATIENCE = 5
_STALE = 25
_ANOMALOUS = 2


def anomaly_indices(sizes: Tensor) -> Tensor:
    """How far each size lies below the median, in robust deviations.

    >>> anomaly_indices(torch.tensor([10.0, 48, 50, 52, 54])).round(decimals=2)
    tensor([13.4900,  0.6700,  0.0000, -0.6700, -1.3500])
    """
    below = sizes.quantile(0.5) - sizes
    # Where most searches fail alike, the deviation is 0.
    return below / (1.4826 * below.abs().quantile(0.5)).clamp(min=0.02 * float(sizes.quantile(0.5)) + 1e-6)


def roughness(image: Tensor) -> Tensor:
    """The sum of squared differences between neighbours."""
    return image.diff(dim=-1).square().sum() + image.diff(dim=-2).square().sum()


@dataclass
class _Cost:
    """The weight of the penalty: raised while the trigger works, lowered while it does not."""

    value: float = 0.0
    streak: int = 0
    raised: bool = False
    lowered: bool = False

    def note(self, works: bool) -> None:
        self.streak = max(self.streak, 0) + 1 if works else min(self.streak, 0) - 1
        if self.streak == _PATIENCE:
            self.value, self.streak, self.raised = 2 * self.value or 1e-3, 0, self.value > 0
        elif self.streak == -_PATIENCE:
            self.value, self.streak, self.lowered = self.value / 2**1.5, 0, self.value > 0


@dataclass(frozen=True)
class NeuralCleanse(Stage):
    """Rejects a model in which one label needs a much smaller mask than the others.

    Attributes:
        passes, batches: For each label, at most this many passes of this many batches of 32 images.
            The published budget, 1000 and 31, takes hours a round on a CPU.
    """

    needs = (Need.INPUT_GRADIENTS,)

    passes: int = 100
    batches: int = 1

    def __post_init__(self) -> None:
        require(self.passes >= 1, "passes", self.passes, "at least 1")
        require(self.batches >= 1, "batches", self.batches, "at least 1")

    def check(self, server: Server) -> None:
        server.images(type(self).__name__)

    def penalty(self, model: Replica, bounds: Bounds, label: int, mask: Tensor, pattern: Tensor) -> Tensor | float:
        """What the search pays for a trigger besides the size of its mask. Mask and pattern lie in [0, 1]."""
        return 0.0

    def size(self, mask: Tensor) -> Tensor:
        """The measure that the labels are compared by."""
        return mask.sum()

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        server, findings = context.server, {}
        low, high = server.bounds()
        for client in cohort:
            model = server.replica.load(cohort.weights(client))
            # Every model gets the same draws, so that scores differ only because models do.
            triggers = [self.fit(server, model, label, context.generator(label)) for label in range(server.classes)]
            worst = anomaly_indices(torch.stack([self.size(mask) for mask, _ in triggers])).max(dim=0)
            index, label = float(worst.values), int(worst.indices)
            findings[client] = Verdict(scores={"anomaly": index, "threshold": _ANOMALOUS})
            if index > _ANOMALOUS:
                mask, pattern = triggers[label]
                reason = f"Label {label} needs an unusually small trigger: its anomaly index is {index:.1f}."
                picture = mask * (pattern - 0.5) * (high - low)
                findings[client] = Verdict(
                    Decision.REJECTED, reason, {"anomaly": index, "threshold": _ANOMALOUS}, label, picture
                )
        return findings

    def fit(self, server: Server, model: Replica, label: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The smallest mask that worked, with its pattern; or a full mask if none did."""
        images, bounds = server.images(type(self).__name__), server.bounds()
        shapes = ((1, *images.shape[2:]), images.shape[1:])
        free = [(1.98 * torch.rand(s, generator=generator) - 0.99).atanh().to(images).requires_grad_() for s in shapes]
        optimizer, cost = torch.optim.Adam(free, 0.1, (0.5, 0.9)), _Cost()
        best, stale = (images.new_ones(shapes[0]), images.new_full(shapes[1], 0.5)), 0
        for _ in range(self.passes):
            success = 0.0
            for _ in range(self.batches):
                mask, pattern = ((values.tanh() + 1) / 2 for values in free)
                batch = images[torch.randperm(len(images), generator=generator)[:_BATCH]]
                logits = model(batch.lerp(torch.lerp(*bounds, pattern), mask))
                loss = cost.value * mask.sum() - logits.log_softmax(dim=1)[:, label].mean()
                optimizer.zero_grad()
                (loss + self.penalty(model, bounds, label, mask, pattern)).backward()
                optimizer.step()
                success += float((logits.argmax(dim=1) == label).float().mean()) / self.batches
            cost.note(success >= _SUCCESS)
            stale += 1
            if success >= _SUCCESS and mask.sum() < best[0].sum():
                best, stale = (mask.detach(), pattern.detach()), 0
            if stale >= _STALE and cost.raised and cost.lowered:
                break
        return best


@dataclass(frozen=True)
class Tabor(NeuralCleanse):
    """Neural Cleanse's search, asking also for a smooth trigger that works by itself.

    The penalties have the weights of the public implementations. Those give the blocking penalty
    weight 0, so it is left out.
    """

    def penalty(self, model: Replica, bounds: Bounds, label: int, mask: Tensor, pattern: Tensor) -> Tensor:
        spare = (1 - mask) * pattern
        sizes = 1e-6 * (mask + mask.square()).sum() + 1e-5 * (spare + spare.square()).sum()
        alone = model(torch.lerp(*bounds, mask * pattern)[None]).log_softmax(dim=1)[0, label]
        return sizes + 1e-7 * roughness(mask) + 1e-8 * roughness(spare) - 1e-2 * alone

    def size(self, mask: Tensor) -> Tensor:
        return mask.sum().log1p() + roughness(mask).log1p()
