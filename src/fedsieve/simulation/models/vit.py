"""A small vision transformer (Dosovitskiy et al., 2021)."""

import torch
from torch import Tensor, nn

from fedsieve.simulation.models.small import Shape


class VisionTransformer(nn.Module):
    """Cuts an image of any size into a grid of 4 x 4 tokens."""

    def __init__(self, shape: Shape, classes: int, size: int = 64, depth: int = 4) -> None:
        super().__init__()
        channels, height, width = shape
        patch = (-(-height // 4), -(-width // 4))
        self.pad = nn.ZeroPad2d((0, 4 * patch[1] - width, 0, 4 * patch[0] - height))
        self.embed = nn.Conv2d(channels, size, patch, patch)
        self.position = nn.Parameter(0.02 * torch.randn(16, size))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(size, 4, 2 * size, 0.0, batch_first=True, norm_first=True)
                for _ in range(depth)
            )
        )
        self.norm = nn.LayerNorm(size)
        self.head = nn.Linear(size, classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(self.pad(images)).flatten(2).transpose(1, 2) + self.position
        return self.head(self.norm(self.blocks(tokens)).mean(dim=1))
