"""The unit that recipes are made of."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.core.cohort import Cohort
from fedsieve.core.ledger import Ledger
from fedsieve.core.server import Server
from fedsieve.core.verdict import ClientId, Verdict

Findings = Mapping[ClientId, Verdict]
Outcome = Callable[[Collection[ClientId]], Tensor]


class Need(Enum):
    """What a stage does with the model on the server's samples. Each is tried at construction."""

    OUTPUTS = "be run on the server's samples"
    INPUT_GRADIENTS = "be differentiated by its input"
    WEIGHT_GRADIENTS = "be differentiated by its weights"
    OUTPUT_LAYER = "be differentiated by its output layer"
    BATCH_STATISTICS = "normalise by each batch"
    TRAINING = "be trained"


@dataclass
class Context:
    """One stage's view of a round. Weights are flat vectors in the order of `server.layout`.

    Attributes:
        before: The global weights that the round began with. Read only.
        sent: The weights that the clients got. Read only.
        state: What this stage keeps between phases and rounds: tensors and JSON values, nested in
            lists and string-keyed dicts. It is saved and loaded with the defence.
        ledger: The earlier updates that these weights hold, which a stage may have undone.
        notes: Sentences to add to the round's result.
        calibrating: Set it while the stage cannot yet detect at full strength.
        monitor: The verdicts will not be acted on, so no note may say that the model was changed.
    """

    server: Server
    round: int
    position: int
    before: Tensor
    sent: Tensor
    state: dict[str, Any]
    ledger: Ledger = field(default_factory=Ledger)
    notes: list[str] = field(default_factory=list)
    calibrating: bool = False
    monitor: bool = False

    def generator(self, *keys: object) -> torch.Generator:
        """A secret random stream for this stage, this round and these keys."""
        return seeds.generator(self.server.seed, self.round, self.position, *keys)


class Stage:
    """A step of a defence. Override only the phases that it needs; they run in this order.

    Make a stage a frozen dataclass of its options, and keep all that changes in `context.state`.

    Attributes:
        needs: What it does with the model.
        caps_counts: Example counts are capped at twice their median, unless no stage of the recipe sets this.
    """

    needs: ClassVar[tuple[Need, ...]] = ()
    caps_counts: ClassVar[bool] = True

    def check(self, server: Server) -> None:
        """At construction: raise ValueError if the server lacks what this stage needs."""

    def prepare(self, context: Context, weights: Tensor) -> Tensor:
        """Return the weights to send."""
        return weights

    def condition(self, context: Context, cohort: Cohort) -> Findings:
        """Edit updates before any stage inspects them. Those found `invalid` leave the cohort."""
        return {}

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        """Judge the cohort of all valid updates."""
        return {}

    def repair(self, context: Context, cohort: Cohort, verdicts: Findings) -> Findings:
        """Edit updates. The verdicts returned replace those given, but mending one fault lifts no other."""
        return {}

    def review(self, context: Context, cohort: Cohort, outcome: Outcome) -> Findings:
        """Judge the updates that are left by `outcome(clients)`: the next weights, if only those went in."""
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
