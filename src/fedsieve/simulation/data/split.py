"""Sharing a training set out among clients."""

import numpy as np
import torch
from torch import Tensor


def dirichlet(labels: Tensor, clients: int, alpha: float, seed: int) -> list[Tensor]:
    """Disjoint shards of indices, none empty. Each class is shared out by its own Dirichlet draw."""
    if len(labels) < clients:
        raise ValueError(f"federation.clients is {clients}, but there are only {len(labels)} training images.")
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
