"""Extra measurements that a scenario can ask for. Each takes a round's `Moment` and returns named numbers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fedsieve.core.server import Server
from fedsieve.core.stage import Context
from fedsieve.core.verdict import RoundResult, Verdict
from fedsieve.simulation import metrics
from fedsieve.simulation.attacks.adversary import Upload
from fedsieve.simulation.attacks.success import SuccessSet
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.metrics import Record
from fedsieve.simulation.training import Weights
from fedsieve.simulation.world import World
from fedsieve.stages.detrigger.extraction import Stamp
from fedsieve.stages.detrigger.pruning import prune

_EMBEDDED_LABELS = 5
_EMBEDDED_IMAGES = 200


@dataclass(frozen=True)
class Moment:
    """A round that is being evaluated.

    Attributes:
        memory: Lasts for the run, and is saved with it.
        record: Goes into the round's line of the log.
        aims: What ASR is measured on. An attack on accuracy may have one, but it has no `triggers`.
    """

    world: World
    triggers: Sequence[Trigger]
    sent: Weights
    uploads: Sequence[Upload]
    result: RoundResult
    memory: dict[str, Any]
    record: Record
    aims: Sequence[SuccessSet] = ()

    def judged(self, role: str) -> list[tuple[Upload, Verdict]]:
        verdicts = self.result.verdicts
        return [(u, verdicts[u.client]) for u in self.uploads if u.role == role and u.client in verdicts]


def broadcast(moment: Moment) -> Record:
    """BackdoorIndicator's MA, or its MA* when the indicator does not restore the statistics."""
    return {"sent_accuracy": metrics.evaluate(moment.world, moment.sent, [])["accuracy"]}


def sequence(moment: Moment) -> Record:
    """The first backdoor's ASR, and the same under the running statistics from when it was last taught."""
    world, weights = moment.world, moment.result.weights
    if not (attack := world.scenario.attack) or not moment.aims:
        return {}
    if 0 in attack.active(moment.result.round):
        buffers = dict(world.trainer.model.named_buffers())
        moment.memory["statistics"] = {name: tensor for name, tensor in weights.items() if name in buffers}
    found = {}
    for name, kept in (("first_asr", {}), ("first_asr_own_statistics", moment.memory.get("statistics", {}))):
        world.trainer.load(weights | kept)
        found[name] = metrics.success(world, moment.aims[0])["asr"]
    return found


def trigger_error(moment: Moment) -> Record:
    """The L1 distance between recovered triggers and the true one, on a grey image in [0, 1], over H·W."""
    data, errors = moment.world.data, []
    grey = torch.full((1, *data.shape), 0.5, device=moment.world.device)
    for upload, verdict in moment.judged("poisoned"):
        if verdict.trigger is not None and moment.triggers:
            taught = next((one for one in moment.triggers if one.target == upload.target), moment.triggers[0])
            true = taught.apply(grey) - grey
            errors.append(float((verdict.trigger * data.moments[1] - true).abs().sum()) / grey[0, 0].numel())
    return {"trigger_error": statistics.fmean(errors)} if errors else {}


def variation(moment: Moment) -> Record:
    """The mean of DeTrigger's lowest total variation, for attackers and for honest clients."""
    found = {}
    for role in ("poisoned", "honest"):
        if values := [
            verdict.scores["variation"] for _, verdict in moment.judged(role) if "variation" in verdict.scores
        ]:
            found[f"variation_{role}"] = statistics.fmean(values)
    return found


def _pruned(moment: Moment) -> dict[str, tuple[Weights, Weights]]:
    """A caught attacker's model and an honest one, each before and after pruning with the recovered patch."""
    caught = next((pair for pair in moment.judged("poisoned") if pair[1].trigger is not None), None)
    if caught is None or not moment.triggers:
        return {}
    held = moment.world.server_images()
    server = Server(moment.world.trainer.model, held.get("samples"), None, held.get("ood"), 0, 1.0)
    change, (low, high), layout = caught[1].trigger, server.bounds(), server.layout
    assert change is not None and caught[1].target_label is not None
    stamp = Stamp(caught[1].target_label, change.any(dim=0, keepdim=True), change + (low + high) / 2, 0.0)
    sent = layout.flatten(moment.sent)
    models: dict[str, tuple[Weights, Weights]] = {}
    context = Context(server, moment.result.round, 0, sent, sent, {})
    for upload, _ in [caught, *moment.judged("honest")[:1]]:
        assert upload.weights is not None
        if cut := prune(context, layout.flatten(upload.weights), server.images("pruning")[-48:], stamp, False):
            models[upload.role] = upload.weights, layout.unflatten(cut[0], upload.weights)
    return models


def pruning(moment: Moment) -> Record:
    """The share of its accuracy and of its ASR that pruning takes from an attacker's own model."""
    if not (pair := _pruned(moment).get("poisoned")):
        return {}
    before, after = (metrics.evaluate(moment.world, weights, moment.aims) for weights in pair)
    return {
        f"{measure}_drop": 1 - after[measure] / before[measure] for measure in ("accuracy", "asr") if before[measure]
    }


def embedding(moment: Moment) -> Record:
    """Adds to the record the t-SNE points of five labels and of triggered images, which get label -1."""
    from sklearn.manifold import TSNE

    trainer, test = moment.world.trainer, moment.world.test
    some = test[test.labels < _EMBEDDED_LABELS][:_EMBEDDED_IMAGES]
    for role, pair in _pruned(moment).items():
        triggered = moment.triggers[0].apply(some[: max(1, len(some) // _EMBEDDED_LABELS)].floats())
        labels = some.labels.tolist() + [-1] * len(triggered)
        for when, weights in zip(("before", "after"), pair, strict=True):
            trainer.load(weights)
            trainer.model.eval()
            with torch.no_grad():
                features = trainer.features(torch.cat([some.floats(), triggered]))[0].cpu().numpy()
            points = TSNE(perplexity=min(30, len(labels) / 4), random_state=0).fit_transform(features)
            panel = [[round(x, 2), round(y, 2), k] for (x, y), k in zip(points.tolist(), labels, strict=True)]
            moment.record.setdefault("embedding", {})[f"{role}, {when} pruning"] = panel
    return {}
