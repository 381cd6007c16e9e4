"""FLAME's filter (Nguyen et al., 2022)."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster import hierarchy
from scipy.spatial import distance

from fedsieve.core import geometry
from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Findings, Stage
from fedsieve.core.verdict import Decision, Verdict


@dataclass(frozen=True)
class MajorityCluster(Stage):
    """Joins the models nearest in angle until one group holds more than half, and rejects the rest.

    That is what the paper's HDBSCAN does, with one sample a core point and a majority as the least cluster.
    """

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        if len(cohort) < 3:
            return {}
        parameters = context.server.layout.parameters
        sent = context.sent[parameters].double()
        along = torch.stack([cohort.delta(client)[parameters].double() @ sent for client in cohort]).cpu()
        models = cohort.gram() + along[:, None] + along + float(sent @ sent)
        tree = hierarchy.linkage(distance.squareform((1 - geometry.cosines(models)).numpy(), checks=False), "single")
        height = tree[np.argmax(tree[:, 3] > len(cohort) // 2), 2]
        groups = hierarchy.fcluster(tree, height + 1e-15, "distance")
        inside = groups == np.bincount(groups).argmax()
        outside = Verdict(Decision.REJECTED, f"It lies outside the majority cluster of {inside.sum()} models.")
        return {client: outside for client, kept in zip(cohort, inside, strict=True) if not kept}
