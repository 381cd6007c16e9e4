"""What the attacks on accuracy have in common."""

from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedsieve.core.layout import Layout
from fedsieve.simulation.attacks.methods.base import Method
from fedsieve.simulation.attacks.success import SuccessSet
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.training import Batch, Weights

Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Sabotage(Method):
    """An attack with no trigger. Unless a subclass says otherwise, it trains as an honest client does."""

    has_backdoor = False

    def poisoned(self, images: Tensor, labels: Tensor) -> Batch:
        return images, labels

    def taught_labels(self) -> dict[int, int]:
        return {}

    def success_set(self, test: Examples) -> SuccessSet | None:
        return None

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.trainer.model)

    def moved(self, update: Tensor, statistics: Tensor, like: Weights) -> dict[str, Tensor]:
        """The broadcast parameters plus a flat `update`, with flat running `statistics` and the counters of `like`."""
        parameters = self.layout.flatten(self.sent)[self.layout.parameters] + update
        return self.layout.unflatten(torch.cat([parameters, statistics]), like)


class Forgery(Sabotage):
    """An update that is computed from the honest ones, with no training. Its running statistics are their mean."""

    needs_honest = True

    def forged(self, honest: Tensor) -> Tensor:
        """The change to the parameters, given the honest changes as rows."""
        raise NotImplementedError

    def upload(self) -> dict[str, Tensor]:
        layout = self.layout
        models = torch.stack([layout.flatten(weights) for weights in self.plot.honest])
        finite = models.isfinite().all(dim=1)
        models = models[finite] if finite.any() else models  # a client that diverged would give the forgery away
        honest = (models - layout.flatten(self.sent))[:, layout.parameters]
        return self.moved(self.forged(honest), models[:, layout.buffers].mean(dim=0), self.plot.honest[0])
