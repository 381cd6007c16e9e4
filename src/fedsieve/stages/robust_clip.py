"""Limits on the pull of any one client, learnt from the cohorts themselves."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.layout import Role
from fedsieve.core.stage import Context, Findings, Stage, require
from fedsieve.core.verdict import Verdict


@dataclass(frozen=True)
class RobustClip(Stage):
    """Cuts an update to at most `slack` times the usual length, and a grossly long one to the usual length.

    The parameters are measured together, and each float buffer by itself. The usual length is this
    cohort's median, or that of the last `memory` rounds if lower, so that one round with a
    hostile majority cannot raise it. Example counts are capped at twice their median.
    """

    slack: float = 3.0
    memory: int = 5

    def __post_init__(self) -> None:
        require(self.slack >= 1, "slack", self.slack, "at least 1")
        require(self.memory >= 1, "memory", self.memory, "at least 1")

    def condition(self, context: Context, cohort: Cohort) -> Findings:
        layout = context.server.layout
        spans = [layout.parameters, *(slot.span for slot in layout.moving if slot.role is not Role.PARAMETER)]
        lengths = torch.stack([_lengths(cohort.delta(client), spans) for client in cohort])
        usual = self._usual(context, lengths)

        findings = {}
        for client, own in zip(cohort, lengths, strict=True):
            # An honest client with a new class can be a few times too long; none is `slack` squared.
            limit = torch.where(own > self.slack**2 * usual, usual, self.slack * usual)
            cuts = torch.where(own > limit, limit / own, 1.0)
            # Running statistics belong to their weights, so they shrink at least as much.
            factors = cuts.clamp(max=cuts[0]).tolist()
            for span, factor in zip(spans, factors, strict=True):
                if factor < 1:
                    cohort.scale(client, factor, span)
            reason = f"It was cut to {factors[0]:.2g} of its length." if factors[0] < 1 else ""
            findings[client] = Verdict(reason=reason, scores={"norm": float(own[0]), "clip": factors[0]})

        cap = 2 * statistics.median_low(cohort.counts.values())
        cohort.counts = {client: min(count, cap) for client, count in cohort.counts.items()}
        return findings

    def _usual(self, context: Context, lengths: Tensor) -> Tensor:
        # Idle clients and rounds say nothing about length, and would freeze the model.
        active = lengths[lengths[:, 0] > 0]
        now = (active if len(active) >= 3 else lengths).quantile(0.5, dim=0)
        medians = context.state.setdefault("medians", [])
        medians.append(now.where(now > 0, torch.nan))
        del medians[: -self.memory]
        return torch.fmin(now, torch.stack(medians).nanmedian(dim=0).values)


def _lengths(delta: Tensor, spans: list[slice]) -> Tensor:
    return torch.stack([delta[span].norm() for span in spans])
