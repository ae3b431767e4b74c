"""Faces of which only the eyes can be seen: those behind a mask or a veil, and strips that show nothing else.

A detector looks for an outline, a nose and a mouth. Where those are hidden, plain ones are drawn around the eyes.
Places are complex numbers in eye distances, from the point between the eyes: the eyes are at -0.5 and 0.5.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ocularshards.cropping.geometry import Affine
from ocularshards.cropping.jpeg import Pixels
from ocularshards.cropping.photo import Photo

# The outline, the nostrils and the mouth: each ellipse's centre, its two radii, and its share of the skin's brightness.
_ELLIPSES = ((0.3j, 1.05, 1.5, 1.0), (0.68j, 0.22, 0.06, 0.6), (1.1j, 0.4, 0.09, 0.55))
# The photo is kept down to here, which is about where a mask begins.
_CHEEKS = 0.4
# The middle of the drawn face.
MIDDLE = 0.375j
# The nose and the mouth's corners of a frontal face.
_LOWER_FACE = (0.57j, -0.41 + 1.15j, 0.41 + 1.15j)
# Natural logarithms of ratios. Between two places of one face's skin, nine in ten stay under these.
_OTHER_HUE, _OTHER_BRIGHTNESS = 0.25, 0.6


def with_drawn_face(pixels: Pixels, photo: Photo, view: Affine, eye_distance: float) -> Pixels:
    """Return an input that is centred on `MIDDLE`, with a face drawn below the cheeks and outside the photo."""
    height, width, _ = pixels.shape
    places, shades = _drawing(height, width, round(eye_distance / view.scale))
    x, y = view.at(*np.meshgrid(np.arange(width), np.arange(height), sparse=True))  # type: ignore[arg-type]
    kept = (x >= 0) & (x <= photo.width - 1) & (y >= 0) & (y <= photo.height - 1) & (places.imag < _CHEEKS)
    skin = pixels[kept & (abs(places.real) < 1) & (places.imag > -0.25)]
    drawn = shades[..., None] * (np.median(skin, axis=0) if len(skin) else 0)
    return np.where(kept[..., None], pixels, drawn.astype(np.uint8))


@cache
def _drawing(height: int, width: int, eye_distance: int) -> tuple[NDArray[np.complex128], NDArray[np.float64]]:
    """Return the place of each pixel of an input, and its brightness in the drawn face."""
    rows, columns = np.indices((height, width)) + 0.5
    places = MIDDLE + (columns - width / 2 + 1j * (rows - height / 2)) / eye_distance
    shades = np.zeros((height, width))
    for centre, across, down, shade in _ELLIPSES:
        radius = np.hypot((places - centre).real / across, (places - centre).imag / down)
        # The edges are soft, over an eighth of the eye distance.
        shades += (shade - shades) * np.clip(0.5 + 8 * (1 - radius) * min(across, down), 0, 1)
    return places, shades


def as_frontal(landmarks: Sequence[float]) -> tuple[float, ...]:
    """Return the eyes of `landmarks`, followed by the nose and the mouth that a frontal face would have."""
    left, right = complex(*landmarks[:2]), complex(*landmarks[2:4])
    points = [(left + right) / 2 + place * (right - left) for place in _LOWER_FACE]
    return (*landmarks[:4], *(value for point in points for value in (point.real, point.imag)))


def hides_nose(photo: Photo, landmarks: Sequence[float]) -> bool:
    """Return whether the nose's landmark lies on something of another colour than the skin between the eyes."""
    left, right, nose = np.array(landmarks[:6], np.float64).view(np.complex128).tolist()
    line, colours = right - left, []
    for middle in ((left + right) / 2 - 0.1j * line, nose + 0.1j * line):
        patch = photo.warp(Affine.similarity(line / 24, middle - line / 24 * (3.5 + 3.5j)), 8, 8, exact=False)
        colours.append(np.log(np.median(patch[..., :3], axis=(0, 1)) + 16))
    red, green, blue = colours[1] - colours[0]
    return bool(abs(red - blue) > _OTHER_HUE or abs(red + green + blue) / 3 > _OTHER_BRIGHTNESS)
