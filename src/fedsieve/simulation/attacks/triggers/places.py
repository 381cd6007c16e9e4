"""Whether a recovered trigger lies where the true one does."""

from torch import Tensor
from torch.nn import functional


def mostly_near(change: Tensor, area: Tensor, reach: tuple[int, int]) -> bool:
    """Whether over half of a change's energy is in a mask over its last two axes, or within `reach` of it."""
    near = functional.max_pool2d(area[None].float(), (2 * reach[0] + 1, 2 * reach[1] + 1), 1, reach)[0]
    energy = change.to(near).square()
    return bool(2 * (energy * near).sum() > energy.sum())
