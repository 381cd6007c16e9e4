"""A data set as arrays, under the names of an .npz file. Every reader gives these."""

import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedsieve.simulation.data import roles, split, tones
from fedsieve.simulation.data.dataset import Dataset, Images
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.data.notes import listed, warn

Arrays = dict[str, np.ndarray]
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)

_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_CHANNELS = (1, 3, 4)
MOST_CLASSES = 100_000


def read_npz(path: Path, also: Collection[str] = ()) -> Arrays:
    """The arrays of a data set, and those named in `also`."""
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an .npz file, a Parquet file or a folder")
    with np.load(path) as file:
        names = {name: name for name in file}
        if names.keys().isdisjoint(("x_test", "y_test")):
            validation = [name for name in file if name[:2] in ("x_", "y_") and roles.exactly(name[2:]) == "validation"]
            names |= {name: f"{name[0]}_test" for name in validation}
        unused = [key for key, name in names.items() if name not in (*_ARRAYS, "classes", *also)]
        if unused and "x_train" in names:
            warn(f"Skipped the arrays {listed(unused)} in {listed([path])}.")
        return {name: np.empty(0) if key in unused else file[key] for key, name in names.items()}


def dataset(arrays: Arrays) -> Dataset:
    """The images that the arrays hold."""
    return Dataset(*splits(arrays, lambda name, x, y: Images(_pixels(name, x), y), "images"))


def splits(
    arrays: Arrays,
    examples: Callable[[str, np.ndarray, torch.Tensor], Examples],
    noun: str,
    groups: torch.Tensor | None = None,
) -> tuple[Examples, Examples, list[str]]:
    """Both splits, checked, and the classes. With no test split, every fifth example of each class becomes one.

    Args:
        examples: Makes a split from the name of its inputs, these, and its labels.
        groups: Of the training examples.
    """
    if arrays.keys() & set(_ARRAYS) == {"x_train", "y_train"}:
        both = arrays | {"x_test": arrays["x_train"], "y_test": arrays["y_train"]}
        whole, _, names = splits(both, examples, noun, groups)
        held = split.held_out(whole.labels, noun)
        return whole[~held], whole[held], names
    if missing := [name for name in _ARRAYS if name not in arrays]:
        raise ValueError(f"it lacks {', '.join(missing)}; it has {', '.join(arrays)}")
    train, test = (
        examples(f"x_{role}", arrays[f"x_{role}"], _labels(f"y_{role}", arrays[f"y_{role}"]))
        for role in ("train", "test")
    )
    for role, part in (("train", train), ("test", test)):
        if len(part.values) != len(part):
            raise ValueError(f"x_{role} has {len(part.values)} {noun}, but y_{role} has {len(part)} labels")
    if train.values.shape[1:] != test.values.shape[1:]:
        raise ValueError(f"the {noun} of x_train and x_test differ in size")
    count = int(max(train.labels.max(), test.labels.max())) + 1
    classes = arrays["classes"].astype(str).tolist() if "classes" in arrays else [str(k) for k in range(count)]
    if len(classes) < count:
        raise ValueError(f"classes has {len(classes)} names, but the labels go up to {count - 1}")
    return replace(train, groups=groups), test, classes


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
            raise ValueError(
                f"{name} must lie in [0, 1] or [0, 255], but spans {array.min()} to {array.max()}. "
                "If it holds series, set data.kind = 'series'"
            )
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
        raise ValueError(f"{name} must hold one whole number for each example")
    if (array < 0).any() or (array.astype(float) >= MOST_CLASSES).any():
        raise ValueError(f"{name} must lie in 0 to {MOST_CLASSES - 1}")
    return torch.from_numpy(array.astype(np.int64))
