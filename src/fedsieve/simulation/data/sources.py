"""Reading a data set from an .npz file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from fedsieve.simulation.catalog import EMBEDDED
from fedsieve.simulation.data.dataset import Dataset, Images

_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_CHANNELS = (1, 3, 4)
MOST_CLASSES = 100_000


def load(source: str, device: torch.device) -> Dataset:
    """The embedded data set, or the one in an .npz file."""
    path = Path(__file__).with_name(f"{EMBEDDED}.npz") if source == EMBEDDED else Path(source)
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not an .npz file")
        with np.load(path) as arrays:
            return _dataset(arrays, device)
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot use {path}: {error}.") from error


def _dataset(arrays: np.lib.npyio.NpzFile, device: torch.device) -> Dataset:
    if missing := [name for name in _ARRAYS if name not in arrays]:
        raise ValueError(f"it lacks {', '.join(missing)}; it has {', '.join(arrays)}")
    train, test = (
        Images(_pixels(f"x_{split}", arrays[f"x_{split}"]), _labels(f"y_{split}", arrays[f"y_{split}"]))
        for split in ("train", "test")
    )
    for split, images in (("train", train), ("test", test)):
        if len(images.pixels) != len(images):
            raise ValueError(f"x_{split} has {len(images.pixels)} images, but y_{split} has {len(images)} labels")
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise ValueError("the images of x_train and x_test differ in size")
    count = int(max(train.labels.max(), test.labels.max())) + 1
    classes = arrays["classes"].astype(str).tolist() if "classes" in arrays else [str(k) for k in range(count)]
    if len(classes) < count:
        raise ValueError(f"classes has {len(classes)} names, but the labels go up to {count - 1}")
    return Dataset(train.to(device), test.to(device), classes)


def _pixels(name: str, array: np.ndarray) -> torch.Tensor:
    """Bytes, N x H x W x C, from grey, channels-first or channels-last images in [0, 1] or [0, 255]."""
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim == 4 and array.shape[3] not in _CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or not array.size or array.dtype.kind not in "buif":
        raise ValueError(f"{name} must hold images of numbers, N x H x W or N x H x W x C with 1, 3 or 4 channels")
    if array.dtype != np.uint8:
        if not 0 <= array.min() <= array.max() <= 255:
            raise ValueError(f"{name} must lie in [0, 1] or [0, 255], but spans {array.min()} to {array.max()}")
        array = np.rint(array * (255.0 if array.max() <= 1 else 1.0)).astype(np.uint8)
    return torch.from_numpy(np.ascontiguousarray(array[..., :3]))


def _labels(name: str, array: np.ndarray) -> torch.Tensor:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or array.dtype.kind not in "buif" or (array % 1 != 0).any():
        raise ValueError(f"{name} must hold one whole number for each image")
    if (array < 0).any() or (array.astype(float) >= MOST_CLASSES).any():
        raise ValueError(f"{name} must lie in 0 to {MOST_CLASSES - 1}")
    return torch.from_numpy(array.astype(np.int64))
