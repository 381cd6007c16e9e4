"""What a round tells its caller."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

ClientId = str | int


class Decision(StrEnum):
    """What became of an update, from the mildest outcome to the gravest."""

    ACCEPTED = "accepted"
    REPAIRED = "repaired"
    REJECTED = "rejected"
    INVALID = "invalid"


@dataclass(frozen=True)
class Verdict:
    """The decision on one update, with its evidence.

    For inputs of floats, `trigger` has the shape of one sample: the change that the suspected trigger
    makes to a plain one, in the model's input space. For text, it is a 1-D tensor of token ids.
    """

    decision: Decision = Decision.ACCEPTED
    reason: str = ""
    scores: Mapping[str, float] = field(default_factory=dict)
    target_label: int | None = None
    trigger: Tensor | None = field(default=None, repr=False, compare=False)

    def as_json(self) -> dict[str, Any]:
        """All but the trigger, as plain values. A score that is not finite becomes None."""
        scores = {name: float(score) if math.isfinite(score) else None for name, score in self.scores.items()}
        label = None if self.target_label is None else int(self.target_label)
        return {"decision": str(self.decision), "reason": self.reason, "scores": scores, "target_label": label}

    def joined(self, other: Verdict) -> Verdict:
        """Combine two stages' findings: the graver decides, and all reasons and scores are kept.

        >>> Verdict(scores={"threshold": 3}).joined(Verdict(scores={"threshold": 1})).scores
        {'threshold': 3, 'threshold_2': 1}
        """
        first, second = sorted((self, other), key=lambda verdict: -list(Decision).index(verdict.decision))
        evidence = first if first.target_label is not None else second
        reason = f"{first.reason} {second.reason}".strip()
        scores = dict(self.scores)
        for name, score in other.scores.items():
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            scores[next(key for key in itertools.chain([name], numbered) if key not in scores)] = score
        return Verdict(first.decision, reason, scores, evidence.target_label, evidence.trigger)


@dataclass(frozen=True)
class RoundResult:
    """The outcome of a round.

    Attributes:
        round: The round's number, from 1.
        weights: The next global state dict.
        verdicts: One for each upload, in id order.
        aggregated: False if the weights from before the round came back; `notes` says why.
        calibrating: True while the defence has seen too little to detect at full strength.
        notes: Sentences about this round.
        alarms: Sentences about conditions that need an operator's attention.
        seconds: The time spent in each phase.
        undone: The earlier updates taken back out in this round, as (round, client id) pairs.
    """

    round: int
    weights: dict[str, Tensor] = field(repr=False)
    verdicts: dict[ClientId, Verdict]
    aggregated: bool
    calibrating: bool
    notes: tuple[str, ...]
    alarms: tuple[str, ...]
    seconds: Mapping[str, float]
    undone: tuple[tuple[int, ClientId], ...] = ()
