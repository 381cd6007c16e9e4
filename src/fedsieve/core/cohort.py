"""The valid updates of one round."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fedsieve.core.layout import Layout
from fedsieve.core.verdict import ClientId

Edit = Callable[[Tensor], Tensor]


class Cohort:
    """Updates as flat deltas from the weights that were sent, in id order.

    A delta is built from the upload when it is asked for, so the cohort holds no second copy.

    Attributes:
        counts: Each client's weight in a mean. A stage may lower them.
    """

    def __init__(
        self,
        layout: Layout,
        sent: Tensor,
        uploads: Mapping[ClientId, Mapping[str, Tensor]],
        counts: Mapping[ClientId, float],
    ) -> None:
        self.counts = dict(counts)
        self._layout = layout
        self._sent = sent
        self._uploads = uploads
        self._edits: dict[ClientId, list[Edit]] = {}
        self._norms: dict[ClientId, float] = {}

    def __iter__(self) -> Iterator[ClientId]:
        return iter(list(self.counts))

    def __len__(self) -> int:
        return len(self.counts)

    def delta(self, client: ClientId) -> Tensor:
        """The client's change to the model, after any edits. The caller may modify it."""
        delta = self._layout.flatten(self._uploads[client]).sub_(self._sent)
        for edit in self._edits.get(client, ()):
            delta = edit(delta)
        return delta

    def weights(self, client: ClientId) -> Tensor:
        """The client's model as a flat vector."""
        weights = self.delta(client).add_(self._sent)
        weights[self._layout.variances].clamp_(min=0)
        return weights

    def norm(self, client: ClientId) -> float:
        """The length of the delta over parameters only."""
        if client not in self._norms:
            self._norms[client] = float(self.delta(client)[self._layout.parameters].norm())
        return self._norms[client]

    def edit(self, client: ClientId, edit: Edit) -> None:
        """From now on, pass the client's delta through `edit`, which may work in place."""
        self._edits.setdefault(client, []).append(edit)
        self._norms.pop(client, None)

    def scale(self, client: ClientId, factor: float, span: slice = slice(None)) -> None:
        """Multiply the client's delta, or one span of it, by `factor`."""

        def scaled(delta: Tensor) -> Tensor:
            delta[span] *= factor
            return delta

        self.edit(client, scaled)

    def replace(self, client: ClientId, weights: Tensor) -> None:
        """Put a repaired model in place of the client's."""
        self.edit(client, lambda _: weights - self._sent)

    def keep(self, clients: Sequence[ClientId]) -> None:
        """Leave only these clients in the cohort."""
        self.counts = {client: self.counts[client] for client in clients}

    def mean(self) -> Tensor:
        """The mean delta, weighted by `counts`."""
        total = sum(self.counts.values())
        mean = torch.zeros_like(self._sent)
        for client, count in self.counts.items():
            mean.add_(self.delta(client), alpha=count / total)
        return mean
