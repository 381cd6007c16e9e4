"""Updates as short vectors in which what honest clients often do counts for little."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core import seeds
from fedsieve.core.layout import Slot
from fedsieve.core.server import Server

_VALUES = 150_000  # the size that a large model's sketch aims at
_FEWEST_ROWS = 32
_BLOCK = 192  # inputs that are decorrelated together
_DAMPING = 0.3
_MOST_LENGTHS = 5
_EVEN = 10  # kurtosis: about 3 in Adam's updates, and over 20 in SGD's
TINY = 1e-30


@dataclass(frozen=True)
class Layer:
    """Some rows of a weight, with its inputs cut into equal blocks."""

    slot: Slot
    rows: Tensor

    @property
    def inputs(self) -> int:
        return self.slot.shape[1:].numel()

    @property
    def shape(self) -> tuple[int, int, int]:
        """Blocks, rows, and inputs in a block."""
        blocks = -(-self.inputs // _BLOCK)
        return blocks, len(self.rows), -(-self.inputs // blocks)

    def cut(self, weight: Tensor) -> Tensor:
        blocks, rows, width = self.shape
        matrix = weight.reshape(-1, self.inputs).index_select(0, self.rows)
        return functional.pad(matrix, (0, blocks * width - self.inputs)).view(rows, blocks, width).transpose(0, 1)

    def uncut(self, part: Tensor) -> Tensor:
        return part.view(self.shape).transpose(0, 1).flatten(1)[:, : self.inputs]


class Sketcher:
    """Picks the weights to watch: in a large model, a secret sample of each layer's rows."""

    def __init__(self, server: Server) -> None:
        slots = server.layout.matrices
        most = max(_FEWEST_ROWS, _VALUES // sum(slot.shape[1:].numel() for slot in slots))
        generator = seeds.generator(server.seed, "rows")
        self.layers = []
        for slot in slots:
            # A layer with a row for each class may be the output layer, which names the target.
            count = slot.shape[0] if slot.shape[0] == server.classes else most
            rows = torch.randperm(slot.shape[0], generator=generator)[:count].sort().values
            self.layers.append(Layer(slot, rows.to(server.layout.device)))
        self.sizes = [torch.Size(layer.shape).numel() for layer in self.layers]

    def of_tensors(self, tensors: list[Tensor]) -> Tensor:
        """The sketch of one tensor for each layer."""
        return torch.cat([layer.cut(tensor).flatten() for layer, tensor in zip(self.layers, tensors, strict=True)])

    def of_delta(self, delta: Tensor) -> Tensor:
        """An update's sketch, of length 1 so that boosting or shrinking it changes nothing."""
        return unit(self.of_tensors([delta[layer.slot.span] for layer in self.layers]))

    def parts(self, sketches: Tensor) -> list[Tensor]:
        """For each layer, a stack of sketches as blocks x (sketches · rows) x inputs."""
        return [
            part.reshape(-1, *layer.shape).transpose(0, 1).flatten(1, 2)
            for layer, part in zip(self.layers, sketches.split(self.sizes, dim=1), strict=True)
        ]


class Whitener:
    """Decorrelates each layer's inputs, as measured on the rows of recent updates.

    A row of an update is a sum of the layer's inputs over the client's images. Features that all
    data has dominate it; after whitening, one that only this client's data has stands out.
    """

    def __init__(self, sketcher: Sketcher, sketches: Tensor) -> None:
        self._sketcher = sketcher
        self._maps = []
        for part in sketcher.parts(_evened(sketches, sketcher.sizes)):
            moment = part.mT @ part / part.shape[1]
            power = moment.diagonal(dim1=1, dim2=2).mean()
            identity = torch.eye(part.shape[2]).to(part)
            root = torch.linalg.cholesky(moment / (power + TINY) + _DAMPING * identity)
            inverse = torch.linalg.solve_triangular(root, identity, upper=False)
            whitened_power = ((inverse @ moment) * inverse).sum(dim=2).mean()
            # A layer that no client trains is left out.
            self._maps.append(inverse.mT * torch.where(power > TINY, whitened_power.rsqrt(), 0))

    def __call__(self, sketches: Tensor) -> Tensor:
        """A stack of sketches, whitened."""
        return self._through(sketches, self._maps)

    def direction(self, whitened: Tensor) -> Tensor:
        """The sketch whose product with any sketch is that sketch's whitened product with `whitened`."""
        return self._through(whitened[None], [matrix.mT for matrix in self._maps])[0]

    def _through(self, sketches: Tensor, maps: list[Tensor]) -> Tensor:
        mapped = [part @ matrix for part, matrix in zip(self._sketcher.parts(sketches), maps, strict=True)]
        return torch.cat([part.reshape(len(part), len(sketches), -1).transpose(0, 1).flatten(1) for part in mapped], 1)


def _evened(sketches: Tensor, sizes: list[int]) -> Tensor:
    """The sketches with each layer cut to a few times its median length, so that no one of them sets its scale."""
    parts = []
    for part in sketches.split(sizes, dim=1):
        lengths = part.norm(dim=1, keepdim=True)
        most = _MOST_LENGTHS * lengths.where(lengths > 0, torch.nan).nanmedian()
        parts.append(part * (most / lengths).nan_to_num(1).clamp(max=1))
    return torch.cat(parts, dim=1)


def unit(vectors: Tensor) -> Tensor:
    """Vectors along the last axis at length 1; a zero vector stays zero."""
    # Squares of very small values underflow, so the largest value is brought to 1 first.
    largest = vectors.detach().abs().amax(dim=-1, keepdim=True)
    vectors = vectors / largest.where(largest > 0, 1)
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp(min=1)


def evenly_spread(sketches: Tensor) -> Tensor:
    """Which sketches of length 1 move all weights about equally, as Adam does."""
    return torch.stack([sketch.square().norm().square() * len(sketch) < _EVEN for sketch in sketches]).cpu()
