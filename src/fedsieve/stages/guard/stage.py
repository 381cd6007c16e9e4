"""The guard as a stage: its checks, in order, and what it remembers."""

from dataclasses import dataclass

from fedsieve.core.cohort import Cohort
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Outcome, Stage, require
from fedsieve.core.verdict import ClientId, Verdict
from fedsieve.stages.guard import signs
from fedsieve.stages.guard.collapse import Collapse
from fedsieve.stages.guard.hearing import Hearing
from fedsieve.stages.guard.signs import LEAST_WEIGHT
from fedsieve.stages.guard.yardstick import information

_GAIN = 0.02  # the `information` by which a model is clearly better
_UNTAUGHT = 0.1  # and below which it has learnt nothing yet
_FADE, _SLIP = 0.99, 0.97  # of the most so far: what is remembered after a round, and how far the model may fall
_GROSS = 0.12  # of an update's length, left after clipping
_MOST_TRIED = 12  # updates that a check leaves out one by one
_ALLOWANCES_KEPT = 100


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
        server.examples("The default recipe")

    def review(self, context: Context, cohort: Cohort, outcome: Outcome) -> Findings:
        # Only the updates are on trial until they are harmless; what is undone comes last.
        context.ledger.postponed.update(due := list(context.ledger.due))
        allowed = _lengthen(context, cohort)
        hearing = Hearing(context, cohort, outcome)
        collapse = Collapse(hearing, self.tolerance)
        collapse.blame(collapse.certain, 0)
        _weigh_signs(hearing)
        _try_long_ones(hearing, allowed)
        _stop_decay(hearing)
        collapse.blame(collapse.limit, LEAST_WEIGHT)
        hearing.keep_shares()
        collapse.shorten()
        collapse.pace_undoing(due)
        return hearing.findings


def _weigh_signs(hearing: Hearing) -> None:
    yardstick, directions = hearing.yardstick, hearing.directions
    pairs, terms = hearing.context.state.setdefault("pairs", {}), hearing.context.server.terms
    merging = signs.merging(yardstick, pairs, hearing.classes, terms)
    hearing.weigh([*signs.scrambling(yardstick), *merging, *directions.noise()])
    opposing = [sign for sign in directions.opposing() if sign.weight < 1]
    # A client who alone keeps a class alive must pull against all the rest.
    if len(keepers := yardstick.keepers().nonzero().flatten().tolist()) == 1:
        opposing = [sign for sign in opposing if sign.update != keepers[0]]
    few = {hearing.clients[sign.update] for sign in opposing} & set(hearing.cohort)
    # Sites that differ pull against each other once the model has learnt, so opposing alone shows no harm.
    if 0 < len(few) < len(hearing.cohort) and (hearing.old < _UNTAUGHT or hearing.gain(few) > _GAIN / len(few)):
        hearing.weigh(opposing)
    bloc = [hearing.clients[update] for update in directions.long_bloc()]
    if bloc and (hearing.gain(bloc) > 0 or hearing.lost(bloc) < hearing.lost() / 2):
        hearing.weigh_down(bloc, LEAST_WEIGHT, "It is one of many long updates that the next model is better without")
    hearing.weigh(directions.copying())


def _lengthen(context: Context, cohort: Cohort) -> dict[ClientId, float]:
    """Give the grossly long updates back what their clients have earned. Returns that factor for each."""
    allowances = context.state.setdefault("allowances", {})
    gross = [client for client in cohort if 0 < cohort.cut(client) < (1 if repr(client) in allowances else _GROSS)]
    allowed = {client: min(allowances.pop(repr(client), 1), 1 / cohort.cut(client)) for client in gross}
    for client, factor in allowed.items():
        cohort.scale(client, factor)
    return allowed


def _try_long_ones(hearing: Hearing, allowed: dict[ClientId, float]) -> None:
    """A site with far more data sends far longer updates. Each round in which one helps doubles what is let through."""
    cohort, state = hearing.cohort, hearing.context.state
    for client in [client for client in allowed if client in cohort.counts][:_MOST_TRIED]:
        if (gain := hearing.gain([client])) > 0 and len(cohort) > 1:
            cohort.scale(client, 1 / allowed[client])
            hearing.weigh_down([client], LEAST_WEIGHT, "It was far too long, and the next model is better without it")
        elif client not in hearing.findings:
            state["allowances"][repr(client)] = allowed[client] * (2 if gain < -_GAIN or hearing.old < _UNTAUGHT else 1)
            if allowed[client] > 1:
                reason = f"As its updates have helped the model, it keeps {cohort.cut(client):.2g} all the same."
                hearing.findings[client] = Verdict(reason=reason)
    state["allowances"] = dict(list(state["allowances"].items())[-_ALLOWANCES_KEPT:])


def _stop_decay(hearing: Hearing) -> None:
    """Harm can stay under each round's limit and add up, so a model that is past its best must not sink on."""
    state, cohort = hearing.context.state, hearing.cohort
    state["best"] = best = max(hearing.old, _FADE * state.get("best", 0))
    if information(hearing.next())[0] >= min(hearing.old, _SLIP * best):
        return
    tried = sorted(cohort, key=lambda client: -hearing.own_losses[client])[:_MOST_TRIED]
    gains = {client: hearing.gain([client]) for client in tried}
    blamed = sorted((c for c in tried if gains[c] > _GAIN), key=lambda c: -gains[c])[: (len(cohort) + 1) // 3]
    reason = "The model has been growing less sure of the server's samples, and this update adds to that"
    hearing.weigh_down(blamed, LEAST_WEIGHT, reason)
