"""The images that a real server holds, as its model's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsieve.simulation.data import decode, folders, walk
from fedsieve.simulation.data.notes import Tell

_MOST_IMAGES = 1000
_BLANK = 2  # grey levels


@dataclass(frozen=True)
class Inputs:
    """How a folder of images becomes the model's input: resized, scaled to [0, 1], less `mean`, over `std`."""

    folder: Path
    mean: Sequence[float]
    std: Sequence[float]
    size: tuple[int, int] | None = None

    def read(self, labelled: bool, tell: Tell, skip: Callable[[Path, str], None]) -> tuple[Tensor, Tensor | None]:
        """Up to 1,000 images, spread over the folder. If `labelled`, its subfolders' positions are the labels."""
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3) or min(self.std) <= 0:
            raise ValueError("--mean and --std need one number for each channel, 1 or 3, and deviations above 0.")
        found, skipped = walk.image_files(self.folder)
        named = folders.labelled(self.folder, found) if labelled else dict.fromkeys(found, "")
        skipped |= {path: "in no class folder" for path in found if path not in named}
        for path, reason in skipped.items():
            skip(path, reason)
        paths = list(named)[:: -(-len(named) // _MOST_IMAGES)]
        if len(paths) < len(named):
            tell(f"{len(paths):,} of the {len(named):,} images were used, evenly spread.")
        pixels = decode.decode(paths, self.size, len(self.mean), choose=False, tell=tell)
        if 2 * (np.ptp(pixels, axis=(1, 2)).max(axis=1) <= _BLANK).sum() > len(paths):
            raise ValueError(f"Most images in {self.folder} are blank, and no backdoor would show on them.")
        images = (torch.from_numpy(pixels) / 255 - torch.tensor(self.mean)) / torch.tensor(self.std)
        classes = folders.class_names(named.values())
        labels = torch.tensor([classes.index(named[path]) for path in paths]) if len(classes) > 1 else None
        return images.permute(0, 3, 1, 2), labels
