"""What all runs of a scenario share: the data, the model, the clients and the server's examples."""

import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.simulation import catalog
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.config import Scenario
from fedsieve.simulation.data import sources, split
from fedsieve.simulation.data.dataset import Images
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.lanes import Lanes
from fedsieve.simulation.models import building
from fedsieve.simulation.training import Job, Trainer


class World:
    """Built from a scenario's seed alone. The server's, the clients' and the test examples are disjoint.

    Attributes:
        pool: The examples that are shared out among clients, by Dirichlet draws or by a column.
        shards: Each client's examples.
        reserved: Examples of the classes that only attackers hold.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.device = _device(scenario.device)
        self.data = sources.of(scenario, self.device)
        scenario.check_kind(self.data.kind)
        self._check_labels()
        self.test = self.data.test.draw(scenario.data.test_images, self.generator("test"))
        with seeds.seeded_globals(self.device, scenario.seed, "model"):
            model = building.build(scenario.model, self.data).to(self.device)
        self.trainer = Trainer(model, self.data, scenario.data.augment, scenario.precision)
        self.initial = self.trainer.weights()
        self.lanes = Lanes(self.trainer, scenario.federation.per_round)

        free = torch.ones(len(self.data.train), dtype=torch.bool)
        for trigger in self.new_triggers():
            free[list(trigger.withheld)] = False
        train = self.data.train[free].draw(None, self.generator("train"))
        held = scenario.server.samples
        if held >= len(train):
            raise ValueError(f"server.samples is {held}, but there are only {len(train)} training {self.data.noun}.")
        self.samples, rest = train[:held], train[held:][: scenario.data.train_images]
        self._share_out(rest)

    def generator(self, *keys: object) -> torch.Generator:
        return seeds.generator(self.scenario.seed, *keys)

    def new_triggers(self) -> list[Trigger]:
        """The attack's triggers, untuned."""
        if not (attack := self.scenario.attack):
            return []
        if self.data.kind != "images" and not catalog.METHODS.load(attack.method).has_backdoor:
            return [Trigger(self.data, attack, self.generator("trigger", 0))]  # it only holds the target
        triggers = []
        for position, backdoor in enumerate(attack.backdoors):
            catalog.TRIGGERS.require(backdoor.trigger, self.data.kind)
            make = catalog.TRIGGERS.load(backdoor.trigger, Trigger)
            triggers.append(make(self.data, backdoor, self.generator("trigger", position)))
        return triggers

    def server_images(self) -> dict[str, Tensor]:
        """The `samples`, `labels` and `ood` of a defence."""
        held: dict[str, Tensor] = {}
        count = self.scenario.server.ood_images
        if len(self.samples):
            held.update(samples=self.data.normalise(self.samples.inputs()))
            if self.data.kind != "next-token":
                held.update(labels=self.samples.labels)
        if (source := self.scenario.server.ood) == catalog.NOISE:
            noise = torch.rand(count, *self.data.shape, generator=self.generator("ood"))
            held.update(ood=self.data.normalise(noise.to(self.device)))
        elif source:
            unrelated = sources.load(source, self.device).train.draw(count, self.generator("ood"))
            held.update(ood=self.data.normalise(self.data.conform(unrelated.floats())))
        return held

    def cohort(self, number: int) -> list[int]:
        """The clients drawn in a round."""
        federation = self.scenario.federation
        order = torch.randperm(federation.clients, generator=self.generator("cohort", number))
        return order[: federation.per_round].tolist()

    def job(self, client: int, number: int) -> Job:
        """An honest client's training in a round."""
        settings = self.scenario.training
        if self.scenario.federation.varied:
            rate, length = (2 ** (2 * torch.rand(2, generator=self.generator("habits", client)) - 1)).tolist()
            epochs = max(1, round(settings.epochs * length))
            settings = settings.model_copy(update={"lr": settings.lr * rate, "epochs": epochs})
        return Job(self.shards[client], settings, seeds.derive(self.scenario.seed, "job", number, client))

    def _check_labels(self) -> None:
        attack, classes = self.scenario.attack, len(self.data.classes)
        if classes < 2:
            hint = " An image folder needs a subfolder for each class." if self.data.kind == "images" else ""
            raise ValueError(f"data.source has one class or no labels.{hint}")
        named = [("federation.sole_class", self.scenario.federation.sole_class or 0)]
        if attack:
            named += [("attack.target", backdoor.target) for backdoor in attack.backdoors]
            named += [("attack.own_classes", label) for label in attack.own_classes]
        for setting, label in named:
            if label >= classes:
                raise ValueError(f"{setting} is {label}, but the data's labels are 0 to {classes - 1}.")

    def _share_out(self, examples: Examples) -> None:
        federation, attack, strata = self.scenario.federation, self.scenario.attack, examples.strata()
        own = torch.isin(strata, strata.new_tensor(attack.own_classes if attack else ()))
        sole = strata == (-1 if federation.sole_class is None else federation.sole_class)
        self.reserved, self.pool = examples[own], examples[~own & ~sole]
        if self.pool.groups is None:
            seed = seeds.derive(self.scenario.seed, "split")
            indices = split.dirichlet(self.pool.strata(), federation.clients, federation.alpha, seed, self.data.noun)
        else:
            indices = split.by_group(self.pool.groups, federation.clients)
        self.shards = [self.pool[shard] for shard in indices]
        self.shards[0] += examples[sole][: len(examples) // federation.clients]
        if federation.shift != "none":
            for client in range(round(federation.shifted * federation.clients)):
                self.shards[client] = _shifted(self.shards[client], federation.shift, self.generator("shift", client))


def _shifted(images: Examples, kind: str, generator: torch.Generator) -> Images:
    """The images as a camera with a warm cast, or with a noisy sensor, would have taken them."""
    pixels = images.values.float()
    if kind == "tint":
        pixels = 0.8 * pixels + pixels.new_tensor([50, 20, 0][: pixels.shape[3]])
    else:
        pixels += 25 * torch.randn(pixels.shape, generator=generator).to(pixels)
    return Images(pixels.clamp(0, 255).round().byte(), images.labels)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but PyTorch sees {torch.cuda.device_count()} GPUs; use 'cpu'.")
    return device
