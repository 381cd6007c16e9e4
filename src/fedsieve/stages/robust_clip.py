"""Limits on the pull of any one client, learnt from the cohorts themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.layout import Role
from fedsieve.core.stage import Context, Findings, Stage, require
from fedsieve.core.verdict import Decision, Verdict

_KEPT = 0.25  # a trained model keeps nearly all of the one that it began as, and a difference next to none
_NO_MODEL = Verdict(
    Decision.INVALID,
    "The upload holds next to nothing of the model that was sent. "
    "Likely it is a difference sent in place of a model, or its client never loaded the broadcast weights.",
)


@dataclass(frozen=True)
class RobustClip(Stage):
    """Cuts an update to at most `slack` times the usual length, and a grossly long one to the usual length.

    The parameters are measured together, and each float buffer by itself. The usual length moves only
    when over two thirds of a cohort are longer or shorter, and rises only if that lasts for half of
    `memory` rounds, or is gross and lasts for two.
    """

    slack: float = 3.0
    memory: int = 5

    def __post_init__(self) -> None:
        require(self.slack >= 1, "slack", self.slack, "at least 1")
        require(self.memory >= 1, "memory", self.memory, "at least 1")

    def condition(self, context: Context, cohort: Cohort) -> Findings:
        layout, findings, lengths = context.server.layout, {}, {}
        spans = [layout.parameters, *(slot.span for slot in layout.moving if slot.role is not Role.PARAMETER)]
        sent = context.sent[layout.parameters]
        for client in cohort:
            delta = cohort.delta(client)
            if _starts_afresh(sent, delta[layout.parameters]):
                findings[client] = _NO_MODEL
            else:
                lengths[client] = torch.stack([delta[span].norm() for span in spans])
        if not lengths:
            return findings
        usual = self._usual(context, torch.stack(list(lengths.values())))

        for client, own in lengths.items():
            # An honest client with a new class can be a few times too long; none is `slack` squared.
            limit = torch.where(own > self.slack**2 * usual, usual, self.slack * usual)
            cuts = torch.where(own > limit, limit / own, 1.0)
            # Running statistics belong to their weights, so they shrink at least as much.
            factors = cuts.clamp(max=cuts[0]).tolist()
            for span, factor in zip(spans, factors, strict=True):
                if factor < 1:
                    cohort.scale(client, factor, span)
            reason = f"It was cut to {factors[0]:.2g} of its length." if factors[0] < 1 else ""
            reason = reason or ("Its change to the model's buffers was cut." if min(factors) < 1 else "")
            findings[client] = Verdict(reason=reason, scores={"norm": float(own[0]), "clip": factors[0]})
        return findings

    def _usual(self, context: Context, lengths: Tensor) -> Tensor:
        """The usual length of each span, from a row of lengths for each client."""
        history = context.state.setdefault("medians", [])
        # Idle clients say nothing about length, and would freeze the model.
        if not len(active := lengths[lengths[:, 0] > 0]):
            return torch.zeros_like(lengths[0])
        ordered, third = active.sort(dim=0).values, (len(active) - 1) // 3
        earlier = _first_guess(context, ordered)
        if history:
            known = torch.stack(history).nanmedian(dim=0).values
            earlier = known.where(~known.isnan(), earlier)
        history.append(now := earlier.clamp(ordered[third], ordered[-1 - third]))
        del history[: -self.memory]
        # After all but idle rounds, two in a row that are grossly longer show that the memory itself is wrong.
        lasting, remembered = torch.stack(history[-2:]).amin(dim=0), torch.stack(history).nanmedian(dim=0).values
        history[:] = [lasting.where(lasting > self.slack**2 * remembered, entry) for entry in history[:-2]] + history[
            -2:
        ]
        return torch.fmin(now, torch.stack(history).nanmedian(dim=0).values)


def _first_guess(context: Context, ordered: Tensor) -> Tensor:
    """The lower median of each column. No step of training is longer than the model, so such ones do not count."""
    layout = context.server.layout
    telling = ordered <= context.sent[layout.parameters].norm()
    # Running statistics move unless most clients hold them still. Any other buffer stays if half do.
    statistics = [False, *(slot.statistic for slot in layout.moving if slot.role is not Role.PARAMETER)]
    moving = torch.tensor(statistics, device=ordered.device) & (ordered[len(ordered) // 2] > 0)
    telling = (ordered > 0).where(moving, telling)
    guess = ordered.where(telling, torch.nan).nanmedian(dim=0).values
    return guess.where(~guess.isnan(), ordered[(len(ordered) - 1) // 2])


def _starts_afresh(sent: Tensor, delta: Tensor) -> bool:
    """Whether the uploaded parameters are no larger than the sent ones, and all but unrelated to them."""
    upload, size = sent + delta, sent @ sent
    return bool(((upload @ sent).abs() < _KEPT * size) & (upload @ upload < 2 * size))
