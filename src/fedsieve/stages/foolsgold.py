"""FoolsGold (Fung et al., 2020), in its form for deep networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core import geometry
from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import Decision, Verdict


def weights(histories: Tensor) -> Tensor:
    """Each history's weight: 0 for one that is copied by another, 1 for the most original.

    >>> weights(torch.tensor([[1, 0, 0], [1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]])).tolist()
    [0.0, 0.0, 1.0, 1.0]
    """
    similar = geometry.cosines(histories.double() @ histories.double().T).fill_diagonal_(0)
    nearest = similar.amax(dim=1) + 1e-5
    pardoned = similar * (nearest[:, None] / nearest).clamp(max=1)
    original = (1 - pardoned.amax(dim=1)).clamp(0, 1)
    if original.max() < 1e-9:  # all are parallel
        return torch.zeros_like(original)
    original = original / original.max()
    original[original == 1] = 0.99
    return ((original / (1 - original) + 1e-5).log() + 0.5).clamp(0, 1)


@dataclass(frozen=True)
class FoolsGold(Stage):
    """Sums each id's changes to the output layer, and weighs down sums that point the same way.

    The weighted updates are divided by the size of the whole cohort. Weight 0 is `rejected`, and
    under 0.5 `repaired`. With no samples to find the output layer by, the model's last matrix is used.

    Attributes:
        memory: How many ids' histories are kept; the longest unseen go first.
    """

    needs = (Need.OUTPUT_LAYER,)

    memory: int = 1000

    def __post_init__(self) -> None:
        require(self.memory >= 1, "memory", self.memory, "at least 1")

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        server, histories = context.server, context.state.get("histories", {})
        if not histories:
            context.calibrating = True
            context.notes.append("FoolsGold has no earlier round to go by.")
        if "span" not in context.state:
            layer = server.output_layer(context.sent) or (server.layout.matrices or server.layout.trainable)[-1]
            context.state["span"] = [layer.span.start, layer.span.stop]
        for client in cohort:
            histories[repr(client)] = cohort.delta(client)[slice(*context.state["span"])] + histories.pop(
                repr(client), 0
            )
        context.state["histories"] = dict(list(histories.items())[-self.memory :])

        findings = {}
        for client, weight in zip(
            cohort, weights(torch.stack([histories[repr(c)] for c in cohort])).tolist(), strict=True
        ):
            decision = Decision.ACCEPTED if weight >= 0.5 else Decision.REPAIRED if weight else Decision.REJECTED
            reason = f"Its likeness to other clients' histories leaves it a weight of {weight:.2f}."
            findings[client] = Verdict(decision, reason, {"weight": weight})
        return findings

    def repair(self, context: Context, cohort: Cohort, verdicts: Findings) -> Findings:
        share = sum(verdict.decision != Decision.REJECTED for verdict in verdicts.values()) / len(cohort)
        for client, verdict in verdicts.items():
            cohort.counts[client] = 1
            cohort.scale(client, verdict.scores["weight"] * share, context.server.layout.parameters)
        return {}
