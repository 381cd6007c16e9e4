"""The schedule of an attack: who attacks when, on which data."""

from dataclasses import replace

import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.simulation import catalog
from fedsieve.simulation.config import Attack, Training
from fedsieve.simulation.training import Job, Weights
from fedsieve.simulation.world import World

# BackdoorIndicator's attacker: 640 images drawn uniformly, and a low rate cut to 0.3 after each fifth.
BALANCED_IMAGES = 640
_BALANCED = Training(epochs=10, lr=0.025)


class Adversary:
    """Takes over some of each round's clients. One run has one, as tuned triggers follow its model."""

    def __init__(self, world: World, attack: Attack) -> None:
        self.attack = attack
        self.triggers = world.new_triggers()
        self._world = world
        self._method = catalog.METHODS.load(attack.method)
        self._balanced = (world.pool + world.reserved).draw(BALANCED_IMAGES, world.generator("balanced"))
        clients = world.scenario.federation.clients
        order = torch.randperm(clients, generator=world.generator("compromised"))
        self._compromised = set(order[: round((attack.share or 0) * clients)].tolist())

    def attackers(self, number: int, cohort: list[int]) -> list[int]:
        """The members of a round's cohort that attack."""
        if not self.attack.start <= number <= (self.attack.stop or number):
            return []
        if self.attack.share:
            return [client for client in cohort if client in self._compromised]
        return cohort[: self.attack.per_round]

    def alias(self, client: int, number: int) -> int:
        """A new id, as a client gets by reconnecting."""
        return seeds.derive(self._world.scenario.seed, "alias", number, client)

    def job(self, client: int, number: int) -> Job:
        """An attacker's data and optimiser in a round."""
        job = self._world.job(client, number)
        if self.attack.style == "balanced":
            job = Job(self._balanced, _BALANCED, job.seed, decay=lambda done: 0.3 ** int(5 * done))
        else:
            own = self._world.reserved.draw(len(job.images), self._world.generator("own", client))
            job = replace(job, images=job.images + own)
        chosen = self.attack.model_dump(include={"epochs", "lr"}, exclude_none=True)
        return replace(job, settings=job.settings.model_copy(update=chosen))

    def tune(self, sent: Weights, job: Job) -> None:
        """Let the triggers adapt to this round's broadcast."""
        for trigger in self.triggers:
            trigger.tune(self._world.trainer, sent, job)

    def upload(self, sent: Weights, job: Job, turn: int) -> dict[str, Tensor]:
        """One attacker's upload. Attackers take turns over the backdoors."""
        trainer = self._world.trainer
        if self.attack.control:
            weights = trainer.fit(sent, job)
        else:
            trigger = self.triggers[turn % len(self.triggers)]
            weights = self._method(trainer, sent, job, trigger, self.attack.poison).upload()
        if self.attack.boost != 1:
            for name, tensor in trainer.model.state_dict(keep_vars=True).items():
                # Running statistics are not boosted: a negative variance would give the attacker away.
                factor = self.attack.boost if isinstance(tensor, torch.nn.Parameter) else min(self.attack.boost, 1)
                if tensor.is_floating_point():
                    weights[name] = sent[name].lerp(weights[name], factor)
        return weights
