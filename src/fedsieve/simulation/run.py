"""The round loop: one scenario under one defence."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic
import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.core.stage import Stage
from fedsieve.core.timing import Stopwatch
from fedsieve.core.verdict import Decision, Verdict
from fedsieve.defense import Defense
from fedsieve.simulation import catalog, config, metrics, warmup
from fedsieve.simulation.attacks.adversary import Adversary, Upload
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.metrics import Record
from fedsieve.simulation.studies import Moment
from fedsieve.simulation.training import Weights
from fedsieve.simulation.world import World

_KNOWN_TO_ORACLE = Verdict(Decision.REJECTED, "The Oracle knows that it is poisoned.")


class Run:
    """Building one checks the defence's options and needs; `rounds` then plays it."""

    def __init__(self, world: World, name: str) -> None:
        scenario = world.scenario
        self.name = name
        self.world = world
        self.adversary = Adversary(world, scenario.attack) if scenario.attack else None
        self.defense = Defense(
            world.trainer.model,
            _recipe(name, scenario.options.get(name, {})),
            **world.server_images(),  # type: ignore[arg-type]
            **world.data.names(),
            seed=seeds.derive(scenario.seed, "defense"),
            server_lr=scenario.federation.server_lr,
            min_updates=1 if name == catalog.ORACLE else min(2, scenario.federation.per_round),
        )
        self._studies = [catalog.STUDIES.load(study) for study in scenario.evaluation.studies]
        # "recovered" has, for each label that the defence blamed, how often it did and the latest trigger.
        self._state: dict[str, Any] = {"played": 0, "weights": None, "recovered": {}, "studies": {}}

    @property
    def weights(self) -> Weights:
        """What travels of the global model, after the latest round."""
        return self._state["weights"]

    @property
    def _triggers(self) -> list[Trigger]:
        return self.adversary.triggers if self.adversary and self.adversary.has_backdoor else []

    def state_dict(self) -> dict[str, Any]:
        """All that the next round depends on."""
        adversary = self.adversary and self.adversary.state_dict()
        return {"run": self._state, "defense": self.defense.state_dict(), "adversary": adversary}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state["run"]
        self.defense.load_state_dict(state["defense"])
        if self.adversary:
            self.adversary.load_state_dict(state["adversary"])

    def rounds(self) -> Iterator[Record]:
        """Play every round that is left, and yield the record of each."""
        state = self._state
        if not state["weights"]:
            warm = warmup.starting_weights(self.world)
            state["weights"] = self.adversary.planted(warm) if self.adversary else warm
        while state["played"] < self.world.scenario.rounds:
            state["played"] += 1
            yield self._play(state["played"])

    def _play(self, number: int) -> Record:
        world, scenario, state = self.world, self.world.scenario, self._state
        stopwatch = Stopwatch(world.device)
        sent = self.defense.begin_round(state["weights"])
        with stopwatch("train"):
            uploads = self.uploads(sent, number)
        updates = {upload.client: upload.weights for upload in uploads if upload.weights}
        counts = {upload.client: upload.examples for upload in uploads} if scenario.federation.weighted else None
        result = self.defense.finish_round(updates, counts)
        state["weights"] = result.weights

        measures: Record = {}
        if number % scenario.evaluation.every == 0 or number > scenario.rounds - scenario.evaluation.last:
            with stopwatch("evaluate"):
                aims = self.adversary.success_sets(sent, number) if self.adversary else []
                measures = metrics.evaluate(world, result.weights, aims)
                moment = Moment(world, self._triggers, sent, uploads, result, state["studies"], measures, aims)
                measures["studies"] = {name: value for study in self._studies for name, value in study(moment).items()}
        return {
            "defense": self.name,
            "round": number,
            **measures,
            "calibrating": result.calibrating,
            "notes": [*result.notes, *result.alarms],
            "undone": [[earlier, str(client)] for earlier, client in result.undone],
            "seconds": {**stopwatch.seconds, **result.seconds},
            "updates": [self._noted(u, result.verdicts.get(u.client, _KNOWN_TO_ORACLE)) for u in uploads],
        }

    def uploads(self, sent: Weights, number: int) -> list[Upload]:
        """What a round's clients send, in the order in which they were drawn."""
        world, adversary = self.world, self.adversary
        cohort = world.cohort(number)
        attackers = adversary.attackers(number, cohort) if adversary else []
        jobs = {client: world.job(client, number) for client in cohort if client not in attackers}
        uploads: dict[int, Upload] = {}

        def attack(honest: Sequence[Weights] = ()) -> None:
            if adversary:
                attacks = adversary.uploads(sent, attackers, number, self.name != catalog.ORACLE, honest)
                uploads.update(zip(attackers, attacks, strict=True))

        if adversary and adversary.needs_honest:
            attack(trained := world.lanes.train(sent, list(jobs.values())))
        else:
            trained = world.lanes.train(sent, list(jobs.values()), attack)
        for (client, job), weights in zip(jobs.items(), trained, strict=True):
            uploads[client] = Upload(client, weights, len(job.images))
        return [uploads[client] for client in cohort]

    def _noted(self, upload: Upload, verdict: Verdict) -> Record:
        if verdict.decision != Decision.ACCEPTED and verdict.trigger is not None and verdict.target_label is not None:
            recovered, label = self._state["recovered"], str(verdict.target_label)
            recovered[label] = [recovered.get(label, [0])[0] + 1, verdict.trigger]
        truth: Record = {"role": upload.role}
        if upload.role == "poisoned":
            truth |= {"true_target": upload.target} | ({} if self._triggers else {"on_accuracy": True})
            if verdict.decision != Decision.ACCEPTED and upload.trigger and upload.trigger.has_place:
                truth["explained"] = None if verdict.trigger is None else upload.trigger.shown_by(verdict.trigger)
        return {"client": str(upload.client), **truth, **verdict.as_json()}

    def descriptions(self) -> list[str]:
        """The true triggers in words, where no picture shows them."""
        return [words for trigger in self._triggers if (words := trigger.describe())]

    def pictures(self) -> dict[str, Tensor]:
        """Images in [0, 1] under "WHOSE/LABEL/UPDATES FLAGGED": triggers as changes to grey, and a test image.

        The label of a trigger that teaches several is -1. Other kinds of data have no pictures.
        """
        world = self.world
        if world.data.kind != "images":
            return {}
        grey, example = torch.full((1, *world.data.shape), 0.5, device=world.device), world.test[:1].floats()
        pictures: dict[str, Tensor] = {"example/0/0": example[0]}
        for trigger in self._triggers:
            assert self.adversary
            target = self.adversary.target(trigger, world.initial, world.scenario.rounds)
            taught = -1 if target is None else target
            pictures[f"true/{taught}/0"] = (trigger.apply(grey) - grey)[0]
            pictures[f"poisoned/{taught}/0"] = trigger.apply(example)[0]
        for label, (times, change) in sorted(self._state["recovered"].items(), key=lambda item: -item[1][0])[:2]:
            pictures[f"{self.name}/{label}/{times}"] = change * world.data.moments[1][0]
        return pictures


def _recipe(name: str, options: Record) -> list[Stage]:
    make = catalog.DEFENSES.load(name)
    with config.checking_options(f"options.{name}", options, inspect.signature(make).parameters):
        return pydantic.validate_call(make)(**options)
