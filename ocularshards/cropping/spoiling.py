"""Spoiling a crop as a poor photo would: with a mask, blur, few pixels, poor light, glare, or something over the eyes.

Lengths are in eye distances, so that a spoiling is as strong at any size of crop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_intdigest

from ocularshards.cropping.geometry import TEMPLATE, TEMPLATE_SIDE
from ocularshards.cropping.jpeg import Pixels

_MASK_COLOURS = ((150, 195, 225), (235, 235, 235), (30, 30, 35))
_LENS, _GLINT = (20, 18, 22), (245, 245, 245)


@dataclass(frozen=True, slots=True)
class Canvas:
    """A crop in float32, and where each pixel lies: outwards from the nearer eye, and below the eyes."""

    pixels: NDArray[np.float32]
    outwards: NDArray[np.floating]
    below: NDArray[np.floating]
    # In pixels.
    eye_distance: float
    rng: np.random.Generator

    def painted(self, where: NDArray[np.bool_], colour: ArrayLike, opacity: float = 1) -> NDArray[np.floating]:
        return np.asarray(self.pixels + opacity * where[..., None] * (np.asarray(colour) - self.pixels))


Spoiling = Callable[[Canvas], NDArray[np.floating]]


def spoilt(crop: Pixels, spoiling: Spoiling, eye_spacing: int | None) -> Pixels:
    """Return a spoilt copy of the crop of one eye, or without an `eye_spacing` that of a face. It is repeatable."""
    size = len(crop)
    ys, xs = np.mgrid[:size, :size] - (size - 1) / 2
    if eye_spacing:
        # The nose is on a crop's right.
        distance, outwards, below = float(eye_spacing), -xs / eye_spacing, ys / eye_spacing
    else:
        distance = (TEMPLATE[2] - TEMPLATE[0]) * size / TEMPLATE_SIDE
        outwards, below = abs(xs) / distance - 0.5, (ys + size / 2 - TEMPLATE[1] * size / TEMPLATE_SIDE) / distance
    rng = np.random.default_rng(xxh3_64_intdigest(crop.tobytes()))
    return np.clip(spoiling(Canvas(crop.astype(np.float32), outwards, below, distance, rng)), 0, 255).astype(np.uint8)


def _mask(canvas: Canvas) -> NDArray[np.floating]:
    """Paint a mask whose edge falls from the bridge of the nose to the cheeks."""
    edge = canvas.rng.uniform(0.15, 0.25) + 0.2 * (canvas.outwards + 0.5)
    return canvas.painted(canvas.below > edge, canvas.rng.choice(_MASK_COLOURS))


def _blur(canvas: Canvas, sigma: float) -> NDArray[np.floating]:
    return np.asarray(cv2.GaussianBlur(canvas.pixels, (0, 0), sigma * canvas.eye_distance), np.float32)


def _shake(canvas: Canvas, length: float, degrees: float) -> NDArray[np.floating]:
    reach = max(1, round(length * canvas.eye_distance / 2))
    x, y = (round(reach * each(np.radians(degrees))) for each in (np.cos, np.sin))
    line = np.zeros((2 * reach + 1, 2 * reach + 1), np.float32)
    cv2.line(line, (reach - x, reach - y), (reach + x, reach + y), (1,))
    return np.asarray(cv2.filter2D(canvas.pixels, -1, line / line.sum()), np.float32)


def _few_pixels(canvas: Canvas, between_eyes: int, enlarging: int = cv2.INTER_CUBIC) -> NDArray[np.floating]:
    size = len(canvas.pixels)
    side = max(2, round(size * between_eyes / canvas.eye_distance))
    small = cv2.resize(canvas.pixels, (side, side), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(small, (size, size), interpolation=enlarging), np.float32)


def _glare(canvas: Canvas) -> NDArray[np.floating]:
    glow = 255 * np.exp(-((np.hypot(canvas.outwards, canvas.below) / 0.4) ** 2))
    return np.asarray(canvas.pixels + glow[..., None])


def _light(canvas: Canvas, gain: float, noise: float = 0, haze: float = 0) -> NDArray[np.floating]:
    return gain * canvas.pixels + haze + canvas.rng.normal(0, noise, canvas.pixels.shape)


def _lenses(canvas: Canvas, colour: ArrayLike, radius: float, opacity: float = 1) -> NDArray[np.floating]:
    return canvas.painted(np.hypot(canvas.outwards, 1.3 * canvas.below) < radius, colour, opacity)


def _hand(canvas: Canvas, above: float, below: float, colour: ArrayLike | None = None) -> NDArray[np.floating]:
    """Cover the eyes with a band, by default in the colour of the skin."""
    colour = np.median(canvas.pixels, axis=(0, 1)) if colour is None else colour
    return canvas.painted((-above < canvas.below) & (canvas.below < below), colour)


# What `evaluate --degrade` measures. People can still be told apart under these.
DEGRADATIONS: dict[str, Spoiling] = {
    "mask": _mask,
    "blur": partial(_blur, sigma=0.05),
    "pixels": partial(_few_pixels, between_eyes=12),
    "dark": partial(_light, gain=0.15, noise=2),
}

# What leaves little of the person. A model gives all faces much the same descriptor under each.
RUINS: tuple[Spoiling, ...] = (
    *(partial(_blur, sigma=sigma) for sigma in (0.08, 0.2)),
    *(partial(_shake, length=0.45, degrees=degrees) for degrees in (0, 45, 90, 135)),
    *(partial(_few_pixels, between_eyes=count) for count in (4, 7)),
    partial(_few_pixels, between_eyes=5, enlarging=cv2.INTER_NEAREST),
    _glare,
    partial(_light, gain=0.06),
    partial(_light, gain=0.1, noise=5),
    partial(_light, gain=1, noise=50),
    partial(_light, gain=4),
    *(partial(_light, gain=0.13, haze=haze) for haze in (105, 190)),
    *(partial(_lenses, colour=_LENS, radius=radius) for radius in (0.18, 0.45)),
    partial(_lenses, colour=_LENS, radius=0.3, opacity=0.9),
    partial(_lenses, colour=(50, 35, 25), radius=0.42, opacity=0.8),
    partial(_lenses, colour=_GLINT, radius=0.35),
    partial(_lenses, colour=(70, 130, 190), radius=0.42),
    partial(_lenses, colour=(190, 140, 115), radius=0.5),
    *(partial(_hand, above=above, below=below) for above, below in ((0.22, 0.22), (0.45, 0.45), (9, 0.25))),
    *(partial(_hand, above=0.35, below=0.35, colour=skin) for skin in ((215, 170, 145), (130, 85, 60))),
)
