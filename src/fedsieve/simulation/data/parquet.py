"""Parquet files as the Hugging Face Hub has them: a column of encoded images, and one of labels."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import parquet

from fedsieve.simulation.data import roles, walk
from fedsieve.simulation.data.arrays import Arrays
from fedsieve.simulation.data.decode import decode
from fedsieve.simulation.data.notes import listed, warn

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class")


def files(path: Path) -> dict[str, list[Path]]:
    """One file as the training split, or a folder's files by the split that their names tell."""
    if path.is_file():
        return {"train": [path]}
    splits: dict[str, list[Path]] = {}
    for file in sorted(path.iterdir()):
        if file.suffix.lower() == ".parquet" and not walk.is_hidden(file):
            begins = (split for split in ("train", "test") if file.name.lower().startswith(split))
            splits.setdefault(next(begins, roles.within(file.stem) or "other"), []).append(file)
    if splits and "train" not in splits:
        raise ValueError("none of its Parquet files has a name that begins with 'train'")
    return splits


def has_images(path: Path) -> bool:
    """Whether a file has a column of images, or of other bytes that no table could use."""
    columns = parquet.read_schema(path)
    encoded = any(pyarrow.types.is_binary(kind) or pyarrow.types.is_struct(kind) for kind in columns.types)
    return encoded or any(name.lower() in _IMAGE_COLUMNS for name in columns.names)


def _used(found: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """The training split, and the first of the test and validation splits that has labels."""
    tests = (found[role] for role in roles.HELD_OUT if role in found and _has_labels(found[role][0]))
    splits = {"train": found["train"]} | ({"test": test} if (test := next(tests, None)) else {})
    if unused := [path for paths in found.values() if paths not in splits.values() for path in paths]:
        warn(f"Skipped {listed(unused)}: they have no labels, or are in no split that is used.")
    return splits


def _has_labels(path: Path) -> bool:
    """The Hub withholds a split's labels by leaving them out, or by setting all to -1."""
    columns = [name for name in parquet.read_schema(path).names if name.lower() in _LABEL_COLUMNS]
    labels = parquet.read_table(path, columns=columns).columns
    return any(label not in (-1, None) for column in labels for label in column.to_pylist())


def read(found: dict[str, list[Path]], size: int | None) -> Arrays:
    splits = _used(found)
    tables = [pyarrow.concat_tables(parquet.read_table(path) for path in paths) for paths in splits.values()]
    table = pyarrow.concat_tables(tables)
    image, label = _column(table, _IMAGE_COLUMNS), _column(table, _LABEL_COLUMNS)
    encoded: list[Any] = [cell.get("bytes") if isinstance(cell, dict) else cell for cell in table[image].to_pylist()]
    if not encoded or not all(isinstance(cell, bytes) for cell in encoded):
        raise ValueError(f"its column {image!r} must hold the bytes of an image file in every row")
    if table[label].null_count:
        raise ValueError(f"its column {label!r} has empty cells")

    arrays, labels = {}, np.array(table[label].to_pylist())
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    if labels.dtype.kind == "U":
        arrays["classes"], labels = np.unique(labels, return_inverse=True)
    elif names := features.get(label, {}).get("names"):
        arrays["classes"] = np.array(names)
    cut = [len(tables[0])]
    for split, x, y in zip(splits, np.split(decode(encoded, size), cut), np.split(labels, cut), strict=False):
        arrays |= {f"x_{split}": x, f"y_{split}": y}
    return arrays


def _column(table: pyarrow.Table, wanted: tuple[str, ...]) -> str:
    names = {name.lower(): name for name in table.column_names}
    if found := next((names[name] for name in wanted if name in names), None):
        return found
    raise ValueError(f"it has no column named {' or '.join(wanted)}; it has {', '.join(table.column_names)}")
