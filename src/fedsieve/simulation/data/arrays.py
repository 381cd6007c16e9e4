"""A data set as arrays, under the names of an .npz file. Every reader gives these."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from fedsieve.simulation.data import roles, tones
from fedsieve.simulation.data.dataset import Dataset, Images
from fedsieve.simulation.data.notes import listed, warn

Arrays = dict[str, np.ndarray]
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)

_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_CHANNELS = (1, 3, 4)
_TEST_EVERY = 5
MOST_CLASSES = 100_000


def read_npz(path: Path) -> Arrays:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an .npz file, a Parquet file or a folder")
    with np.load(path) as file:
        names = {name: name for name in file}
        if names.keys().isdisjoint(("x_test", "y_test")):
            validation = [name for name in file if name[:2] in ("x_", "y_") and roles.exactly(name[2:]) == "validation"]
            names |= {name: f"{name[0]}_test" for name in validation}
        unused = [key for key, name in names.items() if name not in (*_ARRAYS, "classes")]
        if unused and "x_train" in names:
            warn(f"Skipped the arrays {listed(unused)} in {listed([path])}.")
        return {name: np.empty(0) if key in unused else file[key] for key, name in names.items()}


def dataset(arrays: Arrays) -> Dataset:
    """Check the arrays. With no test split, every fifth image of each class becomes one."""
    if arrays.keys() & set(_ARRAYS) == {"x_train", "y_train"}:
        whole = dataset(arrays | {"x_test": arrays["x_train"], "y_test": arrays["y_train"]})
        held = torch.zeros(len(whole.train), dtype=torch.bool)
        held[whole.train.labels.argsort(stable=True)[_TEST_EVERY - 1 :: _TEST_EVERY]] = True
        if not held.any():
            raise ValueError(f"it has only {len(held)} images")
        return Dataset(whole.train[~held], whole.train[held], whole.classes)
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
    return Dataset(train, test, classes)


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
    opaque = _opaque(name, array) if array.shape[3] == 4 else array
    return torch.from_numpy(np.require(opaque, requirements=["C", "W"]))


def _opaque(name: str, array: np.ndarray) -> np.ndarray:
    opaque, on_black = np.empty_like(array[..., :3], order="C"), np.zeros(len(array), dtype=bool)
    for position, image in enumerate(array):
        try:
            opaque[position], on_black[position] = tones.flattened(image)
        except ValueError as error:
            raise ValueError(f"{name} has four channels, taken for RGBA, but of image {position}, {error}") from error
    if on_black.any():
        warn(f"{on_black.sum():,} transparent images of {name} would vanish on white, and were put on black.")
    return opaque


def _labels(name: str, array: np.ndarray) -> torch.Tensor:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or array.dtype.kind not in "buif" or (array % 1 != 0).any():
        raise ValueError(f"{name} must hold one whole number for each image")
    if (array < 0).any() or (array.astype(float) >= MOST_CLASSES).any():
        raise ValueError(f"{name} must lie in 0 to {MOST_CLASSES - 1}")
    return torch.from_numpy(array.astype(np.int64))
