"""Distances and angles between vectors, from their Gram matrix or from short stand-ins."""

from torch import Tensor
from torch.nn import functional


def squared_distances(gram: Tensor) -> Tensor:
    lengths = gram.diagonal()
    return (lengths[:, None] + lengths - 2 * gram).clamp(min=0)


def cosines(gram: Tensor) -> Tensor:
    """A zero vector has cosine 0 with all."""
    lengths = gram.diagonal().sqrt().clamp(min=1e-150)
    return (gram / lengths[:, None] / lengths).clamp(-1, 1)


def folded(vector: Tensor, width: int) -> Tensor:
    """The sums of every `width`-th value. With a prime width, that roughly keeps lengths and angles."""
    if len(vector) <= width:
        return vector.clone()
    return functional.pad(vector, (0, -len(vector) % width)).view(-1, width).sum(dim=0)


def unit(vectors: Tensor) -> Tensor:
    """Vectors along the last axis at length 1; a zero vector stays zero."""
    # Squares of very small values underflow, so the largest value is brought to 1 first.
    largest = vectors.detach().abs().amax(dim=-1, keepdim=True)
    vectors = vectors / largest.where(largest > 0, 1)
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp(min=1)
