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
_FADE, _SLIP = 0.99, 0.97  # of the best `information` so far: what is remembered, and how far it may fall
_GROSS = 0.12  # of its length, left after clipping
_MOST_TRIED = 12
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
        hearing.prevent_decay()
        hearing.prevent_collapse(self.tolerance, due)
        return hearing.findings


class _Hearing:
    """One round's measurements. It lowers the cohort's counts, and takes out the updates that it refuses."""

    def __init__(self, context: Context, cohort: Cohort, outcome: Outcome) -> None:
        self.findings: dict[ClientId, Verdict] = {}
        self._context, self._cohort, self._outcome, self._clients = context, cohort, outcome, list(cohort)
        images = context.server.images("The default recipe")
        self._images = images[torch.randperm(len(images), generator=context.generator("samples"))[:_MOST_SAMPLES]]
        self._latest: tuple[Tensor, Tensor] | None = None
        self._shares = _shares(cohort)
        coordinates = _some_coordinates(context)
        views = [(self._logits(weights := cohort.weights(c)), (weights - context.sent)[coordinates]) for c in cohort]
        own, deltas = map(torch.stack, zip(*views, strict=True))
        self._old = self._logits(context.before)
        self._yardstick, self._directions = Yardstick(self._old, own), signs.Directions(deltas)

    def _logits(self, weights: Tensor) -> Tensor:
        logits = self._context.server.replica.load(weights).predict(self._images)
        return logits.nan_to_num(0).clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)

    def _next(self, clients: Collection[ClientId]) -> Tensor:
        """The next model's logits if these clients went in. Most rounds ask only for one model, several times."""
        weights = self._outcome(clients)
        if self._latest is None or not torch.equal(weights, self._latest[0]):
            self._latest = weights, self._logits(weights)
        return self._latest[1]

    def _lost(self, clients: Collection[ClientId]) -> float:
        return self._yardstick.lost(self._next(clients))

    def _information(self, clients: Collection[ClientId]) -> tuple[float, float]:
        return information(self._next(clients))

    def _gain(self, few: set[ClientId]) -> float:
        """How much better the next model is without these updates."""
        everyone = set(self._cohort)
        (before, even_before), (after, even_after) = self._information(everyone), self._information(everyone - few)
        # Without a site's classes the model is surer of the rest, so what it loses in evenness counts again.
        return after - before + min(even_after - even_before, 0)

    def weigh_signs(self) -> None:
        yardstick, directions = self._yardstick, self._directions
        keepers = yardstick.keepers().tolist()  # they take their class's samples from another
        merging = signs.merging(yardstick, self._context.state.setdefault("pairs", {}))
        self._weigh([*signs.scrambling(yardstick), *(sign for sign in merging if not keepers[sign.update])])
        self._weigh(directions.noise())
        opposing = [sign for sign in directions.opposing() if sign.weight < 1]
        opposers = {sign.update for sign in opposing}
        lone_keeper = len(opposers) == 1 and keepers[min(opposers)]
        # Sites that differ pull against each other once the model has learnt, so opposing alone shows no harm.
        if few := set() if lone_keeper else {self._clients[update] for update in opposers} & set(self._cohort):
            untaught = information(self._old)[0] < _UNTAUGHT
            if len(few) < len(self._cohort) and (untaught or self._gain(few) > _GAIN / len(few)):
                self._weigh(opposing)
        self._weigh(directions.copying())
        # Clipping leaves a grossly long update its direction. A site with far more data helps the model by it.
        gross = {client for client in self._cohort if self._cohort.cut(client) < _GROSS}
        if 0 < len(gross) < len(self._cohort) and self._gain(gross) > 0:
            reason = "It was far too long, and the next model is better without it"
            self._weigh([Sign(self._clients.index(client), signs.LEAST_WEIGHT, reason) for client in gross])

    def prevent_decay(self) -> None:
        """Harm can stay under each round's limit and add up. So a model that is past its best must not sink on."""
        state, everyone, old = self._context.state, set(self._cohort), information(self._old)[0]
        state["best"] = best = max(old, _FADE * state.get("best", 0))
        if self._information(everyone)[0] >= min(old, _SLIP * best):
            return
        losses = dict(zip(self._clients, self._yardstick.own_losses, strict=True))
        tried = sorted(self._cohort, key=lambda client: -losses[client])[:_MOST_TRIED]
        gains = {client: self._gain({client}) for client in tried}
        blamed = sorted((c for c in tried if gains[c] > _GAIN), key=lambda c: -gains[c])[: (len(everyone) + 1) // 3]
        reason = "The model has been growing less sure of the server's samples, and this update adds to that"
        self._weigh([Sign(self._clients.index(client), signs.LEAST_WEIGHT, reason) for client in blamed])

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
        self._keep_shares()
        if harm > collapse.limit and (left := collapse.shorten(cohort)) < 1:
            context.notes.append(f"The round's step was cut to {left:.2g} of its length, as it harmed the model.")
        collapse.pace_undoing(context, cohort, due)

    def _keep_shares(self) -> None:
        """One client's model alone is erratic, so what others lose lifts no update above half of the step."""
        for client, share in _shares(self._cohort).items():
            if share > (most := max(0.5, self._shares[client])):
                self._cohort.scale(client, most / share)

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


def _shares(cohort: Cohort) -> dict[ClientId, float]:
    total = sum(cohort.counts.values())
    return {client: count / total for client, count in cohort.counts.items()}


def _some_coordinates(context: Context) -> Tensor:
    """A secret sample of the positions of the parameters that train."""
    layout = context.server.layout
    free = layout.refrozen(torch.ones(layout.parameters.stop, dtype=torch.bool)).nonzero().flatten()
    if len(free) <= _MOST_COORDINATES:
        return free
    return free[torch.randint(len(free), (_MOST_COORDINATES,), generator=context.generator("coordinates")).unique()]
