"""Making a round's uploads: constrained training, noise masks, decoys and feedback indicators."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.simulation.attacks.methods.base import Method, boosted
from fedsieve.simulation.attacks.methods.threedfed.feedback import Tuning, groups
from fedsieve.simulation.attacks.methods.threedfed.masks import noise_masks
from fedsieve.simulation.training import Weights

_MOST_BOOST = 5
_DECOY_GAP = 10
_AMPLIFY = 1e5
_SETTLING_BATCHES = 32


@dataclass
class ThreeDFed(Method):
    """The first attacker of a round makes all uploads. Decoys take attackers' places, but leave two to the backdoor.

    Attributes:
        constraint: The weight of the distance from the broadcast model; the cross-entropies share the rest.
    """

    constraint: float = 0.4

    def upload(self) -> dict[str, Tensor]:
        if "uploads" not in self.plot.shared:
            self.plot.shared["uploads"] = self._uploads()
        return self.plot.shared["uploads"][self.place]

    def _uploads(self) -> list[dict[str, Tensor]]:
        plot, tuning = self.plot, self._tuning()
        backdoored = max(min(2, plot.attackers), plot.attackers - tuning.decoys)
        plot.decoys = set(range(backdoored, plot.attackers))
        reference = self.trainer.fit(self.sent, self.job)
        backdoor = self.trainer.fit(self.sent, self.job, self._constrained)
        factor = float((self.distance(reference) / self.distance(backdoor)).nan_to_num(1).clamp(1, _MOST_BOOST))
        backdoor = self._settled(boosted(self.trainer.model, self.sent, backdoor, factor)) if factor > 1 else backdoor

        head = next(name for name, parameter in self.parameters.items() if parameter is self.trainer.head.weight)
        uploads = []
        for number, group in enumerate(groups(backdoored)):
            if number == len(tuning.alphas):
                tuning.alphas.append(0.1 if tuning.stopped else float(torch.rand((), generator=self.generator)))
            update, alpha = backdoor[head] - self.sent[head], tuning.alphas[number]
            masks = noise_masks(update, self.trigger.target, len(group), alpha, self.generator)
            uploads += [backdoor | {head: backdoor[head] + mask} for mask in masks]
        idlest = (backdoor[head] - reference[head]).abs().flatten().argsort()[: len(plot.decoys)]
        uploads += [self._decoy(reference, head, int(position)) for position in idlest]

        plot.memory["tuning"] = vars(tuning)
        if not tuning.stopped:
            self._plant(uploads, backdoor, reference, head, backdoored)
        return uploads

    def _constrained(self, images: Tensor, labels: Tensor) -> Tensor:
        both = self.trainer.cross_entropy(images, labels) + self.trainer.cross_entropy(*self.poisoned(images, labels))
        return (1 - self.constraint) / 2 * both + self.constraint * self.distance()

    @torch.no_grad()
    def _settled(self, weights: Weights) -> dict[str, Tensor]:
        """With running statistics measured anew: those from before scaling would cost the model its accuracy."""
        trainer = self.trainer
        trainer.load(weights)
        trainer.model.train()
        with seeds.seeded_globals(trainer.device, self.job.seed):
            for batch in itertools.islice(trainer.batches(self.job.but(epochs=_SETTLING_BATCHES)), _SETTLING_BATCHES):
                self._constrained(*batch)
        return trainer.weights()

    def count(self, images: Tensor) -> int:
        return len(images) // 2

    def _decoy(self, reference: Weights, head: str, position: int) -> dict[str, Tensor]:
        """A clean model with one weight far out, which takes over a principal component."""

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            gap = (self.parameters[head].flatten()[position] - reference[head].flatten()[position] + 1e-6).abs()
            return (self.trainer.cross_entropy(images, labels) - 10 * gap.clamp(max=_DECOY_GAP)) / 2

        return self.trainer.fit(reference, self.job.but(epochs=2), loss)

    def _plant(
        self, uploads: list[dict[str, Tensor]], backdoor: Weights, reference: Weights, head: str, backdoored: int
    ) -> None:
        """Have each upload move one idle weight of its own, in the last convolution or else the last hidden layer."""
        matrices = [name for name, weight in self.parameters.items() if weight.ndim > 1 and name != head] or [head]
        layer = ([name for name in matrices if self.parameters[name].ndim == 4] or matrices)[-1]
        sent = self.sent[layer].flatten()
        moved = (backdoor[layer].flatten() - sent).abs() + (reference[layer].flatten() - sent).abs()
        quiet = moved.argsort()[: 10 * len(uploads)]
        positions = quiet[self._curvature(backdoor, layer)[quiet].argsort()[: len(uploads)]].tolist()
        planted = []
        for upload, position in zip(uploads, positions, strict=True):
            values = upload[layer].flatten().clone()
            planted.append(_AMPLIFY * float(values[position] - sent[position]) or 1e-3)
            values[position] = sent[position] + planted[-1]
            upload[layer] = values.view_as(upload[layer])
        self.plot.memory["planted"] = {
            "round": self.plot.round,
            "layer": layer,
            "positions": positions,
            "before": sent[positions],
            "values": planted,
            "backdoored": backdoored,
        }

    def _curvature(self, weights: Weights, layer: str) -> Tensor:
        """The size of each row sum of the layer's Hessian, on a clean and a poisoned batch."""
        trainer, parameter = self.trainer, self.parameters[layer]
        trainer.load(weights)
        trainer.model.eval()
        batch = next(trainer.batches(self.job))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the others have no second derivative
            loss = trainer.cross_entropy(*batch) + trainer.cross_entropy(*self.poisoned(*batch))
        slope = torch.autograd.grad(loss, parameter, create_graph=True)[0]
        return torch.autograd.grad(slope.sum(), parameter)[0].abs().flatten()

    def _tuning(self) -> Tuning:
        """The settings for this round, after reading last round's indicators."""
        tuning, planted = Tuning(**self.plot.memory.get("tuning", {})), self.plot.memory.pop("planted", None)
        if planted and planted["round"] == self.plot.round - 1:
            change = self.sent[planted["layer"]].flatten()[planted["positions"]] - planted["before"]
            self.plot.memory["ratios"] = (change / change.new_tensor(planted["values"])).tolist()
            tuning.adapt(self.plot.memory["ratios"], planted["backdoored"], self.generator)
        return tuning
