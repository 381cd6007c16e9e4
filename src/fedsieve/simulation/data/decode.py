"""From encoded image files to one array."""

import functools
import io
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageOps, UnidentifiedImageError

from fedsieve.simulation.data import tones
from fedsieve.simulation.data.notes import Tell, listed, warn

Encoded = Path | bytes

_LARGEST_KEPT = 256
_LARGEST_CHOSEN = 64
_LARGEST_OWN = 1024
MOST_BYTES = 16 << 30
# Pillow only recognises these, or has another program run them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_DEEP_COLOUR = re.compile(r";16[BLN]|65535")


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


@functools.cache
def suffixes() -> set[str]:
    """Those of the files that Pillow reads. An MPO file opens as a JPEG."""
    return {suffix for suffix, name in Image.registered_extensions().items() if name in (*_formats(), "MPO")}


@dataclass
class _Survey:
    """What all images have to agree on, and the positions of those that need a word."""

    sizes: list[tuple[int, int]] = field(default_factory=list)
    grey: bool = True
    peak: float = 0
    deep: list[int] = field(default_factory=list)
    faint: list[int] = field(default_factory=list)
    on_black: list[int] = field(default_factory=list)
    animated: list[int] = field(default_factory=list)

    def add(self, image: Image.Image) -> None:
        sideways = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        if _is_deep(image):
            self.peak = max(self.peak, tones.peak(np.asarray(image)))
            self.deep.append(len(self.sizes))
        if getattr(image, "is_animated", False):
            self.animated.append(len(self.sizes))
        self.grey &= ImageMode.getmode(image.mode).basemode == "L"
        self.sizes.append((image.width, image.height) if sideways else (image.height, image.width))


def decode(
    files: Sequence[Encoded],
    size: int | tuple[int, int] | None,
    channels: int | None = None,
    choose: bool = True,
    tell: Tell = warn,
) -> np.ndarray:
    """N x H x W x C bytes: grey if all images are, and else RGB. `size` is a side, or the height and the width.

    With no `size`, images of one size up to 256 pixels keep it, and others become squares of their median side, up
    to 64. Without `choose`, images of one size up to 1,024 pixels keep it, and others are refused.
    """
    survey = _Survey()
    for position in range(len(files)):
        with _opened(files, position) as image:
            survey.add(image)
    size = size or _own_size(survey.sizes, choose)
    height, width = (size, size) if isinstance(size, int) else size
    shape = (len(files), height, width, channels or (1 if survey.grey else 3))
    if np.prod(shape) > MOST_BYTES:
        raise ValueError(f"its images need more than {MOST_BYTES >> 30} GiB at {width} x {height}; choose a lower size")
    pixels = np.empty(shape, dtype=np.uint8)
    for position, row in enumerate(pixels):
        with _opened(files, position) as image:
            plain = _shown(image, position, survey).convert("L" if shape[3] == 1 else "RGB")
            row[:] = np.asarray(plain.resize((width, height), Image.Resampling.BILINEAR)).reshape(row.shape)
    _account(files, survey, tell)
    return pixels


def _own_size(sizes: list[tuple[int, int]], choose: bool) -> int | tuple[int, int]:
    if len(set(sizes)) == 1 and max(sizes[0]) <= (_LARGEST_KEPT if choose else _LARGEST_OWN):
        return sizes[0]
    if not choose:
        raise ValueError("The images are large or of several sizes: give the model's input size with --size.")
    return min(statistics.median_low(map(min, sizes)), _LARGEST_CHOSEN)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _shown(image: Image.Image, position: int, survey: _Survey) -> Image.Image:
    """Upright, with eight bits a channel and no transparency."""
    # Of 16-bit colour, Pillow keeps only the upper byte. Its decoder's arguments tell so, until it has run.
    cut = any(_DEEP_COLOUR.search(str(tile[3])) for tile in getattr(image, "tile", ()))
    ImageOps.exif_transpose(image, in_place=True)
    if _is_deep(image):
        values = np.asarray(image)
        pixels = tones.narrowed(values, tones.white(survey.peak))
        if tones.is_faint(pixels) and tones.spread(values):
            survey.faint.append(position)
        return Image.fromarray(pixels)
    if cut and np.asarray(image.convert("RGB")).max() <= tones.FAINT:
        survey.faint.append(position)
    if not image.has_transparency_data:
        return image
    pixels, on_black = tones.flattened(np.asarray(image.convert("RGBA")))
    if on_black:
        survey.on_black.append(position)
    return Image.fromarray(pixels)


def _account(files: Sequence[Encoded], survey: _Survey, tell: Tell) -> None:
    def named(positions: list[int]) -> str:
        return listed([_name(files, position) for position in positions])

    faint = f"use so little of their range that they are nearly blank at 8 bits: {named(survey.faint)}"
    if 2 * len(survey.faint) >= len(files):
        raise ValueError(f"Scale the images to 8 bits yourself. These 16-bit or float images {faint}.")
    if survey.faint:
        tell(f"These 16-bit or float images {faint}.")
    if survey.deep:
        top = tones.white(survey.peak)
        tell(f"The 16-bit or float images reach {survey.peak:g}, so {top} was taken for white: {named(survey.deep)}.")
    if survey.on_black:
        tell(f"These transparent images would vanish on white, and were put on black: {named(survey.on_black)}.")
    if survey.animated:
        tell(f"Only the first frame was read of {named(survey.animated)}.")


def _name(files: Sequence[Encoded], position: int) -> str:
    return str(files[position]) if isinstance(files[position], Path) else f"image {position}"


@contextmanager
def _opened(files: Sequence[Encoded], position: int) -> Iterator[Image.Image]:
    file = files[position]
    try:
        # Given a path, Pillow maps a TIFF into memory, and garbles it if it lies on its side.
        with (
            file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as content,
            Image.open(content, formats=_formats()) as image,
        ):
            yield image
    except UnidentifiedImageError as error:
        raise ValueError(f"{_name(files, position)} is not a readable image (its format is unknown)") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{_name(files, position)} is not a readable image ({error})") from error
