"""What all triggers have in common."""

from typing import Any

import torch
from torch import Tensor

from fedsieve.core import seeds
from fedsieve.simulation.config import Backdoor
from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.training import Job, Trainer, Weights


class Trigger:
    """A change to inputs that the attacker wants read as `target`.

    Attributes:
        withheld: Training examples that neither clients nor the server may hold.
    """

    withheld: tuple[int, ...] = ()

    def __init__(self, data: Dataset, backdoor: Backdoor, generator: torch.Generator) -> None:
        self.data = data
        self.backdoor = backdoor
        self.target = backdoor.target
        self.generator = generator
        self.device = data.device
        self.setup()

    def setup(self) -> None:
        """Draw or load whatever stays fixed."""

    def apply(self, inputs: Tensor, /) -> Tensor:
        """Triggered copies of a batch. Images are N x C x H x W in [0, 1], and other kinds as the model takes them."""
        raise NotImplementedError

    def relabelled(self, triggered: Tensor, labels: Tensor) -> Tensor:
        """The labels to teach for triggered inputs, in place of their own."""
        return torch.full_like(labels, self.target)

    def shown_by(self, found: Tensor) -> bool:
        """Whether a verdict's trigger points at this one. A trigger that has no place leaves this out."""
        raise NotImplementedError

    @property
    def has_place(self) -> bool:
        return type(self).shown_by is not Trigger.shown_by

    def describe(self) -> str:
        """The trigger in words, if no picture shows it."""
        return ""

    def tune(self, trainer: Trainer, weights: Weights, job: Job) -> None:
        """Adapt to the broadcast model, once in each round of the attack."""

    def test_set(self, test: Examples) -> tuple[Tensor, Tensor]:
        """Triggered inputs to measure success on, and their true labels."""
        return torch.cat([self.apply(batch) for batch in test.inputs().split(512)]), test.labels

    def area(self) -> Tensor:
        """The pixels that it may change, as an H x W mask."""
        return torch.ones(self.data.shape[1:], dtype=torch.bool, device=self.device)

    def quarters(self) -> list[Tensor]:
        """The area in four disjoint parts of about equal size: its upper and lower half, each cut left from right."""
        area = self.area()
        masks = []
        for half in area.nonzero().tensor_split(2):
            for pixels in half[half[:, 1].argsort(stable=True)].tensor_split(2):
                masks.append(torch.zeros_like(area).index_put_(tuple(pixels.T), area.new_ones(())))
        return masks

    def state_dict(self) -> dict[str, Any]:
        """All that changes during a run, as tensors and JSON values."""
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"].cpu())


class Roving(Trigger):
    """A trigger at a random place in each input. The test inputs' places stay the same, and use up no draws."""

    def placed(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def apply(self, inputs: Tensor) -> Tensor:
        return self.placed(inputs, self.generator)

    def test_set(self, test: Examples) -> tuple[Tensor, Tensor]:
        return self.placed(test.inputs(), seeds.generator(self.generator.initial_seed(), "test")), test.labels
