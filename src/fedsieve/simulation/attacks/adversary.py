"""The schedule of an attack: who attacks when, on which data."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pydantic
import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.simulation import catalog, config
from fedsieve.simulation.attacks.methods.base import Method, Plot, boosted
from fedsieve.simulation.attacks.success import SuccessSet
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.config import Attack, Training
from fedsieve.simulation.training import Job, Weights
from fedsieve.simulation.world import World

# BackdoorIndicator's attacker: 640 images drawn uniformly, and a low rate cut to 0.3 after each fifth.
BALANCED_IMAGES = 640
_BALANCED = Training(epochs=10, lr=0.025)


@dataclasses.dataclass(frozen=True)
class Upload:
    """One client's upload, and the truth about it, which no defence is shown.

    Attributes:
        weights: None if they were not asked for.
        role: "honest", "poisoned", "control" or "decoy".
        target: The one label that it teaches, if there is one.
        trigger: The backdoor's, if it holds one.
    """

    client: int
    weights: dict[str, Tensor] | None
    examples: int
    role: str = "honest"
    target: int | None = None
    trigger: Trigger | None = None


class Adversary:
    """Takes over some of each round's clients. One run has one, as tuned triggers follow its model.

    Attributes:
        needs_honest, has_backdoor: As its method says.
    """

    def __init__(self, world: World, attack: Attack) -> None:
        self.attack = attack
        self.triggers = world.new_triggers()
        self.memory: dict[str, Any] = {}
        self._world = world
        self._method = catalog.METHODS.load(attack.method, Method)
        self._options = _checked_options(self._method, attack.options)
        self.needs_honest, self.has_backdoor = self._method.needs_honest, self._method.has_backdoor
        self._balanced = (world.pool + world.reserved).draw(BALANCED_IMAGES, world.generator("balanced"))
        clients = world.scenario.federation.clients
        order = torch.randperm(clients, generator=world.generator("compromised"))
        self._compromised = set(order[: round((attack.share or 0) * clients)].tolist())
        self._stand_in(self.triggers[0], world.initial, attack.start)  # a method may refuse its options

    def attackers(self, number: int, cohort: list[int]) -> list[int]:
        """The members of a round's cohort that attack."""
        if not self.attack.active(number):
            return []
        if self.attack.share:
            return [client for client in cohort if client in self._compromised]
        return cohort[: self.attack.per_round]

    def job(self, client: int, number: int) -> Job:
        """An attacker's data and optimiser in a round."""
        job = self._world.job(client, number)
        if self.attack.style == "balanced":
            job = Job(self._balanced, _BALANCED, job.seed, decay=lambda done: 0.3 ** int(5 * done))
        else:
            own = self._world.reserved.draw(len(job.images), self._world.generator("own", client))
            job = replace(job, images=job.images + own)
        return job.but(**self.attack.model_dump(include={"epochs", "lr"}, exclude_none=True))

    def planted(self, weights: Weights) -> Weights:
        """The starting model, as the attackers hand it over: after `attack.planted` epochs on the first backdoor."""
        world, attack = self._world, self.attack
        if not attack.planted:
            return weights
        job = Job(self._balanced, world.scenario.training, seeds.derive(world.scenario.seed, "planted"))
        plot = Plot(world.scenario, 0, 1, attack.poison, {})
        return Method(world.trainer, weights, job.but(epochs=attack.planted), self.triggers[0], plot, 0).upload()

    def uploads(
        self, sent: Weights, attackers: list[int], number: int, train: bool = True, honest: Sequence[Weights] = ()
    ) -> Iterator[Upload]:
        """The round's attacks. Attackers take turns over the backdoors that are active."""
        world, attack = self._world, self.attack
        plot = Plot(world.scenario, number, len(attackers), attack.poison, self.memory)
        if self.needs_honest and train and attackers:
            # With too few to show a spread, the attackers' own clean updates help out.
            own = [world.trainer.fit(sent, self.job(client, number)) for client in attackers if len(honest) < 2]
            plot.honest = [*copy.deepcopy(honest), *own]
        active = [self.triggers[position] for position in attack.active(number)]
        for place, client in enumerate(attackers):
            job, trigger = self.job(client, number), active[(number + place) % len(active)]
            for tuned in active if place == 0 else ():
                tuned.tune(world.trainer, sent, job)
            weights = None
            if attack.control:
                weights = world.trainer.fit(sent, job)
            elif train:
                weights = self._method(world.trainer, sent, job, trigger, plot, place, **self._options).upload()
            if weights and attack.boost != 1:
                weights = boosted(world.trainer.model, sent, weights, attack.boost)
            role = "control" if attack.control else "decoy" if place in plot.decoys else "poisoned"
            target = self.target(trigger, sent, number)
            taught = trigger if self.has_backdoor else None
            yield Upload(self._id(client, number, place), weights, len(job.images), role, target, taught)

    def target(self, trigger: Trigger, sent: Weights, number: int) -> int | None:
        """The label that the attack teaches, unless it teaches none or several."""
        labels = set(self._stand_in(trigger, sent, number).taught_labels().values())
        return labels.pop() if len(labels) == 1 else None

    def success_sets(self, sent: Weights, number: int) -> list[SuccessSet]:
        """What ASR is measured on in a round, for each backdoor."""
        found = (self._stand_in(trigger, sent, number).success_set(self._world.test) for trigger in self.triggers)
        return [one for one in found if one is not None]

    def _stand_in(self, trigger: Trigger, sent: Weights, number: int) -> Method:
        """A method to ask about the attack, also where nobody attacks. What it remembers is thrown away."""
        world, attack = self._world, self.attack
        plot = Plot(world.scenario, number, attack.per_round, attack.poison, copy.deepcopy(self.memory))
        plot.honest = [sent, sent] if self.needs_honest else ()
        return self._method(world.trainer, sent, self.job(0, number), trigger, plot, 0, **self._options)

    def _id(self, client: int, number: int, place: int) -> int:
        if self.attack.ids == "fresh":  # as a client gets by reconnecting
            return seeds.derive(self._world.scenario.seed, "alias", number, client)
        return client if self.attack.share else self._world.scenario.federation.clients + place

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self.memory, "triggers": [trigger.state_dict() for trigger in self.triggers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory = state["memory"]
        for trigger, own in zip(self.triggers, state["triggers"], strict=True):
            trigger.load_state_dict(own)


def _checked_options(method: type[Method], options: dict[str, Any]) -> dict[str, Any]:
    own = {field.name: field.type for field in dataclasses.fields(method)[len(dataclasses.fields(Method)) :]}
    with config.checking_options("attack.options", options, own):
        return {
            name: pydantic.TypeAdapter(dict[str, own[name]]).validate_python({name: value})[name]  # type: ignore[valid-type]
            for name, value in options.items()
        }
