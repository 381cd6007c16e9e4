"""From transparency and deep values to the eight bits that a viewer shows."""

import numpy as np

_WHITES = (1, 255, 1023, 4095, 16383, 65535)
FAINT = 16  # the grey levels that 12 bits fill when they are taken for 16
_PALE = 64


def flattened(pixels: np.ndarray) -> tuple[np.ndarray, bool]:
    """An RGBA image's bytes on white, or on black if white would hide it; and whether it is on black."""
    colour, alpha = pixels[..., :3], pixels[..., 3:]
    if alpha.min() == 255:
        return colour, False
    if alpha.max() < FAINT and np.ptp(pixels, axis=(0, 1)).any():
        raise ValueError(f"it is all but invisible: its alpha channel reaches only {alpha.max()} of 255")
    on_black = colour * (alpha / np.float32(255))
    on_white = on_black + (255 - alpha)
    white, black = (np.ptp(image, axis=(0, 1)).max() for image in (on_white, on_black))
    hidden = bool(white < _PALE and black > 2 * white)
    return np.rint(on_black if hidden else on_white).astype(np.uint8), hidden


def peak(values: np.ndarray) -> float:
    low, high = float(values.min()), float(values.max())
    if not 0 <= low <= high <= _WHITES[-1]:
        raise ValueError(
            f"it has values from {low:g} to {high:g}, so its black and white are unknown: save it with 8 bits"
        )
    return high


def white(highest: float) -> int:
    """The top of the smallest usual range that holds a value: 1, or that of 8, 10, 12, 14 or 16 bits."""
    return next(top for top in _WHITES if highest <= top)


def narrowed(values: np.ndarray, top: int) -> np.ndarray:
    return np.rint(values * np.float32(255 / top)).astype(np.uint8)


def spread(values: np.ndarray) -> float:
    """The range of an image's values, less a few stray pixels."""
    return float(np.ptp(np.percentile(values, [1, 99])))


def is_faint(pixels: np.ndarray) -> bool:
    return spread(pixels) <= FAINT
