"""The link between triggers, which live among inputs, and updates, which live among weights."""

from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from torch import Tensor

from fedsieve import spaces
from fedsieve.core.geometry import unit
from fedsieve.core.server import Server
from fedsieve.spaces.base import Trigger, slopes
from fedsieve.stages.bank.sketch import TINY, Sketcher, Whitener

JUDGING = 24  # rows; a signature's noise no longer falls quickly beyond that
NUDGE = 0.25  # the most that a finite difference moves a layer, as a share of its length: enough to switch units on
SIZE_POWER = 0.5  # a layer's weight grows more slowly than its size, so that small tensors count
HEAD = 0.1  # the output layer's say on a wide trigger, which can pass there for the label's natural features
_LARGE = 1_000_000  # weights from which bfloat16 repays the conversions


class Lens:
    """One round's broadcast model, with the server's samples and the whitening that they give. No client shapes it.

    Attributes:
        judging: The rows that triggers are judged on. No search in this round sees them.
        decoys: Signatures of no trigger at all: steps towards random labels on clean rows.
    """

    def __init__(self, server: Server, sent: Tensor, sketcher: Sketcher, generator: torch.Generator) -> None:
        self.generator, self.sketcher, self._server, self._sent = generator, sketcher, server, sent
        self._model, self._aimed = server.replica.load(sent), sent
        self._weights = [self._model.tensor(layer.slot) for layer in sketcher.layers]
        self._rough = server.bfloat16 and sum(p.numel() for p in self._model.module.parameters()) > _LARGE
        lengths = torch.stack([weight.norm() for weight in self._weights])
        self._lengths = lengths.clamp(min=0.1 * lengths.median() + TINY)  # some layers start at zero
        head = server.output_layer(sent)
        self._head = next((at for at, layer in enumerate(sketcher.layers) if layer.slot == head), None)
        self.space = spaces.of(server, generator)
        rows = self.space.rows[torch.randperm(len(self.space.rows), generator=generator)]
        self.judging, self._searching = rows.tensor_split([min(max(JUDGING, 6 * self.space.batch), len(rows) // 2)])
        self._steps: dict[int, Tensor] = {}

        batches = rows[: 4 * JUDGING].tensor_split(min(JUDGING, len(rows)))
        signs = (torch.randn(len(batch), server.classes, generator=generator).to(sent) for batch in batches)
        clean = unit(torch.stack([self._gradient(*pair) for pair in zip(batches, signs, strict=True)]))
        self._whiten = Whitener(sketcher, clean)
        self._usual = sketcher.lengths(self._whiten(clean)).mean(dim=0)
        self.decoys = self.weighed(clean, False)[0]

    def draw(self) -> Tensor:
        """A batch to search on."""
        return self._searching[torch.randperm(len(self._searching), generator=self.generator)[: self.space.batch]]

    def whitening_for(self, updates: Tensor) -> Callable[[Tensor], Tensor]:
        """A whitening after which each layer moves about as much as any other in the usual one of these updates."""
        lengths = unit(self.sketcher.lengths(self._whiten(updates)))
        usual = lengths.median(dim=0).values.maximum(lengths.mean(dim=0) / 3)  # a minority alone may move a layer
        factors = (usual.new_tensor(self.sketcher.sizes).sqrt() / usual).nan_to_num(0, 0)
        return lambda sketches: self.sketcher.scaled(self._whiten(sketches), factors)

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._sent.device.type, torch.bfloat16, enabled=self._rough)

    def _gradient(self, rows: Tensor, signs: Tensor) -> Tensor:
        """The sketch of the gradient of the centred logits times `signs`."""
        with self._model.differentiable(self._weights):
            with self._precision():
                logits = self._model(rows)
            return self.sketcher.of_tensors(slopes((logits * _centred(signs)).sum(), *self._weights))

    def step(self, label: int, towards: Tensor, away: Tensor | None = None) -> Tensor:
        """The sketch of a step that gives the label to some rows, and takes it from others."""
        rows = towards if away is None else torch.cat([towards, away])
        signs = self._sent.new_zeros(len(rows), self._server.classes)
        signs[: len(towards), label], signs[len(towards) :, label] = 1, -1
        return self._gradient(rows, signs)

    def _clean_steps(self, label: int) -> Tensor:
        """Steps towards a label on the judging rows that are nearest to it, and on the rest."""
        if label not in self._steps:
            rows = self.judging[self._logits[:, label].argsort(descending=True)]
            self._steps[label] = torch.stack([self.step(label, some) for some in rows.tensor_split([len(rows) // 4])])
        return self._steps[label]

    @cached_property
    def _logits(self) -> Tensor:
        return _centred(self._model.predict(self.judging))

    def weighed(self, steps: Tensor, wide: bool) -> tuple[Tensor, Tensor]:
        """Steps whitened and at length 1, with each layer given its weight, and the factors that gave it."""
        # A trigger touches few of an embedding's inputs, however many it has.
        sizes = [len(layer.rows) * (1 if layer.slot.table else layer.inputs) for layer in self.sketcher.layers]
        weights = steps.new_tensor(sizes) ** (SIZE_POWER / 2)
        if wide and self._head is not None:
            weights[self._head] *= HEAD
        whitened = self._whiten(steps)
        lengths = (self.sketcher.lengths(whitened) / self._usual).nan_to_num(0, 0)
        # In a layer that the step all but leaves alone, there is only rounding to magnify.
        lengths = lengths.maximum(lengths.mean(dim=1, keepdim=True) / 5)
        factors = (weights / self._usual / lengths).nan_to_num(0, 0)
        return unit(self.sketcher.scaled(whitened, factors)), factors

    def beyond_clean(self, label: int, wide: bool) -> Callable[[Tensor], Tensor]:
        """What takes from a whitened vector the part that clean rows teach about a label, as skewed clients do."""
        basis = torch.linalg.qr(self.weighed(self._clean_steps(label), wide)[0].T).Q
        return lambda whitened: unit(whitened - basis @ (whitened @ basis))

    def signature(self, trigger: Trigger, label: int, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The step that teaches "rows with the trigger, unlike clean ones, have this label", after `weighed`."""
        if rows is None:
            step = self.step(label, self.space.apply(trigger, self.judging)) - self._clean_steps(label).sum(dim=0)
        else:
            step = self.step(label, self.space.apply(trigger, rows), rows)
        signatures, factors = self.weighed(step[None], trigger.wide)
        return signatures[0], factors[0]

    def direction(self, whitened: Tensor, factors: Tensor) -> Tensor:
        """The sketch whose product with a raw step is this vector's product with that step's signature."""
        return self._whiten(self.sketcher.scaled(whitened, factors)[None], back=True)[0]

    def aim(self, whitened: Tensor, factors: Tensor | None = None) -> None:
        """Make `response` measure agreement with this whitened update."""
        direction = self.direction(whitened, (1 / self._usual).nan_to_num(0, 0) if factors is None else factors)
        direction *= NUDGE / ((self.sketcher.lengths(direction) / self._lengths).max() + TINY)
        self.aim_at_model(self.sketcher.added(self._sent, direction.nan_to_num(0, 0, 0)))

    def aim_at_model(self, weights: Tensor) -> None:
        """Make `response` measure how a client's real model differs from the broadcast one."""
        self._aimed = weights
        self._server.spare.load(weights)

    def response(self, rows: Tensor) -> Tensor:
        """For each row and label: how far the aimed update teaches it. It can be differentiated."""
        with self._precision():
            # Slopes that are taken inside the model need two whole passes.
            if self._server.blueprint.shares_front and (rows.requires_grad or not torch.is_grad_enabled()):
                front = self._server.shared_front(rows)
                aimed, plain = front(self._aimed), front(self._sent)
            else:
                aimed, plain = self._server.spare(rows), self._model(rows)
        return _centred(aimed.to(self._sent) - plain.to(self._sent))

    @torch.no_grad()
    def changes(self, models: Iterable[Tensor], rows: Tensor, kept: Callable[[Tensor], Tensor]) -> Tensor:
        """For each model, what is `kept` of its change to these rows' centred logits."""
        front = self._server.shared_front(rows)
        with self._precision():
            plain = front(self._sent).to(self._sent)
            changes = torch.stack([kept(_centred(front(model).to(plain) - plain)) for model in models])
        self._model.load(self._sent)
        return changes.nan_to_num(0, 0, 0)

    def lessons(self, whitened: Tensor) -> Tensor:
        """What whitened updates teach about each label, as updates x labels x features."""
        if self._head is not None:
            layer, part = self.sketcher.parts(whitened)[self._head]
            if not layer.slot.table and len(layer.rows) == self._server.classes:
                return _centred(part.view(-1, *layer.shape).transpose(1, 2).flatten(2))

        def aimed(update: Tensor) -> Tensor:
            self.aim(update)
            return self._aimed

        return self.changes(map(aimed, whitened), self.judging[: JUDGING // 3], torch.t)


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)
