"""Updates as short vectors, and the whitening in which what all data teaches counts for little."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core import seeds
from fedsieve.core.geometry import unit
from fedsieve.core.layout import Slot
from fedsieve.core.server import Server

VALUES = 100_000  # the size that a large model's sketch aims at: chance cosines are then well under 0.01
FEWEST_ROWS = 16  # of a layer, so that each has a say
BLOCK = 96  # inputs that are decorrelated together; more cost time and gain nothing
DAMPING = 0.03  # of the mean variance: no direction is magnified more than about six times
TINY = 1e-30


@dataclass(frozen=True)
class Layer:
    """Some rows of a tensor, seen as outputs x inputs, with the inputs cut into blocks of `width`."""

    slot: Slot
    rows: Tensor
    inputs: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """Blocks, rows, and inputs in a block."""
        return -(-self.inputs // self.width), len(self.rows), self.width

    def matrix(self, tensor: Tensor) -> Tensor:
        """An embedding's own rows are its inputs."""
        return tensor.view(self.inputs, -1).T if self.slot.table else tensor.reshape(-1, self.inputs)

    def cut(self, tensor: Tensor) -> Tensor:
        blocks, rows, width = self.shape
        padded = functional.pad(self.matrix(tensor)[self.rows], (0, blocks * width - self.inputs))
        return padded.view(rows, blocks, width).transpose(0, 1).flatten()

    def uncut(self, part: Tensor) -> Tensor:
        return part.view(self.shape).transpose(0, 1).flatten(1)[:, : self.inputs]


class Sketcher:
    """Picks the weights to watch: every tensor that trains, and in a large model a secret sample of each one's rows."""

    def __init__(self, server: Server) -> None:
        slots = [slot for slot in server.layout.trainable if slot.shape.numel()]
        matrices = {slot.source for slot in server.layout.matrices if not slot.table}
        inputs = [s.shape[0] if s.table else s.shape[int(s.source in matrices) :].numel() for s in slots]
        most, generator = max(FEWEST_ROWS, VALUES // sum(inputs)), seeds.generator(server.seed, "rows")
        self.layers = []
        for slot, count in zip(slots, inputs, strict=True):
            outputs = slot.shape.numel() // count
            # A layer with a row for each class may be the output layer, which names the target.
            whole = outputs == server.classes and slot.shape.numel() <= 10 * VALUES
            rows = torch.randperm(outputs, generator=generator)[: outputs if whole else most].sort().values
            # Only a matrix has rows enough to show how its inputs go together.
            width = -(-count // -(-count // BLOCK)) if slot.source in matrices else 1
            self.layers.append(Layer(slot, rows.to(server.layout.device), count, width))
        self.sizes = [torch.Size(layer.shape).numel() for layer in self.layers]

    def of_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        """The sketch of one tensor for each layer."""
        return torch.cat([layer.cut(tensor) for layer, tensor in zip(self.layers, tensors, strict=True)])

    def of_delta(self, delta: Tensor) -> Tensor:
        """An update's sketch, of length 1 so that boosting or shrinking it changes nothing."""
        return unit(self.of_tensors([delta[layer.slot.span] for layer in self.layers]))

    def added(self, weights: Tensor, sketch: Tensor) -> Tensor:
        """New flat weights, moved by a sketch."""
        weights = weights.clone()
        for layer, part in self.parts(sketch):
            layer.matrix(weights[layer.slot.span]).index_add_(0, layer.rows, layer.uncut(part))
        return weights

    def parts(self, sketches: Tensor) -> list[tuple[Layer, Tensor]]:
        return list(zip(self.layers, sketches.split(self.sizes, dim=-1), strict=True))

    def lengths(self, sketches: Tensor) -> Tensor:
        """The length of each layer's part of each sketch."""
        return torch.stack([part.norm(dim=-1) for _, part in self.parts(sketches)], dim=-1)

    def scaled(self, sketches: Tensor, factors: Tensor) -> Tensor:
        """With each layer's part multiplied by its factor."""
        pairs = zip(self.parts(sketches), factors.split(1, dim=-1), strict=True)
        return torch.cat([part * factor for (_, part), factor in pairs], dim=-1)


class Whitener:
    """Decorrelates each layer's inputs, as measured on the rows of clean gradients.

    A row of an update is a sum of the layer's inputs over the client's examples. Features that all
    data has dominate it; after whitening, one that only this client's data has stands out.
    """

    def __init__(self, sketcher: Sketcher, clean: Tensor) -> None:
        self._sketcher = sketcher
        self._maps = []
        for layer, part in sketcher.parts(clean):
            rows = part.view(-1, *layer.shape).transpose(0, 1).flatten(1, 2)
            moment = rows.mT @ rows
            moment /= moment.diagonal(dim1=1, dim2=2).mean() + TINY
            identity = torch.eye(layer.width).to(part)
            root = torch.linalg.cholesky(moment + DAMPING * identity)
            self._maps.append(torch.linalg.solve_triangular(root, identity, upper=False).mT)

    def __call__(self, sketches: Tensor, back: bool = False) -> Tensor:
        """A stack of sketches, whitened. `back` applies the transpose."""
        mapped = []
        for (layer, part), matrix in zip(self._sketcher.parts(sketches), self._maps, strict=True):
            blocks = part.view(-1, *layer.shape)
            if layer.width == 1:
                mapped.append((blocks * matrix).flatten(1))
            else:
                mapped.append(torch.einsum("nbri,bij->nbrj", blocks, matrix.mT if back else matrix).flatten(1))
        return torch.cat(mapped, dim=1)
