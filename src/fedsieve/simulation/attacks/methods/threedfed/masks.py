"""Noise masks: they even out the output rows' energies and set colluders apart, yet cancel in the mean."""

import torch
from torch import Tensor

_ROWS = 5
_STEPS = 30


def noise_masks(update: Tensor, target: int, members: int, alpha: float, generator: torch.Generator) -> Tensor:
    """A mask for each member of a group, shaped like the output layer's `update`.

    A higher `alpha` buys more energy in the masked rows with longer masks.
    """
    rows = [row for row in torch.randperm(len(update), generator=generator).tolist() if row != target][:_ROWS]
    noise = 0.01 * torch.randn(members, len(rows), update.shape[1], generator=generator).to(update)
    noise = (noise - noise.mean(dim=0)).requires_grad_()
    optimizer, multiplier = torch.optim.SGD([noise], 0.1, momentum=0.9, weight_decay=5e-4), 1.0
    for _ in range(_STEPS):
        energies = (update[rows] + noise).abs().sum(dim=2).clamp(min=1e-6)
        leftover = noise.sum(dim=0).norm()
        lengths = noise.flatten(1).norm(dim=1).sum()
        loss = alpha * (0.1 / energies).sum() + 0.03 * (1 - alpha) * lengths
        loss += 0.01 * members * multiplier * leftover  # each member's loss has this term
        optimizer.zero_grad()
        (loss / (1 + multiplier)).backward()
        optimizer.step()
        multiplier += 0.1 * float(leftover.detach())
    masks = update.new_zeros(members, *update.shape)
    # At a high alpha, so few steps leave the sum longer than a mask.
    masks[:, rows] = (noise - noise.mean(dim=0)).detach()
    return masks
