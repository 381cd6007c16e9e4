"""Distances and angles between vectors, from their Gram matrix alone."""

from torch import Tensor


def squared_distances(gram: Tensor) -> Tensor:
    lengths = gram.diagonal()
    return (lengths[:, None] + lengths - 2 * gram).clamp(min=0)


def cosines(gram: Tensor) -> Tensor:
    """A zero vector has cosine 0 with all."""
    lengths = gram.diagonal().sqrt().clamp(min=1e-150)
    return (gram / lengths[:, None] / lengths).clamp(-1, 1)
