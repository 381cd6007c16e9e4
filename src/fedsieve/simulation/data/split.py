"""Splitting examples: into training and test, and among clients."""

import numpy as np
import torch
from torch import Tensor

from fedsieve.simulation.data.notes import warn

_TEST_EVERY = 5


def numbered(marks: np.ndarray) -> Tensor:
    """A number for each value, the same for equal ones."""
    return torch.from_numpy(np.unique(marks, return_inverse=True)[1])


def held_out(labels: Tensor, noun: str = "rows") -> Tensor:
    """A mask of every fifth example of each class."""
    held = torch.zeros(len(labels), dtype=torch.bool)
    held[labels.argsort(stable=True)[_TEST_EVERY - 1 :: _TEST_EVERY]] = True
    if not held.any():
        raise ValueError(f"it has only {len(held)} {noun}")
    return held


def by_group(groups: Tensor, clients: int) -> list[Tensor]:
    """The indices of each of the `clients` largest groups."""
    owners, sizes = groups.cpu().unique(return_counts=True)
    if len(owners) < clients:
        raise ValueError(f"federation.clients is {clients}, but data.split_by has only {len(owners)} values.")
    largest = owners[sizes.argsort(descending=True, stable=True)[:clients]].sort().values
    shards = [(groups.cpu() == owner).nonzero()[:, 0] for owner in largest]
    if left := len(groups) - sum(map(len, shards)):
        warn(f"The {clients} largest of {len(owners):,} groups are clients; {left:,} examples belong to none.")
    return shards


def dirichlet(labels: Tensor, clients: int, alpha: float, seed: int, noun: str = "images") -> list[Tensor]:
    """Disjoint shards of indices, none empty. Each class is shared out by its own Dirichlet draw."""
    if len(labels) < clients:
        raise ValueError(f"federation.clients is {clients}, but there are only {len(labels)} training {noun}.")
    rng = np.random.default_rng(seed)
    marks = labels.cpu().numpy()
    owners = np.empty(len(marks), dtype=np.int64)
    for label in np.unique(marks):
        members = np.flatnonzero(marks == label)
        owners[members] = rng.choice(clients, len(members), p=rng.dirichlet(np.full(clients, alpha)))
    # Redrawing until no shard is empty may never end at a low alpha, so the largest shard gives.
    sizes = np.bincount(owners, minlength=clients)
    for client in np.flatnonzero(sizes == 0):
        donor = sizes.argmax()
        owners[rng.choice(np.flatnonzero(owners == donor))] = client
        sizes[donor] -= 1
        sizes[client] = 1
    return list(torch.from_numpy(owners.argsort(kind="stable")).split(sizes.tolist()))
