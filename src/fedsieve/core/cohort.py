"""The valid updates of one round."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import threadpoolctl
import torch
from torch import Tensor

from fedsieve.core.layout import Layout
from fedsieve.core.uploads import as_state_dict
from fedsieve.core.verdict import ClientId

Edit = Callable[[Tensor], Tensor]
_BLOCK_VALUES = 1 << 19  # a block of all clients' deltas should fit the processor's cache
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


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
        self._parts = layout.views(sent)
        self._uploads = uploads
        self._edits: dict[ClientId, list[Edit]] = {}
        self._norms: dict[ClientId, float] = {}
        self._cuts: dict[ClientId, float] = {}
        self._gram: Tensor | None = None

    def __iter__(self) -> Iterator[ClientId]:
        return iter(list(self.counts))

    def __len__(self) -> int:
        return len(self.counts)

    def _tensors(self, client: ClientId) -> list[Tensor]:
        return self._layout.tensors(as_state_dict(self._layout, self._uploads[client]))

    def delta(self, client: ClientId, out: Tensor | None = None) -> Tensor:
        """The client's change to the model, after any edits. The caller may modify it. `out` is memory to reuse."""
        delta = torch.empty_like(self._sent) if out is None else out
        for tensor, sent, part in zip(self._tensors(client), self._parts, self._layout.views(delta), strict=True):
            torch.sub(tensor.detach().to(sent), sent, out=part)
        for edit in self._edits.get(client, ()):
            delta = edit(delta)
        return delta

    def weights(self, client: ClientId) -> Tensor:
        """The client's model as a flat vector."""
        weights = self.delta(client).add_(self._sent)
        weights[self._layout.variances].clamp_(min=0)
        return weights

    def uploaded(self, client: ClientId) -> Tensor:
        """The same before any edit."""
        return self._layout.flatten(as_state_dict(self._layout, self._uploads[client]))

    def norm(self, client: ClientId) -> float:
        """The length of the delta over parameters only."""
        if client not in self._norms:
            self._norms[client] = float(self.delta(client)[self._layout.parameters].norm())
        return self._norms[client]

    def blocks(self, stop: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """All deltas up to position `stop`, a few columns at a time: their span, and a row for each client."""
        layout, width = self._layout, max(1, _BLOCK_VALUES // len(self))
        models = [layout.views(self.weights(c)) if c in self._edits else self._tensors(c) for c in self]
        for slot, *tensors in zip(layout.moving, *models, strict=True):
            if stop is not None and slot.span.start >= stop:
                break
            start = slot.span.start
            for pieces in zip(*(tensor.detach().reshape(-1).split(width) for tensor in tensors), strict=True):
                span = slice(start, start := start + len(pieces[0]))
                yield span, torch.stack([piece.to(self._sent) for piece in pieces]).sub_(self._sent[span])

    def gram(self) -> Tensor:
        """The products of every two deltas over parameters, in float64 on the CPU. Read only."""
        if self._gram is None:
            gram = self._sent.new_zeros(len(self), len(self), dtype=torch.float64)
            # NumPy's product with a transpose is several times faster, if its threads do not fight PyTorch's.
            with _thread_pools().limit(limits=1, user_api="blas"):
                for _, block in self.blocks(self._layout.parameters.stop):
                    rows = block.numpy() if block.is_cpu else block.double()
                    gram += torch.as_tensor(rows @ rows.T)
            self._gram = gram.cpu()
        return self._gram

    def cut(self, client: ClientId) -> float:
        """The share of the upload's length that `scale` has left."""
        return self._cuts.get(client, 1.0)

    def edit(self, client: ClientId, edit: Edit) -> None:
        """From now on, pass the client's delta through `edit`, which may work in place."""
        self._edits.setdefault(client, []).append(edit)
        self._norms.pop(client, None)
        self._gram = None

    def scale(self, client: ClientId, factor: float, span: slice = slice(None)) -> None:
        """Multiply the client's delta, or one span of it, by `factor`."""

        def scaled(delta: Tensor) -> Tensor:
            delta[span] *= factor
            return delta

        self.edit(client, scaled)
        if span in (slice(None), self._layout.parameters):
            self._cuts = self._cuts | {client: self.cut(client) * factor}

    def replace(self, client: ClientId, weights: Tensor) -> None:
        """Put a repaired model in place of the client's."""
        self.edit(client, lambda _: weights - self._sent)

    def keep(self, clients: Sequence[ClientId]) -> None:
        """Leave only these clients in the cohort."""
        self.counts = {client: self.counts[client] for client in clients}
        self._gram = None

    def part(self, clients: Collection[ClientId]) -> "Cohort":
        """A cohort of some of these clients, with the edits and counts that they have now."""
        part = copy.copy(self)
        part._edits, part._norms = {client: list(edits) for client, edits in self._edits.items()}, dict(self._norms)
        part.keep([client for client in self if client in clients])
        return part

    def mean(self) -> Tensor:
        """The mean delta, weighted by `counts`."""
        total = sum(self.counts.values())
        mean, spare = torch.zeros_like(self._sent), torch.empty_like(self._sent)
        for client, count in self.counts.items():
            mean.add_(self.delta(client, spare), alpha=count / total)
        return mean
