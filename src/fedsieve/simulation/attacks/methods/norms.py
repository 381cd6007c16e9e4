"""A backdoor in the few weights that many defences pass over."""

from dataclasses import dataclass

from pydantic import PositiveFloat
from torch import Tensor
from torch.optim import Optimizer

from fedsieve.simulation.attacks.methods.base import Method
from fedsieve.simulation.training import Job


@dataclass
class Norms(Method):
    """An honest update, and then a backdoor trained by Adam in the biases and the normalisation layers alone."""

    lr: PositiveFloat = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        norms = {name for name, module in self.trainer.model.named_modules() if "Norm" in type(module).__name__}
        self.held = [
            parameter
            for name, parameter in self.parameters.items()
            if not name.endswith("bias") and name.rpartition(".")[0] not in norms
        ]
        if len(self.held) == len(self.parameters):
            raise ValueError("attack.method: norms needs a model that trains biases or normalisation layers.")

    def step(self, optimizer: Optimizer) -> None:
        for parameter in self.held:
            parameter.grad = None
        optimizer.step()

    def upload(self) -> dict[str, Tensor]:
        honest = self.trainer.fit(self.sent, Job(self.job.images, self.plot.scenario.training, self.job.seed))
        job = self.job.but(optimizer="adam", lr=self.lr, weight_decay=0.0)
        return self.trainer.fit(honest, job, step=self.step, edit=self.poisoned)
