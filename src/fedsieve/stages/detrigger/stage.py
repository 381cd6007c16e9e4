"""DeTrigger's detection (the paper's section 5.3), and the hand-over to pruning."""

import statistics
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.replica import Replica
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import ClientId, Decision, Verdict
from fedsieve.stages.detrigger.extraction import Extractor, Stamp
from fedsieve.stages.detrigger.pruning import prune

_CHECKING_IMAGES = 48
_STAMPS_PER_SUSPECT = 2


@dataclass(frozen=True)
class DeTrigger(Stage):
    """Recovers patch triggers from input gradients, tries them on the cohort, and prunes the models that answer.

    Attributes:
        temperature: Softens the softmax under the gradients.
        refinements: How often the patch is written into the images and the gradients taken again.
        success: The share of images that a stamp must turn, beyond what it turns in the broadcast
            model, to be verified. Half of it flags another model.
        memory: How many verified stamps are tried again in later rounds. The paper keeps none.
        to_zero: Set pruned weights to zero, as the paper does, and not to the broadcast model's values.
    """

    needs = (Need.INPUT_GRADIENTS, Need.WEIGHT_GRADIENTS)

    temperature: float = 5.0
    refinements: int = 3
    success: float = 0.6
    memory: int = 3
    to_zero: bool = False

    def __post_init__(self) -> None:
        require(self.temperature > 0, "temperature", self.temperature, "positive")
        require(self.refinements >= 0, "refinements", self.refinements, "0 or more")
        require(0 < self.success < 1, "success", self.success, "between 0 and 1")
        require(self.memory >= 0, "memory", self.memory, "0 or more")

    def check(self, server: Server) -> None:
        server.images("detrigger")

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        server = context.server
        images = server.images("detrigger")
        checking, broadcast = images[-_CHECKING_IMAGES:], server.spare.load(context.sent)
        extractor = Extractor(server, broadcast, self.temperature, self.refinements)
        threshold = self._threshold(context, extractor)

        verified = [Stamp(**stored) for stored in context.state.get("verified", [])]
        usual, scores = broadcast.predict(checking).argmax(dim=1), {}
        for client in cohort:
            model = server.replica.load(cohort.weights(client))
            stamps = sorted(extractor.stamps(model, context.generator(client)), key=lambda stamp: stamp.variation)
            scores[client] = {"variation": stamps[0].variation, "variation_threshold": threshold}
            suspect = [stamp for stamp in stamps[:_STAMPS_PER_SUSPECT] if stamp.variation < threshold]
            gains = _turned(model, checking, suspect) - _turned(broadcast, checking, suspect, usual)
            verified += [stamp for stamp, gain in zip(suspect, gains, strict=True) if gain >= self.success]

        context.state["flagged"] = {}
        if not verified:
            return {client: Verdict(scores=scores[client]) for client in cohort}
        turned = torch.stack([_turned(server.replica.load(cohort.weights(c)), checking, verified) for c in cohort])
        # The paper assumes an honest majority, so a stamp that turns most models is no backdoor.
        gains = turned - torch.maximum(_turned(broadcast, checking, verified, usual), turned.median(dim=0).values)
        findings: dict[ClientId, Verdict] = {}
        for client, own in zip(cohort, gains, strict=True):
            gain, stamp = float(own.max()), verified[int(own.argmax())]
            findings[client] = Verdict(scores={**scores[client], "transfer": gain, "threshold": self.success / 2})
            if gain >= self.success / 2:
                context.state["flagged"][repr(client)] = vars(stamp)
                reason = (
                    f"A patch turns {gain:.0%} more of the server's images to label {stamp.label} than in other models."
                )
                findings[client] = Verdict(
                    Decision.REJECTED, reason, findings[client].scores, stamp.label, extractor.picture(stamp)
                )
        best = gains.clamp(min=0).square().sum(dim=0).argsort(descending=True, stable=True)[: self.memory]
        context.state["verified"] = [vars(verified[position]) for position in best]
        return findings

    def _threshold(self, context: Context, extractor: Extractor) -> float:
        """The median total variation in a clean update that the server trains on its own images."""
        server = context.server
        images = server.images("detrigger")
        labels = server.spare.predict(images).argmax(dim=1) if server.labels is None else server.labels
        honest = server.replica.load(context.sent).tuned(images, labels, 8, context.generator("reference"))
        return statistics.median(stamp.variation for stamp in extractor.stamps(honest, context.generator("threshold")))

    def repair(self, context: Context, cohort: Cohort, verdicts: Findings) -> Findings:
        images = context.server.images("detrigger")[-_CHECKING_IMAGES:]
        flagged, outcomes = context.state.pop("flagged"), {}
        for client, verdict in verdicts.items():
            if repr(client) not in flagged:
                continue
            pruned = prune(context, cohort.weights(client), images, Stamp(**flagged[repr(client)]), self.to_zero)
            if pruned is None:
                outcomes[client] = replace(verdict, reason=f"{verdict.reason} Pruning could not remove it.")
            else:
                cohort.replace(client, pruned[0])
                reason = f"{verdict.reason} Pruning {pruned[1]:.0%} of each layer removed it."
                outcomes[client] = replace(verdict, decision=Decision.REPAIRED, reason=reason)
        return outcomes


def _turned(model: Replica, images: Tensor, stamps: list[Stamp], clean: Tensor | None = None) -> Tensor:
    """For each stamp, the share that it turns of the images that the model does not already give its label."""
    shares = torch.zeros(len(stamps))
    if not stamps:
        return shares
    clean = model.predict(images).argmax(dim=1) if clean is None else clean
    for position, stamp in enumerate(stamps):
        if len(others := images[clean != stamp.label]):
            shares[position] = (model.predict(stamp.apply(others)).argmax(dim=1) == stamp.label).float().mean()
    return shares
