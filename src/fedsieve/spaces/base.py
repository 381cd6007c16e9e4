"""What the detector asks of a kind of input."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.server import Server

Gain = Callable[[Tensor], Tensor]  # for each row, how far the update under study teaches it a label


@dataclass(frozen=True)
class Trigger:
    """A change to inputs.

    Attributes:
        wide: Spread over much of the input, as opposed to confined to a small part.
        values: Their meaning is the space's own. Their first axis is 1, or has an entry for each row.
    """

    wide: bool
    values: Tensor


class Space(ABC):
    """Triggers for the main part of the server's samples. Other parts, such as a mask, stay as they are.

    Attributes:
        steps, batch: How many steps a search takes, and how many rows each looks at.
    """

    steps: int
    batch: int

    def __init__(self, server: Server, generator: torch.Generator) -> None:
        self.server, self.generator = server, generator
        self.rows = server.examples("The default recipe")
        self.samples = self.main(self.rows)

    def main(self, rows: Tensor) -> Tensor:
        part = self.server.inputs.parts(rows)[self.server.inputs.main]
        return part if part.ndim > 1 else part[:, None]

    def with_main(self, rows: Tensor, main: Tensor) -> Tensor:
        inputs = self.server.inputs
        return inputs.rows(inputs.parts(rows) | {inputs.main: main.reshape(len(rows), *inputs.shapes[inputs.main])})

    def random(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.rows.device)

    @torch.no_grad()
    def best(self, trials: Trigger, rows: Tensor, gain: Gain) -> Trigger:
        """Of a stack of triggers, the one with the highest gain on these rows."""
        count, each = len(trials.values), Trigger(trials.wide, trials.values.repeat_interleave(len(rows), dim=0))
        gains = gain(self.apply(each, torch.cat([rows] * count))).view(count, -1).sum(dim=1)
        return Trigger(trials.wide, trials.values[gains.nan_to_num(-torch.inf).argmax(dim=0, keepdim=True)])

    @abstractmethod
    def start(self, wide: bool) -> Trigger:
        """Where a new search begins."""

    @abstractmethod
    def apply(self, trigger: Trigger, rows: Tensor) -> Tensor:
        """The rows with the trigger in them."""

    @abstractmethod
    def improved(self, trigger: Trigger, rows: Tensor, gain: Gain, progress: float) -> Trigger:
        """One step towards a higher gain on these rows. `progress` runs from 0, for a new trigger, to 1."""

    @abstractmethod
    def shown(self, trigger: Trigger) -> Tensor:
        """The trigger as a verdict carries it."""

    @abstractmethod
    def described(self, trigger: Trigger) -> str:
        """The inputs that have it, in the user's terms."""


def slopes(total: Tensor, *of: Tensor) -> list[Tensor]:
    """A total's gradients, which are zero where the model gives none or no finite one."""
    if not total.requires_grad:
        return [torch.zeros_like(tensor) for tensor in of]
    return [slope.nan_to_num(0, 0, 0) for slope in torch.autograd.grad(total, of, materialize_grads=True)]
