"""Public data sets by name: downloaded once from the Hugging Face Hub, and kept decoded."""

import io
from pathlib import Path

import filelock
import huggingface_hub
import numpy as np

from fedsieve.core import storage
from fedsieve.simulation import cache, catalog
from fedsieve.simulation.data import arrays, parquet

_SPLITS = ("train", "test")


def read(name: str) -> arrays.Arrays:
    folder = cache.folder("data", name)
    decoded = folder / "decoded.npz"
    with filelock.FileLock(folder / "lock"):
        if not decoded.exists():
            files = parquet.files(folder)
            files = files if files.keys() >= set(_SPLITS) else _download(name, folder)
            found = parquet.read(files, 32 if name == "gtsrb" else None)
            if name == "emnist":  # stored lying on their sides
                found |= {f"x_{split}": found[f"x_{split}"].swapaxes(1, 2) for split in _SPLITS}
            np.savez(content := io.BytesIO(), **found)  # type: ignore[arg-type]
            storage.write_atomically(decoded, content.getvalue())
    return arrays.read_npz(decoded)


def _download(name: str, folder: Path) -> dict[str, list[Path]]:
    source = catalog.DATA_SETS[name]
    patterns = {split: f"{source.folder}/{split}-*.parquet" for split in _SPLITS}
    try:
        snapshot = huggingface_hub.snapshot_download(
            source.repository, repo_type="dataset", revision=source.revision, allow_patterns=list(patterns.values())
        )
        files = {split: sorted(Path(snapshot).glob(pattern)) for split, pattern in patterns.items()}
        if not all(files.values()):
            raise FileNotFoundError("the repository lacks a split")
    except Exception as error:  # the Hub's client lets its transport's own errors through
        raise ValueError(
            f"it could not be downloaded ({type(error).__name__}). Put train-00000-of-00001.parquet and "
            f"test-00000-of-00001.parquet from https://huggingface.co/datasets/{source.repository} into {folder}, "
            f"or put torchvision's folder {source.torchvision} or a file {name}.npz beside the configuration"
        ) from error
    return files
