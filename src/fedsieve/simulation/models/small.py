"""Models that a CPU trains in seconds."""

import math

from torch import nn

Shape = tuple[int, int, int]


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 256),
        nn.ReLU(inplace=True),
        nn.Linear(256, 128),
        nn.ReLU(inplace=True),
        nn.Linear(128, classes),
    )


def cnn(shape: Shape, classes: int, filters: int = 16, kernel: int = 3, hidden: int = 128) -> nn.Module:
    channels, height, width = shape
    return nn.Sequential(
        nn.Conv2d(channels, filters, kernel, padding=kernel // 2),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(filters, 2 * filters, kernel, padding=kernel // 2),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(2 * filters * (height // 4) * (width // 4), hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, classes),
    )


def wide_cnn(shape: Shape, classes: int) -> nn.Module:
    return cnn(shape, classes, filters=32, kernel=5, hidden=512)


def bn_cnn(shape: Shape, classes: int) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for out, stride in ((16, 2), (32, 2), (64, 1), (64, 2)):
        layers += [nn.Conv2d(channels, out, 3, stride, 1, bias=False), nn.BatchNorm2d(out), nn.ReLU(inplace=True)]
        channels = out
    if max(height, width) > 32:
        layers.append(nn.AdaptiveAvgPool2d(4))
        height = width = 32
    features = channels * math.ceil(height / 8) * math.ceil(width / 8)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, classes))
