"""Multichannel series from the arrays of an .npz file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsieve.simulation.config import Data
from fedsieve.simulation.data import arrays, split
from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.examples import Examples


def dataset(settings: Data) -> Dataset:
    """N x C x T floats, with each channel standardised over the training series."""
    owners = f"{settings.split_by}_train"
    found = arrays.read_npz(Path(settings.source), also=(owners, f"{settings.split_by}_test"))
    groups = None
    if settings.split_by:
        if owners not in found or found[owners].shape != found.get("y_train", found[owners]).shape[:1]:
            raise ValueError(f"data.split_by needs an array {owners} with a value for each series")
        groups = split.numbered(found[owners])
    train, test, classes = arrays.splits(found, lambda name, x, y: Examples(_values(name, x), y), "series", groups)
    deviation, mean = torch.std_mean(train.values, dim=(0, 2), keepdim=True)
    deviation = deviation.where(deviation > 0, 1)
    train, test = (Examples((part.values - mean) / deviation, part.labels, part.groups) for part in (train, test))
    return Dataset(train, test, classes, "series")


def _values(name: str, array: np.ndarray) -> Tensor:
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise ValueError(f"{name} must hold series of numbers, N x T or N x C x T, but has shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinite values; fill the gaps first")
    return torch.from_numpy(array.astype(np.float32)).reshape(len(array), -1, array.shape[-1])
