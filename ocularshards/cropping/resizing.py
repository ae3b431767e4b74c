"""Pillow's bicubic filter as small products of matrices, which take half its time and stay within two levels of it."""

from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from ocularshards.cropping.jpeg import Pixels

# So many new rows are made by one product, from the few old ones that reach them.
_BAND = 10
# Sums of bytes times multiples of this are exact in float32, so every machine gets the same pixels.
_WEIGHT_STEP = 2.0**-14


def bicubic(pixels: Pixels, right: float, bottom: float, width: int, height: int) -> Pixels:
    """Return the pixels, up to the edges `right` and `bottom`, resized to `width` × `height`."""
    # Each pass clips, so their order shows. Pillow begins with the height where that shrinks much more than the width.
    if len(pixels) - height > max(0, 2 * (pixels.shape[1] - width)):
        return _turned(_with_rows(_turned(_with_rows(pixels, bottom, height)), right, width))
    return _with_rows(_turned(_with_rows(_turned(pixels), right, width)), bottom, height)


def _turned(pixels: Pixels) -> Pixels:
    return cast(Pixels, cv2.transpose(pixels))


def _with_rows(pixels: Pixels, end: float, count: int) -> Pixels:
    """Return the rows up to `end`, resampled to `count` rows."""
    rows = pixels.reshape(len(pixels), -1).astype(np.float32)
    sums = np.empty((count, rows.shape[1]), np.float32)
    for new, old, weights in _bands(len(rows), end, count):
        np.dot(weights, rows[old], out=sums[new])
    # Adding nothing is OpenCV's way to round and clip to bytes.
    return cast(Pixels, cv2.add(sums, 0, dtype=cv2.CV_8U)).reshape(count, *pixels.shape[1:])


@lru_cache(maxsize=64)
def _bands(length: int, end: float, count: int) -> list[tuple[slice, slice, NDArray[np.float32]]]:
    """Return for each band of `count` new rows its place, the old rows that reach it, and their weights."""
    step = end / count
    x = abs(np.arange(length) + 0.5 - step * (np.arange(count)[:, None] + 0.5)) / max(step, 1)
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * np.maximum(2 - x, 0) ** 2)
    weights = (np.round(weights / weights.sum(axis=1, keepdims=True) / _WEIGHT_STEP) * _WEIGHT_STEP).astype(np.float32)
    bands = []
    for new in (slice(start, start + _BAND) for start in range(0, count, _BAND)):
        reaching = np.flatnonzero(weights[new].any(axis=0))
        old = slice(reaching[0], reaching[-1] + 1)
        bands.append((new, old, weights[new, old].copy()))
    return bands
