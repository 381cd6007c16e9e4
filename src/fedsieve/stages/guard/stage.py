"""The guard as a stage: what it measures in a round, and its verdicts."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Outcome, Stage, require
from fedsieve.core.verdict import ClientId, Decision, Verdict
from fedsieve.stages.guard import signs
from fedsieve.stages.guard.collapse import Collapse
from fedsieve.stages.guard.signs import Sign
from fedsieve.stages.guard.yardstick import Yardstick, information

_MOST_SAMPLES = 256
_MOST_COORDINATES = 32_768
_LARGEST_LOGIT = 1e6
_GAIN, _UNTAUGHT = 0.02, 0.1  # in `information`


@dataclass(frozen=True)
class Guard(Stage):
    """Tries the next model on the server's samples, and weighs down or refuses the updates that harm it.

    Attributes:
        tolerance: The share of samples that a round may take from their class if all clients' own models
            keep them. The limit grows with what those lose.
    """

    needs = (Need.OUTPUTS,)

    tolerance: float = 0.025

    def __post_init__(self) -> None:
        require(0 < self.tolerance <= 1, "tolerance", self.tolerance, "in (0, 1]")

    def check(self, server: Server) -> None:
        server.images("The default recipe")

    def review(self, context: Context, cohort: Cohort, outcome: Outcome) -> Findings:
        hearing = _Hearing(context, cohort, outcome)
        # Only the updates are on trial until they are harmless; what is undone comes last.
        context.ledger.postponed.update(due := list(context.ledger.due))
        hearing.weigh_signs()
        hearing.prevent_collapse(self.tolerance, due)
        return hearing.findings


class _Hearing:
    """One round's measurements. It lowers the cohort's counts, and takes out the updates that it refuses."""

    def __init__(self, context: Context, cohort: Cohort, outcome: Outcome) -> None:
        self.findings: dict[ClientId, Verdict] = {}
        self._context, self._cohort, self._outcome, self._clients = context, cohort, outcome, list(cohort)
        images = context.server.images("The default recipe")
        self._images = images[torch.randperm(len(images), generator=context.generator("samples"))[:_MOST_SAMPLES]]
        coordinates = _some_coordinates(context)
        views = [(self._logits(weights := cohort.weights(c)), (weights - context.sent)[coordinates]) for c in cohort]
        own, deltas = map(torch.stack, zip(*views, strict=True))
        self._old = self._logits(context.before)
        self._yardstick, self._directions = Yardstick(self._old, own), signs.Directions(deltas)

    def _logits(self, weights: Tensor) -> Tensor:
        logits = self._context.server.replica.load(weights).predict(self._images)
        return logits.nan_to_num(0).clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)

    def _lost(self, clients: Collection[ClientId]) -> float:
        return self._yardstick.lost(self._logits(self._outcome(clients)))

    def weigh_signs(self) -> None:
        yardstick, directions = self._yardstick, self._directions
        keepers = yardstick.keepers().tolist()  # they take their class's samples from another
        merging = signs.merging(yardstick, self._context.state.setdefault("pairs", {}))
        self._weigh([*signs.scrambling(yardstick), *(sign for sign in merging if not keepers[sign.update])])
        self._weigh(directions.noise())
        opposing = [sign for sign in directions.opposing() if sign.weight < 1]
        opposers = {sign.update for sign in opposing}
        lone_keeper = len(opposers) == 1 and keepers[min(opposers)]
        if not lone_keeper and self._better_without({self._clients[update] for update in opposers}):
            self._weigh(opposing)
        self._weigh(directions.copying())

    def _better_without(self, few: set[ClientId]) -> bool:
        """Sites that differ pull against each other once the model has learnt, so opposing alone shows no harm."""
        everyone = set(self._cohort)
        if not 0 < len(few & everyone) < len(everyone):
            return False
        if information(self._old)[0] < _UNTAUGHT:
            return True
        (before, even_before), (after, even_after) = (
            information(self._logits(self._outcome(some))) for some in (everyone, everyone - few)
        )
        # Without a site's classes the model is surer of the rest, so what it loses in evenness counts again.
        return after - before + min(even_after - even_before, 0) > _GAIN / len(few)

    def prevent_collapse(self, tolerance: float, due: list[str]) -> None:
        context, cohort, yardstick = self._context, self._cohort, self._yardstick
        own_losses = dict(zip(self._clients, yardstick.own_losses, strict=True))
        collapse = Collapse(self._lost, own_losses, tolerance, yardstick.coverage)
        if (harm := self._lost(set(cohort))) > collapse.limit:
            weight = 0 if harm > collapse.certain else signs.LEAST_WEIGHT
            reason = (
                f"With it, the next model would take {harm:.0%} of the server's samples from their class, "
                f"where {collapse.limit:.0%} is the limit"
            )
            self._weigh([Sign(self._clients.index(client), weight, reason) for client in collapse.culprits(cohort)])
            if (left := collapse.shorten(cohort)) < 1:
                context.notes.append(f"The round's step was cut to {left:.2g} of its length, as it harmed the model.")
        collapse.pace_undoing(context, cohort, due)

    def _weigh(self, found: Iterable[Sign]) -> None:
        cohort = self._cohort
        for sign in sorted(found, key=lambda sign: sign.weight):
            if sign.weight == 1 or (client := self._clients[sign.update]) not in cohort.counts:
                continue
            earlier = self.findings.get(client, Verdict())
            if sign.weight:
                cohort.counts[client] *= sign.weight
                weight = sign.weight * earlier.scores.get("weight", 1)
                reason = f"{earlier.reason} {sign.reason}, so its weight is cut to {weight:.2g}.".strip()
                self.findings[client] = Verdict(reason=reason, scores={"weight": weight})
            else:
                cohort.keep([other for other in cohort if other != client])
                self.findings[client] = Verdict(Decision.REJECTED, f"{sign.reason}.")


def _some_coordinates(context: Context) -> Tensor:
    """A secret sample of the positions of the parameters that train."""
    layout = context.server.layout
    free = layout.refrozen(torch.ones(layout.parameters.stop, dtype=torch.bool)).nonzero().flatten()
    if len(free) <= _MOST_COORDINATES:
        return free
    return free[torch.randint(len(free), (_MOST_COORDINATES,), generator=context.generator("coordinates")).unique()]
