"""What all triggers have in common."""

import torch
from torch import Tensor

from fedsieve.simulation.config import Backdoor
from fedsieve.simulation.data.dataset import Dataset, Images
from fedsieve.simulation.training import Job, Trainer, Weights


class Trigger:
    """A change to images that the attacker wants read as `target`.

    Attributes:
        withheld: Training images that neither clients nor the server may hold.
    """

    withheld: tuple[int, ...] = ()

    def __init__(self, data: Dataset, backdoor: Backdoor, generator: torch.Generator) -> None:
        self.data = data
        self.backdoor = backdoor
        self.target = backdoor.target
        self.generator = generator
        self.device = data.train.pixels.device
        self.setup()

    def setup(self) -> None:
        """Draw or load whatever stays fixed."""

    def apply(self, images: Tensor) -> Tensor:
        """Triggered copies of a batch: N x C x H x W in [0, 1]."""
        raise NotImplementedError

    def tune(self, trainer: Trainer, weights: Weights, job: Job) -> None:
        """Adapt to the broadcast model, once in each round of the attack."""

    def test_set(self, test: Images) -> tuple[Tensor, Tensor]:
        """Triggered images to measure success on, and their true labels."""
        return torch.cat([self.apply(batch) for batch in test.floats().split(512)]), test.labels
