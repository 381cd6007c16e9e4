"""The round loop: one scenario under one defence."""

import inspect
from collections.abc import Iterator

import pydantic
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.core.names import unknown
from fedsieve.core.stage import Stage
from fedsieve.core.timing import Stopwatch
from fedsieve.core.verdict import ClientId, Decision, Verdict
from fedsieve.defense import Defense
from fedsieve.simulation import catalog, metrics, warmup
from fedsieve.simulation.attacks.adversary import Adversary
from fedsieve.simulation.metrics import Record
from fedsieve.simulation.training import Weights
from fedsieve.simulation.world import World

_KNOWN_TO_ORACLE = Verdict(Decision.REJECTED, "The Oracle knows that it is poisoned.")


class Run:
    """Building one checks the defence's options and needs; `rounds` then plays it.

    Attributes:
        recovered: For each label that the defence blamed, how often it did, and the latest trigger.
    """

    def __init__(self, world: World, name: str) -> None:
        scenario = world.scenario
        self.name = name
        self.world = world
        self.adversary = Adversary(world, scenario.attack) if scenario.attack else None
        self.defense = Defense(
            world.trainer.model,
            _recipe(name, scenario.options.get(name, {})),
            **world.server_images(),  # type: ignore[arg-type]
            seed=seeds.derive(scenario.seed, "defense"),
            server_lr=scenario.federation.server_lr,
            min_updates=1 if name == catalog.ORACLE else min(2, scenario.federation.per_round),
        )
        self.recovered: dict[int, tuple[int, Tensor]] = {}

    def rounds(self) -> Iterator[Record]:
        """Play every round, and yield the record of each."""
        scenario = self.world.scenario
        weights = warmup.starting_weights(self.world)
        for number in range(1, scenario.rounds + 1):
            stopwatch = Stopwatch(self.world.device)
            sent = self.defense.begin_round(weights)
            with stopwatch("train"):
                uploads, counts, truths = self._train(sent, number)
            result = self.defense.finish_round(uploads, counts if scenario.federation.weighted else None)
            weights = result.weights

            measures = {}
            if number % scenario.evaluation.every == 0 or number > scenario.rounds - scenario.evaluation.last:
                with stopwatch("evaluate"):
                    measures = metrics.evaluate(self.world, weights, self.adversary.triggers if self.adversary else [])
            yield {
                "defense": self.name,
                "round": number,
                **measures,
                "calibrating": result.calibrating,
                "notes": [*result.notes, *result.alarms],
                "seconds": {**stopwatch.seconds, **result.seconds},
                "updates": [
                    {"client": str(client), **truth, **self._noted(result.verdicts.get(client, _KNOWN_TO_ORACLE))}
                    for client, truth in truths.items()
                ],
            }

    def _train(
        self, sent: Weights, number: int
    ) -> tuple[dict[ClientId, Weights], dict[ClientId, int], dict[ClientId, Record]]:
        """The round's uploads and example counts, and the truth about each, which no defence is shown."""
        world, adversary = self.world, self.adversary
        cohort = world.cohort(number)
        attackers = adversary.attackers(number, cohort) if adversary else []
        uploads: dict[ClientId, Weights] = {}
        counts: dict[ClientId, int] = {}
        truths: dict[ClientId, Record] = {}
        for client in cohort:
            if adversary is None or client not in attackers:
                job = world.job(client, number)
                uploads[client], truths[client] = world.trainer.fit(sent, job), {"role": "honest"}
                counts[client] = len(job.images)
                continue
            job, alias = adversary.job(client, number), adversary.alias(client, number)
            if client == attackers[0]:
                adversary.tune(sent, job)
            turn = (number + attackers.index(client)) % len(adversary.triggers)
            poisoned = {"role": "poisoned", "true_target": adversary.triggers[turn].target}
            truths[alias] = {"role": "control"} if adversary.attack.control else poisoned
            if self.name != catalog.ORACLE or adversary.attack.control:
                uploads[alias], counts[alias] = adversary.upload(sent, job, turn), len(job.images)
        return uploads, counts, truths

    def _noted(self, verdict: Verdict) -> Record:
        if verdict.decision != Decision.ACCEPTED and verdict.trigger is not None and verdict.target_label is not None:
            times, _ = self.recovered.get(verdict.target_label, (0, None))
            self.recovered[verdict.target_label] = times + 1, verdict.trigger
        return {
            "decision": str(verdict.decision),
            "reason": verdict.reason,
            "scores": dict(verdict.scores),
            "target_label": verdict.target_label,
        }


def _recipe(name: str, options: Record) -> list[Stage]:
    make = catalog.DEFENSES.load(name)
    accepted = inspect.signature(make).parameters
    for option in options.keys() - accepted.keys():
        raise ValueError(f"options.{name}: " + (unknown("option", option, accepted) if accepted else "it takes none."))
    try:
        return pydantic.validate_call(make)(**options)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"options.{name}.{fault['loc'][0]}: {fault['msg']}.") from None
