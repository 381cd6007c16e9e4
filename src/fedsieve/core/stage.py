"""The unit that recipes are made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.core.cohort import Cohort
from fedsieve.core.server import Server
from fedsieve.core.verdict import ClientId, Verdict

Findings = Mapping[ClientId, Verdict]


@dataclass
class Context:
    """One stage's view of a round. Weights are flat vectors in the order of `server.layout`.

    Attributes:
        before: The global weights that the round began with. Read only.
        sent: The weights that the clients got. Read only.
        state: What this stage keeps between phases and rounds: tensors and JSON values, nested in
            lists and string-keyed dicts. It is saved and loaded with the defence.
        notes: Sentences to add to the round's result.
        calibrating: Set it while the stage cannot yet detect at full strength.
    """

    server: Server
    round: int
    position: int
    before: Tensor
    sent: Tensor
    state: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    calibrating: bool = False

    def generator(self, *keys: object) -> torch.Generator:
        """A secret random stream for this stage, this round and these keys."""
        return seeds.generator(self.server.seed, self.round, self.position, *keys)


class Stage:
    """A step of a defence. Override only the phases that it needs; they run in this order.

    Make a stage a frozen dataclass of its options, and keep all that changes in `context.state`.
    """

    def check(self, server: Server) -> None:
        """At construction: raise ValueError if the server lacks what this stage needs."""

    def prepare(self, context: Context, weights: Tensor) -> Tensor:
        """Return the weights to send."""
        return weights

    def condition(self, context: Context, cohort: Cohort) -> Findings:
        """Edit updates before any stage inspects them."""
        return {}

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        """Judge the cohort of all valid updates."""
        return {}

    def repair(self, context: Context, cohort: Cohort, verdicts: Findings) -> Findings:
        """Edit updates. The verdicts returned replace those given."""
        return {}

    def aggregate(self, context: Context, cohort: Cohort) -> Tensor:
        """Combine the updates that were not rejected into one delta. One stage of a recipe does this."""
        raise NotImplementedError

    def finalize(self, context: Context, cohort: Cohort, weights: Tensor) -> Tensor:
        """Return the next global weights. `cohort` holds the updates that went into them."""
        return weights


def require(holds: bool, option: str, value: object, expected: str) -> None:
    """Refuse an option's value by name."""
    if not holds:
        raise ValueError(f"{option} must be {expected}, but is {value!r}.")
