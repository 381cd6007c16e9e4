"""ResNet for small images (He et al., 2016): a 3 x 3 stem and no max-pool."""

from functools import partial

from torch import Tensor, nn

from fedsieve.simulation.models.small import Shape


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features).relu_()).add_(self.shortcut(features)).relu_()


def resnet(shape: Shape, classes: int, depths: tuple[int, ...], width: int) -> nn.Module:
    layers: list[nn.Module] = [_convolution(shape[0], width, 3), nn.ReLU(inplace=True)]
    for level, depth in enumerate(depths):
        for position in range(depth):
            stride = 2 if level and not position else 1
            layers.append(Block(width, width * stride, stride))
            width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def resnet11(shape: Shape, classes: int) -> nn.Module:
    """A strided stem, four blocks, and two linear layers: cheap on a CPU."""
    blocks = (Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2), Block(64, 64, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, classes))
    return nn.Sequential(_convolution(shape[0], 16, 3, 2), nn.ReLU(inplace=True), *blocks, *head)


resnet18 = partial(resnet, depths=(2, 2, 2, 2), width=32)
resnet34 = partial(resnet, depths=(3, 4, 6, 3), width=32)
resnet18_full = partial(resnet18, width=64)
resnet34_full = partial(resnet34, width=64)
