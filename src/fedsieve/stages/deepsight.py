"""DeepSight's filter (Rieger et al., 2022)."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.cluster import HDBSCAN
from torch import Tensor

from fedsieve.core import geometry
from fedsieve.core.cohort import Cohort
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import Decision, Verdict

_NOISE_SETS = 3
_NOISE_VALUES = 1 << 24  # made at a time


def exceedings(energies: Tensor) -> tuple[Tensor, Tensor]:
    """Each model's normalised update energies (NEUPs), and how many of them are not negligible.

    >>> shares, counts = exceedings(torch.tensor([[3.0, 4.0, 0.0]]))
    >>> shares, counts
    (tensor([[0.3600, 0.6400, 0.0000]]), tensor([2]))
    """
    shares = energies.square() / energies.square().sum(dim=1, keepdim=True).clamp(min=1e-30)
    return shares, (shares >= max(0.01, 1 / shares.shape[1]) * shares.amax(dim=1, keepdim=True)).sum(dim=1)


@dataclass(frozen=True)
class DeepSight(Stage):
    """Marks models that learnt few labels as suspect, and rejects each cluster that is a third suspect."""

    needs = (Need.OUTPUT_LAYER,)

    noise_images: int = 20_000

    def __post_init__(self) -> None:
        require(self.noise_images >= 1, "noise_images", self.noise_images, "at least 1")

    def check(self, server: Server) -> None:
        server.images("deepsight")
        if server.output_layer(server.replica.weights()) is None:
            raise ValueError("deepsight needs a model whose last layer has one row of weights for each logit.")

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        rows, biases = _output_changes(context, cohort)
        shares, counts = exceedings(rows.abs().sum(dim=2) + biases.abs())
        suspect = (counts < counts.double().quantile(0.5) / 2).numpy()

        ratios = [self._ratios(context, cohort, number) for number in range(_NOISE_SETS)]
        views = [
            np.mean([_apart(torch.cdist(ratio, ratio)) for ratio in ratios], axis=0),
            _apart(torch.cdist(shares, shares)),
            _apart(1 - geometry.cosines(biases @ biases.T)),
        ]
        together = ~_apart(torch.from_numpy(np.mean(views, axis=0)))
        findings = {}
        for client, cluster, count in zip(cohort, together, counts.tolist(), strict=True):
            share = float(suspect[cluster].mean())
            reason = f"{share:.0%} of its cluster of {cluster.sum()} learnt unusually few labels."
            decision = Decision.ACCEPTED if 3 * suspect[cluster].sum() < cluster.sum() else Decision.REJECTED
            findings[client] = Verdict(decision, reason, {"exceedings": count, "suspect_share": share})
        return findings

    def _ratios(self, context: Context, cohort: Cohort, number: int) -> Tensor:
        """DDifs: each model's probabilities on noise over the broadcast model's, averaged over images."""
        server, generator = context.server, context.generator(number)
        at_once = max(1, _NOISE_VALUES // server.images("deepsight")[0].numel())
        total = torch.zeros(len(cohort), server.classes, dtype=torch.float64)
        for start in range(0, self.noise_images, at_once):
            noise = server.noise(min(at_once, self.noise_images - start), generator)
            usual = server.replica.load(context.sent).predict(noise).log_softmax(dim=1)
            for row, client in zip(total, cohort, strict=True):
                own = server.replica.load(cohort.weights(client)).predict(noise).log_softmax(dim=1)
                row += (own - usual).nan_to_num(0).clamp(max=80).double().exp().sum(dim=0).cpu()
        return total / self.noise_images


def _output_changes(context: Context, cohort: Cohort) -> tuple[Tensor, Tensor]:
    """Each client's change to the output layer's rows, and to its bias (zeros if it has none)."""
    server = context.server
    layer = server.output_layer(context.sent) or server.layout.matrices[-1]
    owner = next(
        m
        for m in server.replica.module.modules()
        if any(p is server.replica.tensor(layer) for p in m.parameters(False))
    )
    bias = next((s for s in server.layout.moving if server.replica.tensor(s) is getattr(owner, "bias", None)), None)
    rows, biases = [], []
    for client in cohort:
        delta = cohort.delta(client)
        rows.append(delta[layer.span].view(layer.shape[0], -1).to("cpu", torch.float64, copy=True))
        biases.append(torch.zeros_like(rows[-1][:, 0]) if bias is None else delta[bias.span].to(rows[-1], copy=True))
    return torch.stack(rows), torch.stack(biases)


def _apart(distances: Tensor) -> np.ndarray:
    """For each two models, whether HDBSCAN parts them. An unclustered model is with itself only."""
    if len(distances) < 2:
        return np.zeros((1, 1), dtype=bool)
    symmetric = ((distances + distances.T) / 2).fill_diagonal_(0).numpy()
    clustering = HDBSCAN(min_cluster_size=2, metric="precomputed", allow_single_cluster=True, copy=True)
    labels = clustering.fit_predict(symmetric)
    labels = np.where(labels < 0, -1 - np.arange(len(labels)), labels)
    return labels[:, None] != labels
