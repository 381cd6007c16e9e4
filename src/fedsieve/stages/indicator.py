"""BackdoorIndicator (Li and Dai, USENIX Security 2024), Algorithm 1.

The server teaches the broadcast model random labels for unrelated images. Honest training forgets
them; training a backdoor keeps those of its target label alive.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core import seeds
from fedsieve.core.cohort import Cohort
from fedsieve.core.replica import Replica
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import Decision, Verdict

_BATCH = 64
_SLOWER_AFTER = (10, 20, 30, 160)
_PLANTED = 0.99
_MANY_CLASSES = 50


@dataclass(frozen=True)
class Indicator(Stage):
    """Plants the probe before the broadcast, and rejects updates that still know one label of it.

    Attributes:
        size: The number of probe images, from `ood` or else noise.
        epochs: The most passes over the probe in a round.
        lr: The rate of planting.
        penalty: λ, the weight of the distance from the global model.
        threshold: The per-label accuracy that rejects. None is the paper's 0.95, or 0.85 from 50 classes up.
        published: Plant for all `epochs`, whatever the harm. Otherwise a round's planting stops when
            done, or before it changes `max_drift` of the predictions on the server's samples (without
            samples: on mixtures of its unrelated images). Later rounds carry it on.
        restore_statistics: Broadcast the main task's BatchNorm statistics. Off only for the paper's ablation.
    """

    needs = (Need.TRAINING,)

    size: int = 800
    epochs: int = 200
    lr: float = 0.005
    penalty: float = 0.1
    threshold: float | None = None
    published: bool = False
    max_drift: float = 0.1
    restore_statistics: bool = True

    def __post_init__(self) -> None:
        require(self.size >= 2, "size", self.size, "at least 2")
        require(self.epochs >= 1, "epochs", self.epochs, "at least 1")
        require(self.lr > 0, "lr", self.lr, "positive")
        require(self.penalty >= 0, "penalty", self.penalty, "0 or more")
        require(self.threshold is None or 0 < self.threshold <= 1, "threshold", self.threshold, "in (0, 1]")
        require(0 <= self.max_drift <= 1, "max_drift", self.max_drift, "in [0, 1]")

    def check(self, server: Server) -> None:
        if server.ood is None and server.samples is None:
            raise ValueError("indicator needs ood= (unrelated images), or samples= to give the shape of noise.")
        server.images("indicator")
        require(server.ood is None or len(server.ood) >= 2, "ood", "one image", "at least 2 images")

    def probe(self, server: Server) -> tuple[Tensor, Tensor]:
        """The secret images and their balanced random labels, the same in every round."""
        generator = seeds.generator(server.seed, "probe")
        if server.ood is not None:
            images = server.ood[torch.randperm(len(server.ood), generator=generator)[: self.size]]
        else:
            images = server.noise(self.size, generator)
        return images, (torch.randperm(len(images), generator=generator) % server.classes).to(images.device)

    def prepare(self, context: Context, weights: Tensor) -> Tensor:
        server = context.server
        probe = self.probe(server)
        planted = self._plant(context, weights, *probe)
        context.state["statistics"] = planted[server.layout.buffers].clone()
        reached = float(self._accuracies(server.replica.load(planted), *probe).mean())
        if reached < self._threshold(server):
            context.notes.append(f"The indicator reached only {reached:.0%}, so it detects little.")
        context.state["weak"] = reached < self._threshold(server)
        return self._broadcast(server, planted, weights)

    def _plant(self, context: Context, weights: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        server = context.server
        sections = max(1, len(images) // _BATCH)
        model = server.new_replica().load(weights)
        model.module.train()
        anchors = [parameter.clone() for parameter in model.trainable]
        optimizer = torch.optim.SGD([p.requires_grad_() for p in model.trainable], self.lr, 0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, _SLOWER_AFTER, 0.8)
        watched = (images[:100] + images[:100].roll(1, 0)) / 2 if server.samples is None else server.samples
        usual = server.replica.load(weights).predict(watched).argmax(dim=1)

        planted = weights
        for _ in range(self.epochs):
            right = labels.new_zeros(())
            for batch, wanted in zip(images.tensor_split(sections), labels.tensor_split(sections), strict=True):
                logits = model(batch)
                gaps = torch.stack([(now - then).norm() for now, then in zip(model.trainable, anchors, strict=True)])
                optimizer.zero_grad()
                (functional.cross_entropy(logits, wanted) + self.penalty * gaps.norm()).backward()
                optimizer.step()
                right += (logits.argmax(dim=1) == wanted).sum()
            schedule.step()
            latest = model.weights()
            if not latest.isfinite().all():
                context.notes.append("Planting the indicator diverged and was stopped: lower its lr.")
                break
            if not self.published:
                predicted = server.replica.load(self._broadcast(server, latest, weights)).predict(watched).argmax(dim=1)
                if (predicted != usual).float().mean() > self.max_drift:
                    context.notes.append("Planting the indicator stopped early, as it changed too many predictions.")
                    break
            planted = latest
            if not self.published and right >= _PLANTED * len(images):
                break
        return planted

    def _broadcast(self, server: Server, planted: Tensor, weights: Tensor) -> Tensor:
        if not self.restore_statistics:
            return planted
        return torch.cat([planted[server.layout.parameters], weights[server.layout.buffers]])

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        server = context.server
        probe, threshold = self.probe(server), self._threshold(server)
        context.calibrating = context.state.get("weak", False)
        findings = {}
        for client in cohort:
            weights = cohort.weights(client)
            weights[server.layout.buffers] = context.state["statistics"]
            best = self._accuracies(server.replica.load(weights), *probe).max(dim=0)
            score, label = float(best.values), int(best.indices)
            scores = {"indicator": score, "threshold": threshold}
            if score < threshold:
                findings[client] = Verdict(scores=scores)
            else:
                reason = f"It kept {score:.0%} of the indicator for label {label}; {threshold:.0%} rejects."
                findings[client] = Verdict(Decision.REJECTED, reason, scores, label)
        return findings

    def finalize(self, context: Context, cohort: Cohort, weights: Tensor) -> Tensor:
        # Clients' deltas mend what planting broke, so they only fit the model that holds the probe.
        idle = torch.equal(weights, context.before) and not self.published
        return weights if idle else weights + (context.sent - context.before)

    def _threshold(self, server: Server) -> float:
        return self.threshold or (0.85 if server.classes >= _MANY_CLASSES else 0.95)

    @staticmethod
    def _accuracies(model: Replica, images: Tensor, labels: Tensor) -> Tensor:
        """The probe's accuracy by label. Labels are dealt from 0 up, so none of these is empty."""
        right = model.predict(images).argmax(dim=1) == labels
        totals = labels.bincount()
        return labels[right].bincount(minlength=len(totals)).double() / totals
